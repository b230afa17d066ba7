"""Small tasks with known hidden states, and their steps."""

import gymnasium as gym
import numpy as np

import voi_torch.envs  # noqa: F401  Registers the environments.
from voi_torch import StateAbstraction
from voi_torch.encoders import LearnedEncoder


def small_mazes():
    return gym.make("voi_torch/NineMazes-v0", size=7, doors=(1, 4, 1, 4), n_copies=3)


def rollout(env, n_steps, seed=0, policy=None):
    """Return the columns of ``learn``, and the hidden state of each next observation."""
    rng, observation, steps = np.random.default_rng(seed), env.reset(seed=seed)[0], []
    for _ in range(n_steps):
        action = policy(observation, rng) if policy else int(rng.integers(env.action_space.n))
        after, reward, *ends, info = env.step(action)
        steps.append((observation, action, reward, after, *ends, info.get("hidden_state", 0)))
        observation = env.reset()[0] if any(ends) else after
    *columns, hidden = (np.array(column) for column in zip(*steps, strict=True))
    return columns, hidden


def learned(columns, max_groups=128, **options):
    encoder = LearnedEncoder(**options)
    abstraction = StateAbstraction(1024, int(max(columns[1])) + 1, max_groups, encoder=encoder)
    abstraction.learn(*columns)
    return abstraction


def share_right(abstraction, env, n_steps=1000):
    """Return the share of fresh observations whose group is mostly of their hidden state."""
    columns, hidden = rollout(env, n_steps, seed=99)
    groups = abstraction.assign(columns[3]).argmax(-1).cpu().numpy()
    return sum(np.bincount(hidden[groups == g]).max() for g in set(groups)) / n_steps
