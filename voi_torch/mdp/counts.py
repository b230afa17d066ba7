"""Streaming, sparse counts of an MDP's transitions."""

import operator
import struct
import threading
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from voi_torch.chains.states import read_count
from voi_torch.mdp import steps as step_format
from voi_torch.mdp.experience import Experience, number_distinct
from voi_torch.mdp.ledger import TERMINATED, Ledger
from voi_torch.mdp.legality import Masks, read_mask
from voi_torch.mdp.saved import pack, unpack
from voi_torch.mdp.steps import MAX_REWARD, STEP_BYTES, pack_step, read_indices
from voi_torch.mdp.tabular import TabularMDP
from voi_torch.pickling import public

MAX_PAIRS = 2**51
_BUFFER_STEPS = 65_536
_FORGOTTEN = 1e-12
_SETTINGS = operator.attrgetter("n_states", "n_actions", "forgetting")

#: Pickles of formats 1 and 2 name this class.
_Table = namedtuple("_Table", ["keys", "counts", "sums", "steps"])


@public("voi_torch")
class TransitionCounts:
    """Exact counts of (state, action, next state), with rewards and terminations.

    Memory follows the distinct transitions seen, not ``n_states``. Steps are buffered and counted
    in batches, but everything that can be read is current. The result depends only on the order
    of the steps, not on how they were batched. Threads may share the counts.

    Args:
        n_states: The number of states, or an upper limit on it. With the actions it may make up
            to ``2**51`` pairs.
        n_actions: The number of actions. A Markov chain has one.
        forgetting: If given, each new step multiplies the weight of all earlier ones by this
            factor, so that models remember about ``1 / (1 - forgetting)`` steps. The integer
            counts never decay.

    Attributes:
        lock: Held by every change, and by whoever needs several calls to see the same counts.
        masks: The action masks seen.
    """

    masks: Masks
    _last_masks: dict[int, int]
    _ledger: Ledger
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
        self.lock = threading.RLock()
        self.clear()

    def __repr__(self) -> str:
        return (
            f"TransitionCounts(n_states={self.n_states}, n_actions={self.n_actions}, "
            f"steps={self.steps})"
        )

    def clear(self) -> None:
        """Forget every step and mask."""
        self._install(Ledger.empty(*_SETTINGS(self)), Masks(self.n_actions))

    @property
    def steps(self) -> int:
        """The number of transitions counted."""
        with self.lock:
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
        except struct.error, TypeError, ValueError, RuntimeError:
            valid = False
        if not valid:  # The general path accepts more types, and names what is wrong.
            return self.observe(
                [state], [action], [reward], [next_state], [terminated], [truncated]
            )
        with self.lock:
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
        with self.lock:
            if self.steps + len(batch) < self._next_flush:
                self._pending += batch.tobytes()
            else:
                self._replace(self.ledger.with_steps(batch))
            return self.steps

    def restrict(self, states: Any, masks: Any) -> None:
        """Say which actions are legal in a state, or in each of a batch: 1 for those, else 0."""
        if type(states) is int and type(masks) is np.ndarray:
            if not self.knows(states, masks):
                self.restrict([states], masks[None])
                self._last_masks[states] = hash(masks.tobytes())
            return
        states = read_indices(states, "state", self.n_states)
        masks = read_mask(masks, self.n_actions)
        if masks.shape[:-1] != states.shape:
            raise ValueError(
                f"The states have shape {states.shape}, but the masks {masks.shape}. "
                "Pass one mask for each state."
            )
        with self.lock:
            for state, mask in zip(states.flat, masks.reshape(-1, self.n_actions), strict=True):
                self.masks.note(int(state), mask)

    def knows(self, state: int, mask: Any) -> bool:
        """Say whether this is the state's last mask. It mostly is, and reading one is slow."""
        return type(mask) is np.ndarray and self._last_masks.get(state) == hash(mask.tobytes())

    def flush(self) -> None:
        """Count the buffered steps now. This never changes a result."""
        with self.lock:
            if self._pending:
                batch = np.frombuffer(bytes(self._pending), step_format.STEP)
                self._replace(self._ledger.with_steps(batch))

    @property
    def ledger(self) -> Ledger:
        """All steps so far. It stays the same object for as long as they do not change."""
        self.flush()
        return self._ledger

    def merge(self, other: TransitionCounts) -> Self:
        """Add the counts of ``other``, as if its steps came after these."""
        self._require_alike(other)
        other = other.copy()
        with self.lock:
            self._replace(self.ledger.merged(other.ledger))
            self.masks.merge(other.masks)
        return self

    def copy(self) -> Self:
        """Return an independent snapshot, which shares the steps until one of the two changes."""
        twin = type(self)(*_SETTINGS(self))
        twin.adopt(self)
        return twin

    def adopt(self, other: TransitionCounts) -> None:
        """Replace these counts by those of ``other``."""
        self._require_alike(other)
        with other.lock:
            contents = other.ledger, other.masks.copy()
        self._install(*contents)

    def since(self, earlier: TransitionCounts) -> Self:
        """Return what was counted after the snapshot ``earlier``, for others to :meth:`merge`."""
        self._require_alike(earlier)
        increment = self.copy()
        increment._replace(increment.ledger.since(earlier.ledger))
        return increment

    def renew(self, states: np.ndarray, actions: np.ndarray, n_steps: int) -> None:
        """Let models know these pairs only by the last ``n_steps`` steps. Integer counts stay."""
        with self.lock:
            self._replace(self.ledger.renewed(states * self.n_actions + actions, n_steps))

    def to_tensor(self) -> Tensor:
        """Return the counts as a sparse int64 tensor ``[n, A, n]``.

        A terminating step counts to its final observation.
        """
        ledger = self.ledger
        pairs, successors, _ = ledger.columns(ledger.keys)
        return torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([*np.divmod(pairs, self.n_actions), successors])),
            torch.from_numpy(ledger.counts.copy()),
            (self.n_states, self.n_actions, self.n_states),
            device="cpu",
            check_invariants=False,
        ).coalesce()

    def visits(self) -> Tensor:
        """Return how often each action was taken in each state, as dense int64 ``[n, A]``."""
        ledger = self.ledger
        return _per_pair(ledger, ledger.counts)

    def terminations(self) -> Tensor:
        """Return how often each pair ended the episode, as dense int64 ``[n, A]``."""
        ledger = self.ledger
        return _per_pair(ledger, ledger.counts * (ledger.columns(ledger.keys)[2] == TERMINATED))

    def mean_rewards(self) -> Tensor:
        """Return the mean reward of each pair, ``[n, A]``, with 0 for an untried one."""
        ledger = self.ledger
        weights, rewards = (_per_pair(ledger, sums) for sums in ledger.sums[:2])
        return rewards / weights.clamp(min=1e-300)

    def to_mdp(self, discount: float = 0.99) -> TabularMDP:
        """Return the empirical model over all ``n_states``.

        An untried action stays put and pays less than any reward seen. A state that was never
        left ends the episode with the value of an average step, at this ``discount``.
        """
        states, experience = self.experience()
        return experience.pooled(states, self.n_states).to_mdp(discount)

    def experience(self) -> tuple[np.ndarray, Experience]:
        """Return the states seen, in order, and the weighted steps between them, renumbered."""
        return self._experience(self.ledger)[:2]

    def split(self, n_steps: int) -> tuple[np.ndarray, Experience, Experience]:
        """Return :meth:`experience`, and its entries again with only the last steps' sums."""
        states, experience, kept = self._experience(ledger := self.ledger)
        return states, experience, replace(experience, sums=ledger.latest_sums(n_steps)[:, kept])

    def _experience(self, ledger: Ledger) -> tuple[np.ndarray, Experience, Any]:
        sums = ledger.present_sums
        weighty = sums[0] > _FORGOTTEN
        kept = np.s_[:] if weighty.all() else weighty
        # Steps that were dropped as stale still tell where episodes start.
        listed, used, steps = np.s_[:], kept, ledger.counts
        if self.forgetting is not None:
            listed, used, steps = kept, np.s_[:], sums[0, kept]
        pairs, successors, endings = ledger.columns(ledger.keys[listed])
        sources, actions = np.divmod(pairs, self.n_actions)
        states, places = number_distinct(np.concatenate([sources, successors]), self.n_states)
        sources, successors = places[: len(pairs)], places[len(pairs) :]
        # A visit that no step of the same episode led to is the start of an episode.
        arrivals = np.bincount(successors, steps * (endings == 0), len(states))
        starts = (np.bincount(sources, steps, len(states)) - arrivals).clip(min=0)
        entries = (sources * self.n_actions + actions, successors, endings == TERMINATED)
        pairs, successors, ended = (column[used] for column in entries)
        legal = self.masks.of(states)
        experience = Experience(
            self.n_actions, pairs, successors, ended, sums[:, kept], starts, legal
        )
        return states, experience, kept

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of everything, as tensors."""
        with self.lock:
            return pack(self.ledger.saved() | self.masks.saved())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replace these counts by saved ones, or raise a ``ValueError`` and change nothing."""
        if not state_dict.keys() & (added := _added_in_format_3(self.n_actions)):
            state_dict = added | dict(state_dict)
        ledger = self._ledger.loaded(state_dict)
        masked, masks = unpack(state_dict, masked=int, masks=int)
        self._install(ledger, Masks.load(masked, masks, self.n_actions))

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": _SETTINGS(self), "saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (table := state.get("_table")) is None:
            TransitionCounts.__init__(self, *state["settings"])
            self.load_state_dict(state["saved"])
        else:
            TransitionCounts.__init__(
                self, state["n_states"], state["n_actions"], state["forgetting"]
            )
            self._replace(replace(self._ledger, **table._asdict()))
            self._pending += state["_pending"]

    def _install(self, ledger: Ledger, masks: Masks) -> None:
        with self.lock:
            self._replace(ledger, masks=masks, _last_masks={})

    def _replace(self, ledger: Ledger, **more: Any) -> None:
        # One call swaps the ledger and empties the buffer, so that an interrupt can neither lose
        # a step nor count it twice.
        vars(self).update(
            _ledger=ledger,
            _pending=bytearray(),
            _counted=ledger.steps,
            _next_flush=ledger.steps + max(_BUFFER_STEPS, len(ledger.keys) // 2),
            **more,
        )

    def _require_alike(self, other: TransitionCounts) -> None:
        if _SETTINGS(self) != _SETTINGS(other):
            raise ValueError(
                f"Counts with (n_states, n_actions, forgetting) = {_SETTINGS(self)} and "
                f"{_SETTINGS(other)} cannot be combined. Build both with the same settings."
            )


def _per_pair(ledger: Ledger, entries: np.ndarray) -> Tensor:
    totals = np.zeros(ledger.n_states * ledger.n_actions, dtype=entries.dtype)
    np.add.at(totals, ledger.columns(ledger.keys)[0], entries)
    return torch.from_numpy(totals.reshape(ledger.n_states, ledger.n_actions))


def _added_in_format_3(n_actions: int) -> dict[str, Tensor]:
    return pack({"latest": np.zeros(0, np.int64), "paid": np.zeros(0), **Masks(n_actions).saved()})
