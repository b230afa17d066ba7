"""Optimistic exploration: a plan to reach what is untried, kept fresh by Q-learning."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from voi_torch.mdp.experience import Experience
from voi_torch.mdp.planning import solve
from voi_torch.mdp.saved import pack, unpack

_EPSILON = 0.1
_BONUS = 0.3
_BLIND_BONUS = 0.01
_LEAST_PATIENCE, _PATIENCE = 50, 0.02
_NUMBERS = ("discount", "optimism", "bonus", "least_step", "patience", "news", "curious")


@dataclass
class Explorer:
    """Chooses actions between two refits. States of one class share a row of the tables.

    Attributes:
        rows: The row of each ground state.
        optimism: The value of an untried pair.
        bonus: Added to the reward of a tried pair, over the root of its tries.
        least_step: The step size of Q-learning never falls below this.
        patience: The steps to take before planning anew. Infinite if states are pooled.
        news: The pairs tried for the first time since the plan.
        curious: Whether tried pairs get a bonus at all.
    """

    rows: dict[int, int]
    q_values: list[list[float]]
    tries: list[list[float]]
    n_actions: int
    rng: random.Random
    discount: float = 0.0
    optimism: float = 1.0
    bonus: float = 0.0
    least_step: float = 1.0
    patience: float = _LEAST_PATIENCE
    news: float = 0.0
    curious: float = True

    @classmethod
    def blank(
        cls, n_actions: int, discount: float = 0.0, seed: int = 0, curious: bool = True
    ) -> "Explorer":
        """Return an explorer that knows nothing."""
        return cls({}, [], [], n_actions, random.Random(seed), discount, curious=curious)

    def planned(
        self, states: np.ndarray, experience: Experience, units: np.ndarray | None = None
    ) -> "Explorer":
        """Plan in ``experience``, whose rows are the ground ``states`` or else their ``units``."""
        e, (low, high), discount = experience, experience.reward_range, self.discount
        if not len(states):
            return self
        transitions, rewards = e.transitions(), e.pair_means(e.sums[1])
        if not self.curious:
            bonus = 0.0
        elif low == high == 0:  # With no reward in sight, look where the tries are fewest.
            bonus = _BLIND_BONUS
        else:
            known = solve(transitions, rewards, discount).max(axis=1)
            scatter = (e.tries * e.return_variances(known, discount)).sum()
            bonus = _BONUS * math.sqrt(scatter / max((e.tries - 1).clip(min=0).sum(), 1))
        optimism = (max(high, 0) + bonus) / (1 - discount) + (low == high == 0)
        rewards = np.where(e.tries > 0, rewards + bonus / np.sqrt(e.tries.clip(min=1)), optimism)
        rows = range(len(states)) if units is None else units.tolist()
        patience = max(_LEAST_PATIENCE, _PATIENCE * e.weights.sum())
        return replace(
            self,
            rows=dict(zip(states.tolist(), rows, strict=True)),
            q_values=solve(transitions, rewards, discount).tolist(),
            tries=e.tries.tolist(),
            optimism=optimism,
            bonus=bonus,
            least_step=max(1 / e.branching, 0.1),
            patience=patience if units is None else math.inf,
            news=0.0,
        )

    @property
    def stale(self) -> bool:
        """Whether to plan anew. Q-learning is slow to give up a region that has been exhausted."""
        return self.patience <= 0 < self.news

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
        self.patience -= 1
        self.news += n == 1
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
                "settings": [float(getattr(self, name)) for name in _NUMBERS],
                "random": self.rng.getstate()[1],
            }
        )

    @classmethod
    def load(cls, state_dict: Mapping[str, Any]) -> "Explorer":
        rows, tables, settings, words = unpack(
            state_dict, rows=int, tables=float, settings=float, random=int
        )
        if len(rows) and not 0 <= rows[:, 1].min() <= rows[:, 1].max() < tables.shape[1]:
            raise ValueError("The saved explorer is damaged: its entries do not fit together.")
        rng = random.Random(0)
        rng.setstate((rng.getstate()[0], tuple(words.tolist()), None))
        q_values, tries = tables.tolist()
        numbers = dict(zip(_NUMBERS, settings.tolist(), strict=True))
        return cls(dict(rows.tolist()), q_values, tries, tables.shape[2], rng, **numbers)
