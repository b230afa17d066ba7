"""Exact models of known environments, and exact scores of policies in them."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import scipy.sparse as sp

from voi_torch.envs.block import BlockMDP
from voi_torch.envs.distractor import AddDistractor
from voi_torch.envs.tabular import TabularEnv
from voi_torch.mdp.tables import read_policy
from voi_torch.mdp.tabular import TabularMDP


class _Model(NamedTuple):
    """A hidden MDP, and the sparse probabilities with which its states emit observations."""

    mdp: TabularMDP
    emission: sp.csr_array


def ground_mdp(env: gym.Env) -> TabularMDP:
    """Return the exact MDP over an environment's observations.

    It knows this package's environments, those with a table ``P``, and ``AddDistractor`` around
    any of them. Other wrappers, time limits among them, are ignored.
    """
    mdp, emission = _model(env)
    hidden = emission.tocsc().indices
    pairs = (hidden[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel()
    rewards, terminations, initial = _tables(mdp)
    matrix = sp.csr_array(mdp.matrix)[pairs] @ emission
    return TabularMDP(matrix, rewards[hidden], terminations[hidden], emission.T @ initial)


class Scorer:
    """Score policies by their exact discounted return: 1 is optimal and 0 is the floor.

    The floor is the random policy's return or, if the median reward is negative and this is
    higher, that reward for ever. Noise is averaged out first, so scoring costs no more with it.

    Args:
        env: Any environment that ``ground_mdp`` knows.
        discount: The discount of the return.

    Attributes:
        optimum: The best policy's return.
        floor: The return that scores 0.
    """

    def __init__(self, env: gym.Env, discount: float = 0.99) -> None:
        self._mdp, self._emission = _model(env)
        self.discount = discount
        self.optimum = float(self._mdp.initial @ self._mdp.solve(discount).values)
        shape = (self._emission.shape[1], self._mdp.n_actions)
        self.floor = self.expected_return(np.full(shape, 1 / shape[1]))
        idle = float(self._mdp.rewards.median()) / (1 - discount)
        if idle < min(0.0, self.optimum):
            self.floor = max(self.floor, idle)

    def __call__(self, policy: Any) -> float:
        """Return the score of actions ``[n]`` or action probabilities ``[n, A]``."""
        if self.optimum <= self.floor:
            return 1.0
        return (self.expected_return(policy) - self.floor) / (self.optimum - self.floor)

    def expected_return(self, policy: Any) -> float:
        """Return a policy's discounted return from the start of an episode."""
        table = read_policy(policy, self._emission.shape[1], self._mdp.n_actions)
        if table.ndim == 1:
            table = np.eye(self._mdp.n_actions)[table]
        return float(self._mdp.initial @ self._mdp.evaluate(self._emission @ table, self.discount))


def _model(env: gym.Env) -> _Model:
    if isinstance(env, AddDistractor):
        return _distract(_model(env.env), env.n_symbols, env.drift)
    if isinstance(env, gym.Wrapper):
        return _model(env.env)
    if isinstance(env, BlockMDP):
        return _Model(env.mdp, env.emission)
    mdp = env.mdp if isinstance(env, TabularEnv) else TabularMDP.from_env(env)
    return _Model(mdp, sp.eye_array(mdp.n_states, format="csr"))


def _distract(model: _Model, k: int, drift: float | None) -> _Model:
    mdp, emission = model
    if drift is None:
        return _Model(mdp, sp.kron(emission, np.full((1, k), 1 / k), format="csr"))
    still = sp.eye_array(k, format="csr")
    ring = (1 - drift) * still + drift * still[(np.arange(k) + 1) % k]
    # The product orders rows by state, action and symbol; the model needs the action last.
    order = np.arange(mdp.n_states * mdp.n_actions * k).reshape(-1, mdp.n_actions, k)
    matrix = sp.kron(sp.csr_array(mdp.matrix), ring, format="csr")[order.swapaxes(1, 2).ravel()]
    rewards, terminations, initial = (table.repeat(k, axis=0) for table in _tables(mdp))
    product = TabularMDP(matrix, rewards, terminations, initial / k)
    return _Model(product, sp.kron(emission, still, format="csr"))


def _tables(mdp: TabularMDP) -> list[np.ndarray]:
    return [table.cpu().numpy() for table in (mdp.rewards, mdp.terminations, mdp.initial)]
