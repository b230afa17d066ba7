import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import cases
from benchmarks.peers import information_kept
from tests import oracle
from voi_torch import aggregate, evaluate_partition

CYCLE = np.kron(np.roll(np.eye(3), 1, 1), np.full((2, 2), 0.5))
PAIRS = np.kron(np.eye(2), np.full((2, 2), 0.5))


@given(st.integers(2, 7), st.integers(1, 4), st.integers(0, 999), st.sampled_from([0.0, 0.6]))
def test_small_chains_reach_the_brute_force_optimum(n, m, seed, zeros):
    matrix, weights = oracle.random_chain(n, seed, zeros=zeros)
    best = min(
        oracle.distortion(matrix, weights, oracle.one_hot(z)) for z in oracle.partitions(n, m)
    )
    result = aggregate(matrix, m, weights=weights)
    assert oracle.distortion(matrix, weights, result.psi.numpy()) == pytest.approx(best, abs=1e-12)
    assert float(result.distortion) == pytest.approx(best, abs=1e-12)


def test_the_search_mostly_finds_the_enumerated_optimum(device):
    chains = torch.tensor(
        np.stack([oracle.random_chain(12, s)[0] for s in range(30)]), device=device
    )
    found, best = (aggregate(chains, 3, exact=exact).information_kept for exact in (False, True))
    assert (found <= best + 1e-12).all()
    assert (found > best - 1e-9).sum() >= 27
    assert (found > 0.97 * best).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "case",
    [
        cases.dense(120, 6, 0),
        cases.dense(120, 6, 1, unequal=True),
        cases.dense(400, 4, 2, inside=0.35),
        cases.dense(60, 20, 3, inside=0.9999),
        cases.cycle(90, 9, 4),
        cases.outliers(100, 6, 5),
    ],
)
def test_planted_groups_are_recovered(device, case, dtype):
    result = aggregate(torch.tensor(case.matrix, dtype=dtype, device=device), case.n_groups)
    assert oracle.ari(case.truth, result.labels.cpu()) == 1
    assert (result.phi.dtype, result.phi.device.type) == (dtype, device.type)


def test_a_lattice_is_cut_about_as_well_as_by_tiles(device):
    lattice = cases.grid(32, 16, seed=0)
    cells = np.random.default_rng(0).permutation(1024).argsort()
    tiles = cells // 256 * 4 + cells % 32 // 8
    matrix = torch.tensor(lattice.matrix.toarray(), device=device).to_sparse()
    kept = float(aggregate(matrix, 16).information_kept)
    assert kept > 0.995 * information_kept(lattice.joint, tiles) > 2.5


@pytest.mark.parametrize("n", [8, 30])
def test_dense_sparse_and_batched_input_agree(device, n):
    matrices = [
        cases.dense(n, 3, 0).matrix,
        *(oracle.random_chain(n, s, zeros=0.5)[0] for s in range(5)),
    ]
    batch = aggregate(torch.tensor(np.stack(matrices), device=device).view(2, 3, n, n), 3)
    assert batch.theta.shape == (2, 3, 3, n)
    for member, matrix in enumerate(matrices):
        dense = torch.tensor(matrix, device=device)
        for single in (dense, dense.to_sparse()):
            result = aggregate(single, 3)
            assert torch.equal(result.labels, batch.labels.flatten(0, 1)[member])
            torch.testing.assert_close(result.phi, batch.phi.flatten(0, 1)[member])


def test_a_periodic_chain_gives_its_cycle(device):
    result = aggregate(torch.tensor(CYCLE, device=device), 3)
    assert result.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert result.phi.tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert float(result.fraction_kept) == pytest.approx(1)
    assert float(result.lumpability_error + result.stationary_error) == pytest.approx(0)
    np.testing.assert_allclose(result.lift().cpu(), CYCLE)


@pytest.mark.parametrize(("size", "asked"), [(2, 2), (2, 3), (40, 5), (300, 8)])
def test_closed_classes_keep_their_weight_and_spare_groups_go_unused(device, size, asked):
    matrix = torch.tensor(np.kron(np.eye(2), np.full((size, size), 1 / size)), device=device)
    result = aggregate(matrix, asked)
    assert result.n_groups == 2
    assert result.labels.tolist() == [0] * size + [1] * size
    np.testing.assert_allclose(result.phi.cpu(), np.eye(2))
    np.testing.assert_allclose(result.weights.cpu(), 1 / (2 * size))


def test_transient_states_count_under_the_default_weights():
    ratings = np.diag([0.9, 0.9, 0.5, 0.5, 1.0])
    ratings[0, 1] = ratings[1, 0] = 0.09
    ratings[:2, 2], ratings[2, 3], ratings[3, 2], ratings[2:4, 4] = 0.01, 0.4, 0.4, 0.1
    result = aggregate(ratings, 3)
    assert (result.weights > 0).all()
    assert result.labels[2] == result.labels[3] != result.labels[0]
    assert result.distortion > 0.01


@pytest.mark.parametrize("m", [2, None])
@pytest.mark.parametrize("n", [10, 60])
def test_weightless_states_join_their_nearest_group(n, m):
    case = cases.dense(n, 2, seed=0)
    weights = np.ones(n)
    weights[[np.argmax(case.truth == 0), np.argmax(case.truth == 1)]] = 0
    assert oracle.ari(case.truth, aggregate(case.matrix, m, weights=weights).labels) == 1


