"""How slowly a chain forgets where it started."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs
from torch import Tensor

from voi_torch._runtime import plain_tensors, warn
from voi_torch.chains.balance import MAX_FACTOR_WORK, reversible_logs, solve_sparse
from voi_torch.chains.elimination import without_loops
from voi_torch.chains.linear import Envelope, entry_rows
from voi_torch.chains.resolvent import NARROW_GAP, decay_rates
from voi_torch.chains.rows import Rows
from voi_torch.chains.states import read_count
from voi_torch.chains.stationary import long_run
from voi_torch.chains.structure import (
    class_periods,
    find_classes,
    period,
    plainly_irreducible,
    within_classes,
)
from voi_torch.chains.validation import read_chain

#: Up to this many states, all the eigenvalues cost about as much as an iteration for a few.
_DENSE_STATES = 600
_RESTARTS = 30
_ROUGH = 1e-3


@plain_tensors()
def timescales(transitions: Any, k: int = 5) -> Tensor:
    """Return the ``k`` slowest implied timescales ``-1 / log|λ|``, in steps, ``[..., k]``.

    The stationary eigenvalue is left out, so ``n`` states have at most ``n - 1``. A timescale is
    infinite for each further closed class, and for the cycle of a periodic chain. Any other is
    finite, or else NaN with a warning.
    """
    rows, batch_shape, _ = read_chain(transitions)
    found = slowest(rows, min(read_count(k, "k", 1), rows.shape[1] - 1))
    return found.reshape(*batch_shape, found.shape[1])


def slowest(rows: Rows, k: int) -> Tensor:
    """Return the timescales of stochastic rows, ``[B, k]``, for ``k`` below ``n``."""
    batch, n, _ = rows.shape
    if k == 0:
        return rows.values.new_zeros(batch, 0)
    chain = rows.to(torch.float64).walk()
    moduli: Tensor | None
    if n <= _DENSE_STATES and plainly_irreducible(chain):
        moduli = torch.linalg.eigvals(chain.values).abs()
    elif (moduli := _of_full_chain(chain, k + 1)) is None:
        moduli = chain.values.new_ones(batch, k + 1)
    rates = -moduli.topk(k + 1).values.log().to(rows.device)
    # Only the structure can tell an eigenvalue on the unit circle from one that is near it.
    if len(unclear := (rates[:, 1] < NARROW_GAP).nonzero().flatten()):
        found = _by_class(chain.select(unclear).to_scipy(), k + 1).reshape(-1, n)
        # An unknown rate may be the smallest but for the zeros.
        order = np.nan_to_num(found, nan=np.finfo(float).tiny).argsort(axis=1)[:, : k + 1]
        rates[unclear] = torch.from_numpy(np.take_along_axis(found, order, 1)).to(rows.device)
    times = rates[:, 1:].abs().reciprocal().to(rows.dtype)
    if (lost := ~times.isfinite() & (rates[:, 1:] != 0)).any():
        warn(
            "Some timescales are NaN. They lie too close together to be found, or are too long for "
            f"{rows.dtype} or for a chain of this size.",
            RuntimeWarning,
        )
    return times.masked_fill_(lost, torch.nan)


def _of_full_chain(chain: Rows, k: int) -> Tensor | None:
    """Iterate on one large dense chain as it is stored, scaled as in ``_by_class``."""
    if chain.shape[0] > 1 or chain.shape[1] <= 4 * k or not plainly_irreducible(chain):
        return None
    root = long_run(chain)[0].clamp(min=1e-300).sqrt_()
    values = _arnoldi((chain.values[0] * root.unsqueeze(1)).div_(root).cpu().numpy(), k)
    return torch.from_numpy(np.abs(values)).unsqueeze(0) if len(values) >= k else None


def _by_class(chain: sp.csr_array, k: int) -> np.ndarray:
    """Return at least ``k`` of each class's smallest rates ``-log|λ|``, in its states' places.

    An iteration on the whole chain would find only one copy of a value that classes share.
    """
    roots, closed = find_classes(chain)
    n, sizes = len(roots), np.bincount(roots).take(roots)
    exits = np.zeros(n)
    if not closed.all():
        sources = entry_rows(chain)
        exits = np.bincount(sources, chain.data * (roots[sources] != roots[chain.indices]), n)
        within_classes(chain, roots)  # This changes no eigenvalue.
    order, logs = np.lexsort((roots, sizes)), _stationary_logs(chain, roots)
    # Nor does scaling by the root of the stationary mass. Unscaled, those of a queue with drift are
    # lost to rounding.
    scales = np.exp((logs.take(entry_rows(chain)) - logs.take(chain.indices)) / 2)
    scaled = sp.csr_array((chain.data * scales, chain.indices, chain.indptr), shape=chain.shape)
    values = np.empty(n, dtype=complex)
    values[order] = _eigenvalues(scaled[order][:, order], sizes.take(order), k)
    with np.errstate(divide="ignore"):
        rates = -np.log(np.abs(values))
    narrow = rates < NARROW_GAP
    n_narrow = np.bincount(roots, narrow, n).take(roots)
    # A closed class has as many eigenvalues on the unit circle as its period, and others have none.
    on_circle = closed * (class_periods(chain, roots) if (closed & (n_narrow > 1)).any() else 1)
    rates[narrow] = 0
    alone = narrow & (sizes == 1)
    rates[alone] = -np.log1p(-exits[alone])
    unresolved = (n_narrow > on_circle) & (sizes > 1)
    for start in np.flatnonzero((unresolved & (roots == np.arange(n)))[order]):
        states = order[start : start + sizes[order[start]]]
        slowest_ones: np.ndarray = states[narrow[states]]
        block, rough = chain[states][:, states], values[slowest_ones]
        slow = decay_rates(block, exits[states], logs[states], rough, on_circle[states[0]], k)
        # In steps, because mypy never finishes NumPy's overloads when they are nested this deep.
        wide: np.ndarray = states[~narrow[states]]
        quick: np.ndarray = np.sort(rates[wide])
        both: np.ndarray = np.append(slow, quick)
        rates[states] = both[: len(states)]
    return rates


def _eigenvalues(chain: sp.csr_array, sizes: np.ndarray, k: int) -> np.ndarray:
    """Return at least the ``k`` largest eigenvalues of each block, for blocks in order of size."""
    values, start = np.zeros(len(sizes), dtype=complex), 0
    while start < len(sizes):
        size = int(sizes[start])
        if size > max(_DENSE_STATES, 4 * k):
            stop = start + size
            found = _iterate(chain[start:stop, start:stop], k)[:size]
        else:
            last = int(sizes.searchsorted(size, "right"))
            stop = min(last, start + size * max(1, 2**22 // size**2))
            part, blocks = chain[start:stop], np.zeros((stop - start, size))
            blocks[entry_rows(part), (part.indices - start) % size] = part.data
            found = np.linalg.eigvals(blocks.reshape(-1, size, size)).ravel()
        values[start : start + len(found)] = found
        start = stop
    return values


def _stationary_logs(chain: sp.csr_array, roots: np.ndarray) -> np.ndarray:
    """Return the logarithms of each class's stationary distribution, up to a constant."""
    rates = without_loops(chain.copy())
    if not rates.nnz:
        return np.zeros(len(roots))
    logs = reversible_logs(rates, roots)
    return np.log(solve_sparse(rates, roots).clip(min=1e-300)) if logs is None else logs


