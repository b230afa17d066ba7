"""Nearly completely decomposable chains (Definition 3.12 and Proposition 3.6)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.names import read_labels
from voi_torch.chains.rows import DenseRows, Rows, SparseRows, membership
from voi_torch.chains.scatter import add_up
from voi_torch.chains.states import read_count, read_states
from voi_torch.chains.stationary import long_run
from voi_torch.chains.validation import read_chain

_MAX_GENERATED_STATES = 2**14


class Courtois(NamedTuple):
    """Courtois's three estimates, or one number about each.

    Attributes:
        phi: The chain between the blocks, ``[..., m, m]``.
        alpha: Its stationary distribution, ``[..., m]``.
        stationary: The stationary distribution of the states, ``[..., n]``.
    """

    phi: Tensor
    alpha: Tensor
    stationary: Tensor


def nearly_decomposable(
    sizes: Sequence[int], coupling: float, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return a random float64 chain ``Π* + εC`` on the CPU, ``[n, n]``, and its blocks ``[n]``.

    Rows are Dirichlet(1) inside and outside their block. Each leaves its block with a probability
    between ``ε / 2`` and ``ε``, and one with exactly ``ε``. A seed fixes ``Π*`` and ``C``.

    Args:
        sizes: The number of states in each of at least two blocks.
        coupling: ``ε``, from 0 to 1.
        seed: Global random state is never used.
    """
    sizes = [read_count(size, "Each block size", 1) for size in sizes]
    n = read_count(sum(sizes), "The number of states", 1, _MAX_GENERATED_STATES)
    read_count(len(sizes), "The number of blocks", 2)
    if not 0 <= coupling <= 1:
        raise ValueError(f"coupling is a probability, from 0 to 1, but is {coupling}.")
    generator = np.random.default_rng(seed)
    labels = np.arange(len(sizes)).repeat(sizes)
    draws, leaving = generator.exponential(size=(n, n)), generator.uniform(0.5, 1, (n, 1))
    leaving = coupling * (leaving / leaving.max())
    inside = draws * (labels[:, None] == labels)
    draws -= inside
    inside *= (1 - leaving) / inside.sum(1, keepdims=True)
    inside += draws * (leaving / draws.sum(1, keepdims=True))
    return torch.from_numpy(inside), torch.from_numpy(labels)


class _Blocks:
    """A chain, split into the transitions that stay in a block and those that leave."""

    def __init__(self, transitions: Any, labels: Any) -> None:
        rows, self.batch_shape, states = read_chain(transitions)
        labels = read_labels(labels, states, "labels")
        n, self.dtype = rows.shape[1], rows.dtype
        groups = torch.tensor(read_states(labels, "labels", n).copy(), device=rows.device)
        if groups.shape not in ((n,), (*self.batch_shape, n)):
            raise ValueError(f"labels has shape {tuple(groups.shape)}. Pass one block a state.")
        self.labels = groups.expand(*self.batch_shape, n).reshape(-1, n)
        self.m, self.rows = int(groups.max()) + 1, rows.to(torch.float64)
        sparse = isinstance(rows, SparseRows)
        targets = self.labels[0, rows.indices] if sparse else self.labels.unsqueeze(1)  # type: ignore[attr-defined]
        self.leaves = rows.by_row(self.labels) != targets

    def scaled(self, inside: float, outside: float) -> Rows:
        """Scale the two parts. Stationary solves need no diagonal to make the rows whole."""
        values = self.rows.values
        return self.rows.with_values(torch.where(self.leaves, outside * values, inside * values))

    def epsilon(self) -> Tensor:
        return self.scaled(0, 1).row_sums().amax(-1)

    def totals(self, mass: Tensor) -> Tensor:
        return add_up(mass, self.labels, self.m)

    def reduce(self, chain: Rows, mass: Tensor) -> Courtois:
        """Aggregate ``chain``, with the states of each block in the proportions of ``mass``."""
        shape = (mass / self.totals(mass).gather(1, self.labels)).nan_to_num()
        into_blocks = chain.with_values(chain.values * self.leaves).group_sums(
            self.labels, shape, self.m
        )
        phi = into_blocks.mT @ membership(self.labels, torch.ones_like(mass), self.m)
        phi += torch.diag_embed(1 - phi.sum(-1))
        alpha = long_run(DenseRows(phi)) * (self.totals(torch.ones_like(mass)) > 0)
        alpha /= alpha.sum(-1, keepdim=True)
        return Courtois(phi, alpha, shape * alpha.gather(1, self.labels))

    def output(self, result: Courtois) -> Courtois:
        return Courtois(
            *(x.to(self.dtype).reshape((*self.batch_shape, *x.shape[1:])) for x in result)
        )


@plain_tensors()
def coupling(transitions: Any, labels: Any) -> Tensor:
    """Return ``ε``, the largest probability of leaving one's block in a step, ``[...]``."""
    blocks = _Blocks(transitions, labels)
    return blocks.epsilon().to(blocks.dtype).reshape(blocks.batch_shape)


@plain_tensors()
def courtois(transitions: Any, labels: Any) -> Courtois:
    """Approximate the chain's long-run behaviour from that of each block on its own.

    A block is cut loose by turning the transitions that leave it into self-loops.
    """
    blocks = _Blocks(transitions, labels)
    return blocks.output(blocks.reduce(blocks.rows, long_run(blocks.scaled(1, 0))))


@plain_tensors()
def courtois_error_orders(transitions: Any, labels: Any) -> Courtois:
    """Measure the power of ``ε`` at which each of Courtois's errors falls, ``[...]`` each.

    The transitions between blocks are scaled to ``ε = 1e-4`` and ``1e-5``, and the L1 errors are
    compared. In general the orders are 2 for ``phi`` and 1 for the others; Proposition 3.6(ii)
    prints 2 for ``alpha``. An estimate that is exact, as for a lumpable chain, gives infinity.
    """
    blocks = _Blocks(transitions, labels)
    epsilon, alone = blocks.epsilon(), long_run(blocks.scaled(1, 0))
    if (epsilon == 0).any():
        raise ValueError("No transition leaves a block, so there is no error to measure.")
    inside, outside = blocks.scaled(1, 0), blocks.scaled(0, 1)
    outside = outside.scale_rows((1 / epsilon).unsqueeze(-1).expand_as(alone))
    errors = []
    for target in (1e-4, 1e-5):
        chain = inside.with_values(inside.values + target * outside.values)
        exact, estimate = blocks.reduce(chain, long_run(chain)), blocks.reduce(chain, alone)
        errors.append(
            [(a - b).abs().flatten(1).sum(1) for a, b in zip(exact, estimate, strict=True)]
        )
    orders = (
        (coarse / fine).log10().masked_fill(coarse < 1e-12, torch.inf)
        for coarse, fine in zip(*errors, strict=True)
    )
    return blocks.output(Courtois(*orders))
