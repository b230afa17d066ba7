"""The settings of ``aggregate``, checked once."""

import math
from dataclasses import dataclass
from typing import Any, get_args

from voi_torch.chains.states import read_count
from voi_torch.solver.choice import Rule
from voi_torch.solver.free_energy import Penalty

#: The most states times groups in one chain. The solver holds a few tables of that size.
MAX_CELLS = 2**28
DEFAULT_MAX_GROUPS = 256


@dataclass
class Options:
    """What to solve for. ``aggregate`` documents each field."""

    n_groups: int | None = None
    beta: float | None = None
    max_information: float | None = None
    max_groups: int | None = None
    penalty: Penalty = "information"
    rule: Rule = "knee"
    exact: bool = False
    trace: bool = False
    effort: float = 1.0
    seed: int = 0
    inertia: float | None = None
    min_gain: float = 0.0
    by_moves: bool = False

    def __post_init__(self) -> None:
        for name in ("n_groups", "max_groups"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, read_count(value, name, least=1))
        for name in ("beta", "max_information", "effort", "inertia", "min_gain"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _read_number(value, name))
        self.seed = read_count(self.seed, "seed")
        for name, kind in (("penalty", Penalty), ("rule", Rule)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, but is {value!r}.")
        self._check_together()

    @property
    def is_soft(self) -> bool:
        return self.beta is not None or self.max_information is not None

    def capacity(self, n_states: int) -> int:
        """Return the most groups that the result may have."""
        asked = self.n_groups or self.max_groups
        capacity = min(n_states, asked or min(DEFAULT_MAX_GROUPS, MAX_CELLS // n_states))
        if capacity * n_states > MAX_CELLS or capacity > 2**13:
            most = min(MAX_CELLS // n_states, 2**13)
            raise ValueError(
                f"{capacity:,} groups are past the limit for {n_states:,} states. "
                f"Ask for at most {most:,}."
            )
        return capacity

    def _check_together(self) -> None:
        if self.beta is not None and self.max_information is not None:
            raise ValueError("beta and max_information each fix the other. Pass only one.")
        if self.n_groups and self.max_groups and self.n_groups > self.max_groups:
            raise ValueError(
                f"n_groups is {self.n_groups}, above max_groups of {self.max_groups}. "
                "Lower the first or raise the second."
            )
        if self.penalty == "entropy" and (self.beta is None or self.n_groups is None):
            raise ValueError("penalty='entropy' sets no group count. Pass beta and n_groups.")
        if self.trace and self.beta is None:
            raise ValueError("trace=True records the soft updates. Pass beta too.")
        if self.exact and (self.n_groups is None or self.is_soft):
            raise ValueError("exact=True enumerates hard partitions. Pass n_groups and no beta.")
        if self.inertia is not None and (self.n_groups is None or self.is_soft or self.exact):
            raise ValueError(
                "inertia updates a hard partition. Pass n_groups, and no beta or exact."
            )
        if self.min_gain and self.inertia is None:
            raise ValueError("min_gain limits the splits of an update. Pass inertia too, or 0.")
        if self.by_moves and self.is_soft:
            raise ValueError("by_moves is for hard partitions. Leave out beta and max_information.")
        if self.rule != "knee" and (self.n_groups or self.is_soft):
            raise ValueError("rule chooses the group count. Leave out n_groups and beta.")


def _read_number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(f"{name} must be one number, but is {value!r}.") from None
    if not 0 <= number < math.inf:
        hint = " For the hard limit, pass n_groups alone." if number > 0 else ""
        raise ValueError(f"{name} must be finite and at least 0, but is {number}.{hint}")
    return number
