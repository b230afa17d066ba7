"""What the models predict: the returns of episodes, and the latest steps."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import Partition, carry
from voi_torch.exploration.audit import Returns
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.planning import Plan


class Errors(NamedTuple):
    """How well a model of the earlier steps predicts the latest. ``Diagnosis`` explains them."""

    reward_error: float
    next_group_error: float
    new_share: float


def expected_returns(
    model: Model, reduced: Plan, trusted: bool, blurred: bool, horizon: int
) -> Returns:
    """Return the predictions for episodes of at most ``horizon`` steps."""
    plan, scale, none = model.plan, model.scale, np.zeros((0, 2))
    plain = Plan(model.pooled, model.discount) if model.cells else plan  # With no margin.
    policies = [plain.chances_of(plan.best), *([plain.uniform] if trusted else [])]
    lengths = np.array([horizon, (1 - model.discount**horizon) / (1 - model.discount)])
    unit = scale.unit if scale.unit < math.inf else 1.0
    promised, *modelled = (
        plain.episode_returns(policy, horizon) * unit + scale.offset * lengths
        for policy in policies
    )
    predicted = reduced.episode_returns(reduced.chances_of(reduced.best), horizon)[0]
    idle = (plan.usual_reward * unit + scale.offset) * horizon
    if model.cells or math.isclose(idle, promised[0], rel_tol=1e-3, abs_tol=1e-9):
        idle = -math.inf
    random = np.ravel(modelled or [0.0, 0.0])
    return Returns(none, none, predicted, promised[0], random, idle, blurred)


def held_out_errors(counts: TransitionCounts, partition: Partition, n_steps: int) -> Errors:
    """Predict the last ``n_steps`` steps from the others, pooled over the ids."""
    states, every, latest = counts.split(n_steps)
    earlier = replace(every, sums=every.sums - latest.sums)
    if not (total := latest.weights.sum()) or earlier.weights.sum() < 0.5:
        return Errors(math.nan, math.nan, math.nan)
    seen = earlier.visits + np.bincount(every.successors, earlier.weights, len(states)) > 1e-6
    # Whatever id a new state has got since, it was predicted as any other new one.
    ids = carry(states[seen], partition.ids_of(states[seen]), states, partition.n_ids)
    old, new = (e.pooled(ids, partition.n_ids + 1) for e in (earlier, latest))
    tried = old.tries[old.slots] > 1e-6
    mean = earlier.sums[1].sum() / earlier.weights.sum()
    rewards = np.where(tried, old.pair_means(old.sums[1])[old.slots], mean)
    squares = (new.sums[2] - 2 * rewards * new.sums[1] + rewards**2 * new.weights).sum()
    chances = old.weights / np.where(tried, old.tries[old.slots], np.inf)
    return Errors(
        math.sqrt(max(squares, 0) / total),
        float(1 - chances @ new.weights / total),
        float(latest.weights @ ~seen[every.successors] / total),
    )
