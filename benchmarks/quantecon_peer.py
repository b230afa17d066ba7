"""Time QuantEcon under an interpreter of its own, because its numba needs an older NumPy than ours.

It reads a pickled function name and arguments, and writes the pickled time and result.
"""

import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy from quantecon.markov import DiscreteDP, MarkovChain


def best_time(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the least time of up to 30 calls within half a second, and the result."""
    times: list[float] = []
    while len(times) < 30 and sum(times) < 0.5:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def stationary(P: np.ndarray) -> np.ndarray:
    if P.ndim > 2:
        return np.stack([stationary(member) for member in P])
    return MarkovChain(P).stationary_distributions[0]


def values(model: tuple[Any, ...], n: int, method: str, epsilon: float) -> np.ndarray:
    most = 50 if method == "pi" else 5000
    return DiscreteDP(*model).solve(method, epsilon=epsilon, max_iter=most).v[:n]


if __name__ == "__main__":
    name, arguments = pickle.load(sys.stdin.buffer)
    call = partial({"stationary": stationary, "values": values}[name], *arguments)
    call()  # Compile.
    pickle.dump(best_time(call), sys.stdout.buffer)
