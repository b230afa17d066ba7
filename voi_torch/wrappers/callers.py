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

_WORKER_LOOPS = {
    ("gymnasium.vector.async_vector_env", "_async_worker"),
    ("stable_baselines3.common.vec_env.subproc_vec_env", "_worker"),
}
_SERIAL_MODULES = {
    "gymnasium.vector.sync_vector_env",
    "stable_baselines3.common.vec_env.dummy_vec_env",
}
_REPLAY_CLASS = re.compile(r"(Replay(Buffer|Memory)|ExperienceReplay)$")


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


def calling_agent() -> Any:
    """Return the Stable-Baselines3 model that is learning or being evaluated, if there is one."""
    for frame in _frames():
        evaluating = frame.f_globals.get("__name__") == "stable_baselines3.common.evaluation"
        if evaluating or frame.f_code.co_varnames[:1] == ("self",):
            agent = frame.f_locals.get("model" if evaluating else "self")
            if _is_agent(agent):
                return agent
    return None


def replay_buffers() -> Iterator[tuple[str, Any]]:
    """Yield the names and values of the replay buffers that may store what a wrapper emits.

    For a calling Stable-Baselines3 model, that is its own buffer only. Otherwise it is any that a
    caller holds in a variable or in a variable's attribute.
    """
    if (agent := calling_agent()) is not None:
        if (buffer := getattr(agent, "replay_buffer", None)) is not None:
            yield f"{type(agent).__name__}.replay_buffer", buffer
        return
    for frame in _frames():
        for name, value in list(frame.f_locals.items()):
            if _is_replay_buffer(value):
                yield name, value
            elif not _is_agent(value):  # A model that is not calling stores nothing.
                for attribute, held in _attributes(value):
                    if _is_replay_buffer(held):
                        yield f"{name}.{attribute}", held


def _is_agent(value: Any) -> bool:
    modules = (getattr(base, "__module__", None) for base in type(value).__mro__)
    return "stable_baselines3.common.base_class" in modules


def _is_replay_buffer(value: Any) -> bool:
    if issubclass(type(value), deque):  # A transition has a state, action, reward and successor.
        return bool(value) and isinstance(value[-1], tuple | list) and len(value[-1]) >= 4
    return any(_REPLAY_CLASS.search(base.__name__) for base in type(value).__mro__)


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(value), (type, ModuleType)):
        return []
    try:
        # Bypass __getattr__: looking must not run the caller's code.
        return list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        return []
