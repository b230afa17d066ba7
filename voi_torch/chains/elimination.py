"""Stationary distributions by eliminating states.

Every function takes ``rates``: transition probabilities of a chain with no transient states, whose
diagonal plays no part. ``roots`` names, for each state, one chosen state of its class. The result
sums to 1 over each class.

LU is fastest, but its pivots lose digits when parts of the chain are nearly uncoupled. It is
therefore checked, and replaced where needed by the elimination of Grassmann, Taksar and Heyman
(GTH), which never subtracts. GTH's results stay in logarithms until the end, since the
probabilities of a long chain with drift span more than a float can.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from voi_torch.chains.linear import Envelope, entry_rows
from voi_torch.chains.scatter import add_up

_TINY = 1e-300
_PANEL = 64


def lu_tolerance(n: int) -> float:
    return min(1e-14 * (n + 100), 1e-10)


def normalise(mass: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Scale ``mass`` to sum to 1 over each class."""
    return mass / np.bincount(roots, mass).take(roots)


def log_sums(logs: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """Return the logarithm of each group's sum, given the logarithms of its terms."""
    top = np.full(size, -1e300)
    np.maximum.at(top, groups, logs)
    with np.errstate(divide="ignore"):
        return top + np.log(np.bincount(groups, np.exp(logs - top.take(groups)), size))


def normalise_logs(logs: np.ndarray, roots: np.ndarray) -> np.ndarray:
    return normalise(np.exp(logs - log_sums(logs, roots, len(logs)).take(roots)), roots)


def without_loops(matrix: sp.csr_array) -> sp.csr_array:
    """Remove the diagonal, in place."""
    if (loops := matrix.indices == entry_rows(matrix)).any():
        matrix.data[loops] = 0
        matrix.eliminate_zeros()
    return matrix


def solve_dense(rates: Tensor, roots: Tensor) -> Tensor:
    """Solve a batch ``[B, n, n]`` in float64, with ``roots [B, n]``."""
    n = rates.shape[-1]
    is_root = (roots == torch.arange(n, device=rates.device)).to(rates.dtype)
    # Count the visits between two calls at the root: a system that is never singular.
    system = -rates
    system.diagonal(dim1=1, dim2=2).zero_()
    outflow = -system.sum(-1)
    into_root = -system.gather(2, roots.unsqueeze(-1)).squeeze(-1)
    system *= 1 - is_root.unsqueeze(1)
    system.diagonal(dim1=1, dim2=2).copy_(outflow * (1 - is_root) + is_root)
    factors, pivots, _ = torch.linalg.lu_factor_ex(system.mT)
    mass = torch.linalg.lu_solve(factors, pivots, is_root.unsqueeze(-1)).squeeze(-1)
    # Every state reaches its root with probability 1. The factors must agree.
    arrival = torch.linalg.lu_solve(factors, pivots, into_root.unsqueeze(-1), adjoint=True)
    error = (arrival.squeeze(-1) - 1).mul_(1 - is_root).abs_().amax(-1)
    failed = ~((error <= lu_tolerance(n)) & mass.sum(-1).isfinite())
    if failed.any():
        logs = _gth_logs(rates[failed])
        top = torch.full_like(logs, -torch.inf).scatter_reduce(1, roots[failed], logs, "amax")
        mass[failed] = (logs - top.gather(1, roots[failed])).exp()
    return mass / add_up(mass, roots, n).gather(1, roots)


def eliminate(rates: Tensor) -> Tensor:
    """Eliminate the states of ``[B, n, c]`` in turn, in place, and return their outflows.

    Each row is left with where its state goes among the later columns, and each column with the
    rates into its state from the later rows.
    """
    n = rates.shape[1]
    outflow = rates.new_zeros(rates.shape[:2])
    for start in range(0, n, _PANEL):
        stop = min(start + _PANEL, n)
        for k in range(start, stop):
            # Bring only this state's row and column up to date; the rest waits for one product.
            row, column = rates[:, k : k + 1, k + 1 :], rates[:, k + 1 :, k : k + 1]
            row += rates[:, k : k + 1, start:k] @ rates[:, start:k, k + 1 :]
            column += rates[:, k + 1 :, start:k] @ rates[:, start:k, k : k + 1]
            outflow[:, k] = rates[:, k, k + 1 :].sum(1)
            row /= outflow[:, k, None, None].clamp(min=_TINY)
        rates[:, stop:, stop:].baddbmm_(rates[:, stop:, start:stop], rates[:, start:stop, stop:])
    return outflow


def _gth_logs(rates: Tensor) -> Tensor:
    """Return unnormalised log-probabilities ``[B, n]``, overwriting ``rates``."""
    n = rates.shape[-1]
    outflow = eliminate(rates)
    logs, log_outflow = torch.zeros_like(outflow), outflow.clamp(min=_TINY).log()
    for k in reversed(range(n - 1)):
        inflow = (logs[:, k + 1 :] + rates[:, k + 1 :, k].log()).logsumexp(-1)
        last_of_class = (outflow[:, k] == 0) & inflow.isneginf()
        logs[:, k] = (inflow - log_outflow[:, k]).masked_fill(last_of_class, 0.0)
    return logs


def solve_by_lu(rates: sp.csr_array, roots: np.ndarray, envelope: Envelope) -> np.ndarray | None:
    """Solve as ``solve_dense`` does, by sparse LU, or return None if that lost accuracy."""
    is_root = (roots == np.arange(len(roots))).astype(np.float64)
    onward = rates.copy()
    onward.data *= 1 - is_root.take(rates.indices)
    outflow = np.where(is_root, 1.0, rates @ np.ones(len(roots)))
    try:
        solve = envelope.factorize(sp.diags_array(outflow, format="csr") - onward)
    except RuntimeError:  # A pivot cancelled to exactly zero.
        return None
    mass, arrival = solve(is_root, True), solve(rates @ is_root, False)
    error = np.abs(arrival[is_root == 0] - 1).max()
    return (
        normalise(mass, roots) if error <= lu_tolerance(len(roots)) and mass.max() < 1e290 else None
    )


class Round(NamedTuple):
    """States that were eliminated together, numbered among those that were left before."""

    gone: np.ndarray
    kept: np.ndarray
    entering: sp.csr_array
    """The rates from the kept states to the gone."""
    leaving: sp.csr_array
    """Where each gone state goes among the kept."""
    outflow: np.ndarray


def censor_rounds(rates: sp.csr_array, only_cheap: bool) -> tuple[sp.csr_array, list[Round]]:
    """Eliminate states by GTH, many at a time, while the matrix stays sparse.

    Args:
        rates: With no diagonal.
        only_cheap: Eliminate only states whose removal adds no entries, such as those on paths.

    Returns:
        The rates among the states that are left, and the rounds that led there.
    """
    rounds = []
    generator = np.random.default_rng(0)
    while (n := rates.shape[0]) > 200 and (only_cheap or rates.nnz < 0.05 * n * n):
        sources, targets = entry_rows(rates), rates.indices
        n_out, n_in = np.diff(rates.indptr), np.bincount(targets, minlength=n)
        # States that are not neighbours can go together. Of two neighbours, the cheaper goes.
        cost = (n_out * n_in + 1) * (1 + generator.random(n))
        chosen = n_out > 0
        if only_cheap:
            chosen &= n_out * n_in <= n_out + n_in
        cost[~chosen] = np.inf
        chosen[np.where(cost.take(sources) >= cost.take(targets), sources, targets)] = False
        if chosen.sum() <= (0.002 * n if only_cheap else 0):
            break
        gone, kept = chosen.nonzero()[0], (~chosen).nonzero()[0]
        leaving, staying = rates[gone][:, kept], rates[kept]
        outflow, entering = leaving.sum(axis=1), staying[:, gone]
        leaving.data /= outflow.take(entry_rows(leaving))
        rates = without_loops(staying[:, kept] + entering @ leaving)
        rounds.append(Round(gone, kept, entering, leaving, outflow))
    return rates, rounds


def censor(
    rates: sp.csr_array, only_cheap: bool
) -> tuple[sp.csr_array, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return the core of ``censor_rounds``, its states, and a map of their logs to all states'."""
    left = np.arange(rates.shape[0])
    rates, rounds = censor_rounds(rates, only_cheap)
    for step in rounds:
        left = left[step.kept]

    def extend(logs: np.ndarray) -> np.ndarray:
        for gone, kept, entering, _, outflow in reversed(rounds):
            flows = logs.take(entry_rows(entering)) + np.log(entering.data)
            whole = np.empty(len(gone) + len(kept))
            whole[kept] = logs
            whole[gone] = log_sums(flows, entering.indices, len(gone)) - np.log(outflow)
            logs = whole
        return logs

    return rates, left, extend


def solve_by_gth(rates: sp.csr_array, roots: np.ndarray) -> np.ndarray:
    """Solve by GTH: sparse while that is cheap, then dense."""
    core, _, extend = censor(rates, only_cheap=False)
    logs = np.zeros(core.shape[0])
    linked = (np.diff(core.indptr) + np.bincount(core.indices, minlength=len(logs))).nonzero()[0]
    if len(linked):
        dense = torch.from_numpy(core[linked][:, linked].toarray())
        logs[linked] = _gth_logs(dense.unsqueeze(0))[0].numpy()
    return normalise_logs(extend(logs), roots)
