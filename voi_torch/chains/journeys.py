"""Read trajectories of positions or labels. ``docs/chains.md`` says which values are which."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from voi_torch._runtime import warn
from voi_torch.chains.names import (
    States,
    as_list,
    in_order,
    is_instance,
    is_missing,
    places,
    read_names,
    tidied,
    unknown_state,
)
from voi_torch.chains.states import read_states, to_numpy
from voi_torch.chains.validation import MAX_STATES

#: Stands for a missing step among state numbers.
GAP = -1


class Journey(NamedTuple):
    """A list of steps, or an array of journeys with time on its last axis.

    Attributes:
        name: The expression that an error calls it by.
        in_pandas: It came in a pandas object, so its numbers are labels.
    """

    name: str
    steps: Any
    in_pandas: bool


def split_journeys(data: Any, states: States = ()) -> list[Journey]:
    """Return the journeys of any container.

    A tuple is a journey, unless it is one of the ``states`` or stands inside a journey.
    """
    if hasattr(data, "get_group"):
        data = dict(iter(data))
    in_pandas = _is_pandas(data)
    data = data if isinstance(data, Mapping) else _items(data)
    first = data[0] if isinstance(data, list) and data else None
    if _is_journey(first) and not (isinstance(first, tuple) and first in states):
        _check_tuples(data, in_pandas)
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        return list(_flatten(data, "trajectories", in_pandas))
    return [*_flatten(item, f"trajectories[{key!r}]", in_pandas) for key, item in data.items()]


def number_journeys(
    journeys: list[Journey], states: States | None, n_states: int | None, skip_missing: bool
) -> tuple[list[np.ndarray], States | None]:
    """Return the journeys as state numbers, with the states' labels if they have any."""
    in_pandas = any(journey.in_pandas for journey in journeys)
    by_position = states is None and (n_states is not None or not in_pandas)
    if by_position and all(_holds_numbers(journey.steps) for journey in journeys):
        return [_positions(x.steps, x.name, n_states, skip_missing) for x in journeys], None
    parts, seen = _encode(journeys, in_pandas)
    missing = np.array([is_missing(value) for value in seen], dtype=bool)
    if missing.any() and not skip_missing:
        for journey, part in zip(journeys, parts, strict=True):
            _refuse_gaps(missing[part], journey.steps, journey.name)
    known = [value for value, gap in zip(seen, missing, strict=True) if not gap]
    if by_position and all(isinstance(value, Real | np.bool_) for value in known):
        values = np.full(len(seen), np.nan)
        values[~missing] = known
        pairs = zip(journeys, parts, strict=True)
        return [_positions(values[part], x.name, n_states, True) for x, part in pairs], None
    if states is None:
        _check_labels(known)
        states = read_names(in_order(known), "the trajectories")
    found = places(known, states)
    if (found < 0).any():
        raise unknown_state(known[found.argmin()], states, "A trajectory")
    numbers = np.full(len(seen), GAP)
    numbers[~missing] = found
    # The codes are our own, so they can be overwritten. Any mode but "raise" needs no buffer.
    return [numbers.take(part, out=part, mode="clip") for part in parts], states


def _positions(steps: Any, name: str, n_states: int | None, skip_missing: bool) -> np.ndarray:
    values, limit = to_numpy(steps, name), n_states or MAX_STATES
    if values.dtype.kind != "f" or not (gaps := np.isnan(values)).any():
        return read_states(values, name, limit)
    if not skip_missing:
        _refuse_gaps(gaps, values, name)
    return np.where(gaps, GAP, read_states(np.where(gaps, 0, values), name, limit))


def _encode(journeys: list[Journey], in_pandas: bool) -> tuple[list[np.ndarray], list[Any]]:
    """Number the distinct values in the order met. Return the numbered journeys, and the values."""
    arrays = [journey.steps for journey in journeys]
    plain = in_pandas and all(type(x) is np.ndarray and x.ndim == 1 for x in arrays)
    if plain and len({x.dtype for x in arrays}) == 1 and _holds_numbers(arrays[0]):
        # pandas hashes numbers ten times faster than the dict below.
        joined = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        codes, values = sys.modules["pandas"].factorize(joined, use_na_sentinel=False)
        bounds = np.cumsum([0, *map(len, arrays)]).tolist()
        return [codes[start:stop] for start, stop in pairwise(bounds)], values.tolist()
    seen: dict[Any, int] = defaultdict(count().__next__)
    parts = []
    for name, steps, _ in journeys:
        flat = as_list(steps.reshape(-1)) if _is_array(steps) else steps
        try:
            codes = np.fromiter(map(seen.__getitem__, flat), np.int64, len(flat))
        except TypeError as error:
            raise TypeError(
                f"{name} holds a value that cannot name a state ({error}). "
                "Pass one sequence of states, or a list of such sequences."
            ) from None
        parts.append(codes.reshape(steps.shape) if _is_array(steps) else codes)
    return parts, list(seen)


