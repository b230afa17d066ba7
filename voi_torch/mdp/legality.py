"""Which actions are legal in which state, as action masks have told."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voi_torch.chains.states import first_outside, to_numpy


def read_mask(mask: Any, n_actions: int) -> np.ndarray:
    """Return masks as booleans, ``[..., A]``."""
    mask = to_numpy(mask, "An action mask")
    if mask.shape[-1:] != (n_actions,) or (
        mask.dtype != bool and first_outside(mask, 2) is not None
    ):
        raise ValueError(
            f"An action mask needs a 0 or a 1 for each of the {n_actions} actions, but has shape "
            f"{mask.shape} and begins {mask.ravel()[:8].tolist()}. A wrapper ignores masks if it "
            "is given action_masks=False."
        )
    return mask.astype(bool, copy=False)


def legal_actions(mask: Any, n_actions: int) -> list[int]:
    """Return the actions that one mask allows."""
    if (mask := read_mask(mask, n_actions)).ndim > 1 or not (legal := mask.nonzero()[0].tolist()):
        raise ValueError(
            f"The action mask {mask.astype(int).tolist()} must be one row that allows an action. "
            "End the episode where none is legal."
        )
    return legal


@dataclass(frozen=True)
class Legal:
    """The legal actions of ``n`` states, as rows of packed bits."""

    bits: np.ndarray
    n_actions: int

    def allows(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (self.bits[states, actions >> 3] >> (actions & 7)) & 1 == 1

    def rows(self, states: Any = ...) -> np.ndarray:
        """Return the masks of these states, ``[..., A]``."""
        return np.unpackbits(self.bits[states], -1, self.n_actions, "little").view(bool)

    @property
    def sizes(self) -> np.ndarray:
        return np.bitwise_count(self.bits).sum(axis=1, dtype=np.int64)

    @property
    def kinds(self) -> np.ndarray:
        """The same number for states with the same legal actions, ``[n]``."""
        whole_rows = np.ascontiguousarray(self.bits).view(f"V{self.bits.shape[1]}").ravel()
        return np.unique(whole_rows, return_inverse=True)[1]

    def pooled(self, labels: np.ndarray, n_groups: int) -> Legal:
        """Return what is legal for all of a group's states or, if nothing is, for any."""
        always = np.tile(_packed([2**self.n_actions - 1], self.n_actions), (n_groups, 1))
        ever = np.zeros_like(always)
        np.bitwise_and.at(always, labels, self.bits)
        np.bitwise_or.at(ever, labels, self.bits)
        return Legal(np.where(always.any(axis=1, keepdims=True), always, ever), self.n_actions)


class Masks:
    """The masks seen in each state.

    Where they vary, an action is legal if all of them allow it or, if none is, if any does.

    Attributes:
        version: Grows with every change.
    """

    def __init__(self, n_actions: int) -> None:
        self.n_actions, self.version = n_actions, 0
        self._sets: dict[int, tuple[int, int]] = {}  # Always and ever allowed, as bits.

    def note(self, state: int, mask: np.ndarray) -> None:
        """Take a checked mask. One that allows nothing marks an end, and says nothing."""
        if bits := int.from_bytes(np.packbits(mask, bitorder="little"), "little"):
            self._join(state, bits, bits)

    def merge(self, other: Masks) -> None:
        for state, sets in other._sets.items():
            self._join(state, *sets)

    def copy(self) -> Masks:
        twin = Masks(self.n_actions)
        twin._sets = self._sets.copy()
        return twin

    def actions(self, state: int) -> list[int] | None:
        """Return the legal actions of a state, or ``None`` if it has shown no mask."""
        if (sets := self._sets.get(state)) is None:
            return None
        digits = bin(sets[0] or sets[1])[:1:-1]
        return [action for action, digit in enumerate(digits) if digit == "1"]

    def of(self, states: np.ndarray) -> Legal | None:
        """Return the legal actions of these states, or ``None`` if there has been no mask."""
        return self._of(states.tolist()) if self._sets else None

    def saved(self) -> dict[str, np.ndarray]:
        states = sorted(self._sets)
        sets = _packed([bits for state in states for bits in self._sets[state]], self.n_actions)
        masks = sets.reshape(len(states), 2 * sets.shape[1])
        return {"masked": np.array(states, dtype=np.int64), "masks": masks}

    @classmethod
    def load(cls, states: np.ndarray, sets: np.ndarray, n_actions: int) -> Self:
        masks, width = cls(n_actions), -(-n_actions // 8)
        if np.shape(sets) != (*np.shape(states), 2 * width) or np.ndim(states) != 1:
            raise ValueError("The saved masks are damaged: their entries do not fit together.")
        for state, row in zip(states.tolist(), sets.astype(np.uint8), strict=True):
            masks._join(state, *(int.from_bytes(x, "little") for x in (row[:width], row[width:])))
        return masks

    def _join(self, state: int, always: int, ever: int) -> None:
        old = self._sets.get(state)
        new = (always, ever) if old is None else (old[0] & always, old[1] | ever)
        if new != old:
            self._sets[state] = new
            self.version += 1

    def _of(self, states: list[int]) -> Legal:
        anything = (2**self.n_actions - 1, 0)
        sets = (self._sets.get(state, anything) for state in states)
        bits = _packed([always or ever for always, ever in sets], self.n_actions)
        return Legal(bits, self.n_actions)


def _packed(sets: list[int], n_actions: int) -> np.ndarray:
    width = -(-n_actions // 8)
    joined = b"".join(bits.to_bytes(width, "little") for bits in sets)
    return np.frombuffer(joined, np.uint8).reshape(len(sets), width)
