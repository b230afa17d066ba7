"""The objective for control: group the states that share both their best action and their value.

Planning in such groups is safe, and so is Q-learning (Li, Walsh and Littman, 2006). With the
action alone, neither is.
"""

from functools import cached_property

import numpy as np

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
        typical = float(plan.occupancy @ plan.pick(self._variances, plan.policy))
        spread = max(np.ptp(plan.values[self._left]), 100 * plan.precision, 1e-150)
        # Values that differ by little more than their noise must not outweigh the actions.
        self._unit = max(spread / _VALUE_SCALE, (typical / INERTIA) ** 0.5)
        self._tie, self.noise = 1e-9 * spread, typical / self._unit**2

    def term(self, preferred: np.ndarray | None, lenience: float) -> SquaredTerm:
        """Return the term, with a state's ``preferred`` action wherever that is as good as any.

        Args:
            lenience: An action within this many standard errors of the best counts as good too.
        """
        plan, actions, columns = self.plan, self._best_actions, self._columns.copy()
        if preferred is not None:
            doubt = plan.pick(self._variances, preferred) + plan.pick(self._variances, actions)
            regrets = plan.values - plan.pick(plan.q_values, preferred)
            suits = regrets <= self._tie + lenience * np.sqrt(doubt)
            tried = plan.pick(plan.experience.tries, preferred) > 0
            actions = np.where(suits & tried, preferred, actions)
        columns[np.arange(len(actions)), actions] = _ACTION_SCALE
        return SquaredTerm(columns[self._left])

    @cached_property
    def _best_actions(self) -> np.ndarray:
        """Of each state's best actions, the one that suits the most states."""
        suits = self.plan.q_values >= self.plan.values[:, None] - self._tie
        return (suits * (1 + self.plan.occupancy @ suits)).argmax(axis=1)

    @cached_property
    def _columns(self) -> np.ndarray:
        """Room for the actions, the value, and a number that differs if the outcomes do."""
        e, values, rng = self.plan.experience, self.plan.values, np.random.default_rng(self.seed)
        of_action, of_successor = rng.normal(size=e.n_actions), rng.normal(size=e.n_states)
        outcomes = e.sums[1] / e.weights + of_successor.take(e.successors) * ~e.ended
        entries = e.chances * outcomes * of_action.take(e.actions) / np.linalg.norm(of_action)
        columns = np.zeros((e.n_states, e.n_actions + 2))
        columns[:, -2] = (values - values[self._left].min()) / self._unit
        columns[:, -1] = _OUTCOME_SCALE * np.bincount(e.sources, entries, e.n_states)
        return columns
