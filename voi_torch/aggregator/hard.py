"""Hard partitions of a checked input: what to compare the states by, and which search to run."""

from dataclasses import replace

import torch
from torch import Tensor

from voi_torch.aggregator.inputs import Input
from voi_torch.aggregator.options import Options
from voi_torch.chains.staying import cap_stays
from voi_torch.solver.choice import Choice, choose_partition
from voi_torch.solver.counts import count_problem, partition_counts
from voi_torch.solver.ends import Ends
from voi_torch.solver.problem import Problem
from voi_torch.solver.scale import in_observations
from voi_torch.solver.search import exact_partition, partition
from voi_torch.solver.terms import floored
from voi_torch.solver.tracking import track


def solve_hard(given: Input, options: Options, capacity: int, start: Tensor | None) -> Choice:
    """Group the states by their rows, or by their moves if that was asked for."""
    if options.by_moves and not given.is_chain:
        raise ValueError("A list of terms has no moves. Leave out by_moves.")
    search = _search_moves if options.by_moves else _search_rows
    found = [search(part, options, capacity, first) for part, first in given.parts(start)]
    return found[0] if len(found) == 1 else Choice(*map(torch.cat, zip(*found, strict=True)))


def share_groups(given: Input, options: Options, capacity: int) -> tuple[Input, Ends]:
    """Divide the groups, and any bound on I, between the ends and the ordinary states.

    If none is left for the ends, the input comes back without them.
    """
    budget, limit = _ordinary_budget(given, options, capacity), options.max_information
    ends = Ends(given.problem, given.ends if budget < capacity else None, capacity, budget)
    paid = limit is None or ends.pay(limit)
    if given.ends is None or (ends.exist and paid):
        return given, ends
    return share_groups(given.reopen(given.ends)._replace(ends=None), options, capacity)


def _search_rows(given: Input, options: Options, capacity: int, start: Tensor | None) -> Choice:
    """Group the states by their whole rows. An input with ends is a single chain."""
    seed, effort, rule = options.seed, options.effort, options.rule
    given, ends = share_groups(given, options, capacity)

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
    fill = bool(options.n_groups)
    counts = in_observations(given.counts, fill)
    return partition_counts(counts, ends, fill, seed, effort, start, rule)


def _ordinary_budget(given: Input, options: Options, capacity: int) -> int:
    """Return the most groups for the states that are not ends. The ends get the rest, if any."""
    if given.ends is None or given.counts is None or options.exact or capacity == 1:
        return capacity
    n_ends, weighted = int(given.ends.sum()), given.problem.weights > 0
    if not (n_ends and (weighted & ~given.ends).any()):
        return capacity
    if not (options.n_groups or options.is_soft):
        return capacity - 1
    if 2 * n_ends <= capacity:
        return capacity - n_ends
    # An end's group predicts nothing, so many ends get only what the other states can spare.
    roomy = Ends(given.problem, given.ends, capacity + n_ends, capacity)
    counts = in_observations(given.counts, fill=False)
    needed = partition_counts(counts, roomy, False, options.seed, effort=0).labels
    return max(capacity - n_ends, int(needed[weighted & ~given.ends].max()) + 1)


def _search_moves(given: Input, options: Options, capacity: int, start: Tensor | None) -> Choice:
    """Group the states by where they move, each weighted by how often it does."""
    whole = given.problem.terms[0].rows
    if given.counts is not None:  # Without their stays, shares would no longer sum to 1.
        whole = in_observations(given.counts, fill=False)
    moves = cap_stays(whole)
    weights = given.problem.weights * moves.row_sums() / floored(whole.row_sums())
    problem = Problem(weights / weights.sum(1, keepdim=True), count_problem(moves).terms)
    moving = given._replace(problem=problem, counts=given.counts and moves)
    choice = _search_rows(moving, options, capacity, start)
    if options.n_groups and options.inertia is None and choice.labels.amax(1).min() < capacity - 1:
        # The groups that the moves leave free go to the best splits of the rows. No state moves.
        return _search_rows(
            given, replace(options, inertia=1e30, exact=False), capacity, choice.labels
        )
    return choice
