"""What an abstraction holds, and the models that follow from it."""

from typing import Any

import numpy as np
from torch import nn

from voi_torch.abstraction.aggregator import OnlineAggregator
from voi_torch.abstraction.examples import Examples
from voi_torch.abstraction.fit import Fit, build_model
from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.reduced import pooled_over_ids, with_rewards
from voi_torch.abstraction.settings import Settings
from voi_torch.exploration.actor import Actor
from voi_torch.exploration.audit import Returns
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.tabular import TabularMDP


class Parts(nn.Module):
    """The base of ``StateAbstraction``, which describes the public attributes."""

    n_states: int
    n_actions: int
    n_ids: int
    max_groups: int
    counts: TransitionCounts
    aggregator: OnlineAggregator
    encoder: nn.Module | None
    hold_ids: bool
    warmup_unfinished: bool
    _settings: Settings
    _lock: Any
    _fit: Fit
    _partition: Partition
    _table: dict[int, int]
    _actor: Actor | None
    _next: int
    given: bool
    rank: int = 0
    _returns: Returns | None
    _examples: Examples
    _model: tuple[object, int, Model] | None

    def reduced_mdp(self, rewards: Any = None) -> TabularMDP:
        """Return the model of all steps so far, pooled over the ``n_ids`` ids.

        Args:
            rewards: Replaces the rewards seen. A table over the ground states, ``[n_states]`` or
                ``[n_states, n_actions]``, or a function of arrays of states, actions and next
                states.
        """
        states, experience = self.counts.experience()
        if rewards is not None:
            experience = with_rewards(experience, states, rewards, self.n_states)
        mdp = pooled_over_ids(experience, states, self._partition).to_mdp(self._settings.discount)
        mdp.device = self.aggregator.device
        return mdp

    def _reduced_q_values(self) -> np.ndarray:
        return self.reduced_mdp().solve(self._settings.discount).q_values.cpu().numpy()

    def _current_settings(self) -> Settings:
        self._settings.cells = getattr(self.encoder, "continuous", False)
        return self._settings

    def _current_model(self) -> Model:
        with self._lock:
            ledger, version, model = self._model or (None, None, None)
            if (
                not model
                or ledger is not self.counts.ledger
                or version != self.counts.masks.version
            ):
                settings = self._current_settings()
                model, _ = build_model(self.aggregator, self.counts, settings, self._fit)
                self._model = self.counts.ledger, self.counts.masks.version, model
            return model

    def _install(self, fit: Fit, partition: Partition, **more: Any) -> None:
        # No Python code runs in between, so an interrupt finds either the old state or the new.
        table, self.aggregator.__dict__["partition"] = partition.table, partition
        vars(self).update(
            {
                "_fit": fit,
                "_partition": partition,
                "_table": table,
                "_next": min(fit.due, fit.watch_due),
                "_actor": None,
                "_model": None,
                **more,
            }
        )
