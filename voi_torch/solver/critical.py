"""The critical β at which a group splits, and the direction of the split (Proposition 3.4).

With ``M = diag(√U) (Π − 1θᵀ) diag(1/√θ)`` and σ its largest singular value, ``β_c = 1 / σ²``. The
matrix printed in the paper does not give the β at which the updates divide a group; this one does.
"""

import torch
from torch import Tensor

from voi_torch.solver.problem import Problem
from voi_torch.solver.schedule import is_check, noise
from voi_torch.solver.spectral import principal_axes
from voi_torch.solver.terms import floored

_BASIS = 6


def split_strengths(
    problem: Problem,
    psi: Tensor,
    seed: int = 0,
    max_restarts: int = 32,
    bar: Tensor | None = None,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run one restarted Lanczos iteration for all the columns of ``psi``, ``[B, n, m]``.

    Args:
        bar: A strength that stays well below this, ``[B, 1]`` or ``[B, m]``, need not be exact.
        start: A guess at the directions.

    Returns:
        ``σ² = 1 / β_c`` of each group, ``[B, m]``, and the directions, ``[B, n, m]``, which have
        unit variance within their group.
    """
    groups = problem.gather_soft(psi)
    respond = problem.linearise(groups)
    mass = psi * problem.weights.unsqueeze(-1)
    share = mass / floored(groups.alpha).unsqueeze(1)
    eps = torch.finfo(psi.dtype).eps
    accuracy = eps**0.5 if psi.dtype == torch.float64 else 2e-3

    def normalise(x: Tensor, least: Tensor | float) -> tuple[Tensor, Tensor]:
        norm = (share * x.square()).sum(1, keepdim=True).sqrt_()
        norm = norm.where(norm > least, 0)
        return torch.where((norm > 0) & (mass > 0), x / norm, 0), norm

    direction = noise(psi, (problem.n_states, 1), seed, stream=4).sub_(0.5).expand_as(psi)
    direction = direction if start is None else start + 0.2 * direction
    strength = torch.zeros_like(groups.alpha)
    for restart in range(1, max_restarts + 1):
        basis = [normalise(direction, 0.0)[0]]
        tridiagonal = psi.new_zeros(*strength.shape, _BASIS, _BASIS)
        for step in range(_BASIS):
            image = respond(mass * basis[-1])
            size = (share * image.square()).sum(1, keepdim=True).sqrt_()
            along = (share * image * basis[-1]).sum(1, keepdim=True)
            tridiagonal[..., step, step] = along.squeeze(1)
            if step + 1 < _BASIS:
                image -= along * basis[-1]
                if step:
                    image -= tridiagonal[..., step, step - 1].unsqueeze(1) * basis[-2]
                following, norm = normalise(image, eps**0.5 * size + 16 * eps)
                tridiagonal[..., step + 1, step] = norm.squeeze(1)
                basis.append(following)
        values, vectors = principal_axes(tridiagonal.flatten(0, 1))
        direction = torch.zeros_like(psi)
        for vector, weight in zip(
            basis, vectors[..., 0].view(*strength.shape, -1).unbind(-1), strict=True
        ):
            direction.addcmul_(vector, weight.unsqueeze(1))
        previous, strength = strength, values[:, 0].view_as(strength)
        enough = strength - previous <= accuracy * strength + 16 * eps
        if bar is not None:
            enough |= strength + (strength - previous) < bar
        if is_check(restart) and enough.all():
            break
    return strength.where(strength > 64 * eps, 0), direction
