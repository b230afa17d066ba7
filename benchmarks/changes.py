"""Agents' recovery after the task changes, and false alarms where it does not.

python -m benchmarks.changes [--seeds 5]
"""

import argparse
import math
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import voi_torch.envs  # noqa: F401  Registers the environments.
from benchmarks.control import QLearner
from benchmarks.harness import header, row, spread
from benchmarks.verdicts import minigrid
from voi_torch.wrappers import AggregateObservation

BEFORE, AFTER, EVERY = 100_000, 60_000, 1000


class Contexts(gym.Env):
    """One step from a random state. Which of two actions pays changes when ``changed`` is set."""

    def __init__(self, n: int, noise: float = 0.0) -> None:
        self.observation_space, self.action_space = gym.spaces.Discrete(n), gym.spaces.Discrete(2)
        self.noise, self.changed = noise, False

    def best(self, state):
        return (state // 2 if self.changed else state) % 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(self.observation_space.n))
        return self.state, {}

    def step(self, action):
        reward = (action == self.best(self.state)) + self.noise * self.np_random.normal()
        return self.state, float(reward), True, False, {}


class Corridors(Contexts):
    """The same states in a ring. The right action moves on, and only every tenth state pays."""

    def step(self, action):
        moves = action == self.best(self.state)
        self.state = int(self.state + moves) % int(self.observation_space.n)
        ends = self.np_random.random(2) < 0.02
        return self.state, float(moves and self.state % 10 == 0), False, bool(ends[0]), {}


CHANGING = {
    "Reward, 40 states": partial(Contexts, 40),
    "Reward, 400 states": partial(Contexts, 400),
    "Reward, 2,000 states": partial(Contexts, 2000),
    "Noisy reward, 200 states": partial(Contexts, 200, 0.5),
    "Dynamics, 200 states": partial(Corridors, 200),
}
STATIONARY = {
    **{
        name: partial(gym.make, name)
        for name in (
            *("FrozenLake8x8-v1", "Blackjack-v1", "CliffWalkingSlippery-v1"),
            *("voi_torch/BlockMDP-v0", "voi_torch/NoisyBlockMDP-v0"),
            *("CartPole-v1", "MountainCar-v0"),
        )
    },
    "Rainy Taxi": partial(gym.make, "Taxi-v4", is_rainy=True),
    "Fickle Taxi": partial(gym.make, "Taxi-v4", fickle_passenger=True),
    "DoorKey-5x5": partial(minigrid, "DoorKey-5x5"),
    "LavaGapS5": partial(minigrid, "LavaGapS5"),
}


def recovery(task: str, seed: int, wrapped: bool) -> list[float]:
    """Return the steps after the change until agent, and plan, are right in 90% of the states."""
    inner = CHANGING[task]()
    env = AggregateObservation(inner, seed=seed) if wrapped else inner
    agent, states, found = QLearner(env, seed), np.arange(inner.observation_space.n), [math.inf] * 2
    agent.learn(BEFORE + 777 * seed % 4000)
    inner.changed = True
    for steps in range(EVERY, AFTER + 1, EVERY):
        agent.learn(EVERY)
        policies = [np.argmax(agent.q, axis=1)[env.abstraction.labels if wrapped else states]]
        policies.append(env.abstraction.policy().numpy() if wrapped else policies[0])
        for i, policy in enumerate(policies):
            if np.mean(policy == inner.best(states)) >= 0.9:
                found[i] = min(found[i], steps / 1000)
        if max(found) < math.inf:
            break
    return found


def dropped(task: str, seed: int) -> float:
    """Return the share of the steps that a stationary task loses while an agent learns."""
    env = AggregateObservation(STATIONARY[task](), seed=seed, warmup_steps=30_000)
    QLearner(env, seed).learn(BEFORE)
    return 1 - env.abstraction.counts.experience()[1].weights.sum() / env.abstraction.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The warm-up")
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    header("Thousands of steps to recover", "Change", "Q-learning", "Wrapped", "Reduced MDP")
    for task in CHANGING:
        runs = [recovery(task, seed, False)[:1] + recovery(task, seed, True) for seed in seeds]
        row([task, *spread(runs, [0, 0, 0])])
    header("Stationary tasks", "Task", "Most steps dropped")
    for task in STATIONARY:
        row([task, f"{max(dropped(task, seed) for seed in seeds):.2%}"])


if __name__ == "__main__":
    main()
