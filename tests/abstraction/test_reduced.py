"""The reduced MDP is the counted steps, pooled."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.abstraction.helpers import abstraction_for, explore, same_state
from voi_torch import StateAbstraction, TabularMDP
from voi_torch.envs import AddDistractor, Maze


@given(st.integers(0, 999), st.integers(1, 8), st.sampled_from(["control", "decode", "dynamics"]))
def test_it_equals_a_plain_tally_of_the_steps(seed, m, objective):
    rng = np.random.default_rng(seed)
    states, actions, successors = rng.integers(0, [[10], [3], [12]], size=(3, 300))
    rewards, ended = rng.normal(size=300) + states, rng.random(300) < 0.2
    abstraction = StateAbstraction(13, 3, m, objective=objective)
    abstraction.observe(states, actions, rewards, successors, ended)
    ids, mdp = abstraction.labels.numpy(), abstraction.reduced_mdp()

    for group, action in set(zip(ids[states].tolist(), actions.tolist(), strict=True)):
        taken = (ids[states] == group) & (actions == action)
        moves = np.bincount(ids[successors[taken & ~ended]], minlength=m) / taken.sum()
        np.testing.assert_allclose(mdp.transitions.to_dense()[group, action], moves, atol=1e-12)
        assert mdp.rewards[group, action] == pytest.approx(rewards[taken].mean())


@pytest.fixture
def line():
    """0 -> 1 -> 2 with action 0, and 0 -> 2 with action 1. States 0 and 1 share id 0."""
    abstraction = StateAbstraction(3, 2, 2)
    abstraction.set_labels([0, 0, 1])
    abstraction.observe([0, 0, 0, 1, 0], [0, 0, 0, 0, 1], 9.0, [1, 1, 1, 2, 2], [0, 0, 0, 1, 1])
    return abstraction


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([4, 8, 0], [5, 4]),
        (torch.tensor([[4, 1], [8, 2], [0, 0]]), [5, 1]),
        (np.arange(18).reshape(3, 2, 3), [(3 * 1 + 8) / 4, 5]),
        (lambda states, actions, successors: successors == 2, [0.25, 1]),
    ],
)
def test_new_rewards_are_averaged_over_the_steps_taken(line, rewards, expected):
    before, saved = line.reduced_mdp(), line.state_dict()
    after = line.reduced_mdp(rewards=rewards)

    assert after.rewards[0].tolist() == expected
    assert torch.equal(after.transitions.to_dense(), before.transitions.to_dense())
    assert line.reduced_mdp().rewards[0].tolist() == [9, 9]
    assert same_state(line.state_dict(), saved)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ([1, 2], r"rewards\[abstraction.labels\]"),
        ([0, np.nan, 0], "nan for action 0 in state 1"),
        (lambda *steps: [1.0], "one for each"),
    ],
)
def test_bad_rewards_are_named(line, rewards, message):
    with pytest.raises(ValueError, match=message):
        line.reduced_mdp(rewards=rewards)


def serves_every_goal(abstraction, maze):
    cells, mdp = torch.arange(abstraction.n_states) // 20, maze.mdp
    for goal in range(len(maze.cells) - 1):
        plan = abstraction.reduced_mdp(rewards=cells == goal).solve().policy[abstraction.labels]
        rewards = torch.zeros_like(mdp.rewards).index_fill_(0, torch.tensor(goal), 1)
        truth = TabularMDP(mdp.transitions, rewards, mdp.terminations, mdp.initial)
        choices = torch.eye(4)[plan].view(-1, 20, 4).mean(1)
        if truth.evaluate(choices)[0] < 0.95 * truth.solve().values[0]:
            return False
    return True


def test_the_groups_of_the_dynamics_serve_new_goals():
    maze, served = Maze(4, layout_seed=1), 0
    for seed in range(8):
        env = AddDistractor(gym.wrappers.TimeLimit(maze, 100), 20)
        abstraction = abstraction_for(env, objective="dynamics", seed=seed)
        explore(env, abstraction)
        served += serves_every_goal(abstraction, maze)

    # In about one run of five, the cell beside the exit is tried too seldom to plan well in.
    assert served >= 5
