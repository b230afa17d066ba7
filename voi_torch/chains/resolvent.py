"""Eigenvalues too near the unit circle for float64, as decay rates ``-log|λ|``.

The eigenvalues of ``P`` carry an absolute error of 1e-16, which swamps a smaller gap. So this finds
``μ = 1 - λ``, the eigenvalues of the generator ``L = I - P``, by shift and invert: the resolvent
``s (L + s I)⁻¹`` has the eigenvalues ``s / (μ + s)``, which are well apart for ``μ`` near ``s``. It
is the chain stopped at the rate ``s``, so GTH elimination applies it without a subtraction. The
shift ``s`` is lowered until only the zeros that the chain's structure dictates lie beneath it.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from voi_torch.chains.balance import DENSE_STATES, MAX_FACTOR_WORK
from voi_torch.chains.dynamics import matrix_power
from voi_torch.chains.elimination import without_loops
from voi_torch.chains.linear import Envelope, Operator
from voi_torch.chains.transient import factorize_by_gth

#: Below this gap to the unit circle, an eigenvalue of ``P`` gives a rate to fewer than six digits.
NARROW_GAP = 1e-9
_LEAST_SHIFT = 1e-300
_RESIDUAL = 1e-7
_STEPS = 20
_LEAST_SCALE = 1e-147


class _Generator(NamedTuple):
    """``L`` as the moves between states and the exits, with no diagonal that could cancel.

    Attributes:
        scale: The root of the stationary distribution, ``[n, 1]``. It balances the eigenvectors.
    """

    moves: sp.csr_array
    exits: np.ndarray
    scale: np.ndarray

    def resolvent(self, shift: float) -> Operator:
        solve = factorize_by_gth(self.moves, self.exits + shift)
        return lambda x: self.scale * solve(x * (shift / self.scale))


def decay_rates(
    block: sp.csr_array, exits: np.ndarray, logs: np.ndarray, rough: np.ndarray, period: int, k: int
) -> np.ndarray:
    """Return one class's smallest decay rates, in order, with NaN for those that cannot be found.

    Args:
        block: The moves within the class, ``[n, n]``.
        exits: The probability of leaving it, ``[n]``.
        logs: The logarithms of its stationary distribution, up to a constant.
        rough: Its eigenvalues within ``NARROW_GAP`` of the unit circle, to within rounding. There
            is a rate for each, and for any copies that they lack.
        period: How many of them lie on the circle: 0 for a transient class.
        k: The number of rates that are needed.
    """
    n = len(exits)
    unknown = np.where(np.arange(len(rough)) < period, 0.0, np.nan)
    # An eigenvalue near a root of unity belongs to a cycle. In a power of the chain it is near 1.
    turns = np.angle(rough[np.abs(1 - rough) > 1e-3]) / (2 * np.pi)
    steps = math.lcm(period or 1, *(Fraction(x).limit_denominator(n).denominator for x in turns))
    if steps > 1:
        whole = sp.block_array([[block, exits[:, None]], [None, np.ones((1, 1))]], format="csr")
        try:
            power = matrix_power(whole, steps)[:n]
        except ValueError:  # It has too many entries.
            return unknown
        block, exits = power[:, :n], power[:, [n]].toarray().ravel()
    if n > DENSE_STATES and Envelope(block).steps * block.nnz > MAX_FACTOR_WORK / 10:
        return unknown
    scale = np.exp((logs - logs.max()) / 2).clip(min=_LEAST_SCALE)[:, None]
    rates = _descend(_Generator(without_loops(block), exits, scale), len(rough), period, k) / steps
    return np.where(rates < 2 * NARROW_GAP, rates, np.nan)


def _descend(generator: _Generator, least: int, n_zeros: int, k: int) -> np.ndarray:
    """Return at least ``least`` rates. Each shift settles the eigenvalues just above it."""
    shift, rates = NARROW_GAP, np.full(len(generator.exits), np.nan)
    pending = n_found = max(least, n_zeros)
    while shift >= _LEAST_SHIFT:
        mu, converged = _ritz_values(generator, shift, max(k, pending), pending)
        size = np.abs(mu)
        below = int((size < shift).sum())
        if shift == NARROW_GAP:  # Arnoldi's method can miss copies of an eigenvalue.
            pending = n_found = max(pending, min(k, int((size < shift / 2).sum())))
        with np.errstate(all="ignore"):
            found = -np.log1p(size**2 - 2 * mu.real) / 2
            # Where the chain mostly circulates, the rate is a small difference of large terms.
            trusted = converged & (found > 1e-12 * size * (size / shift + 1))
        rates[below:pending] = np.where(trusted, found, np.nan)[below:pending]
        if (pending := min(pending, below)) <= n_zeros:
            break
        shift = 1e-4 * max(size[pending - 1], 1e-11 * shift)
    rates[:n_zeros] = 0
    return rates[:n_found]


def _ritz_values(
    generator: _Generator, shift: float, k: int, wanted: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return at least ``k`` values of ``μ``, smallest first, and which of them have converged.

    Subspace iteration finds every copy of a repeated value. The subspace is widened until those of
    the first ``wanted`` that exceed the shift have converged, or a step becomes too costly.
    """
    n, resolvent = len(generator.exits), generator.resolvent(shift)
    unbalanced = generator.scale[:, 0] <= _LEAST_SCALE
    random, width = np.random.default_rng(0), n if n <= DENSE_STATES else 2 * k + 20
    while True:
        image = np.eye(n) if width >= n else resolvent(resolvent(random.normal(size=(n, width))))
        for _ in range(1 if width >= n else _STEPS):
            basis = np.linalg.qr(image)[0]
            image = resolvent(basis)
            values, vectors = np.linalg.eig(basis.T @ image)
            residuals = np.linalg.norm(image @ vectors - basis @ (vectors * values), axis=0)
            # Where the scale is cut off, a small residual no longer proves a small error.
            residuals += np.abs(values) * np.linalg.norm(basis[unbalanced] @ vectors, axis=0)
            mu = shift * (1 / np.where(np.abs(values) > 1e-20, values, 1e-20) - 1)
            order = np.abs(mu).argsort()
            mu, converged = mu[order], (residuals <= _RESIDUAL * np.abs(values))[order]
            if (converged | (np.abs(mu) < shift))[:wanted].all():
                return mu, converged
        if width >= n or n * (width := min(4 * width, n)) ** 2 > 2e9:
            return mu, converged
