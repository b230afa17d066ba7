"""The wrapper of a Stable-Baselines3 ``VecEnv``."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Unpack

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from voi_torch.wrappers.batched import BatchedCore, Departure
from voi_torch.wrappers.core import GROUND_STATE, Options
from voi_torch.wrappers.warmup import VectorStep


class VecAggregateObservation(BatchedCore, VecEnvWrapper):
    """Replace the observations of a ``VecEnv`` by group ids from one shared abstraction.

    It takes the options of :class:`voi_torch.wrappers.AggregateObservation`.
    ``terminal_observation`` is mapped too.

    Example:
        >>> env = VecAggregateObservation(make_vec_env("Taxi-v4", n_envs=8))
        >>> model = DQN("MlpPolicy", env).learn(50_000)
    """

    _departure: Departure | None = None

    def __init__(
        self, venv: VecEnv, max_groups: int | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(
                f"VecAggregateObservation wraps a Stable-Baselines3 VecEnv, such as make_vec_env "
                f"gives, not a {type(venv).__name__}. For Gymnasium's, see voi_torch.wrappers."
            )
        VecEnvWrapper.__init__(self, venv)
        self.observation_space = self._set_up(
            venv.observation_space, venv.action_space, max_groups, **options
        )

    def reset(self) -> np.ndarray:
        """Restart all environments, after the warm-up if there are no groups yet."""
        self._start(self.unwrapped._seeds, None)
        self._states = None
        return self._see_reset(self.venv.reset())[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._departure = self._before_step(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Count the step, and return groups. Each info has the ground state that it led to."""
        observations, rewards, dones, infos = self.venv.step_wait()
        step = _read_step(observations, rewards, dones, infos)
        emitted, _, successors = self._see_step(self._departure, step)
        infos = [
            {**info, GROUND_STATE: state}
            for info, state in zip(infos, successors.tolist(), strict=True)
        ]
        if ended := list(step.finals):
            for i, final in zip(ended, self._emit(successors[ended]), strict=True):
                infos[i]["terminal_observation"] = final
        return emitted, rewards, dones, infos

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set an attribute of the environments, except ``frozen``, which is this wrapper's."""
        if attr_name != "frozen":
            self.venv.set_attr(attr_name, value, indices)
        elif indices is None:
            self.frozen = value
        else:
            raise ValueError("The environments are frozen all together. Leave indices out.")

    def close(self) -> None:
        """Close the environments, and the log if this wrapper opened it."""
        self._release()
        self.venv.close()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["class_attributes"]  # Stable-Baselines3 fills it with unpicklable descriptors.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.class_attributes = dict(inspect.getmembers(type(self)))
        super().__setstate__(state)

    @contextmanager
    def _source(self, options: Any) -> Iterator["_WarmupSource"]:
        # A VecEnv uses its seeds and options at the next reset only, which belongs to the agent.
        seed, options = self.unwrapped._seeds[0], copy.deepcopy(self.unwrapped._options)
        self._states = None
        try:
            yield _WarmupSource(self.venv)
        finally:
            if seed is not None:
                self.venv.seed(seed)
            self.venv.set_options(options)


class _WarmupSource:
    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._venv.seed(seed)
        return self._venv.reset()

    def step(self, actions: Any) -> VectorStep:
        return _read_step(*self._venv.step(actions))


def _read_step(observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> VectorStep:
    dones = np.asarray(dones, dtype=bool)
    truncated = np.zeros_like(dones)
    finals = {}
    for i in np.flatnonzero(dones).tolist():
        if "terminal_observation" not in infos[i]:
            raise ValueError(
                f"Environment {i} ended an episode, but its info has no 'terminal_observation', "
                "so the last transition is unknown. The VecEnv must provide it."
            )
        finals[i] = infos[i]["terminal_observation"]
        truncated[i] = infos[i].get("TimeLimit.truncated", False)
    return VectorStep(observations, rewards, dones & ~truncated, truncated, finals)
