from collections import Counter

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from voi_torch import aggregate, chains

STEPS = np.array([0, 0, 1, 1, 0, 2, 3, 3, 2, 2, 3, 1, 0])
COUNTS = [[1, 1, 1, 0], [2, 1, 0, 0], [0, 0, 1, 2], [0, 1, 1, 1]]


def grouped(values):
    return pd.Series(values).groupby(np.zeros(len(values)))


@pytest.mark.parametrize("labels", [(1, 2, 3, 4), (200, 300, 400, 500), (-1, 0, 7, 10**12)])
@pytest.mark.parametrize(
    "store",
    [
        pd.Series,
        pd.Index,
        pd.Categorical,
        grouped,
        lambda x: pd.array(x, "Int64"),
        lambda x: pd.Series(x, dtype=float),
        lambda x: pd.Series(x, dtype=object),
        lambda x: pd.Series(pd.Categorical(x, [*np.unique(x)[::-1], 99])),
        lambda x: grouped(x).agg(list),
        lambda x: [pd.Series(x[:5]), pd.Series(x[4:], dtype=float)],
        lambda x: {"a": pd.Series(x[:5]), "b": pd.Series(x[4:])},
    ],
)
def test_numbers_in_pandas_objects_are_labels(labels, store):
    counts = chains.count_transitions(store(np.take(labels, STEPS)))

    assert (counts.states, counts.matrix.tolist()) == (labels, COUNTS)


def test_labels_from_zero_give_a_plain_tensor_and_the_input_is_kept():
    steps = pd.Series(3 - STEPS)

    assert chains.count_transitions(steps).flip(0, 1).tolist() == COUNTS
    assert steps.tolist() == (3 - STEPS).tolist()


def test_large_labels_stay_apart_beside_a_gap():
    steps = pd.Series([2**60, 2**60 + 1, None], dtype="Int64")

    assert chains.count_transitions(steps, skip_missing=True).states == (2**60, 2**60 + 1)


def test_measurements_are_no_labels_unless_listed():
    with pytest.raises(ValueError, match=r"0\.5, not a whole number.*states="):
        chains.count_transitions(pd.Series([1, 0.5]))
    assert chains.count_transitions(pd.Series([1, 0.5]), states=[0.5, 1]).matrix[1, 0] == 1


def test_a_label_with_stray_spaces_is_pointed_out():
    with pytest.warns(UserWarning, match="'a' and 'a ' differ only in spaces"):
        chains.count_transitions(["a", "b", "a "])
    assert chains.count_transitions(["a", "a "], states=["a", "a "]).matrix[0, 1] == 1


@pytest.mark.parametrize("codes", [(1, 2, 3, 4), (0, 200, 300, 400), (5, 6, 4000, 90_000)])
@pytest.mark.parametrize(
    ("journeys", "mass", "moduli"),
    [
        ([STEPS], None, None),
        # From 0 the end is 2 with chance 2/3, and from 1 with chance 1/3.
        ([[0, 1, 3], [1, 0, 2]], [0, 0, 0.5, 0.5], [1, 0.5, 0.5]),
        ([[0, 2], [1, 2], [1, 3]], [0, 0, 2.5 / 4, 1.5 / 4], [1, 0, 0]),
    ],
)
def test_positions_that_were_never_seen_change_nothing(codes, journeys, mass, moduli):
    if moduli is None:
        values, vectors = np.linalg.eig(np.transpose(COUNTS) / 3)
        mass, moduli = np.abs(vectors[:, values.real.argmax()]), np.sort(np.abs(values))[-2::-1]
    counts = chains.count_transitions([np.take(codes, journey) for journey in journeys])

    P = chains.from_counts(counts)

    found = chains.stationary_distribution(P)[list(codes)]
    np.testing.assert_allclose(found, mass / np.sum(mass), atol=1e-12)
    found = (-1 / chains.timescales(P, 4)).exp()
    np.testing.assert_allclose(found, [*moduli, 0], atol=1e-7)
    assert chains.communicating_classes(counts).closed.sum() == np.count_nonzero(mass)
    assert not P.is_sparse or len(P.values()) < len(P) + 20


def test_each_table_of_a_batch_ignores_the_states_that_it_lacks(device):
    counts = torch.tensor([[[0, 0, 0], [0, 1, 1], [0, 1, 1]], [[1, 1, 1]] * 3], device=device)
    frames = [pd.DataFrame(0.5, list(names), list(names)) for names in ("ab", "bc")]

    found = chains.stationary_distribution(chains.from_counts(counts))

    np.testing.assert_allclose(found.cpu(), [[0, 0.5, 0.5], [1 / 3] * 3])
    expected = [[0.5, 0.5, 0], [0, 0.5, 0.5]]
    np.testing.assert_allclose(chains.stationary_distribution(frames), expected)


