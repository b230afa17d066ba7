"""When the warm-up ends."""

import gymnasium as gym
import numpy as np
import pytest

from tests.abstraction.helpers import abstraction_for, explore, small_block_mdp
from voi_torch import StateAbstraction, TransitionCounts
from voi_torch.envs import AddDistractor, Lock, Scorer
from voi_torch.exploration.actor import Table
from voi_torch.exploration.stopping import (
    MAX_STEPS,
    PATIENCE,
    Phase,
    next_phase,
    next_phase_in_cells,
)
from voi_torch.exploration.trial import Trial
from voi_torch.mdp.experience import RewardScale
from voi_torch.mdp.planning import Plan
from voi_torch.wrappers import AggregateObservation


def phase(rewards=(0, 0, 1), tries=(500, 500, 500), strangers=0, steps=1500, gap=None):
    """Judge one-step episodes from state 0, and from ``strangers`` states that were met once."""
    counts, actions = TransitionCounts(strangers + 1, 3), np.repeat([0, 1, 2], tries)
    counts.observe(0 * actions, actions, np.array(rewards, float)[actions], 0, True)
    if strangers:
        counts.observe(1 + np.arange(strangers), 0, 0.0, 0, True)
    experience = counts.experience()[1]
    return next_phase(experience, Plan(experience, 0.99), steps, gap, tolerance=0.1)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"steps": 300}, Phase.CHECKING),
        # The plan earns 1 and the random policy a third, so a tenth of the gain is 0.067.
        ({"steps": 300, "gap": 0.06}, Phase.READY),
        ({"steps": 300, "gap": 0.07}, Phase.EXPLORING),
        ({"steps": 300, "tries": (0, 500, 500), "gap": 0}, Phase.EXPLORING),
        ({"steps": 300, "rewards": (1, 1, 1)}, Phase.EXPLORING),
        ({"steps": 300, "rewards": (0, 0, -1)}, Phase.EXPLORING),
        ({"steps": 600, "rewards": (0, 0, -1)}, Phase.READY),
        ({"strangers": 200, "gap": 0}, Phase.EXPLORING),
        ({"strangers": 200, "steps": PATIENCE}, Phase.READY),
        ({"tries": (0, 500, 500), "steps": PATIENCE}, Phase.EXPLORING),
        ({"tries": (0, 500, 500), "steps": MAX_STEPS}, Phase.READY),
        ({"tries": (9000,) * 3, "strangers": 900, "steps": PATIENCE - 1}, Phase.CHECKING),
        ({"tries": (9000,) * 3, "strangers": 900, "steps": PATIENCE}, Phase.READY),
    ],
)
def test_the_rule(case, expected):
    assert phase(**case) is expected


@pytest.mark.parametrize("earned", [1.0, 5.0])
def test_a_trial_measures_how_far_returns_are_from_the_prediction(earned):
    origin, one = np.zeros((1, 2), int), np.ones(1)
    trial = Trial(
        Table(origin, origin, 3 * one, one, origin[0, :1], 0 * one),
        0.9,
        RewardScale(0, 1, 0, 1),
        None,
    )
    for _ in range(100):
        trial.learn(0, 0, earned, 0, ended=True)

    assert trial.gap == pytest.approx(2 - 2 / 100**0.5)


def test_a_plan_that_fails_in_real_episodes_is_not_handed_over():
    def warm_up(honest):
        abstraction = StateAbstraction(1, 10)
        while not abstraction.warmed_up:
            action = abstraction.explore(0)
            # The best action stops paying when the first plan has been made.
            pays = action == 3 and (honest or abstraction.steps < 250)
            abstraction.record(0, action, float(pays), 0, True)
        return abstraction.steps

    assert warm_up(honest=True) == 350
    assert warm_up(honest=False) > 1000


@pytest.mark.parametrize(("scale", "offset"), [(1, -10), (1, 1e4), (1e-6, 0), (1e6, 100)])
def test_the_rewards_offset_and_scale_change_nothing(scale, offset):
    runs = []
    for change in (float, lambda reward: scale * reward + offset):
        env = gym.wrappers.TransformReward(small_block_mdp(), change)
        explore(env, abstraction := abstraction_for(env))
        runs.append((abstraction.steps, abstraction.labels.tolist()))

    assert runs[0] == runs[1]


