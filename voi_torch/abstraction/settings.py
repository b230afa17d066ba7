"""The options of an abstraction, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from voi_torch.chains.states import read_count, to_numpy

OBJECTIVES = ("control", "decode", "compress", "dynamics")
MAX_GROUPS = 4096


@dataclass
class Settings:
    n_states: int
    max_groups: int
    objective: str
    discount: float
    tolerance: float
    lag: int
    features: np.ndarray | Callable[[np.ndarray], Any] | None
    seed: int
    cells: bool = False
    """Whether the states are cells of a continuous space, as the encoder last said."""

    def __post_init__(self) -> None:
        self.max_groups = read_count(self.max_groups, "max_groups", least=1)
        self.lag, self.seed = read_count(self.lag, "lag", least=1), read_count(self.seed, "seed")
        if self.n_ids > MAX_GROUPS:
            raise ValueError(f"max_groups is {self.max_groups}. The limit is {MAX_GROUPS}.")
        if self.objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, not {self.objective!r}.")
        if not 0 <= self.discount < 1:
            raise ValueError(
                f"discount must be at least 0 and below 1, but is {self.discount}. "
                "For undiscounted episodes use a value such as 0.999."
            )
        if not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must be above 0 and below 1, but is {self.tolerance}.")
        if self.lag > 1 and self.objective != "dynamics":
            raise ValueError(f'lag={self.lag} has no effect unless objective="dynamics".')
        self.discount, self.tolerance = float(self.discount), float(self.tolerance)
        if self.features is not None and not callable(self.features):
            self.features = _read_features(self.features, self.n_states)

    @property
    def n_ids(self) -> int:
        return min(self.max_groups, self.n_states)

    def features_of(self, states: np.ndarray) -> np.ndarray | None:
        if callable(self.features):
            return _read_features(self.features(states.copy()), len(states))
        return None if self.features is None else self.features[states]

    def seed_at(self, steps: int) -> int:
        """Return the seed of what is drawn after ``steps`` steps, so that none need be saved."""
        return (self.seed * 1_000_003 + steps) % 2**31


def _read_features(features: Any, n: int) -> np.ndarray:
    table = to_numpy(features, "features").astype(np.float64)
    if table.ndim not in (1, 2) or len(table) != n or not table.size:
        raise ValueError(f"features has shape {table.shape}. Pass one row a state: ({n}, d).")
    table = table.reshape(n, -1)
    if not (finite := np.isfinite(table).all(axis=1)).all():
        raise ValueError(f"Row {finite.argmin()} of features is not finite.")
    return table
