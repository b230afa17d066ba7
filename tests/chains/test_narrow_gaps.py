"""Timescales so long that 1 - λ is lost to rounding."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from voi_torch import aggregate, chains

STORES = [np.asarray, sp.csr_array]
TURN = np.roll(np.eye(3), 1, 1)


def switch(rate):
    """Two states that swap at this rate, with the eigenvalue 1 - 2 rate."""
    return np.array([[1 - rate, rate], [rate, 1 - rate]])


def birth_death(ups, downs):
    stays = 1 - np.append(ups, 0) - np.append(0, downs)
    return sp.diags_array([downs, stays, ups], offsets=[-1, 0, 1], format="csr")


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("e", [1e-10, 1e-13, 1e-20, 1e-200])
def test_small_chains_by_hand(store, e):
    cases = [
        ([[1 - e, e], [2 * e, 1 - 2 * e]], [1 / (3 * e)]),
        ([[1 - e, e], [0, 1]], [1 / e]),
        ([[0.5, 0.5 - e, e], [0.5, 0.5, 0], [0, 0, 1]], [2 / e]),  # It leaks half the time.
        (switch(e)[::-1], [1 / (2 * e)]),  # The eigenvalue is near -1.
        ((1 - e) * TURN + e * np.eye(3), [1 / (1.5 * e)] * 2),
        (e * TURN + (1 - e) * np.eye(3), [1 / (1.5 * e)] * 2),
        (np.kron(switch(1), switch(e)), [np.inf] + [1 / (2 * e)] * 2),
        (np.kron(np.eye(2), switch(e)), [np.inf] + [1 / (2 * e)] * 2),
    ]

    for P, expected in cases:
        np.testing.assert_allclose(chains.timescales(store(P), len(expected)), expected, 1e-7)


def test_every_scale_of_one_chain_keeps_its_digits():
    P = np.kron(np.kron(switch(1e-12), switch(1e-40)), switch(0.2))

    np.testing.assert_allclose(chains.timescales(P, 4), [5e39, 5e11, 5e11, -1 / np.log(0.6)])


def test_each_chain_of_a_batch_has_its_own_structure(device):
    batch = torch.tensor(np.stack([switch(x) for x in (1e-14, 0.25, 0, 1)]), device=device)

    found = chains.timescales(batch.float())

    np.testing.assert_allclose(found.cpu(), [[5e13], [1 / np.log(2)], [np.inf], [np.inf]], 1e-6)


@pytest.mark.parametrize(("n", "barrier"), [(100, 40), (3000, 19), (3000, 200)])
def test_a_double_well_relaxes_in_half_the_time_to_cross_it(n, barrier):
    energy = barrier * (np.linspace(-1.5, 1.5, n) ** 2 - 1) ** 2
    ups, downs = (np.exp(-np.maximum(sign * np.diff(energy), 0)) / 2 for sign in (1, -1))
    mass = np.exp(-energy)[:-1]
    crossing = (mass.cumsum() / (mass * ups))[n // 6 : 5 * n // 6].sum()

    np.testing.assert_allclose(chains.timescales(birth_death(ups, downs), 1), crossing / 2, 1e-6)


def test_many_equal_blocks_each_give_their_timescale():
    block = np.random.default_rng(0).dirichlet(np.ones(80), 80)
    P = np.kron((1 - 1e-15) * np.eye(8) + 1e-15 / 8, block)

    np.testing.assert_allclose(chains.timescales(P), [1e15] * 5)


def test_a_queue_with_drift_and_tiny_rates():
    n, e = 300, 1e-14
    gaps = e * (0.8 - 2 * np.sqrt(0.2 * 0.6) * np.cos(np.pi * np.arange(1, 4) / n))
    P = birth_death(np.full(n - 1, 0.2 * e), np.full(n - 1, 0.6 * e))

    np.testing.assert_allclose(chains.timescales(P, 3), 1 / gaps, 1e-6)


def test_a_result_has_the_long_timescale_of_its_chain():
    result = aggregate(np.kron(switch(1e-20), [[0.6, 0.4], [0.3, 0.7]]), 2)

    np.testing.assert_allclose(torch.cat(result.timescales), 5e19)


@pytest.mark.parametrize("P", [switch(1e-310), switch(1e-40).astype(np.float32)])
def test_a_timescale_too_long_for_its_type_is_not_infinite(P):
    with pytest.warns(RuntimeWarning, match="too long"):
        assert chains.timescales(P).isnan().all()
