"""The verdict names the cause, and only a bad one warns."""

import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward

from tests.abstraction.helpers import random_steps, small_block_mdp
from voi_torch import StateAbstraction
from voi_torch.exploration.audit import Audit, Returns
from voi_torch.wrappers import AggregateObservation, vector


class Cue(gym.Env):
    """Shows 1 or 2, and then 0 for three steps. The last action pays if it names what was shown."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return 1 + self.cue, {}

    def step(self, action):
        self.time += 1
        return 0, float(self.time == 4 and action == self.cue), self.time == 4, False, {}


def taxi():
    return gym.make("Taxi-v4")


def lake():
    return gym.make("FrozenLake-v1", is_slippery=False)


def harsh_taxi():
    return TransformReward(taxi(), lambda reward: -1e9 if reward == -10 else reward)


def static():
    rng, space = np.random.default_rng(0), spaces.Box(0, 255, (4, 4), np.uint8)
    return TransformObservation(lake(), lambda _: rng.integers(256, size=(4, 4)), space)


def cart_without_speeds():
    return TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], spaces.Box(-5, 5, (2,)))


CASES = [
    (taxi, {}, "good"),
    (lake, {}, "good"),
    (small_block_mdp, {}, "good"),
    (lambda: gym.make("Blackjack-v1"), {}, "good"),
    (harsh_taxi, {"action_masks": False}, "good"),
    (lake, {"objective": "dynamics"}, "no decisions"),
    (taxi, {"max_groups": 4}, "too few groups"),
    (taxi, {"warmup_steps": 200}, "the warm-up ran out"),
    (taxi, {"warmup_steps": 1000}, "the warm-up ran out"),
    (lambda: gym.make("CartPole-v1"), {"warmup_steps": 1000}, "the warm-up ran out"),
    (lambda: TransformReward(lake(), lambda _: 0.0), {}, "no reward found"),
    (
        lambda: gym.make("MountainCarContinuous-v0", max_episode_steps=40),
        {"action_bins": 3, "warmup_steps": 5000},
        "no reward found",
    ),
    (static, {"encoder": bytes, "warmup_steps": 2000}, "observations do not recur"),
    (Cue, {"warmup_steps": 5000}, "observations are not Markov"),
    (cart_without_speeds, {"warmup_steps": 8000}, "observations are not Markov"),
]


@pytest.mark.parametrize(("make", "options", "verdict"), CASES)
def test_the_verdict_and_its_one_warning(make, options, verdict):
    env = AggregateObservation(make(), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.reset(seed=0)
        env.reset()
    diagnosis = env.abstraction.diagnose()

    assert diagnosis.verdict == verdict
    assert f"verdict: {verdict}. {diagnosis.advice}" in str(diagnosis)
    assert [verdict in str(one.message) for one in caught] == [True] * diagnosis.bad
    assert diagnosis.bad == (verdict not in ("good", "no decisions"))


@pytest.mark.parametrize("many", [False, True])
def test_the_returns_of_a_task_worked_by_hand(many):
    def make():  # The goal is two steps to the right, and time is up after those.
        return TimeLimit(gym.make("FrozenLake-v1", desc=["SFG"], is_slippery=False), 2)

    if many:
        env = vector.AggregateObservation(SyncVectorEnv([make] * 4))
    else:
        env = AggregateObservation(make())
    env.reset()
    found = env.abstraction.diagnose()

    assert (found.plan_return, found.predicted_return, found.promised_return) == (1, 1, 1)
    assert found.random_return == pytest.approx(1 / 16)
    assert (found.reward_error, found.next_group_error, found.new_share) == (0, 0, 0)


def test_errors_are_taken_on_steps_that_the_fit_has_not_seen():
    abstraction = StateAbstraction(4, 1)
    abstraction.observe([0, 0, 0, 0], 0, 1.0, [0, 1, 1, 1])
    abstraction.refit()
    abstraction.observe([0, 0], 0, [1.0, 3.0], [1, 2])
    found = abstraction.diagnose()

    assert found.reward_error == pytest.approx(math.sqrt(2))
    assert found.next_group_error == pytest.approx(1 - 0.75 / 2)
    assert found.new_share == 0.5


def test_logged_steps_leave_the_plan_unchecked_until_it_is_played():
    abstraction = StateAbstraction(16, 4)
    assert abstraction.diagnose().bad
    abstraction.observe(*random_steps(lake(), 20_000))
    assert abstraction.diagnose().verdict == "unchecked"

    found = AggregateObservation(lake(), abstraction=abstraction, frozen=True).check_plan()

    assert (found.good, found.plan_return, abstraction.steps) == (True, 1, 20_000)
    loaded = StateAbstraction(16, 4)
    loaded.load_state_dict(abstraction.state_dict())
    assert loaded.diagnose() == found
    abstraction.set_labels([0] * 16)
    assert abstraction.diagnose().verdict == "too few groups"


def test_a_plan_that_falls_short_for_want_of_steps_gets_more():
    env = AggregateObservation(gym.make("FrozenLake8x8-v1"))
    readiness = []
    env.abstraction.register_refit_hook(lambda _: readiness.append(env.abstraction.warmed_up))
    env.reset()

    assert env.abstraction.diagnose().good
    assert False in readiness[readiness.index(True) :]


def returns(plan, random, promised=1.0, blurred=False):
    plan, random = (np.column_stack([x, x]) for x in (plan, random))
    return Returns(plan, random, promised, promised, np.zeros(2), -math.inf, blurred)


@pytest.mark.parametrize(
    ("found", "passed"),
    [
        (returns([1, 1, 0.7] * 9, [0] * 5), True),
        (returns([1, 1, 0.7] * 9, [0] * 5, blurred=True), False),
        (returns([1, 0.5, 0.7] * 9, [0] * 5), False),
        (returns([1, 0, 1, 1], [0, 1, 0, 0], promised=0.5), False),
        (returns([1] * 5, [1] * 5), False),
    ],
)
def test_a_good_plan_clearly_beats_chance_and_keeps_its_promise(found, passed):
    assert found.passed == passed


def test_episodes_do_not_count_for_having_ended_sooner_than_others():
    audit = Audit(np.zeros((1, 2)), lambda _: returns([], []), True, 0.9, 100, 0, True, 0)
    for environment in range(5):
        audit.begin(environment)
    for environment in range(4):
        audit.note(environment, 0.0, True, False)
    assert audit.result() is None

    audit.note(4, 5.0, True, False)
    assert audit.result().of_plan()[0] == 1
