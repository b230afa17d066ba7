"""One operator over dense, batched and sparse matrices.

Every ``Rows`` has the shape ``[B, n, c]``. ``values`` holds the stored entries, so an entrywise
formula is written once: build it from ``values`` and ``by_row``, and reduce it with ``sum_rows``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from itertools import pairwise
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from voi_torch.chains.memory import room, zeros
from voi_torch.chains.scatter import batch_slots


class Rows(ABC):
    """A batch of matrices, ``[B, n, c]``, known only through products and entrywise maps."""

    values: Tensor
    shape: tuple[int, int, int]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def n_entries(self) -> int:
        """Stored entries per member of the batch."""
        return self.values.numel() // self.shape[0]

    @abstractmethod
    def with_values(self, values: Tensor) -> Self:
        """Return the same pattern with other entries."""

    @abstractmethod
    def to_device(self, device: torch.device) -> Self: ...

    @abstractmethod
    def transpose(self) -> Self:
        """Return the transposed matrices, ``[B, c, n]``."""

    @abstractmethod
    def matmul(self, x: Tensor) -> Tensor:
        """Multiply by ``x``, ``[B, c, k]``, giving ``[B, n, k]``."""

    @abstractmethod
    def by_row(self, x: Tensor) -> Tensor:
        """Spread one number per row, ``[B, n]``, so that it broadcasts against ``values``."""

    @abstractmethod
    def by_column(self, x: Tensor) -> Tensor:
        """Spread one number per column, ``[B, c]``, likewise."""

    @abstractmethod
    def pick(self, table: Tensor, choice: Tensor) -> Tensor:
        """Give each entry ``table[column, choice[row]]``, for ``[B, c, k]`` and ``[B, n]``."""

    @abstractmethod
    def sum_rows(self, entries: Tensor) -> Tensor:
        """Add up a tensor shaped like ``values`` along each row, giving ``[B, n]``."""

    @abstractmethod
    def column_maxima(self, weights: Tensor) -> Tensor:
        """Return each column's largest entry, ``[B, c]``, with the rows scaled by ``weights``."""

    @abstractmethod
    def smallest(self) -> Tensor:
        """Return each member's smallest positive entry, ``[B]``."""

    @abstractmethod
    def to_sparse(self) -> SparseRows:
        """Return the same matrices in sparse form."""

    def without_zeros(self) -> SparseRows:
        """Return the same matrices in sparse form, with no zero stored."""
        return self.to_sparse()

    @abstractmethod
    def group_sums(self, labels: Tensor, weights: Tensor, n_groups: int) -> Tensor:
        """Add up the weighted rows of each group, giving ``[B, c, n_groups]``."""

    @abstractmethod
    def _take(self, members: Tensor) -> Self: ...

    @abstractmethod
    def diagonal(self) -> Tensor:
        """Return the diagonals of square matrices, ``[B, n]``."""

    @abstractmethod
    def cap_diagonal(self, caps: Tensor) -> Self:
        """Return square matrices whose diagonals are at most ``caps``, ``[B, n]``."""

    @abstractmethod
    def add_entries(self, columns: Tensor, amounts: Tensor) -> Self:
        """Add an amount to one column of each row. Both are ``[B, n]``."""

    @abstractmethod
    def reorder(self, order: np.ndarray) -> Self:
        """Return the rows at these places, the same for every member."""

    @abstractmethod
    def to_scipy(self) -> scipy.sparse.csr_array:
        """Return a CPU copy with no stored zeros. A batch becomes one block-diagonal matrix."""

    def rmatmul(self, y: Tensor) -> Tensor:
        """Multiply the transpose by ``y``, ``[B, n, k]``, giving ``[B, c, k]``."""
        return self.transpose().matmul(y)

    def select(self, members: Tensor) -> Self:
        """Return these members of the batch, whose indices are distinct and in order."""
        return self if len(members) == self.shape[0] else self._take(members)

    def row_sums(self) -> Tensor:
        return self.sum_rows(self.values)

    def sums_of(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Add up an entrywise function, which must keep 0 at 0, along each row."""
        return self.sum_rows(function(self.values))

    def scale_rows(self, scale: Tensor) -> Self:
        out = None if scale.requires_grad else room(self.values)
        return self.with_values(torch.mul(self.values, self.by_row(scale), out=out))

    def are_multiples(self, unit: Tensor) -> Tensor:
        """Say whether each member holds only whole multiples of its ``unit``, ``[B]``."""
        ratios = self.scale_rows(unit.reciprocal().unsqueeze(1).expand(self.shape[:2])).values
        # Beside a tiny unit, anything is a multiple to within rounding.
        telling = self.sum_rows(ratios).sum(1) < 1e4 * self.n_entries
        errors = torch.threshold_(ratios.add_(0.01).frac_(), 0.02, 0)
        return telling & (self.sum_rows(errors).sum(1) == 0)

    def add_diagonal(self, amounts: Tensor) -> Self:
        return self.add_entries(
            torch.arange(self.shape[1], device=self.device).expand_as(amounts), amounts
        )

    def absorb(self, marked: Tensor) -> Self:
        """Put a 1 on the diagonal of the empty rows that ``marked``, ``[B, n]``, picks out."""
        return self.add_diagonal(marked.to(self.dtype)) if marked.any() else self

    def walk(self) -> Self:
        """Return the chain that follows these counts or links. A state with none absorbs."""
        sums = self.row_sums()
        return self.scale_rows(sums.reciprocal().where(sums > 0, 0)).absorb(sums == 0)

    def to(self, dtype: torch.dtype) -> Self:
        if dtype == self.dtype:
            return self
        out = room(self.values, dtype=dtype)
        return self.with_values(self.values.to(dtype) if out is None else out.copy_(self.values))


class DenseRows(Rows):
    """Rows stored as one ``[B, n, c]`` tensor."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.shape = (values.shape[0], values.shape[1], values.shape[2])

    def with_values(self, values: Tensor) -> Self:
        return type(self)(values)

    def to_device(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device))

    def transpose(self) -> Self:
        return type(self)(self.values.mT)

    def matmul(self, x: Tensor) -> Tensor:
        if x.shape[-1] < 16 <= self.shape[1]:
            # BLAS is up to three times faster with the narrow factor on the left.
            return torch.bmm(x.mT, self.values.mT).mT.contiguous()
        out = None if self.values.requires_grad else room(x, *self.shape[:2], x.shape[-1])
        return torch.bmm(self.values, x, out=out)

    def by_row(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-1)

    def by_column(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1)

    def pick(self, table: Tensor, choice: Tensor) -> Tensor:
        return table.gather(2, choice.unsqueeze(1).expand(-1, self.shape[2], -1)).mT

    def sum_rows(self, entries: Tensor) -> Tensor:
        return entries.sum(-1)

    def sums_of(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([function(x).sum(-1) for x in self.values.split(self._slice, 1)], 1)

    def column_maxima(self, weights: Tensor) -> Tensor:
        parts = (x.split(self._slice, 1) for x in (self.values, self.by_row(weights)))
        return reduce(torch.maximum, ((x * y).amax(1) for x, y in zip(*parts, strict=True)))

    @property
    def _slice(self) -> int:
        """How many rows to work on at a time, so that copies stay in the CPU's cache."""
        batch, n, c = self.shape
        return max(1, 2**17 // (batch * c)) if self.values.is_cpu else -(-n // 4)

    def smallest(self) -> Tensor:
        parts = self.values.split(self._slice, 1)
        return reduce(torch.minimum, (torch.threshold(x, 0, torch.inf).amin((1, 2)) for x in parts))

    def group_sums(self, labels: Tensor, weights: Tensor, n_groups: int) -> Tensor:
        batch, n, c = self.shape
        if n * c < 2**19 or c < 128 or not self.values.is_cpu:
            return self.rmatmul(membership(labels, weights, n_groups))
        # Long rows are added up several times faster than they are multiplied.
        slots, states = batch_slots(labels, n_groups).sort(stable=True)
        indptr = row_starts(slots, batch * n_groups)
        members = SparseRows(indptr, states, weights.flatten()[states], n, batch)
        return members.matmul(self.values).mT.contiguous()

    def diagonal(self) -> Tensor:
        return self.values.diagonal(dim1=1, dim2=2)

    def cap_diagonal(self, caps: Tensor) -> Self:
        values = self.values.clone()
        values.diagonal(dim1=1, dim2=2).clamp_(max=caps)
        return type(self)(values)

    def add_entries(self, columns: Tensor, amounts: Tensor) -> Self:
        entries = self.values.gather(2, columns[..., None]) + amounts[..., None]
        return type(self)(self.values.scatter(2, columns[..., None], entries))

    def reorder(self, order: np.ndarray) -> Self:
        return type(self)(self.values[:, torch.from_numpy(order).to(self.device)])

    def _take(self, members: Tensor) -> Self:
        return type(self)(self.values[members])

    def to_sparse(self) -> SparseRows:
        batch, n, c = self.shape
        row, column = self.values.flatten(0, 1).nonzero(as_tuple=True)
        values = self.values.flatten(0, 1)[row, column]
        return SparseRows(row_starts(row, batch * n), column + row // n * c, values, c, batch)

    def compact(self, most_filled: float) -> Rows:
        """Return a large matrix as sparse if, in about 64 of its rows, few entries are filled."""
        if self.n_entries < 2**16 or self.device.type != "cpu":
            return self
        sample = self.values[:, :: max(1, self.shape[1] // 64)]
        return self.to_sparse() if sample.count_nonzero() < most_filled * sample.numel() else self

    def to_scipy(self) -> scipy.sparse.csr_array:
        return self.to_sparse().to_scipy()


class SparseRows(Rows):
    """Rows stored as the three arrays of a CSR matrix. A batch is one block-diagonal matrix."""

    def __init__(
        self, indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, batch: int = 1
    ) -> None:
        small = max(len(values), len(indptr), batch * n_columns) < 2**31
        index_type = torch.int32 if small else torch.int64
        self.indptr, self.indices = indptr.to(index_type), indices.to(index_type)
        self.values = values
        self.shape = (batch, (len(indptr) - 1) // batch, n_columns)
        self._flipped: Self | None = None

    @cached_property
    def row_indices(self) -> Tensor:
        """The row of every stored entry."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))

    def with_values(self, values: Tensor) -> Self:
        rows = type(self)(self.indptr, self.indices, values, self.shape[2], self.shape[0])
        # What was worked out from the pattern alone still holds.
        vars(rows).update({k: v for k, v in vars(self).items() if k in ("row_indices", "_loops")})
        return rows

    def to_device(self, device: torch.device) -> Self:
        if device == self.device:
            return self
        indptr, indices, values = (x.to(device) for x in (self.indptr, self.indices, self.values))
        return type(self)(indptr, indices, values, self.shape[2], self.shape[0])

    def transpose(self) -> Self:
        if self._flipped is None:
            batch, n, c = self.shape
            if self.device.type == "cpu" and not self.values.requires_grad:
                # SciPy's counting sort is four times faster than sorting the indices.
                matrix = self._scipy_view().tocsc()
                indptr, indices, values = map(
                    torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)
                )
            else:
                columns, order = self.indices.sort(stable=True)
                indptr = row_starts(columns, batch * c)
                indices, values = self.row_indices[order], self.values[order]
            self._flipped = type(self)(indptr, indices, values, n, batch)
        return self._flipped

    def matmul(self, x: Tensor) -> Tensor:
        table, (batch, n, _), k = x.flatten(0, 1).contiguous(), self.shape, x.shape[-1]
        out = None if self.values.requires_grad else room(table, batch * n, k)
        if out is None:
            return _product(self.indptr, self.indices, self.values, table).view(batch, n, k)
        for rows, entries in self.blocks(2**17 // k):
            indptr = self.indptr[rows.start : rows.stop + 1] - entries.start
            out[rows] = _product(indptr, self.indices[entries], self.values[entries], table)
        return out.view(batch, n, k)

    def blocks(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Yield the rows of the whole batch, about ``size`` at a time, and their entries."""
        n_rows = len(self.indptr) - 1
        firsts = [*range(0, n_rows, max(size, 1)), n_rows]
        for rows, entries in zip(
            pairwise(firsts), pairwise(self.indptr[firsts].tolist()), strict=True
        ):
            yield slice(*rows), slice(*entries)

    def by_row(self, x: Tensor) -> Tensor:
        return torch.index_select(x.flatten(), 0, self.row_indices, out=room(x, len(self.values)))

    def by_column(self, x: Tensor) -> Tensor:
        return torch.index_select(x.flatten(), 0, self.indices, out=room(x, len(self.values)))

    def pick(self, table: Tensor, choice: Tensor) -> Tensor:
        cells = self.by_row(choice).add_(self.indices, alpha=table.shape[2])
        return table.flatten().index_select(0, cells)

    def sum_rows(self, entries: Tensor) -> Tensor:
        sums = torch.segment_reduce(entries, "sum", offsets=self.indptr, unsafe=True)
        return sums.view(self.shape[:2])

    @cached_property
    def _row_sums(self) -> Tensor:
        return self.sum_rows(self.values)

    def row_sums(self) -> Tensor:
        return self._row_sums.clone()

    def column_maxima(self, weights: Tensor) -> Tensor:
        flipped = self.transpose()
        entries = weights.flatten().index_select(0, flipped.indices).mul_(flipped.values)
        maxima = torch.segment_reduce(
            entries, "max", offsets=flipped.indptr, unsafe=True, initial=0
        )
        return maxima.view(flipped.shape[:2])

    def smallest(self) -> Tensor:
        members = self.values.tensor_split(self.indptr[:: self.shape[1]].tolist()[1:-1])
        return torch.stack([x.amin() if x.amin() > 0 else x[x > 0].amin() for x in members])

    def to_sparse(self) -> SparseRows:
        return self

    def without_zeros(self) -> SparseRows:
        (batch, n, c), kept = self.shape, self.values.nonzero().squeeze(1)
        indptr = row_starts(self.row_indices[kept], batch * n)
        return SparseRows(indptr, self.indices[kept], self.values[kept], c, batch)

    def group_sums(self, labels: Tensor, weights: Tensor, n_groups: int) -> Tensor:
        batch, _, c = self.shape
        if self.dtype == torch.float32 or self.device.type != "cpu":
            return self.rmatmul(membership(labels, weights, n_groups))
        # float64 has no fast product on the CPU. On CUDA a scatter would not be repeatable.
        cells = self.by_row(labels).add_(self.indices, alpha=n_groups)
        sums = zeros(self.values, batch * c * n_groups)
        sums.scatter_add_(0, cells, self.by_row(weights).mul_(self.values))
        return sums.view(batch, c, n_groups)

    @cached_property
    def _loops(self) -> Tensor:
        return (self.row_indices == self.indices).nonzero().squeeze(1)

    def diagonal(self) -> Tensor:
        diagonal = self.values.new_zeros(self.shape[:2])
        diagonal.view(-1)[self.indices[self._loops]] = self.values[self._loops]
        return diagonal

    def cap_diagonal(self, caps: Tensor) -> Self:
        loops = self._loops
        capped = self.values[loops].minimum(caps.flatten()[self.indices[loops]])
        return self.with_values(
            torch.index_copy(self.values, 0, loops, capped, out=room(self.values))
        )

    def add_entries(self, columns: Tensor, amounts: Tensor) -> Self:
        batch, n, c = self.shape
        indptr = torch.arange(batch * n + 1, device=self.device)
        extra = SparseRows(indptr, batch_slots(columns, c), amounts.flatten(), c, batch)
        return self._from_scipy(self._scipy_view() + extra._scipy_view())

    def reorder(self, order: np.ndarray) -> Self:
        batch, n, _ = self.shape
        return self._from_scipy(self._scipy_view()[(np.arange(batch)[:, None] * n + order).ravel()])

    def _from_scipy(self, matrix: scipy.sparse.csr_array) -> Self:
        matrix.sort_indices()
        indptr, indices, values = (
            torch.from_numpy(x).to(self.device)
            for x in (matrix.indptr, matrix.indices, matrix.data)
        )
        return type(self)(indptr, indices, values, self.shape[2], self.shape[0])

    def _take(self, members: Tensor) -> Self:
        _, n, c = self.shape
        lengths = self.indptr.diff().view(-1, n)[members]
        indptr = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        place = torch.repeat_interleave(lengths.sum(1))
        entries = torch.arange(len(place), device=self.device)
        entries += (self.indptr[members * n] - indptr[:-1:n])[place]
        indices = self.indices[entries] % c + place * c
        return type(self)(indptr, indices, self.values[entries], c, len(members))

    def to_scipy(self) -> scipy.sparse.csr_array:
        matrix = self._scipy_view().copy()
        matrix.eliminate_zeros()
        return matrix

    def _scipy_view(self) -> scipy.sparse.csr_array:
        batch, n, c = self.shape
        arrays = tuple(x.cpu().numpy() for x in (self.values, self.indices, self.indptr))
        return scipy.sparse.csr_array(arrays, shape=(batch * n, batch * c))


def _product(indptr: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    # embedding_bag is several times faster than a CSR product, and repeatable on CUDA.
    return embedding_bag(
        indices, table, indptr, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def row_starts(sorted_rows: Tensor, n_rows: int) -> Tensor:
    """Return the CSR ``indptr`` of entries whose rows are listed in order."""
    rows = torch.arange(n_rows + 1, dtype=sorted_rows.dtype, device=sorted_rows.device)
    return torch.searchsorted(sorted_rows.contiguous(), rows)


def membership(labels: Tensor, weights: Tensor, n_groups: int) -> Tensor:
    """Return ``[..., n, n_groups]`` with each state's weight in its group's column."""
    table = zeros(weights, *labels.shape, n_groups)
    return table.scatter_(-1, labels.unsqueeze(-1), weights.unsqueeze(-1))
