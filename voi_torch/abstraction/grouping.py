"""From a model to groups: keep the partition while it serves, and search when it does not."""

from typing import NamedTuple

import numpy as np
import torch

from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.compression import FEATURE_TOLERANCE, Compressor
from voi_torch.mdp.dynamics import dynamics_problem
from voi_torch.mdp.levels import Level, group_costs, measure, squared_term
from voi_torch.mdp.model import Model
from voi_torch.mdp.rehearsal import refine_for_agent
from voi_torch.solver import Problem, partition

_N_CANDIDATES = 3
#: A search waits until the loss has risen by this many tolerances: new groups must be learned.
_SLACK = 4
#: The most groups that one refit may add under an agent, which shuns ids it has not valued yet.
_NEW_GROUPS = 4


class Grouping(NamedTuple):
    """Groups of a model's units.

    Attributes:
        problem: What the groups were fitted to.
        path: The levels of the search, or none if the old groups were kept.
        compressor: What searched, if the search can go on.
    """

    problem: Problem
    level: Level
    path: list[Level]
    compressor: Compressor | None = None


def unit_features(model: Model, settings: Settings, seed: int) -> np.ndarray | None:
    """Return the user's features for the model's units, first parting units that differ in them."""
    features = settings.features_of(model.states)
    if features is None or not model.decoded:
        return features
    weights = np.full(len(features), 1 / len(features))
    problem = Problem(torch.from_numpy(weights), [squared_term(features, weights)])
    n_kinds = 1
    while True:
        kinds = partition(problem, n_kinds, seed, effort=0)[0].numpy()
        if measure(problem, kinds).distortion <= FEATURE_TOLERANCE / 2 or n_kinds == settings.n_ids:
            break
        n_kinds = min(max(n_kinds + 1, n_kinds * 3 // 2), settings.n_ids)
    model.separate(kinds)
    sums = [np.bincount(model.units, column) for column in features.T]
    return np.transpose(sums / np.bincount(model.units))


def for_control(
    model: Model,
    settings: Settings,
    features: np.ndarray | None,
    old: np.ndarray | None,
    old_actions: np.ndarray,
    habits: np.ndarray | None,
    accepted: float | None,
    review: bool,
    seed: int,
) -> Grouping:
    """Return few groups whose policy loses little, as close to the present ones as will do.

    Args:
        old: The present ids of the units, with -1 for a new one, or ``None`` to start afresh.
        old_actions: The action that each id stands for.
        habits: If an agent follows the ids, the wrong action that it takes at each, or -1.
        accepted: The loss of the last search's best, or ``None`` if changes harm no one.
        review: Search even if the present groups will do, in case fewer would.
    """
    preferred = None if old is None else np.where(old < 0, -1, old_actions[old])
    compressor = _compressor(model, settings, features, preferred)
    n_units = model.pooled.n_states
    if settings.objective == "decode" and model.decoded and n_units <= settings.n_ids:
        level = compressor.judge(np.arange(n_units))
        return Grouping(compressor.problem, level, [level])
    if old is not None and habits is not None:
        old = np.where(habits[old] < 0, old, -1)
    known, most = [], settings.n_ids
    if old is not None and old.max() >= 0:
        kept = compressor.judge(compressor.place(old, old_actions))
        if compressor.passes(kept) and not review:
            return Grouping(compressor.problem, kept, [])
        # Move only the states whose action has changed. Each id then keeps its meaning.
        staying = np.where(preferred == compressor.actions, old, -1)
        mended = compressor.judge(compressor.place(staying, old_actions))
        known = [mended] if habits is not None else [kept, mended]
        best = min(known, key=compressor.cost)
        # An agent that is doing well needs no new groups, whatever the model expects of it.
        content = habits is not None and habits.max() < 0
        limit = settings.tolerance if accepted is None else accepted + _SLACK * settings.tolerance
        bearable = best.loss <= limit and not review
        if (content or bearable) and best.blur <= FEATURE_TOLERANCE:
            return Grouping(compressor.problem, best, [])
        if habits is not None and features is None:
            most = best.n_groups + _NEW_GROUPS
    path = compressor.search(seed, most)
    return Grouping(compressor.problem, min(known + path, key=compressor.cost), path, compressor)


def spread(
    model: Model,
    settings: Settings,
    features: np.ndarray | None,
    old: np.ndarray | None,
    old_actions: np.ndarray,
) -> Grouping:
    """Use every id. Until a goal is known, an agent needs to tell places apart to look for it."""
    preferred = None if old is None else np.where(old < 0, -1, old_actions[old])
    compressor, n_units = _compressor(model, settings, features, preferred), model.pooled.n_states
    if n_units <= settings.n_ids:
        level = compressor.judge(np.arange(n_units))
        level = level._replace(actions=np.full(n_units, -1))
    else:
        used, actions = np.unique(compressor.actions, return_inverse=True)
        keys = np.arange(n_units) if model.decoded else model.states
        level = compressor.judge(keys % (settings.n_ids // len(used)) * len(used) + actions)
    return Grouping(compressor.problem, level, [level])


def as_held(model: Model, settings: Settings, labels: np.ndarray, seed: int) -> Grouping:
    """Measure a partition that stays."""
    if settings.objective != "dynamics" and model.plan.stake:
        compressor = _compressor(model, settings)
        return Grouping(compressor.problem, compressor.judge(labels), [])
    problem = dynamics_problem(model.pooled, settings.lag, seed)
    return Grouping(problem, _measured(model, settings, problem, labels), [])


def _compressor(
    model: Model,
    settings: Settings,
    features: np.ndarray | None = None,
    preferred: np.ndarray | None = None,
) -> Compressor:
    s = settings
    return Compressor(model.plan, s.n_ids, s.tolerance, features, preferred, strict=s.cells)


def _measured(model: Model, settings: Settings, problem: Problem, labels: np.ndarray) -> Level:
    level = measure(problem, labels)
    loss = _compressor(model, settings).judge(labels).loss if model.plan.stake else 0.0
    return level._replace(loss=loss)


def sharpened(
    model: Model, settings: Settings, features: np.ndarray | None, found: Grouping, seed: int
) -> Grouping:
    """Add a few groups, for an agent that keeps missing the difference between two actions."""
    level = best = found.level
    compressor = _compressor(model, settings, features, level.actions[level.labels])
    while level.n_groups < found.level.n_groups + _NEW_GROUPS:
        if (finer := compressor.split(level, seed)) is None:
            break
        level = finer
        if level.loss <= max(found.level.loss, settings.tolerance):
            best = level
    return found._replace(level=best)


def rehearsed(model: Model, found: Grouping, seed: int) -> Grouping:
    """Split the groups of a search further, if a plain agent would do clearly better then."""
    if found.compressor is None:
        return found
    # Decoded classes still change after the warm-up, so a fine choice among them would not last.
    # Where steps are free, actions differ only by the discount, and finer groups are no steadier.
    steady = not model.decoded and model.plan.idle_value < 0
    levels = refine_for_agent(found.compressor, found.level, seed, steady)
    coarser = [level for level in found.path if level.n_groups < found.level.n_groups]
    return found._replace(level=levels[-1], path=coarser + levels)


def for_dynamics(
    model: Model, settings: Settings, features: np.ndarray | None, old: np.ndarray | None, seed: int
) -> Grouping:
    """Return the groups that predict the future best, whatever the rewards."""
    problem = dynamics_problem(model.pooled, settings.lag, seed, features)
    start = None
    if old is not None:
        nearest = group_costs(problem, old, settings.n_ids).argmin(axis=1)
        start = torch.from_numpy(np.where(old < 0, nearest, old))[None]
    labels = partition(problem, settings.n_ids, seed, start, effort=0)[0].numpy()
    level = _measured(model, settings, problem, labels)
    whole = _measured(model, settings, problem, np.zeros_like(labels))
    return Grouping(problem, level, [whole, level])


def soft_rows(model: Model, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's group and those next closest, and its soft assignments to them."""
    labels, problem = grouping.level.labels, grouping.problem
    if model.decoding is not None:
        candidates, chances = labels[model.candidates], model.decoding.chances + 1e-12
    else:
        own = torch.from_numpy(labels)[None]
        groups = problem.gather(own, grouping.level.n_groups)
        scores = groups.alpha.log() - grouping.level.beta * problem.costs(groups)[0]
        scores.scatter_(
            1, own.T, scores.amax(1, keepdim=True).nextafter(scores.new_ones(1) * np.inf)
        )
        top = scores.topk(min(_N_CANDIDATES, scores.shape[1]))
        candidates, chances = top.indices.numpy(), top.values.softmax(1).numpy()
    # The largest entry of a row must be the state's id, even if the others share a group.
    others = chances[:, 1:].sum(axis=1, keepdims=True)
    chances[:, 1:] *= np.minimum(1, 0.99 * chances[:, :1] / others.clip(min=1e-300))
    return candidates, chances / chances.sum(axis=1, keepdims=True)
