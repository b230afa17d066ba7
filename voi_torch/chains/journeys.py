"""Read trajectories of numbers or names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from voi_torch.chains.names import (
    States,
    as_list,
    in_order,
    is_instance,
    is_missing,
    places,
    read_names,
    unknown_state,
)
from voi_torch.chains.states import read_states


def split_journeys(data: Any, states: States = ()) -> dict[str, Any]:
    """Return each journey, or array of journeys, under the expression that an error calls it by.

    A tuple is a journey, unless it is one of the ``states`` or stands inside a journey.
    """
    if hasattr(data, "get_group"):
        data = dict(iter(data))
    data = data if _is_array(data) or isinstance(data, Mapping) else _items(data)
    if isinstance(data, list) and data and _is_journey(data[0]):
        several = not (isinstance(data[0], tuple) and data[0] in states)
        data = dict(enumerate(data)) if several else data
    if not isinstance(data, Mapping):
        return dict(_flatten(data, "trajectories"))
    parts = (_flatten(journey, f"trajectories[{key!r}]") for key, journey in data.items())
    return dict(*part for part in parts)


def number_journeys(
    journeys: dict[str, Any], states: States | None, limit: int
) -> tuple[list[np.ndarray], States | None]:
    """Return the journeys as state numbers, with the states' names if they have any."""
    if states is None and all(map(_holds_numbers, journeys.values())):
        return [read_states(journey, name, limit) for name, journey in journeys.items()], None
    seen: dict[Any, int] = defaultdict(count().__next__)
    parts = []
    for name, journey in journeys.items():
        flat = as_list(journey.reshape(-1)) if _is_array(journey) else journey
        try:
            codes = np.fromiter(map(seen.__getitem__, flat), np.int64, len(flat))
        except TypeError as error:
            raise TypeError(
                f"{name} holds a value that cannot name a state ({error}). "
                "Pass one sequence of states, or a list of such sequences."
            ) from None
        parts.append(codes.reshape(journey.shape) if _is_array(journey) else codes)
    missing = np.array([is_missing(state) for state in seen], dtype=bool)
    for name, part in zip(journeys, parts, strict=True) if missing.any() else ():
        if len(gaps := np.argwhere(missing[part])):
            raise ValueError(
                f"{name}{gaps[0].tolist()} is missing. Cut the trajectory in two at a gap, and "
                "drop any padding at its end."
            )
    if states is None:
        states = read_names(in_order(seen), "the trajectories")
    numbers = places(seen, states)
    if (numbers < 0).any():
        raise unknown_state(list(seen)[numbers.argmin()], states, "A trajectory")
    return [numbers.take(part) for part in parts], states


def _is_array(data: Any) -> bool:
    """Say whether ``data`` is an array of states, and not of journeys or other objects."""
    if isinstance(data, np.ndarray):
        return data.dtype != object or data.ndim > 1
    return isinstance(data, Tensor)


def _is_journey(item: Any) -> bool:
    if isinstance(item, np.ndarray | Tensor):
        return item.ndim > 0
    return isinstance(item, Iterable) and not isinstance(item, str | bytes | frozenset)


def _items(data: Any) -> Any:
    if is_instance(data, "pandas", "DataFrame"):
        raise TypeError(
            "A DataFrame does not say which column holds the states. Pass "
            "frame.groupby(journey)[state], or frame.to_numpy() if each row is a journey."
        )
    if is_instance(data, "pandas", "Series") and data.dtype.kind in "biuf" and not data.hasnans:
        return data.to_numpy()
    return data if isinstance(data, list) else as_list(data)


def _flatten(journey: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not (_is_array(journey) or _is_journey(journey)):
        raise ValueError(f"{name} is {journey!r}, not a trajectory. Pass a sequence of states.")
    journey = journey if _is_array(journey) else _items(journey)
    if not isinstance(journey, list) or not journey:
        yield name, journey
    elif _is_journey(journey[0]) and not isinstance(journey[0], tuple):
        for i, inner in enumerate(journey):
            yield from _flatten(inner, f"{name}[{i}]")
    elif isinstance(journey[0], Real | Tensor | np.bool_):
        array = np.asarray(journey)
        yield name, array if array.dtype.kind in "biuf" else journey
    else:
        yield name, journey


def _holds_numbers(journey: Any) -> bool:
    if isinstance(journey, np.ndarray):
        return journey.dtype.kind in "biuf"
    return isinstance(journey, Tensor) or not journey
