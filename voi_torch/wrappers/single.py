"""The wrapper of one Gymnasium environment."""

import copy
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat, Unpack

import gymnasium as gym
import numpy as np

from voi_torch.abstraction import StateAbstraction
from voi_torch.encoders import DiscreteEncoder
from voi_torch.pickling import public
from voi_torch.wrappers import callers, masks
from voi_torch.wrappers.core import GROUND_STATE, Options, WrapperCore
from voi_torch.wrappers.spaces import DiscreteActions


@public("voi_torch.wrappers")
class AggregateObservation(WrapperCore, gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Replace each observation by the id of its group, and learn the groups from what happens.

    The observation space is ``Discrete(min(max_groups, n))`` and never changes. Each ``info``
    holds the ground state under ``"ground_state"``.

    Example:
        >>> env = AggregateObservation(gym.make("Taxi-v4"), max_groups=64)
        >>> observation, info = env.reset(seed=0)  # The first reset warms up.

    Args:
        env: The environment.
        max_groups: The most groups to use, 64 by default.
        abstraction: An existing ``StateAbstraction`` to share. Its data replace the warm-up.
        encoder: Turns observations into ground states: an ``Encoder``, a function, ``"learned"``,
            ``"tree"``, ``"grid"`` or ``"kmeans"``. By default the space and the steps decide.
        max_states: The limit on distinct ground states, 1,000,000 by default.
        action_bins: Levels on each axis of a continuous action. 1 ignores actions.
        action_masks: Whether the environment's masks bind the warm-up and the plan, as by default.
        warmup_steps: The most steps of the first reset's warm-up, which by default ends when
            its plan has passed a check. 0 is off.
        progress: Whether the warm-up shows a progress bar. By default, only on a terminal.
        soft: Emit the state's row of ``psi``, a float32 ``Box``, in place of an id.
        keep_observation: Emit a ``Dict`` of the raw ``"observation"`` and its ``"group"``.
        online: Whether refits after the warm-up may change ids, as by default they may.
        frozen: Only map observations, as an evaluation environment should.
        logdir: A folder for TensorBoard logs of every refit.
        writer: The caller's ``SummaryWriter``, in place of ``logdir``.
        objective, discount, tolerance, lag, features, forgetting, seed: Passed to the abstraction.
    """

    def __init__(
        self, env: gym.Env, max_groups: int | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"AggregateObservation wraps one gymnasium.Env, not a {type(env).__name__}. For "
                "many, use voi_torch.wrappers.vector.AggregateObservation (Gymnasium) or "
                "voi_torch.sb3.VecAggregateObservation (Stable-Baselines3)."
            )
        if isinstance(shared := options.get("abstraction"), Shared):
            options["abstraction"] = shared.abstraction
        others = set(vars(self))
        gym.Wrapper.__init__(self, env)
        self._spec_options = {"max_groups": max_groups, **_recorded(options)}
        self.observation_space = self._set_up(
            env.observation_space, env.action_space, max_groups, **options
        )
        self._record_spec()
        self._mask: Any = None
        self._mask_method = masks.mask_method(env)
        # Where the next transition starts, or None if the next step is not a known transition.
        self._state: int | None = None
        self._own_names = frozenset(vars(self).keys() - others)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode, after the warm-up if there are no groups yet."""
        self._state = None
        if self._checked_in_process != os.getpid() and self._learning:
            self._refuse_independent_copies()
            self._checked_in_process = os.getpid()
        self._start(options)
        observation, info = self.env.reset(seed=seed, options=options)
        self._state = state = self._encode(observation)
        self._mask = masks.mask_of(info, self._mask_method)
        if not self._frozen:
            self._restrict(state, self._mask)
        if self._shows:
            self._abstraction.keep_examples(state, observation)
        info[GROUND_STATE] = state
        return self._shown(observation, self._emit_one(state)), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step, count it unless frozen, and return the group of its observation."""
        # A toy-text step takes 5 µs, so even a function call shows: plain integers skip encoders.
        source = None if self._frozen or not self._abstraction.training else self._state
        if source is not None:
            plain = type(action) is int and 0 <= action < self._plain_actions
            index = action if plain else self._actions.index(action)
        self._state = None  # If anything below fails, the next step must not start from here.
        observation, reward, terminated, truncated, info = self.env.step(action)
        state = observation
        if type(state) is not int or not 0 <= state < self._plain_states:
            state = self._encode(observation)
            if self._shows:
                self._abstraction.keep_examples(state, observation)
        if not (terminated or truncated):
            self._mask = mask = self._mask_method() if self._mask_method else info.get(masks.KEY)
            if mask is not None and source is not None and not self._knows(state, mask):
                self._restrict(state, mask)
            self._state = state
        if source is not None:
            self._record(source, index, reward, state, terminated, truncated)
        info[GROUND_STATE] = state
        shown = self._emit_one(state)
        if self._keeps:
            shown = self._shown(observation, shown)
        return shown, reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal now, in the form that MaskablePPO asks for."""
        return masks.flat_mask(self._mask, self.action_space)

    def close(self) -> None:
        """Close the environment, and the log if this wrapper opened it."""
        self._release()
        self.env.close()

    def _attach(self, abstraction: StateAbstraction) -> None:
        super()._attach(abstraction)
        encoder, actions = abstraction.encoder, self._actions
        counts_from_zero = type(encoder) is DiscreteEncoder and encoder.start == 0
        self._plain_states = abstraction.n_states if counts_from_zero else 0
        counts_from_zero = type(actions) is DiscreteActions and actions.start == 0
        self._plain_actions = actions.n_actions if counts_from_zero else 0
        self._knows = abstraction.counts.knows
        self._record: Callable[..., None] = abstraction.record
        self._emit_one: Callable[[int], Any] = self._psi if self._soft else abstraction.id_of

    def _record_spec(self) -> None:
        options = self._spec_options
        if options.get("abstraction") is not None:
            options = options | {"abstraction": Shared(options["abstraction"])}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **options)

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        state = {"spec_options": self._spec_options, "state": self._state, "mask": self._mask}
        return self.env, state

    def _unpickle(self, env: Any, options: Any, state: dict[str, Any]) -> None:
        others, self._spec_options = set(vars(self)), state["spec_options"]
        self._record_spec()  # Gymnasium keeps the arguments that it is given first.
        AggregateObservation.__init__(self, env, **options)
        self._spec_options, self._state = state["spec_options"], state["state"]
        self._mask, self._own_names = state["mask"], frozenset(vars(self).keys() - others)

    def _psi(self, state: int) -> np.ndarray:
        return self._emit(np.array([state]))[0]

    @contextmanager
    def _source(self, options: Any) -> Iterator[gym.Env]:
        self._state = None
        base = self.env.unwrapped
        on_screen = base.render_mode == "human"
        if on_screen:  # Drawing thousands of steps at a few frames a second would take an hour.
            base.render_mode = None
        generator = base.np_random
        try:
            yield _ResetWith(self.env, options) if options else self.env
        finally:
            base.np_random = generator  # An unseeded reset must not follow from the warm-up's seed.
            if on_screen:
                base.render_mode = "human"

    def _refuse_independent_copies(self) -> None:
        siblings = filter(None, map(find_wrapper, callers.sibling_environments()))
        if callers.in_worker_process() or any(
            sibling.abstraction is not self.abstraction for sibling in siblings
        ):
            raise RuntimeError(
                "Each environment inside this vector environment has its own "
                "AggregateObservation, so one id would mean different states in each. Wrap the "
                "vector environment itself, with voi_torch.wrappers.vector.AggregateObservation "
                "or voi_torch.sb3.VecAggregateObservation. Copies of one fitted abstraction are "
                "safe with frozen=True."
            )


