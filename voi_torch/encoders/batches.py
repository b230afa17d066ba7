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
