"""One refit, as a function from counts and the last fit to the next."""

import time
from dataclasses import replace

import numpy as np

from voi_torch.abstraction import ids
from voi_torch.abstraction.aggregator import OnlineAggregator
from voi_torch.abstraction.fit import Fit, build_model
from voi_torch.abstraction.grouping import Grouper
from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.report import RefitReport
from voi_torch.abstraction.schedule import next_refit
from voi_torch.abstraction.settings import Settings
from voi_torch.exploration import stopping
from voi_torch.exploration.actor import Actor
from voi_torch.exploration.stopping import Phase
from voi_torch.exploration.trial import Trial
from voi_torch.mdp.counts import TransitionCounts

#: A refit that moves less than this share of the visits lengthens the wait for the next.
_QUIET_CHURN = 0.01


def refit(
    aggregator: OnlineAggregator,
    counts: TransitionCounts,
    settings: Settings,
    last: Fit,
    actor: Actor | None,
    hold: bool,
    thorough: bool,
) -> tuple[Model, Fit, Partition, RefitReport]:
    """Decode, plan and, unless ``hold``, regroup. Nothing that is passed in changes.

    Args:
        actor: What ``explore`` has acted by since the last refit, if it was called.
        thorough: Whether the warm-up is to meet the finer tolerance.
    """
    started, steps, old = time.perf_counter(), counts.steps, aggregator.partition
    model, undecoded_at = build_model(aggregator, counts, settings, last, refitting=True)
    warming_up = actor is not None and last.phase is not Phase.READY
    phase = _next_phase(model, settings, last, steps, actor, thorough)
    seed, left = settings.seed_at(steps), model.pooled.visits > 0
    grouper = Grouper(aggregator, model, settings, seed)
    if hold:
        labels = ids.unit_ids(model, old.ids_of(model.states), old.n_ids)[left]
        result, new = grouper.keep(labels), old
    else:
        start = ids.unit_ids(model, old.listed_ids(model.states), old.n_ids)[left]
        budget = ids.budget(model, old.n_states, old.n_ids)
        # No agent has learned from the ids of a warm-up, so its last fit may start afresh.
        afresh = warming_up and (phase is Phase.READY or steps < last.due)
        result = grouper.fit(budget, None if afresh or start.max() < 0 else start)
        distinct = old.n_states == old.n_ids and model.decoding is None
        new = ids.assign_ids(model, result, old, not distinct or settings.objective == "dynamics")

    report = RefitReport.of(last.version + 1, steps, model, result, old, new, started)
    # Asking again with no new steps says nothing about how fast the groups change.
    quiet = last.quiet + (steps > last.steps)
    quiet *= not warming_up and report.metrics["churn"] < _QUIET_CHURN
    hurried = warming_up and phase is not Phase.READY
    fit = replace(
        last,
        version=report.version,
        steps=steps,
        due=next_refit(steps, quiet, hurried, counts.forgetting, last.changed_at),
        phase=phase,
        states=model.states,
        classes=np.zeros(0, np.int64) if model.decoding is None else model.decoding.classes,
        values=model.scale.to_values(model.plan.values[model.units], settings.discount),
        undecoded_at=undecoded_at,
        quiet=quiet,
    )
    return model, fit, new, report


def _next_phase(
    model: Model, settings: Settings, last: Fit, steps: int, actor: Actor | None, thorough: bool
) -> Phase:
    if last.phase is Phase.READY:
        return Phase.READY
    gap = None
    if isinstance(actor, Trial):
        gap = (actor.worst_gap if model.cells else actor.gap) / model.scale.unit
    # Groups for any reward must be right wherever a later one may lead.
    strict = thorough or settings.objective == "dynamics"
    tolerance = stopping.THOROUGH_TOLERANCE if strict else stopping.TOLERANCE
    if model.cells:
        if actor is None:  # New cells are explored before their plan is checked.
            return Phase.EXPLORING if steps < stopping.PATIENCE else Phase.READY
        return stopping.next_phase_in_cells(model.plan, steps, gap, tolerance)
    return stopping.next_phase(model.experience, model.plan, steps, gap, tolerance)
