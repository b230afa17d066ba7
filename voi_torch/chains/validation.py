"""Turn what users pass into checked ``Rows``. Errors name the entry and the way out."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from voi_torch.chains.names import States, by_state, is_instance, match, read_names
from voi_torch.chains.rows import DenseRows, Rows, SparseRows, row_starts
from voi_torch.chains.states import to_numpy
from voi_torch.chains.tables import Named, Table, frame_values, unwrap, with_names

MAX_STATES = 2**26
_NEGATIVE_SLACK = 1e-6
_SUM_SLACK = 1e-3
_ROUNDED_SUM_SLACK = 0.04


def as_float_tensor(data: Any, name: str) -> Tensor:
    """Return dense ``data`` as float32 if it has 32 bits or fewer of float, else as float64.

    The result may share memory with ``data``.
    """
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"{name} must be real, but has dtype {data.dtype}. Pass its .real.")
        narrow = data.is_floating_point() and data.dtype != torch.float64
        return data.detach().to(torch.float32 if narrow else torch.float64)
    if is_instance(data, "pandas", "DataFrame"):
        data = to_numpy(frame_values(data, name), name)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    dtype = _float_type(array.dtype, name)
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


class Chain(NamedTuple):
    """A checked square matrix, ``[B, n, n]``, with the shape of its batch and its states' names."""

    rows: Rows
    batch_shape: torch.Size
    states: States

    def matrix(self) -> Tensor | Named:
        """Return the rows as users get them: dense or sparse COO, with their names if any."""
        rows, n = self.rows, len(self.states)
        if not isinstance(rows, SparseRows):
            return with_names(rows.values.reshape(*self.batch_shape, n, n), self.states)
        indices = torch.stack((rows.row_indices, rows.indices)).long()
        coo = torch.sparse_coo_tensor(
            indices, rows.values, (n, n), device=rows.device, check_invariants=False
        )
        return with_names(coo.coalesce(), self.states)


def read_chain(transitions: Any) -> Chain:
    """Check a row-stochastic matrix and return a renormalised copy.

    Rounding is forgiven: an entry down to -1e-6 counts as zero, and a row may miss 1 by 0.001, or
    by as much as rounding its entries to two, three or four decimals explains (at most 0.04). A
    graph stands for the random walk on it. A state that a table lists only as a column gets
    its row from ``_fill_rows``.
    """
    table = unwrap(transitions)
    (rows, batch_shape, states), sums = _read(table, "The transition matrix")
    if table.are_links:
        return Chain(rows.walk(), batch_shape, states)
    if table.rowless is not None:
        rowless = torch.from_numpy(table.rowless).to(rows.device).view_as(sums)
        rows, sums = _fill_rows(rows, rowless), sums + rowless
    if (sums - 1).abs().max() > _SUM_SLACK:
        narrow = isinstance(table.matrix, Tensor) and table.matrix.dtype == torch.bfloat16
        _check_row_sums(Chain(rows, batch_shape, states), sums, 2**-7 if narrow else _SUM_SLACK)
    return Chain(rows.scale_rows(sums.reciprocal()), batch_shape, states)


def read_links(counts: Any, name: str = "The count matrix") -> Chain:
    """Check a matrix of counts or link weights. The result may share memory with the input."""
    return _read_links(unwrap(counts), name)


def read_counts(counts: Any, name: str = "The count matrix") -> Chain:
    """Return what ``read_links`` does, with no empty row. A graph's isolated node absorbs."""
    table = unwrap(counts)
    chain = _read_links(table, name)
    empty = chain.rows.row_sums() == 0
    fill = Rows.absorb if table.are_links else _fill_rows
    return chain._replace(rows=fill(chain.rows, empty))


def _fill_rows(rows: Rows, empty: Tensor) -> Rows:
    """Give the ``empty`` rows, ``[B, n]``, a total of 1. A state that something leads to absorbs.

    A state that was never seen must change nothing. So it leads to all the seen states equally,
    which keeps a uniform start uniform over them, and adds only an eigenvalue of 0. To keep sparse
    rows sparse, only the first unseen state does so directly, and the others lead to it.
    """
    if not empty.any():
        return rows
    unseen = empty & (
        rows.rmatmul(torch.ones_like(empty, dtype=rows.dtype)[..., None])[..., 0] == 0
    )
    if not unseen.any():
        return rows.absorb(empty)
    states, first = torch.arange(rows.shape[1], device=rows.device), unseen.int().argmax(1, True)
    shares = (~unseen & unseen.any(1, keepdim=True)).to(rows.dtype)
    shares /= shares.sum(1, keepdim=True).clamp(min=1)
    onward = empty & ~(unseen & (states == first))
    rows = rows.add_entries(torch.where(unseen, first, states), onward.to(rows.dtype))
    rows = rows.transpose().add_entries(first.expand_as(empty), shares).transpose()
    return rows.with_values(rows.values.contiguous())


