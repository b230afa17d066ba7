"""Cells of equal width along each axis."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voi_torch.chains.states import read_count
from voi_torch.encoders.batches import Repeated
from voi_torch.encoders.continuous import ContinuousEncoder
from voi_torch.encoders.discrete import row_major_strides
from voi_torch.pickling import public

_DEFAULT_CELLS = 1024


@public("voi_torch.encoders")
class GridEncoder(ContinuousEncoder):
    """Cut each axis into equal bins, and number the cells in row-major order.

    Args:
        low: Where the grid starts on each axis. May be infinite.
        high: Where it ends.
        bins: Bins for every axis, or for each. By default, as many as fit in 1,024 cells.
        adaptive: Whether the warm-up stretches the grid over the middle 99% of what it sees.
            By default it does so only if a limit is infinite.
    """

    _kind = "a grid"
    _saved = ("_low", "_high")

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        bins: ArrayLike | None = None,
        *,
        adaptive: bool | None = None,
    ) -> None:
        super().__init__(low, high)
        axes = self._low.size
        if bins is None:
            bins = share_bins(max(_DEFAULT_CELLS, 2**axes), axes)
        if np.size(bins) not in (1, axes):
            raise ValueError(f"bins must be one number or {axes}, one for each axis, not {bins}.")
        self.bins = [
            read_count(n, "bins", least=1) for n in np.resize(np.asarray(bins), axes).tolist()
        ]
        self.n_states = math.prod(self.bins)
        if self.n_states > 2**31:
            raise ValueError(
                f"A grid over {axes} axes with these bins has more than 2**31 cells. "
                "Use fewer bins, or KMeansEncoder, whose size does not depend on the axes."
            )
        self.adaptive = not self._bounded if adaptive is None else adaptive
        self._prepare()

    @property
    def edges(self) -> list[np.ndarray]:
        """The ``bins + 1`` edges along each axis."""
        axes = zip(self._low, self._high, self.bins, strict=True)
        return [np.linspace(low, high, bins + 1) for low, high, bins in axes]

    @property
    def centres(self) -> np.ndarray:
        """The middle of each cell, ``[n_states, axes]``."""
        middles = [(edges[1:] + edges[:-1]) / 2 for edges in self.edges]
        return np.stack(np.meshgrid(*middles, indexing="ij"), axis=-1).reshape(self.n_states, -1)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"bins": self.bins}

    def _layout(self) -> str:
        return f"a grid with bins {self.bins}"

    def encode(self, observation: Any) -> int:
        return self._lattice.point(self._bounds.values(observation))

    def _cells(self, columns: np.ndarray) -> np.ndarray:
        return self._lattice.points(columns)

    def _place(self, columns: np.ndarray) -> None:
        self._low, self._high = np.quantile(columns, [0.005, 0.995], axis=1)

    def _prepare(self) -> None:
        self._lattice = Lattice(self._low, self._high, self.bins)


class Lattice:
    """Equal bins from ``low`` to ``high`` on each axis; the outermost reach on for ever.

    ``point`` and ``points`` round alike, so they agree on the very edge of a bin too.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, bins: list[int]) -> None:
        scale = bins / np.maximum(high - low, 1e-30)
        self._axes = list(zip(low.tolist(), scale.tolist(), bins, strict=True))
        columns = np.array([low, scale, np.zeros_like(low), np.subtract(bins, 1)])[..., None]
        self._operands = Repeated(*columns)
        self._strides = row_major_strides(bins).astype(np.float64)

    def point(self, values: list[float]) -> int:
        """Return the row-major index of the bins that hold ``values``."""
        index = 0
        for value, (low, scale, bins) in zip(values, self._axes, strict=True):
            at = (value - low) * scale
            index = index * bins + (0 if at < 1 else int(at) if at < bins else bins - 1)
        return index

    def points(self, columns: np.ndarray) -> np.ndarray:
        """Return ``point`` for each column of ``[axes, batch]``."""
        low, scale, first, last = self._operands.like(columns)
        at = columns - low
        at *= scale
        np.maximum(at, first, out=at)
        np.minimum(at, last, out=at)
        return self._strides.dot(np.floor(at, out=at)).astype(np.int64)


def share_bins(cells: int, axes: int) -> list[int]:
    """Return bin counts, as equal and as large as they can be, that give at most ``cells``."""
    bins = [max(1, int(cells ** (1 / axes) + 1e-9))] * axes
    for axis in range(axes):
        if math.prod(bins) // bins[axis] * (bins[axis] + 1) > cells:
            break
        bins[axis] += 1
    return bins
