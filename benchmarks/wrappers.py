"""What the wrappers add to an environment's time, and whether their memory stays flat.

    python -m benchmarks.wrappers
    python -m benchmarks.wrappers --memory

The bare and the wrapped environment take the same random actions in alternating short bursts, so
that a change in the machine's speed affects both. Times are CPU times, and every burst counts.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro

from voi_torch import wrappers


@dataclass
class Args:
    memory: bool = False
    """Measure memory over 10 million steps instead. This takes a few minutes, and needs Linux."""


def run_one(env: gym.Env, actions: list[int]) -> None:
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def run_many(envs: gym.vector.VectorEnv, actions: np.ndarray) -> None:
    for batch in actions:
        envs.step(batch)


def compare(name: str, make: Callable, steps: int, frozen: bool = False) -> None:
    """Print a row for ``steps`` calls of ``step``, straight after the default warm-up."""
    bare, inner = make(), make()
    many = isinstance(bare, gym.vector.VectorEnv)
    wrapped = (wrappers.vector if many else wrappers).AggregateObservation(inner, progress=False)
    bare.reset(seed=0)
    wrapped.reset(seed=0)
    wrapped.frozen = frozen
    abstraction, rng = wrapped.abstraction, np.random.default_rng(0)
    version, seconds, bursts = abstraction.version, np.zeros(2), 100
    for _ in range(bursts):
        shape = (steps // bursts, bare.num_envs) if many else steps // bursts
        actions = rng.integers(abstraction.n_actions, size=shape)
        run = (
            partial(run_many, actions=actions)
            if many
            else partial(run_one, actions=actions.tolist())
        )
        for i, env in enumerate((bare, wrapped)):
            started = time.process_time()
            run(env)
            seconds[i] += time.process_time() - started
    before, after = 1e6 * seconds / steps
    refits = abstraction.version - version
    print(f"| {name} | {steps:,} | {refits} | {before:.1f} | {after:.1f} | {after / before:.2f} |")


def report_times() -> None:
    taxi = partial(gym.make, "Taxi-v4")
    print("| Environment | Steps | Refits | Bare, µs a step | Wrapped | Ratio |")
    print("|---|---|---|---|---|---|")
    compare("Taxi", taxi, 50_000)
    compare("Taxi", taxi, 300_000)
    compare("Taxi, frozen", taxi, 200_000, frozen=True)
    compare("CartPole", partial(gym.make, "CartPole-v1"), 100_000)
    compare("16 Taxis, Sync", partial(gym.make_vec, "Taxi-v4", 16), 5_000)
    cart_poles = partial(gym.make_vec, "CartPole-v1", 256)
    compare("256 native CartPoles", cart_poles, 2_000)
    compare("256 native CartPoles", cart_poles, 20_000)
    compare("256 native CartPoles, frozen", cart_poles, 5_000, frozen=True)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def report_memory() -> None:
    env = wrappers.AggregateObservation(gym.make("Taxi-v4"), progress=False)
    env.reset(seed=0)
    rng = np.random.default_rng(0)
    print("| Wrapped Taxi steps | Resident memory, MB |\n|---|---|")
    for million in range(1, 11):
        for _ in range(100):
            run_one(env, rng.integers(6, size=10_000).tolist())
        print(f"| {million},000,000 | {resident_megabytes():.1f} |", flush=True)


def main(args: Args | None = None) -> None:
    torch.set_num_threads(1)
    report_memory() if args and args.memory else report_times()


if __name__ == "__main__":
    main(tyro.cli(Args))
