"""Boxes that are small where the data is dense: the default cells for a few real numbers."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voi_torch.chains.states import read_count
from voi_torch.encoders.continuous import ContinuousEncoder, affordable_cells
from voi_torch.encoders.grid import Lattice, share_bins
from voi_torch.pickling import public

MAX_AXES = 8
_TABLE_SIZE = 2**21
_MAX_RESOLUTION = 256
_TAIL = 0.0005


@public("voi_torch.encoders")
class TreeEncoder(ContinuousEncoder):
    """Halve, again and again, the box whose points are most spread out.

    Cuts lie on a fine lattice, and a table gives the box of each lattice point, so encoding
    costs no more than it does for a grid. A fit makes at most one cell for every 25
    observations, or 64 if that is more.

    Args:
        low: Lower limits of the grid that serves until the cells are fitted. At most 8 axes.
        high: Upper limits. Either may be infinite.
        n_cells: The most cells.
    """

    _kind = "a tree"
    _saved = ("_low", "_high", "_boxes")

    def __init__(self, low: ArrayLike, high: ArrayLike, n_cells: int = 1024) -> None:
        super().__init__(low, high)
        axes = self._low.size
        if axes > MAX_AXES:
            raise ValueError(
                f"TreeEncoder takes at most {MAX_AXES} numbers, not {axes}. Use KMeansEncoder."
            )
        self.n_states = read_count(n_cells, "n_cells", least=1)
        self.adaptive = True
        self._resolution = min(_MAX_RESOLUTION, int(_TABLE_SIZE ** (1 / axes) + 1e-9))
        bins = np.minimum(share_bins(n_cells, axes), self._resolution)
        cuts = [np.linspace(0, self._resolution, n + 1).round().astype(np.int64) for n in bins]
        self._boxes = np.array(list(itertools.product(*map(itertools.pairwise, cuts))))
        self._prepare()

    @property
    def boxes(self) -> np.ndarray:
        """The low and high end of each cell in use, ``[cells, axes, 2]``."""
        width = (self._high - self._low) / self._resolution
        return self._low[:, None] + self._boxes * width[:, None]

    def encode(self, observation: Any) -> int:
        return self._table.item(self._lattice.point(self._bounds.values(observation)))

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"n_cells": self.n_states}

    def _cells(self, columns: np.ndarray) -> np.ndarray:
        return self._table.take(self._lattice.points(columns)).astype(np.int64)

    def _place(self, columns: np.ndarray) -> None:
        low, high = np.quantile(columns, [_TAIL, 1 - _TAIL], axis=1)
        shape = [self._resolution] * len(low)
        points = np.array(np.unravel_index(Lattice(low, high, shape).points(columns), shape))
        n_cells = affordable_cells(self.n_states, columns.shape[1])
        self._low, self._high, self._boxes = low, high, _grow(points, self._resolution, n_cells)

    def _prepare(self) -> None:
        shape = [self._resolution] * self._low.size
        table = np.zeros(shape, dtype=np.min_scalar_type(self.n_states))
        for cell, box in enumerate(self._boxes.tolist()):
            table[tuple(slice(*ends) for ends in box)] = cell
        self._lattice, self._table = Lattice(self._low, self._high, shape), table.ravel()


def _grow(points: np.ndarray, resolution: int, n_cells: int) -> np.ndarray:
    """Return boxes ``[cells, axes, 2]`` that tile the lattice, for ``points [axes, N]`` on it."""
    n_axes, n_points = points.shape
    boxes = np.tile([0, resolution], (1, n_axes, 1))
    cells = np.zeros(n_points, dtype=np.int64)
    standard = points / np.maximum(points.std(axis=1, keepdims=True), 1e-9)
    while (n := len(boxes)) < n_cells:
        counts = np.bincount(cells)
        spread = np.array(
            [np.bincount(cells, x * x) - np.bincount(cells, x) ** 2 / counts for x in standard]
        )
        # Favouring busy boxes beyond their share of the spread sharpens the planner's own path.
        axes, gains = spread.argmax(axis=0), spread.max(axis=0) * np.sqrt(counts)
        along = points[axes[cells], np.arange(n_points)]
        first, last = np.full(n, resolution), np.zeros(n, dtype=np.int64)
        np.minimum.at(first, cells, along)
        np.maximum.at(last, cells, along)
        best = np.argsort(gains, descending=True, stable=True)[: min(n // 5 + 1, n_cells - n)]
        best = best[first[best] < last[best]]
        if not len(best):
            break
        cuts, upper_cells = (first + last + 1) // 2, np.arange(n)
        upper_cells[best] = n + np.arange(len(best))
        boxes = np.concatenate([boxes, boxes[best]])
        boxes[best, axes[best], 1] = boxes[upper_cells[best], axes[best], 0] = cuts[best]
        cells = np.where(along >= cuts[cells], upper_cells[cells], cells)
    return boxes
