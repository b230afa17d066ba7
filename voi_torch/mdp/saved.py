"""Between NumPy state and the flat dictionaries of tensors that ``state_dict`` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pack(values: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return copies of arrays and numbers as CPU tensors."""
    return {prefix + name: torch.from_numpy(np.array(value)) for name, value in values.items()}


def section(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries whose names start with ``prefix``, without it."""
    return {key[len(prefix) :]: item for key, item in state_dict.items() if key.startswith(prefix)}


def unpack(state_dict: Mapping[str, Any], **kinds: type) -> list[Any]:
    """Return copies of the named entries: arrays of their kind, or numbers if without axes."""
    values = []
    for name, kind in kinds.items():
        saved = state_dict.get(name)
        if not isinstance(saved, Tensor) or saved.is_floating_point() != (kind is float):
            raise ValueError(f"The saved state lacks a valid entry {name!r}. It may be truncated.")
        array: np.ndarray = saved.detach().cpu().numpy().astype(np.int64 if kind is int else kind)
        values.append(array if array.ndim else array.item())
    return values
