"""The map from ground states to ids, and how ids carry over from one map to the next."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voi_torch.mdp.experience import find

_DENSE_STATES = 2**21


def carry(known: np.ndarray, table: np.ndarray, states: np.ndarray, missing: float) -> np.ndarray:
    """Return the entries of ``table`` for ``states``, with ``missing`` for those not ``known``."""
    places, found = find(known, states)
    carried = np.full(states.shape, missing, dtype=table.dtype)
    carried[found] = table[places[found]]
    return carried


@dataclass(frozen=True)
class Partition:
    """Ids for the listed states, and one for all others.

    Attributes:
        states: The listed states, in order, ``[k]``.
        candidates: Each one's id, then the ids that it is next closest to, ``[k, c]``.
        chances: Their soft assignments, ``[k, c]``.
        default: The id of other states, or -1 for their number modulo ``n_ids``.
        actions: The action that each id last stood for, or -1 if none, ``[n_ids]``.
    """

    n_states: int
    states: np.ndarray
    candidates: np.ndarray
    chances: np.ndarray
    default: int
    actions: np.ndarray

    @classmethod
    def hard(cls, n_states: int, n_ids: int, labels: np.ndarray | None = None) -> "Partition":
        """Return the given labels of all states or, without them, the map before any refit."""
        ids = np.zeros(0, dtype=np.int64) if labels is None else labels
        chances, actions = np.ones((len(ids), 1)), np.full(n_ids, -1)
        default = int(ids[0]) if len(ids) else -1
        return cls(n_states, np.arange(len(ids)), ids[:, None], chances, default, actions)

    @property
    def n_ids(self) -> int:
        return len(self.actions)

    @property
    def ids(self) -> np.ndarray:
        return self.candidates[:, 0]

    @cached_property
    def n_groups(self) -> int:
        return self.n_ids if self.default < 0 else len(np.unique(self.ids))

    @cached_property
    def table(self) -> dict[int, int]:
        return dict(zip(self.states.tolist(), self.ids.tolist(), strict=True))

    @cached_property
    def _dense(self) -> np.ndarray:
        labels = np.full(self.n_states, self.default, dtype=np.int32)
        labels[self.states] = self.ids
        return labels

    def ids_of(self, states: np.ndarray) -> np.ndarray:
        if self.default < 0:
            return states % self.n_ids
        if self.n_states <= _DENSE_STATES:
            return self._dense.take(states).astype(np.int64)
        return carry(self.states, self.ids, states, self.default)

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
            and -1 <= self.default < self.n_ids
        ):
            raise ValueError("The saved partition is damaged: its entries do not fit together.")


def overlap(
    old: np.ndarray, new: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return the share of the weight that has each old and each new label."""
    cells = np.bincount(old * shape[1] + new, weights, shape[0] * shape[1]).reshape(shape)
    return cells / max(weights.sum(), 1e-300)
