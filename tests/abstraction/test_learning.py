"""What the groups and the planner achieve, scored in the true model."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.abstraction.helpers import (
    abstraction_for,
    explore,
    random_steps,
    same_partition,
    small_block_mdp,
)
from voi_torch import StateAbstraction, TabularMDP
from voi_torch.envs import Scorer, ground_mdp


def value_error(abstraction, env):
    """Return the visit-weighted deviation of the reduced MDP's values over the true ones' own."""
    values = abstraction.reduced_mdp().solve().values[abstraction.labels]
    truth, visits = ground_mdp(env).solve().values, abstraction.counts.visits().sum(1)
    return np.sqrt(np.cov(values - truth, aweights=visits) / np.cov(truth, aweights=visits))


def test_taxi_shrinks_to_a_true_model_that_loses_nothing():
    env = gym.make("Taxi-v4")
    abstraction = abstraction_for(env)
    explore(env, abstraction)

    assert abstraction.warmed_up
    assert abstraction.steps < 7000
    assert abstraction.n_groups == 64
    assert value_error(abstraction, env) < 0.1
    assert Scorer(env)(abstraction.policy()) > 0.99
    assert (abstraction.classes == -1).all()


def test_the_planner_finds_the_true_values_of_the_cliff():
    env = gym.make("CliffWalking-v1")
    abstraction = abstraction_for(env, discount=0.9)
    explore(env, abstraction, 2000, until_ready=False)

    truth = TabularMDP.from_env(env).solve(0.9).q_values
    torch.testing.assert_close(abstraction.q_values()[:37], truth[:37], rtol=1e-4, atol=1e-4)
    assert abstraction.q_values([36]).max() == pytest.approx(-7.458, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "n_steps"), [("voi_torch/FourRooms-v0", 50_000), ("voi_torch/BlockMDP-v0", 20_000)]
)
def test_logged_data_give_a_true_model_and_a_good_policy(name, n_steps):
    env = gym.make(name)
    abstraction = abstraction_for(env)
    abstraction.observe(*random_steps(env, n_steps))

    assert value_error(abstraction, env) < 0.15
    assert Scorer(env)(abstraction.policy()) >= 0.95


@pytest.mark.parametrize("objective", ["control", "decode", "dynamics"])
@pytest.mark.parametrize("layout", [1, 2])
def test_hidden_states_are_decoded_exactly(objective, layout):
    env = small_block_mdp(layout_seed=layout, reward_noise=0.3)
    abstraction = abstraction_for(env, objective=objective)
    abstraction.observe(*random_steps(env, 8000))

    hidden = env.unwrapped.hidden_states
    assert same_partition(abstraction.classes, hidden)
    assert objective == "control" or same_partition(abstraction.labels, hidden)


def test_decoding_lets_the_planner_do_with_few_steps():
    env = gym.make("voi_torch/BlockMDP-v0")
    scores = {}
    for objective in ("control", "compress"):
        abstraction = abstraction_for(env, objective=objective)
        explore(env, abstraction, 4500, until_ready=False)
        scores[objective] = Scorer(env)(abstraction.q_values().argmax(1))

    assert scores["control"] > 0.9 > 0.7 > scores["compress"]


@pytest.mark.parametrize("objective", ["control", "decode", "compress", "dynamics"])
@pytest.mark.parametrize("max_groups", [1, 2, 4])
def test_groups_never_exceed_the_limit(objective, max_groups):
    env = small_block_mdp()
    abstraction = abstraction_for(env, max_groups, objective=objective)
    explore(env, abstraction, 1000, until_ready=False)

    assert abstraction.labels.max() < max_groups
    assert abstraction.n_groups == len(abstraction.labels.unique())
    assert abstraction.reduced_mdp().n_states == max_groups


def test_an_untried_action_is_never_preferred():
    abstraction = StateAbstraction(2, 3)
    abstraction.observe([0, 1] * 5, [1, 2] * 5, [-5.0] * 10, [1, 0] * 5)
    abstraction.set_labels([0, 1])

    assert abstraction.q_values().argmax(1).tolist() == [1, 2]
    assert abstraction.policy().tolist() == [1, 2]


def test_dynamics_finds_the_pairs_of_a_cycle_without_rewards():
    pairs = np.arange(3001) % 3
    path = 2 * pairs + np.random.default_rng(0).integers(2, size=3001)
    abstraction = StateAbstraction(6, 1, objective="dynamics")
    abstraction.observe(path[:-1], 0, 0.0, path[1:])

    assert same_partition(abstraction.labels, [0, 0, 1, 1, 2, 2])


def test_a_lag_groups_states_whose_paths_meet_later():
    # 0 -> 2 -> 4 and 1 -> 3 -> 4 meet after two steps. From 4 the path is 5, 6, 7.
    sources, successors = [0, 1, 2, 3, 4, 5, 6, 7] * 40, [2, 3, 4, 4, 5, 6, 7, 7] * 40
    labels = {}
    for lag in (1, 2):
        abstraction = StateAbstraction(8, 1, objective="dynamics", lag=lag)
        abstraction.observe(sources, 0, 0.0, successors)
        labels[lag] = abstraction.labels

    assert same_partition(labels[1], [0, 1, 2, 2, 3, 4, 5, 5])
    assert same_partition(labels[2], [0, 0, 1, 1, 2, 3, 3, 3])


@pytest.mark.parametrize("objective", ["control", "compress", "dynamics"])
@pytest.mark.parametrize("as_function", [False, True])
def test_states_with_different_features_are_kept_apart(objective, as_function):
    env, parity = small_block_mdp(), np.arange(100) % 2
    features = (lambda states: states % 2) if as_function else parity
    abstraction = abstraction_for(env, objective=objective, features=features)
    abstraction.observe(*random_steps(env, 6000))

    labels = abstraction.labels.numpy()
    assert not set(labels[parity == 0]) & set(labels[parity == 1])
    assert Scorer(env)(abstraction.policy()) > 0.8


def test_forgetting_follows_a_change_that_plain_counts_miss():
    rng = np.random.default_rng(0)
    policies = []
    for forgetting in (None, 1 - 1 / 200):
        abstraction = StateAbstraction(4, 2, forgetting=forgetting)
        for step in range(5000):
            state, action, successor = rng.integers([4, 2, 4]).tolist()
            abstraction.record(
                state, action, float(action == (state + (step > 4000)) % 2), successor
            )
        policies.append(abstraction.policy().tolist())
        assert abstraction.counts.to_tensor().sum() == 5000

    assert policies == [[0, 1, 0, 1], [1, 0, 1, 0]]


def test_ids_rest_once_the_model_is_known():
    env = gym.make("CliffWalking-v1")
    abstraction = abstraction_for(env)
    explore(env, abstraction, 2000, until_ready=False)
    labels, version = abstraction.labels, abstraction.version
    for step in zip(*random_steps(env, 20_000), strict=True):
        abstraction.record(*step)

    assert torch.equal(abstraction.labels, labels)
    assert 1 <= abstraction.version - version <= 5
