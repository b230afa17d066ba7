"""Undiscounted tasks."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import scipy.sparse as sp

from voi_torch import TabularMDP


def row_of_three(wait=-1.0, store=np.asarray):
    """Wait, or advance with chance one half at a cost of 1. The last advance ends the episode."""
    moves = np.stack([np.eye(3), (np.eye(3) + np.eye(3, k=1)) / 2], axis=1)
    return TabularMDP(store(moves.reshape(6, 3)), [[wait, -1]] * 3, 1 - moves.sum(2))


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_a_task_worked_by_hand(store):
    mdp = row_of_three(store=store)
    values, _, policy = mdp.solve(1)

    assert (values.tolist(), policy.tolist()) == (pytest.approx([-6, -4, -2]), [1, 1, 1])
    assert mdp.evaluate(np.full((3, 2), 0.5), 1).tolist() == pytest.approx([-12, -8, -4])


def test_waiting_for_ever_is_best_if_it_is_free():
    values, _, policy = row_of_three(wait=0).solve(1)

    assert (values.tolist(), policy.tolist()) == ([0, 0, 0], [0, 0, 0])


def test_values_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="for ever"):
        row_of_three(wait=0.1).solve(1)
    with pytest.raises(ValueError, match="From state 0 the episode never ends"):
        row_of_three().evaluate([1, 0, 1], 1)


@pytest.mark.parametrize(
    ("name", "state", "value"),
    [("FrozenLake-v1", 0, 14 / 17), ("FrozenLake8x8-v1", 0, 1), ("CliffWalking-v1", 36, -13)],
)
def test_the_policy_earns_its_value_where_actions_tie(name, state, value):
    mdp = TabularMDP.from_env(gym.make(name))
    solution = mdp.solve(1)

    assert solution.values[state] == pytest.approx(value)
    assert mdp.evaluate(solution.policy, 1)[state] == pytest.approx(value)


@pytest.mark.parametrize("seed", range(20))
def test_no_policy_does_better_in_a_long_run(seed):
    rng, n = np.random.default_rng(seed), 5
    moves = np.eye(n)[rng.integers(n, size=(n, 2, 2))].mean(2)
    rewards, ends = -rng.integers(3, size=(n, 2)).astype(float), np.zeros((n, 2))
    moves[:, 1] = (moves[:, 1] + np.eye(n)[0]) / 2
    moves[0, 1], ends[0, 1], rewards[0, 1] = 0, 1, rng.integers(-3, 9)
    best = np.full(n, -np.inf)
    for policy in itertools.product(range(2), repeat=n):
        chain, total = moves[range(n), policy], rewards[range(n), policy]
        for _ in range(16):
            chain, total = chain @ chain, total + chain @ total
        best = np.maximum(best, total)

    np.testing.assert_allclose(TabularMDP(moves, rewards, ends).solve(1).values, best, atol=1e-9)
