"""Optimistic exploration: a plan to reach what is untried, kept fresh by Q-learning."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voi_torch.mdp.experience import Experience, RewardScale
from voi_torch.mdp.planning import solve

_CELL_EPSILON = 0.1
#: Steps between two plans: at least this many, and this share of all so far.
_LEAST_PATIENCE, _PATIENCE = 25, 0.01


@dataclass
class Actor:
    """Acts greedily on a table of action values, in which several states may share a row.

    Attributes:
        rows: The row of each ground state.
        prior: The action values of a state that has no row yet.
        scale: Turns rewards into the table's units.
    """

    rows: dict[int, int]
    q_values: list[list[float]]
    prior: list[float]
    discount: float
    scale: RewardScale
    rng: random.Random

    def act(self, state: int) -> int:
        q = self.q_values[self._row(state)]
        best = max(q)
        if q.count(best) == 1:
            return q.index(best)
        ties = [action for action, value in enumerate(q) if value == best]
        return ties[int(self.rng.random() * len(ties))]

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        """Take note of one step."""
        raise NotImplementedError

    def _row(self, state: int) -> int:
        if (row := self.rows.get(state)) is None:
            self.q_values.append(self.prior.copy())
            row = self.rows[state] = len(self.q_values) - 1
        return row

    def _target(self, reward: float, successor: int, ended: bool) -> float:
        target = (reward - self.scale.offset) / self.scale.unit
        if ended:
            return target
        return target + self.discount * max(self.q_values[self._row(successor)])

    def saved(self) -> dict[str, Any]:
        """Return the arrays that ``load`` reads."""
        return {
            "rows": np.array(list(self.rows.items()), dtype=np.int64).reshape(-1, 2),
            "q_values": [*self.q_values, self.prior],
            "scale": self.scale,
            "random": self.rng.getstate()[1],
        }

    @staticmethod
    def _load_table(saved: Mapping[str, Any], discount: float) -> tuple[Any, ...]:
        rows, q_values, scale = saved["rows"], saved["q_values"], saved["scale"]
        if len(rows) and not 0 <= rows[:, 1].min() <= rows[:, 1].max() < len(q_values) - 1:
            raise ValueError("The saved explorer is damaged: its entries do not fit together.")
        rng = random.Random(0)
        rng.setstate((rng.getstate()[0], tuple(saved["random"].tolist()), None))
        *table, prior = q_values.tolist()
        return dict(rows.tolist()), table, prior, discount, RewardScale(*scale.tolist()), rng


@dataclass
class Explorer(Actor):
    """Heads for what is untried or uncertain and, failing that, for reward.

    Attributes:
        epsilon: The share of random actions. Even a small one would end most deep searches.
        tries: How often each row's actions were taken.
        bonus: Added to the reward of a pair, over the root of its tries.
        least_step: The step size of Q-learning never falls below this.
        patience: The steps to take before planning anew.
        news: The pairs tried for the first time since the plan.
    """

    tries: list[list[float]]
    bonus: float
    least_step: float
    patience: float
    news: float = 0.0
    epsilon: float = 0.0

    @classmethod
    def planned(
        cls,
        rows: dict[int, int],
        experience: Experience,
        scale: RewardScale,
        discount: float,
        seed: int,
        cells: bool = False,
    ) -> Self:
        """Plan in ``experience``, whose rewards are in the units of ``scale``.

        Args:
            cells: The states are cells of a continuous space. Their outcomes vary because they
                blur, which no further try will mend, so random actions replace the bonus.
        """
        e, (low, high) = experience, experience.reward_range
        transitions, rewards = e.transitions(), e.pair_means(e.sums[1])
        bonus = 0.0 if cells else 1.0  # With no reward in sight, look where the tries are fewest.
        if bonus and (low or high):
            known = solve(transitions, rewards, discount).max(axis=1)
            bonus = math.sqrt(e.return_variance(known, discount))
        # An untried pair may pay a whole range more than any reward seen, for ever. An untried
        # cell is mostly the edge of a known region, and gets only the benefit of a tie.
        optimism = (max(high, 0) + (1e-3 if cells else 1) + bonus) / (1 - discount)
        q_values = rewards
        if e.n_states:
            rewards = rewards + bonus / np.sqrt(e.tries.clip(min=1))
            q_values = solve(transitions, np.where(e.tries > 0, rewards, optimism), discount)
        table = rows, q_values.tolist(), [optimism] * e.n_actions, discount, scale
        patience = max(_LEAST_PATIENCE, _PATIENCE * e.weights.sum())
        least_step = max(1 / e.branching, 0.1)
        numbers = bonus, least_step, patience, 0.0, _CELL_EPSILON * cells
        return cls(*table, random.Random(seed), e.tries.tolist(), *numbers)

    def act(self, state: int) -> int:
        if self.epsilon and self.rng.random() < self.epsilon:
            return int(self.rng.random() * len(self.prior))
        return super().act(state)

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        row = self._row(state)
        while len(self.tries) <= row:
            self.tries.append([0.0] * len(self.prior))
        q, tries = self.q_values[row], self.tries[row]
        tries[action] = n = tries[action] + 1
        target = self._target(reward, successor, ended) + self.bonus / math.sqrt(n)
        q[action] += max(1 / n, self.least_step) * (target - q[action])
        self.patience -= 1
        self.news += n == 1
        if not self.scale.covers(reward, ended):
            self.patience, self.news = 0, self.news + 1

    @property
    def stale(self) -> bool:
        """Whether to plan anew. Q-learning is slow to give up a region that has been exhausted."""
        return self.patience <= 0 < self.news

    def saved(self) -> dict[str, Any]:
        numbers = [self.bonus, self.least_step, self.patience, self.news, self.epsilon]
        return {**super().saved(), "tries": np.ravel(self.tries), "numbers": numbers}

    @classmethod
    def load(cls, saved: Mapping[str, Any], discount: float) -> Self:
        table = cls._load_table(saved, discount)
        tries, numbers = saved["tries"], saved["numbers"]
        return cls(*table, *(tries.reshape(-1, len(table[2])).tolist(), *numbers.tolist()))
