"""From a model to groups: keep the partition while it serves, and search when it does not."""

from typing import NamedTuple

import numpy as np
import torch

from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.compression import (
    FEATURE_TOLERANCE,
    Compressor,
    Level,
    complete,
    measure,
    squared_term,
)
from voi_torch.mdp.dynamics import dynamics_problem
from voi_torch.mdp.model import Model
from voi_torch.solver import Problem, partition

_N_CANDIDATES = 3


class Grouping(NamedTuple):
    """Groups of a model's units.

    Attributes:
        problem: What the groups were fitted to.
        path: The levels of the search, or none if the old groups were kept.
    """

    problem: Problem
    level: Level
    path: list[Level]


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
    accepted: float,
    review: bool,
    seed: int,
) -> Grouping:
    """Return few groups whose policy loses little.

    Args:
        old: The present groups of the units, with -1 for a new one.
        accepted: The shortfall that they had when they were chosen.
        review: Search even if they still serve, in case far fewer would.
    """
    compressor = Compressor(model.plan, settings.tolerance, features)
    n_units = model.pooled.n_states
    if model.decoded and n_units <= settings.n_ids and KEEP_CLASSES:
        level = compressor.judge(np.arange(n_units))
        return Grouping(compressor.problem, level, [level])
    kept = None if old is None else compressor.judge(complete(compressor.problem, old))
    serves = kept is not None and kept.shortfall <= 1.2 * accepted + 2
    if kept is not None and serves and not review:
        return Grouping(compressor.problem, kept, [])
    path = compressor.grow(settings.n_ids, seed)
    best = min(path, key=lambda level: max(level.shortfall, 1))
    if kept is not None and (
        best.n_groups > 0.7 * kept.n_groups if serves else kept.shortfall <= best.shortfall
    ):
        best = kept
    return Grouping(compressor.problem, best, path)


KEEP_CLASSES = False


def for_dynamics(
    model: Model, settings: Settings, features: np.ndarray | None, old: np.ndarray | None, seed: int
) -> Grouping:
    """Return the groups that predict the future best, whatever the rewards."""
    problem = dynamics_problem(model.pooled, settings.lag, seed, features)
    start = None if old is None else torch.from_numpy(complete(problem, old))[None]
    level = measure(problem, partition(problem, settings.n_ids, seed, start, effort=0)[0].numpy())
    whole = measure(problem, np.zeros_like(level.labels))
    return Grouping(problem, level, [whole, level])


def soft_rows(model: Model, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's group and those next closest, and its soft assignments to them."""
    labels, problem = grouping.level.labels, grouping.problem
    if model.decoding is not None and model.decoded:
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
