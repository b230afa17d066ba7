"""Plan on groups of a continuous space: the warm-up fits the cells, and the groups join them.

python rl_examples/mountain_car.py --config configs/examples/mountain_car.toml
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np

from voi_torch.config import parse_settings
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    env_id: str = "MountainCar-v0"
    """An environment with Box observations, Discrete actions and a time limit."""
    steps: int = 100_000
    """Steps of exploration."""
    encoder: Literal["tree", "grid", "kmeans"] = "tree"
    """The kind of cells."""
    max_groups: int = 64
    """The most groups to use."""
    episodes: int = 20
    """Episodes in which the planned policy is played."""
    seed: int = 0
    """Fixes the run."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""


def main(args: Args) -> float:
    env = AggregateObservation(
        gym.make(args.env_id), args.max_groups, encoder=args.encoder, seed=args.seed
    )
    env.warm_up(args.steps, seed=args.seed)
    abstraction = env.abstraction.eval()
    policy = abstraction.reduced_mdp().solve(abstraction.discount).policy.tolist()

    returns = np.zeros(args.episodes)
    for episode in range(args.episodes):
        group, _ = env.reset(seed=args.seed + 1 + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            group, reward, terminated, truncated, _ = env.step(policy[group])
            returns[episode] += reward
    env.close()
    print(f"up to {abstraction.n_states} cells in {abstraction.n_groups} groups")
    print(f"mean return {returns.mean():.1f}, from {returns.min():.0f} to {returns.max():.0f}")
    return returns.mean()


if __name__ == "__main__":
    main(parse_settings(Args))
