"""Tell a DataFrame's states from what else it may hold: totals, row labels and second spellings.

A column that matches no row is an absorbing state, so any of these would pass for one.
"""

import math
import re
from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.sparse as sp

from voi_torch._runtime import warn
from voi_torch.chains.names import States, is_numbered, read_names, tidied

_WORDS_FOR_TOTALS = re.compile(r"(over)?all|(total|sum|margin|marginal|mean|average)s?")
#: How far a printed total may be from the sum of the rounded entries, relative to the largest.
_ROUNDING = 0.03


def read_axes(frame: Any, values: np.ndarray | sp.coo_array) -> tuple[States, States]:
    """Return the states of the rows and of the columns, with one spelling for each."""
    rows, columns = read_names(frame.index, "the rows"), read_names(frame.columns, "the columns")
    if not (rows and columns):
        return rows, columns
    if set(rows) != set(columns):
        if frame.index.names == [None]:
            _refuse_row_labels(frame, rows, columns)
        rows, columns = _respell(rows, columns)
    if len(rows) == len(columns) and set(rows) != set(columns):
        # Where the user named one axis only, pandas numbered the other.
        if is_numbered(frame.columns):
            columns = rows
        elif is_numbered(frame.index):
            rows = columns
    tabulated = None not in (*frame.index.names, *frame.columns.names)
    _refuse_totals(values, rows, columns, tabulated)
    _check_overlap(rows, columns)
    return rows, columns


def _parsed(label: Hashable) -> Any:
    """Return a label as it reads in a file: a number, or else text with no spaces around it."""
    text = tidied(str(label))
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]\d+)?", text) else text


def _respell(rows: States, columns: States) -> tuple[States, States]:
    """Match the rows and columns whose labels differ only in type or in the spaces around them."""
    shared = set(rows) & set(columns)
    left = [[label for label in axis if label not in shared] for axis in (rows, columns)]
    if {*map(_parsed, left[0])}.isdisjoint(map(_parsed, left[1])):
        return rows, columns
    # ``read_csv`` parses the index but not the header. The parsed label is the one that was meant.
    meant = {_parsed(x): x for x in (*columns, *rows) if not isinstance(x, str)}
    numbered = any(not isinstance(key, str) for key in meant)

    def respelled(label: Hashable) -> Hashable:
        if not isinstance(label, str):
            return label
        return meant.get(key := _parsed(label), key if numbered else tidied(label))

    return (
        read_names(map(respelled, rows), "the rows"),
        read_names(map(respelled, columns), "the columns"),
    )


def _refuse_row_labels(frame: Any, rows: States, columns: States) -> None:
    """Catch the column of numbered states that ``reset_index`` or ``read_csv`` leaves behind."""
    header = {*map(_parsed, columns)}
    others = header - {*map(_parsed, rows)}
    from_file = all(isinstance(label, str) for label in columns)
    for i, label in enumerate(columns if from_file else columns[:1]):
        if isinstance(key := _parsed(label), str) and key in others:
            entries = set(frame.iloc[:, i].tolist())
            if len(entries) == len(rows) > 1 and 2 * len(entries & header) >= len(rows):
                raise ValueError(
                    f"The table's column {label!r} seems to hold the states of the rows. Call "
                    f"set_index({label!r}), or pass index_col to read_csv. If it is a state, give "
                    "the index a name with rename_axis."
                )


def _check_overlap(rows: States, columns: States) -> None:
    """Question rows and columns that mostly name different states, or the same ones differently."""
    shared = set(rows) & set(columns)
    way_out = "If they do differ, reindex both axes to all the states."
    unmatched = {_letters(label): label for label in rows if label not in shared}
    for label in columns:
        if label not in shared and _letters(label) in unmatched:
            raise ValueError(
                f"The row {unmatched[_letters(label)]!r} and the column {label!r} differ only in "
                f"case, spaces or quotes. Spell them alike. {way_out}"
            )
    if 2 * len(shared) >= min(len(rows), len(columns)):
        return
    row, column = (next(x for x in axis if x not in shared) for axis in (rows, columns))
    axes = f"The rows ({row!r}, ...) and the columns ({column!r}, ...)"
    if not shared:
        raise ValueError(f"{axes} share no state. Give both the same labels. {way_out}")
    warn(
        f"{axes} share only {len(shared)} of their states, and the other columns are read as "
        f"absorbing. Check the spelling of both. {way_out}"
    )


def _letters(label: Hashable) -> str:
    return re.sub(r"""[\s_'"\u200b\ufeff]""", "", str(label)).casefold()


