"""Refuse to give a Stable-Baselines3 agent other ids than those that it was trained on.

An agent keeps the observation space that it was built with, also in its saved files. So a wrapper
marks its space with the abstraction behind it. Groups that the user loaded or imposed are trusted.
Nothing here changes a result.
"""

import copy
import gc
import sys
import uuid
import weakref
from typing import Any

from gymnasium import Space

from voi_torch.abstraction import StateAbstraction
from voi_torch.wrappers.callers import frames

_names: weakref.WeakKeyDictionary[StateAbstraction, str] = weakref.WeakKeyDictionary()
_of_loaded_agents: weakref.WeakSet[Mark] = weakref.WeakSet()
_BASE = "stable_baselines3.common.base_class"
_WAY_OUT = (
    "Load the saved groups with voi_torch.checkpoint.load(env.abstraction, path) or, to evaluate "
    "during training, build the wrapper with abstraction=train_env.abstraction, frozen=True."
)


class Mark:
    """Names an abstraction. Saved agents hold these, so the class must keep its place."""

    def __init__(self, abstraction: StateAbstraction) -> None:
        self.name = _names.setdefault(abstraction, uuid.uuid4().hex)
        self.sizes = _sizes(abstraction)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for frame in frames():
            if (_module(frame), frame.f_code.co_name) == (_BASE, "load"):
                mark = _mark_of(frame.f_locals.get("env"))
                if mark is None or mark.name != self.name:
                    _of_loaded_agents.add(self)


def marked(space: Space, abstraction: StateAbstraction) -> Space:
    vars(space)["voi_torch_mark"] = Mark(abstraction)
    return space


def unmarked(space: Any) -> Any:
    """Return a space as a wrapper's pickle holds it. Loading marks it anew."""
    if hasattr(space, "voi_torch_mark"):
        space = copy.copy(space)
        del space.voi_torch_mark
    return space


def marked_like(space: Any, other: Any) -> Any:
    if hasattr(other, "voi_torch_mark"):
        space.voi_torch_mark = other.voi_torch_mark
    return space


def refuse_other_groups(abstraction: StateAbstraction) -> None:
    """Raise an error if an agent that learned elsewhere is about to get this abstraction's ids."""
    if abstraction.given or "stable_baselines3" not in sys.modules:
        return
    agent, evaluating = _calling_agent()
    if agent is None:
        if not abstraction.steps and _awaited(abstraction):
            raise RuntimeError(
                "A loaded agent was trained on other groups than this wrapper is about to make. "
                f"{_WAY_OUT} If this wrapper is for another agent, call its warm_up() first."
            )
    elif getattr(agent, "_n_updates", 0) > 0 or evaluating:
        mark = _mark_of(agent)
        trained = getattr(agent, "_n_updates", 0) > 0 or agent.num_timesteps > 0
        if mark.name != _names.get(abstraction) if mark else trained and not abstraction.steps:
            raise RuntimeError(
                "An agent was given a wrapper that lacks the groups it was trained on, so its ids "
                f"would mean something else. {_WAY_OUT}"
            )


def _awaited(abstraction: StateAbstraction) -> bool:
    """Say whether a loaded agent would fit this abstraction, and no groups were loaded for it."""
    name, sizes = _names.get(abstraction), _sizes(abstraction)

    def fitting() -> bool:
        return any(mark.sizes == sizes and mark.name != name for mark in _of_loaded_agents)

    if not fitting():
        return False
    gc.collect()  # Agents and wrappers that are no longer in use linger in cycles.
    return fitting() and not any(other.given and _sizes(other) == sizes for other in _names)


def _mark_of(holder: Any) -> Mark | None:
    return getattr(getattr(holder, "observation_space", None), "voi_torch_mark", None)


def _calling_agent() -> tuple[Any, bool]:
    """Return the model that is learning or being evaluated, if any, and which of the two."""
    for frame in frames():
        if (module := _module(frame)).startswith(("stable_baselines3.", "sb3_contrib.")):
            evaluating = module.endswith(".evaluation")
            agent = frame.f_locals.get("model" if evaluating else "self")
            bases = (base.__module__ for base in type(agent).__mro__)
            if _BASE in bases:
                return agent, evaluating
    return None, False


def _module(frame: Any) -> str:
    return frame.f_globals.get("__name__", "")


def _sizes(abstraction: StateAbstraction) -> tuple[int, int, int]:
    return abstraction.n_states, abstraction.n_ids, abstraction.n_actions
