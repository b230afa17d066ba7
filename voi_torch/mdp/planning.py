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
    experience: Experience,
    transitions: Csr,
    rewards: np.ndarray,
    discount: float,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return optimal action values ``[P]`` and values ``[n]``, accurate enough to act on."""
    tolerance = 1e-9 if experience.n_states <= 64 else _TOLERANCE  # Those are solved directly.
    segments = experience.choices.segments
    q = optimal_q_values(transitions, rewards, discount, True, start, tolerance, segments)
    return q, segments.maxima(q)


class Plan:
    """The solution of an experience's cautious model.

    Args:
        margin: Keep away from failure and from what is little known.

    Attributes:
        q_values: Over the experience's ``choices``, ``[P]``.
        values: ``[n]``.
        best: The best pair of each state, ``[n]``, and ``policy`` its action.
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
        self.choices = choices = experience.choices
        # No plan meets these states, and their values must not set the precision of the others.
        self.rewards[experience.ends[choices.states]] = 0
        if margin:
            self._keep_margin()
        model = experience, self.transitions, self.rewards
        self.q_values, self.values = solve(*model, discount, start)
        self.best = choices.segments.greedy(self.q_values)
        self.policy = choices.actions.take(self.best)

    def _keep_margin(self) -> None:
        """Let some actions be random, and add a trace of the worst outcome to each pair's tries."""
        e, chances, states = self.experience, _SLIP * self.uniform, self.choices.states
        slipping = self.chain(chances).to_scipy().copy()
        slipping.sum_duplicates()
        doom = _DOOM / (e.tries + 1)
        steps = (1 - _SLIP) * self.transitions.to_scipy() + slipping[states]
        self.transitions = Csr.of(sp.diags_array(1 - doom, format="csr") @ steps)
        slipped = self.choices.per_state(chances * self.rewards)
        self.rewards = (1 - _SLIP) * self.rewards + slipped[states]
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
        rewards = self.choices.per_state(self.uniform * self.rewards)
        values = self._evaluate(self.chain(self.uniform), rewards, 1e-3)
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

    def pairs_of(self, actions: np.ndarray) -> np.ndarray:
        """Return the pair of each state's action, ``[n]``."""
        return self.choices.find(np.arange(len(actions)), actions)

    def chances_of(self, pairs: np.ndarray) -> np.ndarray:
        """Return the policy ``[P]`` that takes one pair in each state."""
        return np.bincount(pairs, minlength=len(self.choices)).astype(np.float64)

    def episode_returns(self, policy: np.ndarray, horizon: int) -> np.ndarray:
        """Return a policy's mean return over ``horizon`` steps: undiscounted, and discounted."""
        backward = self.chain(policy).to_scipy().T.tocsr()
        backward.eliminate_zeros()
        rewards, shares = self.choices.per_state(policy * self.rewards), self.experience.initial
        paid: list[float] = []
        while len(paid) < horizon and shares.sum() > 1e-9:
            paid.append(shares @ rewards)
            shares = backward @ shares
        return np.array([sum(paid), paid @ self.discount ** np.arange(len(paid))])

    def reduced_policy(self, labels: np.ndarray) -> np.ndarray:
        """Return the policy of the model that is pooled over these groups, for each state."""
        used, labels = number_distinct(labels, int(labels.max()) + 1)
        if len(used) == len(labels):
            return self.policy
        start = np.bincount(labels, self.values) / np.bincount(labels)
        pooled = self.experience.pooled(labels, len(used)).lawful()
        return Plan(pooled, self.discount, start).policy[labels]

    def loss(self, policy: np.ndarray) -> float:
        """Return the share of the stake that the actions ``[n]`` give away."""
        pairs = self.pairs_of(policy)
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
        policy = _EPSILON * self.uniform
        policy[self.best] += 1 - _EPSILON
        backward = self.chain(policy).to_scipy().T.tocsr()
        times = self._evaluate(Csr.of(backward), e.initial, 1e-2).clip(min=0) * (e.visits > 0)
        return 0.9 * times / times.sum() + 0.1 * e.visits / e.visits.sum()

    @cached_property
    def usual_reward(self) -> float:
        return float(np.median(self.rewards[self.experience.tries > 0]))

    @property
    def _idle_value(self) -> float:
        return self.usual_reward / (1 - self.discount)

    @cached_property
    def uniform(self) -> np.ndarray:
        """The policy that is uniform over the actions tried, ``[P]``."""
        e, states = self.experience, self.choices.states
        allowed = (e.tries > 0) | (e.untried & (e.visits == 0)[states])
        return allowed / self.choices.per_state(allowed)[states]

    def chain(self, policy: np.ndarray) -> Csr:
        """Return the chances of moving on, ``[n, n]``, given those of the pairs."""
        indptr, indices, data, n = self.transitions
        starts = indptr.take(self.choices.segments.bounds)
        return Csr(starts, indices, data * policy.take(entry_rows(self.transitions)), n)

    def _evaluate(self, chain: Csr, rewards: np.ndarray, tolerance: float) -> np.ndarray:
        return evaluate_chain(chain, rewards, self.discount, True, tolerance)
