"""Streaming, sparse counts of an MDP's transitions."""

import copy
import math
import operator
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from voi_torch.chains.states import read_count
from voi_torch.mdp import steps as step_format
from voi_torch.mdp.experience import Experience, number_distinct
from voi_torch.mdp.saved import pack, unpack
from voi_torch.mdp.steps import MAX_REWARD, STEP_BYTES, pack_step
from voi_torch.mdp.tabular import TabularMDP

MAX_PAIRS = 2**51
_BUFFER_STEPS = 65_536
_FORGOTTEN = 1e-12
_TERMINATED, _TRUNCATED = 1, 2


class _Table(NamedTuple):
    """One entry for each distinct (state, action, next state, ending), sorted by key."""

    keys: np.ndarray
    counts: np.ndarray
    sums: np.ndarray  # [3, entries]: weights, weighted rewards and weighted squared rewards.
    steps: int


class TransitionCounts:
    """Exact counts of (state, action, next state), with rewards and terminations.

    Memory follows the distinct transitions seen, not ``n_states``. Steps are buffered and counted
    in batches, but everything that can be read is current. The result depends only on the order
    of the steps, not on how they were batched.

    Args:
        n_states: The number of states, or an upper limit on it. With the actions it may make up
            to ``2**51`` pairs.
        n_actions: The number of actions. A Markov chain has one.
        forgetting: If given, each new step multiplies the weight of all earlier ones by this
            factor, so that models remember about ``1 / (1 - forgetting)`` steps. The integer
            counts never decay.
    """

    _table: _Table
    _pending: bytearray
    _counted: int
    _next_flush: int

    def __init__(self, n_states: int, n_actions: int = 1, forgetting: float | None = None) -> None:
        self.n_states = read_count(n_states, "n_states", least=1)
        self.n_actions = read_count(n_actions, "n_actions", least=1)
        if self.n_states * self.n_actions > MAX_PAIRS:
            raise ValueError(
                f"{n_states} states and {n_actions} actions make more than 2**51 pairs. "
                "Number the states as they are seen, for example with a LookupEncoder."
            )
        if forgetting is not None and not 0 < forgetting <= 1:
            raise ValueError(
                f"forgetting must be above 0 and at most 1, but is {forgetting}. "
                "To remember about N steps, pass 1 - 1 / N."
            )
        self.forgetting = None if forgetting in (None, 1) else float(forgetting or 1)
        self.clear()

    def __repr__(self) -> str:
        return (
            f"TransitionCounts(n_states={self.n_states}, n_actions={self.n_actions}, "
            f"steps={self.steps})"
        )

    def clear(self) -> None:
        """Forget every step."""
        none = np.zeros(0, dtype=np.int64)
        self._replace(_Table(self._keys(none, none), none, np.zeros((3, 0)), 0))

    @property
    def steps(self) -> int:
        """The number of transitions counted."""
        return self._counted + len(self._pending) // STEP_BYTES

    def record(
        self,
        state: int,
        action: int,
        reward: float,
        next_state: int,
        terminated: bool = False,
        truncated: bool = False,
    ) -> int:
        """Count one step given as scalars, and return :attr:`steps`."""
        try:
            step = pack_step(state, action, next_state, reward, terminated, truncated)
            valid = (
                0 <= state < self.n_states
                and 0 <= next_state < self.n_states
                and 0 <= action < self.n_actions
                and -MAX_REWARD < float(reward) < MAX_REWARD
            )
        except (struct.error, TypeError, ValueError, RuntimeError):
            valid = False
        if not valid:  # The general path accepts more types, and names what is wrong.
            return self.observe(
                [state], [action], [reward], [next_state], [terminated], [truncated]
            )
        pending = self._pending
        pending += step
        steps = self._counted + len(pending) // STEP_BYTES
        if steps >= self._next_flush:
            self.flush()
        return steps

    def observe(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
    ) -> int:
        """Count a batch of steps, all or none, and return :attr:`steps`.

        Each argument is a tensor, an array or a list with one item a step. A terminating step
        counts to its final observation. Truncation is an ordinary transition; marking it tells
        the models where episodes start.
        """
        columns = (states, actions, rewards, next_states, terminated, truncated)
        return self.add_steps(step_format.read_steps(*columns, self.n_states, self.n_actions))

    def add_steps(self, batch: np.ndarray) -> int:
        """Count an array of ``STEP`` that is already checked, and return :attr:`steps`."""
        if self.steps + len(batch) < self._next_flush:
            self._pending += batch.tobytes()
        else:
            self.flush()
            self._replace(self._with_steps(batch))
        return self.steps

    def flush(self) -> None:
        """Count the buffered steps now. This never changes a result."""
        if self._pending:
            self._replace(self._with_steps(np.frombuffer(bytes(self._pending), step_format.STEP)))

    def merge(self, other: "TransitionCounts") -> Self:
        """Add the counts of ``other``, as if its steps came after these."""
        self._require_alike(other)
        mine, theirs = self._current(), other._current()
        steps = mine.steps + theirs.steps
        table, at = self._with_keys(theirs.keys, steps)
        table.counts[at] += theirs.counts
        table.sums[:, at] += theirs.sums * 2 ** (
            self._age(mine.steps) + self._epoch(theirs.steps) - self._epoch(steps)
        )
        self._replace(table)
        return self

    def copy(self) -> Self:
        """Return an independent snapshot. It costs nothing until one of the two changes."""
        self.flush()
        twin = copy.copy(self)
        twin._pending = bytearray()
        return twin

    def since(self, earlier: "TransitionCounts") -> Self:
        """Return what was counted after the snapshot ``earlier``, for others to :meth:`merge`."""
        self._require_alike(earlier)
        old = earlier._current()
        table, at = self._with_keys(old.keys, self._current().steps)
        table.counts[at] -= old.counts
        if table.counts.min(initial=0) < 0:
            raise ValueError("earlier holds steps that these counts lack. Pass an older copy().")
        steps, epoch = table.steps - old.steps, self._epoch(table.steps)
        table.sums[:, at] -= old.sums * 2.0 ** (self._epoch(old.steps) - epoch)
        scale = 2 ** (epoch - self._age(old.steps) - self._epoch(steps))
        new = table.counts > 0
        increment = self.copy()
        increment._replace(
            _Table(table.keys[new], table.counts[new], table.sums[:, new] * scale, steps)
        )
        return increment

    def to_tensor(self) -> Tensor:
        """Return the counts as a sparse int64 tensor ``[n, A, n]``.

        A terminating step counts to its final observation.
        """
        table = self._current()
        pairs, successors, _ = self._columns(table.keys)
        return self._sparse(pairs, table.counts, successors)

    def visits(self) -> Tensor:
        """Return how often each action was taken in each state, as dense int64 ``[n, A]``."""
        return self._per_pair(self._current().counts)

    def terminations(self) -> Tensor:
        """Return how often each pair ended the episode, as dense int64 ``[n, A]``."""
        table = self._current()
        return self._per_pair(table.counts * (self._columns(table.keys)[2] == _TERMINATED))

    def mean_rewards(self) -> Tensor:
        """Return the mean reward of each pair, ``[n, A]``, with 0 for an untried one."""
        weights, rewards, _ = self._current().sums
        return self._per_pair(rewards) / self._per_pair(weights).clamp(min=1e-300)

    def to_mdp(self, discount: float = 0.99) -> TabularMDP:
        """Return the empirical model over all ``n_states``.

        An untried action stays put and pays less than any reward seen. A state that was never
        left ends the episode with the value of an average step, at this ``discount``.
        """
        states, experience = self.experience()
        return experience.pooled(states, self.n_states).to_mdp(discount)

    def experience(self) -> tuple[np.ndarray, Experience]:
        """Return the states seen, in order, and the weighted steps between them, renumbered."""
        table = self._current()
        keys, sums = table.keys, table.sums
        if self.forgetting is not None:
            kept = sums[0] > _FORGOTTEN
            keys = keys[kept]
            sums = sums[:, kept] * 2 ** (self._epoch(table.steps) - self._age(table.steps))
        pairs, successors, endings = self._columns(keys)
        sources, actions = np.divmod(pairs, self.n_actions)
        states, places = number_distinct(np.concatenate([sources, successors]), self.n_states)
        sources, successors = places[: len(keys)], places[len(keys) :]
        # A visit that no step of the same episode led to is the start of an episode.
        arrivals = np.bincount(successors, sums[0] * (endings == 0), len(states))
        starts = (np.bincount(sources, sums[0], len(states)) - arrivals).clip(min=0)
        pairs = sources * self.n_actions + actions
        ended = endings == _TERMINATED
        return states, Experience(self.n_actions, pairs, successors, ended, sums, starts)

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of everything, as tensors."""
        table = self._current()
        pairs, successors, endings = self._columns(table.keys)
        return pack(
            {
                "shape": [self.n_states, self.n_actions],
                "forgetting": self.forgetting or 1.0,
                "pairs": pairs,
                "outcomes": successors * 4 + endings,
                "counts": table.counts,
                "sums": table.sums,
            }
        )

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replace these counts by saved ones, or raise a ``ValueError`` and change nothing."""
        shape, forgetting, pairs, outcomes, counts, sums = unpack(
            state_dict, shape=int, forgetting=float, pairs=int, outcomes=int, counts=int, sums=float
        )
        saved = (*np.ravel(shape).tolist(), forgetting)
        if saved != (mine := (self.n_states, self.n_actions, self.forgetting or 1.0)):
            raise ValueError(
                f"The saved counts have (n_states, n_actions, forgetting) = {saved}, but these "
                f"have {mine}. Build the object with the saved settings."
            )
        if not (
            sums.shape == (3, *counts.shape)
            and pairs.shape == outcomes.shape == counts.shape == (counts.size,)
            and np.all((pairs >= 0) & (pairs < self.n_states * self.n_actions) & (counts > 0))
            and np.all((outcomes >= 0) & (outcomes < self.n_states * 4) & np.isfinite(sums))
            and np.all((keys := self._keys(pairs, outcomes))[1:] > keys[:-1])
        ):
            raise ValueError("The saved counts are damaged: their entries do not fit together.")
        self._replace(_Table(keys, counts, sums, int(counts.sum())))

    def adopt(self, other: "TransitionCounts") -> None:
        """Replace these counts by those of ``other``."""
        self._require_alike(other)
        self._replace(other._current())

    def token(self) -> object:
        """Return an object that stays the same one for as long as the counts do not change."""
        return self._current()

    def _replace(self, table: _Table) -> None:
        # Tables are never changed once here, and one call swaps the table and empties the
        # buffer, so that an interrupt can neither lose a step nor count it twice.
        vars(self).update(
            _table=table,
            _pending=bytearray(),
            _counted=table.steps,
            _next_flush=table.steps + max(_BUFFER_STEPS, len(table.keys) // 2),
        )

    def _current(self) -> _Table:
        self.flush()
        return self._table

    def _keys(self, pairs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        if self.n_states**2 * self.n_actions * 4 < 2**63:
            return pairs * (self.n_states * 4) + outcomes
        return pairs + 1j * outcomes  # Complex numbers sort by one part, then the other.

    def _columns(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pairs, next states and endings of ``keys``."""
        if keys.dtype.kind == "c":
            pairs, outcomes = keys.real.astype(np.int64), keys.imag.astype(np.int64)
        else:
            pairs = keys // (self.n_states * 4)
            outcomes = keys - pairs * (self.n_states * 4)
        return pairs, outcomes >> 2, outcomes & 3

    def _age(self, steps: Any) -> Any:
        """Return how many times a weight halves in ``steps`` steps."""
        return steps * -math.log2(self.forgetting or 1)

    def _epoch(self, steps: int) -> int:
        # Step t weighs 2 ** (age(t) - epoch). Rescaling by whole powers of 2 is exact, so the
        # sums do not depend on when the buffer was flushed.
        return math.floor(self._age(steps))

    def _with_keys(self, keys: np.ndarray, steps: int) -> tuple[_Table, np.ndarray]:
        """Return a new table that has these sorted, distinct keys too, and their places in it."""
        old = self._table
        at = old.keys.searchsorted(keys)
        new = old.keys.take(at, mode="clip") != keys if len(old.keys) else np.ones(len(keys), bool)
        sums = old.sums * 2.0 ** (self._epoch(old.steps) - self._epoch(steps))
        if not new.any():
            return _Table(old.keys, old.counts.copy(), sums, steps), at
        at += new.cumsum() - new
        kept = np.ones(len(old.keys) + int(new.sum()), dtype=bool)
        kept[at[new]] = False
        table = _Table(
            np.empty(len(kept), keys.dtype),
            np.zeros(len(kept), np.int64),
            np.zeros((3, len(kept))),
            steps,
        )
        table.keys[at] = keys
        for grown, column in zip(
            (table.keys, table.counts, *table.sums), (old.keys, old.counts, *sums), strict=True
        ):
            grown[kept] = column
        return table, at

    def _with_steps(self, batch: np.ndarray) -> _Table:
        endings = np.where(batch["terminated"], _TERMINATED, batch["truncated"] * _TRUNCATED)
        keys = self._keys(
            batch["state"] * self.n_actions + batch["action"], batch["next_state"] * 4 + endings
        )
        distinct, places = number_distinct(keys, self.n_states**2 * self.n_actions * 4)
        table, at = self._with_keys(distinct, self._counted + len(batch))
        counts = np.bincount(places, minlength=len(at))
        table.counts[at] += counts
        entries, rewards = at.take(places), np.ascontiguousarray(batch["reward"])
        if self.forgetting is None:
            table.sums[0, at] += counts
            weighted = rewards
        else:
            fraction, whole = np.modf(self._age(np.arange(self._counted, table.steps) + 1))
            weights = np.ldexp(np.exp2(fraction), whole.astype(int) - self._epoch(table.steps))
            np.add.at(table.sums[0], entries, weights)
            weighted = weights * rewards
        # One step at a time, in order: rounding must not depend on the batches.
        np.add.at(table.sums[1], entries, weighted)
        np.add.at(table.sums[2], entries, weighted * rewards)
        return table

    def _require_alike(self, other: "TransitionCounts") -> None:
        settings = operator.attrgetter("n_states", "n_actions", "forgetting")
        if settings(self) != settings(other):
            raise ValueError(
                f"Counts with (n_states, n_actions, forgetting) = {settings(self)} and "
                f"{settings(other)} cannot be combined. Build both with the same settings."
            )

    def _per_pair(self, entries: np.ndarray) -> Tensor:
        totals = np.zeros(self.n_states * self.n_actions, dtype=entries.dtype)
        np.add.at(totals, self._columns(self._table.keys)[0], entries)
        return torch.from_numpy(totals.reshape(self.n_states, self.n_actions))

    def _sparse(self, pairs: np.ndarray, counts: np.ndarray, successors: np.ndarray) -> Tensor:
        return torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([*np.divmod(pairs, self.n_actions), successors])),
            torch.from_numpy(counts.copy()),
            (self.n_states, self.n_actions, self.n_states),
            device="cpu",
            check_invariants=False,
        ).coalesce()
