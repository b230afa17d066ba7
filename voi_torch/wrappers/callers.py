"""Learn from the call stack who drives a wrapper.

Neither Gymnasium nor Stable-Baselines3 tells an environment that it is one of many, or that its
observations are being stored. Both facts decide whether ids may change, so they are read from the
callers' frames. That happens on a first reset and when a refit is due, never at every step.
"""

import inspect
import re
from collections import deque
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np

_WORKER_LOOPS = {
    ("gymnasium.vector.async_vector_env", "_async_worker"),
    ("stable_baselines3.common.vec_env.subproc_vec_env", "_worker"),
}
_SERIAL_MODULES = {
    "gymnasium.vector.sync_vector_env",
    "stable_baselines3.common.vec_env.dummy_vec_env",
}
_REPLAY_CLASS = re.compile(r"(Replay(Buffer|Memory)|ExperienceReplay)$")
_LONG_DEQUE = 1000


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("voi_torch."):
            yield frame
        frame = frame.f_back


def in_worker_process() -> bool:
    """Return whether the caller is a worker of ``AsyncVectorEnv`` or ``SubprocVecEnv``."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _WORKER_LOOPS
        for frame in _frames()
    )


def sibling_environments() -> list[Any]:
    """Return the environments of the calling ``SyncVectorEnv`` or ``DummyVecEnv``, if any."""
    for frame in _frames():
        if frame.f_globals.get("__name__") in _SERIAL_MODULES:
            return list(getattr(frame.f_locals.get("self"), "envs", ()))
    return []


def calling_objects() -> Iterator[Any]:
    """Yield the objects whose methods are running, innermost first."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def evaluating_trained_agent() -> bool:
    """Return whether Stable-Baselines3's ``evaluate_policy`` is calling with a trained model."""
    return any(
        frame.f_globals.get("__name__") == "stable_baselines3.common.evaluation"
        and getattr(frame.f_locals.get("model"), "num_timesteps", 0) > 0
        for frame in _frames()
    )


def replay_buffers() -> Iterator[Any]:
    """Yield the replay buffers that callers hold in a variable or in a variable's attribute.

    A buffer is an object of a class named like ``ReplayBuffer`` or ``ReplayMemory``, a long
    bounded ``deque`` of records, or a container with "replay" in its variable's name.
    """
    for frame in _frames():
        for variable in list(frame.f_locals.items()):
            for name, value in (variable, *_attributes(variable[1])):
                if _is_replay_buffer(str(name), value):
                    yield value


def _is_replay_buffer(name: str, value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, deque) and value and (value.maxlen or 0) >= _LONG_DEQUE:
        return not np.isscalar(value[-1])  # Single numbers are statistics, not transitions.
    if issubclass(kind, (deque, list, np.ndarray)):
        return "replay" in name.lower()
    return any(_REPLAY_CLASS.search(base.__name__) for base in kind.__mro__)


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(value), (type, ModuleType)):
        return []
    try:
        # Bypass __getattr__: looking must not run the caller's code.
        return list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        return []
