"""One refit, as a function from counts and the last fit to the next."""

import time
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from voi_torch.abstraction import grouping, readiness
from voi_torch.abstraction.partition import Partition, carry, inherit_ids, overlap
from voi_torch.abstraction.report import RefitReport
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp import decoding
from voi_torch.mdp.compression import Compressor
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.dynamics import dynamics_problem
from voi_torch.mdp.experience import Experience
from voi_torch.mdp.levels import entropy, measure
from voi_torch.mdp.model import Model

# What the present partition came from.
NOTHING, CONTROL, DYNAMICS, GIVEN = range(4)


def _no_integers() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Fit:
    """What one refit leaves for the next, besides the partition.

    Attributes:
        states: The states seen, to which ``classes``, ``values`` and ``policy`` belong.
        classes: The last decoding, or nothing if the states are not pooled.
        rejected: The step at which a decoding was last found useless.
        quiet: How many refits in a row, since the warm-up, found nothing to change.
        accepted: The loss of the groups that the last search chose.
        released: Whether an agent may have learned from the ids.
    """

    version: int = 0
    steps: int = 0
    n_pairs: int = 0
    states: np.ndarray = field(default_factory=_no_integers)
    classes: np.ndarray = field(default_factory=_no_integers)
    policy: np.ndarray = field(default_factory=_no_integers)
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    origin: int = NOTHING
    rejected: int = 0
    quiet: int = 0
    accepted: float = 0.0
    released: bool = False
    ready: bool = False


def build_model(
    counts: TransitionCounts, settings: Settings, last: Fit
) -> tuple[Model, np.ndarray | None, int]:
    """Return the counts' model, the user's features for its units, and the new ``Fit.rejected``."""
    states, experience = counts.experience()
    if not len(states):
        return Model(states, experience, settings.discount), None, 0
    seed, settled = settings.seed_at(counts.steps), last.steps == counts.steps
    found, rejected = None, last.rejected
    if len(last.classes) or (
        not settled and _should_decode(experience, settings, last, counts.steps)
    ):
        classes = carry(last.states, last.classes, states, -1) if len(last.classes) else None
        found = decoding.decode(
            experience, classes, seed, settings.objective != "dynamics", settled
        )
        if settings.objective != "decode" and not decoding.helps(experience, found):
            found, rejected = None, counts.steps
    values = (
        carry(last.states, last.values, states, last.values.mean()) if len(last.values) else None
    )
    model = Model(states, experience, settings.discount, found, values)
    return model, grouping.unit_features(model, settings, seed), rejected


def _should_decode(experience: Experience, settings: Settings, last: Fit, steps: int) -> bool:
    if settings.objective in ("decode", "compress"):
        return settings.objective == "decode"
    if steps < last.rejected * (8 if last.ready else 2):
        return False
    return (
        experience.branching >= 1.5
        if settings.objective == "dynamics"
        else decoding.could_help(experience)
    )


