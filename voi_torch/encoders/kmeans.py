"""Cells around centres that follow the data."""

import numpy as np
from numpy.typing import ArrayLike

from voi_torch.encoders.base import positive_int
from voi_torch.encoders.continuous import ContinuousEncoder

_BLOCK = 256


class KMeansEncoder(ContinuousEncoder):
    """Give each observation the nearest of ``n_cells`` centres, with every axis standardised.

    Args:
        low: Lower limits of the box in which centres lie, at random, until they are fitted.
        high: Upper limits. Either may be infinite.
        n_cells: The number of centres.
        seed: Seeds the first centres and the fit.
    """

    _kind = "k-means"
    _saved = ("_mean", "_scale", "_centres")

    def __init__(
        self, low: ArrayLike, high: ArrayLike, n_cells: int = 1024, *, seed: int = 0
    ) -> None:
        super().__init__(low, high)
        self.n_states = positive_int("n_cells", n_cells)
        self.adaptive = True
        self._seed = seed
        self._mean = (self._low + self._high) / 2
        self._scale = np.where(self._high > self._low, self._high - self._low, 1.0)
        self._centres = np.random.default_rng(seed).random((n_cells, self._low.size)) - 0.5

    @property
    def centres(self) -> np.ndarray:
        """The centre of each cell in use, ``[cells, axes]``."""
        return self._centres * self._scale + self._mean

    def _cells(self, columns: np.ndarray) -> np.ndarray:
        return nearest((columns.T - self._mean) / self._scale, self._centres)

    def _place(self, columns: np.ndarray) -> None:
        mean, deviation = columns.mean(axis=1), columns.std(axis=1)
        scale = np.where(deviation > 0, deviation, 1.0)
        points = (columns.T - mean) / scale
        centres = np.random.default_rng(self._seed).permutation(points)[: self.n_states]
        self._mean, self._scale, self._centres = mean, scale, centres


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the nearest of ``centres`` to each of ``points``, in blocks that stay in cache."""
    half_norms = np.einsum("ij,ij->i", centres, centres) / 2
    cells = np.empty(len(points), dtype=np.int64)
    for start in range(0, len(points), _BLOCK):
        closeness = points[start : start + _BLOCK] @ centres.T
        closeness -= half_norms
        cells[start : start + _BLOCK] = closeness.argmax(axis=1)
    return cells
