"""Returns of the planned policy on continuous observations, with the wrapper's defaults."""

from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import numpy as np
import tyro

from benchmarks.harness import header, row
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    env_ids: tuple[str, ...] = ("MountainCar-v0", "CartPole-v1", "Acrobot-v1")
    encoder: Literal["tree", "grid", "kmeans"] | None = None
    seeds: int = 10
    first_seed: int = 200
    episodes: int = 30


def trial(env_id: str, seed: int, args: Args) -> list[float]:
    """Return the groups, and the mean returns of the reduced and the unreduced model's policy."""
    env = AggregateObservation(gym.make(env_id), 64, encoder=args.encoder, seed=seed)
    env.reset(seed=seed)
    abstraction = env.abstraction.eval()
    assert abstraction.steps == 100_000
    results = [abstraction.n_groups]
    for policy in (abstraction.policy().tolist(), abstraction.q_values().argmax(1).tolist()):
        total = 0.0
        for episode in range(args.episodes):
            _, info = env.reset(seed=10_000 * (seed + 1) + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, info = env.step(policy[info["ground_state"]])
                total += reward
        results.append(total / args.episodes)
    return results


def main(args: Args | None = None) -> None:
    args = args or Args()
    title = f"Return after 100,000 steps: median (least, most) of {args.seeds} seeds"
    header(title, "Environment", "Groups", "Reduced model", "Cells, not grouped")
    for env_id in args.env_ids:
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        columns = np.transpose([trial(env_id, seed, args) for seed in seeds])
        row([env_id, *(f"{np.median(x):.0f} ({x.min():.0f}, {x.max():.0f})" for x in columns)])


if __name__ == "__main__":
    main(tyro.cli(Args))
