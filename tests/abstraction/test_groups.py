"""Which states share an id, and how ids change."""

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
from voi_torch import StateAbstraction, VoIAggregator
from voi_torch.envs import Scorer
from voi_torch.mdp.planning import Plan


def teach(abstraction, rewards, tries=1, noise=0.0):
    """Try every pair of one-step episodes with mean ``rewards``, ``[n, A]``, and refit.

    The noise alternates in sign, so that an even number of tries leaves the means exact.
    """
    rewards = np.asarray(rewards, dtype=float)
    states, actions, turns = np.indices((*rewards.shape, tries)).reshape(3, -1)
    paid = rewards[states, actions] + noise * (-1) ** turns
    abstraction.auto_refit = False
    abstraction.observe(states, actions, paid, states, True)
    abstraction.refit()
    return abstraction.labels.tolist()


def test_the_groups_are_the_aggregators_fit(monkeypatch, device):
    fits, fit = [], VoIAggregator.fit

    def spy(self, *args, **kwargs):
        fits.append((self, fit(self, *args, **kwargs)))
        return fits[-1][1]

    monkeypatch.setattr(VoIAggregator, "fit", spy)
    abstraction = abstraction_for(small_block_mdp(), 3).to(device)
    abstraction.observe(*random_steps(small_block_mdp(), 3000))
    (_, decoding), (_, grouping) = fits[0], fits[-1]

    assert all(owner is abstraction.aggregator for owner, _ in fits)
    assert all(result.labels.device.type == device.type for _, result in fits)
    assert same_partition(decoding.labels.cpu(), abstraction.classes.cpu())
    assert len(decoding.alpha) == 5 > len(grouping.alpha) == 3
    assert torch.equal(abstraction.psi, abstraction.aggregator.psi)
    assert any(
        sorted(result.theta.float().tolist()) == sorted(abstraction.theta.tolist())
        for _, result in fits[1:]
    )


def test_theta_holds_each_groups_action_and_value():
    abstraction = StateAbstraction(4, 2, 2)
    labels = teach(abstraction, [[1, 0], [1, 0], [0, 2], [0, 2]])

    expected = torch.tensor([[0.5**0.5, 0, 0], [0, 0.5**0.5, 3]])
    torch.testing.assert_close(abstraction.theta[labels[::2], :3], expected)


def test_a_group_shares_both_action_and_value():
    rewards = [[1, 0], [1.01, 0], [0, 1], [0, 1.01], [2, 0], [2.01, 0], [0, 2], [0, 2.01]]

    assert same_partition(teach(StateAbstraction(8, 2, 4), rewards), [0, 0, 1, 1, 2, 2, 3, 3])


def test_equal_actions_do_not_part_states():
    # State 2 may take either action. With the first, it would need a third group.
    rewards = [[0, 1], [0, 1], [1, 1], [0, 1.1], [0, 2]]

    assert same_partition(teach(StateAbstraction(5, 2, 3), rewards), [0, 0, 0, 1, 2])


def test_spare_ids_part_states_that_differ_only_in_a_worse_action():
    rewards = [[1, 0], [1, 0], [1, 0.5], [1, 0.5], [2, 0], [2, 0]]

    assert same_partition(teach(StateAbstraction(6, 2, 5), rewards), [0, 0, 1, 1, 2, 2])


def test_states_that_fit_keep_their_own_numbers_or_ids():
    alike = np.tile([1, 0], (5, 1))

    assert teach(StateAbstraction(5, 2), alike) == [0, 1, 2, 3, 4]
    assert len(set(teach(StateAbstraction(50, 2, 8), alike)[:6])) == 6
    late = StateAbstraction(5, 2)
    late.observe([4, 2], [0, 1], [0.0, 1.0], [2, 3])
    late.refit()
    assert late.labels.tolist() == [0, 1, 2, 3, 4]


def test_noise_in_the_values_splits_no_group():
    rewards = np.column_stack([np.repeat([1, 2], 20) + np.linspace(0, 0.1, 40), np.full(40, -9)])

    assert len(set(teach(StateAbstraction(40, 2, 16), rewards, 4))) == 16
    assert len(set(teach(StateAbstraction(40, 2, 16), rewards, 4, noise=0.3))) == 2


def test_noisy_equal_values_do_not_outweigh_the_actions():
    best = np.arange(200) % 3
    rewards = np.eye(3)[best] + np.random.default_rng(0).normal(0, 0.1, (200, 3))
    abstraction = StateAbstraction(200, 3, 3)

    assert same_partition(teach(abstraction, rewards, 100, noise=1), best)


