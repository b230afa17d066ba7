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
from voi_torch.envs import AddDistractor, Scorer


def test_taxi_shrinks_to_a_few_groups_that_lose_nothing():
    env = gym.make("Taxi-v4")
    abstraction = abstraction_for(env)
    explore(env, abstraction)

    assert abstraction.warmed_up
    assert abstraction.steps < 12_000
    assert abstraction.n_groups <= 20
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
    ("name", "n_steps", "most"),
    [("voi_torch/FourRooms-v0", 50_000, 10), ("voi_torch/BlockMDP-v0", 20_000, 15)],
)
def test_logged_data_give_few_groups_and_a_good_policy(name, n_steps, most):
    env = gym.make(name)
    abstraction = abstraction_for(env)
    abstraction.observe(*random_steps(env, n_steps))

    assert abstraction.n_groups <= most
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


def test_the_warm_up_goes_on_until_a_goal_is_found():
    env = AddDistractor(gym.make("CliffWalking-v1"), 10)
    abstraction = abstraction_for(env)
    explore(env, abstraction)

    assert Scorer(env)(abstraction.policy()) > 0.5  # Standing still scores 0.


@pytest.mark.parametrize("objective", ["control", "decode", "compress", "dynamics"])
@pytest.mark.parametrize("max_groups", [1, 2, 4])
def test_groups_never_exceed_the_limit(objective, max_groups):
    env = small_block_mdp()
    abstraction = abstraction_for(env, max_groups, objective=objective)
    explore(env, abstraction, 1000, until_ready=False)

    assert abstraction.labels.max() < max_groups
    assert abstraction.n_groups == len(abstraction.labels.unique())
    assert abstraction.reduced_mdp().n_states == max_groups


@pytest.mark.parametrize("reward", [0.0, -1.0, 1.0])
def test_constant_rewards_in_an_endless_episode_end_the_warm_up(reward):
    abstraction, state = StateAbstraction(12, 2, 4), 0
    for _ in range(10_000):
        action = abstraction.explore(state)
        successor = (state + 2 * action - 1) % 12
        abstraction.record(state, action, reward, state := successor)
        if abstraction.warmed_up:
            break

    assert abstraction.warmed_up
    assert abstraction.n_groups == 4
    assert abstraction.q_values().flatten().tolist() == pytest.approx([100 * reward] * 24, rel=1e-3)


def test_a_combination_lock_is_opened():
    code, abstraction, state = (
        np.random.default_rng(0).integers(3, size=25),
        StateAbstraction(26, 3),
        0,
    )
    while not abstraction.warmed_up:
        action = abstraction.explore(state)
        successor = state + 1 if action == code[state] else 0
        abstraction.record(state, action, float(successor == 25), successor, successor == 25)
        state = successor % 25

    assert abstraction.policy()[:25].tolist() == code.tolist()
    assert abstraction.steps < 10_000  # A random policy would need 3 ** 25.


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


def test_an_id_keeps_its_action_when_states_change_their_minds():
    def teach(best, n_steps):
        states, actions, successors = rng.integers(0, [[8], [2], [8]], size=(3, n_steps))
        abstraction.observe(states, actions, actions == best[states], successors)
        abstraction.refit()
        assert abstraction.policy().tolist() == best.tolist()
        return abstraction.labels.tolist()

    rng, abstraction = np.random.default_rng(0), StateAbstraction(8, 2, 4)
    before = teach(np.array([0, 0, 0, 0, 0, 0, 0, 1]), 500)
    # By overlap alone, the id that meant action 0 would now mean action 1.
    after = teach(np.array([0, 1, 1, 1, 1, 1, 1, 1]), 5000)

    assert after == [before[0]] + [before[7]] * 7


def test_ids_rest_once_the_model_is_known():
    env = gym.make("CliffWalking-v1")
    abstraction = abstraction_for(env)
    explore(env, abstraction, 2000, until_ready=False)
    labels, version = abstraction.labels, abstraction.version
    for step in zip(*random_steps(env, 20_000), strict=True):
        abstraction.record(*step)

    assert torch.equal(abstraction.labels, labels)
    assert 1 <= abstraction.version - version <= 5


def test_the_reduced_model_offers_no_shortcut_that_the_states_lack():
    env = gym.make("Taxi-v4")
    abstraction = abstraction_for(env)
    explore(env, abstraction)
    model, score = abstraction._current_model(), Scorer(env)
    actions = model.q_values.argmax(axis=1)
    best = np.zeros(500, dtype=int)
    best[model.states] = actions
    plain_scores = []
    for seed in range(8):
        # Cut each action's group at a random value, which often misleads the pooled model.
        cuts = np.random.default_rng(seed).choice(model.plan.values, 6)
        labels = np.zeros(500, dtype=int)
        labels[model.states] = actions + 6 * (model.plan.values > cuts[actions])
        for meant, scores in ((np.arange(12) % 6, []), (np.full(12, -1), plain_scores)):
            policy = model.reduced(labels[model.states], 12, meant).solve().policy
            scores.append(score(policy[labels]))
            assert meant.min() < 0 or scores[-1] > score(best) - 0.02

    assert min(plain_scores) < 0.8


def test_states_leave_an_id_that_the_agent_gets_wrong():
    def play(choose, n_steps):
        for state, successor in rng.integers(8, size=(n_steps, 2)).tolist():
            action = choose(state) if rng.random() < 0.8 else int(rng.integers(2))
            abstraction.record(state, action, float(action == (state == 7)), successor)

    rng, abstraction = np.random.default_rng(0), StateAbstraction(8, 2, 4)
    play(lambda state: int(rng.integers(2)), 500)
    before = abstraction.labels.tolist()
    play(lambda state: int(state == 7), 1000)
    assert abstraction.labels.tolist() == before

    play(lambda state: int(abstraction.id_of(state) not in before), 10_000)

    assert abstraction.labels[:7].tolist() == before[:7]
    assert abstraction.id_of(7) not in before


@pytest.mark.parametrize("layout", range(4))
def test_the_warm_up_outlasts_noise_and_a_thorough_one_goes_further(layout):
    steps = []
    for thorough in (False, True):
        env = small_block_mdp(n_hidden=8, n_emissions=30, reward_noise=0.5, layout_seed=layout)
        abstraction = abstraction_for(env)
        abstraction.thorough = thorough
        explore(env, abstraction)
        steps.append(abstraction.steps)

        assert Scorer(env)(abstraction.policy()) > (0.9 if thorough else 0.8)
    assert steps[0] < steps[1]


def test_ids_move_ever_more_rarely_under_an_agent_that_never_learns():
    rng, abstraction, churn = np.random.default_rng(0), StateAbstraction(16, 2, 16), []
    abstraction.register_refit_hook(lambda report: churn.append(report.metrics["churn"]))
    for size in [500] * 200:
        states, successors, actions = rng.integers(0, [[16], [16], [2]], size=(3, size))
        actions *= rng.random(size) < (0.2 if abstraction.steps else 1)
        abstraction.observe(states, actions, actions == (states > 11), successors)

    assert 3 <= sum(share > 0 for share in churn[1:]) <= 6
