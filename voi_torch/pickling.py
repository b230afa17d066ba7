"""What keeps a pickle readable by later releases.

A wrapper, an abstraction or an encoder is pickled as its public name, its arguments and a versioned
state. Loading builds it anew, so its private attributes and helper classes are free to change.

Pickles of formats 2 and 3 hold those private attributes, and name the modules that then held the
classes. The frozen files in ``tests/formats`` show which names must stay importable for them.
"""

from collections.abc import Callable, Mapping
from typing import Any

#: The layout of the pickled state of wrappers and encoders.
FORMAT = 4


def public[T: type](module: str) -> Callable[[T], T]:
    """Make pickles and Gymnasium's specs name a class by the module that users import it from."""

    def rename(cls: T) -> T:
        cls.__module__ = module
        return cls

    return rename


def is_versioned(state: Mapping[str, Any]) -> bool:
    """Say whether a pickled state has a format number, and refuse one from a later release."""
    if state.get("pickle_format", FORMAT) > FORMAT:
        raise ValueError(
            f"This pickle has format {state['pickle_format']}, but this release reads formats up "
            f"to {FORMAT}. Upgrade voi-torch."
        )
    return "pickle_format" in state