def test_the_warm_up_goes_on_until_a_goal_is_found():
    env = AddDistractor(gym.make("CliffWalking-v1"), 10)
    abstraction = abstraction_for(env)
    explore(env, abstraction)

    assert Scorer(env)(abstraction.policy()) > 0.5  # Standing still scores 0.


@pytest.mark.parametrize("reward", [0.0, -1.0, 1.0])
def test_constant_rewards_in_an_endless_episode_end_the_warm_up(reward):
    abstraction, state = StateAbstraction(12, 2, 4), 0
    while not abstraction.warmed_up:
        action = abstraction.explore(state)
        successor = (state + 2 * action - 1) % 12
        abstraction.record(state, action, reward, state := successor)

    assert abstraction.steps < 6000
    assert abstraction.n_groups == 4
    assert abstraction.q_values().flatten().tolist() == pytest.approx([100 * reward] * 24, rel=1e-3)


@pytest.mark.parametrize("layout", range(2))
def test_ids_that_will_be_held_or_serve_any_reward_get_a_longer_warm_up(layout):
    steps = []
    for options in ({}, {"online": False}, {"objective": "dynamics"}):
        inner = small_block_mdp(n_hidden=8, n_emissions=30, layout_seed=layout)
        env = AggregateObservation(inner, **options)
        env.reset(seed=0)
        steps.append(env.abstraction.steps)

        assert Scorer(env)(env.abstraction.policy()) > (0.97 if options else 0.8)
    assert 1.3 * steps[0] < min(steps[1:])


def test_a_deep_lock_is_opened_despite_misleading_rewards():
    lock = Lock(30)
    env = AggregateObservation(lock, 128)
    env.reset(seed=0)

    assert lock.opened_in < 600  # Trying every pair once takes 540 episodes.
    policy = env.abstraction.policy()[:90].view(30, 3)[:, :2]
    assert (policy.numpy() == lock.code).mean() > 0.95


@pytest.mark.parametrize(("warming_up", "expected"), [(True, 3300), (False, 3600)])
def test_refits_come_sooner_in_a_warm_up(warming_up, expected):
    abstraction = StateAbstraction(10_000, 2, 4, objective="compress")
    if warming_up:
        abstraction.explore(0)
    states = np.arange(3000)
    abstraction.observe(states, 0, 1.0 * (states % 2), states + 1)
    while abstraction.version == 1:
        abstraction.record(0, 0, 0.0, 1)

    assert abstraction.steps == expected


@pytest.mark.parametrize(
    ("reward", "steps", "gap", "expected"),
    [
        (1, 900, None, Phase.EXPLORING),
        (1, 30_000, None, Phase.CHECKING),
        (1, 30_000, 4, Phase.READY),
        (1, 30_000, 20, Phase.EXPLORING),
        (-1, 30_000, None, Phase.EXPLORING),
        (-1, PATIENCE, None, Phase.READY),
    ],
)
def test_cells_end_early_only_with_a_plan_that_none_could_beat(reward, steps, gap, expected):
    # Action 0 stays, and action 1 ends the episode. If steps cost, it takes 30 tries on average.
    counts, actions = TransitionCounts(1, 2), np.arange(600) % 2
    counts.observe(
        0 * actions, actions, reward, 0, (actions == 1) if reward > 0 else np.arange(600) % 60 == 1
    )
    plan = Plan(counts.experience()[1], 0.99)

    assert next_phase_in_cells(plan, steps, gap, tolerance=0.1) is expected


def test_a_plan_with_a_margin_avoids_the_edge_and_what_is_little_known():
    # From state 0, actions lead to 1, where a slip is fatal, to 2, seldom seen, and to 3.
    steps = [(0, a, a + 1, False) for a in range(3)] + [(1, 0, 1, False), (1, 1, 1, True)]
    steps = 50 * [*steps, (3, 0, 3, False)] + [(2, 0, 2, False)]
    counts, (states, actions, after, ended) = TransitionCounts(4, 3), np.transpose(steps)
    counts.observe(states, actions, 1.0, after, ended)
    plain, wary = (Plan(counts.experience()[1], 0.9, margin=x).q_values[:3] for x in (False, True))

    assert plain == pytest.approx([10] * 3)
    assert wary[2] > max(wary[:2]) + 0.5
