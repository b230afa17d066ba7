"""The same Q-learning agent, with and without the wrapper.

python rl_examples/q_learning.py --config configs/examples/q_learning.toml
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from voi_torch.config import parse_settings
from voi_torch.envs import Scorer
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    env_id: str = "Taxi-v4"
    """An environment with a known model, so that policies can be scored exactly."""
    steps: int = 100_000
    """Environment steps for each agent, the wrapper's warm-up included."""
    max_groups: int = 64
    """The most groups that the wrapper may use."""
    epsilon: float = 0.3
    """The share of random actions."""
    discount: float = 0.99
    """The discount of the agent, the wrapper and the score."""
    seed: int = 0
    """Fixes the run."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""


def q_learning(env: gym.Env, args: Args) -> Iterator[np.ndarray]:
    """Learn for ever, yielding the table before each step. It knows nothing of groups."""
    rng = random.Random(args.seed)
    q = np.zeros((env.observation_space.n, env.action_space.n))
    tries = np.zeros_like(q)
    state, _ = env.reset(seed=args.seed)
    while True:
        yield q
        values = q[state].tolist()
        floor = -np.inf if rng.random() < args.epsilon else max(values)
        action = rng.choice([action for action, value in enumerate(values) if value >= floor])
        successor, reward, terminated, truncated, _ = env.step(action)
        target = reward + args.discount * (0 if terminated else q[successor].max())
        tries[state, action] += 1
        q[state, action] += (target - values[action]) / tries[state, action] ** 0.5
        state = env.reset()[0] if terminated or truncated else successor


def learning_curve(args: Args, wrap: bool, checkpoints: list[int]) -> list[float | None]:
    """Return the greedy policy's score at each checkpoint, or None while warming up."""
    env = gym.make(args.env_id)
    score = Scorer(env, args.discount)
    if wrap:
        env = AggregateObservation(
            env, args.max_groups, discount=args.discount, warmup_steps=args.steps, seed=args.seed
        )
    agent = q_learning(env, args)
    q = next(agent)
    steps = env.abstraction.steps if wrap else 0
    curve = []
    for checkpoint in checkpoints:
        if checkpoint < steps:
            curve.append(None)
            continue
        for _ in range(checkpoint - steps):
            next(agent)
        steps = checkpoint
        policy = q.argmax(axis=1)
        curve.append(score(policy[env.abstraction.labels.numpy()] if wrap else policy))
    env.close()
    return curve


def main(args: Args) -> dict[str, list[float | None]]:
    checkpoints = [round(args.steps / 1.5**k) for k in reversed(range(10))]
    raw, wrapped = (learning_curve(args, wrap, checkpoints) for wrap in (False, True))
    print(f"{args.env_id}: score of the greedy policy (1 is optimal, 0 is aimless)")
    print(f"{'steps':>8} {'raw':>8} {'wrapped':>8}")
    for steps, *scores in zip(checkpoints, raw, wrapped, strict=True):
        print(f"{steps:>8}", *(" warm-up" if x is None else f"{x:8.2f}" for x in scores))
    return {"raw": raw, "wrapped": wrapped}


if __name__ == "__main__":
    main(parse_settings(Args))