def _refuse_totals(values: Any, rows: States, columns: States, tabulated: bool) -> None:
    """Catch margins. A state may have any label, so the entries must bear the suspicion out.

    Args:
        tabulated: Both axes have names, as they do after ``crosstab`` and ``pivot_table``.
    """
    if not np.isfinite(values.sum()):  # Such entries get an error of their own.
        return
    sides = (values, rows, columns), (values.T, columns, rows)
    found = [labels[i] for table, labels, across in sides for i in _sums(table, labels, across)]
    if not (found or sp.issparse(values)) and min(values.shape) > 1:
        if rows[-1] == columns[-1]:
            both = tabulated and _summarises_both(values, rows, columns)
            found = [rows[-1]] if both else []
        else:
            found = [side[1][-1] for side in sides if _averages(*side, tabulated)]
    if found:
        raise ValueError(
            f"The table's {found[0]!r} holds totals or means, not a state. Drop it, or build the "
            "table without margins. If it is a state, pass chains.Named(matrix, states)."
        )


def _means_total(label: Hashable) -> bool:
    if not isinstance(label, str | tuple):
        return False
    return any(map(_WORDS_FOR_TOTALS.fullmatch, re.findall("[a-z]+", str(label).lower())))


def _looks_added(labels: States) -> bool:
    """Say whether the last label is a word for totals, or the only one out of sorted order."""
    parsed: list[Any] = [_parsed(label) if isinstance(label, str) else label for label in labels]
    *others, last = parsed
    try:
        if others != sorted(others):
            return _means_total(last)
        return _means_total(last) or last < others[-1]
    except TypeError:  # Text among numbers.
        return isinstance(last, str)


def _sums(table: Any, labels: States, across: States) -> list[int]:
    """Return the rows that are the sum of the others, beyond coincidence."""
    found = []
    for i, label in enumerate(labels):
        if not ((named := _means_total(label)) or i in (0, len(labels) - 1)):
            continue
        # The corner of two margins is often left blank.
        kept = [j for j, other in enumerate(across) if not named or other != label]
        line = (table.tocsr()[[i]].toarray()[0] if sp.issparse(table) else table[i])[kept]
        if not line.any():
            continue
        error = np.abs(table.sum(axis=0)[kept] - 2 * line).max() / np.abs(line).max()
        # Under any other label, a row of halves or a copy of the only other row proves nothing.
        varied = isinstance(label, str | tuple) and len(labels) > 2 and len(np.unique(line)) > 2
        added = varied and i > 0 and _looks_added(labels)
        if error <= (_ROUNDING if named or added else 1e-5 if varied else -1):
            found.append(i)
    return found


def _within(table: np.ndarray) -> bool:
    """Say whether the last row lies within the others, and is filled wherever they are."""
    line, others = table[-1], table[:-1]
    slack = 1e-6 * np.abs(line)
    inside = (others.min(0) <= line + slack) & (line - slack <= others.max(0))
    return bool(inside.all() and ((line > 0) | (others.max(0) < _ROUNDING)).all())


def _summarises_both(values: np.ndarray, rows: States, columns: States) -> bool:
    """Recognise the last row and column as the sums, or else the means, of the others."""
    sides = values, values.T
    if min(values.shape) > 2 and all(np.allclose(x[-1], x[:-1].sum(0), atol=0) for x in sides):
        return isinstance(rows[-1], str | tuple)
    normalised = np.allclose(values.sum(1), 1, atol=_ROUNDING) or np.isclose(values.sum(), 1)
    if normalised or not all(map(_within, sides)):
        return False
    with np.errstate(invalid="ignore"):  # Empty cells are left out of a mean, and then set to 0.
        means = [x[:-1, :-1].sum(0) / (x[:-1, :-1] > 0).sum(0) for x in sides]
    plain = all(np.allclose(x[-1, :-1], mean) for x, mean in zip(sides, means, strict=True))
    added = _looks_added(rows) and _looks_added(columns)
    fractional = (values % 1).any() and np.ptp(values) > 0
    return sum(map(bool, (plain, added, fractional))) >= 2  # Any one alone may be chance.


def _averages(table: np.ndarray, labels: States, across: States, tabulated: bool) -> bool:
    """Recognise the one margin of a normalised table: a weighted mean of the other rows."""
    label, line = labels[-1], table[-1]
    if label in across or not isinstance(label, str | tuple) or not _within(table):
        return False
    if not np.allclose(table.sum(1), line.sum(), rtol=_ROUNDING, atol=0):
        return False
    if _looks_added(labels) or not tabulated:
        return _looks_added(labels)
    # It may be a state where journeys start. But a margin's weights turn the rows back into whole
    # counts, whose total is a small multiple of the margin's own denominator.
    weights = np.linalg.lstsq(table[:-1].T, line)[0]
    total = math.lcm(*(Fraction(x).limit_denominator(10**7).denominator for x in line / line.sum()))
    if weights.min() <= 0 or total > 10**7:
        return False
    counts = total * weights[:, None] * table[:-1] / line.sum()
    return any(np.allclose(k * counts, (k * counts).round(), 0, 1e-5) for k in range(1, 17))
