import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from tests import oracle
from voi_torch import chains

# Work stays with 0.9 and idle with 0.5. The columns are in the other order.
SHIFTS = pd.DataFrame([[0.1, 0.9], [0.5, 0.5]], ["work", "idle"], ["idle", "work"])


def table(named):
    """Return the entries that are not zero, by the names of their row and column."""
    matrix = named.matrix.to_dense()
    return {
        (named.states[i], named.states[j]): matrix[i, j].item()
        for i, j in matrix.nonzero().tolist()
    }


@pytest.mark.parametrize("kind", [float, "float32", "Float64", object, pd.SparseDtype(float, 0)])
def test_columns_are_matched_to_rows_by_name(kind):
    frame = SHIFTS.astype(kind)

    assert chains.state_names(frame) == ("work", "idle")
    np.testing.assert_allclose(chains.stationary_distribution(frame), [5 / 6, 1 / 6], 1e-6)


@pytest.mark.parametrize("names", ["abcd", range(4), [10, 7, 8, 9]])
@pytest.mark.parametrize("normalize", [False, "index"])
def test_a_square_crosstab_with_a_first_and_a_last_state_is_not_shifted(names, normalize):
    a, b, c, d = names
    frame = pd.crosstab(np.array([a, b, b, c, c]), np.array([b, b, c, d, d]), normalize=normalize)
    expected = {(a, b): 1, (b, b): 0.5, (b, c): 0.5, (c, d): 1, (d, d): 1}

    P = chains.n_step(frame, 1) if normalize else chains.from_counts(frame)

    assert table(chains.Named(getattr(P, "matrix", P), chains.state_names(P))) == expected


def test_an_axis_that_pandas_numbered_takes_the_names_of_the_other():
    P = [[0.9, 0.1], [0.5, 0.5]]
    for frame in (pd.DataFrame(P, index=[1, 2]), pd.DataFrame(P, columns=[1, 2])):
        assert chains.state_names(frame) == (1, 2)
        np.testing.assert_allclose(chains.stationary_distribution(frame), [5 / 6, 1 / 6])
    assert chains.state_names(pd.DataFrame(P)) == range(2)


def test_sparse_and_thin_tables_stay_sparse():
    cycle = pd.DataFrame.sparse.from_spmatrix(sp.eye_array(3), list("abc"), list("bca"))
    fan = pd.DataFrame(np.ones((2, 50)), [0, 1], np.arange(1, 51))

    assert chains.n_step(cycle, 1).matrix.is_sparse and chains.from_counts(fan).is_sparse
    assert table(chains.n_step(cycle, 2)) == {("a", "c"): 1, ("b", "a"): 1, ("c", "b"): 1}


def test_a_list_of_tables_is_a_batch_over_all_their_states():
    other = pd.DataFrame([[0.5, 0.5], [0, 1]], ["idle", "work"], ["idle", "away"])
    batch = [SHIFTS, SHIFTS.iloc[::-1], other]

    assert chains.state_names(batch) == ("work", "idle", "away")
    expected = [[0.9, 0.1, 0], [0.9, 0.1, 0], [0, 0, 1]]
    np.testing.assert_allclose(chains.evolve(batch, {"work": 1}), expected)


