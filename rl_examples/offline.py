"""Learn groups and a policy from logged steps alone, then hand the groups to a wrapper.

python rl_examples/offline.py --config configs/examples/offline.toml
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from voi_torch import StateAbstraction
from voi_torch.config import parse_settings
from voi_torch.envs import Scorer
from voi_torch.wrappers import AggregateObservation

COLUMNS = ("states", "actions", "rewards", "next_states", "terminated", "truncated")


@dataclass
class Args:
    env_id: str = "voi_torch/BlockMDP-v0"
    """The environment that the data come from. Its known model scores the policy."""
    data: Path | None = None
    """An .npz file with arrays states, actions, rewards, next_states, terminated and truncated."""
    steps: int = 50_000
    """Without a file, the steps of a random policy to log."""
    max_groups: int = 64
    """The most groups to use."""
    seed: int = 0
    """Fixes the run."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""


def log_random_steps(env: gym.Env, args: Args) -> dict[str, np.ndarray]:
    rows = []
    env.action_space.seed(args.seed)
    state, _ = env.reset(seed=args.seed)
    for _ in range(args.steps):
        action = env.action_space.sample()
        successor, reward, terminated, truncated, _ = env.step(action)
        # An episode's last step leads to its final state, not to the next episode's first.
        rows.append((state, action, reward, successor, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else successor
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def main(args: Args) -> float:
    env = gym.make(args.env_id)
    data = log_random_steps(env, args) if args.data is None else np.load(args.data)

    n_states, n_actions = env.observation_space.n, env.action_space.n
    abstraction = StateAbstraction(n_states, n_actions, args.max_groups, seed=args.seed)
    abstraction.observe(*(data[name] for name in COLUMNS))
    abstraction.refit()
    score = Scorer(env)(abstraction.policy())
    print(f"{abstraction.steps} logged steps: {n_states} states in {abstraction.n_groups} groups")
    print(f"score of the reduced MDP's policy (1 is optimal): {score:.3f}")

    # The logged data replace the warm-up: this reset takes no steps.
    env = AggregateObservation(env, abstraction=abstraction)
    group, info = env.reset(seed=args.seed)
    print(f"an agent starts in state {info['ground_state']} and sees group {group}")
    env.close()
    return score


if __name__ == "__main__":
    main(parse_settings(Args))
