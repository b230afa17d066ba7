"""Randomness and stopping, arranged so that a chain's result does not depend on its batch."""

import torch
from torch import Tensor

#: With no more entries than this in the whole batch, double precision costs no time.
SMALL = 2**14


def noise(like: Tensor, shape: tuple[int, ...], seed: int, stream: int) -> Tensor:
    """Return uniform numbers in [0, 1) that all members of a batch share.

    Each use has its own ``stream``, so it does not matter how many numbers other uses drew.
    They are drawn on the host, so that every device gets the same.
    """
    generator = torch.Generator("cpu").manual_seed((seed * 1_000_003 + stream) % 2**63)
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(like.device, like.dtype)


def is_check(iteration: int) -> bool:
    """Say whether to test for convergence after 1, 2, 3, 4, 6, 8, 12, 16, 24, ... iterations.

    A test waits for the device, so their number grows only with the logarithm of the iterations.
    """
    return iteration // (iteration & -iteration) <= 3