def test_a_graph_stands_for_its_random_walk():
    friends = nx.Graph([("b", "a", {"weight": 3}), ("a", "c")])
    links = nx.MultiDiGraph([("a", "b"), ("a", "b"), ("a", "c"), ("b", "a")])

    assert chains.state_names(friends) == ("b", "a", "c")
    np.testing.assert_allclose(chains.stationary_distribution(friends), [3 / 8, 4 / 8, 1 / 8])
    expected = {("a", "b"): 2 / 3, ("a", "c"): 1 / 3, ("b", "a"): 1, ("c", "c"): 1}
    assert table(chains.n_step(links, 1)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "names", [list("abcde"), [3, 0, 4, 1, 2], [(0, 1), (1, 0), (1, 1), (2, 0), (0, 0)]]
)
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_every_argument_is_matched_by_name(names, store):
    (P, weights), Q = oracle.random_chain(5, 0), oracle.random_chain(5, 1)[0]
    order, blocks = [2, 4, 0, 3, 1], [0, 0, 1, 1, 1]
    named = chains.Named(store(P), names)
    other = chains.Named(store(Q[order][:, order]), [names[i] for i in order])
    series = pd.Series({names[i]: weights[i] for i in order})
    regions = {names[i]: ["north", "south"][blocks[i]] for i in order}
    pairs = [
        (chains.evolve(named, series, 2), weights @ P @ P),
        (chains.evolve(named, {names[1]: 1}), P[1]),
        (chains.evolve(named, [{names[1]: 1}, series]), [P[1], weights @ P]),
        (chains.evolve(named, series.to_frame().T), [weights @ P]),
        (chains.path_probability(named, names[:3], series), weights[0] * P[0, 1] * P[1, 2]),
        (chains.divergence(named, other, series), weights @ oracle.divergences(P, Q).diagonal()),
        (chains.coupling(named, regions), max(*P[:2, 2:].sum(1), *P[2:, :2].sum(1))),
        (chains.courtois(named, regions).phi, chains.courtois(P, blocks).phi),
        (chains.reachable(chains.Named(store(np.tri(5)), names), names[1]), [1, 1, 0, 0, 0]),
    ]

    for found, expected in pairs:
        np.testing.assert_allclose(found, expected)
    walk = chains.sample(named, 9, names[3], seed=0)
    assert list(walk) == [names[i] for i in chains.sample(P, 9, 3, seed=0)]
    assert chains.path_probability(named, walk) > 0
    assert chains.sample(named, 0, initial={names[2]: 1})[0] == names[2]


def test_a_plain_matrix_names_its_states_by_number():
    P = [[0.9, 0.1], [0.5, 0.5]]

    assert chains.evolve(P, pd.Series([1, 1, 1, 0]).value_counts(), 0).tolist() == [0.25, 0.75]
    assert chains.evolve(P, pd.Series({"x": 3, "y": 1}), 0).tolist() == [0.75, 0.25]


JOURNEYS = [["home", "cart", "paid"], ["home", "home"], ["cart"], []]
LOG = pd.DataFrame(
    {"user": [7, 8, 7, 9, 8, 7], "page": ["home", "home", "cart", "cart", "home", "paid"]}
)


