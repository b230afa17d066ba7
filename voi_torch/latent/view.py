"""A linear map from features to the few numbers that matter."""

from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

from voi_torch.latent.sample import whitening

_MAX_WIDTH, _FITTED_POINTS = 256, 16_384


@dataclass(frozen=True)
class View:
    """What is kept of a point: ``(point[entries] - centre) @ matrix``."""

    entries: Tensor
    centre: Tensor
    matrix: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        return (points.index_select(-1, self.entries) - self.centre) @ self.matrix

    def less(self, other: View, points: Tensor) -> View:
        """Return this view less what a view of other entries predicts of it."""
        x = other(points)
        units = whitening(x, 1e-9, len(x) // 40 + 1)
        slopes = units @ ((x @ units).T @ self(points)) / len(x)
        parts = zip(astuple(self), astuple(other.then(-slopes)), strict=True)
        return View(*map(torch.cat, parts))

    def keeps_all(self, points: Tensor) -> bool:
        return len(self.entries) == int((points.amax(0) > points.amin(0)).sum())

    def then(self, matrix: Tensor) -> View:
        return replace(self, matrix=self.matrix @ matrix)

    @classmethod
    def of(cls, points: Tensor, kept: Tensor) -> View:
        """Scale each kept entry by its range. Of very many, keep the principal directions."""
        entries = (kept & (points.amax(0) > points.amin(0))).nonzero()[:, 0]
        x = points[:: len(points) // _FITTED_POINTS + 1, entries]
        ranges = (points.amax(0) - points.amin(0))[entries]
        view = cls(entries, x.mean(0), (1 / ranges).diag())
        if len(entries) <= _MAX_WIDTH:
            return view
        directions = whitening((x - view.centre) / ranges, 1e-9, _MAX_WIDTH)
        return view.then(directions / directions.norm(dim=0))
