"""Time and memory of an abstraction with many actions or states. Each case has its own process.

python -m benchmarks.scale
"""

import io
import multiprocessing
import resource
import time

import numpy as np
import torch

from benchmarks.harness import header, row
from voi_torch import StateAbstraction

#: States, actions and steps.
SIZES = [
    (100_000, 1000, 200_000),
    (10_000, 1000, 20_000),
    (1000, 4000, 1_000_000),
    (1_000_000, 4, 3_000_000),
]
KINDS = ("random", "deterministic", "no reward")


def measure(n: int, n_actions: int, n_steps: int, kind: str) -> list[str]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    states, actions, successors = (rng.integers(k, size=n_steps) for k in (n, n_actions, n))
    rewards = rng.random(n_steps) * (kind != "no reward")
    if kind == "deterministic":
        successors = (states * 31 + actions * 7919 + 1) % n
        rewards = 1.0 * (successors % 100 == 0)
    abstraction, started = StateAbstraction(n, n_actions), time.perf_counter()
    abstraction.observe(states, actions, rewards, successors)  # This refits.
    seconds, file = time.perf_counter() - started, io.BytesIO()
    abstraction.explore(0)  # The explorer is saved too.
    torch.save(abstraction.state_dict(), file)
    abstraction.policy(), abstraction.diagnose()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{seconds:.1f}", f"{peak:.2f}", f"{file.tell() / 2**20:.1f}"]


def main() -> None:
    columns = "Refit, s", "Peak of the process, GB", "Checkpoint, MB"
    header("Scale", "States", "Actions", "Steps", "Task", *columns)
    for size in SIZES:
        for kind in KINDS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                row([*(f"{x:,}" for x in size), kind, *pool.apply(measure, (*size, kind))])


if __name__ == "__main__":
    main()
