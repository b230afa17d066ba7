"""What every encoder offers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from voi_torch import pickling
from voi_torch.encoders.batches import (
    RawSteps,
    column_names,
    length,
    on_host,
    plain_batch,
    stacked,
    unstack,
)

MAX_STATES = 1_000_000
#: Held while a table grows, and while one thread has frozen an encoder that others may share.
GROWTH_LOCK = threading.RLock()


class StateLimitError(RuntimeError):
    """More distinct observations were seen than the encoder may hold."""


class Encoder(nn.Module):
    """Map observations to ground states ``0 .. n_states - 1``.

    A subclass sets ``n_states`` and writes ``encode``. Encoding runs at every environment step,
    so it uses Python and NumPy, not torch.

    Attributes:
        n_states: The number of ground states, or an upper limit on it.
        adaptive: Whether a warm-up from no data may move the cells, with ``fit``.
        continuous: Whether states are cells of a continuous space.
        settled: Whether its last fit confirmed the one before, so that a warm-up may trust it.
        columns: The names of the columns, if it first learned from a DataFrame.
    """

    n_states: int
    adaptive: bool = False
    continuous: bool = False
    settled: bool = True
    columns: tuple[str, ...] | None = None

    @property
    def fixed(self) -> bool:
        """Whether an observation's state is independent of the data that is yet to come."""
        return not self.adaptive

    def encode(self, observation: Any) -> int:
        """Return the state of one observation, or raise a ``ValueError`` that names it."""
        raise NotImplementedError

    def encode_batch(self, observations: Any) -> np.ndarray:
        """Return the int64 states of a batch, laid out as vector environments lay it out."""
        return np.array([self.encode(item) for item in unstack(observations)], dtype=np.int64)

    def fit(self, observations: Any) -> Self:
        """Place the cells from a batch, and keep them: a warm-up will no longer move them."""
        self.place_cells(plain_batch(observations))
        self.adaptive, self.columns = False, column_names(observations)
        return self

    def place_cells(self, observations: Any) -> None:
        """Move the cells to suit a batch. States handed out earlier lose their meaning."""

    def learn(self, steps: RawSteps, final: bool) -> bool:
        """Fit to whole steps, for the last time if ``final``. Say whether any state changed."""
        self.place_cells(on_host(stacked(steps.before)))
        if final:
            self.settle()
        return True

    def settle(self) -> None:
        """Keep the states as they are from now on."""
        self.adaptive = False

    def meet(self, observation: Any) -> int:
        """Encode an observation of a warm-up, which may found a new state."""
        return self.encode(observation)

    def meet_batch(self, observations: Any) -> np.ndarray:
        return self.encode_batch(observations)

    def condense(self, observations: Any, batched: bool) -> Any:
        """Return what a warm-up keeps of observations. ``learn`` and ``encode_batch`` take it."""
        return observations

    def posterior(self, observations: Any) -> tuple[Tensor, Tensor] | None:
        """Return chances ``[B, k]`` of the states ``[k]``, or ``None`` if there is never doubt."""
        return None

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        """Return the leading axes. Where an observation's own shape is unknown, there is one."""
        if (bounds := getattr(self, "_bounds", None) or getattr(self, "bounds", None)) is None:
            return (length(observations),)
        return tuple(np.shape(observations))[: np.ndim(observations) - len(bounds.shape)]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Encode without adding to any table."""
        with GROWTH_LOCK:
            training = self.training
            self.eval()
            try:
                yield
            finally:
                self.train(training)

    def forward(self, observations: Any) -> Tensor:
        """Return the states of a batch as a tensor, on the device of a tensor input."""
        if not isinstance(observations, Tensor):
            return torch.from_numpy(self.encode_batch(plain_batch(observations, self.columns)))
        states = self.encode_batch(observations.detach().cpu().numpy())
        return torch.from_numpy(states).to(observations.device)

    def extra_repr(self) -> str:
        return f"n_states={self.n_states}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.columns is not None:
            destination[prefix + "columns"] = self.columns

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        columns = state_dict.pop(prefix + "columns", None)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.columns = columns

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments that build a built-in encoder anew."""
        raise NotImplementedError

    def _pickled(self) -> Any:
        """Return what it holds beyond its arguments, its public attributes and PyTorch's."""

    def _unpickle(self, state: Any) -> None:
        """Take back what ``_pickled`` returned."""

    def __getstate__(self) -> dict[str, Any]:
        if type(self).__module__ != "voi_torch.encoders":  # A user's own class keeps everything.
            return super().__getstate__()
        arguments = self._arguments()
        # What the constructor makes is left out, except what users set: public names, and hooks.
        made = {name for name in vars(type(self)(**arguments)) if name.startswith("_")} | {"bounds"}
        made -= {name for name in vars(nn.Module()) if vars(self).get(name)}
        return {
            "pickle_format": pickling.FORMAT,
            "arguments": arguments,
            "attributes": {name: x for name, x in vars(self).items() if name not in made},
            "state": self._pickled(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not pickling.is_versioned(state):
            super().__setstate__(state)
            return
        type(self).__init__(self, **state["arguments"])
        self._unpickle(state["state"])
        vars(self).update(state["attributes"])


class NumberingEncoder(Encoder):
    """An encoder that learns nothing, but saves its layout so that no other loads in its place."""

    def _layout(self) -> str | None:
        """Describe how states are numbered, or return ``None`` if observations are states."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if (layout := self._layout()) is not None:
            destination[prefix + "layout"] = layout
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        saved, mine = state_dict.pop(prefix + "layout", None), self._layout()
        if saved != mine:
            raise ValueError(
                f"The saved states stand for {saved or 'observations of another kind'}, but these "
                f"stand for {mine or 'plain integers'}. Use the saved run's observation space."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


def describe(value: Any) -> str:
    """Return a short, one-line form of an observation for an error message."""
    with np.printoptions(threshold=12, edgeitems=2):
        text = " ".join(repr(value).split())
    return text if len(text) <= 200 else f"{text[:200]}..."
