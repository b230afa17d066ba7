"""From steps between feature vectors to hidden states, or to the directions of a continuous one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from voi_torch.latent import clusters
from voi_torch.latent.directions import moved_directions
from voi_torch.latent.merging import merge
from voi_torch.latent.relevance import Entries
from voi_torch.latent.sample import Sample, held_out_errors, held_out_fit, means, whitening
from voi_torch.latent.view import View

MAX_CELLS = 1024
_POINTS_PER_CELL, _FITTED_POINTS = 10, 16_384
_QUICK_POINTS = 3000
#: A fit confirms the last if that one's clusters give its states for this share of the points.
_AGREEMENT = 0.95
#: A task is continuous if places within clusters explain this share of a variance.
_LEAST_GAIN = 0.05
#: Or if they explain this share of the next places.
_LASTING = 0.25


@dataclass(frozen=True)
class States:
    """The clusters that points form in a view, whose units are those of their noise.

    Attributes:
        cluster: Of each point, ``[K]``.
        merged: The class of each cluster: those of one class behave alike.
        discrete: Whether a point's cluster is all that matters of it.
    """

    view: View
    centres: Tensor
    cluster: Tensor
    merged: Tensor
    discrete: bool

    @property
    def labels(self) -> Tensor:
        return self.merged[self.cluster]

    def typical(self, z: Tensor) -> Tensor:
        """Replace each point's row by the mean of its class."""
        return means(z, self.labels)[self.labels]

    @property
    def clear(self) -> bool:
        """Whether there are discrete states, and far fewer of them than there were cells."""
        return self.crowding < 0.7

    @property
    def crowding(self) -> float:
        """The number of classes over that of the cells, or infinity if there are no states."""
        n = int(self.merged.max()) + 1
        return n / _n_cells(len(self.cluster)) if self.discrete and n > 1 else math.inf

    def confirms(self, old: Tensor) -> bool:
        """Say whether there are states, and the ``old`` clusters of the first points give them."""
        n = int(self.merged.max()) + 1
        shared = (
            (old * n + self.labels[: len(old)])
            .bincount(minlength=(int(old.max()) + 1) * n)
            .view(-1, n)
        )
        return n > 1 and bool(shared.amax(1).sum() >= _AGREEMENT * len(old))


def find_states(sample: Sample, old: Tensor, seed: int, quick: bool = False) -> States | View:
    """Return the hidden states or, if the task is continuous, the view to place cells in.

    Args:
        old: The points' present clusters. If there are too many points, small ones go first.
        quick: Look at fewer points, because the task is probably continuous.
    """
    points, generator = sample.points, torch.Generator().manual_seed(seed)
    draws = (
        torch.empty(len(points), dtype=torch.float32, device="cpu")
        .exponential_(generator=generator)
        .to(points)
    )
    fitted = (draws * old.bincount()[old]).argsort()[: _QUICK_POINTS if quick else _FITTED_POINTS]
    tests = Entries.of(sample)
    kept = tests.moved()
    moved = View.of(points, kept)
    for last in (False, False, True):
        view = View.of(points, kept)
        states, cells = _fit(sample, view, fitted, seed)
        if not states.clear and kept.any() and not view.keeps_all(points):
            # Distractors may shine into the kept entries. The others show where they are.
            cleaned = view.less(View.of(points, ~kept), points[fitted])
            if (other := _fit(sample, cleaned, fitted, seed)[0]).clear:
                states = other
        if last:
            break
        if states.clear:
            more = tests.predictive(states.labels, states.typical(moved(points)), ~kept)
            more |= tests.confined(states.labels) & ~kept
        else:
            more = tests.predictive(cells, moved(points), ~kept)
        if not more.any():
            break
        kept |= more
    if not states.clear and (rotated := _fit_rotated(sample, tests, fitted, seed)) is not None:
        return rotated
    return view if kept.any() and states.crowding == math.inf else states


def _fit_rotated(sample: Sample, tests: Entries, fitted: Tensor, seed: int) -> States | None:
    """Return the states in the moved directions, if no entry says more than they do."""
    every = torch.ones_like(sample.points[0], dtype=torch.bool)
    whole, states = View.of(sample.points, every), None
    z = whole(sample.points)
    for _ in range(3):
        labels = None if states is None else _contexts(states, sample, fitted)
        readouts = moved_directions(tests.sample, z, labels, seed)
        if readouts.shape[1] <= (0 if states is None else states.centres.shape[1]):
            break
        # Readouts have deviation 1, and clusters are sought in points that span about 1.
        states = _fit(sample, whole.then(readouts / 8), fitted, seed)[0]
    # A crowd and a few strays are no states.
    if states is None or not states.clear or states.labels.bincount().max() > 0.8 * len(z):
        return None
    more = tests.predictive(states.labels, states.typical(states.view(sample.points)), every)
    return None if more.any() else states


def _n_cells(n_points: int) -> int:
    return min(n_points // _POINTS_PER_CELL + 2, MAX_CELLS)


def _contexts(states: States, sample: Sample, fitted: Tensor) -> Tensor:
    if states.clear:
        return states.labels
    z = states.view(sample.points)
    return clusters.nearest(z, means(z[fitted], clusters.cut(z[fitted], 16)))


def _fit(sample: Sample, view: View, fitted: Tensor, seed: int) -> tuple[States, Tensor]:
    """Cluster the points, and merge the clusters by behaviour. Also returns the finest cells."""
    z = view(sample.points)
    if not z.shape[1]:
        labels = torch.zeros(len(z), dtype=torch.int64, device=z.device)
        return States(view, z[:1], labels, labels[:1], True), labels
    x = z[fitted]
    cells = clusters.cut(x, _n_cells(len(x)))
    fine = clusters.nearest(z, means(x, cells))
    cells = clusters.join(x, cells)
    cells = clusters.halve_wide(x @ clusters.noise_units(x, cells), cells)
    units = clusters.noise_units(x, cells)
    centres = means(x @ units, cells)
    used, cluster = clusters.nearest(z @ units, centres).unique(return_inverse=True)
    discrete = len(used) <= MAX_CELLS and _is_discrete(sample.head(_FITTED_POINTS), z, cluster)
    merged = merge(sample, cluster, centres[used], seed) if discrete else torch.zeros_like(used)
    return States(view.then(units), centres[used], cluster, merged, discrete), fine


def _is_discrete(sample: Sample, z: Tensor, cluster: Tensor) -> bool:
    """Say whether a point's place within its cluster says nothing about steps that are held out."""
    centres = means(z, cluster)
    offsets, later = (z[at] - centres[cluster[at]] for at in (sample.before, sample.after))
    units, n = whitening(offsets, 1e-9), len(sample)
    basis, following = offsets @ units / n**0.5, z[sample.after] - z.mean(0)
    following /= following.square().sum(1).mean().sqrt() + 1e-9
    pairs = sample.pairs(cluster)
    targets = [
        (held_out_errors(x, pairs), _LEAST_GAIN) for x in (following, *sample.outcomes.split(1, 1))
    ]
    # Noise is new at each step, and a place is not.
    targets.append((later @ units, _LASTING * units.shape[1]))
    return all(
        x.square().sum() - (x - held_out_fit(basis, x)).square().sum() <= most * n
        for x, most in targets
    )
