"""Encoders for spaces that are small enough to number in advance."""

import math
from operator import index
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voi_torch.chains.states import read_count, refuse_one_hot, to_numpy
from voi_torch.encoders.base import NumberingEncoder
from voi_torch.encoders.bounds import Bounds
from voi_torch.pickling import public


@public("voi_torch.encoders")
class MultiDiscreteEncoder(NumberingEncoder):
    """Number arrays of integers in row-major order.

    Args:
        sizes: How many values each entry takes. May have several axes.
        start: The lowest value of each entry.
        noun: What errors call a bad value.
    """

    def __init__(
        self, sizes: ArrayLike, start: ArrayLike = 0, *, noun: str = "Observation"
    ) -> None:
        super().__init__()
        self._sizes = [read_count(size, "Each size", least=1) for size in np.ravel(sizes).tolist()]
        self.n_states = math.prod(self._sizes)
        if self.n_states >= 2**63:
            raise ValueError(
                "These sizes give more than 2**63 states. Use a LookupEncoder, "
                "which numbers only the observations that occur."
            )
        low = np.broadcast_to(np.asarray(start, dtype=np.int64), np.shape(sizes)).copy()
        high = np.asarray(low + np.asarray(sizes, dtype=np.int64) - 1)
        self._bounds = Bounds(low, high, whole=True, noun=noun)
        self._starts = low.ravel().tolist()
        self._strides = row_major_strides(self._sizes)

    def encode(self, observation: Any) -> int:
        array = self._bounds.array(observation)
        if array.dtype.kind == "f":
            array = self._bounds.check(observation).astype(np.int64)
        state = 0
        values = array.ravel().tolist()
        for value, start, size in zip(values, self._starts, self._sizes, strict=True):
            if not 0 <= value - start < size:
                self._bounds.reject(observation)
            state = state * size + value - start
        return state

    def encode_batch(self, observations: Any) -> np.ndarray:
        columns = self._bounds.columns(observations).astype(np.int64, copy=False)
        return self._strides @ (columns - self._bounds.low.reshape(-1, 1))

    def decode(self, states: ArrayLike) -> np.ndarray:
        """Return the observations that have these states."""
        digits = np.stack(np.unravel_index(np.asarray(states), self._sizes), axis=-1)
        return digits.reshape((*np.shape(states), *self._bounds.shape)) + self._bounds.low

    def _arguments(self) -> dict[str, Any]:
        low, high = self._bounds.low, self._bounds.high
        return {"sizes": high - low + 1, "start": low, "noun": self._bounds.noun}

    def _layout(self) -> str | None:
        if len(self._sizes) == 1 and self._starts == [0]:
            return None
        return f"integers of shape {self._bounds.shape}, sizes {self._sizes} from {self._starts}"


@public("voi_torch.encoders")
class DiscreteEncoder(MultiDiscreteEncoder):
    """Number the integers ``start .. start + n - 1`` from 0."""

    def __init__(self, n: int, start: int = 0, *, noun: str = "Observation") -> None:
        super().__init__(read_count(n, "n", least=1), start, noun=noun)
        self.start = int(start)

    def encode(self, observation: Any) -> int:
        try:
            state = index(observation) - self.start
        except TypeError:
            return super().encode(observation)
        if 0 <= state < self.n_states:
            return state
        self._bounds.reject(observation)

    def encode_batch(self, observations: Any) -> np.ndarray:
        array = self._bounds.array(observations, batch_axes=1)
        if array.dtype.kind == "i" and len(array):
            states = np.subtract(array, self.start, dtype=np.int64)
            # Read as unsigned, a negative state is huge, so one pass checks both ends.
            unsigned = states.view(np.uint64)
            if unsigned.item(unsigned.argmax()) < self.n_states:
                return states
        return super().encode_batch(array)

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        refuse_one_hot(to_numpy(observations, "An observation"), self.n_states)
        return super().batch_shape(observations)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n_states, "start": self.start, "noun": self._bounds.noun}


def row_major_strides(sizes: list[int]) -> np.ndarray:
    """Return what one step along each axis adds to a row-major index."""
    return np.cumprod([1, *sizes[:0:-1]], dtype=np.int64)[::-1].copy()