def test_rows_that_barely_differ_are_still_told_apart():
    case = cases.dense(60, 3, seed=0)
    assert oracle.ari(case.truth, aggregate(1e-4 * case.matrix + (1 - 1e-4) / 60, 3).labels) == 1


def test_the_path_is_nested_and_matches_the_oracle(device):
    matrix, weights = oracle.random_chain(20, seed=0, concentration=0.3)
    result = aggregate(torch.tensor(matrix, device=device), 5, weights=weights)
    assert [level.n_groups for level in result.path] == [1, 2, 3, 4, 5]
    assert torch.equal(result.path[-1].labels, result.labels)
    beta, coarser = 0.0, np.ones((20, 1))
    for level in result.path:
        psi = oracle.one_hot(level.labels.cpu())
        assert ((psi.T @ coarser > 0).sum(1) == 1).all()
        assert float(level.beta) == pytest.approx(beta, rel=1e-6)
        assert float(level.distortion) == pytest.approx(oracle.distortion(matrix, weights, psi))
        assert float(level.information) == pytest.approx(oracle.information(weights, psi))
        betas = [oracle.critical_beta(matrix, weights, c) for c in psi.T if c.sum() > 1]
        beta, coarser = max(beta, min(betas)), psi


def test_diagnostics_of_a_given_partition_by_hand():
    matrix = [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    result = evaluate_partition(matrix, [7, 7, 9], weights=[1, 3, 4])
    assert result.labels.tolist() == [0, 0, 1]
    np.testing.assert_allclose(result.phi, [[0.25, 0.75], [1, 0]])
    assert float(result.distortion) == pytest.approx(np.log(4) / 8 + 3 * np.log(4 / 3) / 8)
    assert float(result.information) == pytest.approx(np.log(2))
    assert float(result.lumpability_error) == pytest.approx(0.75 / 8 + 3 * 0.25 / 8)
    assert float(result.stationary_error) == pytest.approx(2 / 3 - 4 / 7)
    np.testing.assert_allclose(result.lift()[2], [0.25, 0.75, 0])
    np.testing.assert_allclose(result.joint_model()[0], [0, 0, 0, 0.25, 0.75])


def test_a_result_cannot_change_and_outlives_its_input():
    matrix = PAIRS.copy()
    result = aggregate(matrix, 2)
    matrix[:] = 0.25
    result.labels.zero_()
    np.testing.assert_allclose(result.phi, np.eye(2))
    with pytest.raises(AttributeError):
        result.phi = None


def test_a_large_sparse_chain_is_never_made_dense():
    n = 200_000  # 320 GB as a dense matrix
    targets = (np.arange(n) + 1) % 2
    matrix = scipy.sparse.csr_array((np.ones(n), (np.arange(n), targets)), shape=(n, n))
    result = aggregate(matrix, 2, weights=np.ones(n))
    np.testing.assert_allclose(result.phi, [[0, 1], [1, 0]])


def test_a_start_with_few_groups_grows_to_the_count_asked():
    assert aggregate(oracle.random_chain(100, seed=0)[0], 80, start=np.zeros(100)).n_groups == 80


def best_single_move(case, labels):
    """Return the most information that moving one state gains."""
    kept = information_kept(case.joint, labels)
    moves = itertools.product(np.argsort(-case.weights)[:30], range(case.n_groups))
    trials = (np.where(np.arange(len(labels)) == state, group, labels) for state, group in moves)
    return max(information_kept(case.joint, trial) for trial in trials) / kept - 1


@pytest.mark.parametrize(
    ("seed", "m", "of_sib"), [(0, 12, 2.1434), (1, 12, 2.0413), (7, 2, 0.6458)]
)
def test_heavy_states_of_a_landscape_are_placed_as_well_as_by_sib(seed, m, of_sib):
    case = cases.landscape(500, m, seed)
    labels = aggregate(case.matrix, m, **case.options).labels.numpy()

    assert information_kept(case.joint, labels) > 0.999 * of_sib
    assert best_single_move(case, labels) < 1e-5


@pytest.mark.parametrize(("n", "m"), [(13, 3), (14, 5)])
def test_short_runs_find_the_optimum_of_small_random_chains(n, m):
    batch = np.stack([cases.random_chain(n, m, seed).matrix for seed in range(20)])
    found, best = (aggregate(batch, m, exact=exact).distortion for exact in (False, True))

    assert (found < best + 1e-9).sum() >= 19


@pytest.mark.parametrize("n", [60, 400])
def test_the_search_is_as_good_on_rows_that_barely_differ(n):
    case = cases.random_chain(n, 2, seed=0, concentration=5)
    faint = 1e-4 * case.matrix + (1 - 1e-4) / n
    found = [aggregate(x, 2, weights=case.weights).labels for x in (faint, case.matrix)]
    kept = [evaluate_partition(faint, x, weights=case.weights).information_kept for x in found]

    assert kept[0] > 0.98 * kept[1]


def test_large_results_are_ordinary_tensors(tmp_path):
    n, m = 2**15, 32
    result = evaluate_partition(scipy.sparse.eye_array(n, format="csr"), np.arange(n) % m)
    torch.save(result.psi, tmp_path / "psi.pt")
    psi = result.psi.requires_grad_()
    psi.square().sum().backward()

    assert psi.untyped_storage().nbytes() == n * m * 8
    assert torch.load(tmp_path / "psi.pt").equal(torch.eye(m).double().repeat(n // m, 1))
    assert psi.grad.equal(2 * psi)
