"""A change of the task is noticed, and a task that stays the same loses nothing."""

import gymnasium as gym
import numpy as np
import pytest

from tests.abstraction.helpers import abstraction_for, random_steps, same_state, small_block_mdp
from voi_torch import StateAbstraction, TransitionCounts
from voi_torch.mdp.changes import past_matters


def feed(abstraction, n_steps, best, rng, noise=0.0):
    """Count one-step episodes, in which an agent mostly takes action ``state % 2``."""
    for _ in range(n_steps // 500):
        states = rng.integers(abstraction.n_states, size=500)
        actions = (states + (rng.random(500) < 0.2)) % 2
        rewards = (actions == best(states)) + noise * rng.normal(size=500)
        abstraction.observe(states, actions, rewards, states, True)


def weight(abstraction):
    return abstraction.counts.experience()[1].weights.sum()


@pytest.mark.parametrize(("n", "noise"), [(40, 0), (400, 0), (40, 1)])
def test_the_plan_follows_a_new_reward(n, noise):
    abstraction, rng, states = StateAbstraction(n, 2, 8), np.random.default_rng(0), np.arange(n)
    feed(abstraction, 101_000, lambda x: x % 2, rng, noise)
    assert (abstraction.changed_at, weight(abstraction)) == (0, 101_000)

    feed(abstraction, 12_000, lambda x: x // 2 % 2, rng, noise)

    assert abstraction.changed_at > 101_000
    assert np.mean(abstraction.policy().numpy() == states // 2 % 2) >= 0.95
    assert abstraction.counts.visits().sum() == abstraction.steps == 113_000
    # Half of the states pay as before, and keep their steps.
    assert 0.5 < weight(abstraction) / 113_000 < 0.6


def test_one_new_wall_replaces_only_its_own_steps_and_a_resumed_run_does_the_same():
    def walk(abstraction, n_steps, wall, rng):
        for _ in range(n_steps // 500):
            states, actions = rng.integers(10, size=500), rng.integers(2, size=500)
            moves = actions * (states != wall)
            abstraction.observe(states, actions, 1.0 * (states == 9), (states + moves) % 10)

    abstraction, resumed = StateAbstraction(10, 2), StateAbstraction(10, 2)
    walk(abstraction, 20_000, None, np.random.default_rng(0))
    walk(abstraction, 1000, 4, np.random.default_rng(1))
    resumed.load_state_dict(abstraction.state_dict())
    for one in (abstraction, resumed):
        walk(one, 5000, 4, np.random.default_rng(2))

    assert abstraction.counts.to_mdp().transitions.to_dense()[4, 1, 4] == 1
    assert weight(abstraction) == 26_000 - abstraction.counts.to_tensor()[4, 1, 5]
    assert same_state(abstraction.state_dict(), resumed.state_dict())


@pytest.mark.parametrize(
    "make", [lambda: gym.make("FrozenLake8x8-v1"), lambda: small_block_mdp(reward_noise=1.0)]
)
def test_a_noisy_task_that_stays_the_same_loses_nothing(make):
    abstraction, steps = abstraction_for(make()), random_steps(make(), 24_000)
    for first in range(0, 24_000, 1000):
        abstraction.observe(*(column[first : first + 1000] for column in steps))

    assert (abstraction.changed_at, weight(abstraction)) == (0, 24_000)


@pytest.mark.parametrize("n", [20, 2000])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, k: 1000.0 * (rng.random(k) < 0.01),
        lambda rng, k: rng.lognormal(sigma=2, size=k),
        lambda rng, k: 1e6 + rng.normal(size=k),
    ],
)
def test_rare_prizes_and_large_offsets_are_no_change(draw, n):
    abstraction, rng = StateAbstraction(n, 2), np.random.default_rng(0)
    for k in [4000] * 6 + [1_000_000] + [4000] * 6:
        states, actions = rng.integers(n, size=k), rng.integers(2, size=k)
        abstraction.observe(states, actions, draw(rng, k), states, True)

    assert abstraction.changed_at == 0


def test_a_new_policy_is_no_change_where_states_hide_something():
    abstraction, rng, action = StateAbstraction(3, 2), np.random.default_rng(0), 0
    for step in range(24_000):
        # State 1 or 2 shows the action before the last, and state 0 hides it.
        action = int(rng.random() < (0.5 if step < 16_000 else 0.97))
        abstraction.record(1 + step % 2, action, 0.0, 0)
        abstraction.record(0, 0, float(action), 1 + action, truncated=True)

    assert abstraction.changed_at == 0


@pytest.mark.parametrize("remembers", [False, True])
def test_the_past_matters_only_to_a_chain_with_memory(remembers):
    rng, states = np.random.default_rng(0), [0, 1]
    for _ in range(4000):
        back = states[-2] if remembers and rng.random() < 0.3 else rng.integers(5)
        states.append(back if rng.random() < 0.7 else states[-1])
    counts = TransitionCounts(5)
    counts.observe(states[:-1], 0, 0.0, states[1:])

    assert past_matters(counts.ledger.latest_steps(), 1) == remembers
