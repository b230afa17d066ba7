from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from voi_torch import chains
from voi_torch.chains.validation import read_transitions
from voi_torch.chains.weights import default_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def loops(cycles, weights, n):
    """Flows round cycles. Any sum of them is balanced, so its row sums are stationary."""
    cycles = np.asarray(cycles)
    entries = (cycles.ravel(), np.roll(cycles, -1, axis=1).ravel())
    return sp.csr_array((np.repeat(weights, cycles.shape[1]), entries), shape=(n, n))


def expander(rng, n, blocks=1, coupling=0.0):
    size = n // blocks
    flows = loops(rng.permutation(n).reshape(-1, 10), coupling * rng.random(n // 10), n)
    for block in np.arange(blocks).repeat(4):
        cycles = (block * size + rng.permutation(size)).reshape(-1, 10)
        flows += loops(cycles, (block + 1) * rng.uniform(0.1, 1, len(cycles)), n)
    return flows


def swirling_grid(rng, side, wall=1.0):
    i = np.arange(side * side).reshape(side, side)
    squares = np.stack([i[:-1, :-1], i[:-1, 1:], i[1:, 1:], i[1:, :-1]], axis=-1)
    weights = rng.uniform(0.1, 1, squares.shape[:2])
    weights[side // 2] *= wall
    return loops(squares.reshape(-1, 4), weights.ravel(), side * side)


def with_tail(flows):
    n = flows.shape[0]
    flows.resize((2 * n, 2 * n))
    return flows + loops([[0, *range(n, 2 * n)]], [1.0], 2 * n)


def layered(rng, n, period):
    layers = np.arange(n).reshape(period, -1)
    draws = [rng.permuted(layers, axis=1).T for _ in range(4)]
    return sum(loops(cycles, rng.uniform(0.1, 1, len(cycles)), n) for cycles in draws)


FLOWS = {
    "expander": lambda rng: expander(rng, 5000),
    "expander of period 6": lambda rng: layered(rng, 6000, 6),
    "weakly coupled expanders": lambda rng: expander(rng, 6000, 3, 1e-2),
    "nearly uncoupled expanders": lambda rng: expander(rng, 9000, 3, 1e-11),
    "expanders coupled below rounding": lambda rng: expander(rng, 9000, 3, 1e-20),
    "expander with a long tail": lambda rng: with_tail(expander(rng, 4000)),
    "sticky states": lambda rng: (
        expander(rng, 3000) + sp.diags_array(10 ** rng.uniform(0, 14, 3000))
    ),
    "grid": lambda rng: swirling_grid(rng, 50),
    "reversible grid": lambda rng: (flows := swirling_grid(rng, 50, 1e-20)) + flows.T,
    "nearly uncoupled grid": lambda rng: swirling_grid(rng, 30, 1e-15),
    "one-way ring": lambda rng: (
        loops([range(5000)], [1.0], 5000) + sp.diags_array(rng.random(5000))
    ),
    "dense": lambda rng: expander(rng, 600).toarray() + 1e-3,
    "dense, nearly uncoupled": lambda rng: expander(rng, 600, 3).toarray() + 1e-17,
    "dense with few entries": lambda rng: swirling_grid(rng, 25).toarray(),
}


@pytest.mark.parametrize("name", FLOWS)
def test_large_chains_are_right_in_every_entry(name):
    rng = np.random.default_rng(0)
    flows = FLOWS[name](rng)
    order = rng.permutation(flows.shape[0])
    flows = flows[order][:, order]
    totals = flows.sum(axis=1)

    found = chains.stationary_distribution(sp.diags_array(1 / totals) @ flows)

    np.testing.assert_allclose(found, totals / totals.sum(), rtol=1e-8)


def exact_stationary(matrix):
    """Gauss-Jordan elimination in rational numbers."""
    n = len(matrix)
    rates = np.array([[Fraction(x) for x in row] for row in matrix])
    system = np.c_[(rates - np.diag(rates.sum(1))).T, [0] * n]
    system[-1] = Fraction(1)
    for k in range(n):
        system[k] /= system[k, k]
        others = np.arange(n) != k
        system[others] -= np.outer(system[others, k], system[k])
    return system[:, -1].astype(float)


def test_a_batch_of_nearly_uncoupled_chains_matches_exact_arithmetic(device):
    batch = [chains.nearly_decomposable([3, 2, 3], 10.0**-k)[0] for k in (1, 4, 8, 12, 16, 100)]

    found = chains.stationary_distribution(torch.stack(batch).to(device))

    np.testing.assert_allclose(
        found.cpu(), [exact_stationary(P.numpy()) for P in batch], rtol=1e-11
    )


@pytest.mark.parametrize("n", [150, 3000])
@pytest.mark.parametrize("jump", [1, 2])
def test_drift_beyond_the_range_of_floats(n, jump):
    i = np.arange(n)
    entries = (np.tile(i, 2), np.r_[np.minimum(i + jump, n - 1), np.maximum(i - 1, 0)])
    P = sp.csr_array((np.repeat([0.999, 0.001], n), entries))

    found = chains.stationary_distribution(P).numpy()

    assert found.sum() == pytest.approx(1)
    np.testing.assert_allclose((found @ P)[-50:], found[-50:], rtol=1e-9)


def random_reducible(rng, n, out_degree):
    P = np.zeros((n, n))
    np.add.at(P, (np.arange(n)[:, None], rng.integers(n, size=(n, out_degree))), 1.0)
    traps = rng.random(n) < 0.1
    P[traps] = np.eye(n)[traps]
    return P / P.sum(1, keepdims=True)


def limit_and_weights(P):
    n, limit = len(P), (P + np.eye(len(P))) / 2
    for _ in range(30):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    transient = limit.diagonal() < 1e-13
    weights = limit[~transient].sum(0) / n
    if transient.any():
        block = np.eye(transient.sum()) - P[transient][:, transient]
        visits = np.linalg.solve(block.T, np.ones(len(block)))
        weights[transient] = visits / visits.sum() * transient.mean()
    return limit.mean(0), weights


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 12, 70, 230]), st.integers(1, 3))
def test_reducible_chains_match_the_limit_of_powers(seed, n, out_degree):
    rng = np.random.default_rng(seed)
    batch = np.stack([random_reducible(rng, n, out_degree) for _ in range(2)])
    limits, weights = map(np.stack, zip(*map(limit_and_weights, batch), strict=True))

    for P, members in ((batch, slice(None)), (sp.csr_array(batch[0]), 0)):
        np.testing.assert_allclose(chains.stationary_distribution(P), limits[members], atol=1e-10)
        found = default_weights(read_transitions(P)[0])
        np.testing.assert_allclose(found, weights[: len(found)], atol=1e-10)
    for P, each in zip(batch, chains.stationary_distributions(batch).numpy(), strict=True):
        assert (each.sum(1) > 0.5).sum() == n - np.linalg.matrix_rank(P - np.eye(n), tol=1e-9)
        np.testing.assert_allclose(each @ P, each, atol=1e-12)


