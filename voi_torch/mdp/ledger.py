"""The sorted table behind ``TransitionCounts``. Every operation returns a new one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from voi_torch.mdp.experience import number_distinct
from voi_torch.mdp.saved import unpack
from voi_torch.mdp.steps import STEP

TERMINATED, TRUNCATED = 1, 2
N_LATEST = 8192


@dataclass(frozen=True)
class Ledger:
    """One entry for each distinct (state, action, next state, ending), sorted by key.

    Attributes:
        sums: ``[3, entries]``: weights, weighted rewards and weighted squared rewards.
        latest: The keys of the last steps, in their order, and ``paid`` their rewards.
    """

    n_states: int
    n_actions: int
    forgetting: float | None
    keys: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    steps: int
    latest: np.ndarray
    paid: np.ndarray

    @classmethod
    def empty(cls, n_states: int, n_actions: int, forgetting: float | None) -> Self:
        none = np.zeros(0, dtype=np.int64)
        # Complex numbers sort by one part, then the other.
        keys = none if n_states**2 * n_actions * 4 < 2**63 else none.astype(complex)
        sums = np.zeros((3, 0))
        return cls(n_states, n_actions, forgetting, keys, none, sums, 0, keys, sums[0])

    def columns(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pairs, next states and endings of ``keys``."""
        if keys.dtype.kind == "c":
            pairs, outcomes = keys.real.astype(np.int64), keys.imag.astype(np.int64)
        else:
            pairs = keys // (self.n_states * 4)
            outcomes = keys - pairs * (self.n_states * 4)
        return pairs, outcomes >> 2, outcomes & 3

    @property
    def present_sums(self) -> np.ndarray:
        """The sums in units in which the last step weighs 1."""
        if self.forgetting is None:
            return self.sums
        return self.sums * 2 ** (self._epoch(self.steps) - self._age(self.steps))

    @property
    def varies(self) -> bool:
        """Whether any pair has had two outcomes or two rewards. A time limit is no outcome."""
        pairs, successors, endings = self.columns(self.keys)
        outcomes = np.where(endings == TERMINATED, ~successors, successors)
        weights, rewards, squares = self.sums
        paid = rewards / np.where(weights > 0, weights, 1)
        differs = (np.diff(outcomes) != 0) | ~np.isclose(paid[1:], paid[:-1], 1e-9, 0)
        return bool(
            (differs & (np.diff(pairs) == 0)).any()
            or (squares > paid * rewards * (1 + 1e-10)).any()
        )

    def with_steps(self, batch: np.ndarray) -> Self:
        """Count an array of ``STEP``."""
        endings = np.where(batch["terminated"], TERMINATED, batch["truncated"] * TRUNCATED)
        keys = self._keys(
            batch["state"] * self.n_actions + batch["action"], batch["next_state"] * 4 + endings
        )
        distinct, places = number_distinct(keys, self.n_states**2 * self.n_actions * 4)
        new, at = self._with_keys(distinct, self.steps + len(batch))
        counts = np.bincount(places, minlength=len(at))
        new.counts[at] += counts
        entries, rewards = at.take(places), np.ascontiguousarray(batch["reward"])
        if self.forgetting is None:
            new.sums[0, at] += counts
            weighted = rewards
        else:
            fraction, whole = np.modf(self._age(np.arange(self.steps, new.steps) + 1))
            weights = np.ldexp(np.exp2(fraction), whole.astype(int) - self._epoch(new.steps))
            np.add.at(new.sums[0], entries, weights)
            weighted = weights * rewards
        # One step at a time, in order: rounding must not depend on the batches.
        np.add.at(new.sums[1], entries, weighted)
        np.add.at(new.sums[2], entries, weighted * rewards)
        return new._followed_by(keys, rewards)

    def merged(self, later: Ledger) -> Self:
        steps = self.steps + later.steps
        new, at = self._with_keys(later.keys, steps)
        new.counts[at] += later.counts
        new.sums[:, at] += later.sums * 2 ** (
            self._age(self.steps) + self._epoch(later.steps) - self._epoch(steps)
        )
        return new._followed_by(later.latest, later.paid)

    def since(self, old: Ledger) -> Self:
        new, at = self._with_keys(old.keys, self.steps)
        new.counts[at] -= old.counts
        if new.counts.min(initial=0) < 0:
            raise ValueError("earlier holds steps that these counts lack. Pass an older copy().")
        steps, epoch = self.steps - old.steps, self._epoch(self.steps)
        new.sums[:, at] -= old.sums * 2.0 ** (self._epoch(old.steps) - epoch)
        new.sums[:, new.sums[0] <= 0] = 0  # Earlier steps of these were dropped meanwhile.
        kept, scale = new.counts > 0, 2 ** (epoch - self._age(old.steps) - self._epoch(steps))
        keys, counts, sums = new.keys[kept], new.counts[kept], new.sums[:, kept] * scale
        return replace(self._ending_with(steps), keys=keys, counts=counts, sums=sums, steps=steps)

    def latest_sums(self, n_steps: int) -> np.ndarray:
        """Return what the last steps, at most ``n_steps``, add to ``present_sums``."""
        last = self._ending_with(n_steps)
        entries, paid = self.keys.searchsorted(last.latest), last.paid
        weights = (self.forgetting or 1.0) ** np.arange(len(paid))[::-1]
        totals = (weights, weights * paid, weights * paid**2)
        return np.array([np.bincount(entries, x, len(self.keys)) for x in totals], np.float64)

    def latest_steps(self) -> np.ndarray:
        """Return the last steps, in their order, as an array of ``STEP``."""
        steps, (pairs, successors, endings) = (
            np.empty(len(self.paid), STEP),
            self.columns(self.latest),
        )
        steps["state"], steps["action"] = np.divmod(pairs, self.n_actions)
        steps["next_state"], steps["reward"] = successors, self.paid
        steps["terminated"], steps["truncated"] = endings == TERMINATED, endings == TRUNCATED
        return steps

    def renewed(self, pairs: np.ndarray, n_steps: int) -> Self:
        """Give no weight to any step of these pairs but the last ``n_steps``."""
        stale = np.isin(self.columns(self.keys)[0], pairs)
        sums = np.where(stale, self.latest_sums(n_steps), self.sums)
        return replace(self._ending_with(n_steps), sums=sums)

    def saved(self) -> dict[str, Any]:
        pairs, successors, endings = self.columns(self.keys)
        return {
            "shape": [self.n_states, self.n_actions],
            "forgetting": self.forgetting or 1.0,
            "pairs": pairs,
            "outcomes": successors * 4 + endings,
            "counts": self.counts,
            "sums": self.sums,
            "latest": self.keys.searchsorted(self.latest),
            "paid": self.paid,
        }

    def loaded(self, state_dict: Mapping[str, Tensor]) -> Self:
        """Return the saved ledger, which must have this one's settings."""
        shape, forgetting, pairs, outcomes, counts, sums = unpack(
            state_dict, shape=int, forgetting=float, pairs=int, outcomes=int, counts=int, sums=float
        )
        latest, paid = unpack(state_dict, latest=int, paid=float)
        saved = (*np.ravel(shape).tolist(), forgetting)
        if saved != (mine := (self.n_states, self.n_actions, self.forgetting or 1.0)):
            raise ValueError(
                f"The saved counts have (n_states, n_actions, forgetting) = {saved}, but these "
                f"have {mine}. Build the object with the saved settings."
            )
        if not (
            sums.shape == (3, *counts.shape)
            and pairs.shape == outcomes.shape == counts.shape == (counts.size,)
            and np.shape(latest) == np.shape(paid) == (np.size(paid),)
            and np.all((latest >= 0) & (latest < counts.size) & np.isfinite(paid))
            and np.all((pairs >= 0) & (pairs < self.n_states * self.n_actions) & (counts > 0))
            and np.all((outcomes >= 0) & (outcomes < self.n_states * 4) & np.isfinite(sums))
            and np.all((keys := self._keys(pairs, outcomes))[1:] > keys[:-1])
        ):
            raise ValueError("The saved counts are damaged: their entries do not fit together.")
        entries = {"keys": keys, "counts": counts, "sums": sums}
        return replace(self, steps=int(counts.sum()), latest=keys[latest], paid=paid, **entries)

    def _keys(self, pairs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        if self.keys.dtype.kind == "c":
            return pairs + 1j * outcomes
        return pairs * (self.n_states * 4) + outcomes

    def _age(self, steps: Any) -> Any:
        """Return how many times a weight halves in ``steps`` steps."""
        return steps * -math.log2(self.forgetting or 1)

    def _epoch(self, steps: int) -> int:
        # Step t weighs 2 ** (age(t) - epoch). Rescaling by whole powers of 2 is exact, so the
        # sums do not depend on when the buffer was flushed.
        return math.floor(self._age(steps))

    def _followed_by(self, keys: np.ndarray, rewards: np.ndarray) -> Self:
        latest = np.concatenate([self.latest, keys[-N_LATEST:]])[-N_LATEST:]
        paid = np.concatenate([self.paid, rewards[-N_LATEST:]])[-N_LATEST:]
        return replace(self, latest=latest, paid=paid)

    def _ending_with(self, n_steps: int) -> Self:
        first = max(len(self.paid) - n_steps, 0)
        return replace(self, latest=self.latest[first:], paid=self.paid[first:])

    def _with_keys(self, keys: np.ndarray, steps: int) -> tuple[Self, np.ndarray]:
        """Return a copy that has these sorted, distinct keys too, and their places in it."""
        at = self.keys.searchsorted(keys)
        new = (
            self.keys.take(at, mode="clip") != keys if len(self.keys) else np.ones(len(keys), bool)
        )
        sums = self.sums * 2.0 ** (self._epoch(self.steps) - self._epoch(steps))
        if not new.any():
            return replace(self, counts=self.counts.copy(), sums=sums, steps=steps), at
        at += new.cumsum() - new
        kept = np.ones(len(self.keys) + int(new.sum()), dtype=bool)
        kept[at[new]] = False
        grown = replace(
            self,
            keys=np.empty(len(kept), keys.dtype),
            counts=np.zeros(len(kept), np.int64),
            sums=np.zeros((3, len(kept))),
            steps=steps,
        )
        grown.keys[at] = keys
        for column, old in zip(
            (grown.keys, grown.counts, *grown.sums), (self.keys, self.counts, *sums), strict=True
        ):
            column[kept] = old
        return grown, at
