from functools import partial

import numpy as np
import pytest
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
