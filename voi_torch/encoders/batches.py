"""Batches of observations: an array, or a tuple or dict of batches, or a sequence of strings."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from voi_torch.chains.names import is_instance
from voi_torch.chains.states import to_numpy

#: A chunk holds at most this many observations, and this many numbers.
_CHUNK, _CHUNK_NUMBERS = 512, 2**22


class RawSteps(NamedTuple):
    """Steps between observations, which come as a batch or as a list."""

    before: Any
    actions: np.ndarray
    rewards: np.ndarray
    after: Any
    terminated: np.ndarray
    truncated: np.ndarray

    def on_host(self) -> RawSteps:
        """Return the same steps, with the observations as lists of NumPy values."""
        before, after = (list(unstack(on_host(stacked(x)))) for x in (self.before, self.after))
        return self._replace(before=before, after=after)

    @classmethod
    def joined(cls, parts: Sequence[RawSteps]) -> RawSteps:
        """Join what ``on_host`` returned."""
        columns: list[Any] = [
            [*item for item in items] if isinstance(items[0], list) else np.concatenate(items)
            for items in zip(*parts, strict=True)
        ]
        return cls(*columns)


def map_leaves(function: Callable[[Any, Any], Any], batch: Any, path: tuple[Any, ...] = ()) -> Any:
    """Return the same dicts and tuples, with ``function(path, array)`` in place of each array."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, item, (*path, key)) for key, item in batch.items()}
    if isinstance(batch, tuple) and not all(isinstance(item, str) for item in batch):
        return tuple(map_leaves(function, item, (*path, i)) for i, item in enumerate(batch))
    return function(path, batch)


def plain_batch(batch: Any, columns: tuple[str, ...] | None = None) -> Any:
    """Return the same batch, with arrays and dicts in place of pandas's objects and other mappings.

    Rows go by position, whatever the index. A DataFrame's row is one observation. If its columns
    are these ``columns`` in another order, it is put in theirs.
    """
    if isinstance(batch, Mapping):  # A TensorDict iterates over its batch, so ask for the items.
        return {key: plain_batch(item) for key, item in batch.items()}
    if type(batch) is tuple:
        return tuple(map(plain_batch, batch))
    is_frame = is_instance(batch, "pandas", "DataFrame")
    if not (is_frame or is_instance(batch, "pandas", "Series")):
        return batch
    if columns and len(batch.keys()) == len(columns):
        by_name = {str(name): name for name in batch.keys()}  # noqa: SIM118
        if by_name.keys() == set(columns):
            batch = batch[[by_name[name] for name in columns]]
        elif any(x != y and x in columns for x, y in zip(by_name, columns, strict=False)):
            raise ValueError(
                f"The columns are {list(by_name)}, but the encoder learned from {list(columns)}. "
                "Give them the same names, or the same order."
            )
    if not is_frame:
        values = np.asarray(batch)
        return values if values.dtype.kind in "biuf" else batch.tolist()
    parts = [np.asarray(column) for _, column in batch.items()]
    if all(part.dtype.kind in "biuf" for part in parts):
        return np.column_stack(parts)
    return list(batch.itertuples(index=False, name=None))


def column_names(batch: Any) -> tuple[str, ...] | None:
    """Return the names of a DataFrame's columns, or ``None`` for any other batch."""
    return tuple(map(str, batch.columns)) if is_instance(batch, "pandas", "DataFrame") else None


def on_host(batch: Any) -> Any:
    """Return the same batch, with NumPy arrays in place of tensors."""
    return map_leaves(
        lambda _, x: to_numpy(x, "An observation") if isinstance(x, torch.Tensor) else x, batch
    )


def length(batch: Any) -> int:
    lengths: list[int] = []
    map_leaves(lambda _, leaf: lengths.append(len(leaf)), batch)
    return lengths[0]


def take(batch: Any, places: Any) -> Any:
    """Return the observations at these places, of a batch or a list, as a batch."""
    if isinstance(batch, list):
        return stack(batch[places] if isinstance(places, slice) else [batch[i] for i in places])
    return map_leaves(lambda _, leaf: leaf[places], batch)


def chunks(batch: Any, places: np.ndarray | None = None) -> Iterator[Any]:
    """Yield a batch or a list in small batches: all of it, or the observations at these places."""
    if not (n := length(batch) if places is None else len(places)):
        return
    sizes: list[int] = []
    map_leaves(lambda _, leaf: sizes.append(math.prod(np.shape(leaf))), take(batch, slice(1)))
    step = min(max(_CHUNK_NUMBERS // max(sum(sizes), 1), 1), _CHUNK)
    for i in range(0, n, step):
        yield take(batch, slice(i, i + step) if places is None else places[i : i + step])


def stacked(batch: Any) -> Any:
    return stack(batch) if isinstance(batch, list) else batch


def unstack(batch: Any) -> Sequence[Any]:
    """Return the observations of a batch one by one. A list is already in that form."""
    if isinstance(batch, Mapping):
        rows = zip(*map(unstack, batch.values()), strict=True)
        return [dict(zip(batch.keys(), row, strict=True)) for row in rows]
    if isinstance(batch, tuple) and not all(np.isscalar(item) for item in batch):
        return list(zip(*map(unstack, batch), strict=True))
    return batch


def stack(observations: Sequence[Any]) -> Any:
    """Return the batch that holds the given observations."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stack([item[key] for item in observations]) for key, _ in first.items()}
    if isinstance(first, tuple):
        return tuple(stack(column) for column in zip(*observations, strict=True))
    if isinstance(first, torch.Tensor):
        return torch.stack(list(observations))
    return list(observations) if isinstance(first, str) else np.asarray(observations)


def in_turns(labels: np.ndarray) -> np.ndarray:
    """Return the places of every label's first item, then of every label's second, and so on."""
    order = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return order[ranks.argsort(kind="stable")]


def detach(observation: Any) -> Any:
    """Return a copy on the host, which an environment which reuses its buffers cannot overwrite."""
    if type(observation) is np.ndarray:
        return observation.copy()
    return copy.deepcopy(on_host(observation))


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
