"""Add a part to the observation that has nothing to do with the task."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from voi_torch.chains.states import read_count
from voi_torch.envs.maze import Maze
from voi_torch.envs.observed import drift, unbounded


class AddDistractor(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Pair a ``Discrete`` state with a symbol: the observation is ``state * n_symbols + symbol``.

    Args:
        env: An environment with ``Discrete`` observations.
        n_symbols: The number of symbols. Each episode starts with a uniform one.
        drift: ``None`` draws a new symbol at every step. A probability moves the symbol one place
            round a ring that often.
    """

    def __init__(self, env: gym.Env, n_symbols: int = 40, drift: float | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, n_symbols=n_symbols, drift=drift)
        gym.Wrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, spaces.Discrete):
            raise TypeError(f"AddDistractor needs Discrete observations, not {space}.")
        if drift is not None and not 0 <= drift <= 1:
            raise ValueError(f"drift is None or a probability, from 0 to 1, but is {drift}.")
        self.n_symbols, self.drift = read_count(n_symbols, "n_symbols", least=1), drift
        self.observation_space = spaces.Discrete(int(space.n) * n_symbols)
        self._start, self._symbol = int(space.start), 0
        self._rng = np.random.default_rng()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        state, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            # A stream of its own leaves the task's episodes as they are without the wrapper.
            self._rng = np.random.default_rng([seed, 1])
        self._symbol = int(self._rng.random() * self.n_symbols)
        return self._pair(state), info

    def step(self, action: Any) -> tuple[int, SupportsFloat, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        if self.drift is None:
            self._symbol = int(self._rng.random() * self.n_symbols)
        elif self._rng.random() < self.drift:
            self._symbol = (self._symbol + 1) % self.n_symbols
        return self._pair(state), reward, terminated, truncated, info

    def _pair(self, state: Any) -> int:
        return (int(state) - self._start) * self.n_symbols + self._symbol


class AddNoise(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Append Gaussian numbers of deviation 1 to a vector.

    Args:
        kept: The share of its value that each keeps at a step. 0 draws it anew.
    """

    def __init__(self, env: gym.Env, n_numbers: int = 8, kept: float = 0.0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, n_numbers=n_numbers, kept=kept)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise TypeError(f"AddNoise needs a Box with one axis, not {space}.")
        if not 0 <= kept <= 1:
            raise ValueError(f"kept is a share, from 0 to 1, but is {kept}.")
        self.kept, self._numbers = kept, np.zeros(read_count(n_numbers, "n_numbers"))
        self.observation_space = unbounded(space.shape[0] + n_numbers)
        self._rng = np.random.default_rng()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        self._numbers = drift(self._numbers, 0, self._rng)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self._numbers = drift(self._numbers, self.kept, self._rng)
        return np.concatenate([observation, self._numbers], dtype=np.float32)


def distracted_maze(n_symbols: int = 40, drift: float | None = None, **maze: Any) -> gym.Env:
    """Return a ``Maze`` with a distractor."""
    return AddDistractor(Maze(**maze), n_symbols, drift)
