from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks import cases
from tests import oracle
from voi_torch import aggregate

FAMILIES = [
    cases.dense,
    partial(cases.dense, unequal=True),
    partial(cases.dense, inside=0.999),
    cases.cycle,
    cases.nested,
    cases.outliers,
    cases.lopsided,
    cases.many_small,
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("n", "m"), [(40, 4), (100, 6), (400, 20)])
def test_the_planted_count_is_chosen(device, family, n, m):
    case = family(n, m, seed=7)
    result = aggregate(torch.tensor(case.matrix, device=device))
    assert oracle.ari(case.truth, result.labels.cpu()) == 1
    assert result.clear_knee


def test_each_member_of_a_batch_gets_its_own_count(device):
    chains = np.stack(
        [cases.dense(48, m, seed=m).matrix for m in (2, 7, 3)] + [np.full((48, 48), 1 / 48)]
    )
    result = aggregate(torch.tensor(chains, device=device))
    assert result.n_groups.tolist() == [2, 7, 3, 1]
    assert result.path[-1].labels.amax(-1).tolist() == [1, 6, 2, 0]


@pytest.mark.parametrize("n", [1, 3, 30, 200])
def test_equal_rows_give_one_group(n):
    result = aggregate(np.tile(np.random.default_rng(0).dirichlet(np.ones(n)), (n, 1)))
    assert (result.n_groups, result.clear_knee, result.fraction_kept) == (1, True, 1)


def test_a_smooth_curve_is_reported_as_having_no_knee():
    random = aggregate(oracle.random_chain(80, seed=0)[0])
    assert (random.n_groups, random.clear_knee) == (1, False)
    assert aggregate(random.lift(), 2).clear_knee is None
    lattice = aggregate(cases.grid(15, 2, seed=0).matrix)
    assert lattice.n_groups > 1
    assert not lattice.clear_knee


def test_a_cap_below_the_knee_is_used_in_full():
    result = aggregate(cases.dense(96, 8, seed=0).matrix, max_groups=5)
    assert (result.n_groups, result.clear_knee) == (5, False)


def test_the_finite_sample_rule_stops_at_its_bound():
    matrix = cases.dense(9, 3, seed=1).matrix
    path = aggregate(matrix, 9).path
    reached = [level.beta <= 2 * 9 / level.information.exp() for level in path]
    assert aggregate(matrix, rule="finite_sample").n_groups == reached.index(False)


def test_the_noise_in_a_small_block_is_not_taken_for_a_finer_knee():
    same = (np.arange(200) < 24)[:, None] == (np.arange(200) < 24)
    noise = np.random.default_rng(0).gamma(10, size=(200, 200))
    inside, outside = (x / x.sum(1, keepdims=True) for x in (noise * same, noise * ~same))
    assert aggregate(0.8 * inside + 0.2 * outside).labels.bincount().tolist() == [24, 176]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(500, 5, 5), (200, 3), (100, 5), (200, 4, 4, 4)])
def test_small_blocks_beside_a_large_one_are_not_split_into_their_states(sizes, seed):
    case = cases.sized(sizes, seed, coupling=0.02)
    assert oracle.ari(case.truth, aggregate(case.matrix).labels) == 1


def test_real_blocks_within_a_small_one_are_still_found():
    rates = np.array([[0.98, 0.01, 0.01], [0.02, 0.88, 0.1], [0.02, 0.1, 0.88]])
    truth = np.repeat([0, 1, 2], [200, 4, 4])
    noise = np.random.default_rng(0).gamma(5, size=(208, 208))
    matrix = rates[truth][:, truth] / np.bincount(truth)[truth] * noise
    assert oracle.ari(truth, aggregate(matrix / matrix.sum(1, keepdims=True)).labels) == 1


@pytest.mark.parametrize(
    ("m", "size", "per_state", "coupling"), [(100, 4, 20, 0.05), (60, 5, 10, 0)]
)
def test_many_small_blocks_are_found_from_few_counts(m, size, per_state, coupling):
    case = cases.sized([size] * m, seed=0, coupling=0.05)
    matrix = case.matrix * (coupling > 0 or case.truth[:, None] == case.truth)
    counts = np.random.default_rng(0).multinomial(per_state, matrix / matrix.sum(1, keepdims=True))
    assert oracle.ari(case.truth, aggregate(counts, counts=True).labels) == 1


def test_more_blocks_than_groups_use_every_group():
    apart = aggregate(
        scipy.sparse.block_diag([scipy.sparse.coo_array(np.full((3, 3), 1 / 3))] * 300)
    )
    assert (apart.n_groups, apart.clear_knee) == (256, False)
    assert (apart.labels.view(300, 3).diff() == 0).all()
    coupled = aggregate(cases.sized([4] * 70, seed=0, coupling=0.05).matrix, max_groups=32)
    assert (coupled.n_groups, coupled.clear_knee) == (32, False)
    assert aggregate(cases.grid(40, 2, seed=0).matrix, max_groups=32).n_groups < 32


def airports(seed, n=302):
    """Routes whose chance and traffic grow with the airports' sizes and fall with distance."""
    rng = np.random.default_rng(seed)
    places, sizes = rng.random((n, 2)) * [2, 1], rng.lognormal(0, 1.5, n)
    pull = np.outer(sizes, sizes) * np.exp(-np.linalg.norm(places[:, None] - places, axis=2) / 0.15)
    np.fill_diagonal(pull, 0)
    routes = (rng.random((n, n)) < 0.05 * pull / pull.mean()) | (pull == pull.max(1, keepdims=True))
    traffic = routes * pull**0.5 + (routes * pull**0.5).T
    return traffic / traffic.sum(1, keepdims=True)


@pytest.mark.parametrize("network", range(3))
def test_the_chosen_count_does_not_depend_on_the_seed(network):
    results = [aggregate(airports(network), seed=seed, effort=0) for seed in range(4)]
    assert len({(int(r.n_groups), bool(r.clear_knee)) for r in results}) == 1


@pytest.mark.parametrize("n", [128, 256])
def test_halving_a_ring_is_no_knee(n):
    ring = sum(np.roll(np.eye(n), step, 1) for step in (-1, 0, 1)) / 3
    assert not aggregate(ring, effort=0).clear_knee


@pytest.mark.parametrize("family", [cases.nested, partial(cases.dense, unequal=True)])
def test_the_curve_reaches_a_knee_behind_a_lesser_gap(family):
    case = family(240, 40, seed=100)
    assert oracle.ari(case.truth, aggregate(case.matrix).labels) == 1


def test_a_knee_with_a_close_rival_is_not_clear():
    # Nine states in four blocks of two families: the finer knee is often faint.
    batch = np.stack([cases.nested(9, 4, seed).matrix for seed in range(40)])
    result = aggregate(batch)
    missed = result.n_groups != 4
    assert 2 * (missed & result.clear_knee).sum() < missed.sum()
