"""Checkpoint files: written atomically, versioned, and loaded completely or not at all."""

import copy
import os
import pickle
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

__all__ = ["FORMAT_VERSION", "CheckpointError", "load", "save"]

FORMAT = "voi_torch.checkpoint"
FORMAT_VERSION = 1


class CheckpointError(ValueError):
    """A checkpoint file is damaged, of another format, or does not fit the module."""


def save(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write ``module.state_dict()`` to ``path``, creating its folder if needed.

    After a crash, a full disk or an interrupt, ``path`` holds either its old contents or the whole
    new checkpoint.

    Args:
        module: A ``StateAbstraction``, a ``VoIAggregator``, or any module that holds one.
        path: The file to write.
    """
    _require_module(module)
    target = Path(path).resolve()  # Write through a symbolic link, and leave the link in place.
    if target.is_dir():
        raise IsADirectoryError(
            f"{target} is a folder. Name a file, such as {target / 'abstraction.pt'}."
        )
    contents = {"format": FORMAT, "version": FORMAT_VERSION, "state_dict": module.state_dict()}
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def load(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load the checkpoint at ``path`` into ``module``. No code in the file is run.

    Args:
        module: A module built with the same arguments as the one that was saved.
        path: A file written by :func:`save`.

    Raises:
        CheckpointError: The file is truncated, corrupt, from a newer release, or does not fit
            ``module``, which is then left as it was.
    """
    _require_module(module)
    with open(path, "rb") as file:
        state = _read_state(file, os.fspath(path))
    # load_state_dict stops half way on a mismatch, and a state_dict may alias live tensors.
    before = copy.deepcopy(module.state_dict())
    try:
        module.load_state_dict(state)
    except BaseException as error:
        module.load_state_dict(before)
        if not isinstance(error, Exception):
            raise
        raise CheckpointError(
            f"{os.fspath(path)} does not fit this {type(module).__name__}, which is unchanged. "
            f"Build it with the arguments of the run that was saved. {error}"
        ) from error


def _require_module(module: Any) -> None:
    if not hasattr(module, "state_dict"):
        raise TypeError(
            f"Expected a module first and then a path, but got a {type(module).__name__}. "
            "For a wrapper, pass env.abstraction."
        )


def _read_state(file: BinaryIO, name: str) -> dict[str, Any]:
    damaged = f"{name} is truncated, corrupt or not a checkpoint. Restore it from another copy."
    try:
        # torch.load does not verify the archive's checksums, so flipped bits would pass.
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("A checksum does not match.")
        file.seek(0)
        contents = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{name} holds Python objects, so voi_torch.checkpoint.save did not write it."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as many types, by where it falls in the file.
        raise CheckpointError(damaged) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise CheckpointError(
            f"{name} was not written by voi_torch.checkpoint.save. If it is a plain state_dict, "
            "use module.load_state_dict(torch.load(path))."
        )
    if contents.get("version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format version {contents.get('version')}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade voi-torch."
        )
    if "state_dict" not in contents:
        raise CheckpointError(damaged)
    return contents["state_dict"]
