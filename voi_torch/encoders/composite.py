"""An encoder for tuples and dicts, made of one encoder for each part."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import nn

from voi_torch.encoders.base import MAX_STATES, Encoder, NumberingEncoder, describe
from voi_torch.encoders.batches import on_host, plain_batch, stacked
from voi_torch.encoders.discrete import row_major_strides
from voi_torch.encoders.lookup import ArrayLookupEncoder
from voi_torch.pickling import public

Path = tuple[str | int, ...]


@public("voi_torch.encoders")
class CompositeEncoder(NumberingEncoder):
    """Combine the states of an observation's parts.

    Combinations are numbered in row-major order if there are at most ``max_states``, and as
    they appear otherwise.

    Args:
        parts: Pairs of paths and an encoder. A path is the keys that lead to a part, such as
            ``("goal", 0)``. An encoder with several paths gets those parts joined in one vector.
        max_states: The limit on distinct combinations.
        lengths: How many parts the tuple or dict at each path must have. By default, parts that
            no encoder reads are ignored.
    """

    def __init__(
        self,
        parts: Sequence[tuple[Sequence[Path], Encoder]],
        max_states: int = MAX_STATES,
        lengths: Mapping[Path, int] | None = None,
    ) -> None:
        super().__init__()
        self._parts = [(list(paths), encoder) for paths, encoder in parts]
        self._lengths = list((lengths or {}).items())
        self.encoders = nn.ModuleList(encoder for _, encoder in parts)
        self.continuous = any(encoder.continuous for _, encoder in parts)
        sizes = [encoder.n_states for _, encoder in parts]
        self.n_states = math.prod(sizes)
        self.lookup: ArrayLookupEncoder | None = None
        if self.n_states > max_states:
            self.lookup = ArrayLookupEncoder(0, np.array(sizes) - 1, max_states=max_states)
            self.n_states = self.lookup.n_states
        else:
            self._strides = row_major_strides(sizes)

    @property
    def adaptive(self) -> bool:
        return any(encoder.adaptive for _, encoder in self._parts)

    @adaptive.setter
    def adaptive(self, value: bool) -> None:
        for _, encoder in self._parts:
            encoder.adaptive = value and encoder.continuous

    @property
    def fixed(self) -> bool:
        return self.lookup is None and all(encoder.fixed for _, encoder in self._parts)

    def encode(self, observation: Any) -> int:
        state, states = 0, []
        for paths, encoder in self._parts:
            try:
                states.append(encoder.encode(select(observation, paths, batched=False)))
            except ValueError as error:
                raise located(error, paths) from None
            state = state * encoder.n_states + states[-1]
        self._refuse_extra_parts(observation)
        return state if self.lookup is None else self.lookup.encode(states)

    def encode_batch(self, observations: Any) -> np.ndarray:
        if isinstance(observations, list):
            return super().encode_batch(observations)
        columns = []
        for paths, encoder in self._parts:
            try:
                columns.append(encoder.encode_batch(select(observations, paths, batched=True)))
            except ValueError as error:
                raise located(error, paths) from None
        self._refuse_extra_parts(observations)
        states = np.stack(columns, axis=1)
        return states @ self._strides if self.lookup is None else self.lookup.encode_batch(states)

    def fit(self, observations: Any) -> Self:
        return super().fit(stacked(plain_batch(observations)))

    def place_cells(self, observations: Any) -> None:
        moving = [(paths, encoder) for paths, encoder in self._parts if encoder.adaptive]
        for paths, encoder in moving:
            encoder.place_cells(select(observations, paths, batched=True))
        if moving and self.lookup is not None:
            self.lookup.clear()

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        for paths, encoder in self._parts:
            if len(paths) == 1:
                return encoder.batch_shape(select(observations, paths, batched=True))
        return super().batch_shape(observations)

    def _arguments(self) -> dict[str, Any]:
        limit = self.n_states - (self.lookup is not None)
        return {"parts": self._parts, "max_states": limit, "lengths": dict(self._lengths)}

    def _layout(self) -> str:
        return f"parts {[(paths, encoder.n_states) for paths, encoder in self._parts]}"

    def _refuse_extra_parts(self, observation: Any) -> None:
        for path, length in self._lengths:
            whole = select(observation, [path], batched=False) if path else observation
            if len(whole) != length:
                raise ValueError(
                    f"Observation {describe(whole)} has {len(whole)} parts, but its space has "
                    f"{length}. Correct the value, or declare a space that holds it."
                )


def select(observation: Any, paths: list[Path], *, batched: bool) -> Any:
    values = []
    for path in paths:
        value = observation
        try:
            for key in path:
                value = value[key]
        except LookupError, TypeError:
            raise ValueError(f"Observation {describe(observation)} has no such part.") from None
        values.append(value)
    if len(values) == 1:
        return values[0]
    return np.concatenate(
        [np.reshape(on_host(value), (len(value), -1) if batched else -1) for value in values],
        axis=-1,
    )


def located(error: ValueError, paths: list[Path]) -> ValueError:
    names = ", ".join("".join(f"[{key!r}]" for key in path) for path in paths)
    return ValueError(f"In observation{names}: {error}")
