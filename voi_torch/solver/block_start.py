"""Starts for the block likelihood."""

import torch
from torch import Tensor

from voi_torch.chains.memory import room
from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.regroup import merge_bounds, merge_down, propose_splits
from voi_torch.solver.schedule import noise
from voi_torch.solver.spectral import (
    Spectrum,
    cluster_directions,
    filter_spectrum,
    leading_spectrum,
    principal_axes,
)
from voi_torch.solver.terms import KLTerm, SquaredTerm, floored
from voi_torch.solver.updates import harden, normalised_exp_

#: So many float32 numbers fill a cache line.
_NARROW = 16


class _Unscaled(Problem):
    """The observed chain's linearised update, with no pass over the counts to normalise them.

    Its eigenvectors are the chain's times each state's ``totals``.
    """

    def __init__(self, links: Rows, totals: Tensor, arrivals: Tensor) -> None:
        super().__init__(totals.reciprocal(), [KLTerm(links)])
        self._arrivals = arrivals

    def select(self, members: Tensor) -> _Unscaled:
        links, totals = self.terms[0].rows.select(members), self.weights[members].reciprocal()
        return _Unscaled(links, totals, self._arrivals[members])

    def whole(self) -> Groups:
        return Groups(torch.ones_like(self.weights[:, :1]), (self._arrivals,))


