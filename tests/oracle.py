"""The method in plain float64 NumPy, written straight from its equations."""

import numpy as np
from scipy.special import comb, rel_entr


def divergences(transitions, theta):
    return rel_entr(transitions[:, None, :], theta[None, :, :]).sum(-1)


def centres(transitions, weights, psi):
    alpha = weights @ psi
    return alpha, (weights[:, None] * psi / alpha).T @ transitions


def update(transitions, weights, psi, beta, use_alpha=True):
    alpha, theta = centres(transitions, weights, psi)
    costs = divergences(transitions, theta)
    odds = alpha**use_alpha * np.exp(-beta * (costs - costs.min(1, keepdims=True)))
    return odds / odds.sum(1, keepdims=True)


def distortion(transitions, weights, psi):
    costs = divergences(transitions, centres(transitions, weights, psi)[1])
    return (weights[:, None] * psi * np.where(psi > 0, costs, 0)).sum()


def information(weights, psi):
    return weights @ rel_entr(psi, weights @ psi).sum(1)


def one_hot(labels):
    labels = np.asarray(labels)
    return (labels[:, None] == np.unique(labels)).astype(float)


def critical_beta(transitions, weights, column):
    share = weights * column / (weights @ column)
    theta = share @ transitions
    used = theta > 0
    matrix = np.sqrt(share)[:, None] * (transitions - theta)[:, used] / np.sqrt(theta[used])
    return np.linalg.norm(matrix, 2) ** -2


def partitions(n, most):
    """Yield every partition of n states into at most ``most`` groups."""
    if n == 0:
        yield []
        return
    for head in partitions(n - 1, most):
        for label in range(min(max(head, default=-1) + 2, most)):
            yield [*head, label]


def ari(first, second):
    table = one_hot(first).T @ one_hot(second)
    both, rows, columns = (comb(x, 2).sum() for x in (table, table.sum(1), table.sum(0)))
    chance = rows * columns / comb(table.sum(), 2)
    return (both - chance) / ((rows + columns) / 2 - chance)


def random_chain(n, seed, concentration=1.0, zeros=0.0):
    """Return a matrix and weights. About a share ``zeros`` of the entries is zero."""
    rng = np.random.default_rng(seed)
    matrix = rng.dirichlet(np.full(n, concentration), size=n) * (rng.random((n, n)) >= zeros)
    matrix[np.arange(n), rng.permutation(n)] += 0.05
    return matrix / matrix.sum(1, keepdims=True), rng.dirichlet(np.full(n, 3.0))
