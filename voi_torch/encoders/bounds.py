"""Check arrays against the shape and the limits of their space."""

from typing import Any, NoReturn

import numpy as np

from voi_torch.encoders.base import describe
from voi_torch.encoders.batches import Repeated, on_host

_LARGEST = 1e300


class Bounds:
    """Inclusive limits for every entry of an array of one shape.

    Reals need only be finite: environments and their wrappers often overshoot their own limits.

    Args:
        low: Lower limits, of that shape.
        high: Upper limits.
        whole: Whether entries must be whole numbers within the limits.
        noun: What errors call the array.
    """

    def __init__(
        self, low: np.ndarray, high: np.ndarray, *, whole: bool, noun: str = "Observation"
    ) -> None:
        self.low, self.high = low, high
        self.shape = low.shape
        self.whole = whole
        self.noun = noun
        self._lowest, self._highest = low.reshape(-1, 1), high.reshape(-1, 1)
        if not whole:
            self._highest = np.full((low.size, 1), _LARGEST)
            self._lowest = -self._highest
        self._operands = Repeated(self._lowest, self._highest)

    def arguments(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "whole": self.whole, "noun": self.noun}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Bounds.__init__(self, state["low"], state["high"], whole=state["whole"], noun=state["noun"])

    def values(self, value: Any) -> list[float]:
        """Return a few checked real entries as Python numbers, sooner than ``check`` can."""
        values = self.array(value).ravel().tolist()
        for entry in values:
            if not -_LARGEST <= entry <= _LARGEST:
                self.reject(value)
        return values

    def array(self, value: Any, batch_axes: int = 0) -> np.ndarray:
        """Return ``value`` as a numeric array, having checked its shape."""
        try:
            array = value if type(value) is np.ndarray else np.asarray(on_host(value))
        except TypeError, ValueError:
            array = np.empty((), dtype=object)
        if array.dtype.kind not in "fiub":
            raise ValueError(f"{self.noun} {describe(value)} is not made of numbers.")
        if array.shape[batch_axes:] != self.shape or array.ndim < batch_axes:
            if batch_axes and array.shape == (0,):
                return array.reshape(0, *self.shape)
            each = "a batch with each of " if batch_axes else ""
            raise ValueError(
                f"{self.noun} {describe(value)} has shape {array.shape}, "
                f"but its space needs {each}shape {self.shape}."
            )
        return array

    def columns(self, batch: Any) -> np.ndarray:
        """Return a checked batch as ``[entries, batch]``, in float64 unless entries are whole."""
        array = self.array(batch, batch_axes=1)
        # NumPy is several times quicker along a long last axis than along a short one.
        columns = np.asarray(
            array.reshape(len(array), self.low.size).T,
            dtype=None if self.whole else np.float64,
            order="C",
        )
        inside = self._inside(columns)
        if np.count_nonzero(inside) != inside.size:
            position = int(inside.all(axis=0).argmin())
            self.reject(array[position], f" at position {position} of the batch")
        return columns

    def rows(self, batch: Any) -> np.ndarray:
        """Return a checked batch as it is, which is quicker than ``columns`` for large arrays."""
        array = self.array(batch, batch_axes=1)
        if not self._inside(array.reshape(len(array), self.low.size).T).all():
            self.columns(array)
        return array

    def check(self, value: Any) -> np.ndarray:
        """Return one checked array, flattened."""
        flat = self.array(value).reshape(-1)
        if not self._inside(flat[:, None]).all():
            self.reject(value)
        return flat

    def reject(self, value: Any, where: str = "") -> NoReturn:
        """Raise the error that names the first bad entry of ``value``."""
        flat = self.array(value).reshape(-1)
        at = int(self._inside(flat[:, None]).argmin())
        index = ", ".join(map(str, np.unravel_index(at, self.shape)))
        entry = "NaN" if np.isnan(flat[at]) else flat[at]
        rule = "finite number. Correct the value."
        if self.whole:
            rule = (
                f"whole number from {self.low.flat[at]:.12g} to {self.high.flat[at]:.12g}. "
                "Correct the value, or declare a space that holds it."
            )
        raise ValueError(
            f"{self.noun} {describe(value)}{where} is outside its space: "
            f"{f'entry {index}' if index else 'it'} is {entry}, not a {rule}"
        )

    def _inside(self, columns: np.ndarray) -> np.ndarray:
        lowest, highest = self._operands.like(columns)
        inside = columns >= lowest
        inside &= columns <= highest
        if self.whole and columns.dtype.kind == "f":
            inside &= columns == np.floor(columns)
        return inside
