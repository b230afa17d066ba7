"""Before an agent gets the groups: would plain Q-learning find their policy soon, and keep it?

A partition can have the right fixed point and still be slow to learn, when one large group hides
all progress towards a distant goal. No cheap statistic tells, so the learning is tried out in the
model. It can also be unsteady, when jumps between groups drown the difference between two actions.
"""

import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from voi_torch.mdp.compression import Compressor
from voi_torch.mdp.levels import Level
from voi_torch.mdp.planning import AGENT_EPSILON, Plan

_STEPS, _CHECKS, _EPISODE = 3000, 6, 200
_MAX_ENTRIES, _MAX_TRIALS, _MAX_GROUPS = 200_000, 3, 13
_SLOW_LOSS, _UNSTEADY = 0.1, 0.25
_LATER = 30_000


def refine_for_agent(compressor: Compressor, level: Level, seed: int, steady: bool) -> list[Level]:
    """Return ``level``, then finer ones if the last of them suits an agent clearly better.

    Args:
        steady: Look at steadiness as well as at speed.
    """
    e, levels = compressor.plan.experience, [level]
    if len(e.pairs) > _MAX_ENTRIES:
        return levels
    allowed = max(level.loss, compressor.tolerance)

    def finer() -> Iterator[int]:
        for place in itertools.count(1):
            if place == len(levels):
                if (split := compressor.split(levels[-1], seed)) is None:
                    return
                levels.append(split)
            yield place

    chosen, rehearsal = 0, _Rehearsal(compressor.plan, seed)
    # Where episodes never end, values climb for long, and each further group slows the agent.
    if steady and e.ended.any() and (base := _unsteadiness(compressor, level)) > _UNSTEADY:
        most = min(_MAX_GROUPS, e.n_states // 8)
        few = itertools.takewhile(lambda place: levels[place].n_groups <= most, finer())
        risks = {p: _unsteadiness(compressor, levels[p]) for p in few if levels[p].loss <= allowed}
        if risks and risks[best := min(risks, key=risks.__getitem__)] < base / 2:
            return levels[: best + 1]
    least, places = rehearsal.loss(level.labels), itertools.islice(finer(), _MAX_TRIALS)
    while least > _SLOW_LOSS and (place := next(places, 0)):
        if (
            levels[place].loss <= allowed
            and (loss := rehearsal.loss(levels[place].labels)) < least / 2
        ):
            chosen, least = place, loss
    return levels[: chosen + 1]


def _unsteadiness(compressor: Compressor, level: Level) -> float:
    """Return how many costly mistakes the noise in a trained agent's values makes at a time."""
    reduced, groups = compressor.reduced(level.labels), np.arange(level.n_groups)
    chances = np.full(reduced.q_values.shape, AGENT_EPSILON / reduced.experience.n_actions)
    chances[groups, reduced.policy] += 1 - AGENT_EPSILON
    tries = _LATER * np.bincount(level.labels, compressor.weights)[:, None] * chances
    # A running mean with step size a has a / 2 of the variance of its samples.
    noise = reduced.experience.return_variances(reduced.values, reduced.discount) / np.sqrt(
        4 + 4 * tries
    )
    noise += noise[groups, reduced.policy, None]
    flips = ndtr((reduced.q_values - reduced.values[:, None]) / np.sqrt(noise + 1e-300))
    flips[groups, reduced.policy] = 0
    total = 0.0
    for pair in (-flips).argsort(axis=None)[: min((flips > 0.005).sum(), 2 * _MAX_GROUPS)]:
        policy = reduced.policy.copy()
        policy[pair // flips.shape[1]] = pair % flips.shape[1]
        total += flips.flat[pair] * min(1, compressor.plan.loss(policy[level.labels]) / 0.1) ** 2
    return total


class _Rehearsal:
    """Runs Q-learning on groups of a plan's states, in its experience."""

    def __init__(self, plan: Plan, seed: int) -> None:
        self.plan, self._draw = plan, random.Random(seed).random
        e = plan.experience
        self._first = e.pairs.searchsorted(np.arange(e.tries.size + 1)).tolist()
        self._cuts = np.append(0, e.chances.cumsum()).tolist()
        self._starts = e.initial.cumsum()[:-1].tolist()
        means = e.sums[1] / e.weights
        self._outcomes = list(
            zip(e.successors.tolist(), means.tolist(), e.ended.tolist(), strict=True)
        )

    def loss(self, labels: np.ndarray, n_runs: int = 3) -> float:
        """Return the mean loss of the agent's greedy policy over the later part of its runs."""
        policies = [policy for _ in range(n_runs) for policy in self._run(labels.tolist())[2:]]
        losses = {policy: self.plan.loss(np.take(policy, labels)) for policy in set(policies)}
        return float(np.mean([min(losses[policy], 1) for policy in policies]))

    def _run(self, labels: list[int]) -> list[tuple[int, ...]]:
        draw, first, cuts = self._draw, self._first, self._cuts
        n_actions, discount = self.plan.experience.n_actions, self.plan.discount
        q = [[1e-9 * draw() for _ in range(n_actions)] for _ in range(max(labels) + 1)]
        tries = [[0] * n_actions for _ in q]
        state, left, policies = 0, 0, []
        for step in range(1, _STEPS + 1):
            if not left:
                state, left = bisect_left(self._starts, draw()), _EPISODE
            group, left = labels[state], left - 1
            row = q[group]
            action = int(draw() * n_actions) if draw() < AGENT_EPSILON else row.index(max(row))
            low, high = first[state * n_actions + action], first[state * n_actions + action + 1]
            if low < high:
                entry = bisect_left(cuts, cuts[low] + draw(), low + 1, high) - 1
                state, target, ended = self._outcomes[entry]
                if ended:
                    left = 0
                else:
                    target += discount * max(q[labels[state]])
                tries[group][action] += 1
                row[action] += (target - row[action]) / math.sqrt(tries[group][action])
            if step % (_STEPS // _CHECKS) == 0:
                policies.append(tuple(row.index(max(row)) for row in q))
        return policies
