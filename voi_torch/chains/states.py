"""Read whole numbers: arrays of states, actions or labels, and single counts."""

import operator
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch


def to_numpy(array: Any, name: str) -> np.ndarray:
    """Return a dense array of real numbers, sharing memory where that is possible."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense()
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    try:
        result = np.asarray(array.toarray() if sp.issparse(array) else array)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths. Pass a full table.") from error
    if result.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but holds {result.dtype}.")
    return result


def read_states(states: Any, name: str, limit: int | None = None) -> np.ndarray:
    """Return whole numbers in ``0..limit - 1`` as int64. The result may share memory."""
    values = to_numpy(states, name)
    bound = 2**62 if limit is None else limit
    fractions = values != np.floor(values) if values.dtype.kind == "f" else np.False_
    if values.size and (fractions.any() or values.min() < 0 or values.max().item() >= bound):
        bad = fractions | (values < 0) | (values.astype(np.float64) >= bound)
        at = np.unravel_index(bad.argmax(), values.shape)
        where = [int(i) for i in at] if at else ""
        allowed = "from 0 up" if limit is None else f"from 0 to {limit - 1}"
        raise ValueError(f"{name}{where} is {values[at]}. Use whole numbers {allowed}.")
    return values.astype(np.int64, copy=False)


def read_count(value: Any, name: str, least: int = 0, most: int | None = None) -> int:
    """Return a whole number in the given range."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if count < least or (most is not None and count > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {allowed}, but is {count:,}.")
    return count
