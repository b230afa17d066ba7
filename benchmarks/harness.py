"""Timing, peak memory and Markdown tables."""

import ctypes
import ctypes.util
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    result: Any


def measure(call: Callable[[], Any], budget: float = 1.0, most: int = 25) -> Timing:
    """Return the median wall time of the calls that fit in ``budget`` seconds, after a first one.

    The first call gives the result and the growth in peak resident memory. If it alone uses up the
    budget, it gives the time too.
    """
    before = _reset_peak()
    start = time.perf_counter()
    result = call()
    first = time.perf_counter() - start
    megabytes = _status("VmHWM") - before
    times = []
    for _ in range(min(most, int(budget / first))):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Timing(sorted(times)[len(times) // 2] if times else first, megabytes, result)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(columns)
    print("|---" * len(columns) + "|")


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(runs: list[list[float]], digits: list[int]) -> list[str]:
    """Return the median, the least and the most of each column."""
    return [
        f"{np.median(x):,.{d}f} ({x.min():,.{d}f}, {x.max():,.{d}f})"
        for x, d in zip(np.transpose(runs), digits, strict=True)
    ]


_PROCESS = Path("/proc/self")


def _status(field: str) -> float:
    """Read a size in megabytes from Linux's process table; NaN elsewhere."""
    if not _PROCESS.exists():
        return float("nan")
    found = re.search(rf"{field}:\s+(\d+)", (_PROCESS / "status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def _reset_peak() -> float:
    if _PROCESS.exists():
        # Hand freed memory back first, or a call that reuses it would seem to need none.
        ctypes.CDLL(ctypes.util.find_library("c")).malloc_trim(0)
        (_PROCESS / "clear_refs").write_text("5")
    return _status("VmRSS")
