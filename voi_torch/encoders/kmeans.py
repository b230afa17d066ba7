"""Cells around centres that follow the data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from voi_torch._runtime import plain_tensors
from voi_torch.chains.states import read_count
from voi_torch.encoders.continuous import ContinuousEncoder, affordable_cells
from voi_torch.pickling import public
from voi_torch.solver import Problem, SquaredTerm, harden

_BLOCK = 256
_SAMPLE = 16_384
_LLOYD_STEPS = 6


@public("voi_torch.encoders")
class KMeansEncoder(ContinuousEncoder):
    """Give each observation the nearest of ``n_cells`` centres, with every axis standardised.

    A fit makes at most one cell for every 25 observations, or 64 if that is more.

    Args:
        low: Lower limits of the box in which centres lie, at random, until they are fitted.
        high: Upper limits. Either may be infinite.
        n_cells: The most centres.
        seed: Seeds the first centres and the fit.
    """

    _kind = "k-means"
    _saved = ("_mean", "_scale", "_centres")

    def __init__(
        self, low: ArrayLike, high: ArrayLike, n_cells: int = 1024, *, seed: int = 0
    ) -> None:
        super().__init__(low, high)
        self.n_states = read_count(n_cells, "n_cells", least=1)
        self.adaptive = True
        self._seed = seed
        self._mean = (self._low + self._high) / 2
        self._scale = np.where(self._high > self._low, self._high - self._low, 1.0)
        self._centres = np.random.default_rng(seed).random((n_cells, self._low.size)) - 0.5
        self._prepare()

    @property
    def centres(self) -> np.ndarray:
        """The centre of each cell in use, ``[cells, axes]``."""
        return self._centres * self._scale + self._mean

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"n_cells": self.n_states, "seed": self._seed}

    def _cells(self, columns: np.ndarray) -> np.ndarray:
        return _nearest((columns.T - self._mean) / self._scale, self._centres, self._half_norms)

    def _place(self, columns: np.ndarray) -> None:
        mean, deviation = columns.mean(axis=1), columns.std(axis=1)
        scale = np.where(deviation > 0, deviation, 1.0)
        n_cells = affordable_cells(self.n_states, columns.shape[1])
        order = np.random.default_rng(self._seed).permutation(columns.shape[1])
        points = (columns.T[order[: max(_SAMPLE, 2 * n_cells)]] - mean) / scale
        self._mean, self._scale, self._centres = mean, scale, _fit_centres(points, n_cells)

    def _prepare(self) -> None:
        self._half_norms = _half_norms(self._centres)


def _fit_centres(points: np.ndarray, n_cells: int) -> np.ndarray:
    """Run the solver's hard updates, starting from the first distinct ``points``."""
    first = np.sort(np.unique(points, axis=0, return_index=True)[1])[:n_cells]
    labels = torch.from_numpy(_nearest(points, points[first], _half_norms(points[first])))
    with plain_tensors():
        features = torch.from_numpy(points.astype(np.float32))
        weights = features.new_full((len(points),), 1 / len(points))
        problem = Problem(weights, [SquaredTerm(features)])
        cells = harden(problem, labels[None], len(first), _LLOYD_STEPS)[0].numpy()
    counts = np.bincount(cells)
    sums = np.stack([np.bincount(cells, axis) for axis in points.T], axis=1)
    return sums[counts > 0] / counts[counts > 0, None]


def _half_norms(centres: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", centres, centres) / 2


def _nearest(points: np.ndarray, centres: np.ndarray, half_norms: np.ndarray) -> np.ndarray:
    """Return the nearest of ``centres`` to each of ``points``, in blocks that stay in cache."""
    cells = np.empty(len(points), dtype=np.int64)
    for start in range(0, len(points), _BLOCK):
        closeness = points[start : start + _BLOCK] @ centres.T
        closeness -= half_norms
        cells[start : start + _BLOCK] = closeness.argmax(axis=1)
    return cells
