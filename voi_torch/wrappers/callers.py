"""Learn from the call stack who drives a wrapper, so that a set-up that cannot work is refused.

Neither Gymnasium nor Stable-Baselines3 tells an environment that it is one of many, or that a
trained agent is about to use it. Nothing read here changes a result.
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


def _is_agent(value: Any) -> bool:
    modules = (getattr(base, "__module__", None) for base in type(value).__mro__)
    return "stable_baselines3.common.base_class" in modules
