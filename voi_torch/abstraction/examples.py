"""Real observations of the ground states, kept within a fixed budget."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from voi_torch.chains.states import to_numpy
from voi_torch.encoders.batches import in_turns, unstack

MAX_BYTES = 2**23
_OVERHEAD = 100
_N_FLAGS = 2**20


class Examples:
    """The first observation of each state, as JSON. When full, it thins the best stocked ids."""

    def __init__(self, texts: Mapping[int, bytes] | None = None) -> None:
        self._keep(dict(texts or {}))
        self.reopen()

    def __getitem__(self, state: int) -> Any:
        return json.loads(self._texts[state], object_hook=_from_json)

    def __contains__(self, state: int) -> bool:
        return state in self._texts

    def reopen(self) -> None:
        """Take new examples of the states whose examples were thinned out."""
        self._met = np.zeros(_N_FLAGS, dtype=bool)
        self._met[np.fromiter(self._texts, np.int64) % _N_FLAGS] = True

    def wants(self, states: Any) -> bool:
        if isinstance(states, int):
            return not self._met.item(states % _N_FLAGS)
        return int(np.count_nonzero(self._met.take(states & _N_FLAGS - 1))) < states.size

    def add(
        self, states: np.ndarray, observations: Any, ids_of: Callable[[Any], np.ndarray]
    ) -> None:
        """Take a batch of states and their observations."""
        observations = unstack(observations)
        for i in np.flatnonzero(~self._met[states % _N_FLAGS]).tolist():
            if self.wants(state := int(states[i])):
                self._met[state % _N_FLAGS] = True
                text = self._texts[state] = json.dumps(_to_json(observations[i])).encode()
                self._size += len(text) + _OVERHEAD
                if self._size > MAX_BYTES:
                    self._thin(ids_of)

    def saved(self) -> dict[str, np.ndarray]:
        texts = np.frombuffer(b"\n".join(self._texts.values()), np.uint8)
        return {"states": np.fromiter(self._texts, np.int64), "texts": texts}

    @classmethod
    def load(cls, saved: Mapping[str, np.ndarray]) -> Self:
        texts = saved["texts"].tobytes().splitlines()
        if len(texts) != len(saved["states"]):
            raise ValueError("The saved examples are damaged: their entries do not fit together.")
        return cls(dict(zip(saved["states"].tolist(), texts, strict=True)))

    def _keep(self, texts: dict[int, bytes]) -> None:
        self._texts, self._size = texts, sum(len(text) + _OVERHEAD for text in texts.values())

    def _thin(self, ids_of: Callable[[Any], np.ndarray]) -> None:
        """Keep every id's first example, then every id's second, up to most of the budget."""
        states = np.fromiter(self._texts, np.int64)
        states = states[in_turns(ids_of(states))].tolist()
        sizes = np.cumsum([len(self._texts[state]) + _OVERHEAD for state in states])
        kept = states[: sizes.searchsorted(0.75 * MAX_BYTES)]
        self._keep({state: self._texts[state] for state in kept})


def _to_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = to_numpy(value, "An observation")
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    if isinstance(value, tuple | list):
        items = [_to_json(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value if isinstance(value, str | int | float | None) else repr(value)


def _from_json(tagged: dict[str, Any]) -> Any:
    if "array" in tagged:
        dtype, shape, data = tagged["array"]
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return dict(tagged["dict"]) if "dict" in tagged else tuple(tagged["tuple"])
