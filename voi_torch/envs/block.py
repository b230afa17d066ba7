"""Block MDPs: each hidden state shows itself as one of many observations."""

from bisect import bisect_right
from typing import Any

import numpy as np
import scipy.sparse as sp
from gymnasium import spaces
from scipy.sparse.csgraph import connected_components

from voi_torch.chains.states import read_count
from voi_torch.envs.tabular import TabularEnv, thresholds
from voi_torch.mdp.tabular import TabularMDP

_CHANCES = (0.7, 0.2, 0.1)


class BlockMDP(TabularEnv):
    """A random MDP seen through shuffled observations, none of which two hidden states share.

    Each action leads to three hidden states, with probabilities 0.7, 0.2 and 0.1, and every
    hidden state can reach every other. Episodes start anywhere and never terminate.

    Args:
        n_hidden: Hidden states, at least 3.
        n_actions: Actions.
        n_emissions: Observations of each hidden state. The k-th has weight ``1 / (k + 10)``.
        n_rewards: Pairs of a hidden state and an action that pay 1.
        reward_noise: The deviation of Gaussian noise added to every reward.
        layout_seed: Draws the model. The seed of ``reset`` draws only the episodes.

    Attributes:
        mdp: The hidden model.
        hidden_states: The hidden state behind each observation.
        emission: The probability of each observation in each hidden state, as a sparse array.
    """

    def __init__(
        self,
        n_hidden: int = 15,
        n_actions: int = 4,
        n_emissions: int = 100,
        n_rewards: int = 2,
        reward_noise: float = 0.0,
        layout_seed: int = 0,
    ) -> None:
        n_pairs = read_count(n_hidden, "n_hidden", least=1) * read_count(
            n_actions, "n_actions", least=1
        )
        if n_hidden < len(_CHANCES) or not 0 <= n_rewards <= n_pairs or not reward_noise >= 0:
            raise ValueError(
                "A block MDP needs n_hidden >= 3, 0 <= n_rewards <= n_hidden * n_actions and "
                f"reward_noise >= 0, but got {n_hidden=}, {n_rewards=} and {reward_noise=}."
            )
        rng = np.random.default_rng(layout_seed)
        rewards = np.zeros((n_hidden, n_actions))
        rewards.flat[rng.choice(n_pairs, n_rewards, replace=False)] = 1
        super().__init__(TabularMDP(_draw_transitions(n_hidden, n_actions, rng), rewards))

        n = n_hidden * read_count(n_emissions, "n_emissions", least=1)
        weights = 1 / (np.arange(n_emissions) + 10)
        order = rng.permutation(n)
        self.observation_space = spaces.Discrete(n)
        self.reward_noise = reward_noise
        self.hidden_states = order.argsort() // n_emissions
        chances = np.tile(weights / weights.sum(), n_hidden)
        self.emission = sp.csr_array((chances, (self.hidden_states[order], order)))
        self._observations = order.reshape(n_hidden, n_emissions).tolist()
        self._emission_cuts = thresholds(weights.tolist())

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return the arguments of a block MDP whose sizes and noise are random too."""
        rng = np.random.default_rng([seed, 1])
        return {
            "n_hidden": int(rng.integers(8, 26)),
            "n_actions": int(rng.integers(2, 7)),
            "n_emissions": int(rng.integers(50, 201)),
            "n_rewards": int(rng.integers(1, 4)),
            "reward_noise": float(rng.choice([0.0, 0.0, 0.25, 0.5])),
            "layout_seed": seed,
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        hidden, info = super().reset(seed=seed, options=options)
        return self._emit(hidden), info

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        hidden, reward, terminated, truncated, info = super().step(action)
        if self.reward_noise:
            reward += self.reward_noise * self.np_random.standard_normal()
        return self._emit(hidden), reward, terminated, truncated, info

    def _emit(self, hidden: int) -> int:
        rank = bisect_right(self._emission_cuts, self.np_random.random())
        return self._observations[hidden][rank]


def _draw_transitions(n: int, n_actions: int, rng: np.random.Generator) -> sp.csr_array:
    pairs = np.arange(n * n_actions).repeat(len(_CHANCES))
    chances = np.tile(_CHANCES, n * n_actions)
    targets = np.array([rng.choice(n, len(_CHANCES), replace=False) for _ in range(n * n_actions)])
    graph = sp.csr_array((chances, (pairs // n_actions, targets.ravel())), shape=(n, n))
    if connected_components(graph, connection="strong")[0] > 1:
        # Thread a ring through the first action's least likely outcomes.
        for state, row in enumerate(targets[::n_actions]):
            if (state + 1) % n not in row:
                row[-1] = (state + 1) % n
    return sp.csr_array((chances, (pairs, targets.ravel())), shape=(n * n_actions, n))
