"""Read what is to be aggregated: a chain, its counts, or a list of terms."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voi_torch.aggregator.result import Aggregation
from voi_torch.chains.ends import find_ends
from voi_torch.chains.names import States, match, read_labels
from voi_torch.chains.rows import DenseRows, Rows
from voi_torch.chains.states import read_states
from voi_torch.chains.validation import as_float_tensor, read_chain, read_links, read_weights
from voi_torch.chains.weights import default_weights
from voi_torch.solver.counts import count_problem
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.steps import CountTerm, StepTerm
from voi_torch.solver.terms import KLTerm, Term


class Input(NamedTuple):
    """A checked input.

    Attributes:
        counts: The matrix, if it holds a chain's counts.
        is_chain: Whether the one term's columns are the states, so that a reduced chain exists.
        ends: Marks the weighted states where counted journeys end, ``[B, n]``, if there are any.
        closed: Marks the ends that had no stays, and were made to absorb.
    """

    problem: Problem
    batch_shape: torch.Size
    states: States
    counts: Rows | None = None
    is_chain: bool = True
    ends: Tensor | None = None
    closed: Tensor | None = None

    def parts(self, start: Tensor | None) -> Iterator[tuple[Input, Tensor | None]]:
        """Yield the whole batch and its start, or each member's if they have ends to allow for."""
        if self.ends is None or self.closed is None or self.counts is None:
            yield self, start
            return
        for member in torch.arange(len(self.ends), device=self.ends.device).unsqueeze(1):
            part = self._replace(
                problem=self.problem.select(member),
                batch_shape=member.shape,
                counts=self.counts.select(member),
                ends=self.ends[member],
                closed=self.closed[member],
            )
            yield part, None if start is None else start[member]

    def ends_apart(self, partition: Tensor) -> Tensor:
        """Mark the ends whose groups, in labels or ``psi``, hold no ordinary state, ``[B, n]``."""
        weights = self.problem.weights
        if self.ends is None:
            return weights < 0
        weights = weights * ~self.ends
        if partition.ndim == 3:
            mixed = (weights.unsqueeze(1) @ partition) > 0
            return self.ends & ~((partition > 0) & mixed).any(-1)
        ordinary = group_totals(weights, partition, int(partition.max()) + 1)
        return self.ends & (ordinary.gather(1, partition) == 0)

    def given_groups(self, partition: Tensor) -> Input:
        """Reopen the ends that share a group with ordinary states, lest they blur its centre."""
        return self if self.ends is None else self.reopen(~self.ends_apart(partition))

    def reopen(self, states: Tensor) -> Input:
        """Treat these ends, ``[B, n]``, as gaps in the data: no weight, and no counts."""
        if self.closed is None or self.counts is None or not (gaps := states & self.closed).any():
            return self
        weights = self.problem.weights * ~gaps
        weights = weights.where(weights.any(1, keepdim=True), self.problem.weights)
        problem = Problem(weights / weights.sum(1, keepdim=True), self.problem.terms)
        return self._replace(problem=problem, counts=self.counts.scale_rows((~gaps).to(weights)))


def read_input(data: Any, weights: Any, counts: bool, device: torch.device | None = None) -> Input:
    """Check a matrix or a list of terms, and move it to ``device``."""
    data = [data] if isinstance(data, Term) else data
    if isinstance(data, list | tuple) and any(isinstance(item, Term) for item in data):
        return _read_terms(data, weights, counts, device)
    return _read_chain(data, weights, counts, device)


