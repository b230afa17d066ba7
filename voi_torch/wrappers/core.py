"""What the three wrappers share: options, warm-up, freezing and logging."""

import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
from gymnasium import Space, spaces
from torch.utils.hooks import RemovableHandle

from voi_torch import pickling
from voi_torch._runtime import warn
from voi_torch.abstraction import StateAbstraction
from voi_torch.abstraction.diagnosis import Diagnosis
from voi_torch.chains.states import read_count
from voi_torch.encoders import Encoder, MultiDiscreteEncoder
from voi_torch.encoders.base import MAX_STATES
from voi_torch.exploration.stopping import AUDIT_STEPS
from voi_torch.monitor import TensorBoardMonitor
from voi_torch.wrappers import agents, migrations, warmup
from voi_torch.wrappers.spaces import EncoderChoice, make_actions, make_encoder

GROUND_STATE = "ground_state"

# Several wrappers may guard one abstraction, and none may hold its ids during another's warm-up.
_warming_up: weakref.WeakSet[StateAbstraction] = weakref.WeakSet()


class Options(TypedDict, total=False):
    """The keyword options of every wrapper. ``AggregateObservation`` describes them."""

    abstraction: StateAbstraction | None
    encoder: EncoderChoice
    max_states: int
    action_bins: int | None
    action_masks: bool
    warmup_steps: int | None
    progress: bool | None
    soft: bool
    keep_observation: bool
    online: bool | None
    frozen: bool
    logdir: str | os.PathLike[str] | None
    writer: Any
    objective: str
    discount: float
    tolerance: float
    lag: int
    features: Any
    forgetting: float | None
    seed: int


