"""Tables that hold something beside their states, and tables that only seem to."""

import io
from io import StringIO

import numpy as np
import pandas as pd
import pytest

from voi_torch import chains

WALK = np.random.default_rng(0).choice(4, 200, p=[0.1, 0.2, 0.3, 0.4]).repeat([1, 3] * 100)
LABELS = [list("abcd"), [0, 1, 2, 3], [1, 2, 3, 4], [200, 300, 400, 500]]


def crosstab(labels, **options):
    steps = np.array(labels, dtype=object)[WALK].tolist()
    return pd.crosstab(pd.Series(steps[:-1]), pd.Series(steps[1:]), **options)


def estimate(frame):
    P = chains.from_counts(frame)
    return list(chains.state_names(P)), getattr(P, "matrix", P).to_dense().numpy()


@pytest.mark.parametrize("labels", LABELS[::2])
@pytest.mark.parametrize("name", ["All", "Grand Total", "Summe", "zusammen"])
@pytest.mark.parametrize("normalize", [False, "all", "index", "columns"])
def test_the_margins_of_a_crosstab_are_refused(labels, name, normalize):
    frame = crosstab(labels, margins=True, margins_name=name, normalize=normalize)

    with pytest.raises(ValueError, match=f"{name!r} holds totals.*without margins"):
        chains.from_counts(frame)


@pytest.mark.parametrize("name", ["All", "zusammen"])
@pytest.mark.parametrize("aggfunc", ["sum", "count", "mean", "median"])
def test_the_margins_of_a_pivot_table_are_refused(name, aggfunc):
    log = pd.DataFrame({"a": WALK[:-1], "b": WALK[1:], "w": np.arange(399) % 7 + 0.5})
    frame = log.pivot_table("w", "a", "b", aggfunc, 0, margins=True, margins_name=name)

    with pytest.raises(ValueError, match="without margins"):
        chains.from_counts(frame)


@pytest.mark.parametrize("name", ["Total", "row_sum", "n"])
@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize("store", [lambda x: x, np.transpose, lambda x: x.astype("Sparse[int]")])
def test_a_row_or_column_of_totals_is_refused(name, place, store):
    frame = crosstab(LABELS[0]).rename_axis(index=None, columns=None)
    frame.insert(place, name, frame.sum(axis=1))

    with pytest.raises(ValueError, match=f"{name!r} holds totals"):
        chains.from_counts(store(frame))


def test_rounding_does_not_hide_a_margin():
    frame = crosstab(LABELS[0], margins=True, normalize="index").round(2)

    with pytest.raises(ValueError, match="without margins"):
        chains.stationary_distribution(pd.read_csv(StringIO(frame.to_csv()), index_col=0))


@pytest.mark.parametrize("name", ["All", "Total"])
@pytest.mark.parametrize("normalize", [False, "all", "index"])
def test_a_state_may_be_called_like_a_margin(name, normalize):
    labels = ["a", "b", "c", name]
    states, P = estimate(crosstab(labels, normalize=normalize).loc[labels, labels])

    assert states == labels
    np.testing.assert_allclose(P, crosstab(LABELS[0], normalize="index"))


def test_first_and_last_states_are_no_margins():
    halves = pd.DataFrame([[0.5, 0, 0.5], [0.25, 0.25, 0.5]], list("ab"), ["a", "b", "done"])
    steps = [("start", "a")] * 5 + [("start", "b")] * 6
    steps += [("a", "a")] * 90 + [("a", "b")] * 7 + [("b", "a")] * 11 + [("b", "b")] * 72
    started = pd.crosstab(*np.transpose(steps), normalize="index")

    assert chains.stationary_distribution(halves).tolist() == [0, 0, 1]
    assert chains.state_names(started) == ("a", "b", "start")


@pytest.mark.parametrize(
    ("text", "states"),
    [
        ("s,a, b, c\na,1,2,1\nb,0,3,1", ["a", "b", "c"]),
        ("s,b,a,c\n a ,2,1,1\nb\xa0,3,0,1", ["a", "b", "c"]),
        ("s,e\u0301,b,c\n\xe9,1,2,1\nb,0,3,1", ["\xe9", "b", "c"]),
        ("s,1,2,3\n1,1,2,1\n2,0,3,1", [1, 2, 3]),
        (",1, 0, 2\n0,2,1,1\n1,3,0,1", [0, 1, 2]),
        ("s,01,2.0,lost\n01,1,2,1\n2,0,3,1", [1, 2, "lost"]),
    ],
)
def test_labels_that_differ_in_spaces_or_type_are_one_state(text, states):
    found, P = estimate(pd.read_csv(StringIO(text), index_col=0))

    assert found == states
    assert P.tolist() == [[0.25, 0.5, 0.25], [0, 0.75, 0.25], [0, 0, 1]]


@pytest.mark.parametrize("header", ["ABCD", "abcD", ["a", ' "b"', ' "c"', ' "d"']])
def test_labels_that_differ_in_case_or_quotes_are_refused(header):
    with pytest.raises(ValueError, match="differ only in case, spaces or quotes"):
        chains.from_counts(crosstab(LABELS[0]).set_axis(list(header), axis=1))


def test_labels_that_hardly_overlap_are_pointed_out():
    frame = crosstab(LABELS[0]).set_axis(list("axyz"), axis=1)

    with pytest.warns(UserWarning, match=r"\('b', ...\).*\('x', ...\) share only 1"):
        chains.from_counts(frame)
    chains.from_counts(frame.reindex(index=list("abcdxyz"), columns=list("abcdxyz"), fill_value=0))


@pytest.mark.parametrize("labels", LABELS[1:])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_states_left_in_a_column_are_refused(labels, first):
    frame = crosstab(labels).iloc[:, first:]
    read = pd.read_csv(StringIO(frame.to_csv()))

    for table in (frame.reset_index(), frame.reset_index()[::-1], read, read.iloc[:, ::-1]):
        with pytest.raises(ValueError, match=r"'row_0' seems to hold the states.*set_index"):
            chains.from_counts(table)


@pytest.mark.parametrize("normalize", ["index", "columns", "all"])
@pytest.mark.parametrize("labels", [list("abcd"), [200, 300, 400, 500]])
def test_a_rounded_margin_in_another_language_is_refused_after_a_file(labels, normalize):
    walk = np.random.default_rng(0).choice(labels, 400)
    table = pd.crosstab(
        walk[:-1], walk[1:], margins=True, margins_name="Gesamt", normalize=normalize
    )
    saved = pd.read_csv(io.StringIO(table.round(3).to_csv()), index_col=0)

    with pytest.raises(ValueError, match="'Gesamt' holds totals"):
        chains.from_counts(saved)
