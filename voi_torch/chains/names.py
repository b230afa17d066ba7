"""The names of states, and arguments that are matched to states by name.

A plain matrix's states are ``range(n)``. Any other list of names is a tuple.
"""

import sys
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from voi_torch.chains.states import read_states

States = Sequence[Hashable]


def is_instance(data: Any, package: str, kind: str) -> bool:
    """Recognise an optional package's object. Whoever holds one has imported the package."""
    return isinstance(data, getattr(sys.modules.get(package), kind, ()))


def is_named(states: States) -> bool:
    return not isinstance(states, range)


def is_numbered(axis: Any) -> bool:
    """Recognise the index that pandas gives to an axis without names."""
    plain = is_instance(axis, "pandas", "RangeIndex") and axis.name is None
    return plain and (axis.start, axis.step) == (0, 1)


def is_missing(value: Any) -> bool:
    """Recognise None, NaN, NaT and pandas's NA."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # NA is neither equal nor unequal to itself.
        return True


def as_list(values: Iterable[Any]) -> list[Any]:
    """Return the items as plain Python objects."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        return list(values)  # tolist would turn nanosecond times into integers.
    return values.tolist() if hasattr(values, "tolist") else list(values)


def read_names(names: Iterable[Hashable], what: str) -> States:
    """Check that the names are distinct, and that none is missing."""
    if isinstance(names, range) and names == range(len(names)):
        return names
    listed = tuple(as_list(names))
    if any(map(is_missing, listed)):
        raise ValueError(f"A name is missing from {what}. Drop that state, or name it.")
    if len(set(listed)) < len(listed):
        twice = Counter(listed).most_common(1)[0][0]
        raise ValueError(
            f"{twice!r} occurs more than once in {what}. Add up its entries, or rename them."
        )
    return range(len(listed)) if listed == tuple(range(len(listed))) else listed


def tidied(label: str) -> str:
    """Remove the differences that a reader cannot see: outer spaces, and how accents are coded."""
    return unicodedata.normalize("NFC", label.strip())


def in_order(names: Iterable[Any]) -> list[Any]:
    """Sort distinct names. Those that cannot be compared stay in their order."""
    names = list(names)
    try:
        return sorted(names)
    except TypeError:
        return names


def places(names: Iterable[Hashable], among: States) -> np.ndarray:
    """Return where each name stands ``among`` the others, or -1."""
    index = {name: i for i, name in enumerate(among)}
    return np.array([index.get(name, -1) for name in names], dtype=np.int64)


def match(keys: States, states: States, name: str, partial: bool = False) -> np.ndarray:
    """Return each state's place among the ``keys`` of an argument.

    Every state needs a key, and further keys are ignored. With ``partial`` it is the other way
    round: every key must be a state, and a state without one gets -1.
    """
    if keys == states:
        return np.arange(len(states))
    if not (is_named(keys) or is_named(states) or partial):
        raise ValueError(f"{name} has {len(keys)} states, but the chain has {len(states)}.")
    order = places(states, keys)
    if is_named(keys) != is_named(states) and len(keys) == len(states) and (order < 0).all():
        return np.arange(len(states))  # Only one side has names, so position is all there is.
    if partial and (order >= 0).sum() < len(keys):
        raise unknown_state(keys[int(places(keys, states).argmin())], states, name)
    if not partial and (order < 0).any():
        raise ValueError(
            f"{name} lacks the state {states[int(order.argmin())]!r}. It is matched by "
            "name: list every state, or pass a plain array to go by position."
        )
    return order


def by_state(data: Any, states: States, name: str, partial: bool = False) -> Any:
    """Put a Series, a dict or a list of them in the order of the states. Anything else is kept.

    With ``partial``, states that are left out get 0.
    """
    if isinstance(data, list | tuple) and any(map(_is_keyed, data[:1])):
        return [by_state(item, states, f"{name}[{i}]", partial) for i, item in enumerate(data)]
    if not _is_keyed(data) or (is_numbered(data.keys()) and len(data) != len(states)):
        return data
    keys = read_names(data.keys(), name)
    values = [*as_list(data.values() if isinstance(data, Mapping) else data), 0]
    ordered = [values[i] for i in match(keys, states, name, partial)]
    for state, value in zip(states, ordered, strict=True):
        if np.ndim(value) == 0 and is_missing(value):
            raise ValueError(f"{name} is {value} for the state {state!r}. Fill in a value.")
    return ordered


def read_labels(labels: Any, states: States, name: str) -> Any:
    """Order a partition by the states, and number its groups, in sorted order, if they have names.

    A DataFrame holds soft assignments, with a row for each state.
    """
    if is_instance(labels, "pandas", "DataFrame"):
        order = match(read_names(labels.index, name), states, name)
        return labels.iloc[order]
    labels = by_state(labels, states, name)
    if isinstance(labels, Tensor) or not _is_text(labels):
        return labels
    table = np.array(labels, dtype=object)
    groups = read_names(in_order(dict.fromkeys(table.flat)), f"the groups of {name}")
    return places(table.flat, groups).reshape(table.shape)


def _is_text(data: Any) -> bool:
    """Say whether an array or nested list holds something other than numbers."""
    try:
        return np.asarray(data).dtype.kind in "OSUT"
    except ValueError:
        return False


def locate(wanted: Any, states: States, name: str) -> np.ndarray:
    """Return the numbers of one state, or of nested sequences of states."""
    if not is_named(states):
        return read_states(list(wanted) if isinstance(wanted, set) else wanted, name, len(states))
    index = {state: i for i, state in enumerate(states)}

    def find(item: Any) -> Any:
        item = item.tolist() if isinstance(item, Tensor) else item
        item = item[()] if isinstance(item, np.ndarray) else item
        try:
            return index[item]
        except KeyError, TypeError:
            if isinstance(item, str | bytes) or not isinstance(item, Iterable):
                raise unknown_state(item, states, name) from None
        return [find(part) for part in as_list(item)]

    return read_states(find(wanted), name)


def _is_keyed(data: Any) -> bool:
    return isinstance(data, Mapping) or is_instance(data, "pandas", "Series")


def unknown_state(item: Any, states: States, name: str) -> ValueError:
    some = ", ".join(map(repr, states[:4])) + (", ..." if len(states) > 4 else "")
    return ValueError(f"{name} holds {item!r}, which is no state. The chain's states are {some}.")