def test_groups_are_finest_where_the_plan_goes():
    # Episodes start in states 0 to 2. Equally many steps of one episode were spent in 3 to 5.
    abstraction = StateAbstraction(7, 1, 5, discount=0.0)
    abstraction.auto_refit, rewards = False, np.array([0, 1, 2, 10, 11.5, 13])
    for _ in range(50):
        for state in range(3):
            abstraction.record(state, 0, rewards[state], state, True)
    states = np.tile([3, 4, 5], 50)
    abstraction.observe(states, 0, rewards[states], np.roll(states, -1))
    abstraction.refit()

    assert same_partition(abstraction.labels, [0, 1, 2, 3, 3, 3, 4])


def test_states_that_were_never_left_get_ids_of_their_own():
    abstraction = StateAbstraction(20, 2, 8)
    abstraction.observe([0, 0, 1, 1], [0, 1, 0, 1], [0.0, 1.0, 0.0, 2.0], [1, 2, 3, 4], True)
    abstraction.refit()

    assert len(set(abstraction.labels[:6].tolist())) == 6


def test_an_id_is_kept_for_unseen_states_unless_the_actions_need_it():
    rewards = [[1, 0], [2, 0], [0, 1], [0, 2]]
    labels = teach(StateAbstraction(5, 2, 4), rewards)

    assert len(set(labels[:4])) == 3
    assert labels[4] not in labels[:4]
    assert same_partition(teach(StateAbstraction(5, 2, 2), [[1, 0], [0, 1]] * 2)[:4], [0, 1] * 2)


@pytest.mark.parametrize(("tries", "n_spare"), [(1, 4), (2, 1)])
def test_unseen_states_spread_over_as_many_ids_as_states_were_seen_once(tries, n_spare):
    abstraction = StateAbstraction(100, 1, 16)
    labels = teach(abstraction, [[1], [2], [3], [4]], tries)

    assert len(set(labels[4:]) - set(labels[:4])) == n_spare == abstraction.n_groups - 4
    assert [abstraction.id_of(state) for state in range(100)] == labels


def test_a_state_that_changes_its_mind_moves_and_the_ids_stay():
    abstraction = StateAbstraction(8, 2, 2)
    before = teach(abstraction, np.eye(2)[[1, 1, 1, 1, 1, 0, 0, 0]])
    after = teach(abstraction, np.eye(2)[[0, 1, 1, 1, 1, 0, 0, 0]], tries=1000)

    assert after == [before[7], *before[1:]]


def test_ids_follow_the_visits_and_not_the_numbering_of_the_fit():
    abstraction = StateAbstraction(8, 2, 4)
    abstraction.set_labels([3, 3, 3, 3, 1, 1, 1, 1])
    abstraction.hold_ids = False

    assert teach(abstraction, np.eye(2)[[0] * 4 + [1] * 4]) == [3, 3, 3, 3, 1, 1, 1, 1]


@pytest.mark.parametrize(("value", "noise", "stays"), [(0.503, 0, 1), (0.6, 0, 0), (0.6, 2, 1)])
def test_a_state_moves_only_for_a_gain_beyond_inertia_and_noise(value, noise, stays):
    abstraction = StateAbstraction(201, 2, 2)
    abstraction.set_labels([0] * 101 + [1] * 100)
    abstraction.hold_ids = False
    values = [0] * 100 + [value] + [1] * 100
    labels = teach(abstraction, np.column_stack([values, np.full(201, -99)]), 16, noise)

    assert labels == [0] * 100 + [1 - stays] + [1] * 100


@pytest.mark.parametrize(("tolerance", "stays"), [(0.005, True), (1e-5, False)])
def test_a_doubtful_change_of_action_waits_until_it_costs_the_tolerance(tolerance, stays):
    abstraction = StateAbstraction(41, 2, 2, tolerance=tolerance)
    abstraction.set_labels([0] * 21 + [1] * 20)
    abstraction.hold_ids = False
    labels = teach(abstraction, [[1, 0]] * 20 + [[0.99, 1]] + [[0, 1]] * 20, 100, 0.1)

    assert (labels[20] == labels[0]) == stays


def test_a_doubtful_action_that_was_never_tried_is_no_reason_to_stay():
    abstraction = StateAbstraction(41, 2, 2, tolerance=0.9)
    abstraction.set_labels([0] * 20 + [1] * 20 + [0])
    abstraction.hold_ids = False
    abstraction.record(40, 1, 0.2, 40, True)

    assert teach(abstraction, [[1, 0]] * 20 + [[0, 1]] * 20, 100, 0.5)[40] == 1


