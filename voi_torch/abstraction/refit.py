"""One refit, as a function from counts and the last fit to the next."""

import time
from dataclasses import replace

import numpy as np
import torch

from voi_torch.abstraction import grouping, readiness
from voi_torch.abstraction.fit import Fit, Origin, build_model
from voi_torch.abstraction.habits import read_habits
from voi_torch.abstraction.naming import name_groups, unit_ids
from voi_torch.abstraction.partition import Partition, overlap
from voi_torch.abstraction.report import RefitReport
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.levels import entropy
from voi_torch.mdp.model import Model

_CALM_CHURN = 0.01
_PLAIN_REROUTES = 2


def refit(
    counts: TransitionCounts,
    settings: Settings,
    last: Fit,
    old: Partition,
    *,
    hold: bool,
    exploring: bool,
    scheduled: bool,
    thorough: bool,
) -> tuple[Model, Fit, Partition, RefitReport]:
    """Plan anew and, unless ``hold``, regroup. Nothing that is passed in changes.

    Args:
        exploring: Whether the planner, not an agent, chose the latest actions.
        scheduled: Whether the schedule asked for this refit, not the user.
        thorough: Whether the ids will be held after the warm-up.
    """
    started, steps = time.perf_counter(), counts.steps
    model, features, rejected = build_model(counts, settings, last)
    states, seed = model.states, settings.seed_at(steps)
    covered = last.ready or readiness.is_covered(model, steps - last.steps, last)
    ready = last.ready or (
        readiness.is_ready(model, settings, steps, covered, last)
        and (not thorough or readiness.is_final(model, steps, last))
    )
    fit = replace(last.after(model, steps), ready=ready, rejected=rejected)

    warming = exploring and scheduled and not ready
    origin = _choose_origin(model, settings, steps, warming)
    distinct = last.origin == Origin.NOTHING and settings.n_states == settings.n_ids
    if settings.objective != "dynamics" and features is None:
        # Ids that lose nothing are given up only for groups that rest on something.
        founded = origin == Origin.CONTROL and (covered or exploring or not scheduled)
        hold = hold or (distinct and not founded) or (warming and origin != Origin.CONTROL)

    if hold:
        found, new = grouping.as_held(model, settings, unit_ids(model, old, True), seed), old
    else:
        handing_over = exploring and not warming and not last.released
        start = unit_ids(model, old) if last.origin == origin and not handing_over else None
        if origin == Origin.DYNAMICS:
            found = grouping.for_dynamics(model, settings, features, start, seed)
        elif origin == Origin.SPREAD:
            found = grouping.spread(model, settings, features, start, old.actions)
        else:
            habits = np.full(old.n_ids, -1) if last.followed and not exploring else None
            if start is not None and scheduled and not exploring:
                decay = (counts.forgetting or 1) ** (steps - last.steps)
                habits = read_habits(model, last, old, steps, decay)
                if habits is not None and habits.max() >= 0:
                    fit = replace(fit, rerouted=last.rerouted + 1, rerouted_at=steps)
            served = last.served or handing_over or habits is not None
            accepted = last.accepted if served or exploring else None
            review = accepted is None and not scheduled
            found = grouping.for_control(
                model, settings, features, start, old.actions, habits, accepted, review, seed
            )
            if fit.rerouted > last.rerouted >= _PLAIN_REROUTES:
                found = grouping.sharpened(model, settings, features, found, seed)
            if habits is not None:
                old = replace(old, actions=np.where(habits < 0, old.actions, habits))
            goal_just_found = start is None and last.version > 0 and model.plan.idle_value < 0
            if (handing_over or (goal_just_found and not exploring)) and not settings.cells:
                found, served = grouping.rehearsed(model, found, seed), True
            fit = replace(fit, served=served, followed=habits is not None)
        first = last.origin == Origin.NOTHING and (exploring or not distinct)
        new = name_groups(model, found, old, afresh=handing_over or first)
        fit = replace(fit, origin=int(origin), released=last.released or not warming)
        if found.path:
            curve = [(x.n_groups, x.information, x.distortion, x.loss) for x in found.path]
            fit = replace(fit, curve=np.array(curve), accepted=found.level.loss)
        fit = replace(fit, accepted=min(fit.accepted, found.level.loss))

    shape = (new.n_ids, new.n_ids)
    shared = overlap(old.ids_of(states), new.ids_of(states), model.experience.visits, shape)
    metrics = {
        "n_groups": new.n_groups,
        "distortion": found.level.distortion,
        "information": entropy(shared.sum(axis=0)),
        "beta": found.level.beta,
        "churn": max(float(shared.sum() - shared.trace()), 0.0),
        "coverage": float((model.pooled.tries[model.pooled.visits > 0] > 0).mean()),
        "value_loss": found.level.loss,
        "n_classes": model.pooled.n_states if model.decoded else 0,
        "refit_seconds": time.perf_counter() - started,
    }
    calm = ready and metrics["churn"] < _CALM_CHURN and origin != Origin.SPREAD
    calm = calm and (fit.served or hold or origin == Origin.DYNAMICS)
    # Asking again with no new steps says nothing about how fast the groups change.
    fit = replace(fit, quiet=(last.quiet + (steps > last.steps)) * calm)
    tensors = torch.from_numpy(shared), torch.from_numpy(fit.curve.copy())
    report = RefitReport(fit.version, steps, metrics, *tensors, states, model.experience, new)
    return model, fit, new, report


def _choose_origin(model: Model, settings: Settings, steps: int, warming: bool) -> Origin:
    """Return the kind of groups that the model can support."""
    if settings.objective == "dynamics" or not model.plan.stake:
        return Origin.DYNAMICS
    lost = model.plan.idles and not warming and not readiness.is_exhausted(model, steps)
    return Origin.SPREAD if lost else Origin.CONTROL
