"""The combination lock of Misra, Henaff, Krishnamurthy and Langford (2020)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.linalg import hadamard

from voi_torch.chains.states import read_count
from voi_torch.encoders import DiscreteEncoder
from voi_torch.envs.observed import Observed, unbounded

_DEAD = 2


class Lock(gym.Env):
    """The lock with plain states, ``3 * level + kind``.

    Each level has two good states and a dead one. One action of each good state leads to either
    good state of the next level. Any other leads to the dead states for good, and pays 0.1 with
    chance one half. The last right action pays 1.

    Attributes:
        code: The right action of each good state, ``[n_levels, 2]``.
        episodes: The number of episodes begun.
        opened_in: The first episode that paid 1, if any has.
    """

    def __init__(self, n_levels: int = 6, n_actions: int = 10, layout_seed: int = 0) -> None:
        shape = read_count(n_levels, "n_levels", least=1), 2
        self._actions = DiscreteEncoder(n_actions, noun="Action").encode
        self.code = np.random.default_rng(layout_seed).integers(n_actions, size=shape).tolist()
        self.observation_space = spaces.Discrete(3 * n_levels + 3)
        self.action_space = spaces.Discrete(n_actions)
        self.episodes = self._level = self._kind = 0
        self.opened_in: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.episodes += 1
        self._level, self._kind = 0, int(self.np_random.random() < 0.5)
        return self._kind, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self.episodes or self._level == len(self.code):
            raise gym.error.ResetNeeded("Call reset() before step().")
        action, alive, heads = (
            self._actions(action),
            self._kind != _DEAD,
            self.np_random.random() < 0.5,
        )
        right = alive and action == self.code[self._level][self._kind]
        self._level, self._kind = self._level + 1, int(heads) if right else _DEAD
        ended = self._level == len(self.code)
        if right and ended:
            self.opened_in = self.opened_in or self.episodes
        reward = float(ended) if right else 0.1 * (alive and heads)
        return 3 * self._level + self._kind, reward, ended, False, {}


class CombinationLock(Observed):
    """A ``Lock`` that shows its kind and level one-hot, with noise 0.1, times a Hadamard matrix.

    Args:
        distractors: Append one bit for each level, which flips with chance 0.1 at each step.
    """

    def __init__(
        self,
        n_levels: int = 6,
        n_actions: int = 10,
        distractors: bool = False,
        layout_seed: int = 0,
    ) -> None:
        lock, size = Lock(n_levels, n_actions, layout_seed), n_levels + 4
        self._mixing = hadamard(1 << (size - 1).bit_length())[:, :size].astype(float)
        self._bits = np.zeros(n_levels * distractors, dtype=bool)
        super().__init__(lock, unbounded(len(self._mixing) + len(self._bits)))

    def _show(self, state: int, first: bool) -> np.ndarray:
        self._bits ^= self.np_random.random(len(self._bits)) < (0.5 if first else 0.1)
        plain = self.np_random.normal(0, 0.1, self._mixing.shape[1])
        plain[state % 3] += 1
        plain[3 + state // 3] += 1
        return np.concatenate([self._mixing @ plain, self._bits])
