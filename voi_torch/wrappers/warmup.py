"""The warm-up: the planner explores until the groups are worth handing to an agent."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from tqdm.auto import tqdm

from voi_torch.abstraction import StateAbstraction, raw
from voi_torch.chains.states import read_count
from voi_torch.encoders import Encoder
from voi_torch.encoders.batches import detach, unstack
from voi_torch.exploration import stopping
from voi_torch.exploration.wandering import Wanderer
from voi_torch.wrappers.history import History
from voi_torch.wrappers.spaces import Actions

_FIRST_FIT = 375
_LONGEST_EPISODE = 1000


class VectorStep(NamedTuple):
    """One step of many environments.

    Attributes:
        observations: The batch from which the next step starts.
        finals: The true last observation of each environment that has already restarted.
        real: Which environments made a transition, or ``None`` if all did.
    """

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: Mapping[int, Any] = MappingProxyType({})
    real: np.ndarray | None = None


class VectorSource(Protocol):
    """Many environments that restart on their own."""

    def reset(self, seed: int | None) -> Any:
        """Restart every environment, and return the batch of observations."""

    def step(self, actions: Any) -> VectorStep:
        """Take a batch of actions."""


def most_steps(abstraction: StateAbstraction) -> int:
    """Return the default limit. Only where states are discrete can all pairs be tried."""
    encoder = raw.encoder_of(abstraction)
    return stopping.MAX_STEPS if encoder.settled and not encoder.continuous else stopping.PATIENCE


def warm_up(
    source: gym.Env | VectorSource,
    abstraction: StateAbstraction,
    actions: Actions,
    steps: int | None = None,
    *,
    until_ready: bool = False,
    seed: int | None = None,
    progress: bool | None = True,
) -> int:
    """Let the planner act in ``source``, count what happens, and refit.

    If nothing has been counted yet, an adaptive encoder is fitted again and again as the data
    grow, and all steps so far are recounted in its new states.

    Args:
        source: One environment or many. It is reset first, and left in mid-episode.
        abstraction: Explores and counts. Its encoder reads the observations.
        actions: The numbering of the source's actions.
        steps: Transitions to collect, rounded up to a whole step of all environments.
            ``None`` is ``most_steps`` with ``until_ready``.
        until_ready: Stop early once the abstraction is warmed up.
        seed: Seeds the first reset.
        progress: Show a progress bar. ``None`` shows it only on a terminal.

    Returns:
        The number of transitions counted.
    """
    until_ready |= steps is None
    if steps is not None and not read_count(steps, "The warm-up's steps"):
        return 0
    if not abstraction.training:
        raise RuntimeError("A frozen abstraction cannot warm up. Call its train() first.")
    player = (_OnePlayer if isinstance(source, gym.Env) else _ManyPlayer)(
        source, abstraction, actions, seed
    )
    player.reset(seed)
    encoder, done, limit = player.encoder, 0, steps or most_steps(abstraction)
    next_fit = _next_fit(0, limit, encoder)
    hide = None if progress is None else not progress
    total = None if until_ready else steps
    with tqdm(total=total, desc="Warm-up", unit="step", leave=False, disable=hide) as bar:
        while done < limit:
            done += player.step()
            if done - bar.n >= 64:
                bar.update(min(done, limit) - bar.n)
            trusted = player.history is None or encoder.settled
            if until_ready and trusted and abstraction.warmed_up:
                break
            if player.history is not None and (done >= next_fit or player.history.full):
                player.fit(final=done >= limit)
                if steps is None and most_steps(abstraction) > done:
                    limit = most_steps(abstraction)
                next_fit = _next_fit(done, limit, encoder)
                if player.history is not None and (player.history.full or next_fit > limit):
                    player.history = None
            # Without a time limit, an agent in a trap would see nothing else.
            if player.steps_since_end >= max(_LONGEST_EPISODE, done // 4):
                player.reset(None)
    if player.fits:
        encoder.settle()
    abstraction.refit()
    return done


def _next_fit(done: int, limit: int, encoder: Encoder) -> int:
    """Return the step of the encoder's next fit, which lies past the limit if there is none."""
    if not (encoder.settled and encoder.continuous):
        step = max(_FIRST_FIT, done * 3 // 2)
        return step if step < 0.8 * limit else limit
    # Cells are last placed half way, so that the explorer gets to try them.
    step = max(limit // 2, 1)
    while step // 2 >= max(_FIRST_FIT, done * 5 // 4):
        step //= 2
    return step if step > done else limit + 1


class _Player:
    """Steps a source, and keeps the raw transitions for as long as the encoder may change."""

    def __init__(
        self, source: Any, abstraction: StateAbstraction, actions: Actions, seed: int | None
    ) -> None:
        self.source, self.abstraction, self.actions = source, abstraction, actions
        self.encoder = encoder = raw.encoder_of(abstraction)
        self.fits = encoder.adaptive and abstraction.steps == 0
        self.history = History() if self.fits else None
        self.wanderer = Wanderer(actions.n_actions, int(seed or 0))
        self.settled = self.confirmed = encoder.settled
        self.cells = encoder.continuous
        self.steps_since_end = 0
        self.observation: Any = None
        self.state: Any = None

    def reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def step(self) -> int:
        """Take one step, and return the number of transitions counted."""
        raise NotImplementedError

    def see(self, observation: Any) -> None:
        """Make ``observation`` the start of the next step."""
        raise NotImplementedError

    @property
    def growing(self) -> bool:
        """Whether a strange observation may found a state. While a plan is checked, none does."""
        return self.fits and not self.abstraction.checking

    def encode(self, observation: Any) -> int:
        return (self.encoder.meet if self.growing else self.encoder.encode)(observation)

    def choose(self, state: int, environment: int) -> int:
        if self.history is not None:
            if not self.settled:
                return self.wanderer.act_once()
            if self.cells and not self.wanderer.found_signal:
                return self.wanderer.act(environment)
        return self.abstraction.explore(state)

    def keep(self, environment: int, before: Any, action: int, after: Any, *outcome: Any) -> None:
        assert self.history is not None
        reward, terminated, truncated = (np.asarray(value).item() for value in outcome)
        self.history.add(environment, before, action, reward, after, terminated, truncated)
        self.wanderer.note(reward, terminated)

    def fit(self, final: bool) -> None:
        assert self.history is not None
        raw.recount(self.abstraction, self.history.steps(), final)
        self.cells = self.encoder.continuous
        # With no reward to follow, a walk that only lingered must not pass for one that saw all.
        trusted = self.cells or self.confirmed or self.wanderer.found_signal
        self.confirmed, self.settled = self.encoder.settled, self.encoder.settled and trusted
        self.see(self.observation)
        if not self.encoder.adaptive:
            self.history = None


class _OnePlayer(_Player):
    def reset(self, seed: int | None) -> None:
        self.see(self.source.reset(seed=seed)[0])
        self.steps_since_end = 0

    def see(self, observation: Any) -> None:
        self.state = self.encode(observation)
        if self.history is not None:
            self.observation = detach(observation)

    def step(self) -> int:
        state, before = self.state, self.observation
        action = self.choose(state, 0)
        observation, reward, terminated, truncated, _ = self.source.step(
            self.actions.action(action)
        )
        self.see(observation)
        self.abstraction.record(state, action, reward, self.state, terminated, truncated)
        if self.history is not None:
            self.keep(0, before, action, self.observation, reward, terminated, truncated)
        self.steps_since_end += 1
        if terminated or truncated:
            self.reset(None)
        return 1


class _ManyPlayer(_Player):
    def reset(self, seed: int | None) -> None:
        self.see(self.source.reset(seed))
        self.steps_since_end = 0

    def see(self, observation: Any) -> None:
        encoder = self.encoder
        self.state = (encoder.meet_batch if self.growing else encoder.encode_batch)(observation)
        if self.history is not None:
            self.observation = detach(observation)

    def step(self) -> int:
        states, before = self.state, self.observation
        actions = np.array([self.choose(state, i) for i, state in enumerate(states.tolist())])
        step = self.source.step(self.actions.actions(actions))
        self.see(step.observations)
        successors = self.state.copy()
        for i, final in step.finals.items():
            successors[i] = self.encode(final)
        real = np.arange(len(states)) if step.real is None else np.flatnonzero(step.real)
        rewards, terminated, truncated = (np.asarray(column) for column in step[1:4])
        columns = (states, actions, rewards, successors, terminated, truncated)
        self.abstraction.record_batch(*(column[real] for column in columns))
        if self.history is not None:
            before, after = unstack(before), list(unstack(self.observation))
            for i, final in step.finals.items():
                after[i] = detach(final)
            for i in real.tolist():
                outcome = rewards[i], terminated[i], truncated[i]
                self.keep(i, before[i], actions[i], after[i], *outcome)
        self.steps_since_end = 0 if (terminated | truncated).any() else self.steps_since_end + 1
        return len(real)
