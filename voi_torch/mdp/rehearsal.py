"""Rehearsal: how soon a plain agent learns on given groups, tried out in the model.

A partition can have the right fixed point and still be slow to learn, for example when one large
group hides all progress towards a distant goal. No cheap statistic tells; a short trial does.
"""

import math
import random
from bisect import bisect_left

import numpy as np

from voi_torch.mdp.planning import AGENT_EPSILON, Plan

_STEPS, _CHECKS, _EPISODE = 3000, 6, 200


class Rehearsal:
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
