"""Encoders for huge spaces of which little is ever seen."""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from voi_torch.chains.states import read_count
from voi_torch.encoders.base import GROWTH_LOCK, MAX_STATES, Encoder, StateLimitError, describe
from voi_torch.encoders.bounds import Bounds
from voi_torch.pickling import public

UNSEEN = 0
_DIGEST_BYTES = 16


@public("voi_torch.encoders")
class LookupEncoder(Encoder):
    """Number observations from 1 as they first appear.

    Only a 128-bit digest of each is kept, so an image costs as little as an integer. After
    ``eval()`` the table stops growing and every new observation is state 0.

    Args:
        max_states: The most distinct observations to hold; one more raises ``StateLimitError``.
        contains: Says whether a new observation belongs to the space.
    """

    def __init__(
        self, max_states: int = MAX_STATES, contains: Callable[[Any], bool] | None = None
    ) -> None:
        super().__init__()
        self.n_states = read_count(max_states, "max_states", least=1) + 1
        self._contains = contains
        self._states: dict[bytes, int] = {}

    @property
    def fixed(self) -> bool:
        return False

    @property
    def n_seen(self) -> int:
        """The number of distinct observations held."""
        return len(self._states)

    def encode(self, observation: Any) -> int:
        key = blake2b(self._serialise(observation), digest_size=_DIGEST_BYTES).digest()
        state = self._states.get(key)
        if state is not None:
            return state
        self._check(observation)
        with GROWTH_LOCK:
            if key in self._states or not self.training:
                return self._states.get(key, UNSEEN)
            return self._add(key, observation)

    def _add(self, key: bytes, observation: Any) -> int:
        state = len(self._states) + 1
        if state >= self.n_states:
            raise StateLimitError(
                f"Observation {describe(observation)} would be distinct state {state:,}, past the "
                f"limit of max_states={self.n_states - 1:,}. Raise max_states or, if observations "
                "rarely repeat, pass an encoder that gives similar ones the same state."
            )
        self._states[key] = state
        return state

    def clear(self) -> None:
        """Forget every observation."""
        self._states = {}

    def get_extra_state(self) -> torch.Tensor:
        digests = np.frombuffer(b"".join(self._states), dtype=np.uint8)
        return torch.from_numpy(digests.reshape(-1, _DIGEST_BYTES).copy())

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, torch.Tensor) or state.shape[1:] != (_DIGEST_BYTES,):
            raise ValueError("The saved encoder is not a LookupEncoder.")
        if len(state) >= self.n_states:
            raise ValueError(
                f"The saved encoder holds {len(state):,} states, past this one's "
                f"max_states={self.n_states - 1:,}. Build it with the saved run's max_states."
            )
        self._states = {row.tobytes(): i for i, row in enumerate(state.cpu().numpy(), start=1)}

    def _arguments(self) -> dict[str, Any]:
        return {"max_states": self.n_states - 1, "contains": self._contains}

    def _pickled(self) -> torch.Tensor:
        return self.get_extra_state()

    def _unpickle(self, state: torch.Tensor) -> None:
        self.set_extra_state(state)

    def _serialise(self, observation: Any) -> bytes:
        return repr(_plain(observation)).encode()

    def _check(self, observation: Any) -> None:
        if self._contains is not None and not self._contains(observation):
            raise ValueError(
                f"Observation {describe(observation)} is outside its space. "
                "Correct the value, or declare a space that holds it."
            )


@public("voi_torch.encoders")
class ArrayLookupEncoder(LookupEncoder):
    """A lookup for integer arrays, such as images, with entries from ``low`` to ``high``."""

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        dtype: DTypeLike = np.int64,
        max_states: int = MAX_STATES,
    ) -> None:
        super().__init__(max_states)
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._bounds = Bounds(*map(np.array, np.broadcast_arrays(low, high)), whole=True)

    def _arguments(self) -> dict[str, Any]:
        low, high = self._bounds.low, self._bounds.high
        return {"low": low, "high": high, "dtype": self._dtype, "max_states": self.n_states - 1}

    def _serialise(self, observation: Any) -> bytes:
        array = self._bounds.array(observation)
        if array.dtype != self._dtype:
            # A cast could turn a bad value into a known one, so check before it.
            array = self._bounds.check(array).astype(self._dtype)
        return array.tobytes()

    def _check(self, observation: Any) -> None:
        self._bounds.check(observation)


def _plain(value: Any) -> Any:
    """Return built-in values whose ``repr`` is the same whenever two observations are equal."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if value != value:
            raise ValueError("An observation holds NaN, which cannot name a state.")
        return int(value) if value.is_integer() else value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return dict(sorted((repr(_plain(key)), _plain(item)) for key, item in value.items()))
    raise TypeError(
        f"Cannot use {describe(value)} as a state. Use numbers, strings, arrays, "
        "or tuples and dicts of them."
    )
