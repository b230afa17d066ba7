"""Sparse kernels and solvers for the linear systems of chains, on float64 NumPy arrays."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

# SciPy's own kernels. Its matrix classes add 5 to 50 microseconds to each call, which is more
# than the arithmetic of a 500-state model, and they cannot accumulate in place.
from scipy.sparse._sparsetools import csr_matvec, csr_row_index
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

Operator = Callable[[np.ndarray], np.ndarray]


class Csr(NamedTuple):
    """The arrays of a sparse matrix. ``indptr`` and ``indices`` share one integer type."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    n_columns: int

    @classmethod
    def of(cls, matrix: sp.csr_array) -> "Csr":
        return cls(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])

    def to_scipy(self) -> sp.csr_array:
        shape = (len(self.indptr) - 1, self.n_columns)
        return sp.csr_array((self.data, self.indices, self.indptr), shape=shape)

    def add_product(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Add ``self @ x`` to ``out``, row by row.

        With ``x is out`` and a strictly lower triangle ``L``, this solves ``(I - L) y = x``.
        """
        csr_matvec(len(out), self.n_columns, self.indptr, self.indices, self.data, x, out)
        return out

    def take(self, rows: np.ndarray) -> "Csr":
        """Return the given rows, in the given order."""
        indptr = np.zeros(len(rows) + 1, dtype=self.indptr.dtype)
        (self.indptr[1:].take(rows) - self.indptr.take(rows)).cumsum(out=indptr[1:])
        indices, data = np.empty(indptr[-1], dtype=indptr.dtype), np.empty(indptr[-1])
        rows = rows.astype(indptr.dtype, copy=False)
        csr_row_index(len(rows), rows, self.indptr, self.indices, self.data, indices, data)
        return Csr(indptr, indices, data, self.n_columns)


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


def factorize(matrix: sp.csc_array) -> Any:
    """Return the LU factors of a diagonally dominant matrix, which needs no row exchanges."""
    return splu(
        matrix,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        relax=4,
        panel_size=4,
        options={"SymmetricMode": True},
    )


def steps_worth_a_factorization(matrix: sp.csr_array) -> int:
    """Estimate how many steps of :func:`bicgstab` cost as much as :func:`factorize`.

    The estimate rests on the matrix's envelope: narrow for rings and grids, and nearly the whole
    square for expanders, whose factors are dense.
    """
    n = matrix.shape[0]
    pattern = (matrix + matrix.T + sp.eye_array(n)).tocsr()
    # A few hubs widen the envelope but add little fill, since they are eliminated last.
    ordinary = np.diff(pattern.indptr) <= 10 * math.sqrt(n)
    n_hubs = n - int(ordinary.sum())
    width = np.zeros(1)
    if n_hubs < n:
        pattern = pattern[ordinary][:, ordinary] if n_hubs else pattern
        rank = np.empty(n - n_hubs, dtype=np.int64)
        rank[reverse_cuthill_mckee(pattern, symmetric_mode=True)] = np.arange(n - n_hubs)
        width = rank - np.minimum.reduceat(rank[pattern.indices], pattern.indptr[:-1])
    work = n * np.square(width + n_hubs, dtype=np.float64).mean()
    return int(work / (30 * (matrix.nnz + 3 * n)))