def _read_terms(
    terms: Sequence[Term], weights: Any, counts: bool, device: torch.device | None
) -> Input:
    if counts:
        raise ValueError("counts=True describes a matrix. Leave it out for a list of terms.")
    for i, term in enumerate(terms):
        if not isinstance(term, Term):
            raise TypeError(f"Item {i} of the terms is a {type(term).__name__}. Wrap it in a term.")
        shape, expected = ((*x.batch_shape, x.rows.shape[1]) for x in (term, terms[0]))
        if shape != expected:
            raise ValueError(f"Term {i} has rows for {shape} states, but term 0 for {expected}.")
        if not term.rows.values.isfinite().all():
            raise ValueError(f"Term {i} holds NaN or infinity. Pass finite values.")
        if isinstance(term, KLTerm) and (term.rows.values < 0).any():
            raise ValueError(f"Term {i} has a negative entry. For features, use a SquaredTerm.")
        if isinstance(term, CountTerm) != isinstance(terms[0], CountTerm):
            raise ValueError(f"Only one of terms 0 and {i} holds counts. Fit them separately.")
        if isinstance(term, StepTerm) and term.rows.shape[2] < shape[-1] * term.n_actions:
            raise ValueError(f"Term {i} is too narrow. Pass a column for each state and action.")
    batch_shape, device = terms[0].batch_shape, device or terms[0].rows.device
    named = (term.states for term in terms if term.states is not None)
    states = next(named, range(terms[0].rows.shape[1]))
    terms = [_aligned(term, states, f"Term {i}") for i, term in enumerate(terms)]
    dtype = max((term.rows.dtype for term in terms), key=lambda kind: kind.itemsize)
    terms = [term.with_rows(term.rows.to_device(device).to(dtype)).centred() for term in terms]
    rows = terms[0].rows
    if weights is None:
        weights = rows.values.new_ones(rows.shape[1])
    problem = Problem(read_weights(weights, rows, batch_shape, states=states), terms)
    return Input(problem, batch_shape, states, is_chain=False)


def _aligned(term: Term, states: States, name: str) -> Term:
    if term.states is None or term.states == states:
        return term
    if isinstance(term, StepTerm):
        raise ValueError(f"{name}'s columns follow the order of its rows. Put that term first.")
    return term.with_rows(term.rows.reorder(match(term.states, states, name)))


def _read_chain(transitions: Any, weights: Any, counts: bool, device: torch.device | None) -> Input:
    rows, batch_shape, states = (read_links if counts else read_chain)(transitions)
    if device is not None:
        rows = rows.to_device(device)
    if isinstance(rows, DenseRows):
        rows = rows.compact(most_filled=0.05)
    given = None if weights is None else read_weights(weights, rows, batch_shape, states=states)
    ends = closed = None
    if counts:
        if (found := find_ends(rows)).any():
            # An end's exits are errors in the record. One with no stays weighs as its arrivals.
            stays = rows.diagonal()
            ends, closed = found, found & (stays == 0)
            rows = rows.scale_rows((~ends).to(stays))
            rows = rows.add_diagonal(rows.transpose().row_sums().where(closed, stays * ends))
        problem = count_problem(rows)
        given = problem.weights if given is None else given * (problem.weights > 0)
        terms = problem.terms
    else:
        given, terms = default_weights(rows) if given is None else given, (KLTerm(rows),)
    # A weight that would underflow in its products with the rows counts as none.
    given = given.where(given > torch.finfo(given.dtype).tiny ** 0.6, 0)
    if counts and not given.any(1).all():
        raise ValueError("weights lie only on states with no counts. Weight one that was left.")
    ends = None if ends is None else ends & (given > 0)
    problem = Problem(given / given.sum(1, keepdim=True), terms)
    return Input(problem, batch_shape, states, rows if counts else None, True, ends, closed)


def read_partition(partition: Any, given: Input, name: str) -> Tensor:
    """Return labels without gaps, ``[B, n]``, or soft assignments, ``[B, n, m]``."""
    weights, n = given.problem.weights, given.problem.n_states
    if isinstance(partition, Aggregation):
        order = match(partition.states, given.states, name)
        hard = partition.beta.isinf().all()
        partition = partition.labels[..., order] if hard else partition.psi[..., order, :]
    partition = read_labels(partition, given.states, name)
    values, shape = as_float_tensor(partition, name), (*given.batch_shape, n)
    if values.shape in (shape, (n,)):
        labels = torch.tensor(read_states(partition, name), device=weights.device)
        return labels.unique(return_inverse=True)[1].expand(shape).reshape(-1, n)
    if values.shape[:-1] not in (shape, (n,)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Pass one label for each state, {shape}, "
            "or a row of group probabilities for each."
        )
    psi = values.to(weights).expand(*shape, -1).reshape(-1, n, values.shape[-1])
    bad = ~((psi >= 0).all(-1) & ((psi.sum(-1) - 1).abs() < 1e-3))
    if bad.any():
        state = given.states[int(bad.nonzero()[0, 1])]
        raise ValueError(
            f"Row {state!r} of {name} must be non-negative and sum to 1. Normalise it."
        )
    return psi / psi.sum(-1, keepdim=True)
