from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks import cases
from tests import oracle
from voi_torch import aggregate, chains
from voi_torch.chains.validation import read_links
from voi_torch.solver import block_start
from voi_torch.solver.block_checks import block_table
from voi_torch.solver.blocks import ChainMixture


def sparse(matrix, device):
    coo = matrix.tocoo()
    return torch.sparse_coo_tensor(
        np.stack(coo.coords), coo.data, coo.shape, device=device, check_invariants=True
    )


def sample(case, steps, seed=0):
    shares = case.joint.ravel() / case.joint.sum()
    return np.random.default_rng(seed).multinomial(steps, shares).reshape(case.joint.shape)


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"stay": 0.5}, {"unequal": True}, {"uneven": True, "steps_per_state": 80}]
)
def test_blocks_are_recovered_from_sparse_counts(device, options, given):
    case = cases.blocks(3000, 10, seed=11, **{"steps_per_state": 45, **options})
    result = aggregate(sparse(case.joint, device), 10 if given else None, counts=True)
    assert oracle.ari(case.truth, result.labels.cpu()) > 0.99
    assert result.n_groups == 10


def test_self_transitions_do_not_freeze_the_fit():
    case = cases.blocks(2000, 8, seed=1, steps_per_state=45)
    lazy = case.joint + 30 * scipy.sparse.eye_array(2000)
    assert oracle.ari(case.truth, aggregate(lazy, 8, counts=True).labels) > 0.99


@pytest.mark.parametrize("n", [5, 12, 60, 400])
@pytest.mark.parametrize("per_state", [2, 10, 100, 3000])
def test_noise_is_never_split(n, per_state):
    rng = np.random.default_rng(n + per_state)
    for shares in (np.full(n, 1 / n), rng.dirichlet(np.ones(n))):
        walk = rng.choice(n, n * per_state, p=shares)
        counts = scipy.sparse.coo_array((np.ones(len(walk) - 1), (walk[:-1], walk[1:])), (n, n))
        assert aggregate(counts, counts=True).n_groups == 1


@pytest.mark.parametrize(("steps", "lag"), [(120_000, 400), (20_000, 400), (3000, 400), (700, 400)])
@pytest.mark.parametrize("seed", range(2))
def test_overlapping_windows_are_no_evidence_of_groups(steps, lag, seed):
    walk = chains.sample(0.95 * np.eye(300) + 0.05 / 300, steps, seed=seed)
    assert aggregate(chains.count_transitions(walk, lag=lag), counts=True).n_groups == 1


def test_blocks_that_outlast_the_lag_are_found():
    P, truth = chains.nearly_decomposable([30, 20, 40], 0.002)
    counts = chains.count_transitions(chains.sample(P, 120_000, seed=0), lag=100)
    assert oracle.ari(truth, aggregate(counts, counts=True).labels) == 1


@pytest.mark.parametrize("m", [2, None])
@pytest.mark.parametrize("walk", [[5, 7, 200], [255, 191, 153], [3, 3, 9], [0, 299]])
def test_a_count_or_two_among_many_states_give_a_result(walk, m):
    result = aggregate(chains.count_transitions(walk, 300), m, counts=True)
    assert 1 <= result.n_groups <= (m or 1)


def test_a_given_count_is_used_even_on_noise():
    assert aggregate(cases.blocks(500, 1, seed=0).joint, 6, counts=True).n_groups == 6


def test_plentiful_counts_give_the_result_for_the_probabilities():
    case = cases.random_chain(20, 3, seed=0, concentration=0.3)
    counted = aggregate(sample(case, 10**7), 3, counts=True)
    assert torch.equal(counted.labels, aggregate(case.matrix, 3).labels)


@pytest.mark.parametrize("m", [5, None])
def test_groups_that_only_their_rows_reveal_are_found(m):
    rng = np.random.default_rng(0)
    truth = rng.integers(5, size=600)
    case = cases.Case(rng.dirichlet(np.full(600, 0.3), size=5)[truth], 5)
    assert oracle.ari(truth, aggregate(sample(case, 600 * 60), m, counts=True).labels) > 0.99


