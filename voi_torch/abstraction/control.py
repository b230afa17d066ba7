"""The objective for control: group the states that share both their best action and their value.

Planning in such groups is safe, and so is Q-learning (Li, Walsh and Littman, 2006). With the
action alone, neither is.
"""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from voi_torch.mdp.planning import Plan
from voi_torch.solver import SquaredTerm

#: Two actions lie a squared distance of 1 apart, and so do values a third of their range apart.
_ACTION_SCALE, _VALUE_SCALE = 0.5**0.5, 3.0
#: Too faint to part states before their values do, but enough to put spare ids to use.
_OUTCOME_SCALE = 0.003
#: The squared error that a state must save to leave its id.
INERTIA = 0.02


class Control:
    """Describes the states of a plan that have been left, by action, value and outcomes.

    Attributes:
        noise: The squared error that sampling alone puts into a typical state's value column.
    """

    def __init__(self, plan: Plan, seed: int) -> None:
        self.plan, self.seed, self._left = plan, seed, plan.experience.visits > 0
        variance = plan.experience.return_variance(plan.values, plan.discount)
        self._variances = variance / plan.experience.tries.clip(min=1)
        typical = float(plan.occupancy @ self._variances[plan.best])
        spread = max(np.ptp(plan.values[self._left]), 100 * plan.precision, 1e-150)
        # Values that differ by little more than their noise must not outweigh the actions.
        self._unit = max(spread / _VALUE_SCALE, (typical / INERTIA) ** 0.5)
        self._tie, self.noise = 1e-9 * spread, typical / self._unit**2

    def actions(self, preferred: np.ndarray | None, lenience: float) -> np.ndarray:
        """Return each state's best action, or its ``preferred`` one if that is as good as any.

        Args:
            lenience: An action within this many standard errors of the best counts as good too.
        """
        plan, pairs = self.plan, self._best_pairs
        if preferred is not None:
            rivals = plan.pairs_of(preferred)
            doubt = self._variances[rivals] + self._variances[pairs]
            suits = plan.values - plan.q_values[rivals] <= self._tie + lenience * np.sqrt(doubt)
            pairs = np.where(suits & (plan.experience.tries[rivals] > 0), rivals, pairs)
        return plan.choices.actions[pairs[self._left]]

    def term(self, actions: np.ndarray) -> SquaredTerm:
        """Return a column for each action, one for the value, and one for the outcomes."""
        n, n_actions = len(actions), self.plan.experience.n_actions
        columns = np.column_stack([actions, np.tile([n_actions, n_actions + 1], (n, 1))])
        if self.plan.choices.keys is not None:
            entries = self._entries.ravel(), columns.ravel(), 3 * np.arange(n + 1)
            return SquaredTerm(sp.csr_array(entries, shape=(n, n_actions + 2)))
        table = np.zeros((n, n_actions + 2))
        np.put_along_axis(table, columns, self._entries, axis=1)
        return SquaredTerm(table)

    @cached_property
    def _best_pairs(self) -> np.ndarray:
        """Of each state's best actions, the one that suits the most states."""
        plan, choices = self.plan, self.plan.choices
        suits = plan.q_values >= (plan.values - self._tie)[choices.states]
        support = np.bincount(choices.actions, plan.occupancy[choices.states] * suits)
        return choices.segments.greedy(suits * (1 + support[choices.actions]))

    @cached_property
    def _entries(self) -> np.ndarray:
        """The mark of an action, the value, and a number that differs if the outcomes do."""
        e, values, rng = self.plan.experience, self.plan.values, np.random.default_rng(self.seed)
        of_action, of_successor = rng.normal(size=e.n_actions), rng.normal(size=e.n_states)
        outcomes = e.sums[1] / e.weights + of_successor.take(e.successors) * ~e.ended
        entries = e.chances * outcomes * of_action.take(e.actions) / np.linalg.norm(of_action)
        columns = np.full((e.n_states, 3), _ACTION_SCALE)
        columns[:, 1] = (values - values[self._left].min()) / self._unit
        columns[:, 2] = _OUTCOME_SCALE * np.bincount(e.sources, entries, e.n_states)
        return columns[self._left]
