"""From a model to groups of its units, by fits of the aggregator."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from voi_torch.abstraction.control import INERTIA, Control
from voi_torch.abstraction.dynamics import dynamics_terms
from voi_torch.abstraction.lawful import lawful_groups
from voi_torch.abstraction.model import Model
from voi_torch.abstraction.settings import Settings
from voi_torch.aggregator import Aggregation, SquaredTerm, VoIAggregator
from voi_torch.solver import Term

#: The standard errors by which a state's present action may trail its best, in each fit in turn.
_LENIENCES = (2.0, 1.0, 0.5, 0.0)


class Grouper:
    """Fits groups to the units of a model that have been left. All labels are for those alone."""

    def __init__(
        self, aggregator: VoIAggregator, model: Model, settings: Settings, seed: int
    ) -> None:
        self._aggregator, self._model, self._settings = aggregator, model, settings
        plan, self._seed = model.plan, seed
        self._left = left = model.pooled.visits > 0
        self._control, self._weights = None, model.pooled.visits[left]
        self._terms: list[Term] = []
        rewarded = plan.stake > 0 or np.ptp(plan.values[left]) > plan.precision
        if rewarded and settings.objective != "dynamics":
            self._control = Control(plan, seed)
            self._weights = plan.occupancy[left]
        else:  # Where rewards say nothing, the dynamics stand in.
            self._terms += dynamics_terms(model.pooled, settings.lag, seed)
            if model.pooled.legal is not None:  # A group keeps only the actions that all may take.
                kinds = model.pooled.legal.kinds[left]
                marks = np.ones(len(kinds)), kinds, np.arange(len(kinds) + 1)
                self._terms.append(SquaredTerm(sp.csr_array(marks)))
        if (features := settings.features_of(model.states)) is not None:
            features = model.unit_means(features)[left]
            self._terms.append(SquaredTerm(features))

    def keep(self, labels: np.ndarray) -> Aggregation:
        """Return the given groups."""
        terms = self._all_terms(self._actions(None, 0.0))
        return self._aggregator.adopt(terms, labels, weights=self._weights)

    def fit(self, budget: int, start: np.ndarray | None) -> Aggregation:
        """Return at most ``budget`` groups, which are the units themselves if those fit.

        Args:
            start: The ids that an agent may have learned from, with -1 for a unit that has none.
        """
        options: dict[str, Any] = {"n_groups": budget, "weights": self._weights, "seed": self._seed}
        start = None if start is None else start + 1  # New units start as one more group.
        if len(self._weights) <= budget and self._settings.objective != "dynamics":
            return self.keep(np.arange(len(self._weights)))
        noise = 0.0 if self._control is None else self._control.noise
        options.update(inertia=0.0 if start is None else INERTIA, min_gain=noise)
        if self._control is None:
            return self._fit(self._actions(None, 0.0), start=start, **options)
        policy = None if start is None else self._reduced_policy(start)
        # Pooling can tip a group to an action that is as good as the best for only some members.
        # The next fit describes those by that action, and so parts them from the others.
        found = []
        for lenience in _LENIENCES:
            result = self._fit(self._actions(policy, lenience), start=start, **options)
            start = result.labels.cpu().numpy()
            policy = self._reduced_policy(start)
            found.append((loss := self._model.plan.loss(policy), result))
            if loss <= self._settings.tolerance:
                break
        return min(found, key=lambda pair: pair[0])[1]

    def _fit(self, actions: np.ndarray, **options: Any) -> Aggregation:
        terms, plan = self._all_terms(actions), self._model.plan
        result = self._aggregator.fit(terms, **options)
        if plan.experience.legal is None:
            return result
        found = result.labels.cpu().numpy()
        labels = lawful_groups(plan, found, actions, self._weights, options["n_groups"])
        if np.array_equal(labels, found):
            return result
        return self._aggregator.adopt(terms, labels, weights=self._weights)

    def _actions(self, preferred: np.ndarray | None, lenience: float) -> np.ndarray:
        if self._control is None:
            return self._model.plan.policy[self._left]
        return self._control.actions(preferred, lenience)

    def _all_terms(self, actions: np.ndarray) -> list[Term]:
        return self._terms if self._control is None else [self._control.term(actions), *self._terms]

    def _reduced_policy(self, labels: np.ndarray) -> np.ndarray:
        everyone = np.full(len(self._left), labels.max() + 1)
        everyone[self._left] = labels
        return self._model.plan.reduced_policy(everyone)
