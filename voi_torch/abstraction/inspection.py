"""The methods of an abstraction that judge its groups and describe them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.abstraction import description, diagnosis, prediction, watch
from voi_torch.abstraction.parts import Parts
from voi_torch.abstraction.reduced import pooled_over_ids
from voi_torch.abstraction.report import value_loss
from voi_torch.chains.states import read_count
from voi_torch.exploration.audit import Returns
from voi_torch.exploration.stopping import Phase
from voi_torch.mdp.planning import Plan


class Inspection(Parts):
    def diagnose(self) -> diagnosis.Diagnosis:
        """Say whether the groups can be trusted and, if not, why. It takes no steps."""
        with self._lock, plain_tensors():
            if not (steps := self.counts.steps):
                return diagnosis.NO_STEPS
            model, fit, returns = self._current_model(), self._fit, self._returns
            # A plan that failed may have been mended since.
            if returns and not returns.passed and steps > 2 * returns.steps:
                returns = None
            n_held_out = steps - fit.steps if fit.steps < steps and fit.steps else steps // 10
            return diagnosis.diagnose(
                model,
                prediction.held_out_errors(self.counts, self._partition, n_held_out),
                returns,
                value_loss(model, self._partition),
                self._settings.objective != "dynamics",
                fit.phase is Phase.READY,
                self._hides_something,
            )

    def prepare_audit(self) -> tuple[np.ndarray, Callable[[int], Returns], bool, float] | None:
        """Return the first arguments of an ``Audit``, unless there is no plan to judge."""
        with self._lock, plain_tensors():
            if not self.counts.steps or self._settings.objective == "dynamics":
                return None
            if not diagnosis.has_decisions(model := self._current_model()):
                return None
            blurred = not model.cells and self._hides_something()
            trusted = diagnosis.explored(model) and not blurred
            states, experience = self.counts.experience()
            pooled = pooled_over_ids(experience, states, self._partition).lawful()
            reduced = Plan(pooled, self._settings.discount)
            expect = partial(prediction.expected_returns, model, reduced, trusted, blurred)
            return self._reduced_q_values(), expect, trusted, self._settings.discount

    def note_returns(self, returns: Returns) -> None:
        """Keep the result of an ``Audit`` for :meth:`diagnose`."""
        self._returns = replace(returns, steps=self.counts.steps)

    def _hides_something(self) -> bool:
        return self._fit.blurred or watch.hides_something(self.counts, self._fit)

    def describe(self) -> description.Groups:
        """Return a row for each id that has states: share of visits, action, value and size."""
        with self._lock:
            _, ids, visits = description.known_states(*self.counts.experience(), self._partition)
            return description.describe(ids, visits, self._reduced_q_values())

    def members(self, group: int) -> description.Members:
        """Return the ground states seen with this id, and example observations of them."""
        group = read_count(
            group.item() if isinstance(group, Tensor) else group, "group", 0, self.n_ids - 1
        )
        with self._lock:
            states, ids, visits = description.known_states(
                *self.counts.experience(), self._partition
            )
            own = np.flatnonzero(ids == group)
            own = own[np.argsort(visits[own], descending=True, stable=True)]
            examples = description.examples_of(states[own], self.encoder, self._examples)
        tensor = self.aggregator.tensor
        return description.Members(tensor(states[own]), tensor(visits[own]), examples)