def test_states_never_left_or_never_seen_get_valid_groups(device):
    counts = torch.zeros(4, 4, dtype=torch.int64, device=device)
    counts[0, 1], counts[1, 0], counts[1, 2] = 2, 1, 1
    result = aggregate(counts, 2, counts=True)
    # State 2 is entered from state 1, as state 0 is.
    assert result.labels[:3].tolist() == [0, 1, 0]
    assert result.labels[3] in (0, 1)
    assert result.weights.tolist() == [0.5, 0.5, 0, 0]
    assert result.phi.tolist() == [[0, 1], [1, 0]]
    assert result.stationary_error == 0


@pytest.mark.parametrize("m", [4, None])
def test_dense_sparse_and_batched_counts_agree(device, m):
    scarce = [cases.metastable(200, 4, seed).joint.toarray() for seed in range(2)]
    matrices = torch.tensor(
        np.stack([*scarce, sample(cases.dense(200, 4, 0), 10**6)]), device=device
    )
    batch = aggregate(matrices, m, counts=True)
    for matrix, labels in zip(matrices, batch.labels, strict=True):
        assert torch.equal(aggregate(matrix, m, counts=True).labels, labels)
        assert torch.equal(aggregate(matrix.to_sparse(), m, counts=True).labels, labels)


def test_shares_passed_as_counts_are_not_mistaken_for_noise():
    case = cases.dense(60, 3, seed=0)
    assert oracle.ari(case.truth, aggregate(case.joint, counts=True).labels) == 1


@pytest.mark.parametrize("m", [6, None])
def test_a_warm_start_mends_errors_and_keeps_the_numbering(m):
    case = cases.metastable(1200, 6, seed=0)
    start = np.where(np.arange(1200) % 9 == 0, 0, case.truth)
    assert (
        aggregate(case.joint, m, counts=True, start=start).labels.numpy() == case.truth
    ).mean() > 0.995


