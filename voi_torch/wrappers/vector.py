"""The wrapper of a Gymnasium vector environment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Unpack

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from voi_torch.wrappers.autoreset import EpisodeTracker, WarmupSource
from voi_torch.wrappers.batched import BatchedCore
from voi_torch.wrappers.core import GROUND_STATE, Options

__all__ = ["AggregateObservation"]

_HAS_GROUND_STATE = f"_{GROUND_STATE}"


class AggregateObservation(BatchedCore, VectorWrapper):
    """Replace the observations of many environments by group ids from one shared abstraction.

    It wraps Sync, Async and native vector environments in any autoreset mode, and takes the
    options of :class:`voi_torch.wrappers.AggregateObservation`. ``info["final_obs"]`` is mapped
    too, and ``info["ground_state"]`` holds the ground states of the returned observations.

    Example:
        >>> envs = AggregateObservation(gym.make_vec("Taxi-v4", num_envs=8))
        >>> observations, info = envs.reset(seed=0)
    """

    def __init__(
        self, env: VectorEnv, max_groups: int | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"This wrapper takes a gymnasium.vector.VectorEnv, not a {type(env).__name__}. Use "
                "voi_torch.wrappers.AggregateObservation for one environment, or "
                "voi_torch.sb3.VecAggregateObservation for a Stable-Baselines3 VecEnv."
            )
        others = set(vars(self))
        VectorWrapper.__init__(self, env)
        self._states = self._masks = None
        self._tracker = EpisodeTracker(env)
        self.single_observation_space = self._set_up(
            env.single_observation_space, env.single_action_space, max_groups, **options
        )
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self._everyone = np.ones(env.num_envs, dtype=bool)
        self._own_names = frozenset(vars(self).keys() - others)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """How the inner environments restart."""
        return self._tracker.mode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Restart all environments, or those in ``options["reset_mask"]``, after any warm-up."""
        self._start(options)
        self._states = None
        observations, info = self._tracker.reset(seed, options)
        emitted, states = self._see_reset(observations, self._tracker.masks)
        return self._shown(observations, emitted), _with_states(info, states, self._everyone)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Step all environments, count the true transitions, and return their groups."""
        departure = self._before_step(actions)
        step, (_, *outcomes, info) = self._tracker.step(actions)
        emitted, states, successors = self._see_step(departure, step)
        info = _with_states(info, states, self._everyone)
        if step.finals:
            self._map_finals(info, step.finals, successors)
        shown = self._shown(step.observations, emitted)
        return shown, *outcomes, info

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal now in each environment."""
        return np.stack([self._mask_of(i) for i in range(self.num_envs)])

    def close(self, **kwargs: Any) -> None:
        """Close the environments, and the log if this wrapper opened it."""
        self._release()
        self.env.close(**kwargs)

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        state = {"states": self._states, "masks": self._masks, "episodes": self._tracker.saved()}
        return self.env, state

    def _unpickle(self, env: Any, options: Any, state: dict[str, Any]) -> None:
        AggregateObservation.__init__(self, env, **options)
        self._states, self._masks = state["states"], state["masks"]
        self._tracker.restore(state["episodes"])

    def _map_finals(self, info: Any, raw: Mapping[int, Any], successors: np.ndarray) -> None:
        ended, finals = list(raw), np.full(len(successors), None, dtype=object)
        for i, group in zip(ended, self._emit(successors[ended]), strict=True):
            finals[i] = self._shown(raw[i], group)
        if isinstance(info, list):
            for i in ended:
                info[i]["final_obs"] = finals[i]
                if "final_info" in info[i]:
                    info[i]["final_info"][GROUND_STATE] = successors[i]
            return
        mask = np.zeros(len(successors), dtype=bool)
        mask[ended] = True
        info["final_obs"] = finals
        info.setdefault("_final_obs", mask.copy())
        if isinstance(info.get("final_info"), dict):
            info["final_info"] = _with_states(info["final_info"], successors * mask, mask)

    @contextmanager
    def _source(self, options: Any) -> Iterator[WarmupSource]:
        self._states = None
        with self._tracker.lent():
            yield WarmupSource(self._tracker, options)


def _with_states(info: Any, states: np.ndarray, mask: np.ndarray) -> Any:
    if isinstance(info, list):  # From a DictInfoToList.
        return [{**one, GROUND_STATE: state} for one, state in zip(info, states, strict=True)]
    return {**info, GROUND_STATE: states.copy(), _HAS_GROUND_STATE: mask.copy()}
