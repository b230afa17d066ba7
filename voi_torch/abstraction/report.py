"""What a refit tells its hooks."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from voi_torch.abstraction.ids import unit_ids
from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import Partition, overlap
from voi_torch.aggregator import Aggregation
from voi_torch.mdp.experience import Experience

_CURVE_LEVELS = 8


def group_chain(experience: Experience, ids: np.ndarray, n_ids: int) -> np.ndarray:
    """Return the chain between ids under the actions taken. An id never left stays put."""
    e = experience
    flow = overlap(ids.take(e.sources), ids.take(e.successors), e.weights, (n_ids, n_ids))
    flow += np.diag(flow.sum(axis=1) == 0)
    return flow / flow.sum(axis=1, keepdims=True)


def value_loss(model: Model, partition: Partition) -> float:
    """Return the share of the plan's stake that acting on ids gives away."""
    ids = unit_ids(model, partition.ids_of(model.states), partition.n_ids)
    return model.plan.loss(model.plan.reduced_policy(ids))


@dataclass(frozen=True, repr=False)
class RefitReport:
    """The outcome of one refit. Tensors are on the CPU, and ``m`` is the number of ids.

    Attributes:
        version: The number of refits so far, this one included.
        steps: The transitions counted.
        metrics: ``n_groups``; ``distortion`` of the objective; ``information`` of the ids in
            nats; ``beta`` of the soft rows; ``refit_seconds``; ``churn``, the share of visits
            whose id changed; ``coverage``, the share of pairs tried; ``value_loss``, the share of
            the model's gain over the floor that acting on ids gives away; and ``n_classes``, the
            hidden states decoded, or 0.
        overlap: The share of visits that went from each old id to each new one, ``[m, m]``.
    """

    version: int
    steps: int
    metrics: dict[str, float]
    overlap: Tensor
    _model: Model
    _result: Aggregation
    _partition: Partition

    @classmethod
    def of(
        cls,
        version: int,
        steps: int,
        model: Model,
        result: Aggregation,
        old: Partition,
        new: Partition,
        started: float,
    ) -> Self:
        """Measure a refit that began at the performance counter ``started``."""
        ids, pooled = new.ids_of(model.states), model.pooled
        shared = overlap(old.ids_of(model.states), ids, model.experience.visits, (new.n_ids,) * 2)
        shares = shared.sum(axis=0)[shared.any(axis=0)]
        n_tried, n_untried = (pooled.tries > 0).sum(), pooled.n_untried[pooled.visits > 0].sum()
        metrics = {
            "n_groups": new.n_groups,
            "distortion": float(result.distortion),
            "information": abs(float(shares @ np.log(shares))),
            "beta": min(new.beta, 2e6),
            "churn": max(float(shared.sum() - shared.trace()), 0.0),
            "coverage": float(n_tried / (n_tried + n_untried)),
            "value_loss": value_loss(model, new),
            "n_classes": 0 if model.decoding is None else pooled.n_states,
            "refit_seconds": time.perf_counter() - started,
        }
        return cls(version, steps, metrics, torch.from_numpy(shared), model, result, new)

    def __repr__(self) -> str:
        return f"RefitReport(version={self.version}, steps={self.steps}, metrics={self.metrics})"

    @cached_property
    def curve(self) -> Tensor:
        """Groups, information, distortion and value loss as the groups merge, ``[levels, 4]``."""
        path, plan, left = self._result.path, self._model.plan, self._model.pooled.visits > 0
        spare, rows = self._partition.n_groups - len(path), []
        for size in np.unique(np.geomspace(1, len(path), _CURVE_LEVELS).round().astype(int)):
            level, labels = path[size - 1], np.full(len(left), size)
            labels[left] = level.labels.cpu().numpy()
            loss = plan.loss(plan.reduced_policy(labels))
            rows.append((size + spare, float(level.information), float(level.distortion), loss))
        return torch.from_numpy(np.array(rows))

    @property
    def states(self) -> Tensor:
        """The ground states seen, ``[k]``."""
        return torch.from_numpy(self._model.states.copy())

    @property
    def psi(self) -> Tensor:
        """The soft assignments of ``states``, ``[k, m]``."""
        return torch.from_numpy(self._partition.psi_of(self._model.states))

    @property
    def group_sizes(self) -> Tensor:
        """The number of states seen with each id, ``[m]``."""
        return torch.from_numpy(np.bincount(self._ids, minlength=self._partition.n_ids))

    @property
    def phi(self) -> Tensor:
        """The chain between ids under the actions taken, ``[m, m]``."""
        experience, n_ids = self._model.experience, self._partition.n_ids
        return torch.from_numpy(group_chain(experience, self._ids, n_ids))

    @cached_property
    def _ids(self) -> np.ndarray:
        return self._partition.ids_of(self._model.states)