def _read_links(table: Table, name: str) -> Chain:
    chain, sums = _read(table, name)
    empty = sums.sum(-1) == 0
    if empty.any():
        where = _member(int(empty.nonzero()[0]), chain.batch_shape)
        raise ValueError(f"{name}{where} is all zeros. Count some transitions first.")
    return chain


def read_transitions(transitions: Any) -> tuple[Rows, torch.Size]:
    """Return what ``read_chain`` does, without the names."""
    return read_chain(transitions)[:2]


def state_names(transitions: Any) -> States:
    """Return the states in the order that results list them: ``range(n)`` for a plain matrix."""
    return _read(unwrap(transitions), "The matrix")[0].states


def order_weights(weights: Any, states: States, name: str) -> Tensor:
    """Return weights ``[..., n]`` in the states' order. A DataFrame has a column for each state."""
    if is_instance(weights, "pandas", "DataFrame"):
        order = match(read_names(weights.columns, name), states, name, partial=True)
        return torch.nn.functional.pad(as_float_tensor(weights, name), (0, 1))[:, order]
    return as_float_tensor(by_state(weights, states, name, partial=True), name)


def read_weights(
    weights: Any,
    rows: Rows,
    batch_shape: torch.Size,
    name: str = "weights",
    states: States | None = None,
) -> Tensor:
    """Check one weight per state and return them as ``[B, n]``, summing to 1."""
    n = rows.shape[1]
    states = range(n) if states is None else states
    values = order_weights(weights, states, name).to(rows.device)
    if values.shape not in ((n,), (*batch_shape, n)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Pass one per state: {(*batch_shape, n)}."
        )
    bad = ~values.isfinite() | (values < -1e-9 * values.amax(-1, keepdim=True).abs())
    if bad.any():
        *member, state = bad.nonzero()[0].tolist()
        raise ValueError(
            f"{name}{[*member, states[state]]} is {values[*member, state]:g}. "
            "Pass finite values of at least 0."
        )
    values = values.double().clamp(min=0)
    total = values.sum(-1, keepdim=True)
    if (total == 0).any():
        raise ValueError(f"{name} is all zeros. Give some state a positive value.")
    return (values / total).to(rows.dtype).expand(*batch_shape, n).reshape(-1, n)


def _float_type(dtype: np.dtype[Any], name: str) -> type[np.floating[Any]]:
    if dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {dtype}. "
            "Pass a tensor, an array, nested lists of numbers or one sparse matrix."
        )
    return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64


def read_table(matrix: Any, name: str, square: bool = False) -> tuple[Rows, torch.Size]:
    """Return a dense ``[..., n, c]`` or sparse ``[n, c]`` table of reals, and its batch shape."""
    matrix = frame_values(matrix, name) if is_instance(matrix, "pandas", "DataFrame") else matrix
    sparse = scipy.sparse.issparse(matrix) or (
        isinstance(matrix, Tensor) and matrix.layout != torch.strided
    )
    matrix = matrix if sparse else as_float_tensor(matrix, name)
    _check_shape(tuple(matrix.shape), name, square)
    if not sparse:
        return DenseRows(matrix.reshape(-1, *matrix.shape[-2:])), matrix.shape[:-2]
    if matrix.ndim > 2:
        raise ValueError(
            f"{name} is sparse with shape {tuple(matrix.shape)}. "
            "Pass sparse matrices one at a time, or a dense batch."
        )
    return _read_sparse(matrix, name), torch.Size()


def _read(table: Table, name: str) -> tuple[Chain, Tensor]:
    """Return finite, non-negative, square rows, and their sums."""
    rows, batch_shape = read_table(table.matrix, name, square=True)
    states = range(rows.shape[1]) if table.states is None else table.states
    sums = rows.row_sums()
    lowest = float(rows.values.min()) if rows.n_entries else 0.0
    if not (lowest >= -_NEGATIVE_SLACK and sums.sum().isfinite()):
        raise ValueError(_describe_bad_entry(Chain(rows, batch_shape, states), name))
    if lowest < 0:
        rows = rows.with_values(rows.values.clamp(min=0))
        sums = rows.row_sums()
    if lowest <= 0 and isinstance(rows, SparseRows):
        rows = rows.without_zeros()
    return Chain(rows, batch_shape, states), sums


