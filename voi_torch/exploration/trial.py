"""Playing a plan in real episodes, to see whether it earns what the model predicts."""

import math
from dataclasses import dataclass
from typing import Any

from voi_torch.exploration.actor import Actor, Row


@dataclass
class Trial(Actor):
    """Follows fixed action values, and adds up their temporal-difference errors.

    Over an episode those add up to its return less the predicted one. Unlike returns, they need
    no account of which environment a step came from, or of where time limits cut in.
    """

    errors: float = 0.0
    steps: float = 0.0
    endings: float = 0.0
    squares: float = 0.0

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        error = self._target(reward, successor, ended) - self._value(state)
        self.errors += error
        self.squares += error * error
        self.steps += 1
        self.endings += ended

    def _untried_value(self, row: Row) -> float:
        return -math.inf if row.q_values else self._prior

    def _best_untried(self, row: Row, legal: list[int] | None) -> list[int]:
        actions = super()._best_untried(row, legal)
        prior = self.table.prior[actions]
        return [action for action, best in zip(actions, prior == prior.max(), strict=True) if best]

    @property
    def gap(self) -> float:
        """How far an episode's discounted return was from the prediction, less a standard error."""
        return self._per_episode(abs(self.errors) - math.sqrt(self.squares))

    @property
    def worst_gap(self) -> float:
        """The same if the very next step had lost all that an episode is predicted to earn."""
        return self._per_episode(abs(self.errors) + abs(self._prior))

    def _per_episode(self, error: float) -> float:
        episodes = self.steps - self.discount * (self.steps - self.endings)
        return error / episodes * self.scale.unit if episodes else math.inf

    def saved(self) -> dict[str, Any]:
        numbers = [self.errors, self.steps, self.endings, self.squares]
        return {**super().saved(), "numbers": numbers}