def spectral_start(
    links: Rows, totals: Tensor, m: int, seed: int, rows: Rows | None = None
) -> tuple[Tensor, Tensor]:
    """Return a soft start, and the part of the spectrum that stands above the noise, ``[B]``.

    Args:
        links: The counts from state to state.
        totals: The counts of each state, ``[B, n]``.
        m: The number of groups.
        seed: Fixes the result.
        rows: The same counts with a column for each action and outcome, to take the spectrum of.
    """
    rows, n = rows or links, totals.shape[1]
    # Pure noise reaches (√rows + √columns)² / counts.
    edge = (1 + (rows.shape[2] / n) ** 0.5) ** 2 * ((totals > 0).sum(1) / floored(totals.sum(1)))
    # Rarely seen states would give vectors of their own, so they count as seen half the usual.
    totals = totals.maximum(floored(2 / edge.unsqueeze(1)))
    arrivals = links.transpose().row_sums().unsqueeze(-1)
    columns = arrivals if rows is links else rows.transpose().row_sums().unsqueeze(-1)
    problem = _Unscaled(rows, totals, columns)
    # A random start holds a share m / n of the structure, so large chains need a step more.
    n_steps = 4 + (n > 2000 * m)

    def both_sides(vectors: Tensor) -> tuple[Tensor, Tensor]:
        vectors *= (totals.sum(1, keepdim=True).sqrt() / totals).unsqueeze(-1)
        return vectors, links.rmatmul(vectors).div_(floored(arrivals))

    # Once the vectors outgrow the cache, a product costs as much as they are wide. A few random
    # directions tell many blocks apart, if all those directions stand above the noise.
    if m >= 1.5 * _NARROW and n >= 2**15:
        values, vectors = leading_spectrum(problem, max(_NARROW, m // 64 * 8), seed, n_steps, edge)
        if (values[:, -1] > 1.2 * edge).all():
            psi = _cluster_narrow(*both_sides(vectors), m, seed)
            if psi is not None:
                return psi, (m - 1) * (values.mean(1) - 1.05 * edge)

    spectrum = leading_spectrum(problem, min(-(-m // 8) * 8, n), seed, n_steps, edge)
    values, vectors = _sharpened(problem, spectrum, edge, m)
    excess = (values[:, : m - 1] - 1.05 * edge.unsqueeze(1)).clamp_(min=0).sum(1)
    signal = floored(values - edge.unsqueeze(1))
    trust = (signal / signal[:, :1]).sqrt_()
    trust[:, : m - 1].clamp_(min=0.5)
    trust /= trust[:, :m].square().mean(1, keepdim=True).sqrt_()
    return _cluster_both_sides(*both_sides(vectors), trust, m, seed), excess


def degree_start(links: Rows, m: int) -> Tensor:
    """Band the states by how often they were reached, which the spectrum divides out."""
    size = links.transpose().row_sums().sqrt()
    bands = (size / floored(size.amax(1, keepdim=True)) * m).long().clamp_(max=m - 1)
    return membership(bands, torch.ones_like(size), m)


def set_apart(labels: Tensor, sticky: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``labels`` as a ``psi`` in which each state marked in ``sticky`` has its own group."""
    labels = torch.where(sticky, labels.amax(1, keepdim=True) + sticky.cumsum(1), labels)
    return membership(labels, torch.ones_like(labels, dtype=dtype), int(labels.max()) + 1)


def _sharpened(problem: Problem, spectrum: Spectrum, edge: Tensor, m: int) -> Spectrum:
    """Iterate longer where the structure does not stand far above the noise."""
    weak = spectrum.values[:, m // 4] < 1.1 * edge
    for _ in range(4):
        if not len(members := weak.nonzero().squeeze(1)):
            break
        before, cut = spectrum.select(members), 0.9 * edge[members]
        better = filter_spectrum(problem.select(members), before, cut, max_degree=4)
        spectrum = Spectrum(
            *(x.index_copy(0, members, y) for x, y in zip(spectrum, better, strict=True))
        )
        weak[members] = better.values[:, 0] < 1.25 * cut
    return spectrum


def _cluster_both_sides(vectors: Tensor, right: Tensor, trust: Tensor, m: int, seed: int) -> Tensor:
    """Return a soft start from the left singular ``vectors`` and the ``right`` ones.

    ``trust``, ``[B, k]``, weights each vector.
    """
    sample, scale = _sample(vectors, right, trust.repeat(1, 2).unsqueeze(1), m, seed)
    # What the two sides share comes first, and picks the seeds.
    axes = principal_axes(torch.bmm(sample.mT, sample))[1]
    weights = torch.full_like(sample[..., 0], 1 / sample.shape[1])
    labels = cluster_directions(torch.bmm(sample, axes), weights, m, n_steps=2)
    return _extend(vectors, right, sample, scale, labels, m, sharpness=2)


def _cluster_narrow(vectors: Tensor, right: Tensor, m: int, seed: int) -> Tensor | None:
    """Do the same with fewer vectors than groups, if all the groups then stand clear."""
    sample, scale = _sample(vectors, right, 1, m, seed)
    points = torch.nn.functional.normalize(
        torch.nn.functional.pad(sample, (0, 1), value=1.0), dim=2
    )
    # Take the point least like any so far. Some of those are strays, so take too many.
    nearest, likeness = torch.full_like(points[..., :1], -1), []
    for _ in range(3 * m // 2):
        chosen = points.gather(1, nearest.argmin(1, keepdim=True).expand(-1, -1, points.shape[2]))
        likeness.append(torch.bmm(points, chosen.mT))
        nearest = nearest.maximum(likeness[-1])
    problem = Problem(torch.full_like(points[..., 0], 1 / points.shape[1]), [SquaredTerm(points)])
    labels = harden(problem, torch.cat(likeness, 2).max(2).indices, len(likeness), max_steps=1)
    labels = harden(problem, merge_down(problem, labels, len(likeness), m), m, max_steps=1)
    groups = problem.gather(labels, m)
    # Each group must be far narrower along its longest axis than any two are apart.
    splits = propose_splits(problem, labels, m, seed, n_steps=3, n_updates=0)
    inverse = groups.alpha.reciprocal()
    squared_gaps = merge_bounds(problem, groups) * (inverse.unsqueeze(1) + inverse.unsqueeze(2))
    if not (squared_gaps.amin((1, 2)) > 8 * (splits.gain * inverse).amax(1)).all():
        return None
    return _extend(vectors, right, sample, scale, labels, m, sharpness=6)


def _sample(
    vectors: Tensor, right: Tensor, trust: Tensor | float, m: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Return both sides of enough states to show ``m`` groups, scaled, and the scale."""
    n = vectors.shape[1]
    chosen = torch.arange(n, device=vectors.device)
    if n > 2 * (size := max(1024, min(64 * m, 4096), 16 * m)):
        chosen = (noise(vectors, (size,), seed, stream=5) * n).long() % n
    sample = torch.cat([vectors.index_select(1, chosen), right.index_select(1, chosen)], -1)
    scale = floored(sample.square().mean(1, keepdim=True)).rsqrt_().mul_(trust)
    return sample.mul_(scale), scale


def _extend(
    vectors: Tensor,
    right: Tensor,
    sample: Tensor,
    scale: Tensor,
    labels: Tensor,
    m: int,
    sharpness: float,
) -> Tensor:
    """Give every state soft memberships of the groups that ``labels`` make of the sample."""
    # As in cluster_directions, a constant coordinate lets a large block lie near the origin.
    points = torch.nn.functional.pad(sample, (0, 1), value=1.0)
    centres = torch.bmm(points.mT, membership(labels, points[..., -1], m))
    centres *= sharpness / floored(centres.norm(dim=1, keepdim=True))
    on_left, on_right = (centres[:, :-1] * scale.mT).chunk(2, 1)
    out = room(vectors, *vectors.shape[:2], m)
    logits = torch.baddbmm(centres[:, -1:], vectors, on_left, out=out).baddbmm_(right, on_right)
    return normalised_exp_(logits)
