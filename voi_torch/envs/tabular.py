"""An environment that simulates a table."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
import scipy.sparse as sp
from gymnasium import spaces

from voi_torch.encoders import DiscreteEncoder
from voi_torch.mdp.tabular import TabularMDP

# Probability, next state, reward and termination, as in the tables of the toy-text environments.
Outcome = tuple[float, int, float, bool]


class TabularEnv(gym.Env):
    """Simulate a ``TabularMDP``, such as an abstraction's reduced model.

    A step pays the expected reward of its state and action. The model does not say where a
    terminating step lands, so that step emits ``final_state`` or else repeats the observation.
    """

    def __init__(self, mdp: TabularMDP, final_state: int | None = None) -> None:
        if not isinstance(mdp, TabularMDP):
            raise TypeError(f"mdp must be a TabularMDP, not a {type(mdp).__name__}.")
        self.mdp, self._final_state = mdp, final_state
        self.observation_space = spaces.Discrete(mdp.n_states)
        self.action_space = spaces.Discrete(mdp.n_actions)
        self.state: int | None = None
        self._actions = DiscreteEncoder(mdp.n_actions, noun="Action").encode
        self._starts = thresholds(mdp.initial.tolist())
        self._rows: dict[tuple[int, int], tuple[list[float], list[Outcome]]] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = bisect_right(self._starts, self.np_random.random())
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self.state is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        pair = self.state, self._actions(action)
        if pair not in self._rows:
            outcomes = [outcome for outcome in self._outcomes(*pair) if outcome[0] > 0]
            self._rows[pair] = thresholds([outcome[0] for outcome in outcomes]), outcomes
        cuts, outcomes = self._rows[pair]
        _, self.state, reward, terminated = outcomes[bisect_right(cuts, self.np_random.random())]
        return self.state, reward, terminated, False, {}

    def _outcomes(self, state: int, action: int) -> list[Outcome]:
        reward = float(self.mdp.rewards[state, action])
        if reward == -np.inf:
            raise ValueError(f"Action {action} is not available in state {state} of this model.")
        row = sp.coo_array(self.mdp.matrix[[state * self.mdp.n_actions + action]])
        moves = zip(row.data.tolist(), row.col.tolist(), strict=True)
        final = state if self._final_state is None else self._final_state
        ending = (float(self.mdp.terminations[state, action]), final, reward, True)
        return [*((chance, target, reward, False) for chance, target in moves), ending]


def thresholds(weights: list[float]) -> list[float]:
    """Return the points that cut [0, 1) into parts in proportion to ``weights``."""
    sums = list(accumulate(weights))
    return [value / sums[-1] for value in sums[:-1]]
