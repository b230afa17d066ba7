"""Learn from the call stack who drives a wrapper, so that a set-up that cannot work is refused.

Neither Gymnasium nor Stable-Baselines3 tells an environment that it is one of many. Nothing read
here changes a result.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

_WORKER_LOOPS = {
    ("gymnasium.vector.async_vector_env", "_async_worker"),
    ("stable_baselines3.common.vec_env.subproc_vec_env", "_worker"),
}
_SERIAL_MODULES = {
    "gymnasium.vector.sync_vector_env",
    "stable_baselines3.common.vec_env.dummy_vec_env",
}


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("voi_torch."):
            yield frame
        frame = frame.f_back


def in_worker_process() -> bool:
    """Return whether the caller is a worker of ``AsyncVectorEnv`` or ``SubprocVecEnv``."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _WORKER_LOOPS
        for frame in frames()
    )


def sibling_environments() -> list[Any]:
    """Return the environments of the calling ``SyncVectorEnv`` or ``DummyVecEnv``, if any."""
    for frame in frames():
        if frame.f_globals.get("__name__") in _SERIAL_MODULES:
            return list(getattr(frame.f_locals.get("self"), "envs", ()))
    return []
