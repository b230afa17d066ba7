"""The best behaviour in an empirical model, and what other policies lose beside it."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from voi_torch.chains.linear import Csr, entry_rows
from voi_torch.mdp.bellman import evaluate_chain, optimal_q_values
from voi_torch.mdp.experience import Experience, number_distinct

_TOLERANCE = 1e-5
#: The share of random actions under which ``Plan.occupancy`` is taken.
_EPSILON = 0.3
_SLIP, _DOOM = 0.1, 0.05


def solve(
    transitions: Csr, rewards: np.ndarray, discount: float, start: np.ndarray | None = None
) -> np.ndarray:
    """Return the optimal action values ``[n, A]``, accurately enough to act on."""
    tolerance = 1e-9 if len(rewards) <= 64 else _TOLERANCE  # Small models are solved directly.
    return optimal_q_values(transitions, rewards, discount, True, start, tolerance)


class Plan:
    """The solution of an experience's cautious model.

    Args:
        margin: Keep away from failure and from what is little known.

    Attributes:
        q_values: ``[n, A]``.
        values: ``[n]``.
        policy: ``[n]``.
    """

    def __init__(
        self,
        experience: Experience,
        discount: float,
        start: np.ndarray | None = None,
        margin: bool = False,
    ) -> None:
        self.experience, self.discount = experience, discount
        self.transitions, self.rewards = experience.cautious_model(discount)
        self._first = np.arange(0, self.rewards.size, experience.n_actions)
        if margin:
            self._keep_margin()
        self.q_values = solve(self.transitions, self.rewards, discount, start)
        self.policy = self.q_values.argmax(axis=1)
        self.values = self.q_values.take(self._first + self.policy)

    def _keep_margin(self) -> None:
        """Let some actions be random, and add a trace of the worst outcome to each pair's tries."""
        e, chances = self.experience, _SLIP * self._uniform
        slipping = self._chain(chances).to_scipy()[np.arange(e.n_states).repeat(e.n_actions)]
        doom = _DOOM / (e.tries + 1)
        steps = (1 - _SLIP) * self.transitions.to_scipy() + slipping
        self.transitions = Csr.of(sp.diags_array(1 - doom.ravel(), format="csr") @ steps)
        self.rewards = (1 - _SLIP) * self.rewards + (chances * self.rewards).sum(1, keepdims=True)
        self.rewards += doom * self.discount * min(e.reward_range[0], 0) / (1 - self.discount)

    @cached_property
    def optimum(self) -> float:
        """The optimal return from the start of an episode."""
        return float(self.experience.initial @ self.values)

    @cached_property
    def stake(self) -> float:
        """How much better the optimal return is than the floor, or 0 if choices do not matter.

        The floor is the return of choosing at random among the actions tried or, if this lies in
        between, that of earning the median reward for ever.
        """
        policy = self._uniform
        values = self._evaluate(self._chain(policy), (policy * self.rewards).sum(axis=1), 1e-3)
        floor = float(self.experience.initial @ values)
        if self.optimum - floor <= 3e-3 * abs(floor):
            return 0.0
        if floor < self._idle_value < self.optimum and not self.idles:
            floor = self._idle_value
        return self.optimum - floor

    @property
    def ceiling(self) -> float:
        """The return of earning the highest reward for ever or, if that is a cost, nothing."""
        return max(self.experience.reward_range[1], 0) / (1 - self.discount)

    @property
    def idles(self) -> bool:
        """Whether the plan only avoids harm, as it does until a goal has been found."""
        return bool(abs(self.optimum - self._idle_value) <= self.precision)

    @cached_property
    def precision(self) -> float:
        """The difference below which two values count as equal."""
        return float(10 * _TOLERANCE * np.abs(self.values).max())

    def pick(self, table: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return each state's entry of ``table``, ``[n, A]``, for its action."""
        return table.take(self._first + actions)

    def reduced_policy(self, labels: np.ndarray) -> np.ndarray:
        """Return the policy of the model that is pooled over these groups, for each state."""
        used, labels = number_distinct(labels, int(labels.max()) + 1)
        if len(used) == len(labels):
            return self.policy
        start = np.bincount(labels, self.values) / np.bincount(labels)
        return Plan(self.experience.pooled(labels, len(used)), self.discount, start).policy[labels]

    def loss(self, policy: np.ndarray) -> float:
        """Return the share of the stake that the actions ``[n]`` give away."""
        pairs = self._first + policy
        regrets = self.values - self.q_values.take(pairs)
        if not self.stake or not regrets.any():
            return 0.0
        losses = self._evaluate(self.transitions.take(pairs), regrets, 1e-3)
        return max(float(self.experience.initial @ losses / self.stake), 0.0)

    @cached_property
    def occupancy(self) -> np.ndarray:
        """Where a policy that mostly follows the plan spends its time, ``[n]``.

        Every state that was left has some weight, and no other has any.
        """
        e = self.experience
        policy = _EPSILON * self._uniform
        policy.ravel()[self._first + self.policy] += 1 - _EPSILON
        backward = self._chain(policy).to_scipy().T.tocsr()
        times = self._evaluate(Csr.of(backward), e.initial, 1e-2).clip(min=0) * (e.visits > 0)
        return 0.9 * times / times.sum() + 0.1 * e.visits / e.visits.sum()

    @cached_property
    def _idle_value(self) -> float:
        return float(np.median(self.rewards[self.experience.tries > 0])) / (1 - self.discount)

    @cached_property
    def _uniform(self) -> np.ndarray:
        """The policy that is uniform over the actions tried."""
        allowed = (self.experience.tries > 0) | (self.experience.visits == 0)[:, None]
        return allowed / allowed.sum(axis=1, keepdims=True)

    def _chain(self, policy: np.ndarray) -> Csr:
        indptr, indices, data, n = self.transitions
        starts = np.ascontiguousarray(indptr[:: self.experience.n_actions])
        return Csr(starts, indices, data * policy.take(entry_rows(self.transitions)), n)

    def _evaluate(self, chain: Csr, rewards: np.ndarray, tolerance: float) -> np.ndarray:
        return evaluate_chain(chain, rewards, self.discount, True, tolerance)
