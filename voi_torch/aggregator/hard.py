"""Hard partitions of a checked input: what to compare the states by, and which search to run."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.aggregator.inputs import Input
from voi_torch.aggregator.options import Options
from voi_torch.chains.staying import cap_stays, mostly_stay
from voi_torch.solver.choice import Choice, choose_partition
from voi_torch.solver.counts import count_problem, partition_counts
from voi_torch.solver.ends import Ends
from voi_torch.solver.problem import Problem
from voi_torch.solver.search import ENUMERATE_UP_TO, exact_partition, partition
from voi_torch.solver.terms import floored
from voi_torch.solver.tracking import track


class Found(NamedTuple):
    labels: Tensor
    """``[B, n]``."""
    clear: Tensor
    """Whether a chosen count sits at a clear knee, ``[B]``."""
    by_moves: Tensor
    """Whether the states were compared by their moves, ``[B]``."""


def solve_hard(given: Input, options: Options, capacity: int, start: Tensor | None) -> Found:
    """Group the states by their rows or, if the chain mostly stays put, by their moves."""
    weights = given.problem.weights
    by_moves = torch.full_like(weights[:, 0], bool(options.by_moves), dtype=torch.bool)
    if options.by_moves and not given.is_chain:
        raise ValueError("A list of terms has no moves. Leave out by_moves.")
    if options.exact:  # The least distortion of all, with no regard to ends.
        given = given._replace(ends=None)
    elif options.by_moves is None and given.is_chain:
        by_moves = mostly_stay(given.problem.terms[0].rows)
    found = _search(given, options, capacity, start, by_moves)
    if options.by_moves is None and not options.n_groups and weights.shape[1] <= ENUMERATE_UP_TO:
        # A few states have too few moves to show that they are all alike.
        ordinary = found.labels.where(~_ends(given, capacity), 0)
        shown = by_moves & found.clear & ordinary.any(1)
        if (shown != by_moves).any():
            return _search(given, options, capacity, start, shown)
    return found


def _search(
    given: Input, options: Options, capacity: int, start: Tensor | None, by_moves: Tensor
) -> Found:
    """Search together the members of the batch that need the same treatment."""
    kinds = 2 * _ends(given, capacity).sum(1) + by_moves
    labels = torch.zeros_like(given.problem.weights, dtype=torch.int64)
    found = Found(labels, torch.zeros_like(by_moves), by_moves)
    for kind in kinds.unique().tolist():
        members = (kinds == kind).nonzero().squeeze(1)
        search = _search_moves if kind % 2 else search_rows
        first = None if start is None else start[members]
        choice = search(given.select(members), options, capacity, first)
        found.labels[members], found.clear[members] = choice
    return found


def search_rows(given: Input, options: Options, capacity: int, start: Tensor | None) -> Choice:
    """Group the states by their whole rows. Every member has equally many ends."""
    seed, effort, rule = options.seed, options.effort, options.rule
    ends = Ends(given.problem, _ends(given, capacity), capacity, fill=bool(options.n_groups))

    def fit(problem: Problem, m: int, start: Tensor | None) -> Choice:
        if options.exact:
            labels = exact_partition(problem, m)
        elif options.inertia is not None:
            start = torch.zeros_like(ends.marked, dtype=torch.int64) if start is None else start
            labels = track(problem, start, m, options.inertia, options.min_gain, seed)
        elif options.n_groups:
            labels = partition(problem, m, seed, start, effort if start is None else 0)
        else:
            return choose_partition(problem, m, seed, effort, rule)
        return Choice(labels, torch.ones_like(ends.marked[:, 0]))

    if given.counts is None or options.exact or options.inertia is not None:
        return ends.around(fit, start)
    return partition_counts(given.counts, ends, seed, effort, start, rule)


def _search_moves(given: Input, options: Options, capacity: int, start: Tensor | None) -> Choice:
    """Group the states by where they move, each weighted by how often it does."""
    whole = given.counts or given.problem.terms[0].rows
    moves = cap_stays(whole)
    weights = given.problem.weights * moves.row_sums() / floored(whole.row_sums())
    problem = Problem(weights / weights.sum(1, keepdim=True), count_problem(moves).terms)
    moving = given._replace(problem=problem, counts=given.counts and moves)
    choice = search_rows(moving, options, capacity, start)
    if options.n_groups and options.inertia is None and choice.labels.amax(1).min() < capacity - 1:
        # The groups that the moves leave free go to the best splits of the rows. No state moves.
        return search_rows(
            given, replace(options, inertia=1e30, exact=False), capacity, choice.labels
        )
    return choice


def _ends(given: Input, capacity: int) -> Tensor:
    """Mark the ends that can be set apart: they, and some other states, have weight."""
    weighted = given.problem.weights > 0
    if given.ends is None or capacity == 1:
        return torch.zeros_like(weighted)
    return given.ends & weighted & (weighted & ~given.ends).any(1, keepdim=True)