@pytest.mark.parametrize("max_groups", [12, 24])
def test_a_small_budget_still_gives_a_good_policy(max_groups):
    env = gym.make("Taxi-v4")
    abstraction = abstraction_for(env, max_groups)
    explore(env, abstraction)

    assert Scorer(env)(abstraction.policy()) > 0.98


def test_with_no_reward_the_dynamics_stand_in():
    rng, states = np.random.default_rng(0), np.arange(60).repeat(20)
    abstraction = StateAbstraction(60, 1, 3, objective="compress")
    abstraction.observe(states, 0, 0.0, states // 20 * 20 + rng.integers(20, size=1200))

    assert same_partition(abstraction.labels, np.arange(60) // 20)


@pytest.mark.parametrize("cut_short", [False, True])
def test_the_end_of_a_warm_up_regroups_afresh(cut_short):
    env = gym.make("Taxi-v4")
    abstraction, distortions = abstraction_for(env), []
    abstraction.register_refit_hook(lambda report: distortions.append(report.metrics["distortion"]))
    explore(env, abstraction, 3000 if cut_short else 30_000)
    if cut_short:
        abstraction.refit()
    fresh = abstraction_for(env)
    fresh.counts.merge(abstraction.counts)

    assert distortions[-1] == pytest.approx(fresh.refit().metrics["distortion"], rel=1e-3)


def test_final_observations_are_not_pooled_with_a_hidden_state():
    env = gym.make("voi_torch/NoisyMaze-v0", size=3, wall_share=0.0, n_symbols=10)
    abstraction = abstraction_for(env, objective="dynamics")
    abstraction.observe(*random_steps(env, 10_000))

    assert same_partition(abstraction.labels, np.arange(90) // 10)


def test_rounding_in_equal_values_does_not_outweigh_the_actions():
    best, (states, actions) = np.arange(200) % 3, np.indices((200, 3)).reshape(2, -1)
    rewards = (actions == best[states]) * (1 + 1e-12 * states)
    abstraction = StateAbstraction(200, 3, 3)
    abstraction.observe(states, actions, rewards, states, True)

    assert same_partition(abstraction.labels, best)


def test_of_several_fits_that_miss_the_tolerance_the_best_is_kept(monkeypatch):
    losses, fits, fit = iter([0.4, 0.1, 0.3, 0.2]), [], VoIAggregator.fit

    def worse_each_time(self, terms, **options):
        fits.append(fit(self, terms, **{**options, "start": None, "n_groups": 5 - len(fits)}))
        return fits[-1]

    monkeypatch.setattr(VoIAggregator, "fit", worse_each_time)
    monkeypatch.setattr(Plan, "loss", lambda *_: next(losses, 0))
    labels = teach(StateAbstraction(8, 1, 5), np.arange(8)[:, None])

    assert same_partition(labels, fits[1].labels)


def test_with_more_actions_than_ids_one_is_still_kept_for_unseen_states():
    labels = teach(StateAbstraction(21, 20, 18), np.eye(20))

    assert labels[20] not in labels[:20]


def test_a_spare_id_stays_spare():
    abstraction = StateAbstraction(21, 2, 8)
    abstraction.set_labels([5] + [0] * 10 + [1] * 10)
    abstraction.hold_ids, states = False, np.arange(1, 21).repeat(2)
    abstraction.observe(states, 0, 1.0 * (states > 10), states, True)
    abstraction.refit()

    assert abstraction.labels.tolist() == [5] + [0] * 10 + [1] * 10


def test_a_first_group_takes_the_number_of_a_member():
    abstraction = StateAbstraction(6, 1, objective="dynamics")
    abstraction.observe(np.arange(6), 0, 0.0, [2, 2, 4, 4, 0, 0])
    abstraction.refit()

    assert (abstraction.labels // 2).tolist() == [0, 0, 1, 1, 2, 2]


def test_an_observation_that_was_only_arrived_at_is_not_decoded_from_that_one_step():
    env = small_block_mdp()
    abstraction = StateAbstraction(102, 3)
    abstraction.observe(*random_steps(env, 3000))
    abstraction.record(0, 0, 0.0, 100, truncated=True)
    abstraction.refit()

    assert abstraction.id_of(100) == abstraction.id_of(101) not in abstraction.labels[:100]
