"""The wrapper of a Stable-Baselines3 ``VecEnv``."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, is_vecenv_wrapped

from voi_torch.pickling import public
from voi_torch.wrappers.batched import BatchedCore, Departure
from voi_torch.wrappers.core import GROUND_STATE, Options
from voi_torch.wrappers.masks import METHOD, Method, masks_of
from voi_torch.wrappers.players import VectorStep


@public("voi_torch.sb3")
class VecAggregateObservation(BatchedCore, VecEnvWrapper):
    """Replace the observations of a ``VecEnv`` by group ids from one shared abstraction.

    It takes the options of :class:`voi_torch.wrappers.AggregateObservation`.
    ``terminal_observation`` is mapped too.

    Example:
        >>> env = VecAggregateObservation(make_vec_env("Taxi-v4", n_envs=8))
        >>> model = DQN("MlpPolicy", env).learn(50_000)
    """

    def __init__(
        self, venv: VecEnv, max_groups: int | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(
                f"VecAggregateObservation wraps a Stable-Baselines3 VecEnv, such as make_vec_env "
                f"gives, not a {type(venv).__name__}. For Gymnasium's, see voi_torch.wrappers."
            )
        others = set(vars(self))
        VecEnvWrapper.__init__(self, venv)
        space = venv.observation_space
        if is_vecenv_wrapped(venv, VecFrameStack):
            space = _with_zeros(space)
        self.observation_space = self._set_up(space, venv.action_space, max_groups, **options)
        self._stepper = _Stepper(venv)
        self._states = self._masks = None
        self._departure: Departure | None = None
        self._own_names = frozenset(vars(self).keys() - others)

    def reset(self) -> Any:
        """Restart all environments, after the warm-up if there are no groups yet."""
        self._start(None)
        self._states = None
        observations, masks = self._stepper.reset(None)
        return self._shown(observations, self._see_reset(observations, masks)[0])

    def step_async(self, actions: np.ndarray) -> None:
        self._departure = self._before_step(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Count the step, and return groups. Each info has the ground state that it led to."""
        observations, rewards, dones, infos = self.venv.step_wait()
        step = self._stepper.read(observations, rewards, dones, infos)
        emitted, _, successors = self._see_step(self._departure, step)
        infos = [
            {**info, GROUND_STATE: state}
            for info, state in zip(infos, successors.tolist(), strict=True)
        ]
        if ended := list(step.finals):
            for i, final in zip(ended, self._emit(successors[ended]), strict=True):
                infos[i]["terminal_observation"] = self._shown(step.finals[i], final)
        return self._shown(observations, emitted), rewards, dones, infos

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in ("frozen", METHOD) or self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return an attribute of each environment, or this wrapper's if it stands in for them."""
        chosen = self._chosen(indices)
        if attr_name == "frozen":
            return [self.frozen for _ in chosen]
        if attr_name == METHOD and not self.venv.has_attr(METHOD):
            return [partial(self._mask_of, i) for i in chosen]
        return self.venv.get_attr(attr_name, indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        """Call a method of the environments. ``action_masks`` also gives masks from their infos."""
        if method_name != METHOD or self.venv.has_attr(METHOD):
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        return [self._mask_of(i) for i in self._chosen(indices)]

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

    def _chosen(self, indices: Any) -> list[int]:
        everyone = list(range(self.num_envs))
        return everyone if indices is None else [everyone[i] for i in np.ravel(indices)]

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        state = {"states": self._states, "masks": self._masks, "departure": self._departure}
        return self.venv, state

    def _unpickle(self, env: Any, options: Any, state: dict[str, Any]) -> None:
        VecAggregateObservation.__init__(self, env, **options)
        self._states, self._masks = state["states"], state["masks"]
        self._departure = state["departure"]

    @contextmanager
    def _source(self, options: Any) -> Iterator[_Stepper]:
        # A VecEnv uses its seeds and options at the next reset only, which belongs to the agent.
        seed, options = self.unwrapped._seeds[0], copy.deepcopy(self.unwrapped._options)
        self._states = None
        try:
            yield self._stepper
        finally:
            self.venv.seed(seed)  # With None, it draws a new one.
            self.venv.set_options(options)


class _Stepper:
    """Reads a ``VecEnv``'s steps, with their action masks."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv

    @cached_property
    def _method(self) -> Method:
        return partial(self._venv.env_method, METHOD) if self._venv.has_attr(METHOD) else None

    def reset(self, seed: int | None) -> tuple[Any, Sequence[Any] | None]:
        if seed is not None:
            self._venv.seed(seed)
        observations = self._venv.reset()
        return observations, masks_of(self._venv.unwrapped.reset_infos, self._method)

    def step(self, actions: Any) -> VectorStep:
        return self.read(*self._venv.step(actions))

    def read(self, observations: Any, rewards: Any, dones: Any, infos: Any) -> VectorStep:
        step = _read_step(observations, rewards, dones, infos)
        if step.finals:
            restarts = self._venv.unwrapped.reset_infos
            infos = [restarts[i] if i in step.finals else info for i, info in enumerate(infos)]
        return step._replace(masks=masks_of(infos, self._method))


def _with_zeros(space: Space) -> Space:
    """Widen integer limits to hold 0, with which ``VecFrameStack`` pads an episode's start."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_zeros(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):
        return spaces.Box(space.low.clip(max=0), space.high.clip(min=0), dtype=space.dtype.type)
    return space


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
