"""What the encoders of real vectors share: limits, input checks and saved arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from voi_torch.encoders.base import Encoder
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.outliers import without_codes

# Environments often write "unbounded" as the largest float32.
_UNBOUNDED = 1e30
_ASSUMED_WIDTH = 4.0


class ContinuousEncoder(Encoder):
    """An encoder of real arrays whose cells start out spread from ``low`` to ``high``.

    An axis with an infinite limit is taken to be 4 wide until the cells are fitted. Values
    beyond the cells fall in the outermost ones.
    """

    continuous = True
    _kind: str
    _saved: tuple[str, ...]

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__()
        lows, highs = (np.array(side, dtype=np.float64) for side in np.broadcast_arrays(low, high))
        if not lows.size or not (lows <= highs).all():
            raise ValueError(
                f"Each low must be a number up to its high, but got {lows} and {highs}."
            )
        self.restrict(np.full(lows.shape, -np.inf), np.full(lows.shape, np.inf))
        lows, highs = lows.ravel(), highs.ravel()
        has_low, has_high = lows > -_UNBOUNDED, highs < _UNBOUNDED
        self._low = np.where(
            has_low, lows, np.where(has_high, highs - _ASSUMED_WIDTH, -_ASSUMED_WIDTH / 2)
        )
        self._high = np.where(has_high, highs, self._low + _ASSUMED_WIDTH)
        self._bounded = bool((has_low & has_high).all())

    def restrict(self, low: np.ndarray, high: np.ndarray) -> None:
        """Take observations of the shape of these limits."""
        if hasattr(self, "_low") and low.size != self._low.size:
            raise ValueError(
                f"The encoder takes {self._low.size} numbers, but observations have shape "
                f"{low.shape}. Give it one low and one high for each entry."
            )
        self._bounds = Bounds(low.astype(np.float64), high.astype(np.float64), whole=False)

    def encode(self, observation: Any) -> int:
        column = self._bounds.check(observation).astype(np.float64)[:, None]
        return int(self._cells(column)[0])

    def encode_batch(self, observations: Any) -> np.ndarray:
        return self._cells(self._bounds.columns(observations))

    def place_cells(self, observations: Any) -> None:
        columns = self._bounds.columns(observations)
        if not columns.size:
            raise ValueError("Cannot fit cells to no observations.")
        self._place(without_codes(columns, gap=1))
        self._prepare()

    def get_extra_state(self) -> dict[str, Any]:
        arrays = {name: torch.from_numpy(getattr(self, name).copy()) for name in self._saved}
        return {"layout": self._layout(), "adaptive": self.adaptive, "arrays": arrays}

    def set_extra_state(self, state: Any) -> None:
        layout = state.get("layout") if isinstance(state, dict) else None
        if layout != self._layout():
            raise ValueError(
                f"The saved encoder is {layout or 'of another kind'}, but this one is "
                f"{self._layout()}. Build it as the saved run did."
            )
        arrays = {name: state["arrays"][name].cpu().numpy().copy() for name in self._saved}
        self.__dict__.update(arrays)
        self.adaptive = state["adaptive"]
        self._prepare()

    def _arguments(self) -> dict[str, Any]:
        low, high = (ends.reshape(self._bounds.shape) for ends in (self._low, self._high))
        return {"low": low, "high": high}

    def _pickled(self) -> dict[str, Any]:
        return self.get_extra_state()

    def _unpickle(self, state: dict[str, Any]) -> None:
        self.set_extra_state(state)

    def _layout(self) -> str:
        """Describe what a saved state and this encoder must have in common."""
        return f"{self._kind} with {self.n_states} cells over {self._low.size} numbers"

    def _cells(self, columns: np.ndarray) -> np.ndarray:
        """Return the cell of each column of ``[entries, batch]``."""
        raise NotImplementedError

    def _place(self, columns: np.ndarray) -> None:
        """Set the saved arrays from data ``[entries, N]``."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Rebuild whatever is derived from the saved arrays."""


def affordable_cells(limit: int, n_observations: int) -> int:
    """Return how many cells to fit: with more, each has too few steps to tell actions apart."""
    return min(limit, max(64, n_observations // 25))
