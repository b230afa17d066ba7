"""A start for the search, from the directions in which one group would split first."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.solver.problem import Problem
from voi_torch.solver.schedule import noise
from voi_torch.solver.terms import SquaredTerm, floored
from voi_torch.solver.updates import harden


class Spectrum(NamedTuple):
    """Leading eigenpairs of the linearised update, largest first."""

    values: Tensor
    """Estimates of ``σ² = 1 / β_c`` from below, ``[B, k]``."""
    vectors: Tensor
    """Functions of the state with unit weighted variance, ``[B, n, k]``."""

    def select(self, members: Tensor) -> Spectrum:
        if len(members) == len(self.values):
            return self
        return Spectrum(self.values[members], self.vectors[members])


def leading_spectrum(
    problem: Problem, size: int, seed: int, n_steps: int = 3, edge: Tensor | None = None
) -> Spectrum:
    """Estimate ``size`` eigenpairs by a few steps of subspace iteration.

    If the unwanted values are known to end at ``edge``, ``[B]``, shifted steps damp them.
    """
    respond, weights = problem.linearise(problem.whole()), problem.weights.unsqueeze(-1)
    shift = noise(weights, (problem.n_states, size), seed, stream=0).sub_(0.5) * weights.sqrt()
    for step in range(n_steps - 2):
        previous, shift = shift, respond(shift).mul_(weights)
        if edge is not None:
            # Chebyshev's roots, with the two plain steps that follow as the lowest.
            root = math.cos((step + 0.5) * math.pi / (2 * n_steps - 1)) ** 2
            shift.addcmul_(previous, edge[:, None, None], value=-root)
    return _rayleigh_ritz(respond, weights, respond(shift))


def filter_spectrum(problem: Problem, spectrum: Spectrum, cut: Tensor, max_degree: int) -> Spectrum:
    """Improve the estimate with a Chebyshev filter that damps the values below ``cut``, ``[B]``."""
    respond, weights = problem.linearise(problem.whole()), problem.weights.unsqueeze(-1)
    top = spectrum.values[:, None, :1].clamp(min=1e-14)
    cut = cut[:, None, None].maximum(1e-3 * top)
    # Stop while the weakest direction is still visible beside the strongest in float32.
    degree = (5 / (2 * top / cut - 1).clamp(min=1.0001).acosh()).clamp(1, max_degree).floor()
    least, most = (int(x) for x in degree.aminmax())
    previous, current = spectrum.vectors, spectrum.vectors
    scaled = weights * (4 / cut)
    for step in range(most):
        following = respond(current * scaled).sub_(current, alpha=2)
        following = following.sub_(previous) if step else following.div_(2)
        if step >= least:
            following = torch.where(degree > step, following, current)
        previous, current = current, following
    return _rayleigh_ritz(respond, weights, current)


def converge_spectrum(problem: Problem, spectrum: Spectrum, max_rounds: int = 12) -> Spectrum:
    """Filter until the values settle, which copes with the tiny gaps of a lattice."""
    weights, size = problem.weights.unsqueeze(-1), spectrum.values.shape[1]
    if problem.n_states <= 100:  # The whole spectrum is quicker.
        basis = problem.weights.clamp(min=1e-12).rsqrt_().diag_embed()
        values, vectors = _rayleigh_ritz(problem.linearise(problem.whole()), weights, basis)
        return Spectrum(values[:, :size], vectors[..., :size].contiguous())
    active = torch.ones_like(problem.weights[:, :1], dtype=torch.bool)
    for round_ in range(1, max_rounds + 1):
        better = filter_spectrum(problem, spectrum, spectrum.values[:, -1], min(3 * round_, 16))
        rise = (better.values - spectrum.values).mean(1, keepdim=True)
        spectrum = Spectrum(
            torch.where(active, better.values, spectrum.values),
            torch.where(active.unsqueeze(-1), better.vectors, spectrum.vectors),
        )
        active &= rise > 0.05 * (better.values[:, :1] - better.values[:, -1:])
        # Vectors that close in on a few light states say nothing about where the mass divides.
        kurtosis = (better.vectors.square().square_() * weights).sum(1)
        active &= (kurtosis < 4 * kurtosis.shape[1]).sum(1, keepdim=True) >= kurtosis.shape[1] / 2
        if not active.any():
            break
    return spectrum


def spectral_labels(problem: Problem, spectrum: Spectrum, n_groups: int, n_steps: int) -> Tensor:
    """Group the states by the first ``n_groups - 1`` eigenvectors."""
    points = spectrum.vectors[..., : n_groups - 1]
    return cluster_directions(points, problem.weights, n_groups, n_steps)


def cluster_directions(points: Tensor, weights: Tensor, n_groups: int, n_steps: int) -> Tensor:
    """Group ``points``, ``[B, n, d]`` with ``d >= n_groups - 1``, by their direction."""
    points = torch.nn.functional.pad(points, (1, 0), value=1.0)
    points = points / points.norm(dim=-1, keepdim=True)
    # Gaussian elimination pivots on one state of each group: its group-mates cancel out.
    leading = points[..., :n_groups] * (weights > 0).unsqueeze(-1)
    seeds = _pivots(leading)
    centres = points.gather(1, seeds.unsqueeze(-1).expand(-1, -1, points.shape[-1]))
    labels = torch.bmm(points, centres.mT).max(-1).indices
    return harden(Problem(weights, [SquaredTerm(points)]), labels, n_groups, n_steps)


def _pivots(matrix: Tensor) -> Tensor:
    """Return the rows that elimination picks from ``[B, n, k]``, which it may overwrite."""
    k = matrix.shape[2]
    if matrix.is_cpu:
        factors = torch.linalg.lu_factor_ex(matrix).LU[:, :k]
        lower = torch.linalg.solve_triangular(factors, matrix, upper=True, left=False)
        return lower.nan_to_num_(0, 0, 0).max(1).indices
    # A GPU factors matrices that are not square one at a time.
    pivots = []
    for _ in range(k):
        pivots.append(matrix[..., :1].abs().argmax(1, keepdim=True))
        row = matrix.gather(1, pivots[-1].expand(-1, -1, matrix.shape[2]))
        ratios = (row[..., 1:] / row[..., :1]).nan_to_num_(0, 0, 0)
        matrix = matrix[..., 1:].addcmul_(matrix[..., :1], ratios, value=-1)
    return torch.cat(pivots, 1).squeeze(2)


def principal_axes(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of ``[B, k, k]``, largest first."""
    # In a matrix of low rank the rest decays towards underflow, where LAPACK fails to converge.
    least = gram.abs().amax((1, 2), keepdim=True) * torch.finfo(gram.dtype).eps ** 2
    # On a GPU, batches of more than about 32,000 are reported to fail.
    parts = [torch.linalg.eigh(x) for x in gram.where(gram.abs() > least, 0).split(16_000)]
    values, vectors = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return values.flip(-1).clamp_(min=0), vectors.flip(-1)


def _rayleigh_ritz(
    respond: Callable[[Tensor], Tensor], weights: Tensor, vectors: Tensor
) -> Spectrum:
    vectors = vectors / floored(vectors.amax((1, 2), keepdim=True))
    shift = vectors * weights
    gram = torch.bmm(vectors.mT, shift).double()
    # The ridge lets a chain of low rank through: its missing directions get the value 0.
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += floored(diagonal.sum(-1, keepdim=True)) * (4 * torch.finfo(vectors.dtype).eps)
    factor = torch.linalg.cholesky_ex(gram).L
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    whitener = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
    shift = torch.bmm(shift, whitener.to(vectors.dtype).nan_to_num_(0, 0, 0))
    image = respond(shift)
    values, rotation = principal_axes(torch.bmm(image.mT, shift))
    scale = floored(values.maximum(1e-4 * values[:, :1])).unsqueeze(1)
    return Spectrum(values, torch.bmm(image, rotation / scale))
