"""``aggregate``: read a chain, hand it to the right part of the solver, and wrap the result."""

from typing import Any, cast

import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors, quick_tensors, warn
from voi_torch.aggregator.hard import solve_hard
from voi_torch.aggregator.inputs import Input, read_input, read_partition
from voi_torch.aggregator.options import Options
from voi_torch.aggregator.result import Aggregation
from voi_torch.aggregator.soft import fit_soft
from voi_torch.chains.rows import membership
from voi_torch.solver.block_search import partition_steps
from voi_torch.solver.choice import Rule
from voi_torch.solver.free_energy import FreeEnergy, Penalty, Trace
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import merge_down
from voi_torch.solver.search import place_weightless
from voi_torch.solver.steps import CountTerm, StepMixture, Steps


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

    With no settings, the number of groups is chosen and the partition is hard. For counts, the
    ends of journeys, often reached and all but never left, get absorbing groups of their own.

    Args:
        transitions: A row-stochastic ``[..., n, n]`` tensor, array or nested list, or one SciPy or
            torch sparse matrix. A DataFrame, NetworkX graph or ``chains.Named`` also names the
            states, and ``weights`` and ``start`` are then matched to them by name. Or a list of
            ``KLTerm`` and ``SquaredTerm``, whose divergences are added up.
        n_groups: Find the best hard partition with this many groups, or with fewer if more would
            gain nothing. With ``beta``, start from it and use no more.
        beta: Find the soft solution at this β, which sets the group count.
        max_information: Find the soft solution of least distortion with I(state; group) at most
            this many nats. The groups of any ends are paid for first.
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
        return _soft_result(given.given_groups(labels.argmax(-1)), labels, beta, beta.isnan())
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
            psi, beta, converged, trace = fit_soft(given, options, capacity, start)
        _warn_if_unsettled(converged, options)
        psi = psi.to(given.problem.weights.dtype)
        return _soft_result(given.given_groups(psi), psi, beta, converged, trace)
    if start is not None and start.ndim == 3:
        start = start.argmax(-1)
    with quick_tensors(given.problem.weights.device):
        labels, clear = solve_hard(given, options, capacity, start)
    labels = _numbered(given.problem, labels, start)
    knee = None if options.n_groups else clear
    return _hard_result(given, labels, _clear_knee=knee, _by_moves=options.by_moves)


def step_once(given: Input, psi: Tensor, beta: float) -> Aggregation:
    """Make one plain update from ``psi``. Ends that have groups of their own stay in them."""
    given, apart = given.given_groups(psi), given.ends_apart(psi)
    # The update ignores the scale of the weights.
    ordinary = Problem(given.problem.weights * ~apart, given.problem.terms)
    objective = FreeEnergy(ordinary, torch.full_like(psi[:, 0, 0], beta))
    update = psi.where(apart.unsqueeze(-1), objective.update(ordinary.gather_soft(psi)))
    return _soft_result(given, update, objective.beta, objective.stands_still(update, psi))


def _warn_if_unsettled(converged: Tensor, options: Options) -> None:
    if converged.all():
        return
    which = f" for {int((~converged).sum())} of {len(converged)} chains" * (len(converged) > 1)
    setting = "max_information" if options.beta is None else "beta"
    warn(
        f"The soft fit did not converge{which}, so psi is only approximate. The updates crawl near "
        f"a critical beta, and on a chain that mixes slowly. Try another {setting}, "
        f"{'leave out trace, ' * options.trace}take the chain at a longer lag, or pass n_groups "
        "alone for a hard partition."
    )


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
    steps = Steps(cast("tuple[CountTerm, ...]", problem.terms))
    labels = torch.zeros_like(steps.seen, dtype=torch.int64) if start is None else start
    if options.effort:
        labels = partition_steps(steps, capacity, options.seed, start, options.effort)
        labels = _numbered(problem, labels, start)
    psi = membership(labels, torch.ones_like(steps.seen), int(labels.max()) + 1)
    psi = StepMixture(steps, psi).posterior().to(problem.weights)
    beta = torch.ones_like(psi[:, 0, 0])
    return _soft_result(given, psi, beta, beta > 0, labels=labels)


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
    given = given.given_groups(labels)
    beta = torch.full_like(given.problem.weights[:, 0], torch.inf)
    return _result(given, labels, beta, beta > 0, **others)


def _result(
    given: Input, labels: Tensor, beta: Tensor, converged: Tensor, **others: Any
) -> Aggregation:
    chain = given.problem, given.batch_shape, given.is_chain
    return Aggregation(*chain, labels, beta, converged, _states=given.states, **others)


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
