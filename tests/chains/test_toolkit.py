import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from voi_torch import chains

WEATHER = np.array([[0.8, 0.2], [0.4, 0.6]])


def random_chain(seed, n, out_degree=2):
    rng, P = np.random.default_rng(seed), np.zeros((n, n))
    P[np.arange(n)[:, None], rng.integers(n, size=(n, out_degree))] = (
        rng.random((n, out_degree)) + 0.1
    )
    return P / P.sum(1, keepdims=True)


@given(st.integers(0, 10**6), st.integers(1, 11), st.integers(1, 3))
def test_structure_matches_the_powers_of_the_matrix(seed, n, out_degree):
    batch = np.stack([random_chain(seed + i, n, out_degree) for i in range(4)])
    powers = np.stack([np.linalg.matrix_power(batch, k) > 0 for k in range(n * n + 2)])
    reach = powers.any(0)
    mutual = reach & reach.swapaxes(1, 2)
    periods = np.gcd.reduce(
        powers.diagonal(axis1=2, axis2=3) * np.arange(len(powers))[:, None, None]
    )

    for P, at in ((batch, slice(None)), (sp.csr_array(batch[0]), 0)):
        classes = chains.communicating_classes(P)
        assert np.array_equal(classes.labels[..., None] == classes.labels[..., None, :], mutual[at])
        assert np.array_equal(classes.closed, (reach == mutual).all(-1)[at])
        assert np.array_equal(chains.reachable(P), reach[at])
        assert np.array_equal(chains.reachable(P, [0, n - 1]), reach[:, [0, -1]].any(1)[at])
        assert np.array_equal(chains.periods(P), periods[at])
        assert np.array_equal(chains.is_irreducible(P), reach.all((1, 2))[at])
        assert np.array_equal(chains.is_primitive(P), powers[-1].all((1, 2))[at])


def test_the_period_of_a_reducible_chain_spans_its_closed_classes():
    P = sp.block_diag([sp.coo_array(np.roll(np.eye(k), 1, axis=1)) for k in (4, 6)])

    assert chains.period(P) == 12


def test_tiny_entries_are_edges_and_stored_zeros_are_not():
    assert chains.is_irreducible([[0, 1, 0], [0, 1, 1e-300], [1, 0, 0]])
    assert not chains.is_irreducible(sp.csr_array(([1.0, 0, 0, 1], [0, 1, 0, 1], [0, 2, 4])))


@pytest.mark.parametrize("steps", [0, 1, 5, 12, 1000])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_powers_and_distributions_match_numpy(steps, store):
    P, starts = random_chain(0, 40), np.random.default_rng(0).dirichlet(np.ones(40), (2, 3))
    power = np.linalg.matrix_power(P, steps)

    np.testing.assert_allclose(chains.n_step(store(P), steps).to_dense(), power, atol=1e-12)
    np.testing.assert_allclose(chains.evolve(store(P), starts, steps), starts @ power, atol=1e-12)


def test_high_powers_stay_stochastic_in_float32():
    power = chains.n_step(WEATHER.astype(np.float32), 10**12)

    np.testing.assert_allclose(power, [[2 / 3, 1 / 3]] * 2, rtol=1e-6)


def test_a_power_that_fills_in_is_refused():
    n = 50_000
    star = sp.csr_array(
        (np.r_[np.full(n, 1 / n), np.ones(n - 1)], np.r_[:n, [0] * (n - 1)], np.r_[0, n : 2 * n])
    )

    with pytest.raises(ValueError, match="evolve"):
        chains.n_step(star, 2)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_path_probabilities(store):
    P = store([[0.5, 0.5], [1, 0]])

    assert chains.path_probability(P, [[0, 1, 0], [0, 1, 1]]).tolist() == [0.5, 0]
    assert chains.path_probability(P, [1]) == 1
    assert chains.path_probability(P, [0] * 2001, log=True) == pytest.approx(-2000 * math.log(2))


@pytest.mark.parametrize(("n_paths", "steps"), [(None, 60_000), (600, 100)])
def test_samples_follow_each_chain_of_a_batch(n_paths, steps, device):
    batch = np.stack([(random_chain(i, 5) + np.roll(np.eye(5), 1, axis=1)) / 2 for i in range(2)])

    paths = chains.sample(torch.tensor(batch, device=device), steps, n_paths=n_paths, seed=0)

    for P, path in zip(batch, paths, strict=True):
        counts = chains.count_transitions(path).cpu().numpy()
        assert not counts[P == 0].any()
        np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), P, atol=0.03)


