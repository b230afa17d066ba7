"""Kinds of chain that the annealing handles only with help. Figures are what sib 0.2.7 keeps."""

import numpy as np
import pytest
import torch

from benchmarks import cases
from benchmarks.peers import information_kept
from voi_torch import KLTerm, aggregate
from voi_torch.solver import Problem, partition

STAYING = {
    (50, 4): [1.2618, 1.2556, 1.2348, 1.2452, 1.2525, 1.2548, 1.2891, 1.2392],
    (200, 6): [1.6507, 1.6494, 1.6461, 1.64],
}
LANDSCAPES = {
    (40, 4): [0.12506, 0.16676, 0.00086558, 0.3842, 0.62366, 0.53691, 0.31693, 0.24597],
    (60, 12): [0.35124, 0.83926, 1.0346, 0.21928, 0.94929, 0.68262, 1.1022, 0.69157],
}


def staying(n, m, seed):
    """95% stay put. The rest move to near and large places."""
    rng = np.random.default_rng(seed)
    places, sizes = rng.random((n, 2)), np.exp(rng.standard_normal(n))
    pull = sizes / (np.linalg.norm(places[:, None] - places, axis=2) + 0.05) ** 2
    np.fill_diagonal(pull, 0)
    chain = 0.05 * pull / pull.sum(1, keepdims=True) + 0.95 * np.eye(n)
    return cases.Case(cases.stationary_joint(chain), m)


def shares_of_sib(family, size, figures):
    chains = [family(*size, seed) for seed in range(len(figures))]
    results = [aggregate(case.matrix, case.n_groups, **case.options) for case in chains]
    return np.array([float(result.information_kept) for result in results]) / figures


@pytest.mark.parametrize("size", STAYING)
def test_chains_that_stay_put_keep_about_as_much_as_with_sib(size):
    assert shares_of_sib(staying, size, STAYING[size]).mean() > 0.994


@pytest.mark.parametrize("size", LANDSCAPES)
def test_a_heavy_state_of_a_small_chain_moves_with_its_followers(size):
    assert shares_of_sib(cases.landscape, size, LANDSCAPES[size]).min() > 0.998


def test_a_ring_is_cut_into_even_arcs():
    ring = sum(np.roll(np.eye(280), step, 1) for step in (-1, 0, 1)) / 3
    arcs = information_kept(ring, np.arange(280) // 56)

    assert float(aggregate(ring, 5).information_kept) > 0.999 * arcs


def test_a_start_may_have_more_slots_than_states():
    case = cases.random_chain(14, 2, seed=0)
    problem = Problem(torch.tensor(case.weights), [KLTerm(case.matrix)])

    assert partition(problem, 20, start=torch.arange(14)[None] % 3).unique().numel() == 14
