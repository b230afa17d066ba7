"""A finite Markov decision process, given by its tables."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from voi_torch.chains.states import read_count, read_states, to_numpy
from voi_torch.chains.validation import MAX_STATES
from voi_torch.mdp import tables
from voi_torch.mdp.bellman import evaluate_chain, optimal_q_values
from voi_torch.mdp.episodic import solve_episodic

# Nearer to 1, rounding in the values hides the differences between actions.
_MAX_DISCOUNT = 0.9999999


class Solution(NamedTuple):
    """Optimal ``values [n]``, ``q_values [n, A]`` and a greedy ``policy [n]``."""

    values: Tensor
    q_values: Tensor
    policy: Tensor


class TabularMDP:
    """An MDP with ``n`` states and ``A`` actions.

    Arithmetic is in float64 on the CPU. Results are float64 tensors on the device of
    ``transitions``, without gradients.

    Args:
        transitions: The probability of moving on *without* terminating, ``[n, A, n]`` or
            ``[n * A, n]``, dense or sparse. Dense float64 input is not copied.
        rewards: Per pair ``[n, A]``, per state ``[n]``, or per transition in the shape of
            ``transitions`` (terminating steps then pay nothing). ``-inf`` marks an action that is
            not available, whose transitions may be all zeros.
        terminations: The probability that the step ends the episode, ``[n, A]``. With the
            transitions it sums to 1; rounding errors are normalised away.
        initial: The distribution of first states, ``[n]``. Uniform by default.

    Attributes:
        matrix: The transitions ``[n * A, n]``, as a NumPy array or a SciPy CSR array.
    """

    def __init__(
        self, transitions: Any, rewards: Any, terminations: Any = None, initial: Any = None
    ) -> None:
        matrix, rewards, ends = tables.read_model(transitions, rewards, terminations)
        if initial is not None:
            initial = tables.read_weights(initial, "initial", len(ends))
        device = transitions.device if isinstance(transitions, Tensor) else "cpu"
        self._adopt(matrix, rewards, ends, initial, device)

    @classmethod
    def trusted(
        cls,
        matrix: tables.Table,
        rewards: np.ndarray,
        terminations: np.ndarray | None = None,
        initial: np.ndarray | None = None,
        device: torch.device | str = "cpu",
    ) -> TabularMDP:
        """Build a model from float64 arrays, with no checks and no copies.

        ``matrix`` is a NumPy or SciPy CSR array ``[n * A, n]`` and ``rewards`` is ``[n, A]``.
        Without ``terminations``, whatever a row lacks of 1 terminates.
        """
        if terminations is None:
            lacking = 1 - matrix @ np.ones(len(rewards))
            terminations = np.where(lacking > 1e-14, lacking, 0.0).reshape(rewards.shape)
        mdp = cls.__new__(cls)
        mdp._adopt(matrix, rewards, terminations, initial, device)
        return mdp

    @classmethod
    def from_env(cls, env: Any) -> TabularMDP:
        """Build the model of an environment that lists its outcomes in ``env.unwrapped.P``."""
        return cls(*tables.read_env(env))

    def _adopt(
        self,
        matrix: tables.Table,
        rewards: np.ndarray,
        terminations: np.ndarray,
        initial: np.ndarray | None,
        device: torch.device | str,
    ) -> None:
        self.n_states, self.n_actions = rewards.shape
        self.matrix, self.device = matrix, torch.device(device)
        self._rewards = np.ascontiguousarray(rewards, dtype=np.float64)
        self._terminations = terminations
        self._terminates = bool(terminations.any(where=self._rewards > -np.inf))
        self._initial = np.full(self.n_states, 1 / self.n_states) if initial is None else initial

    def __repr__(self) -> str:
        return f"TabularMDP(n_states={self.n_states}, n_actions={self.n_actions})"

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(self.device)

    @property
    def transitions(self) -> Tensor:
        """The probability of moving on, ``[n, A, n]``: sparse COO if the model is sparse."""
        shape = (self.n_states, self.n_actions, self.n_states)
        if isinstance(self.matrix, np.ndarray):
            return self._tensor(self.matrix).reshape(shape)
        entries = self.matrix.tocoo()
        indices = np.stack([*np.divmod(entries.row, self.n_actions), entries.col], dtype=np.int64)
        return torch.sparse_coo_tensor(
            self._tensor(indices),
            self._tensor(entries.data),
            shape,
            device=self.device,
            check_invariants=False,
        ).coalesce()

    @property
    def rewards(self) -> Tensor:
        """Expected rewards, ``[n, A]``."""
        return self._tensor(self._rewards)

    @property
    def terminations(self) -> Tensor:
        """The probability that a step ends the episode, ``[n, A]``."""
        return self._tensor(self._terminations)

    @property
    def initial(self) -> Tensor:
        """The distribution of first states, ``[n]``."""
        return self._tensor(self._initial)

    def solve(
        self, discount: float = 0.99, values: Any = None, *, tolerance: float = 1e-9
    ) -> Solution:
        """Return the optimal values, action values and policy.

        Args:
            discount: From 0 to 0.9999999, or 1 if episodes can end.
            values: A guess to start from, ``[n]``, such as the values of a similar model.
            tolerance: The error allowed in the values, relative to the largest of them.
        """
        discount = _read_discount(discount)
        if values is not None:
            values = to_numpy(values, "values").astype(np.float64)
            if values.shape != (self.n_states,) or not np.isfinite(values).all():
                raise ValueError(f"values must be {self.n_states} finite numbers, one a state.")
        if discount == 1:
            q, policy = solve_episodic(self.matrix, self._rewards, self._terminations, tolerance)
        else:
            model = self.matrix, self._rewards, discount, self._terminates
            q = optimal_q_values(*model, values, tolerance)
            policy = q.argmax(axis=1)
        return Solution(
            self._tensor(q.take(self._pairs(policy))), self._tensor(q), self._tensor(policy)
        )

    def evaluate(self, policy: Any, discount: float = 0.99, *, tolerance: float = 1e-9) -> Tensor:
        """Return the values ``[n]`` of actions ``[n]`` or action probabilities ``[n, A]``."""
        discount = _read_discount(discount)
        policy = tables.read_policy(policy, self.n_states, self.n_actions)
        columns = self.matrix, self._rewards.ravel(), self._terminations.ravel()
        if policy.ndim == 1:
            chain, rewards, ends = (column[self._pairs(policy)] for column in columns)
        else:
            pairs = np.flatnonzero(policy)
            mix = sp.csr_array(
                (policy.take(pairs), (pairs // self.n_actions, pairs)),
                shape=(self.n_states, policy.size),
            )
            chain, rewards, ends = (mix @ column for column in columns)
        if not (available := np.isfinite(rewards)).all():
            raise ValueError(
                f"In state {available.argmin()} the policy takes an action that is not available "
                "(its reward is -inf). Give that action probability 0."
            )
        if discount == 1:
            return self._tensor(solve_episodic(chain, rewards[:, None], ends, tolerance)[0][:, 0])
        return self._tensor(evaluate_chain(chain, rewards, discount, self._terminates, tolerance))

    def lift(self, policy: Any, labels: Any) -> Tensor:
        """Carry a policy, or any table over this model's states, to the ground states.

        Args:
            policy: ``[m, ...]``, where ``m`` is this model's number of states.
            labels: The group of each ground state, ``[n]``.
        """
        table = to_numpy(policy, "policy")
        if table.shape[:1] != (self.n_states,):
            raise ValueError(
                f"policy has shape {table.shape}, but this model has {self.n_states} states. "
                "Call lift on the reduced model that the policy belongs to."
            )
        return self._tensor(table[read_states(labels, "labels", self.n_states)])

    def reduce(self, labels: Any, weights: Any = None, n_groups: int | None = None) -> TabularMDP:
        """Return the MDP over groups, in which each group is the weighted mean of its states.

        An action is available to a group if it is to all its states. An empty group terminates
        at once and pays nothing.

        Args:
            labels: The group of each state, ``[n]``.
            weights: State weights ``[n]``, such as visits. Equal by default, and within a group
                that has no weight.
            n_groups: The number of states of the result. By default the largest label plus 1.
        """
        n, n_actions = self.n_states, self.n_actions
        limit = MAX_STATES if n_groups is None else read_count(n_groups, "n_groups", 1, MAX_STATES)
        labels = read_states(labels, "labels", limit)
        if labels.shape != (n,):
            raise ValueError(f"labels has shape {labels.shape}. Pass one group a state: ({n},).")
        m = int(labels.max()) + 1 if n_groups is None else n_groups
        shares = np.ones(n) if weights is None else tables.read_weights(weights, "weights", n)
        shares[np.bincount(labels, shares)[labels] == 0] = 1.0
        shares /= np.bincount(labels, shares)[labels]
        targets = (labels[:, None] * n_actions + np.arange(n_actions)).ravel()
        mean = sp.csc_array(
            (shares.repeat(n_actions), targets, np.arange(n * n_actions + 1)),
            shape=(m * n_actions, n * n_actions),
        ).tocsr()
        members = sp.csr_array((np.ones(n), labels, np.arange(n + 1)), shape=(n, m))
        rewards = (mean @ self._rewards.ravel()).reshape(m, n_actions)
        rewards[np.isnan(rewards)] = -np.inf  # A weight of 0 met an unavailable action.
        if not (playable := np.isfinite(rewards).any(axis=1)).all():
            raise ValueError(
                f"The states of group {playable.argmin()} share no available action. Split it."
            )
        terminations = (mean @ self._terminations.ravel()).reshape(m, n_actions)
        terminations[np.bincount(labels, minlength=m) == 0] = 1.0
        initial = np.bincount(labels, self._initial, m)
        return self.trusted(
            mean @ self.matrix @ members, rewards, terminations, initial, self.device
        )

    def _pairs(self, actions: np.ndarray) -> np.ndarray:
        """Return the row of ``matrix`` that each state's action selects."""
        return np.arange(0, self._rewards.size, self.n_actions) + actions


def _read_discount(discount: float) -> float:
    if not (0 <= discount <= _MAX_DISCOUNT or discount == 1):
        raise ValueError(f"discount must be from 0 to {_MAX_DISCOUNT}, or 1, but is {discount}.")
    return float(discount)
