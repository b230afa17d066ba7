"""Optimistic exploration: a plan to reach what is untried, kept fresh by Q-learning."""

import math
import random
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voi_torch.exploration.actor import Actor, Row, Table
from voi_torch.mdp.experience import Experience, RewardScale
from voi_torch.mdp.planning import solve

_CELL_EPSILON = 0.1
#: Steps between two plans: at least this many, and this share of all so far.
_LEAST_PATIENCE, _PATIENCE = 25, 0.01


@dataclass
class Explorer(Actor):
    """Heads for what is untried or uncertain and, failing that, for reward.

    Attributes:
        epsilon: The share of random actions. Even a small one would end most deep searches.
        bonus: Added to the reward of a pair, over the root of its tries.
        least_step: The step size of Q-learning never falls below this.
        patience: The steps to take before planning anew.
        news: The pairs tried for the first time since the plan.
    """

    bonus: float
    least_step: float
    patience: float
    news: float = 0.0
    epsilon: float = 0.0

    @classmethod
    def planned(
        cls,
        rows: np.ndarray,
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
            known = solve(e, transitions, rewards, discount)[1]
            bonus = math.sqrt(e.return_variance(known, discount))
        # An untried pair may pay a whole range more than any reward seen, for ever. An untried
        # cell is mostly the edge of a known region, and gets only the benefit of a tie.
        optimism = (max(high, 0) + (1e-3 if cells else 1) + bonus) / (1 - discount)
        q_values = rewards
        if e.n_states:
            rewards = rewards + bonus / np.sqrt(e.tries.clip(min=1))
            rewards[e.tries == 0] = -np.inf
            q_values = solve(e, transitions, np.where(e.untried, optimism, rewards), discount)[0]
        table = Table.of(rows, e, q_values, np.full(e.n_actions, optimism))
        patience = max(_LEAST_PATIENCE, _PATIENCE * e.weights.sum())
        least_step = max(1 / e.branching, 0.1)
        numbers = bonus, least_step, patience, 0.0, _CELL_EPSILON * cells
        return cls(table, discount, scale, random.Random(seed), *numbers)

    def act(self, state: int, legal: list[int] | None = None) -> int:
        if self.epsilon and self.rng.random() < self.epsilon:
            actions = legal or range(self.n_actions)
            return actions[int(self.rng.random() * len(actions))]
        return super().act(state, legal)

    def _untried_value(self, row: Row) -> float:
        return self._prior if row.n_untried > 0 else -math.inf

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        row = self._by_state.get(state) or self._row(state)
        row.tries[action] = n = row.tries.get(action, 0.0) + 1
        target = self._target(reward, successor, ended) + self.bonus / math.sqrt(n)
        row.n_untried -= action not in row.q_values
        q = row.q_values.get(action, self._prior)
        row.q_values[action] = q + max(1 / n, self.least_step) * (target - q)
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
        return {**super().saved(), "numbers": numbers}