def _read_sparse(matrix: Any, name: str) -> SparseRows:
    n, c = matrix.shape
    if isinstance(matrix, Tensor):
        coo = matrix.detach().to_sparse_coo()
        coo = coo.to(as_float_tensor(torch.empty(0, dtype=coo.dtype), name).dtype).coalesce()
        if coo.dense_dim():
            raise ValueError(f"{name} is sparse along one axis only. Pass its .to_sparse(2).")
        row, column = coo.indices()
        return SparseRows(row_starts(row, n), column.clone(), coo.values(), c)
    # Cast first: duplicate entries of a narrow integer type would overflow as they are added.
    dtype = _float_type(matrix.dtype, name)
    csr = matrix if matrix.format == "csr" else matrix.astype(dtype, copy=False).tocsr()
    values = np.require(csr.data, dtype, ["C", "W"])
    csr = scipy.sparse.csr_array((values, csr.indices.copy(), csr.indptr.copy()), shape=(n, c))
    if not csr.has_canonical_format:
        csr.data = csr.data.copy()
        csr.sum_duplicates()
    return SparseRows(*map(torch.from_numpy, (csr.indptr, csr.indices, csr.data)), c)  # type: ignore[call-arg,arg-type]


def _check_shape(shape: tuple[int, ...], name: str, square: bool) -> None:
    if len(shape) < 2 and not square:
        raise ValueError(f"{name} has shape {shape}. Pass one row a state: [..., n, columns].")
    if square and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise ValueError(
            f"{name} must be square, [..., n, n], but has shape {shape}. Give every state a row "
            "and a column. For an MDP's [n, actions, n], use TabularMDP or StateAbstraction."
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty, with shape {shape}. Pass at least one state.")
    if shape[-2] > MAX_STATES:
        raise ValueError(
            f"{name} has {shape[-2]:,} states, past the limit of {MAX_STATES:,}. "
            "Renumber the states that occur."
        )


def _member(member: int, batch_shape: torch.Size) -> str:
    if not batch_shape:
        return ""
    return f" at batch index {[int(i) for i in np.unravel_index(member, batch_shape)]}"


def _describe_bad_entry(chain: Chain, name: str) -> str:
    rows, batch_shape, states = chain
    values = rows.values.flatten()
    bad = (~values.isfinite() | (values < -_NEGATIVE_SLACK)).nonzero()
    if not len(bad):
        return f"{name} has a sum that overflows {rows.dtype}. Scale it down."
    entry = int(bad[0])
    if isinstance(rows, SparseRows):
        member, row, column = 0, int(rows.row_indices[entry]), int(rows.indices[entry])
    else:
        member, row, column = (int(i) for i in np.unravel_index(entry, rows.shape))
    value, at = float(values[entry]), (states[row], states[column])
    where = f"{name}{_member(member, batch_shape)} has"
    if np.isnan(value):
        return (
            f"{where} NaN at entry {at}. Write 0 for no transition. If you divided a row of zero "
            "counts by its sum, pass the counts themselves to aggregate, with counts=True."
        )
    kind = "a negative" if value < 0 else "an infinite"
    return (
        f"{where} {kind} entry {at}: {value:g}. Entries must be finite and at "
        "least 0. For a rate matrix Q, pass the matrix exponential of Q times the time step."
    )


def rounding_slack(rows: Rows, least: float = _SUM_SLACK) -> Tensor:
    """Return how far each row's sum may miss 1 by rounding alone, ``[B, n]``."""
    n_positive = rows.sum_rows((rows.values > 0).to(rows.dtype))
    slack = torch.full_like(n_positive, least)
    for decimals in (2, 3, 4):
        scaled = rows.values * 10**decimals
        rounded = rows.sum_rows(((scaled - scaled.round()).abs() > 1e-3).to(rows.dtype)) == 0
        explained = (0.499 * 10**-decimals * n_positive).clamp(max=_ROUNDED_SUM_SLACK)
        slack = slack.maximum(explained * rounded)
    return slack


def _check_row_sums(chain: Chain, sums: Tensor, least: float) -> None:
    rows, batch_shape, states = chain
    bad = ((sums - 1).abs() > rounding_slack(rows, least)).nonzero()
    if not len(bad):
        return
    member, row = bad[0].tolist()
    columns = rows.rmatmul(torch.ones_like(sums).unsqueeze(-1))[member]
    if (columns - 1).abs().max() <= 0.02:
        way_out = "Its columns sum to 1: transpose it, so that each row is a 'from' state."
    elif sums[member, row] == 0:
        way_out = "Put a 1 on its diagonal if the state absorbs, or pass counts=True to aggregate."
    else:
        way_out = "Correct it. For counts, pass counts=True to aggregate or use chains.from_counts."
    raise ValueError(
        f"The transition matrix{_member(member, batch_shape)} is not stochastic: "
        f"row {states[row]!r} sums to {sums[member, row]:.6g}, not 1. {way_out}"
    )
