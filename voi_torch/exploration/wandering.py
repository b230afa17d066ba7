"""Exploration of continuous spaces before the planner has anything to aim for."""

import random

_ENDINGS_NEEDED = 5
_LONGEST_HOLD = 25
_TAIL_INDEX = 0.6


class Wanderer:
    """Holds random actions for heavy-tailed times, until rewards vary or episodes terminate.

    Cells fitted to the data leave nothing untried at their edge, so optimism cannot lead out of
    the region seen so far. Actions that change at every step cancel out and do not leave it
    either. Held ones do (Dabney, Ostrovski and Barreto, 2021).
    """

    def __init__(self, n_actions: int, seed: int) -> None:
        self._n_actions = n_actions
        self._rng = random.Random(seed)
        self._queues: dict[int, list[int]] = {}
        self._rewards: set[float] = set()
        self._endings, self.found_signal = 0, False

    def act(self, environment: int, legal: list[int] | None = None) -> int:
        """Return the next action for one of the environments."""
        queue = self._queues.setdefault(environment, [])
        if not queue or (legal and queue[-1] not in legal):
            hold = int(min(self._rng.paretovariate(_TAIL_INDEX), _LONGEST_HOLD))
            queue[:] = [self.act_once(legal)] * hold
        return queue.pop()

    def act_once(self, legal: list[int] | None = None) -> int:
        """Return a random action that is not held, as tests of what actions move need."""
        return self._rng.choice(legal or range(self._n_actions))

    def note(self, reward: float, terminated: bool) -> None:
        """Take note of a step's outcome."""
        if not self.found_signal:
            self._rewards.add(reward)
            self._endings += terminated
            self.found_signal = len(self._rewards) > 1 or self._endings >= _ENDINGS_NEEDED
