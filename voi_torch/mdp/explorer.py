"""Optimistic exploration: a plan to reach what is untried, kept fresh by Q-learning."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from voi_torch.mdp.experience import Experience
from voi_torch.mdp.planning import solve
from voi_torch.mdp.saved import pack, unpack

_EPSILON = 0.1
_BONUS = 0.3


@dataclass
class Explorer:
    """Chooses actions between two refits. States of one class share a row of the tables."""

    rows: dict[int, int]
    q_values: list[list[float]]
    tries: list[list[float]]
    n_actions: int
    discount: float
    optimism: float
    bonus: float
    least_step: float
    rng: random.Random

    @classmethod
    def plan(
        cls,
        states: np.ndarray,
        units: np.ndarray,
        experience: Experience,
        discount: float,
        seed: int,
    ) -> "Explorer":
        """Plan in ``experience``, whose rows are the ``units`` of the ground ``states``."""
        e, (low, high) = experience, experience.reward_range
        optimism = 1.0 if low == high == 0 else max(high, 0) / (1 - discount)
        q, bonus = np.zeros((0, e.n_actions)), 0.0
        if len(states):
            transitions, rewards = e.transitions(), e.pair_means(e.sums[1])
            known = solve(transitions, rewards, discount).max(axis=1)
            bonus = _BONUS * _deviation(e, discount * known.take(e.successors) * ~e.ended)
            rewards = np.where(e.tries > 0, rewards + bonus / np.sqrt(e.tries + 1e-12), optimism)
            q = solve(transitions, rewards.clip(max=optimism + bonus), discount)
        rows = dict(zip(states.tolist(), units.tolist(), strict=True))
        settings = (e.n_actions, discount, optimism, bonus, max(1 / e.branching, 0.1))
        return cls(rows, q.tolist(), e.tries.tolist(), *settings, random.Random(seed))

    @classmethod
    def idle(cls, n_actions: int) -> "Explorer":
        """Return an explorer that knows nothing."""
        return cls({}, [], [], n_actions, 0.0, 0.0, 0.0, 0.0, random.Random(0))

    def _row(self, state: int) -> int:
        if (row := self.rows.get(state)) is None:
            self.q_values.append([self.optimism] * self.n_actions)
            self.tries.append([0.0] * self.n_actions)
            row = self.rows[state] = len(self.q_values) - 1
        return row

    def act(self, state: int) -> int:
        draw = self.rng.random
        if draw() < _EPSILON:
            return int(draw() * self.n_actions)
        q = self.q_values[self._row(state)]
        best = max(q)
        if q.count(best) == 1:
            return q.index(best)
        ties = [action for action, value in enumerate(q) if value == best]
        return ties[int(draw() * len(ties))]

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        row = self._row(state)
        q, tries = self.q_values[row], self.tries[row]
        tries[action] = n = tries[action] + 1
        target = reward + self.bonus / math.sqrt(n)
        if not ended:
            target += self.discount * max(self.q_values[self._row(successor)])
        q[action] += max(1 / n, self.least_step) * (target - q[action])

    def state_dict(self) -> dict[str, Tensor]:
        return pack(
            {
                "rows": np.array(list(self.rows.items()), dtype=np.int64).reshape(-1, 2),
                "tables": np.reshape(
                    [self.q_values, self.tries], (2, len(self.tries), self.n_actions)
                ),
                "settings": [self.discount, self.optimism, self.bonus, self.least_step],
                "random": self.rng.getstate()[1],
            }
        )

    @classmethod
    def load(cls, state_dict: Mapping[str, Any]) -> "Explorer":
        rows, tables, settings, words = unpack(
            state_dict, rows=int, tables=float, settings=float, random=int
        )
        rng = random.Random(0)
        rng.setstate((rng.getstate()[0], tuple(words.tolist()), None))
        q_values, tries = tables.tolist()
        discount, optimism, bonus, least_step = settings.tolist()
        n_actions, rows = tables.shape[2], dict(rows.tolist())
        return cls(rows, q_values, tries, n_actions, discount, optimism, bonus, least_step, rng)


def _deviation(experience: Experience, next_values: np.ndarray) -> float:
    """Return the pooled deviation of reward plus next value within pairs."""
    weights, rewards, squares = experience.sums
    returns = rewards + weights * next_values
    total = (squares + next_values * (rewards + returns)).sum()
    explained = (experience.per_pair(returns) * experience.pair_means(returns)).sum()
    freedom = (experience.tries - 1).clip(min=0).sum()
    return math.sqrt(max(total - explained, 0) / max(freedom, 1))
