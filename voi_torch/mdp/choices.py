"""Which pairs of a state and an action a model lists."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from voi_torch.mdp.bellman import Segments


@dataclass(frozen=True)
class Choices:
    """The pairs of a model, in order of state and then of action. Tables over them are ``[P]``.

    If most pairs have been tried, all are listed. Otherwise each state lists those that it has
    tried, and then one, with the action ``n_actions``, that stands for all the others.

    Attributes:
        keys: ``state * (n_actions + 1) + action`` of each pair, or ``None`` if all are listed.
    """

    n_states: int
    n_actions: int
    keys: np.ndarray | None = None

    @classmethod
    def listing(cls, pairs: np.ndarray, n_states: int, n_actions: int) -> Self:
        """Return a listing of these ``state * n_actions + action``, in proportion to them."""
        if n_states * n_actions <= 4 * (len(pairs) + n_states) + 4096:
            return cls(n_states, n_actions)
        others = np.arange(n_states) * (n_actions + 1) + n_actions
        return cls(n_states, n_actions, np.union1d(pairs + pairs // n_actions, others))

    def __len__(self) -> int:
        return self.n_states * self.n_actions if self.keys is None else len(self.keys)

    @cached_property
    def states(self) -> np.ndarray:
        if self.keys is None:
            return np.arange(self.n_states).repeat(self.n_actions)
        return self.keys // (self.n_actions + 1)

    @cached_property
    def actions(self) -> np.ndarray:
        if self.keys is None:
            return np.tile(np.arange(self.n_actions), self.n_states)
        return self.keys % (self.n_actions + 1)

    @cached_property
    def segments(self) -> Segments:
        if self.keys is None:
            return Segments(np.arange(self.n_states + 1) * self.n_actions, self.n_actions)
        return Segments(self.states.searchsorted(np.arange(self.n_states + 1)), None)

    def find(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the pair that stands for each action in each state."""
        if self.keys is None:
            return states * self.n_actions + np.minimum(actions, self.n_actions - 1)
        keys = states * (self.n_actions + 1) + actions
        places = self.keys.searchsorted(keys)
        return np.where(self.keys[places] == keys, places, self.segments.bounds[states + 1] - 1)

    def per_state(self, table: np.ndarray) -> np.ndarray:
        """Add up a table over each state's pairs, giving ``[n]``."""
        return np.bincount(self.states, table, self.n_states).astype(np.float64, copy=False)

    def rows(self, table: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return a table's entries for every action of these states, ``[..., A]``."""
        if self.keys is None:
            return table.reshape(-1, self.n_actions)[states]
        flat, bounds = states.ravel(), self.segments.bounds
        lengths = bounds[flat + 1] - bounds[flat]
        pairs = np.arange(lengths.sum()) + (bounds[flat + 1] - lengths.cumsum()).repeat(lengths)
        rows = table[bounds[flat + 1] - 1, None].repeat(self.n_actions + 1, axis=1)
        rows[np.arange(len(flat)).repeat(lengths), self.actions[pairs]] = table[pairs]
        return rows[:, :-1].reshape(*states.shape, self.n_actions)
