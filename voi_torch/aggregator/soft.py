"""Soft partitions of a checked input: where to start, and which search to run."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from voi_torch.aggregator.hard import share_groups, solve_hard
from voi_torch.aggregator.inputs import Input
from voi_torch.aggregator.options import Options
from voi_torch.chains.rows import membership
from voi_torch.solver.free_energy import FreeEnergy, Trace
from voi_torch.solver.scale import in_observations
from voi_torch.solver.schedule import SMALL
from voi_torch.solver.soft import loosened, solve_for_information, solve_soft

#: Up to this many states, a soft fit starts with a group for each.
_SINGLETONS = 128


class SoftFit(NamedTuple):
    psi: Tensor
    beta: Tensor
    converged: Tensor
    trace: Trace | None = None


def fit_soft(given: Input, options: Options, capacity: int, start: Tensor | None) -> SoftFit:
    """Solve for ``options.beta`` or ``options.max_information``."""
    fits = [_fit(part, options, capacity, first) for part, first in given.parts(start)]
    if len(fits) == 1:
        return fits[0]
    psis, betas, converged, traces = zip(*fits, strict=True)
    width, trace = max(psi.shape[-1] for psi in psis), None
    if options.trace:  # A member that has settled repeats its last values.
        length = max(one.distortion.shape[1] for one in traces)
        steps = torch.arange(length, device=psis[0].device)
        columns = zip(*traces, strict=True)
        trace = Trace(
            *(torch.cat([x[:, steps.clamp(max=x.shape[1] - 1)] for x in xs]) for xs in columns)
        )
    psi = torch.cat([pad(psi, (0, width - psi.shape[-1])) for psi in psis])
    return SoftFit(psi, torch.cat(betas), torch.cat(converged), trace)


def _fit(given: Input, options: Options, capacity: int, start: Tensor | None) -> SoftFit:
    """Fit the ordinary states, and add the ends. An input with ends is a single chain."""
    given, ends = share_groups(given, options, capacity)
    problem, seed, budget = ends.others, options.seed, ends.budget
    if problem.batch * problem.n_entries <= SMALL:
        problem = problem.to(torch.float64)
    ones, n_samples = torch.ones_like(problem.weights), None
    if given.counts is not None:
        n_samples = (in_observations(given.counts, False).row_sums() * ~ends.marked).sum(1)

    def hard(settings: Options, m: int) -> Tensor:
        return ends.detach(solve_hard(given, settings, m, None).labels)

    def rival(m: int) -> Tensor:
        m = min(m + ends.slots, capacity)
        return hard(replace(options, n_groups=m), m)

    # With the count left open, begin with many groups: merges find what splits cannot reach.
    free = start is None and not (options.n_groups or options.trace)
    if ends.limit is not None:
        first = hard(replace(options, effort=0) if free else options, capacity)
        psi, beta, converged = solve_for_information(
            problem, first, ends.limit, budget, seed, n_samples
        )
        return SoftFit(_ordered(ends.attach(psi)), beta, converged)

    if alone := free and problem.n_states <= min(budget, _SINGLETONS) and n_samples is None:
        first = torch.arange(problem.n_states, device=ones.device).expand_as(ones)
    elif start is not None:
        first = ends.detach(start)
    elif free or options.n_groups:
        first = hard(replace(options, effort=0) if free else options, capacity)
    else:
        first = torch.zeros_like(ones, dtype=torch.int64)
    if first.ndim == 3:
        psi = first.to(ones)
    elif options.trace:
        psi = membership(first, ones, int(first.max()) + 1)
    else:
        psi = loosened(first, problem.weights)
    beta = torch.full_like(ones[:, 0], min(max(options.beta or 0, 1e-30), 1e30))
    objective = FreeEnergy(problem, beta, options.penalty)
    search = options.trace, free, n_samples, rival if free and not alone else None
    psi, converged, trace = solve_soft(objective, psi, budget, seed, *search)
    psi = ends.attach(psi)
    trace = trace and ends.whole_trace(trace, psi, beta, options.penalty == "information")
    psi = _ordered(psi) if start is None else ends.in_order_of(psi, start)
    return SoftFit(psi.to(ones), torch.full_like(beta, options.beta or 0), converged, trace)


def _ordered(psi: Tensor) -> Tensor:
    """Order soft groups by the first state that belongs to each at least half as much as any."""
    first = (psi >= 0.5 * psi.amax(1, keepdim=True)).long().argmax(1)
    peak = first + 0.5 * (1 - psi.gather(1, first.unsqueeze(1)).squeeze(1))
    order = peak.where(psi.any(1), psi.shape[1]).argsort(stable=True)
    return psi.gather(2, order.unsqueeze(1).expand_as(psi))