@pytest.mark.parametrize(
    ("P", "expected"),
    [
        (np.kron(np.eye(2), np.full((2, 2), 0.5)), [0.25] * 4),
        ([[0.9, 0.1, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]], [0, 0.5, 0.5]),
        ([[1 + 1e-12, -1e-12], [0.5, 0.5]], [1, 0]),
        (np.full((3, 3), 0.3333), [1 / 3] * 3),
        ([[1]], [1]),
    ],
)
def test_awkward_small_chains(P, expected):
    np.testing.assert_allclose(chains.stationary_distribution(P), expected, atol=1e-15)


def test_default_weights_keep_transient_states():
    rows, _ = read_transitions([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])

    # Starting once in each, state 0 is visited twice and state 1 four times.
    np.testing.assert_allclose(default_weights(rows), [[2 / 9, 4 / 9, 1 / 3]])


def test_gamblers_ruin_on_a_long_line():
    n = 20_001
    P = sp.diags_array([np.r_[[0.5] * (n - 2), 0], np.r_[0, [0.5] * (n - 2)]], offsets=[-1, 1])
    P = P + sp.diags_array(np.r_[1.0, np.zeros(n - 2), 1.0])
    visits = np.arange(1, n - 1) * np.arange(n - 2, 0, -1.0)

    np.testing.assert_allclose(chains.stationary_distribution(P)[[0, -1]], 0.5, rtol=1e-8)
    weights = default_weights(read_transitions(P)[0])[0, 1:-1]
    np.testing.assert_allclose(weights / weights.sum(), visits / visits.sum(), rtol=1e-8)


def test_many_closed_classes_stay_sparse():
    P = sp.kron(sp.eye_array(10_000), sp.csr_array([[0, 1, 0], [0, 0, 1], [0.5, 0, 0.5]]))

    each = chains.stationary_distributions(P)

    assert each.is_sparse and each.shape == (10_000, 30_000)
    np.testing.assert_allclose(each.values(), np.tile([0.25, 0.25, 0.5], 10_000))


def test_results_ignore_the_callers_modes():
    P = chains.nearly_decomposable([4, 5], 1e-3)[0].float()
    expected = chains.stationary_distribution(P)

    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        found = chains.stationary_distribution(P)

    assert found.dtype == torch.float32 and torch.equal(found, expected)
