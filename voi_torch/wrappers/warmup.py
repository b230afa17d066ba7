"""The warm-up: the planner explores until the groups are worth handing to an agent."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, cast

import gymnasium as gym
import numpy as np
from tqdm.auto import tqdm

from voi_torch.abstraction import StateAbstraction
from voi_torch.chains.states import read_count
from voi_torch.encoders import Encoder
from voi_torch.encoders.batches import detach, stack, unstack
from voi_torch.exploration import stopping
from voi_torch.exploration.wandering import Wanderer
from voi_torch.wrappers.spaces import Actions

_FIRST_FIT = 500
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
    """Return the default limit. Cells that are placed from the data use all of it."""
    continuous = cast(Encoder, abstraction.encoder).continuous
    return stopping.PATIENCE if continuous else stopping.MAX_STEPS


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

    If nothing has been counted yet, an adaptive encoder's cells are placed again each time the
    data doubles, and all steps so far are recounted in the new cells.

    Args:
        source: One environment or many. It is reset first, and left in mid-episode.
        abstraction: Explores and counts. Its encoder reads the observations.
        actions: The numbering of the source's actions.
        steps: Transitions to collect, rounded up to a whole step of all environments.
            ``None`` is ``most_steps`` with ``until_ready``.
        until_ready: Stop early once the abstraction is warmed up. While cells still move there
            is no telling, so all steps are used.
        seed: Seeds the first reset.
        progress: Show a progress bar. ``None`` shows it only on a terminal.

    Returns:
        The number of transitions counted.
    """
    if steps is None:
        steps, until_ready = most_steps(abstraction), True
    if not read_count(steps, "The warm-up's steps"):
        return 0
    if not abstraction.training:
        raise RuntimeError("A frozen abstraction cannot warm up. Call its train() first.")
    player = (_OnePlayer if isinstance(source, gym.Env) else _ManyPlayer)(
        source, abstraction, actions, seed
    )
    player.reset(seed)
    fits = _fit_times(steps) if player.history is not None else []
    until_ready = until_ready and not fits
    done = 0
    hide = None if progress is None else not progress
    total = None if until_ready else steps
    with tqdm(total=total, desc="Warm-up", unit="step", leave=False, disable=hide) as bar:
        while done < steps and not (until_ready and done and abstraction.warmed_up):
            done += player.step()
            if done - bar.n >= 64:
                bar.update(min(done, steps) - bar.n)
            if fits and done >= fits[0]:
                fits = [time for time in fits if time > done]
                player.move_cells(last=not fits)
            # Without a time limit, an agent in a trap would see nothing else.
            if player.steps_since_end >= max(_LONGEST_EPISODE, done // 4):
                player.reset(None)
    abstraction.refit()
    return done


def _fit_times(steps: int) -> list[int]:
    """Return the steps, each twice the last, after which the cells are placed."""
    times = [max(steps // 2, 1)]
    while times[0] >= 2 * _FIRST_FIT:
        times.insert(0, times[0] // 2)
    return times


class _Player:
    """Steps a source, and keeps the raw transitions for as long as cells may move."""

    def __init__(
        self, source: Any, abstraction: StateAbstraction, actions: Actions, seed: int | None
    ) -> None:
        self.source, self.abstraction, self.actions = source, abstraction, actions
        self.encoder = cast(Encoder, abstraction.encoder)
        moving = self.encoder.adaptive and abstraction.steps == 0
        self.history: list[tuple[Any, ...]] | None = [] if moving else None
        self.wanderer = Wanderer(actions.n_actions, int(seed or 0)) if moving else None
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

    def choose(self, state: int, environment: int) -> int:
        if self.wanderer is None:
            return self.abstraction.explore(state)
        return self.wanderer.act(environment)

    def keep(self, before: Any, action: int, reward: Any, after: Any, *ends: Any) -> None:
        assert self.history is not None
        reward, terminated, truncated = (np.asarray(value).item() for value in (reward, *ends))
        self.history.append((before, action, reward, after, terminated, truncated))
        if self.wanderer is not None and self.wanderer.found_signal(reward, terminated):
            self.wanderer = None

    def move_cells(self, last: bool) -> None:
        """Fit the cells to all that was seen and recount it, or, if interrupted, change nothing."""
        assert self.history is not None
        before, actions, rewards, after, *ends = map(stack, zip(*self.history, strict=True))
        saved = copy.deepcopy(self.abstraction.state_dict())
        try:
            self.encoder.place_cells(before)
            states, successors = map(self.encoder.encode_batch, (before, after))
            self.abstraction.clear()
            self.abstraction.observe(states, actions, rewards, successors, *ends)
        except BaseException:
            self.abstraction.load_state_dict(saved)
            raise
        self.see(self.observation)
        if last:
            self.encoder.adaptive = False
            self.history = self.wanderer = None


class _OnePlayer(_Player):
    def reset(self, seed: int | None) -> None:
        self.see(self.source.reset(seed=seed)[0])
        self.steps_since_end = 0

    def see(self, observation: Any) -> None:
        self.state = self.encoder.encode(observation)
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
            self.keep(before, action, reward, self.observation, terminated, truncated)
        self.steps_since_end += 1
        if terminated or truncated:
            self.reset(None)
        return 1


class _ManyPlayer(_Player):
    def reset(self, seed: int | None) -> None:
        self.see(self.source.reset(seed))
        self.steps_since_end = 0

    def see(self, observation: Any) -> None:
        self.state = self.encoder.encode_batch(observation)
        if self.history is not None:
            self.observation = detach(observation)

    def step(self) -> int:
        states, before = self.state, self.observation
        actions = np.array([self.choose(state, i) for i, state in enumerate(states.tolist())])
        step = self.source.step(self.actions.actions(actions))
        self.see(step.observations)
        successors = self.state.copy()
        for i, final in step.finals.items():
            successors[i] = self.encoder.encode(final)
        real = np.arange(len(states)) if step.real is None else np.flatnonzero(step.real)
        rewards, terminated, truncated = (np.asarray(column) for column in step[1:4])
        columns = (states, actions, rewards, successors, terminated, truncated)
        self.abstraction.record_batch(*(column[real] for column in columns))
        if self.history is not None:
            before, after = unstack(before), list(unstack(self.observation))
            for i, final in step.finals.items():
                after[i] = detach(final)
            for i in real.tolist():
                self.keep(before[i], actions[i], rewards[i], after[i], terminated[i], truncated[i])
        self.steps_since_end = 0 if (terminated | truncated).any() else self.steps_since_end + 1
        return len(real)
