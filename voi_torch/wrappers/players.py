"""Stepping one environment or many on the abstraction's behalf."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from voi_torch.abstraction import StateAbstraction, raw
from voi_torch.chains.states import to_numpy
from voi_torch.encoders import MultiDiscreteEncoder
from voi_torch.encoders.batches import detach, unstack
from voi_torch.exploration.audit import Audit
from voi_torch.exploration.wandering import Wanderer
from voi_torch.mdp.legality import legal_actions
from voi_torch.wrappers.history import History
from voi_torch.wrappers.masks import Method, mask_method, mask_of
from voi_torch.wrappers.spaces import Actions


class VectorStep(NamedTuple):
    """One step of many environments.

    Attributes:
        observations: The batch from which the next step starts.
        finals: The true last observation of each environment that has already restarted.
        real: Which environments made a transition, or ``None`` if all did.
        masks: The action mask of each of the ``observations``, or ``None`` where there is none.
    """

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: Mapping[int, Any] = frozendict()
    real: np.ndarray | None = None
    masks: Sequence[Any] | None = None


class VectorSource(Protocol):
    """Many environments that restart on their own."""

    def reset(self, seed: int | None) -> tuple[Any, Sequence[Any] | None]:
        """Restart every environment, and return the batch of observations, and their masks."""

    def step(self, actions: Any) -> VectorStep:
        """Take a batch of actions."""


class Player:
    """Steps a source, and keeps the raw transitions for as long as the encoder may change.

    Attributes:
        audit: While there is one, it chooses the actions.
        counting: Whether the abstraction learns from the steps.
        time_limit: The length of the longest episode that was truncated, or 0.
        ends: Whether any episode has ended.
    """

    def __init__(
        self,
        source: Any,
        abstraction: StateAbstraction,
        actions: Actions,
        seed: int,
        counting: bool,
    ) -> None:
        self.source, self.abstraction, self.actions = source, abstraction, actions
        self.encoder = encoder = raw.encoder_of(abstraction)
        self.counting, self._shows = counting, not isinstance(encoder, MultiDiscreteEncoder)
        self.fits = encoder.adaptive and abstraction.steps == 0 and counting
        self.history = History() if self.fits else None
        self.wanderer = Wanderer(actions.n_actions, seed)
        self.audit: Audit | None = None
        self.settled = self.confirmed = encoder.settled
        self.cells = encoder.continuous
        self.steps_since_end, self.time_limit, self.ends, self.width = 0, 0, False, 1
        #: The present observation, and what the history keeps of it.
        self.observation: Any = None
        self.kept: Any = None
        self.state: Any = None
        self.masks: Any = None

    @staticmethod
    def of(source: gym.Env | VectorSource, *arguments: Any) -> Player:
        return (_OnePlayer if isinstance(source, gym.Env) else _ManyPlayer)(source, *arguments)

    def reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def step(self) -> int:
        """Take one step, and return the number of transitions."""
        raise NotImplementedError

    def see(self, observation: Any) -> None:
        """Make ``observation`` the start of the next step."""
        raise NotImplementedError

    @property
    def growing(self) -> bool:
        """Whether a strange observation may found a state. While a plan is checked, none does."""
        return self.fits and not self.abstraction.checking

    def encode(self, observation: Any) -> int:
        state = (self.encoder.meet if self.growing else self.encoder.encode)(observation)
        if self._shows and self.counting:
            self.abstraction.keep_examples(state, observation)
        return state

    def choose(self, state: int, environment: int, mask: Any) -> int:
        wanders = not self.settled or (self.cells and not self.wanderer.found_signal)
        if self.audit is None and not (wanders and self.history is not None):
            return self.abstraction.explore(state, mask)
        legal = None if mask is None else legal_actions(mask, self.actions.n_actions)
        if mask is not None and self.counting:
            self.abstraction.restrict(state, mask)
        if self.audit is not None:
            return self.audit.act(environment, self.abstraction.id_of(state), legal)
        return (
            self.wanderer.act(environment, legal) if self.settled else self.wanderer.act_once(legal)
        )

    def keep(
        self, environment: int, before: Any, mask: Any, action: int, after: Any, *outcome: Any
    ) -> None:
        assert self.history is not None
        reward, terminated, truncated = (to_numpy(value, "A step").item() for value in outcome)
        self.history.add(environment, before, action, reward, after, terminated, truncated, mask)
        self.wanderer.note(reward, terminated)

    def fit(self, final: bool) -> None:
        assert self.history is not None
        steps, masks = self.history.steps()
        raw.recount(self.abstraction, steps, final, masks)
        self.cells = self.encoder.continuous
        # With no reward to follow, a walk that only lingered must not pass for one that saw all.
        trusted = self.cells or self.confirmed or self.wanderer.found_signal
        self.confirmed, self.settled = self.encoder.settled, self.encoder.settled and trusted
        self.see(self.observation)
        if not self.encoder.adaptive:
            self.history = None


class _OnePlayer(Player):
    @cached_property
    def _method(self) -> Method:
        return mask_method(self.source)

    def reset(self, seed: int | None) -> None:
        observation, info = self.source.reset(seed=seed)
        self.see(observation)
        self.masks, self.steps_since_end = mask_of(info, self._method), 0
        if self.audit is not None:
            self.audit.begin(0)

    def see(self, observation: Any) -> None:
        self.state = self.encode(observation)
        if self.history is not None:
            self.observation = detach(observation)
            self.kept = self.encoder.condense(self.observation, batched=False)

    def step(self) -> int:
        state, before, mask = self.state, self.kept, self.actions.mask(self.masks)
        action = self.choose(state, 0, mask)
        mask = None if self.history is None else detach(mask)
        observation, reward, terminated, truncated, info = self.source.step(
            self.actions.action(action, self.masks)
        )
        self.see(observation)
        if self.counting:
            self.abstraction.record(state, action, reward, self.state, terminated, truncated)
        if self.history is not None:
            self.keep(0, before, mask, action, self.kept, reward, terminated, truncated)
        if self.audit is not None:
            self.audit.note(0, float(to_numpy(reward, "The reward").item()), terminated, truncated)
        self.steps_since_end += 1
        if terminated or truncated:
            self.time_limit = max(self.time_limit, self.steps_since_end * bool(truncated))
            self.ends = True
            self.reset(None)
        else:
            self.masks = mask_of(info, self._method)
        return 1


class _ManyPlayer(Player):
    def reset(self, seed: int | None) -> None:
        observations, self.masks = self.source.reset(seed)
        self.see(observations)
        self.steps_since_end, self.width = 0, len(self.state)
        self._lengths = np.zeros(self.width, dtype=np.int64)
        if self.audit is not None:
            for environment in range(self.width):
                self.audit.begin(environment)

    def see(self, observation: Any) -> None:
        encoder = self.encoder
        self.state = (encoder.meet_batch if self.growing else encoder.encode_batch)(observation)
        if self._shows and self.counting:
            self.abstraction.keep_examples(self.state, observation)
        if self.history is not None:
            self.observation = detach(observation)
            self.kept = encoder.condense(self.observation, batched=True)

    def step(self) -> int:
        states, before, masks = self.state, self.kept, [None] * self.width
        if self.masks is not None:
            masks = [detach(self.actions.mask(mask)) for mask in self.masks]
        actions = np.array([self.choose(x, i, masks[i]) for i, x in enumerate(states.tolist())])
        step = self.source.step(self.actions.actions(actions, self.masks))
        self.see(step.observations)
        self.masks, successors = step.masks, self.state.copy()
        for i, final in step.finals.items():
            successors[i] = self.encode(final)
        real = np.arange(len(states)) if step.real is None else np.flatnonzero(step.real)
        rewards, terminated, truncated = (np.asarray(column) for column in step[1:4])
        if self.counting:
            columns = (states, actions, rewards, successors, terminated, truncated)
            self.abstraction.record_batch(*(column[real] for column in columns))
        if self.history is not None:
            before, after = unstack(before), list(unstack(self.kept))
            for i, final in step.finals.items():
                after[i] = self.encoder.condense(detach(final), batched=False)
            for i in real.tolist():
                outcome = rewards[i], terminated[i], truncated[i]
                self.keep(i, before[i], masks[i], int(actions[i]), after[i], *outcome)
        self._note_ends(real, rewards, terminated, truncated)
        return len(real)

    def _note_ends(
        self, real: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> None:
        ended = np.logical_or(terminated, truncated)
        self._lengths[real] += 1
        self.steps_since_end += 1
        if ended.any():
            self.time_limit = max(self.time_limit, int((self._lengths * truncated).max()))
            self._lengths[ended], self.steps_since_end, self.ends = 0, 0, True
        if self.audit is not None:
            for i in real.tolist():
                self.audit.note(i, float(rewards[i]), terminated[i], truncated[i])
                if ended[i]:
                    self.audit.begin(i)
