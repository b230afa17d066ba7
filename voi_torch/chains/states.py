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
    if (bad := first_outside(values, 2**62 if limit is None else limit)) is not None:
        where = [int(i) for i in np.unravel_index(bad, values.shape)] or ""
        allowed = "from 0 up" if limit is None else f"from 0 to {limit - 1}"
        raise ValueError(f"{name}{where} is {values.flat[bad]}. Use whole numbers {allowed}.")
    return values.astype(np.int64, copy=False)


def first_outside(values: np.ndarray, limit: int) -> int | None:
    """Return the flat place of the first entry that is not a whole number below ``limit``."""
    if not values.size:
        return None
    if values.dtype == np.int64:
        wrapped = values.view(np.uint64)  # A negative number wraps round to a huge one.
        if wrapped.item(wrapped.argmax()) < limit:
            return None
    elif values.dtype.kind != "f" and values.min() >= 0 and values.max().item() < limit:
        return None
    valid = (values >= 0) & (values < np.float64(limit)) & (values == np.floor(values))
    return None if valid.all() else int(valid.argmin())


def refuse_one_hot(values: np.ndarray, n: int) -> None:
    """Raise an error if an array is made of one-hot rows of length ``n``, and not of numbers.

    One row of integers passes, since that is also what ``n`` environments may show.
    """
    rows = values.ndim > 1 or (values.ndim == 1 and values.dtype.kind in "bf")
    if not (rows and values.size and values.shape[-1] == n > 1):
        return
    ones = (values == 1).sum(-1)  # Rows of padding have none.
    if ones.max() == 1 and ones.sum() == np.count_nonzero(values) > ones.size / 2:
        raise ValueError(
            f"The states have shape {values.shape} and look one-hot. Pass their numbers, as "
            "argmax(-1) gives them. If they are numbers, pass them as flat integers."
        )


class NotAnIntegerError(TypeError, ValueError):
    """A setting such as 2.5 or ``True``, which callers catch as either kind of error."""


def read_count(value: Any, name: str, least: int = 0, most: int | None = None) -> int:
    """Return a whole number in the given range."""
    try:
        count = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise NotAnIntegerError(f"{name} must be an integer, but is {value!r}.") from None
    if count < least or (most is not None and count > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {allowed}, but is {count:,}.")
    return count
