"""Hard partitions of a solver problem, in NumPy terms."""

from typing import NamedTuple

import numpy as np
import torch

from voi_torch.chains.rows import SparseRows
from voi_torch.mdp.experience import number_distinct
from voi_torch.solver import Problem, SquaredTerm


class Level(NamedTuple):
    """A partition without gaps in its labels, and how good it is.

    Attributes:
        actions: The action that each group stands for, or -1.
        loss: The share of the stake that acting on the groups gives away.
        blur: The distortion of the user's features.
    """

    labels: np.ndarray
    information: float
    distortion: float
    actions: np.ndarray
    loss: float = 0.0
    blur: float = 0.0

    @property
    def n_groups(self) -> int:
        return len(self.actions)

    @property
    def beta(self) -> float:
        """The inverse temperature of soft rows, at which a typical state's cost is 2."""
        return 2 / max(self.distortion, 1e-6)


def entropy(masses: np.ndarray) -> float:
    shares = masses[masses > 0] / masses.sum()
    return abs(float(shares @ np.log(shares)))


def squared_term(features: np.ndarray, weights: np.ndarray) -> SquaredTerm:
    return SquaredTerm(torch.from_numpy(features - weights @ features))


def sparse_rows(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, width: int
) -> SparseRows:
    share = torch.from_numpy
    return SparseRows(share(indptr), share(indices), share(data), width)


def measure(problem: Problem, labels: np.ndarray) -> Level:
    """Return the information and distortion of a partition."""
    used, labels = number_distinct(labels, int(labels.max()) + 1)
    groups = problem.gather(torch.from_numpy(labels)[None], len(used))
    information, actions = entropy(groups.alpha[0].numpy()), np.full(len(used), -1)
    return Level(labels, information, float(problem.distortion(groups)), actions)


def group_costs(problem: Problem, labels: np.ndarray, n_groups: int) -> np.ndarray:
    """Return each state's cost in each group, ``[n, m]``. States labelled -1 shape no group."""
    groups = problem.gather(torch.from_numpy(labels + 1)[None], n_groups + 1)
    costs = problem.costs(groups).masked_fill_(groups.alpha[:, None] == 0, np.inf)
    return costs[0, :, 1:].numpy()
