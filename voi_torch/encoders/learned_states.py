"""What a ``LearnedEncoder`` has learned, and its saved form."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from voi_torch.encoders.continuous import ContinuousEncoder
from voi_torch.encoders.kmeans import KMeansEncoder
from voi_torch.encoders.scale import Scale
from voi_torch.encoders.tree import MAX_AXES, TreeEncoder
from voi_torch.latent.codebook import Codebook
from voi_torch.latent.states import MAX_CELLS, States
from voi_torch.latent.view import View


@dataclass(frozen=True)
class Learned:
    """A view of the points, and either the clusters or the cells in it.

    Attributes:
        scale: Makes points of features. Files of formats 2 and 3 have none: the two are the same.
    """

    scale: Scale | None
    view: View
    codebook: Codebook | None = None
    cells: ContinuousEncoder | None = None

    @classmethod
    def of_states(cls, scale: Scale, found: States) -> Self:
        clusters = found.centres, found.cluster.bincount().float(), found.merged
        return cls(scale, found.view, Codebook(*(x.cpu() for x in clusters)))

    @classmethod
    def of_cells(cls, scale: Scale, view: View, points: Tensor, seed: int) -> Self:
        return cls(scale, view, cells=_cells_for(view, seed).fit(view(points).cpu().numpy()))

    def points(self, features: Tensor) -> Tensor:
        return features.float() if self.scale is None else self.scale(features)

    def states(self, points: Tensor, growing: bool) -> np.ndarray:
        """Return each point's state. If ``growing``, one that is far from all founds a new one."""
        z, book = self.view(points), self.codebook
        if self.cells is not None:
            x = z.cpu().numpy()
            return (
                np.array([self.cells.encode(x[0])]) if len(x) == 1 else self.cells.encode_batch(x)
            )
        assert book is not None
        if growing and z.shape[1]:
            return np.array([book.absorb(point, MAX_CELLS) for point in z.cpu()], dtype=np.int64)
        return book.states[book.scores(z).argmax(1).cpu()].numpy()

    def saved(self) -> dict[str, Any]:
        view, book = self.view, self.codebook
        x = {"entries": view.entries, "centre": view.centre, "matrix": view.matrix}
        if (scale := self.scale) is not None:
            x |= {
                "origin": scale.origin,
                "low": scale.low,
                "high": scale.high,
                "ranges": scale.ranges,
            }
        if book is not None:
            x |= {"centres": book.centres, "sizes": book.sizes, "states": book.states}
        saved: dict[str, Any] = {name: item.to("cpu", copy=True) for name, item in x.items()}
        return saved if self.cells is None else saved | {"cells": self.cells.get_extra_state()}

    @classmethod
    def load(cls, saved: dict[str, Any], device: torch.device) -> Self:
        def copies(names: str, device: torch.device | str) -> list[Tensor]:
            return [saved[name].to(device, copy=True) for name in names.split()]

        view, scale = View(*copies("entries centre matrix", device)), None
        if "origin" in saved:
            scale = Scale(*copies("origin low high", device), *copies("ranges", "cpu"))
        if "cells" not in saved:
            return cls(scale, view, Codebook(*copies("centres sizes states", "cpu")))
        cells = _cells_for(view, seed=0)
        cells.set_extra_state(saved["cells"])
        return cls(scale, view, cells=cells)


def _cells_for(view: View, seed: int) -> ContinuousEncoder:
    ends = np.full(view.matrix.shape[1], np.inf)
    if len(ends) <= MAX_AXES:
        return TreeEncoder(-ends, ends, MAX_CELLS)
    return KMeansEncoder(-ends, ends, MAX_CELLS, seed=seed)
