"""Where the library meets the caller's process: its PyTorch modes, and its warnings."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

#: This package, and the code through which a user's call reaches it. Python skips a file only if
#: its name is longer than the prefix, so single modules are listed without their suffix.
_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(
        os.path.join(os.path.dirname(os.path.dirname(torch.__file__)), package, "")
        for package in ("torch", "gymnasium", "stable_baselines3", "sb3_contrib")
    ),
    *(os.path.splitext(module.__file__ or "")[0] for module in (contextlib, functools)),
)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's line."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off autocast and reduced-precision float32 products (TF32, bfloat16)."""
    products = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if any(map(_is_reduced, products)):
            for backend in products:
                stack.callback(_restore, backend, backend.fp32_precision)
            # PyTorch has two interfaces, and refuses to read the older where they disagree.
            with suppress(RuntimeError):
                stack.callback(
                    torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
                )
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def full_precision_layers() -> Iterator[None]:
    """Do the same for convolutions and recurrent layers, which a GPU runs in TF32 by default."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    same = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    with full_precision(), ExitStack() as stack:
        with suppress(RuntimeError):  # The older interface, as above.
            stack.enter_context(cudnn.flags(**same, allow_tf32=False, fp32_precision="ieee"))
        for backend in filter(_is_reduced, (cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn)):
            stack.callback(_restore, backend, backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def _is_reduced(backend: Any) -> bool:
    return backend.fp32_precision not in ("ieee", "none")


def _restore(backend: Any, precision: str) -> None:
    """Let a backend follow the process-wide setting again, unless it had another of its own."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def quick_tensors(device: torch.device) -> AbstractContextManager[Any]:
    """Skip PyTorch's bookkeeping, a fifth of the time of small operations on the CPU.

    What is made here cannot later be changed in place, so users must get only copies of it.
    """
    return torch.inference_mode() if device.type == "cpu" else nullcontext()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Compute in full precision, with no gradients, making tensors that any later mode can use.

    A tensor made under ``inference_mode`` could never be updated in place or loaded into.
    """
    with full_precision(), torch.inference_mode(False), torch.no_grad():
        yield
