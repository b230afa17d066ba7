import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from voi_torch import chains

STORES = [np.asarray, sp.csr_array]


def line(n, up, down, ends_absorb=True):
    """Step up or down, or stay. The ends absorb, or else only refuse the step off the line."""
    ups, downs = np.full(n - 1, float(up)), np.full(n - 1, float(down))
    if ends_absorb:
        ups[0] = downs[-1] = 0
    stay = 1 - np.append(ups, 0) - np.append(0, downs)
    return sp.diags_array([downs, stay, ups], offsets=[-1, 0, 1], format="csr")


def random_chain(seed, n, out_degree):
    rng = np.random.default_rng(seed)
    weights = rng.random((n, out_degree)) + 0.1
    weights /= weights.sum(1, keepdims=True)
    entries = np.arange(n).repeat(out_degree), rng.integers(n, size=n * out_degree)
    return sp.csr_array((weights.ravel(), entries), shape=(n, n))


def by_waiting(P, targets):
    """Stop at the targets, and add up 2^24 steps. Returns where the chain is, and the time."""
    power, time = P.copy(), np.ones(len(P))
    power[targets], time[targets] = np.eye(len(P))[targets], 0
    for _ in range(24):
        time, power = time + power @ time, power @ power
    return power[:, targets], np.where(power[:, targets].sum(1) > 1 - 1e-8, time, np.inf)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("n", [5, 700])
def test_a_fair_game_is_won_in_proportion_to_the_stake(store, n):
    P, stake = store(line(n, 0.5, 0.5).toarray()), np.arange(n)

    expected = np.stack([stake[::-1], stake], 1) / (n - 1)
    np.testing.assert_allclose(chains.absorption_probabilities(P), expected)
    np.testing.assert_allclose(chains.mean_passage_times(P), stake * stake[::-1])
    assert chains.mean_passage_times(P, 0).tolist() == [0] + [math.inf] * (n - 1)


def test_targets_are_named_and_need_not_absorb(device):
    P = torch.tensor([[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0, 0.5, 0.5]], device=device)

    for matrix in (P, P.to_sparse()):
        named = chains.Named(matrix, ["low", "mid", "high"])
        times = chains.mean_passage_times(named, "high")
        first = chains.absorption_probabilities(named, ["high", "low"])
        torch.testing.assert_close(times, torch.tensor([8.0, 6, 0], device=device))
        assert first.tolist() == [[0, 1], [0.5, 0.5], [1, 0]]
        assert chains.mean_passage_times(named).tolist() == [0, 0, 0]


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(1, 3))
def test_any_chain_agrees_with_waiting(seed, n, out_degree):
    batch = np.stack([random_chain(seed + i, n, out_degree).toarray() for i in range(3)])
    targets = [n - 1, 0]
    first, times = map(np.stack, zip(*(by_waiting(P, targets) for P in batch), strict=True))
    limit = np.linalg.matrix_power((batch + np.eye(n)) / 2, 2**24)

    for P, at in ((batch, slice(None)), (sp.csr_array(batch[0]), 0)):
        np.testing.assert_allclose(chains.absorption_probabilities(P, targets), first[at], 0, 1e-7)
        np.testing.assert_allclose(chains.mean_passage_times(P, targets), times[at], 1e-6)
        long_run = chains.absorption_probabilities(P) @ chains.stationary_distributions(P)
        np.testing.assert_allclose(long_run, limit[at], 0, 1e-7)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("n", [30, 300])
def test_times_against_a_drift_keep_their_digits(store, n):
    # The step from i to i + 1 takes t_i = (1 + 0.6 t_(i-1)) / 0.2, which is 2.5 (3^(i+1) - 1).
    P = store(line(n, 0.2, 0.6, ends_absorb=False).toarray())
    steps = 2.5 * (3.0 ** np.arange(1, n) - 1)

    np.testing.assert_allclose(chains.mean_passage_times(P, n - 1)[:-1], steps[::-1].cumsum()[::-1])


@pytest.mark.parametrize("store", STORES)
def test_leaks_below_rounding_decide_where_the_chain_ends(store):
    P = store([[0, 1, 1e-20, 0], [1, 0, 0, 3e-20], [0, 0, 1, 0], [0, 0, 0, 1]])

    np.testing.assert_allclose(chains.absorption_probabilities(P)[:2], [[0.25, 0.75]] * 2)
    np.testing.assert_allclose(chains.mean_passage_times(P)[:2], 5e19)


