"""Returns of the planned policy on continuous observations, with the wrapper's defaults."""

from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import tyro

from benchmarks.harness import header, row, spread
from voi_torch.envs import AddNoise
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    env_ids: tuple[str, ...] = ("MountainCar-v0", "CartPole-v1", "Acrobot-v1")
    encoder: Literal["learned", "tree", "grid", "kmeans"] | None = None
    noise: bool = False
    """Add 8 numbers: drawn anew at each step for even seeds, and drifting for odd ones."""
    seeds: int = 10
    first_seed: int = 200
    episodes: int = 30


def trial(env_id: str, seed: int, args: Args) -> list[float]:
    """Return the warm-up's steps, the groups, and the mean return of the reduced model's policy."""
    env = AddNoise(gym.make(env_id), 8, 0.95 * (seed % 2)) if args.noise else gym.make(env_id)
    env = AggregateObservation(env, 64, encoder=args.encoder, seed=seed)
    env.reset(seed=seed)
    abstraction = env.abstraction.eval()
    results = [abstraction.steps / 1000, abstraction.n_groups]
    policy, total = abstraction.policy().tolist(), 0.0
    for episode in range(args.episodes):
        _, info = env.reset(seed=10_000 * (seed + 1) + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, info = env.step(policy[info["ground_state"]])
            total += reward
    return [*results, total / args.episodes]


def main(args: Args | None = None) -> None:
    args = args or Args()
    title = f"After the default warm-up: median (least, most) of {args.seeds} seeds"
    header(title, "Environment", "Thousands of steps", "Groups", "Return", "Each seed")
    for env_id in args.env_ids:
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        runs = [trial(env_id, seed, args) for seed in seeds]
        row([env_id, *spread(runs, [0, 0, 0]), [(round(x[0]), round(x[2])) for x in runs]])


if __name__ == "__main__":
    main(tyro.cli(Args))