@pytest.mark.parametrize(
    "journeys",
    [
        JOURNEYS,
        [np.array(x, dtype=str) for x in JOURNEYS],
        [tuple(x) for x in JOURNEYS],
        np.array(JOURNEYS, dtype=object),
        np.array([["home", "cart"], ["cart", "paid"], ["home", "home"]]),
        np.array([["home", "cart"], ["cart", "paid"], ["home", "home"]], dtype=object),
        dict(enumerate(JOURNEYS)),
        ["home", "home", "cart", "paid"],
        pd.Series(["home", "home", "cart", "paid"], [5, 3, 9, 1], "category"),
        LOG.groupby("user")["page"],
        LOG.groupby("user")["page"].agg(list),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_named_journeys_are_counted(journeys, sparse):
    counts = chains.count_transitions(journeys, sparse=sparse)

    assert counts.states == ("cart", "home", "paid") and counts.matrix.is_sparse == sparse
    assert table(counts) == {("home", "home"): 1, ("home", "cart"): 1, ("cart", "paid"): 1}


def test_any_hashable_value_can_name_a_state():
    days = np.array(["2020-01-02", "2020-01-01"], dtype="datetime64[ns]")
    cells = [(0, 1), (1, 1)]

    assert table(chains.count_transitions([1, "1", 1])) == {(1, "1"): 1, ("1", 1): 1}
    assert table(chains.count_transitions(days)) == {(days[0], days[1]): 1}
    assert table(chains.count_transitions([cells])) == {((0, 1), (1, 1)): 1}
    assert table(chains.count_transitions(cells, states=cells)) == {((0, 1), (1, 1)): 1}
    codes = chains.count_transitions(torch.tensor([90210, -1]), states=[90210, 5, -1])
    assert codes.matrix.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("kind", [int, "Int64", object, "category"])
def test_a_series_holds_positions_if_their_number_is_given(kind):
    counts = chains.count_transitions(pd.Series([2, 0], dtype=kind), 3)

    assert counts.tolist() == [[0, 0, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("store", [list, pd.Series, lambda x: np.array(x, dtype=object)])
def test_a_missing_step_is_refused(gap, store):
    with pytest.raises(ValueError, match=r"trajectories\[1\]\[2\] is missing"):
        chains.count_transitions([["a", "b"], store(["a", "b", gap, "a"])])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chains.period(SHIFTS.set_axis(["a", "a"])), "'a' occurs more than once.*rows"),
        (lambda: chains.period(SHIFTS.set_axis(["a", "a"], axis=1)), "more than once.*columns"),
        (lambda: chains.period(SHIFTS.set_axis(["work", None])), "name is missing"),
        (lambda: chains.period(pd.DataFrame(np.eye(2), [1, 2], ["x", "y"])), "share no state"),
        (lambda: chains.period(SHIFTS.reset_index()), "column 'index'.*set_index"),
        (lambda: chains.period(pd.crosstab(LOG.page, LOG.page, margins=True)), "margins"),
        (lambda: chains.period(SHIFTS.astype("Float64").replace(0.1, pd.NA)), "'work', 'idle'"),
        (lambda: chains.period(nx.Graph()), "empty"),
        (lambda: chains.period(pd.DataFrame()), "empty"),
        (lambda: chains.period([SHIFTS, np.eye(2)]), "batch of DataFrames"),
        (lambda: chains.n_step(SHIFTS * 2, 1), "row 'work' sums to 2"),
        (lambda: chains.evolve(SHIFTS, {"wrok": 1}), "'wrok', which is no state"),
        (lambda: chains.evolve(SHIFTS, {"idle": -1}), r"\['idle'\] is -1"),
        (lambda: chains.evolve(SHIFTS, {"idle": None}), "None for the state 'idle'"),
        (lambda: chains.evolve(SHIFTS, pd.Series(1, ["idle"] * 2)), "more than once"),
        (lambda: chains.evolve(np.eye(3), pd.Series([1, 1])), "one per state"),
        (lambda: chains.sample(SHIFTS, 1, start=0), "0, which is no state"),
        (lambda: chains.coupling(SHIFTS, {"work": 0}), "lacks the state 'idle'"),
        (lambda: chains.divergence(SHIFTS, chains.Named(np.eye(2), "ab")), "lacks the state"),
        (lambda: chains.Named(np.eye(2), "abc"), "3 names"),
        (lambda: chains.count_transitions(LOG), "groupby"),
        (lambda: chains.count_transitions(list("ab"), states="a"), "'b', which is no state"),
        (lambda: chains.count_transitions(list("ab"), 3), "Pass states instead"),
        (lambda: chains.count_transitions([["a"], None]), r"\[1\] is None, not a trajectory"),
        (lambda: chains.count_transitions(["a", ["a", "b"]]), "cannot name a state"),
        (lambda: chains.count_transitions(pd.Series([0, None], dtype="Int64")), "is missing"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_the_structure_of_counts_is_that_of_their_chain(store):
    counts = store([[0, 4, 0], [7, 0, 1], [0, 0, 0]])
    classes = chains.communicating_classes(counts)

    assert (classes.labels.tolist(), classes.closed.tolist()) == ([0, 0, 1], [False, False, True])
    assert chains.periods(counts).tolist() == [2, 2, 1] and chains.period(counts) == 1


def test_pandas_and_networkx_are_not_needed():
    program = (
        "import sys; sys.modules.update(pandas=None, networkx=None)\n"
        "from voi_torch import aggregate, chains\n"
        "counts = chains.count_transitions(list('abab'))\n"
        "assert aggregate(counts, 2, counts=True, weights={'a': 1, 'b': 2}).members(1) == ['b']"
    )

    subprocess.run([sys.executable, "-c", program], check=True)