def test_sampling_starts_where_asked_and_repeats_for_a_seed():
    state = torch.get_rng_state()
    first = chains.sample(WEATHER, 0, initial=[0.1, 0.9], n_paths=4000, seed=0)

    assert first.double().mean() == pytest.approx(0.9, abs=0.02)
    assert chains.sample(WEATHER, 3, [1, 0, 1])[:, 0].tolist() == [1, 0, 1]
    assert torch.equal(chains.sample(WEATHER, 99, seed=1), chains.sample(WEATHER, 99, seed=1))
    assert not torch.equal(chains.sample(WEATHER, 999), chains.sample(WEATHER, 999))
    assert torch.equal(torch.get_rng_state(), state)


def test_states_with_no_way_out_or_in_are_counted():
    counts = chains.count_transitions([0, 1, 0, 1, 2], 4)

    assert counts.dtype == torch.int64
    assert counts.tolist() == [[0, 2, 0, 0], [1, 0, 1, 0], [0] * 4, [0] * 4]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=30), min_size=1, max_size=4),
    st.sampled_from([(1, True), (1, False), (40_000, None)]),
)
def test_counts_match_a_plain_loop(trajectories, storage):
    stride, sparse = storage
    trajectories = [[stride * state for state in path] for path in trajectories]
    expected = Counter(pair for path in trajectories for pair in pairwise(path))

    counts = chains.count_transitions(trajectories, 3 * stride, sparse=sparse).to_sparse()

    pairs = map(tuple, counts.indices().T.tolist())
    assert dict(zip(pairs, counts.values().tolist(), strict=True)) == expected


@pytest.mark.parametrize("lag", [2, 7])
@pytest.mark.parametrize("sparse", [False, True])
def test_overlapping_windows_total_the_number_of_disjoint_ones(lag, sparse):
    rng, expected = np.random.default_rng(lag), np.zeros((3, 3))
    trajectories = [rng.integers(3, size=length) for length in (0, 1, 3, 8, 100)]
    for path in trajectories:
        np.add.at(expected, (path[:-lag], path[lag:]), 1)
    disjoint = {2: 1 + 3 + 49, 7: 1 + 14}[lag]

    counts = chains.count_transitions(trajectories, lag=lag, sparse=sparse)

    np.testing.assert_allclose(counts.to_dense(), expected * disjoint / expected.sum())


def test_very_short_data_keep_all_their_windows():
    counts = chains.count_transitions([0, 1, 2, 3, 4], lag=2)

    np.testing.assert_allclose(counts, np.eye(5, k=2) * 2 / 3)


def test_journeys_of_one_window_each_count_in_full():
    assert chains.count_transitions([[0, 1, 1], [1, 0, 0]] * 3, lag=2).tolist() == [[0, 3], [3, 0]]
    assert not chains.count_transitions([0, 1], lag=5, sparse=True).to_dense().any()


@pytest.mark.parametrize("lag", [3, 10**9])
def test_journeys_stay_at_their_end_when_counted_at_a_lag(lag):
    P = np.array([[0.5, 0.3, 0.2, 0], [0.3, 0.3, 0.1, 0.3], [0, 0, 1, 0], [0, 0, 0, 1]])
    paths = chains.sample(P, 80, 0, n_paths=4000, seed=0).numpy()
    journeys = [path[: (path < 2).sum() + 1] for path in paths]

    estimate = chains.from_counts(chains.count_transitions(journeys, lag=lag))

    np.testing.assert_allclose(estimate, chains.n_step(P, lag), atol=0.02)