def _refuse_gaps(gaps: np.ndarray, steps: Any, name: str) -> None:
    if gaps.any():
        at = np.argwhere(gaps)[0].tolist()
        raise ValueError(
            f"{name}{at} is missing: it is {steps[*at] if len(at) > 1 else steps[at[0]]}. "
            "To count only the pairs of known steps, pass skip_missing=True."
        )


def _check_labels(labels: list[Any]) -> None:
    """Catch measurements that would each become a state, and one label that is typed two ways."""
    if all(isinstance(label, Real) for label in labels):
        if fractions := [label for label in labels if label % 1 != 0]:
            raise ValueError(
                f"A step of the trajectories is {fractions[0]}, not a whole number. Put "
                "measurements in bins first. If these are the states' labels, list them in states=."
            )
        return
    spellings: dict[str, str] = {}
    for label in labels:
        text = tidied(label) if isinstance(label, str) else ""
        if text and (other := spellings.setdefault(text, label)) != label:
            warn(
                f"{other!a} and {label!a} differ only in spaces or encoding, but are counted as "
                "two states. Spell them alike or, if both are meant, list the labels in states=."
            )
            return


def _check_tuples(items: list[Any], in_pandas: bool) -> None:
    """Catch tuples of one length that may be states, such as ``("ny", "am")``, and not journeys."""
    tuples = [item for item in items if isinstance(item, tuple)]
    if len(set(map(len, tuples))) != 1 or not isinstance(items[0], tuple):
        return
    message = (
        f"The trajectories are tuples of one length, such as {tuples[0]!r}. If each is a state, "
        "wrap them all in a list, [trajectories]. If each is a journey, make each a list."
    )
    if in_pandas:
        raise ValueError(message)
    # The fields of a state draw on different values. The steps of journeys draw on the same.
    fields = [set(map(str, field)) for field in zip(*tuples, strict=True)]
    if 1 < len(fields) <= len(tuples) and len({*x for x in fields}) == sum(map(len, fields)):
        warn(f"{message} They are read as journeys.")


def _is_pandas(data: Any) -> bool:
    kinds = (("pandas", "Series"), ("pandas", "Index"), ("pandas.api.extensions", "ExtensionArray"))
    return not isinstance(data, list | np.ndarray) and any(is_instance(data, *x) for x in kinds)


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
    """Return an array of states, or else a list."""
    if isinstance(data, list) or _is_array(data):
        return data
    if is_instance(data, "pandas", "DataFrame"):
        raise TypeError(
            "A DataFrame does not say which column holds the states. Pass "
            "frame.groupby(journey)[state], or frame.to_numpy() if each row is a journey."
        )
    if _is_pandas(data) and (kind := getattr(data.dtype, "categories", data).dtype.kind) in "biuf":
        # Integers with gaps come out as floats, which would merge large labels.
        array = data.to_numpy()
        if array.dtype.kind == kind or (
            array.dtype.kind == "f" and not (abs(array) >= 2**53).any()
        ):
            return array
    return as_list(data)


def _flatten(journey: Any, name: str, in_pandas: bool) -> Iterator[Journey]:
    if not (_is_array(journey) or _is_journey(journey)):
        raise ValueError(f"{name} is {journey!r}, not a trajectory. Pass a sequence of states.")
    in_pandas, journey = in_pandas or _is_pandas(journey), _items(journey)
    first = journey[0] if isinstance(journey, list) and journey else None
    if _is_journey(first) and not isinstance(first, tuple):
        for i, inner in enumerate(journey):
            yield from _flatten(inner, f"{name}[{i}]", in_pandas)
        return
    if isinstance(first, Real | Tensor | np.bool_):
        array = np.asarray(journey)
        journey = array if array.dtype.kind in "biuf" else journey
    yield Journey(name, journey, in_pandas)


def _holds_numbers(steps: Any) -> bool:
    if isinstance(steps, np.ndarray):
        return steps.dtype.kind in "biuf" and not np.ma.is_masked(steps)
    return isinstance(steps, Tensor) or not steps