def test_a_graph_keeps_its_numbered_nodes_even_if_one_is_isolated():
    graph = nx.Graph({10: [20], 30: []})

    for P in (graph, chains.from_counts(graph)):
        found = dict(zip(chains.state_names(P), chains.stationary_distribution(P), strict=True))
        assert found == pytest.approx({10: 1 / 3, 20: 1 / 3, 30: 1 / 3})


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_positions_that_were_never_seen_do_not_change_an_aggregation(store):
    seen, counts = [20, 30, 40, 50], np.zeros((51, 51))
    counts[np.ix_(seen, seen)] = 100 * np.kron([[9, 1], [1, 9]], np.ones((2, 2)))

    result = aggregate(store(counts), counts=True)

    a, b, c, d = result.labels[seen]
    assert a == b != c == d and result.n_groups == 2
    np.testing.assert_allclose(torch.cat(result.timescales), -1 / np.log(0.8))


PAIRS = [("ny", "am"), ("la", "pm"), ("ny", "am"), ("ny", "pm")]


@pytest.mark.parametrize("store", [pd.Series, pd.MultiIndex.from_tuples])
@pytest.mark.parametrize("steps", [PAIRS, [(0, 0, 1), (0, 1, 1), (0, 0, 1), (1, 0, 0)]])
def test_a_series_of_tuples_must_say_whether_they_are_states(store, steps):
    with pytest.raises(ValueError, match=r"If each is a state.*If each is a journey"):
        chains.count_transitions(store(steps))

    for data in ([store(steps)], grouped(steps)):
        counts = chains.count_transitions(data)
        assert counts.states == tuple(sorted(set(steps))) and counts.matrix.sum() == 3


def test_tuples_that_are_journeys_are_still_counted():
    assert chains.count_transitions(pd.Series([(0, 1), (1, 1, 0)])).tolist() == [[0, 1], [1, 1]]
    assert chains.count_transitions(pd.Series([[0, 1], [1, 1]])).tolist() == [[0, 1], [0, 1]]
    assert chains.count_transitions([(0, 1), (1, 1)]).tolist() == [[0, 1], [0, 1]]
    with pytest.warns(UserWarning, match="read as journeys"):
        assert chains.count_transitions(PAIRS).states == ("am", "la", "ny", "pm")


PANEL = [[0, 0, 1, 1], [0, None, 1, 0], [1, 0, None, None]]


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("labels", [(0, 1), ("A", "B")])
@pytest.mark.parametrize(
    "store",
    [
        list,
        lambda x: pd.DataFrame(x).to_numpy(),
        lambda x: pd.DataFrame(x).convert_dtypes().to_numpy(),
        lambda x: pd.Series([*row for row in x]).groupby(np.arange(12) // 4),
        lambda x: [pd.Series(row, dtype="category") for row in x],
    ],
)
def test_only_adjacent_known_years_are_counted_on_request(gap, labels, store):
    panel = store([[gap if x is None else labels[x] for x in row] for row in PANEL])

    counts = chains.count_transitions(panel, skip_missing=True)

    assert tuple(chains.state_names(counts)) == labels
    assert getattr(counts, "matrix", counts).tolist() == [[1, 1], [2, 1]]
    with pytest.raises(ValueError, match=r"is missing.*skip_missing=True"):
        chains.count_transitions(panel)


def test_tensors_and_masked_arrays_can_have_gaps():
    panel = np.array(PANEL, dtype=float)

    for data in (torch.tensor(panel), np.ma.masked_equal(np.nan_to_num(panel, nan=-1), -1)):
        assert chains.count_transitions(data, skip_missing=True).tolist() == [[1, 1], [2, 1]]
    with pytest.raises(ValueError, match=r"\[2\] is -1"):
        chains.count_transitions([0, None, -1], skip_missing=True)
    with pytest.raises(ValueError, match="empty"):
        chains.count_transitions([None, None], skip_missing=True)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_window_may_span_a_gap(sparse):
    rng = np.random.default_rng(0)
    path = np.where(rng.random(301) < 0.3, np.nan, rng.integers(3, size=301))
    path[[0, -1]] = 0
    pairs = Counter(zip(path[:-3].tolist(), path[3:].tolist(), strict=True))
    expected = np.array([[pairs[i, j] for j in range(3)] for i in range(3)])

    counts = chains.count_transitions(path, lag=3, sparse=sparse, skip_missing=True)

    np.testing.assert_allclose(counts.to_dense(), expected * 100 / 298)


@pytest.mark.parametrize("lag", [1, 3, 10**9])
def test_padding_changes_nothing_even_for_journeys_that_end(lag):
    P = [[0.5, 0.3, 0.2], [0.3, 0.4, 0.3], [0, 0, 1]]
    journeys = [x[: (x < 2).sum() + 1] for x in chains.sample(P, 9, 0, n_paths=300, seed=0).numpy()]
    panel = np.full((301, 14), np.nan)
    for i, journey in enumerate(journeys):
        panel[i, i % 4 : i % 4 + len(journey)] = journey

    counts = chains.count_transitions(panel, lag=lag, skip_missing=True)

    np.testing.assert_allclose(counts, chains.count_transitions(journeys, lag=lag))
