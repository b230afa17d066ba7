"""Playing a plan in real episodes, to see whether it earns what the model predicts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from voi_torch.exploration.explorer import Actor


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
        error = self._target(reward, successor, ended) - max(self.q_values[self._row(state)])
        self.errors += error
        self.squares += error * error
        self.steps += 1
        self.endings += ended

    @property
    def gap(self) -> float:
        """How far an episode's discounted return was from the prediction, less a standard error."""
        return self._per_episode(abs(self.errors) - math.sqrt(self.squares))

    @property
    def worst_gap(self) -> float:
        """The same if the very next step had lost all that an episode is predicted to earn."""
        return self._per_episode(abs(self.errors) + abs(max(self.prior)))

    def _per_episode(self, error: float) -> float:
        episodes = self.steps - self.discount * (self.steps - self.endings)
        return error / episodes * self.scale.unit if episodes else math.inf

    def saved(self) -> dict[str, Any]:
        numbers = [self.errors, self.steps, self.endings, self.squares]
        return {**super().saved(), "numbers": numbers}

    @classmethod
    def load(cls, saved: Mapping[str, Any], discount: float) -> Self:
        return cls(*cls._load_table(saved, discount), *saved["numbers"].tolist())
