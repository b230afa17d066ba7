"""The map from ground states to ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from voi_torch.mdp.experience import find

_DENSE_STATES = 2**21


def carry(known: np.ndarray, table: np.ndarray, states: np.ndarray, missing: float) -> np.ndarray:
    """Return the entries of ``table`` for ``states``, with ``missing`` for those not ``known``."""
    places, found = find(known, states)
    carried = np.full(states.shape, missing, dtype=table.dtype)
    rows: np.ndarray = places[found]
    carried[found] = table[rows]
    return carried


@dataclass(frozen=True)
class Partition:
    """Ids for the listed states, and spare ones for all others.

    Attributes:
        states: The listed states, in order, ``[k]``.
        candidates: Each one's id, then the ids that it is next closest to, ``[k, c]``.
        chances: Their soft assignments, ``[k, c]``.
        spare: The ids that the other states take in turn, by their number.
        alpha: The weight of each id in the fit, ``[n_ids]``.
        theta: The centre of each id, ``[n_ids, columns]``.
        beta: The inverse temperature of ``chances``.
    """

    n_states: int
    states: np.ndarray
    candidates: np.ndarray
    chances: np.ndarray
    spare: np.ndarray
    alpha: np.ndarray
    theta: sp.coo_array
    beta: float = np.inf

    @classmethod
    def hard(cls, n_states: int, n_ids: int, labels: np.ndarray | None = None) -> Partition:
        """Return the given labels of all states or, without them, the map before any refit."""
        ids = np.zeros(0, dtype=np.int64) if labels is None else labels
        listed = np.arange(len(ids)), ids[:, None], np.ones((len(ids), 1))
        spare = ids[:1] if len(ids) else np.arange(n_ids)
        return cls(n_states, *listed, spare, np.zeros(n_ids), sp.coo_array((n_ids, 0)))

    @property
    def n_ids(self) -> int:
        return len(self.alpha)

    @property
    def ids(self) -> np.ndarray:
        return self.candidates[:, 0]

    @property
    def is_identity(self) -> bool:
        return len(self.spare) == self.n_states

    @cached_property
    def n_groups(self) -> int:
        turns = np.arange(k := len(self.spare))
        listed = np.bincount(self.states % k, minlength=k)
        return len(np.union1d(self.ids, self.spare[turns + k * listed < self.n_states]))

    @cached_property
    def table(self) -> dict[int, int]:
        return dict(zip(self.states.tolist(), self.ids.tolist(), strict=True))

    @cached_property
    def _dense(self) -> np.ndarray:
        rounds = -(-self.n_states // len(self.spare))
        labels = np.tile(self.spare.astype(np.int32), rounds)
        labels[self.states] = self.ids
        return labels

    def ids_of(self, states: np.ndarray) -> np.ndarray:
        if self.n_states <= _DENSE_STATES:
            return self._dense.take(states).astype(np.int64)
        listed = self.listed_ids(states)
        return np.where(listed < 0, self.spare[states % len(self.spare)], listed)

    def listed_ids(self, states: np.ndarray) -> np.ndarray:
        """Return the states' ids, with -1 for those that have a spare one."""
        return carry(self.states, self.ids, states, -1)

    def psi_of(self, states: np.ndarray) -> np.ndarray:
        flat = states.ravel()
        places, found = find(self.states, flat)
        psi = np.zeros((len(flat), self.n_ids), dtype=np.float32)
        if not found.all():
            psi[~found, self.ids_of(flat[~found])] = 1
        rows, places = found.nonzero()[0], places[found]
        np.add.at(psi, (rows[:, None], self.candidates[places]), self.chances[places])
        return psi.clip(max=1).reshape(*states.shape, self.n_ids)

    def check(self) -> None:
        """Raise a ``ValueError`` unless the arrays fit together."""
        if not (
            self.candidates.ndim == 2
            and self.candidates.shape == self.chances.shape
            and self.states.shape == self.ids.shape
            and np.all((self.candidates >= 0) & (self.candidates < self.n_ids))
            and np.all((self.chances >= 0) & (self.chances <= 1))
            and np.all(np.diff(self.states, prepend=-1, append=self.n_states) > 0)
            and len(self.spare) > 0
            and np.all((self.spare >= 0) & (self.spare < self.n_ids))
            and self.n_ids == self.theta.shape[0]
        ):
            raise ValueError("The saved partition is damaged: its entries do not fit together.")


def overlap(
    old: np.ndarray, new: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return the share of the weight that has each old and each new label."""
    cells = np.bincount(old * shape[1] + new, weights, shape[0] * shape[1]).reshape(shape)
    return cells / max(weights.sum(), 1e-300)
