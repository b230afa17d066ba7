"""Steps between feature vectors, and the statistics that several fits take of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voi_torch.chains.scatter import add_up_rows


@dataclass(frozen=True)
class Sample:
    """``N`` steps, on one device.

    Attributes:
        points: The features of the observations, ``[K, d]``.
        before: The point that each step leaves, ``[N]``.
        after: The point that it reaches.
        actions: Numbered from 0 without gaps.
        places: Of the steps, among those that were given to ``of``.
    """

    points: Tensor
    before: Tensor
    after: Tensor
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    places: Tensor

    @classmethod
    def of(
        cls,
        before: Iterable[Tensor],
        after: Iterable[Tensor],
        actions: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
    ) -> Sample:
        """Read the points in chunks. One that ends a step and begins the next is held once."""
        points, n = torch.cat([*before]), len(actions)
        starts = torch.arange(n, device=points.device)
        ends, others, done = starts + 1, [], 0
        for x in after:
            places = ends[done : (done := done + len(x))]
            apart = (x != points[places % n]).any(1) | (places == n)
            others.append(x[apart])
            places[apart] = -1
        ends[ends < 0] = n + starts[: sum(map(len, others))]
        numbered = np.unique(actions, return_inverse=True)[1]
        taken, paid, ended = (
            torch.tensor(x.copy(), device=ends.device) for x in (numbered, rewards, terminated)
        )
        return cls(torch.cat([points, *others]), starts, ends, taken, paid, ended, starts)

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def n_actions(self) -> int:
        return int(self.actions.max()) + 1

    def recurs(self) -> bool:
        """Say whether most of the last quarter of the steps began at a point seen before."""
        kinds = self.points.unique(dim=0, return_inverse=True)[1][self.before]
        n_latest = len(kinds) // 4
        return len(kinds.unique()) - len(kinds[:-n_latest].unique()) < n_latest / 2

    def head(self, n: int) -> Sample:
        """Return the first ``n`` steps."""
        names = ("before", "after", "actions", "rewards", "terminated", "places")
        return replace(self, **{name: getattr(self, name)[:n] for name in names})

    def without(self, marked: Tensor) -> Sample:
        """Leave out the ``marked`` points, ``[K]``, and the steps from and to them."""
        kept = ~(marked[self.before] | marked[self.after])
        if kept.all():
            return self
        before, after = (self.points[at[kept]] for at in (self.before, self.after))
        columns = (x[kept].cpu().numpy() for x in (self.actions, self.rewards, self.terminated))
        return replace(Sample.of([before], [after], *columns), places=self.places[kept])

    def ends(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of a table over the points, before and after each step."""
        return table[self.before], table[self.after]

    def pairs(self, labels: Tensor) -> Tensor:
        """Number each step's pair of an action and the label of its first point."""
        return labels[self.before] * self.n_actions + self.actions

    @cached_property
    def outcomes(self) -> Tensor:
        """Rewards and endings, each with deviation 1 or 0, ``[N, 2]``."""
        return standardised(torch.stack([self.rewards, self.terminated.double()], 1)).float()

    @cached_property
    def chances(self) -> Tensor:
        """The chance of each action at each step, given the one before it, ``[N, A]``."""
        taken, last = torch.nn.functional.one_hot(self.actions).float(), self.actions.roll(1)
        return means(taken, last)[last]

    @cached_property
    def surprises(self) -> Tensor:
        """The actions one-hot, less their chances, ``[N, A]``."""
        return torch.nn.functional.one_hot(self.actions) - self.chances


def standardised(x: Tensor) -> Tensor:
    """Return columns with mean 0 and deviation 1. A constant column becomes 0."""
    x = x - x[0]
    x -= x.mean(0)
    deviations = torch.linalg.vector_norm(x, dim=0) / len(x) ** 0.5
    return x.div_(deviations.where(deviations > 0, 1))


def sums(x: Tensor, labels: Tensor, m: int = 0) -> Tensor:
    """Return the sum of the rows with each label, ``[m, ...]``."""
    return add_up_rows(x, labels, m or int(labels.max()) + 1)


def means(x: Tensor, labels: Tensor) -> Tensor:
    sizes = labels.bincount()
    return sums(x, labels, len(sizes)) / sizes.clamp(min=1).unsqueeze(1)


def held_out_errors(x: Tensor, labels: Tensor) -> Tensor:
    """Return each row less the mean of the other rows with its label."""
    sizes = labels.bincount()
    others = sizes[labels].unsqueeze(1) - 1
    return x - (sums(x, labels, len(sizes))[labels] - x) / others.clamp(min=1)


def held_out_fit(basis: Tensor, x: Tensor) -> Tensor:
    """Predict each row of ``x`` by a regression of the other rows on an orthonormal ``basis``."""
    own = basis.square().sum(1, keepdim=True)
    return (basis @ (basis.T @ x) - own * x) / (1 - own).clamp(min=0.25)


def whitening(x: Tensor, floor: float, most: int | None = None) -> Tensor:
    """Return the matrix that gives the ``most`` largest directions of ``x`` a mean square of 1.

    Directions whose mean square is below ``floor`` are left out.
    """
    squares, directions = torch.linalg.eigh((x.T @ x).double() / len(x))
    kept = (squares > floor).nonzero()[-(most or len(squares)) :, 0]
    return (directions[:, kept] / squares[kept].sqrt()).to(x.dtype)
