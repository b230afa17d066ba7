"""What a chain collects before it leaves a set of transient states.

Each function solves ``x = gains + P x`` on that set, in float64. ``rates`` holds the moves within
the set, with no diagonal, and ``exits`` the probability of leaving it. Their sum stands for
``1 - P_ii``, which would cancel. The first column of ``gains`` is all ones, so the first column of
``x`` is the mean time to leave. As in ``elimination``, a quick method is checked and GTH backs it.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from voi_torch._runtime import warn
from voi_torch.chains.balance import CHEAP_FACTOR_STEPS, DENSE_STATES, MAX_FACTOR_WORK, MAX_STEPS
from voi_torch.chains.elimination import censor_rounds, eliminate, lu_tolerance
from voi_torch.chains.linear import Envelope, Operator, bicgstab

#: An iterative solution counts if its error is proved to be below this.
_PROVED = 1e-6


def collect_dense(rates: Tensor, exits: Tensor, gains: Tensor) -> Tensor:
    """Solve a batch: ``[B, n, n]``, ``[B, n]`` and ``[B, n, k]`` give ``[B, n, k]``."""
    system = -rates
    system.diagonal(dim1=1, dim2=2).copy_(rates.sum(-1) + exits)
    factors, pivots, _ = torch.linalg.lu_factor_ex(system.mT)
    sides = torch.cat([exits.unsqueeze(-1), gains], -1)
    solved = torch.linalg.lu_solve(factors, pivots, sides, adjoint=True)
    # Every state leaves with probability 1. The factors must agree.
    failed = ~((solved[..., 0] - 1).abs().amax(-1) <= lu_tolerance(rates.shape[1]))
    if failed.any():
        solved[failed, :, 1:] = _dense_gth(rates[failed], exits[failed])(gains[failed])
    return solved[..., 1:]


def collect_sparse(rates: sp.csr_array, exits: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Solve one chain: ``[n, n]``, ``[n]`` and ``[n, k]`` give ``[n, k]``."""
    if len(exits) <= DENSE_STATES:
        return factorize_by_gth(rates, exits)(gains)
    outflow = rates.sum(axis=1) + exits
    system, envelope = sp.diags_array(outflow, format="csr") - rates, Envelope(rates)
    if envelope.steps > CHEAP_FACTOR_STEPS * gains.shape[1]:
        x, error = _iterate(system, gains, min(envelope.steps // gains.shape[1], MAX_STEPS))
        if error <= _PROVED:
            return x
        if envelope.steps * rates.nnz > MAX_FACTOR_WORK:
            warn(
                "The chain arrives too slowly to iterate and is too entangled to factorise, so "
                "the result is approximate.",
                RuntimeWarning,
            )
            return x
    try:
        solved = envelope.factorize(system)(np.column_stack((exits, gains)), False)
    except RuntimeError:  # A pivot cancelled to exactly zero.
        return factorize_by_gth(rates, exits)(gains)
    if np.abs(solved[:, 0] - 1).max() <= lu_tolerance(len(exits)):
        return solved[:, 1:]
    return factorize_by_gth(rates, exits)(gains)


def _iterate(system: sp.csr_array, gains: np.ndarray, steps: int) -> tuple[np.ndarray, float]:
    """Return a Krylov solution, and a bound on the error of times (relative) and of the rest.

    The error is the residual summed over the visits, so at most the largest residual times the
    mean time.
    """
    stay = 1 / system.diagonal()
    scaled = system @ sp.diags_array(stay)
    columns = [bicgstab(scaled.dot, b, b, 1e-13 * b.max(), steps)[0] for b in gains.T]
    x = np.stack(columns, axis=1) * stay[:, None]
    errors = np.abs(gains - system @ x).max(axis=0)
    errors[1:] *= np.abs(x[:, 0]).max()
    return x, errors.max()


def _dense_gth(rates: Tensor, exits: Tensor) -> Callable[[Tensor], Tensor]:
    """Eliminate the states of a batch, and return the map from ``gains`` to ``x``."""
    table = torch.cat([rates, exits.unsqueeze(-1)], -1)
    outflow = eliminate(table)
    # With every sign off the diagonal negative, both substitutions only add.
    factors = table[..., :-1].neg()
    factors.diagonal(dim1=1, dim2=2).copy_(outflow)

    def solve(gains: Tensor) -> Tensor:
        carried = torch.linalg.solve_triangular(factors, gains, upper=False)
        return torch.linalg.solve_triangular(factors, carried, upper=True, unitriangular=True)

    return solve


def factorize_by_gth(rates: sp.csr_array, exits: np.ndarray) -> Operator:
    """Return the map from ``gains`` to ``x`` for one chain.

    States are eliminated while the matrix stays sparse, with one last state for all the exits.
    """
    whole = sp.hstack([rates, sp.csr_array(exits[:, None])], format="csr")
    whole.resize(len(exits) + 1, len(exits) + 1)
    core, rounds = censor_rounds(whole, only_cheap=False)
    table = torch.from_numpy(core.toarray()[None, :-1])
    solve_core = _dense_gth(table[..., :-1], table[..., -1])

    def solve(gains: np.ndarray) -> np.ndarray:
        gains, collected = np.pad(gains, ((0, 1), (0, 0))), []
        for step in rounds:
            collected.append(gains[step.gone] / step.outflow[:, None])
            gains = gains[step.kept] + step.entering @ collected[-1]
        x = np.pad(solve_core(torch.from_numpy(gains[None, :-1]))[0].numpy(), ((0, 1), (0, 0)))
        for step, own in zip(reversed(rounds), reversed(collected), strict=True):
            later, x = x, np.empty((len(own) + len(x), x.shape[1]))
            x[step.kept], x[step.gone] = later, own + step.leaving @ later
        return x[:-1]

    return solve