def test_a_large_entangled_chain_stays_sparse():
    # Every state leaves with 0.01 for one end and 0.03 for the other, whatever else it does.
    n = 30_000
    exits = sp.csr_array(np.tile([0.01, 0.03], (n, 1)))
    P = sp.block_array([[0.96 * random_chain(0, n, 4), exits], [None, sp.eye_array(2)]])

    np.testing.assert_allclose(chains.absorption_probabilities(P)[:n], [[0.25, 0.75]] * n)
    np.testing.assert_allclose(chains.mean_passage_times(P)[:n], 25)


@pytest.mark.parametrize("targets", [[], [0, 0], [[0], [1]]])
def test_bad_targets_are_refused(targets):
    with pytest.raises(ValueError, match="distinct states"):
        chains.absorption_probabilities(np.eye(2), targets)


def test_a_result_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="Pass the targets"):
        chains.absorption_probabilities(sp.eye_array(20_000))


@pytest.mark.parametrize("store", STORES)
def test_timescales_by_hand(store):
    traps = [[1, 0, 0], [0.25, 0.5, 0.25], [0, 0, 1]]

    np.testing.assert_allclose(chains.timescales(store([[0.8, 0.2], [0.4, 0.6]])), -1 / np.log(0.4))
    np.testing.assert_allclose(chains.timescales(store(traps)), [np.inf, 1 / np.log(2)])
    assert chains.timescales(store(np.roll(np.eye(3), 1, 1))).tolist() == [math.inf] * 2
    assert chains.timescales(store([[1.0]])).shape == (0,)


@pytest.mark.parametrize("n", [40, 800])
def test_timescales_agree_with_all_the_eigenvalues(n):
    blocks = [sp.block_diag([random_chain(i + j, n // 2, 3) for j in (0, 1)]) for i in (0, 2)]
    batch = np.stack([(0.97 * P + 0.03 * random_chain(9, n, 1)).toarray() for P in blocks])
    expected = -1 / np.log(np.sort(np.abs(np.linalg.eigvals(batch)))[:, -2:-5:-1])

    np.testing.assert_allclose(chains.timescales(batch, 3), expected, 1e-6)
    np.testing.assert_allclose(chains.timescales(sp.csr_array(batch[1]), 3), expected[1], 1e-6)


@pytest.mark.parametrize(("step", "copies"), [(0.25, 2), (0.5, 4)])
def test_the_timescales_of_a_long_ring_come_with_their_copies(step, copies):
    # The eigenvalues are 1 - 2 step (1 - cos(2πj / n)). With no staying, their negatives too.
    n = 4000
    turn = sp.eye_array(n, k=1) + sp.eye_array(n, k=1 - n)
    P = step * (turn + turn.T) + (1 - 2 * step) * sp.eye_array(n)
    first = -1 / np.log(1 - 2 * step * (1 - np.cos(2 * np.pi / n)))
    expected = [math.inf] * (step == 0.5) + [first] * copies

    np.testing.assert_allclose(chains.timescales(P, len(expected)), expected, 1e-6)


def test_a_slow_chain_with_seasons_repeats_each_timescale():
    seasons, n = np.roll(np.eye(3), 1, 1), 700
    P = sp.kron(seasons, line(n, 0.25, 0.25, ends_absorb=False))
    first = -1 / np.log(0.5 + 0.5 * np.cos(np.pi / n))

    np.testing.assert_allclose(chains.timescales(P), [np.inf] * 2 + [first] * 3, 1e-6)


@pytest.mark.parametrize(("n", "tolerance"), [(150, 1e-9), (2000, 0.01)])
def test_the_timescales_of_a_queue_with_drift(n, tolerance):
    P = line(n, 0.2, 0.6, ends_absorb=False)
    values = 0.2 + 2 * np.sqrt(0.2 * 0.6) * np.cos(np.pi * np.arange(1, 4) / n)

    for matrix in (P, P.toarray()):
        np.testing.assert_allclose(chains.timescales(matrix, 3), -1 / np.log(values), tolerance)


def test_classes_that_are_alike_each_give_their_timescale():
    P = sp.block_diag([sp.coo_array([[0.75, 0.25], [0.25, 0.75]])] * 500)

    np.testing.assert_allclose(chains.timescales(P, 999), [np.inf] * 499 + [1 / np.log(2)] * 500)