def test_narrow_integers_and_rows_of_an_array_are_counted_rightly():
    counts = chains.count_transitions(np.array([[255, 254], [3, 255]], dtype=np.uint8))

    assert counts.nonzero().tolist() == [[3, 255], [255, 254]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chains.count_transitions([0, -1, 1], 3), r"trajectories\[1\] is -1"),
        (lambda: chains.count_transitions([[0], [1, 3]], 3), r"trajectories\[1\]\[1\] is 3"),
        (lambda: chains.count_transitions([0, 0.5]), "is 0.5"),
        (lambda: chains.count_transitions([0, math.nan]), "is nan"),
        (lambda: chains.count_transitions(np.zeros((5, 1))), "last axis"),
        (lambda: chains.count_transitions([0, 1], lag=0), "lag must be at least 1"),
        (lambda: chains.count_transitions([0, 10**6], sparse=False), "sparse=True"),
        (lambda: chains.count_transitions([]), "empty"),
        (lambda: chains.n_step(WEATHER, -1), "steps must be at least 0"),
        (lambda: chains.path_probability(WEATHER, [0, 2]), r"path\[1\] is 2"),
        (lambda: chains.sample(WEATHER, 1, 0, initial=[1, 0]), "not both"),
        (lambda: chains.divergence(WEATHER, np.eye(3)), "2 and 3 states"),
        (lambda: chains.coupling(WEATHER, [0]), "one block a state"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("first", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("second", [np.asarray, sp.csr_array])
def test_divergence(first, second):
    coin, trap = np.full((2, 2), 0.5), np.array([[0.5, 0.5], [0, 1]])
    by_row = (WEATHER * np.log(2 * WEATHER)).sum(1)

    assert chains.divergence(first(WEATHER), second(coin)) == pytest.approx(by_row @ [2 / 3, 1 / 3])
    assert chains.divergence(first(trap), second(trap)) == 0
    assert chains.divergence(first(coin), second(trap)) == math.inf
    assert chains.divergence(first(coin), second(trap), weights=[1, 0]) == 0
    assert chains.divergence(first(coin), np.stack([coin, trap])).tolist() == [0, math.inf]
    assert chains.divergence(np.stack([coin, trap]), second(trap)).tolist() == [math.inf, 0]


def test_generated_chains_have_the_coupling_asked_for():
    P, labels = chains.nearly_decomposable([3, 1, 4], 0.02, seed=5)

    assert labels.tolist() == [0, 0, 0, 1, 2, 2, 2, 2]
    assert chains.coupling(P, labels) == pytest.approx(0.02)
    assert chains.communicating_classes(chains.nearly_decomposable([3, 1, 4], 0)[0]).n_classes == 3


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_courtois_by_hand(store):
    P = store([[0.77, 0.2, 0.03], [0.4, 0.6, 0], [0.01, 0, 0.99]])

    phi, alpha, stationary = chains.courtois(P, [0, 0, 1])

    np.testing.assert_allclose(phi, [[0.98, 0.02], [0.01, 0.99]])
    np.testing.assert_allclose(alpha, [1 / 3, 2 / 3])
    np.testing.assert_allclose(stationary, [2 / 9, 1 / 9, 2 / 3])


def test_courtois_is_second_order_for_phi_and_first_order_for_distributions():
    batch, labels = zip(
        *(chains.nearly_decomposable([3, 2, 4], 0.05, seed=i) for i in range(5)), strict=True
    )

    for P in (torch.stack(batch), batch[0].to_sparse()):
        orders = torch.stack(chains.courtois_error_orders(P, labels[0]), dim=-1)
        np.testing.assert_allclose(orders - torch.tensor([2, 1, 1]), 0, atol=0.01)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_the_default_device_plays_no_part(store):
    P, labels = store((random_chain(0, 6) + np.eye(6)) / 2), [0, 0, 0, 1, 1, 1]
    calls = [
        lambda: chains.n_step(P, 0).to_dense(),
        lambda: chains.evolve(P, np.ones(6), 3),
        lambda: chains.path_probability(P, [0, 0], np.ones(6)),
        lambda: chains.count_transitions(chains.sample(P, 9, seed=0), sparse=True).to_dense(),
        lambda: chains.stationary_distributions(P),
        lambda: chains.divergence(P, np.full((6, 6), 1 / 6)),
        lambda: chains.courtois(P, labels).stationary,
        lambda: chains.reachable(P),
        lambda: chains.period(P),
        lambda: chains.absorption_probabilities(P, [0, 1]),
        lambda: chains.mean_passage_times(P, 0),
        lambda: chains.timescales(P),
        lambda: chains.from_counts(chains.count_transitions([0, 1, 0, 0, 1, 0, 0, 2], lag=2)),
        lambda: chains.divergence(chains.Named(P, "abcdef"), chains.Named(P, "bacdef")),
    ]

    with torch.device("meta"):
        results = [call() for call in calls]

    for call, result in zip(calls, results, strict=True):
        assert torch.equal(result, call())