def _iterate(block: sp.csr_array, k: int) -> np.ndarray:
    """Return at least the ``k`` largest eigenvalues of one large class, or NaN."""
    n = block.shape[0]
    product = block.toarray() if 4 * block.nnz > n * n else block
    if len(values := _arnoldi(product, k)) >= k:
        return values
    if n <= 3 * _DENSE_STATES:
        return np.linalg.eigvals(block.toarray())
    envelope = Envelope(block)
    # Those of a slow chain crowd near 1.
    can_factorise = envelope.steps * block.nnz <= MAX_FACTOR_WORK / 100
    if can_factorise and len(values := _near_the_edge(block, envelope, k)) >= k:
        if (turns := int(period(block))) > 1:  # Each turn of the cycle repeats them.
            first = values[np.abs(np.angle(values)) < np.pi / turns]
            return np.outer(first, np.exp(2j * np.pi * np.arange(turns) / turns)).ravel()
        # A chain that nearly alternates between two sides has more of them near -1.
        opposite = -_near_the_edge(-block, envelope, k)
        return np.concatenate((values[values.real > 0], opposite[opposite.real < 0]))
    # Those of sampling noise fill a disc. Far inside the unit circle, its rough radius will do.
    values = _arnoldi(product, k, _ROUGH, restarts=10 * _RESTARTS)
    if len(values) >= k and np.abs(values).min() < 1 - 20 * _ROUGH:
        return values
    return np.full(k, np.nan)


def _near_the_edge(block: sp.csr_array, envelope: Envelope, k: int) -> np.ndarray:
    """Return the eigenvalues nearest to a bound on them all."""
    shift = (1 + 1e-9) * min(abs(block).sum(axis=1).max(), 1)
    solve = envelope.factorize(shift * sp.eye_array(block.shape[0], format="csr") - block)
    inverse = LinearOperator(block.shape, lambda x: solve(x, False), dtype=np.float64)
    return shift - 1 / _arnoldi(inverse, k, restarts=_RESTARTS // 3)


def _arnoldi(
    operator: Any, k: int, tolerance: float = 1e-12, restarts: int = _RESTARTS
) -> np.ndarray:
    """Return those of the ``k`` largest eigenvalues that converge."""
    start = np.random.default_rng(0).random(operator.shape[0])
    options = {"v0": start, "ncv": 2 * k + 40, "maxiter": restarts, "tol": tolerance}
    try:
        return eigs(operator, k, return_eigenvectors=False, rng=0, **options)
    except ArpackNoConvergence as error:
        return error.eigenvalues
