"""Whole episodes of the reduced MDP's policy and of a random one, to judge the groups by."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

#: The share of the promised gain over a random policy that a good plan earns.
GOOD_SHARE = 0.8
#: Where states hide something, no model knows what can be had, and blindness looks like bad luck.
#: A good plan then earns this share of the gain of its own best episode.
_STEADY_SHARE = 0.95
#: The least episodes of a policy, and steps of the plan: for a trusted model, and for another.
_FEW, _FEW_STEPS = 3, 100
_SOME, _SOME_STEPS = 5, 2000


@dataclass(frozen=True)
class Returns:
    """What episodes earned, and what was predicted for them. Only the second columns discount.

    Attributes:
        plan: The episodes of the reduced MDP's policy, ``[k, 2]``.
        random: Those of a random policy, ``[k, 2]``. There are none if the model is trusted.
        predicted: By the reduced MDP for its policy.
        promised: By the model without groups, for its own plan.
        modelled: By the latter for the random policy, ``[2]``, if the model is trusted.
        idle: The return of earning the median reward at every step.
        blurred: Whether the states are known not to be Markov.
        steps: The steps counted when the episodes ended.
    """

    plan: np.ndarray
    random: np.ndarray
    predicted: float
    promised: float
    modelled: np.ndarray
    idle: float
    blurred: bool
    steps: int = 0

    def of_plan(self, column: int = 0) -> tuple[float, float]:
        """Return the mean and its standard error."""
        return _mean(self.plan[:, column])

    def of_random(self, column: int = 0) -> tuple[float, float]:
        return _mean(self.random[:, column]) if len(self.random) else (self.modelled[column], 0.0)

    @property
    def beats_random(self) -> bool:
        """Whether the plan clearly earns more or, if it never earns less, earns it sooner."""
        never_less = self.plan[:, 0].min() >= self.random[:, 0].max(initial=self.of_random()[0])
        for column in (0, 1) if never_less else (0,):
            (plan, error), (random, other) = self.of_plan(column), self.of_random(column)
            if plan - random > 3 * math.hypot(error, other) + 1e-9 * abs(random):
                return True
        return False

    @property
    def shortfall(self) -> float:
        """How much the plan lacks of a good one's return."""
        due = GOOD_SHARE * (self.promised - self._floor)
        if self.blurred:
            due = max(due, _STEADY_SHARE * (self.plan[:, 0].max() - self._floor))
        return due - self.gain

    @property
    def gain(self) -> float:
        return self.of_plan()[0] - self._floor

    @property
    def _floor(self) -> float:
        """Where random actions are ruinous, merely avoiding them is no gain."""
        floor = self.of_random()[0]
        return self.idle if floor < self.idle < self.promised else floor

    @property
    def foreseen(self) -> bool:
        """Whether the reduced MDP predicted nearly all that the plan lacks of the promise."""
        return self.promised - self.predicted > 3 * abs(self.predicted - self.of_plan()[0])

    @property
    def passed(self) -> bool:
        return self.beats_random and self.shortfall <= 0


@dataclass
class _Episode:
    planned: bool
    began: int
    steps: int = 0
    returns: list[float] = field(default_factory=lambda: [0.0, 0.0])


class Audit:
    """Gives each episode to the plan or to chance, until their returns tell enough.

    Args:
        q_values: Those of the reduced MDP, ``[m, A]``.
        expect: Gives the predictions for episodes of at most so many steps, with no episodes yet.
        trusted: Whether the model has been checked, so that it can speak for the random policy.
        longest: An episode is cut off here.
        time_limit: Where the environment cuts episodes off, or 0 if that is not known yet.
        tireless: Go on even when the episodes tell enough.
    """

    def __init__(
        self,
        q_values: np.ndarray,
        expect: Callable[[int], Returns],
        trusted: bool,
        discount: float,
        longest: int,
        time_limit: int,
        tireless: bool,
        seed: int,
    ) -> None:
        self._q_values, self._policy = q_values, q_values.argmax(axis=1).tolist()
        self._expect, self._trusted, self._discount = cache(expect), trusted, discount
        self._longest, self._time_limit, self._rng = longest, time_limit, random.Random(seed)
        self._running: dict[int, _Episode] = {}
        self._ended: list[_Episode] = []
        self._steps, self._begun, self._clock = [0, 0], [0, 0], 0
        self._next_look, self.decided = math.inf if tireless else 0, False

    @property
    def idle(self) -> bool:
        return not self._running

    def begin(self, environment: int) -> None:
        """Take note that an episode starts."""
        if not self.decided:
            # The random policy's return is the less important one, and gets a third of the steps.
            few = min(self._begun) < _SOME
            due = self._begun[0] < self._begun[1] if few else 2 * self._steps[0] < self._steps[1]
            planned = self._trusted or not due
            self._running[environment] = _Episode(planned, self._clock)
            self._begun[planned] += 1

    def act(self, environment: int, group: int, legal: list[int] | None) -> int:
        episode = self._running.get(environment)
        if episode is not None and not episode.planned:
            return self._rng.choice(legal or range(self._q_values.shape[1]))
        action = self._policy[group]
        if legal is None or action in legal:
            return action
        return legal[self._q_values[group, legal].argmax()]

    def note(self, environment: int, reward: float, terminated: bool, truncated: bool) -> None:
        """Take note of a step."""
        self._clock += 1
        if (episode := self._running.get(environment)) is None:
            return
        episode.returns[0] += reward
        episode.returns[1] += reward * self._discount**episode.steps
        episode.steps += 1
        self._steps[episode.planned] += 1
        if truncated:
            self._time_limit = max(self._time_limit, episode.steps)
        if terminated or truncated or episode.steps == self._longest:
            self._ended.append(self._running.pop(environment))
            if len(self._ended) > self._next_look and not self.decided:
                self._next_look, self.decided = len(self._ended) * 9 // 8, self._tells_enough()

    def result(self) -> Returns | None:
        """Return the episodes, unless they are too few to tell anything."""
        tables = []
        for planned in (True, False):
            # An episode that began after one that still runs has ended only because it was short.
            running = (x.began for x in self._running.values() if x.planned == planned)
            limit = min(running, default=math.inf)
            rows = [x.returns for x in self._ended if x.planned == planned and x.began < limit]
            tables.append(np.reshape(rows, (-1, 2)))
        if len(tables[0]) < _FEW or not (self._trusted or len(tables[1]) >= _FEW):
            return None
        expected = self._expect(min(self._time_limit or self._longest, self._longest))
        return replace(expected, plan=tables[0], random=tables[1])

    def _tells_enough(self) -> bool:
        if (found := self.result()) is None:
            return False
        error = found.of_plan()[1]
        if found.passed and self._trusted:  # The episodes need only confirm the model, roughly.
            return found.gain > 6 * error and self._steps[1] >= _FEW_STEPS
        if len(found.plan) < _SOME or (found.passed and self._steps[1] < _SOME_STEPS):
            return False
        return abs(found.shortfall) >= 2 * error and (found.passed or found.shortfall >= 0)


def _mean(returns: np.ndarray) -> tuple[float, float]:
    return float(returns.mean()), float(returns.std(ddof=1) / math.sqrt(len(returns)))
