"""Room for large results on the CPU, where first touching memory costs more than most sums."""

import math

import numpy as np
import torch
from torch import Tensor


def room(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor | None:
    """Return an ``out=`` argument of this shape, or else of ``like``'s; ``None`` if any will do.

    It comes from NumPy, which asks for huge pages. Those fill ten times faster.
    """
    size = math.prod(shape) if shape else like.numel()
    if size < 2**20 or not like.is_cpu or like.requires_grad:
        return None
    dtype = dtype or like.dtype
    memory = np.empty(size * dtype.itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64  # Rows that straddle cache lines are slower to gather.
    aligned = torch.from_numpy(memory[start : start + size * dtype.itemsize])
    return aligned.view(dtype).view(shape or like.shape)


def zeros(like: Tensor, *shape: int) -> Tensor:
    out = room(like, *shape)
    return like.new_zeros(shape) if out is None else out.zero_()