class WrapperCore:
    """The part of a wrapper that does not depend on how its environment steps."""

    _abstraction: StateAbstraction
    #: The attributes that ``__init__`` made. A pickle holds only the others, as they are.
    _own_names: frozenset[str]
    _guard: RemovableHandle | None = None

    def _set_up(
        self,
        observation_space: Space,
        action_space: Space,
        max_groups: int | None,
        *,
        abstraction: StateAbstraction | None = None,
        encoder: EncoderChoice = None,
        max_states: int = MAX_STATES,
        action_bins: int | None = None,
        action_masks: bool = True,
        warmup_steps: int | None = None,
        progress: bool | None = None,
        soft: bool = False,
        keep_observation: bool = False,
        online: bool | None = True,
        frozen: bool = False,
        logdir: str | os.PathLike[str] | None = None,
        writer: Any = None,
        **settings: Any,
    ) -> Space:
        """Read the options, and return the space that one environment will emit."""
        _refuse_unknown(settings)
        if warmup_steps is not None:
            warmup_steps = read_count(warmup_steps, "warmup_steps")
        seed = settings.get("seed", 0)
        self._actions = make_actions(action_space, action_bins, seed=seed)
        self._actions.heeds_masks, self._action_bins = bool(action_masks), action_bins
        make = partial(
            make_encoder,
            observation_space,
            max_states=max_states,
            seed=seed,
            has_actions=self._actions.n_actions > 1,
        )
        self._shares = abstraction is not None
        if abstraction is None:
            made = make(encoder)
            if max_groups is not None:
                settings["max_groups"] = max_groups
            abstraction = StateAbstraction(
                made.n_states, self._actions.n_actions, encoder=made, **settings
            )
        else:
            _check_settings(abstraction, max_groups, self._actions.n_actions, settings)
            _give_encoder(abstraction, observation_space, encoder, make)
        self._warmup_steps, self._progress = warmup_steps, progress
        self._soft, self._online, self._frozen = soft, online is None or online, bool(frozen)
        self._warnings: set[str] = set()
        self._monitor: TensorBoardMonitor | None = None
        if logdir is not None or writer is not None:
            self._monitor = TensorBoardMonitor(abstraction, logdir=logdir, writer=writer)
        self._attach(abstraction)
        self._keeps = bool(keep_observation)
        groups: Space = spaces.Discrete(abstraction.n_ids)
        if soft:
            groups = spaces.Box(0.0, 1.0, (abstraction.n_ids,), np.float32)
        if self._keeps:
            groups = spaces.Dict(observation=observation_space, group=groups)
        return agents.marked(groups, abstraction)

    @property
    def abstraction(self) -> StateAbstraction:
        """Counts the transitions and holds the groups."""
        return self._abstraction

    @abstraction.setter
    def abstraction(self, value: StateAbstraction) -> None:
        raise AttributeError(
            "A wrapper's abstraction cannot be replaced. Build the wrapper with abstraction=, "
            "or use env.abstraction.load_state_dict(other.state_dict())."
        )

    @property
    def frozen(self) -> bool:
        """Whether this wrapper only maps observations: no warm-up, no counting and no refits.

        Other wrappers that share the abstraction go on learning, and this one follows them.
        ``abstraction.eval()`` freezes them all.
        """
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = bool(value)
        self._attach(self.abstraction)

    def warm_up(self, steps: int | None = None, *, seed: int | None = None) -> int:
        """Let the planner explore now, in place of the first reset's warm-up. Reset afterwards.

        Args:
            steps: The transitions to collect. By default, as many as the groups need.
            seed: Seeds the warm-up's episodes, in place of the wrapper's ``seed``.

        Returns:
            The number of transitions counted.
        """
        if self._frozen:
            raise RuntimeError("A frozen wrapper cannot warm up. Set frozen = False first.")
        if steps is None and self._abstraction.training:
            return self._finish_warm_up(None, seed, None)
        return self._warm_up(steps, False, seed, None)

    def check_plan(self, steps: int = AUDIT_STEPS, *, seed: int | None = None) -> Diagnosis:
        """Play the reduced MDP's policy as it is now, and return the diagnosis. Reset afterwards.

        Args:
            steps: The most transitions to take. They are counted unless the wrapper is frozen.
            seed: Seeds the episodes, in place of the wrapper's ``seed``.
        """
        abstraction, steps = self._abstraction, read_count(steps, "steps", least=1)
        with abstraction.counts.lock:
            if abstraction.steps:
                with self._source(None) as source:
                    playing = self._actions, steps, self._seed(seed), self._learning
                    warmup.check_plan(source, abstraction, *playing)
            return self._diagnose()

    def _diagnose(self) -> Diagnosis:
        diagnosis = self._abstraction.diagnose()
        if self._monitor is not None:
            self._monitor.log_diagnosis(diagnosis)
        return diagnosis

    def _seed(self, seed: int | None) -> int:
        """Return a seed for the planner's episodes that does not replay the agent's."""
        if seed is not None:
            return read_count(seed, "seed")
        parts = [self._abstraction.seed, self._abstraction.steps, self._abstraction.rank]
        return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 1)

    def _source(self, options: Any) -> Any:
        """Return a context manager that lends the inner environment to the warm-up."""
        raise NotImplementedError

    @property
    def _learning(self) -> bool:
        return not self._frozen and self._abstraction.training

    def _attach(self, abstraction: StateAbstraction) -> None:
        """Use ``abstraction`` from now on."""
        self._detach()
        self._abstraction = abstraction
        encoder: Any = abstraction.encoder
        if self._frozen and not encoder.fixed:
            encoder = _ReadOnly(encoder)
        self._encode, self._encode_batch = encoder.encode, encoder.encode_batch
        self._shows = not (self._frozen or isinstance(encoder, MultiDiscreteEncoder))
        if not self._frozen:
            self._guard = abstraction.register_refit_guard(self._may_change_ids)
        self._checked_in_process: int | None = None

    def _follow(self, leader: WrapperCore) -> None:
        """Freeze, and from now on emit what ``leader`` emits."""
        mine, theirs = (
            (core.abstraction.n_states, core.abstraction.n_ids, core._soft, core._keeps)
            for core in (self, leader)
        )
        if mine != theirs:
            raise ValueError(
                f"The evaluation wrapper has (states, ids, soft, keep_observation) = {mine}, but "
                f"the training wrapper has {theirs}. Build both with the same options."
            )
        self._frozen = True
        self._attach(leader.abstraction)

    def _detach(self) -> None:
        if self._guard is not None:
            self._guard.remove()
        self._guard = None

    def _release(self) -> None:
        self._detach()
        if self._monitor is not None:
            self._monitor.close()

    def __getstate__(self) -> dict[str, Any]:
        options: Options = {
            "abstraction": self._abstraction,
            "action_bins": self._action_bins,
            "action_masks": self._actions.heeds_masks,
            "warmup_steps": self._warmup_steps,
            "progress": self._progress,
            "soft": self._soft,
            "keep_observation": self._keeps,
            "online": self._online,
            "frozen": self._frozen,
        }
        state = {
            "monitor": self._monitor,
            "shares": self._shares,
            "warnings": self._warnings,
            "action_space": self._actions.space,  # It draws the actions that are ignored.
            "interface": {x: agents.unmarked(getattr(self, x, None)) for x in migrations.INTERFACE},
        }
        env, episode = self._pickled()
        own = self._own_names | {"_own_names"}
        return {
            "pickle_format": pickling.FORMAT,
            "env": env,
            "options": options,
            "state": state | episode,
            "attributes": {name: x for name, x in vars(self).items() if name not in own},
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if not pickling.is_versioned(pickled):
            pickled = migrations.from_attributes(pickled)
        options, state = pickled["options"], pickled["state"]
        vars(self).update(pickled["attributes"])
        self._unpickle(pickled["env"], options | {"encoder": options["abstraction"].encoder}, state)
        self._monitor, self._shares = state["monitor"], state["shares"]
        self._warnings, self._actions.space = state["warnings"], state["action_space"]
        for name, value in state["interface"].items():  # A user may have replaced or seeded these.
            if value is not None and value is not (built := getattr(self, name, None)):
                setattr(self, name, agents.marked_like(value, built))

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        """Return the inner environment, and the state that only this kind of wrapper has."""
        raise NotImplementedError

    def _unpickle(self, env: Any, options: Any, state: dict[str, Any]) -> None:
        """Build this wrapper around ``env``, and take back what ``_pickled`` returned."""
        raise NotImplementedError

    def _start(self, options: Any) -> None:
        """Before a reset, see that there are groups to emit, and that they suit the agent."""
        abstraction = self._abstraction
        agents.refuse_other_groups(abstraction)
        if not abstraction.version or abstraction.warmup_unfinished:
            with abstraction.counts.lock:  # Another thread may be warming up.
                if not abstraction.version or abstraction.warmup_unfinished:
                    self._make_groups(options)

    def _make_groups(self, options: Any) -> None:
        abstraction = self._abstraction
        if self._learning and self._warmup_steps != 0:
            if abstraction.steps and not abstraction.warmup_unfinished:
                abstraction.refit()  # Logged data replace the warm-up.
            else:
                self._finish_warm_up(self._warmup_steps, None, options)
        elif self._learning and not getattr(abstraction.encoder, "fitted", True):
            raise ValueError(
                "These observations need a learned encoder, which learns in the warm-up. Leave "
                "out warmup_steps=0, or first call env.abstraction.learn with logged steps."
            )
        elif not abstraction.version and abstraction.n_ids < abstraction.n_states:
            self._warn_if_groups_never_come()

    def _finish_warm_up(self, limit: int | None, seed: int | None, options: Any) -> int:
        """Warm up until ready, from wherever an interrupt or a checkpoint left off."""
        abstraction = self._abstraction
        encoder: Any = abstraction.encoder
        if abstraction.warmup_unfinished:
            if encoder.adaptive:  # The raw observations that would place the cells are gone.
                abstraction.clear()
            limit = limit or warmup.most_steps(abstraction) + AUDIT_STEPS
            limit = max(limit - abstraction.steps, 1)
        abstraction.warmup_unfinished = True
        return self._warm_up(limit, True, seed, options)

    def _warm_up(self, steps: int | None, until_ready: bool, seed: int | None, options: Any) -> int:
        abstraction = self._abstraction
        # Ids that will be held get no second chance, so their warm-up looks longer.
        abstraction.thorough = not self._online
        _warming_up.add(abstraction)
        try:
            with abstraction.counts.lock, self._source(options) as source:
                counted = warmup.warm_up(
                    source,
                    abstraction,
                    self._actions,
                    steps,
                    until_ready=until_ready,
                    seed=self._seed(seed),
                    progress=self._progress,
                )
        finally:
            _warming_up.discard(abstraction)
        abstraction.warmup_unfinished = False
        if counted and (diagnosis := self._diagnose()).bad:
            self._warn_once(
                f"The warm-up ended with groups that cannot be trusted: {diagnosis.verdict}. "
                f"{diagnosis.advice} Print env.abstraction.diagnose() for the figures."
            )
        return counted

    def _warn_if_groups_never_come(self) -> None:
        if not self._abstraction.training:
            cause = "its abstraction is in eval() mode"
        elif self._frozen and not self._shares:
            cause = "it is frozen"
        elif not self._frozen and not self._online:
            cause = "it has warmup_steps=0 and online=False"
        else:
            return
        self._warn_once(
            f"This wrapper has no groups and cannot learn any, because {cause}, so its ids mean "
            "nothing. Let it warm up first, pass a fitted abstraction=, or call "
            "voi_torch.checkpoint.load(env.abstraction, path)."
        )

    def _may_change_ids(self) -> bool:
        """Answer the abstraction, which asks whenever a refit is due."""
        return self._online or self._abstraction in _warming_up

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _emit(self, states: np.ndarray) -> np.ndarray:
        """Return what the agent sees of these ground states."""
        return self._abstraction.psi_of(states) if self._soft else self.abstraction.ids_of(states)

    def _restrict(self, state: int, mask: Any) -> None:
        if (mask := self._actions.mask(mask)) is not None:
            self._abstraction.restrict(state, mask)

    def _shown(self, observation: Any, group: Any) -> Any:
        return {"observation": observation, "group": group} if self._keeps else group


class _ReadOnly:
    """Lets a frozen wrapper use a shared lookup encoder without adding to its table."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def encode(self, observation: Any) -> int:
        with self._encoder.frozen():
            return self._encoder.encode(observation)

    def encode_batch(self, observations: Any) -> np.ndarray:
        with self._encoder.frozen():
            return self._encoder.encode_batch(observations)


def _refuse_unknown(settings: dict[str, Any]) -> None:
    known = set(inspect.signature(StateAbstraction).parameters) - {"n_states", "n_actions"}
    for name in settings.keys() - known:
        choices = ", ".join(sorted(known | set(Options.__annotations__)))
        raise TypeError(f"The wrapper has no option {name!r}. Its options are {choices}.")


def _check_settings(
    abstraction: StateAbstraction, max_groups: int | None, n_actions: int, settings: dict[str, Any]
) -> None:
    if not isinstance(abstraction, StateAbstraction):
        raise TypeError(
            f"abstraction must be a StateAbstraction, not a {type(abstraction).__name__}. "
            "To share another wrapper's groups, pass its abstraction attribute."
        )
    names = sorted(settings)
    if max_groups is not None and min(max_groups, abstraction.n_states) != abstraction.n_ids:
        names.append("max_groups")
    if names:
        raise ValueError(
            f"{', '.join(names)} cannot be set beside abstraction=, which is already built. "
            "Set them where the abstraction is made."
        )
    if abstraction.n_actions != n_actions:
        raise ValueError(
            f"The abstraction counts {abstraction.n_actions} actions, but this environment has "
            f"{n_actions}. Share it only between alike environments, with the same action_bins."
        )


def _give_encoder(
    abstraction: StateAbstraction, space: Space, choice: EncoderChoice, make: Callable[..., Encoder]
) -> None:
    """Check a shared abstraction's encoder against ``space``, or give it one if it has none."""
    present = abstraction.encoder
    if present is not None:
        if choice is not None and choice is not present:
            raise ValueError("The abstraction already has an encoder. Leave encoder= out.")
        if not isinstance(present, MultiDiscreteEncoder):
            return
    encoder = make(choice)
    if encoder.n_states != abstraction.n_states:
        raise ValueError(
            f"The abstraction has {abstraction.n_states:,} states, but {space} gives "
            f"{encoder.n_states:,}. Share it only between alike environments."
        )
    if present is None:
        abstraction.encoder = encoder
