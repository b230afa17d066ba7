"""Matrices whose states have names: ``Named``, DataFrames and NetworkX graphs."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from voi_torch.chains.frames import read_axes
from voi_torch.chains.names import States, is_instance, is_named, places, read_names
from voi_torch.chains.states import to_numpy


@dataclass(frozen=True, eq=False)
class Named:
    """A matrix with the names of its states, which can stand wherever a chain can.

    Attributes:
        matrix: Probabilities or counts, ``[..., n, n]``, dense or sparse.
        states: The ``n`` names, in the order of both the rows and the columns.
    """

    matrix: Any
    states: States

    def __post_init__(self) -> None:
        object.__setattr__(self, "states", read_names(self.states, "states"))
        shape = tuple(np.shape(self.matrix))
        if shape[-2:] != (len(self.states),) * 2:
            raise ValueError(
                f"The matrix has shape {shape}, but there are {len(self.states)} names. "
                "Pass a row and a column for each."
            )


def with_names(matrix: Tensor, states: States) -> Tensor | Named:
    return Named(matrix, states) if is_named(states) else matrix


class Table(NamedTuple):
    """A matrix, not yet checked, whose rows and columns are in the same order.

    Attributes:
        states: ``None`` for a plain matrix.
        rowless: Marks the states that had no row, ``[..., n]``.
        are_links: The entries weigh a graph's edges, and need not add up to 1.
    """

    matrix: Any
    states: States | None = None
    rowless: np.ndarray | None = None
    are_links: bool = False


def unwrap(data: Any) -> Table:
    """Separate a matrix from its names. States are in the order of the rows, then the columns."""
    if isinstance(data, Named):
        return Table(data.matrix, data.states)
    if is_instance(data, "pandas", "DataFrame"):
        return _from_frame(data)
    if is_instance(data, "networkx", "Graph"):
        links = sys.modules["networkx"].to_scipy_sparse_array(data) if len(data) else np.eye(0)
        return Table(links, read_names(data, "the graph's nodes"), are_links=True)
    if isinstance(data, list | tuple) and data and _has_names(data[0]):
        return _stack([unwrap(member) for member in data])
    return Table(data)


def frame_values(frame: Any, name: str) -> np.ndarray | sp.coo_array:
    """Return a DataFrame's numbers, with NaN for missing ones. Sparse columns stay sparse."""
    kinds = set(frame.dtypes)
    if wrong := [column for column, kind in frame.dtypes.items() if kind.kind not in "biufO"]:
        raise _not_numbers(name, wrong[0])
    if kinds and all(getattr(kind, "fill_value", None) == 0 for kind in kinds):
        return sp.coo_array(frame.sparse.to_coo())
    narrow = all(kind.kind == "f" and getattr(kind, "itemsize", 8) <= 4 for kind in kinds)
    for column, values in frame.items() if any(kind.kind == "O" for kind in kinds) else ():
        if any(isinstance(value, str) for value in values):
            raise _not_numbers(name, column)
    return frame.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)


def _not_numbers(name: str, column: Any) -> TypeError:
    return TypeError(
        f"{name} must hold real numbers, but its column {column!r} does not. If that column names "
        "the rows, call set_index. For a table of journeys, use chains.count_transitions."
    )


def _has_names(data: Any) -> bool:
    kinds = (("pandas", "DataFrame"), ("networkx", "Graph"))
    return isinstance(data, Named) or any(is_instance(data, *kind) for kind in kinds)


def _from_frame(frame: Any) -> Table:
    values = frame_values(frame, "The table")
    rows, columns = read_axes(frame, values)
    if rows == columns:
        return Table(values, rows)
    states = read_names(dict.fromkeys([*rows, *columns]), "the table")
    matrix = _spread(values, np.arange(len(rows)), places(columns, states), len(states))
    return Table(matrix, states, np.arange(len(states)) >= len(rows))


def _spread(values: Any, rows: np.ndarray, columns: np.ndarray, n: int) -> Any:
    """Place a block in an ``[n, n]`` matrix, which is sparse if the block fills little of it."""
    if sp.issparse(values) or n * n > 4 * values.size:
        block = sp.coo_array(values)
        return sp.coo_array((block.data, (rows[block.row], columns[block.col])), shape=(n, n))
    matrix = np.zeros((n, n), values.dtype)
    matrix[np.ix_(rows, columns)] = values
    return matrix


def _stack(tables: list[Table]) -> Table:
    """Make a dense batch over the states of all its members."""
    if any(t.states is None or t.are_links or np.ndim(t.matrix) != 2 for t in tables):
        raise ValueError("Make a batch of DataFrames or of Named matrices. Pass graphs one by one.")
    states = read_names(dict.fromkeys(*(t.states or ()) for t in tables), "the batch")
    blocks, n = [to_numpy(table.matrix, "The table") for table in tables], len(states)
    batch = np.zeros((len(tables), n, n), np.result_type(*{block.dtype for block in blocks}))
    rowless = np.ones((len(tables), n), dtype=bool)
    for i, (table, block) in enumerate(zip(tables, blocks, strict=True)):
        at = places(table.states or (), states)
        batch[i][np.ix_(at, at)] = block
        rowless[i, at] = False if table.rowless is None else table.rowless
    return Table(batch, states, rowless)
