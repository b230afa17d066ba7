"""Batches of observations: an array, or a tuple or dict of batches, or a sequence of strings."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def unstack(batch: Any) -> Sequence[Any]:
    """Return the observations of a batch one by one. A list is already in that form."""
    if isinstance(batch, Mapping):
        rows = zip(*map(unstack, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, tuple) and not all(np.isscalar(item) for item in batch):
        return list(zip(*map(unstack, batch), strict=True))
    return batch


def stack(observations: Sequence[Any]) -> Any:
    """Return the batch that holds the given observations."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stack([item[key] for item in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(column) for column in zip(*observations, strict=True))
    return list(observations) if isinstance(first, str) else np.asarray(observations)


def detach(observation: Any) -> Any:
    """Return a copy that an environment which reuses its buffers cannot overwrite."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)


class Repeated:
    """Columns ``[entries, 1]``, repeated to the width of the batches that they are used with.

    On a vector step's small arrays, broadcasting costs NumPy more than the arithmetic does.
    """

    def __init__(self, *columns: np.ndarray) -> None:
        self._columns = self._repeated = columns

    def like(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return operands for ``batch``, ``[entries, width]``."""
        repeated = self._repeated
        if repeated[0].shape != batch.shape:
            if batch.shape[1] == 1 or batch.size > 16_384:
                return self._columns
            repeated = tuple(column.repeat(batch.shape[1], axis=1) for column in self._columns)
            self._repeated = repeated
        return repeated