def symmetric_blocks(sizes, per_row, seed, stay=0.8):
    """Counts from a simulator that samples every row equally often."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    same = truth[:, None] == truth
    matrix = stay * same / same.sum(1, keepdims=True) + (1 - stay) * ~same / (~same).sum(1)[:, None]
    return np.random.default_rng(seed).multinomial(per_row, matrix), truth


def test_blocks_that_look_alike_from_outside_are_parted():
    counts, truth = symmetric_blocks([20] * 30, 40, seed=0)
    assert oracle.ari(truth, aggregate(counts, counts=True).labels) > 0.99
    for start in (np.zeros(600), truth // 6):
        assert aggregate(counts, counts=True, start=start).n_groups == 30
    # Two blocks share a group, and another has two.
    start = np.where(truth == 1, 0, truth) + 30 * ((truth == 5) & (np.arange(600) % 2 == 0))
    assert oracle.ari(truth, aggregate(counts, 30, counts=True, start=start).labels) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_a_small_block_that_is_often_reached_is_found(seed):
    counts, truth = symmetric_blocks([30, 970], 30, seed)
    assert oracle.ari(truth, aggregate(counts, 2, counts=True).labels) > 0.95


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(("n", "m"), [(80, 6), (500, 25)])
def test_a_few_states_that_keep_to_themselves_are_found(n, m, given):
    case = cases.outliers(n, m, seed=0)
    matrix = np.where(case.truth[:, None] > 0, 0.7 * case.matrix, 0)
    counts = np.random.default_rng(0).multinomial(
        60, matrix + (1 - matrix.sum(1, keepdims=True)) / n
    )
    result = aggregate(counts, m if given else None, counts=True)
    assert oracle.ari(case.truth, result.labels) == 1


@pytest.mark.parametrize("m", [12, None])
def test_two_absorbing_states_do_not_hide_weak_blocks(m):
    case = cases.blocks(3000, 10, seed=2, steps_per_state=45)
    counts = case.joint + scipy.sparse.coo_array(([3000, 3000], ([0, 1], [0, 1])), (3000, 3000))
    result = aggregate(counts, m, counts=True)
    assert oracle.ari(case.truth, result.labels) > 0.98
    assert (result.labels == result.labels[0]).sum() == 1


@pytest.mark.parametrize("seed", [27, 53])
def test_a_small_block_is_not_lost_to_the_noise_of_large_ones(seed):
    case = cases.blocks(10_000, 16, seed, unequal=True)
    assert oracle.ari(case.truth, aggregate(case.joint, 16, counts=True).labels) > 0.99


def test_groups_that_lie_evenly_apart_are_not_cut(monkeypatch):
    counts, truth = symmetric_blocks([100] * 6, 30, seed=0)
    monkeypatch.setattr(ChainMixture, "cuts", lambda *_: pytest.fail("The groups were cut."))
    assert oracle.ari(truth, aggregate(counts, 6, counts=True).labels) == 1


def test_three_groups_are_cut_however_they_lie():
    case = cases.blocks(2000, 3, seed=2, unequal=True)
    assert oracle.ari(case.truth, aggregate(case.joint, 3, counts=True).labels) > 0.99


def test_a_start_of_one_group_is_as_good_as_none():
    counts = cases.blocks(1000, 8, seed=0, steps_per_state=15).joint
    fresh, warm = (aggregate(counts, 8, counts=True, start=x) for x in (None, np.zeros(1000)))
    assert oracle.ari(fresh.labels, warm.labels) == 1


def test_a_knee_among_the_groups_that_pay_is_chosen():
    # Rows vary within these blocks, so the evidence alone would go on splitting.
    case = cases.nested(200, 4, seed=1)
    assert oracle.ari(case.truth, aggregate(sample(case, 20_000, 1), counts=True).labels) == 1


@pytest.mark.parametrize("seed", [8, 13])
def test_the_blocks_of_a_short_trajectory_are_all_kept(seed):
    case = cases.blocks(60, 4, seed)
    assert oracle.ari(case.truth, aggregate(case.joint, counts=True).labels) == 1


def test_many_small_blocks_all_pay_for_themselves():
    assert aggregate(cases.metastable(3000, 75, seed=2).joint, counts=True).n_groups == 75


@pytest.mark.parametrize(("max_groups", "clear"), [(3, False), (4, True)])
def test_a_count_that_max_groups_holds_back_is_no_clear_knee(max_groups, clear):
    truth = np.arange(400) % 4
    rates = np.array([[11, 2, 1, 1], [2, 11, 1, 1], [1, 1, 13, 0.1], [1, 1, 0.1, 13]])
    counts = np.random.default_rng(0).poisson(rates[truth][:, truth] / 30)
    result = aggregate(counts, counts=True, max_groups=max_groups)
    assert (result.n_groups, result.clear_knee) == (max_groups, clear)


@pytest.mark.parametrize(("m", "narrow"), [(24, True), (30, False)])
def test_a_large_chain_is_started_from_few_vectors_only_if_its_blocks_stand_clear(
    m, narrow, monkeypatch
):
    case = cases.blocks(2**15, m, seed=0, stay=0.7)
    wide = Mock(wraps=block_start._cluster_both_sides)
    monkeypatch.setattr(block_start, "_cluster_both_sides", wide)
    links = read_links(case.joint).rows.to(torch.float32)
    psi, _ = block_start.spectral_start(links, links.row_sums(), 24, seed=0)

    assert wide.called != narrow
    if narrow:
        assert len(set(zip(psi[0].argmax(1)[::50].tolist(), case.truth[::50], strict=True))) == 24


def test_the_table_of_many_large_blocks_is_the_plain_product():
    case = cases.metastable(2**15, 64, seed=0, steps_per_state=5)
    table = block_table(read_links(case.joint).rows, torch.tensor(case.truth[None]))
    hard = np.eye(64)[case.truth]

    np.testing.assert_array_equal(table[0], hard.T @ (case.joint @ hard))
