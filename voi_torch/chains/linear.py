"""Sparse storage and solvers for the linear systems of chains, on float64 NumPy arrays."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

Operator = Callable[[np.ndarray], np.ndarray]


class Csr(NamedTuple):
    """The arrays of a sparse matrix, in which an entry may be repeated.

    Building or indexing a SciPy matrix costs more than the arithmetic of a 500-state model.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    n_columns: int

    @classmethod
    def of(cls, matrix: sp.csr_array) -> Csr:
        return cls(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])

    def to_scipy(self) -> sp.csr_array:
        shape = (len(self.indptr) - 1, self.n_columns)
        return sp.csr_array((self.data, self.indices, self.indptr), shape=shape)

    def take(self, rows: np.ndarray) -> Csr:
        """Return the given rows, in the given order."""
        starts = self.indptr.take(rows)
        lengths = self.indptr[1:].take(rows) - starts
        indptr = np.zeros(len(rows) + 1, dtype=self.indptr.dtype)
        lengths.cumsum(out=indptr[1:])
        entries = np.arange(indptr[-1]) + (starts - indptr[:-1]).repeat(lengths)
        return Csr(indptr, self.indices.take(entries), self.data.take(entries), self.n_columns)


def entry_rows(matrix: Csr | sp.csr_array) -> np.ndarray:
    """Return the row of each stored entry."""
    indptr = matrix.indptr
    return np.arange(len(indptr) - 1, dtype=indptr.dtype).repeat(indptr[1:] - indptr[:-1])


def bicgstab(
    apply: Operator, b: np.ndarray, x: np.ndarray, tolerance: float, max_steps: int
) -> tuple[np.ndarray, bool]:
    """Solve ``apply(x) = b`` until no residual exceeds ``tolerance``, and say if that worked.

    SciPy's version gives up at a breakdown and trusts its updated residual. This one restarts,
    checks the true residual, and returns nothing worse than its start. Singular consistent
    systems are fine: ``x`` moves only within the range of ``apply``.
    """
    best, least, steps, setbacks = x, math.inf, 0, 0
    with np.errstate(all="ignore"):
        while True:
            residual = b - apply(x)
            size = np.abs(residual).max()
            setbacks += not size < 0.5 * least
            if size < least:
                best, least = x, size
            if least <= tolerance or steps >= max_steps or setbacks > 3:
                return best, bool(least <= tolerance)
            # The usual shadow, the residual itself, breaks down at once on sparse rewards.
            shadow = (
                residual + np.random.default_rng(steps).random(len(x)) * np.abs(residual).mean()
            )
            x, direction, rho = x.copy(), residual.copy(), shadow @ residual
            while steps < max_steps:
                steps += 1
                image = apply(direction)
                alpha = rho / (shadow @ image)
                if not math.isfinite(alpha):
                    break
                x += alpha * direction
                residual -= alpha * image
                second = apply(residual)
                omega = (second @ residual) / (second @ second)
                if not math.isfinite(omega):
                    break
                x += omega * residual
                residual -= omega * second
                if not 0.5 * tolerance < np.abs(residual).max() < 1e8 * size:
                    break
                previous, rho = rho, shadow @ residual
                direction -= omega * image
                direction *= rho / previous * alpha / omega
                direction += residual


class Envelope:
    """An order of a square matrix's states that keeps its entries near the diagonal.

    The envelope is narrow for rings and grids, and nearly the whole square for expanders, whose
    factors are dense.

    Attributes:
        steps: An estimate of how many steps of :func:`bicgstab` cost as much as a factorisation.
    """

    def __init__(self, matrix: sp.csr_array) -> None:
        n = matrix.shape[0]
        pattern = (matrix + matrix.T + sp.eye_array(n)).tocsr()
        # A few hubs widen the envelope but add little fill, since they are eliminated last.
        is_hub = np.diff(pattern.indptr) > 10 * math.sqrt(n)
        hubs, others = is_hub.nonzero()[0], (~is_hub).nonzero()[0]
        width = np.zeros(1, dtype=np.int64)
        if len(others):
            pattern = pattern[others][:, others] if len(hubs) else pattern
            order = reverse_cuthill_mckee(pattern, symmetric_mode=True)
            rank = np.empty(len(others), dtype=np.int64)
            rank[order] = np.arange(len(others))
            width = rank - np.minimum.reduceat(rank[pattern.indices], pattern.indptr[:-1])
            others = others[order]
        work = n * np.square(width + len(hubs), dtype=np.float64).mean()
        self.steps = int(work / (60 * (matrix.nnz + 3 * n)))
        self._order, self._has_hubs = np.concatenate((others, hubs)), len(hubs) > 0

    def factorize(self, system: sp.csr_array) -> Callable[[np.ndarray, bool], np.ndarray]:
        """Return ``solve(b, transposed)`` for a diagonally dominant matrix in this envelope."""
        order = self._order
        # Minimum degree gives the sparsest factors. It runs twice as fast from this order as from
        # a shuffled one, but takes quadratic time over a hub.
        factors = splu(
            system[order][:, order].T,
            permc_spec="COLAMD" if self._has_hubs else "MMD_AT_PLUS_A",
            diag_pivot_thresh=0.0,
            relax=2,
            panel_size=2,
            options={"SymmetricMode": True},
        )

        def solve(b: np.ndarray, transposed: bool) -> np.ndarray:
            x = np.empty(b.shape)
            x[order] = factors.solve(b.take(order, axis=0), trans="N" if transposed else "T")
            return x

        return solve
