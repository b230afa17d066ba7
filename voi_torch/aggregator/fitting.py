"""``aggregate``: read a chain, hand it to the right part of the solver, and wrap the result."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors, quick_tensors
from voi_torch.aggregator.hard import solve_hard
from voi_torch.aggregator.inputs import Input, read_input, read_partition
from voi_torch.aggregator.options import Options
from voi_torch.aggregator.result import Aggregation
from voi_torch.chains.rows import membership
from voi_torch.solver.choice import Rule
from voi_torch.solver.free_energy import FreeEnergy, Penalty, Trace, tolerance
from voi_torch.solver.mixture import fit_mixture
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import merge_down
from voi_torch.solver.scale import in_observations
from voi_torch.solver.schedule import SMALL
from voi_torch.solver.search import place_weightless
from voi_torch.solver.soft import loosened, solve_for_information, solve_soft
from voi_torch.solver.steps import CountTerm, StepMixture, Steps

#: Up to this many states, a soft fit starts with a group for each.
_SINGLETONS = 128


@plain_tensors()
def aggregate(
    transitions: Any,
    n_groups: int | None = None,
    *,
    beta: float | None = None,
    max_information: float | None = None,
    weights: Any = None,
    counts: bool = False,
    by_moves: bool = False,
    max_groups: int | None = None,
    start: Any = None,
    inertia: float | None = None,
    min_gain: float = 0.0,
    penalty: Penalty = "information",
    rule: Rule = "knee",
    exact: bool = False,
    trace: bool = False,
    effort: float = 1.0,
    seed: int = 0,
) -> Aggregation:
    """Group the states of a Markov chain so that the groups say most about the next state.

    With no settings, the number of groups is chosen and the partition is hard. For counts, a hard
    partition keeps the ends of journeys, often reached and never left, in groups of their own.

    Args:
        transitions: A row-stochastic ``[..., n, n]`` tensor, array or nested list, or one SciPy or
            torch sparse matrix. A DataFrame, NetworkX graph or ``chains.Named`` also names the
            states, and ``weights`` and ``start`` are then matched to them by name. Or a list of
            ``KLTerm`` and ``SquaredTerm``, whose divergences are added up.
        n_groups: Find the best hard partition with this many groups, or with fewer if more would
            gain nothing. With ``beta``, start from it and use no more.
        beta: Find the soft solution at this β, which sets the group count.
        max_information: Find the soft solution of least distortion with I(state; group) at most
            this many nats.
        weights: One per state. The default is the stationary distribution for an irreducible chain
            (see ``chains.weights``), and each row's share for counts. With terms, all are equal.
        counts: The matrix holds observed counts. The fit then ignores their sampling noise.
        by_moves: Compare the states by where they move, however long they stay. The partition is
            hard, and need not have the least distortion.
        max_groups: The most groups that may be chosen; 256 by default.
        start: An earlier ``Aggregation``, or labels, to continue from.
        inertia: With ``n_groups``, only update ``start``: a state moves if that lowers its
            divergence by more than this.
        min_gain: With ``inertia``, a group splits if that lowers its mean divergence by more.
        penalty: ``"entropy"`` penalises the certainty of the assignments, not their information.
        rule: How to choose the count: at the knee, or by the paper's ``"finite_sample"`` bound.
        exact: Enumerate all partitions, for up to 16 states. Up to 10, that is done anyway.
        trace: Run the paper's plain updates, and record them in ``result.trace``.
        effort: Scales the annealing that follows where the groups are not clear; 0 skips it.
        seed: The same input and seed give the same result. Global random state is left alone.
    """
    options = Options(
        n_groups,
        beta,
        max_information,
        max_groups,
        penalty,
        rule,
        exact,
        trace,
        effort,
        seed,
        inertia,
        min_gain,
        by_moves,
    )
    given = read_input(transitions, weights, counts)
    return solve(given, options, None if start is None else read_partition(start, given, "start"))


@plain_tensors()
def evaluate_partition(
    transitions: Any, partition: Any, *, weights: Any = None, counts: bool = False
) -> Aggregation:
    """Return the reduced chain, total distortion and diagnostics of a given partition.

    Args:
        transitions: As for ``aggregate``, as are ``weights`` and ``counts``.
        partition: Labels ``[..., n]``, which are renumbered in order without gaps, or soft
            assignments ``[..., n, m]``. A Series, dict or DataFrame is matched by name.
    """
    given = read_input(transitions, weights, counts)
    return evaluate(given, read_partition(partition, given, "partition"))


def evaluate(given: Input, labels: Tensor) -> Aggregation:
    """Return the result for labels, ``[B, n]``, or soft assignments, ``[B, n, m]``."""
    if labels.ndim == 3:
        beta = torch.full_like(labels[:, 0, 0], torch.nan)
        return _soft_result(given, labels, beta, converged=beta.isnan())
    return _hard_result(given, labels)


def solve(given: Input, options: Options, start: Tensor | None) -> Aggregation:
    """Run the solver, from the labels or soft assignments in ``start`` if there are any."""
    capacity = options.capacity(given.problem.n_states)
    if start is not None:
        width = start.shape[-1] if start.ndim == 3 else int(start.max()) + 1
        if width > capacity:
            start = _merge_start(given.problem, start, width, capacity)
    if isinstance(given.problem.terms[0], CountTerm):
        return _solve_mixture(given, options, capacity, start)
    if options.is_soft:
        with quick_tensors(given.problem.weights.device):
            return _solve_soft(given, options, capacity, start)
    if start is not None and start.ndim == 3:
        start = start.argmax(-1)
    with quick_tensors(given.problem.weights.device):
        labels, clear = solve_hard(given, options, capacity, start)
    labels = _numbered(given.problem, labels, start)
    knee = None if options.n_groups else clear
    return _hard_result(given, labels, _clear_knee=knee, _by_moves=options.by_moves)


def step_once(given: Input, psi: Tensor, beta: float) -> Aggregation:
    """Make one plain update from ``psi``."""
    objective = FreeEnergy(given.problem, torch.full_like(psi[:, 0, 0], beta))
    update = objective.update(given.problem.gather_soft(psi))
    converged = (update - psi).abs_().amax((1, 2)) <= tolerance(psi)
    return _soft_result(given, update, objective.beta, converged)


def _merge_start(problem: Problem, start: Tensor, width: int, capacity: int) -> Tensor:
    labels = start.argmax(-1) if start.ndim == 3 else start
    return merge_down(problem, labels, width, capacity)


def _solve_mixture(
    given: Input, options: Options, capacity: int, start: Tensor | None
) -> Aggregation:
    """Return the groups that count terms can pay for, with their posterior as ``psi``."""
    if options.is_soft or options.exact:
        raise ValueError("Counts set their own β. Leave out beta, max_information and exact.")
    if start is not None and start.ndim == 3:
        start = start.argmax(-1)
    problem = given.problem
    describe = partial(StepMixture, Steps(cast("tuple[CountTerm, ...]", problem.terms)))
    ones = torch.ones_like(problem.weights, dtype=torch.float32)
    labels = torch.zeros_like(ones, dtype=torch.int64) if start is None else start
    if rounds := math.ceil(options.effort * (48 if start is None else 12)):
        psi = membership(labels, ones, int(labels.max()) + 1)
        labels = fit_mixture(describe, psi, capacity, options.seed, rounds).argmax(-1)
        labels = _numbered(problem, labels, start)
    psi = membership(labels, ones, int(labels.max()) + 1)
    psi = describe(psi).posterior().to(problem.weights)
    beta = torch.ones_like(psi[:, 0, 0])
    return _soft_result(given, psi, beta, beta > 0, labels=labels)


def _solve_soft(given: Input, options: Options, capacity: int, start: Tensor | None) -> Aggregation:
    problem, seed = given.problem, options.seed
    if problem.batch * problem.n_entries <= SMALL:
        problem = problem.to(torch.float64)
    ones, n = torch.ones_like(problem.weights), problem.n_states
    n_samples = (
        None if given.counts is None else in_observations(given.counts, False).row_sums().sum(1)
    )
    warm, bounded = start is not None, options.max_information is not None
    # With the count left open, begin with many groups: merges find what splits cannot reach.
    free = not (warm or options.n_groups or options.trace) and options.penalty == "information"
    if alone := free and not bounded and n <= min(capacity, _SINGLETONS) and n_samples is None:
        start = torch.arange(n, device=ones.device).expand_as(ones)
    elif bounded or free or (options.n_groups and not warm):
        hard = replace(options, effort=0) if free else options
        start = solve_hard(given._replace(ends=None), hard, capacity, None).labels
    elif start is None:
        start = torch.zeros_like(ones, dtype=torch.int64)
    if options.max_information is not None:
        psi, beta, converged = solve_for_information(
            problem, start, options.max_information, capacity, seed, n_samples
        )
        return _soft_result(given, _ordered(psi), beta, converged)

    if start.ndim == 3:
        psi = start.to(ones)
    elif options.trace:
        psi = membership(start, ones, int(start.max()) + 1)
    else:
        psi = loosened(start, problem.weights)
    beta = torch.full_like(ones[:, 0], min(max(options.beta or 0, 1e-30), 1e30))
    objective = FreeEnergy(problem, beta, options.penalty)

    def rival(m: int) -> Tensor:
        return solve_hard(given._replace(ends=None), replace(options, n_groups=m), m, None).labels

    search = options.trace, free, n_samples, rival if free and not alone else None
    psi, converged, trace = solve_soft(objective, psi, capacity, seed, *search)
    psi = psi if warm else _ordered(psi)
    return _soft_result(given, psi, torch.full_like(beta, options.beta or 0), converged, trace)


def _soft_result(
    given: Input,
    psi: Tensor,
    beta: Tensor,
    converged: Tensor,
    trace: Trace | None = None,
    labels: Tensor | None = None,
) -> Aggregation:
    psi = psi.to(given.problem.weights.dtype)
    labels = psi.argmax(-1) if labels is None else labels
    return _result(given, labels, beta.to(psi), converged, _soft=psi, _trace=trace)


def _hard_result(given: Input, labels: Tensor, **others: Any) -> Aggregation:
    if given.ends is not None:
        # An end that shares a group with ordinary states must not blur what that group predicts.
        ordinary = group_totals(given.problem.weights * ~given.ends, labels, int(labels.max()) + 1)
        given = given.reopen(ordinary.gather(1, labels) > 0)
    beta = torch.full_like(given.problem.weights[:, 0], torch.inf)
    return _result(given, labels, beta, beta > 0, **others)


def _result(
    given: Input, labels: Tensor, beta: Tensor, converged: Tensor, **others: Any
) -> Aggregation:
    chain = given.problem, given.batch_shape, given.is_chain
    return Aggregation(*chain, labels, beta, converged, _states=given.states, **others)


def _ordered(psi: Tensor) -> Tensor:
    """Order soft groups by the first state that belongs to each at least half as much as any."""
    first = (psi >= 0.5 * psi.amax(1, keepdim=True)).long().argmax(1)
    peak = first + 0.5 * (1 - psi.gather(1, first.unsqueeze(1)).squeeze(1))
    order = peak.where(psi.any(1), psi.shape[1]).argsort(stable=True)
    return psi.gather(2, order.unsqueeze(1).expand_as(psi))


def _numbered(problem: Problem, labels: Tensor, start: Tensor | None) -> Tensor:
    """Number the groups without gaps: by their first states, or to match the start."""
    n, m = problem.n_states, int(labels.max()) + 1
    alpha = group_totals(problem.weights, labels, m)
    if not alpha.all():
        # A group of weightless states has no centre.
        stranded = alpha.gather(1, labels) == 0
        labels = torch.where(stranded, place_weightless(problem, labels, m), labels)
    states = torch.arange(n, device=labels.device).expand_as(labels)
    keys = torch.full_like(alpha, n, dtype=torch.int64).scatter_reduce_(1, labels, states, "amin")
    if start is not None:
        k = int(start.max()) + 1
        overlap = group_totals(problem.weights, labels * k + start, m * k).view(-1, m, k)
        share, heir = overlap.max(2)
        # Of two groups that come from one, the heavier keeps its number.
        leads = share == overlap.amax(1).gather(1, heir)
        keys = torch.where(leads, heir - k, keys).where(alpha > 0, n)
    return keys.argsort(stable=True).argsort().gather(1, labels)
