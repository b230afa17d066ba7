"""Environments whose true transitions are known, and ways to read a wrapper's counts."""

from collections import Counter

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Line(gym.Env):
    """Goes 0 -> 1 -> 2 under any action, pays 1 a step, and terminates at 2."""

    def __init__(self):
        self.observation_space = spaces.Discrete(3)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, 1.0, self.position == 2, False, {}


class Witness(gym.Env):
    """Wanders over ``n`` random observations of a space, and keeps a log of what it really did.

    Each entry of ``log`` is (observation, action, reward, next observation, terminated).
    """

    def __init__(self, space=None, n=6, ending=0.15):
        self.observation_space = spaces.Discrete(n) if space is None else space
        self.action_space = spaces.Discrete(2)
        self.observation_space.seed(0)
        samples = (self.observation_space.sample() for _ in range(n))
        self.views = list(range(n) if space is None else samples)
        self.ending, self.log = ending, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(len(self.views)))
        return self.views[self.position], {}

    def step(self, action):
        before = self.position
        self.position = int(before + action + self.np_random.integers(2)) % len(self.views)
        terminated, truncated = (self.np_random.random(2) < self.ending).tolist()
        reward = float(action == before % 2)
        after = self.views[self.position]
        self.log.append((self.views[before], int(action), reward, after, terminated))
        return after, reward, terminated, truncated, {}


class Sabotage(gym.Wrapper):
    """Replaces the next step's observation or reward, once."""

    def __init__(self, env):
        super().__init__(env)
        self.bad = {}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        bad, self.bad = self.bad, {}
        return bad.get("observation", observation), bad.get("reward", reward), *rest


def counted(abstraction):
    """Return the counts as {(state, action, next state): count}."""
    counts = abstraction.counts.to_tensor()
    keys = map(tuple, counts.indices().T.tolist())
    return Counter(dict(zip(keys, counts.values().tolist(), strict=True)))


def moves(abstraction):
    """Return the counts as {(state, next state): count}."""
    totals = Counter()
    for (state, _, successor), count in counted(abstraction).items():
        totals[state, successor] += count
    return dict(totals)


def witnessed(logs, encode=int):
    """Return what ``counted`` should give for these ``Witness`` logs."""
    return Counter((encode(s), a, encode(t)) for log in logs for s, a, _, t, _ in log)


def play(env, steps, seed=0, reset=True):
    """Take random actions in one environment, and return the observations."""
    seen = [env.reset(seed=seed)[0]] if reset else []
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=steps).tolist():
        observation, _, terminated, truncated, _ = env.step(action)
        seen.append(observation)
        if terminated or truncated:
            seen.append(env.reset()[0])
    return seen


def small_block_mdp():
    """Return a block MDP whose groups take a few refits to find."""
    from voi_torch.envs import BlockMDP

    return gym.wrappers.TimeLimit(BlockMDP(n_hidden=4, n_actions=2, n_emissions=15), 50)
