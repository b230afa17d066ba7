"""Environments and loops that the abstraction's tests share."""

import gymnasium as gym
import numpy as np
import torch

import voi_torch.envs  # noqa: F401  Registers the environments.
from voi_torch import StateAbstraction


def small_block_mdp(**options):
    shape = {"n_hidden": 5, "n_actions": 3, "n_emissions": 20, "layout_seed": 1}
    return gym.make("voi_torch/BlockMDP-v0", **{**shape, **options})


def abstraction_for(env, *args, **options):
    return StateAbstraction(env.observation_space.n, env.action_space.n, *args, **options)


def explore(env, abstraction, limit=30_000, state=None, until_ready=True):
    """Let the abstraction act for up to ``limit`` steps, and return the last state."""
    state = env.reset(seed=0)[0] if state is None else state
    for _ in range(limit):
        if until_ready and abstraction.warmed_up:
            break
        action = abstraction.explore(state)
        successor, reward, terminated, truncated, _ = env.step(action)
        abstraction.record(state, action, reward, successor, terminated, truncated)
        state = env.reset()[0] if terminated or truncated else successor
    return state


def random_steps(env, n_steps, seed=0):
    """Return the columns of a random policy's steps."""
    state, steps = env.reset(seed=seed)[0], []
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=n_steps).tolist():
        successor, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, float(reward), successor, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else successor
    return [np.array(column) for column in zip(*steps, strict=True)]


def same_state(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def same_partition(one, other):
    pairs = set(zip(np.asarray(one).tolist(), np.asarray(other).tolist(), strict=True))
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
