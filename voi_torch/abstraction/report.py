"""What a refit tells its hooks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voi_torch.abstraction.partition import Partition, overlap
from voi_torch.mdp.experience import Experience


def group_chain(experience: Experience, ids: np.ndarray, n_ids: int) -> np.ndarray:
    """Return the chain between ids under the actions taken. An id never left stays put."""
    e = experience
    flow = overlap(ids.take(e.sources), ids.take(e.successors), e.weights, (n_ids, n_ids))
    flow += np.diag(flow.sum(axis=1) == 0)
    return flow / flow.sum(axis=1, keepdims=True)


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
        curve: For each level of the last search, its groups, information, distortion and value
            loss, ``[levels, 4]``.
    """

    version: int
    steps: int
    metrics: dict[str, float]
    overlap: Tensor
    curve: Tensor
    _states: np.ndarray
    _experience: Experience
    _partition: Partition

    def __repr__(self) -> str:
        return f"RefitReport(version={self.version}, steps={self.steps}, metrics={self.metrics})"

    @property
    def states(self) -> Tensor:
        """The ground states seen, ``[k]``."""
        return torch.from_numpy(self._states.copy())

    @property
    def psi(self) -> Tensor:
        """The soft assignments of ``states``, ``[k, m]``."""
        return torch.from_numpy(self._partition.psi_of(self._states))

    @property
    def group_sizes(self) -> Tensor:
        """The number of states seen with each id, ``[m]``."""
        return torch.from_numpy(np.bincount(self._ids, minlength=self._partition.n_ids))

    @property
    def phi(self) -> Tensor:
        """The chain between ids under the actions taken, ``[m, m]``."""
        return torch.from_numpy(group_chain(self._experience, self._ids, self._partition.n_ids))

    @cached_property
    def _ids(self) -> np.ndarray:
        return self._partition.ids_of(self._states)
