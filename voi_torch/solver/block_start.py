"""Starts for the block likelihood."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.schedule import noise
from voi_torch.solver.spectral import (
    Spectrum,
    cluster_directions,
    filter_spectrum,
    leading_spectrum,
    principal_axes,
)
from voi_torch.solver.terms import KLTerm, floored
from voi_torch.solver.updates import normalised_exp_


class _Unscaled(Problem):
    """The observed chain's linearised update, with no pass over the counts to normalise them.

    Its eigenvectors are the chain's times each state's ``totals``.
    """

    def __init__(self, links: Rows, totals: Tensor, arrivals: Tensor) -> None:
        super().__init__(totals.reciprocal(), [KLTerm(links)])
        self._arrivals = arrivals

    def select(self, members: Tensor) -> "_Unscaled":
        links, totals = self.terms[0].rows.select(members), self.weights[members].reciprocal()
        return _Unscaled(links, totals, self._arrivals[members])

    def whole(self) -> Groups:
        return Groups(torch.ones_like(self.weights[:, :1]), (self._arrivals,))


def spectral_start(links: Rows, totals: Tensor, m: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return a soft start, and the part of the spectrum that stands above the noise, ``[B]``."""
    # Pure noise reaches (√rows + √columns)² / counts.
    edge = 4 * (totals > 0).sum(1) / floored(totals.sum(1))
    # Rarely seen states would give vectors of their own, so they count as seen half the usual.
    totals = totals.maximum(floored(2 / edge.unsqueeze(1)))
    arrivals = links.transpose().row_sums().unsqueeze(-1)
    values, vectors = _count_spectrum(_Unscaled(links, totals, arrivals), edge, m, seed)
    vectors *= (totals.sum(1, keepdim=True).sqrt() / totals).unsqueeze(-1)
    right = links.rmatmul(vectors).div_(floored(arrivals))
    excess = (values[:, : m - 1] - 1.05 * edge.unsqueeze(1)).clamp_(min=0).sum(1)
    signal = floored(values - edge.unsqueeze(1))
    trust = (signal / signal[:, :1]).sqrt_()
    trust[:, : m - 1].clamp_(min=0.5)
    trust /= trust[:, :m].square().mean(1, keepdim=True).sqrt_()
    return _cluster_both_sides(vectors, right, trust, m, seed), excess


def degree_start(links: Rows, m: int) -> Tensor:
    """Band the states by how often they were reached, which the spectrum divides out."""
    size = links.transpose().row_sums().sqrt()
    bands = (size / floored(size.amax(1, keepdim=True)) * m).long().clamp_(max=m - 1)
    return membership(bands, torch.ones_like(size), m)


def set_apart(labels: Tensor, sticky: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``labels`` as a ``psi`` in which each state marked in ``sticky`` has its own group."""
    labels = torch.where(sticky, labels.amax(1, keepdim=True) + sticky.cumsum(1), labels)
    return membership(labels, torch.ones_like(labels, dtype=dtype), int(labels.max()) + 1)


def _count_spectrum(problem: Problem, edge: Tensor, m: int, seed: int) -> Spectrum:
    """Iterate briefly where the structure stands far above the noise, and longer where not."""
    n = problem.n_states
    # A random start holds a share m / n of the structure, so large chains need a step more.
    spectrum = leading_spectrum(problem, min(-(-m // 8) * 8, n), seed, 4 + (n > 2000 * m), edge)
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
    n = vectors.shape[1]
    chosen = torch.arange(n, device=vectors.device)
    if n > 2 * (size := max(1024, min(64 * m, 4096), 16 * m)):
        chosen = (noise(vectors, (size,), seed, stream=5) * n).long() % n
    sample = torch.cat([vectors.index_select(1, chosen), right.index_select(1, chosen)], -1)
    scale = floored(sample.square().mean(1, keepdim=True)).rsqrt_()
    scale *= trust.repeat(1, 2).unsqueeze(1)
    sample *= scale
    # What the two sides share comes first, and picks the seeds.
    axes = principal_axes(torch.bmm(sample.mT, sample))[1]
    ones = torch.ones_like(sample[..., 0])
    labels = cluster_directions(torch.bmm(sample, axes), ones / len(chosen), m, n_steps=2)
    # As in cluster_directions, a constant coordinate lets a large block lie near the origin.
    centres = torch.bmm(
        torch.nn.functional.pad(sample, (0, 1), value=1.0).mT, membership(labels, ones, m)
    )
    centres *= 2 / floored(centres.norm(dim=1, keepdim=True))
    on_left, on_right = (centres[:, :-1] * scale.mT).chunk(2, 1)
    return normalised_exp_(
        torch.baddbmm(centres[:, -1:], vectors, on_left).baddbmm_(right, on_right)
    )
