"""The raw steps of a warm-up, which are kept for as long as its encoder may change."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from voi_torch.encoders.batches import RawSteps, map_leaves

MAX_BYTES, MAX_STEPS = 2**27, 200_000


class History:
    """Each environment's steps, in their order."""

    def __init__(self) -> None:
        self._steps: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self._room: int | None = None

    @property
    def full(self) -> bool:
        return self._room is not None and self._room <= 0

    def add(self, environment: int, *step: Any) -> None:
        """Keep one step, given as the fields of ``RawSteps`` and then its action mask."""
        if self._room is None:
            sizes: list[int] = []
            map_leaves(lambda _, leaf: sizes.append(np.asarray(leaf).nbytes), step[0])
            self._room = min(MAX_STEPS, MAX_BYTES // max(sum(sizes), 1))
        self._steps[environment].append(step)
        self._room -= 1

    def steps(self) -> tuple[RawSteps, Sequence[Any]]:
        """Return the steps, and the mask before each."""
        before, actions, rewards, after, *ends, masks = zip(
            *[*steps for steps in self._steps.values()], strict=True
        )
        columns = np.array(actions), np.array(rewards, dtype=np.float64)
        flags = (np.array(column, bool) for column in ends)
        return RawSteps(list(before), *columns, list(after), *flags), masks