def find_wrapper(env: Any) -> AggregateObservation | None:
    """Return the ``AggregateObservation`` among an environment's wrappers, if there is one."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, AggregateObservation):
            return env
        env = env.env
    return None


class Shared:
    """Stands for ``abstraction=`` in a spec, which every wrapper outside this one deep-copies."""

    def __init__(self, abstraction: StateAbstraction) -> None:
        self.abstraction = abstraction

    def __deepcopy__(self, memo: dict[int, Any]) -> Shared:
        """Keep the same abstraction, unless it is being copied with its environment."""
        return Shared(memo.get(id(self.abstraction), self.abstraction))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.abstraction], 0)  # Unpickles as the abstraction itself.


class _ResetWith(gym.Wrapper):
    """Gives the warm-up's episodes the options of the reset that began it."""

    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=dict(self._options))


def _recorded(options: Options) -> dict[str, Any]:
    """Return the options with which ``gym.make(env.spec)`` rebuilds the wrapper."""
    recorded: dict[str, Any] = dict(options)
    recorded.pop("writer", None)  # A writer cannot be copied, and specs are.
    if (logdir := options.get("logdir")) is not None:
        recorded["logdir"] = os.fspath(logdir)
    if options.get("abstraction") is not None:
        recorded.pop("encoder", None)  # The abstraction holds it.
    elif "encoder" in recorded:
        recorded["encoder"] = copy.deepcopy(recorded["encoder"])
    return recorded
