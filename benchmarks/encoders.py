"""The time that encoders take for one observation, for a batch, and to fit their cells."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from benchmarks.harness import duration, header, measure, row
from voi_torch.encoders.batches import unstack
from voi_torch.wrappers.spaces import make_encoder

FOUR = spaces.Box(-np.inf, np.inf, (4,))
VIEW = spaces.Dict(
    image=spaces.Box(0, 255, (7, 7, 3), np.uint8),
    direction=spaces.Discrete(4),
    mission=spaces.Text(40),
)
CASES: list[tuple[str, Space, str | None]] = [
    ("Discrete(500)", spaces.Discrete(500), None),
    ("MultiDiscrete, 4 entries", spaces.MultiDiscrete([5, 5, 5, 4]), None),
    ("Tuple of 3 Discrete", spaces.Tuple([spaces.Discrete(n) for n in (32, 11, 2)]), None),
    ("Dict of a 7 × 7 × 3 image, Discrete and Text", VIEW, None),
    ("Box of 4, tree", FOUR, "tree"),
    ("Box of 4, grid", FOUR, "grid"),
    ("Box of 4, k-means", FOUR, "kmeans"),
    ("Box of 64, k-means", spaces.Box(-np.inf, np.inf, (64,)), "kmeans"),
]


def microseconds(call: Callable[[], Any], number: int) -> str:
    return f"{min(timeit.repeat(call, number=number, repeat=5)) / number * 1e6:.2f} µs"


def sample(space: Space, size: int) -> Any:
    batched = batch_space(space, size)
    batched.seed(0)
    return batched.sample()


def main() -> None:
    header("Encoders", "Space", "One observation", "A batch of 256", "Fit to 50,000")
    for name, space, kind in CASES:
        encoder, fit = make_encoder(space, kind), ""
        if encoder.adaptive:
            fit = duration(measure(partial(encoder.place_cells, sample(space, 50_000))).seconds)
        batch = sample(space, 256)
        one = microseconds(partial(encoder.encode, unstack(batch)[0]), 2000)
        row([name, one, microseconds(partial(encoder.encode_batch, batch), 50), fit])


if __name__ == "__main__":
    main()
