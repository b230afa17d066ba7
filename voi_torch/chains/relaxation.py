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
from voi_torch.chains.rows import Rows
from voi_torch.chains.states import read_count
from voi_torch.chains.stationary import long_run
from voi_torch.chains.structure import find_classes, period, plainly_irreducible
from voi_torch.chains.validation import read_chain

#: Up to this many states, all the eigenvalues cost about as much as an iteration for a few.
_DENSE_STATES = 600
_RESTARTS = 30
_ROUGH = 1e-3
#: Rounding hides any smaller gap between an eigenvalue and the unit circle.
_LEAST_GAP = 1e-12


@plain_tensors()
def timescales(transitions: Any, k: int = 5) -> Tensor:
    """Return the ``k`` slowest implied timescales ``-1 / log|λ|``, in steps, ``[..., k]``.

    The stationary eigenvalue is left out, so ``n`` states have at most ``n - 1``. A timescale is
    infinite for each further closed class, and for the cycle of a periodic chain.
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
        moduli = torch.from_numpy(_by_class(chain.to_scipy(), k + 1)).view(batch, n)
    moduli = moduli.topk(k + 1).values[:, 1:]
    times = (-1 / moduli.log()).masked_fill_(moduli > 1 - _LEAST_GAP, torch.inf)
    return times.to(rows.device, rows.dtype)


def _of_full_chain(chain: Rows, k: int) -> Tensor | None:
    """Iterate on one large dense chain as it is stored, scaled as in ``_balanced``."""
    if chain.shape[0] > 1 or chain.shape[1] <= 4 * k or not plainly_irreducible(chain):
        return None
    root = long_run(chain)[0].clamp(min=1e-300).sqrt_()
    values = _arnoldi((chain.values[0] * root.unsqueeze(1)).div_(root).cpu().numpy(), k)
    return torch.from_numpy(np.abs(values)).unsqueeze(0) if len(values) >= k else None


def _by_class(chain: sp.csr_array, k: int) -> np.ndarray:
    """Return at least ``k`` of each class's largest moduli, in the places of its states.

    An iteration on the whole chain would find only one copy of a value that classes share.
    """
    roots = find_classes(chain)[0]
    sizes = np.bincount(roots).take(roots)
    order = np.lexsort((roots, sizes))
    chain, sizes = _balanced(chain, roots)[order][:, order], sizes.take(order)
    moduli, start = np.zeros(len(order)), 0
    while start < len(order):
        size = int(sizes[start])
        if size > max(_DENSE_STATES, 4 * k):
            stop = start + size
            found = _iterate(chain[start:stop, start:stop], k)
        else:
            last = int(sizes.searchsorted(size, "right"))
            stop = min(last, start + size * max(1, 2**22 // size**2))
            part, blocks = chain[start:stop], np.zeros((stop - start, size))
            blocks[entry_rows(part), (part.indices - start) % size] = part.data
            found = np.abs(np.linalg.eigvals(blocks.reshape(-1, size, size))).ravel()
        moduli[order[start : start + len(found)]] = found
        start = stop
    return moduli


def _balanced(chain: sp.csr_array, roots: np.ndarray) -> sp.csr_array:
    """Drop the moves between classes, and scale each state by the root of its stationary mass.

    Neither changes an eigenvalue. Unscaled, those of a queue with drift are lost to rounding.
    """
    chain.data[roots.take(entry_rows(chain)) != roots.take(chain.indices)] = 0
    chain.eliminate_zeros()
    rates = without_loops(chain.copy())
    if rates.nnz:
        if (logs := reversible_logs(rates, roots)) is None:
            logs = np.log(solve_sparse(rates, roots).clip(min=1e-300))
        chain.data *= np.exp((logs.take(entry_rows(chain)) - logs.take(chain.indices)) / 2)
    return chain


def _iterate(block: sp.csr_array, k: int) -> np.ndarray:
    """Return at least the ``k`` largest moduli of one large class, or NaN."""
    n = block.shape[0]
    product = block.toarray() if 4 * block.nnz > n * n else block
    if len(values := _arnoldi(product, k)) >= k:
        return np.abs(values)
    if n <= 3 * _DENSE_STATES:
        return np.abs(np.linalg.eigvals(block.toarray()))
    envelope = Envelope(block)
    # Those of a slow chain crowd near 1.
    can_factorise = envelope.steps * block.nnz <= MAX_FACTOR_WORK / 100
    if can_factorise and len(values := _near_the_edge(block, envelope, k)) >= k:
        if (turns := int(period(block))) > 1:  # Each turn of the cycle repeats them.
            return np.abs(values[np.abs(np.angle(values)) < np.pi / turns]).repeat(turns)
        # A chain that nearly alternates between two sides has more of them near -1.
        values = np.concatenate((values, _near_the_edge(-block, envelope, k)))
        return np.abs(values[values.real > 0])
    # Those of sampling noise fill a disc. Far inside the unit circle, its rough radius will do.
    moduli = np.abs(_arnoldi(product, k, _ROUGH, restarts=10 * _RESTARTS))
    if len(moduli) >= k and moduli.min() < 1 - 20 * _ROUGH:
        return moduli
    warn(
        "The slowest timescales lie too close together to be found, and are NaN.",
        RuntimeWarning,
    )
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
