"""Write every refit of an abstraction to TensorBoard."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy from torch.utils.tensorboard import SummaryWriter

from voi_torch._runtime import warn
from voi_torch.abstraction import StateAbstraction
from voi_torch.abstraction.diagnosis import Diagnosis
from voi_torch.chains.states import to_numpy
from voi_torch.pickling import public
lazy from voi_torch.monitor import images

_PSI_ROWS = 320


@public("voi_torch.monitor")
class TensorBoardMonitor:
    """Log each refit's scalars, group sizes and pictures against environment steps.

    The wrappers make one when given ``logdir`` or ``writer``. A copy or an unpickled monitor goes
    on logging to ``logdir``, but cannot take a caller's writer along. If a write fails, it warns
    once and logs no more.

    Args:
        abstraction: The abstraction to watch.
        logdir: A folder for the event files.
        writer: The caller's ``SummaryWriter`` instead, which is flushed but never closed.
    """

    _failed = False

    def __init__(
        self,
        abstraction: StateAbstraction,
        logdir: str | os.PathLike[str] | None = None,
        writer: Any = None,
    ) -> None:
        if (logdir is None) == (writer is None):
            raise ValueError("Pass either logdir, a folder, or writer, a SummaryWriter.")
        if logdir == "":
            raise ValueError('logdir is empty. Name a folder, or "." for the working one.')
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must be a SummaryWriter, not {writer!r}. A folder is logdir=.")
        self._abstraction, self._writer = abstraction, writer
        self._logdir = None if logdir is None else Path(logdir).expanduser().absolute()
        if self._logdir is not None:
            self._logdir.mkdir(parents=True, exist_ok=True)
        self._hook = abstraction.register_refit_hook(self._log)

    def close(self) -> None:
        """Stop logging, and close the writer if it is this monitor's own."""
        self._hook.remove()
        if self._logdir is not None and self._writer is not None:
            self._write(lambda writer: None)  # A failure shows here, and is reported once.
            with suppress(Exception):
                self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_abstraction": self._abstraction, "_logdir": self._logdir, "_writer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook = self._abstraction.register_refit_hook(self._log)

    def log_diagnosis(self, diagnosis: Diagnosis) -> None:
        """Write a diagnosis now. Each refit writes one too."""
        self._write(partial(self._write_diagnosis, diagnosis))

    def _log(self, report: Any) -> None:
        self._write(partial(self._write_report, report))

    def _write(self, write: Callable[[Any], None]) -> None:
        if self._failed or (self._writer is None and self._logdir is None):
            return
        try:
            if self._writer is None:
                # Opened late, so that unused copies leave no files.
                self._writer = SummaryWriter(str(self._logdir))
            write(self._writer)
            self._writer.flush()
        except Exception as error:  # Writers raise many types, and no log is worth a training run.
            self._failed = True
            warn(f"Writing to TensorBoard failed, so training goes on without logs: {error!r}")

    def _write_diagnosis(self, diagnosis: Diagnosis, writer: Any) -> None:
        steps = self._abstraction.steps
        for name, value in diagnosis.figures.items():
            writer.add_scalar(f"diagnosis/{name}", value, steps)
        writer.add_text("diagnosis/verdict", f"{diagnosis.verdict}: {diagnosis.advice}", steps)

    def _write_report(self, report: Any, writer: Any) -> None:
        self._write_diagnosis(self._abstraction.diagnose(), writer)
        for name, value in report.metrics.items():
            if math.isfinite(value):
                writer.add_scalar(f"aggregation/{name}", value, report.steps)
        sizes = to_numpy(report.group_sizes, "sizes")
        if sizes.any():
            writer.add_histogram("groups/sizes", sizes[sizes > 0], report.steps)
            for name, image in self._pictures(report, np.flatnonzero(sizes)).items():
                writer.add_image(f"groups/{name}", image, report.steps, dataformats="HWC")

    def _pictures(self, report: Any, used: np.ndarray) -> dict[str, np.ndarray]:
        states = to_numpy(report.states, "states").astype(np.int64)
        states = states[np.argsort(self._abstraction.ids_of(states), kind="stable")]
        shown = states[np.linspace(0, len(states) - 1, min(len(states), _PSI_ROWS)).astype(int)]
        phi, curve = to_numpy(report.phi, "phi"), to_numpy(report.curve, "curve")
        psi = self._abstraction.psi_of(shown)
        pictures = {
            "phi": images.heat_map(phi[np.ix_(used, used)], "from group", "to group", used),
            "psi": images.heat_map(psi[:, used], f"{len(states):,} states, sorted", "group", used),
            "curve": images.information_curve(curve[:, 1], curve[:, 2], curve[:, 0]),
        }
        if (examples := getattr(self._abstraction.encoder, "examples", None)) is not None:
            pictures["examples"] = images.gallery(
                examples[0], self._abstraction.ids_of(examples[1])
            )
        return pictures
