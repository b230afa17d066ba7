"""Finding an environment's action mask: in ``info["action_mask"]``, or by ``action_masks()``."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

KEY, METHOD = "action_mask", "action_masks"

Method = Callable[[], Any] | None


def mask_method(env: gym.Env) -> Method:
    found = env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None
    return found if callable(found) else None


def vector_mask_method(env: VectorEnv) -> Method:
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        return partial(base.call, METHOD) if all(base.call("has_wrapper_attr", METHOD)) else None
    return getattr(base, METHOD, None)


def mask_of(info: Mapping[str, Any], method: Method) -> Any:
    """Return the mask of one environment, or ``None``."""
    return info.get(KEY) if method is None else method()


def masks_of(infos: Any, method: Method) -> Sequence[Any] | None:
    """Return each environment's mask or ``None``, given a dict of arrays or a list of dicts."""
    if method is not None:
        return list(method())
    if not isinstance(infos, dict):
        masks = [info.get(KEY) for info in infos]
        return masks if any(mask is not None for mask in masks) else None
    if KEY not in infos:
        return None
    if np.all(present := infos.get(f"_{KEY}", True)):
        return list(infos[KEY])
    return [mask if has else None for mask, has in zip(infos[KEY], present, strict=True)]


def flat_mask(mask: Any, space: gym.Space) -> np.ndarray:
    """Return a mask as MaskablePPO reads it: the axes' masks in one row. ``None`` allows all."""
    if mask is not None:
        return np.hstack(mask if isinstance(mask, tuple) else [np.ravel(mask)]).astype(bool)
    if isinstance(space, gym.spaces.MultiBinary):
        return np.ones(2 * int(np.prod(space.shape)), dtype=bool)
    return np.ones(gym.spaces.flatdim(space), dtype=bool)
