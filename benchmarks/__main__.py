"""Run every CPU timing beside the peers, with equal threads: ``python -m benchmarks``."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro
from threadpoolctl import threadpool_limits

from benchmarks import aggregation, encoders, toolkit, wrappers
from benchmarks.harness import duration, header, measure, row

Part = Literal["aggregation", "toolkit", "wrappers", "encoders", "imports"]


def imports() -> None:
    header("Imports", "Statement", "Time in a new process")
    for statement in (
        "import torch",
        "from voi_torch import aggregate",
        "import voi_torch.wrappers",
        "import voi_torch.cli",
    ):
        command = [sys.executable, "-c", statement]
        seconds = measure(partial(subprocess.run, command, check=True), budget=6).seconds
        row([f"`{statement}`", duration(seconds)])


def main(
    only: tuple[Part, ...] = (),
    data: Path | None = None,
    quantecon: Path | None = None,
    seed: int = 0,
    threads: int = 1,
) -> None:
    """Print time, peak memory and quality as Markdown tables.

    Args:
        only: The parts to run; all of them by default.
        data: A folder of real chains, as .npz files.
        quantecon: A Python interpreter that has QuantEcon. Without it, the toolkit is skipped.
        seed: Draws the generated chains.
        threads: For us and for the peers alike.
    """
    # The limit reaches only the thread pools that are loaded by now.
    import sklearn.cluster  # noqa: F401

    torch.set_num_threads(threads)
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    parts = {
        "aggregation": partial(aggregation.main, seed, data),
        "toolkit": partial(toolkit.main, quantecon)
        if quantecon
        else lambda: print("Pass --quantecon."),
        "wrappers": wrappers.main,
        "encoders": encoders.main,
        "imports": imports,
    }
    with threadpool_limits(threads):
        for name in only or parts:
            print(f"\n## {name.capitalize()}\n")
            parts[name]()


tyro.cli(main)
