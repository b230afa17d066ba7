"""Small tasks that are seen only through vectors or images."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from voi_torch.envs.block import BlockMDP
from voi_torch.envs.tabular import TabularEnv

HIDDEN_STATE = "hidden_state"


class Observed(gym.Env):
    """Shows a task through ``_show``. Each ``info`` holds its state under ``"hidden_state"``.

    Attributes:
        hidden: The task itself, with ``Discrete`` observations.
    """

    def __init__(self, hidden: gym.Env, space: spaces.Box) -> None:
        self.hidden, self.observation_space, self.action_space = hidden, space, hidden.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.hidden.np_random = self.np_random
        state = self.hidden.reset()[0]
        return self._observation(state, first=True), {HIDDEN_STATE: state}

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, _ = self.hidden.step(action)
        observation = self._observation(state, first=False)
        return observation, reward, terminated, truncated, {HIDDEN_STATE: state}

    def _observation(self, state: int, first: bool) -> np.ndarray:
        return self._show(state, first).astype(self.observation_space.dtype)

    def _show(self, state: int, first: bool) -> np.ndarray:
        """Move the distractors, or draw them anew if ``first``, and return the observation."""
        raise NotImplementedError


def unbounded(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


class Rotated(Observed):
    """A random MDP whose states show noisy signatures, rotated together with slow distractors.

    The MDP is that of ``BlockMDP``. Signatures have deviation 1 and noise 0.25. Distractors have
    deviation 3, and keep 0.95 of their value at each step.
    """

    def __init__(
        self,
        n_hidden: int = 15,
        n_actions: int = 4,
        n_signature: int = 8,
        n_distractors: int = 24,
        n_rewards: int = 2,
        layout_seed: int = 0,
    ) -> None:
        mdp = BlockMDP(n_hidden, n_actions, 1, n_rewards, layout_seed=layout_seed).mdp
        super().__init__(TabularEnv(mdp), unbounded(size := n_signature + n_distractors))
        rng = np.random.default_rng([layout_seed, 2])
        self._signatures = rng.normal(size=(n_hidden, n_signature))
        self._rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
        self._slow = np.zeros(n_distractors)

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return arguments with random sizes."""
        sizes = np.random.default_rng([seed, 1]).integers([10, 3, 7, 16], [21, 6, 11, 33]).tolist()
        names = ("n_hidden", "n_actions", "n_signature", "n_distractors")
        return {**dict(zip(names, sizes, strict=True)), "layout_seed": seed}

    def _show(self, state: int, first: bool) -> np.ndarray:
        self._slow = drift(self._slow, 0.0 if first else 0.95, self.np_random)
        signature = self.np_random.normal(self._signatures[state], 0.25)
        return self._rotation @ np.concatenate([signature, 3 * self._slow])


def drift(values: np.ndarray, kept: float, rng: np.random.Generator) -> np.ndarray:
    """Return the next values of autoregressive processes with deviation 1."""
    return kept * values + (1 - kept**2) ** 0.5 * rng.standard_normal(len(values))
