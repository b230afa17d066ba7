"""The packed form of one environment step, and the checks on steps that users pass."""

import struct
from typing import Any

import numpy as np

from voi_torch.chains.states import first_outside, refuse_one_hot, to_numpy

MAX_REWARD = 1e100  # Squares of rewards are summed, and must stay finite.
STEP_BYTES = 40
STEP = np.dtype(
    {
        "names": ["state", "action", "next_state", "reward", "terminated", "truncated"],
        "formats": ["i8", "i8", "i8", "f8", "?", "?"],
        "itemsize": STEP_BYTES,
    }
)
pack_step = struct.Struct("=qqqd??6x").pack


def _refuse(name: str, values: np.ndarray, at: int, rule: str) -> ValueError:
    where = f" (item {at} of the batch)" if values.size > 1 else ""
    return ValueError(f"The {name} {values.flat[at]}{where} is not {rule}.")


def read_indices(values: Any, name: str, limit: int) -> np.ndarray:
    """Return the states or actions of steps as int64, refusing any outside ``0 .. limit - 1``."""
    if type(values) is not np.ndarray or values.dtype != np.int64:
        values = to_numpy(values, f"The {name}")
    if (bad := first_outside(values, limit)) is not None:
        raise _refuse(name, values, bad, f"a whole number from 0 to {limit - 1}")
    return values.astype(np.int64, copy=False)


def read_lookup(states: Any, n_states: int) -> np.ndarray:
    """Return states that are to be looked up. They may have any shape, but not be one-hot."""
    if type(states) is not np.ndarray:
        states = to_numpy(states, "The state")
    refuse_one_hot(states, n_states)
    return read_indices(states, "state", n_states)


def _read_flags(values: Any, name: str) -> np.ndarray:
    if type(values) is np.ndarray and values.dtype == bool:
        return values
    values = to_numpy(values, name)
    if (bad := first_outside(values, 2)) is not None:
        raise _refuse(f"{name} flag", values, bad, "true or false")
    return values


def read_steps(
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any,
    terminated: Any,
    truncated: Any,
    n_states: int,
    n_actions: int,
) -> np.ndarray:
    """Return a new, checked array of ``STEP``. Flags may be ``None`` or one value for all."""
    columns = {
        "state": read_indices(states, "state", n_states),
        "action": read_indices(actions, "action", n_actions),
        "next_state": read_indices(next_states, "next state", n_states),
        "reward": to_numpy(rewards, "The reward").astype(np.float64, copy=False),
        "terminated": _read_flags(False if terminated is None else terminated, "terminated"),
        "truncated": _read_flags(False if truncated is None else truncated, "truncated"),
    }
    sizes = np.abs(columns["reward"])
    if not sizes.max(initial=0) < MAX_REWARD:
        bad = int((sizes < MAX_REWARD).argmin())
        raise _refuse("reward", columns["reward"], bad, "a finite number below 1e100")
    shape = columns["state"].shape
    batch = np.empty(columns["state"].size, STEP)
    for name, column in columns.items():
        if column.ndim and column.shape != shape and column.squeeze().shape != _squeezed(shape):
            raise ValueError(
                f"The states have shape {shape}, but {name} has shape {column.shape}. "
                "Pass one item for each step."
            )
        batch[name] = column.ravel()
    return batch


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