def refit(
    counts: TransitionCounts,
    settings: Settings,
    last: Fit,
    old: Partition,
    *,
    hold: bool,
    exploring: bool,
    scheduled: bool,
) -> tuple[Model, Fit, Partition, RefitReport]:
    """Plan anew and, unless ``hold``, regroup. Nothing that is passed in changes.

    Args:
        exploring: Whether the planner, not an agent, chose the latest actions.
        scheduled: Whether the schedule asked for this refit, not the user.
    """
    started, seed = time.perf_counter(), settings.seed_at(counts.steps)
    model, features, rejected = build_model(counts, settings, last)
    states, visits = model.states, model.experience.visits
    for_control = settings.objective != "dynamics" and model.plan.stake > 0
    n_pairs = int((model.experience.tries > 0).sum())
    batch = counts.steps - last.steps
    covered = readiness.is_covered(model, batch, len(last.states), last.n_pairs)
    ready = last.ready or readiness.is_ready(
        model, settings, counts.steps, covered, carry(last.states, last.policy, states, -1)
    )
    fit = replace(
        last,
        version=last.version + 1,
        steps=counts.steps,
        n_pairs=n_pairs,
        states=states,
        classes=_no_integers() if model.decoding is None else model.decoding.classes,
        policy=model.q_values.argmax(axis=1),
        values=model.plan.values[model.units],
        ready=ready,
        rejected=rejected,
    )

    warming = exploring and scheduled and not ready
    distinct = last.origin == NOTHING and settings.n_states == settings.n_ids
    if settings.objective != "dynamics" and features is None:
        # Ids that lose nothing are given up only for groups that rest on something.
        hold |= distinct and not (for_control and (covered or ready or exploring or not scheduled))
        hold |= warming and not for_control
    present = _unit_labels(model, old)
    origin = CONTROL if for_control else DYNAMICS
    new = old
    if hold:
        found = _as_held(model, settings, old, for_control, seed)
    else:
        handing_over = exploring and not warming and not last.released
        start = present if last.origin == origin and not handing_over else None
        if for_control:
            found = grouping.for_control(
                model, settings, features, start, old.actions, last.accepted, seed
            )
            if handing_over:
                found = grouping.rehearsed(found, seed)
        else:
            found = grouping.for_dynamics(model, settings, features, start, seed)
        afresh = not last.released and (handing_over or last.origin == NOTHING)
        new = _name_groups(model, found, old, afresh and (exploring or not distinct))
        fit = replace(fit, origin=origin, released=last.released or not warming)
        if found.path:
            curve = np.array(
                [(x.n_groups, x.information, x.distortion, x.loss) for x in found.path]
            )
            fit = replace(fit, curve=curve, accepted=found.level.loss)

    ids = new.ids_of(states)
    shared = overlap(old.ids_of(states), ids, visits, (new.n_ids, new.n_ids))
    metrics = {
        "n_groups": new.n_groups,
        "distortion": found.level.distortion,
        "information": entropy(shared.sum(axis=0)),
        "beta": found.level.beta,
        "churn": float(shared.sum() - shared.trace()),
        "coverage": float((model.pooled.tries[model.pooled.visits > 0] > 0).mean()),
        "value_loss": found.level.loss,
        "n_classes": model.pooled.n_states if model.decoded else 0,
    }
    if not for_control and model.plan.stake > 0:
        metrics["value_loss"] = (
            Compressor(model.plan, new.n_ids, 1.0).judge(found.level.labels).loss
        )
    calm = ready and metrics["churn"] < 0.01 and not (for_control and model.plan.idles)
    fit = replace(fit, quiet=last.quiet + 1 if calm else 0)
    metrics["refit_seconds"] = time.perf_counter() - started
    tensors = torch.from_numpy(shared), torch.from_numpy(fit.curve.copy())
    report = RefitReport(fit.version, fit.steps, metrics, *tensors, states, model.experience, new)
    return model, fit, new, report


def _unit_labels(model: Model, old: Partition, listed_only: bool = True) -> np.ndarray:
    """Return the id that most visits of each unit have, or -1 if none of its states has one."""
    ids = carry(old.states, old.ids, model.states, -1) if listed_only else old.ids_of(model.states)
    if not model.decoded:
        return ids
    shape = (model.pooled.n_states, old.n_ids + 1)
    weights = np.where(ids >= 0, model.experience.visits, 0)
    return overlap(model.units, ids + 1, weights, shape).argmax(axis=1) - 1


def _as_held(
    model: Model, settings: Settings, old: Partition, for_control: bool, seed: int
) -> grouping.Grouping:
    """Measure the partition that stays."""
    labels = _unit_labels(model, old, listed_only=False).clip(min=0)
    if for_control:
        compressor = Compressor(model.plan, old.n_ids, settings.tolerance)
        return grouping.Grouping(compressor.problem, compressor.judge(labels), [])
    problem = dynamics_problem(model.pooled, settings.lag, seed)
    return grouping.Grouping(problem, measure(problem, labels), [])


def _name_groups(model: Model, found: grouping.Grouping, old: Partition, afresh: bool) -> Partition:
    """Give the groups ids: ``0, 1, ...`` if ``afresh``, and otherwise those they inherit."""
    candidates, chances = grouping.soft_rows(model, found)
    visits, level = model.experience.visits, found.level
    # A state that was never left has no future to judge, but its past may reveal its class.
    listed = model.pooled.visits[model.units] > 0
    states, visits = model.states[listed], visits[listed]
    candidates, chances = candidates[listed], chances[listed]
    groups = candidates[:, 0]
    used = np.bincount(groups, minlength=level.n_groups) > 0
    names = np.zeros(level.n_groups, dtype=np.int64)
    if afresh:
        names[used] = np.arange(used.sum())
    else:
        shared = overlap(old.ids_of(states), groups, visits, (old.n_ids, level.n_groups))
        names[used] = inherit_ids(shared[:, used], old.actions, level.actions[used])
    names[~used] = names[used][0]
    actions = np.full(old.n_ids, -1) if afresh else old.actions.copy()
    actions[names[used]] = level.actions[used]
    # An unseen state is most like the states seen least, and gets the action best for them.
    rarity = (visits + 1) ** -2.0
    merits = np.append(rarity @ model.q_values[listed], 0)[level.actions]
    suited = used & (merits == merits[used].max())
    default = int(names[(np.bincount(groups, rarity, level.n_groups) * suited).argmax()])
    return Partition(old.n_states, states, names[candidates], chances, default, actions)
