"""Pool the counts of several processes, so that all of them emit the same ids."""

import hashlib
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from voi_torch.abstraction import StateAbstraction, raw
from voi_torch.encoders.batches import RawSteps, column_names

__all__ = ["CountPool"]

# Abstractions that were loaded behind their pool's back. Their counts would all look new.
_reloaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_NUMBERED_ON_SIGHT = (
    "This encoder numbers states as they appear, so one number would mean different states on "
    "each rank. Use FunctionEncoder(function, n_states) with a fixed numbering, or raise "
    "max_states until the whole space fits."
)


class CountPool:
    """Keeps one abstraction for each rank of a ``torch.distributed`` group in step.

    Every rank must build the pool, and later call :meth:`sync`, at the same point of its program.
    Build it before the first reset, and after loading any checkpoint: like
    ``DistributedDataParallel``, it starts all ranks from the first rank's state.

    Args:
        abstraction: This rank's abstraction, built with the same arguments as the others'.
        group: The process group, by default all ranks.
    """

    def __init__(self, abstraction: StateAbstraction, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "CountPool needs torch.distributed.init_process_group first. "
                "A single process needs no pool."
            )
        self.abstraction, self.group = abstraction, group
        abstraction.rank = dist.get_rank(group)
        self._leads = abstraction.rank == 0
        counts = abstraction.counts
        encoder: Any = abstraction.encoder
        settings = (counts.n_states, counts.n_actions, counts.forgetting, abstraction.n_ids)
        numbering = getattr(encoder, "plain", None) or encoder
        numbers_on_sight = numbering is not None and not (numbering.fixed or numbering.adaptive)
        digest = _digest(counts.state_dict()) if counts.steps else None
        ranks = self._from_all((settings, numbers_on_sight, digest))
        for rank, (their_settings, on_sight, their_digest) in enumerate(ranks):
            if their_settings != ranks[0][0]:
                raise ValueError(
                    f"Rank {rank} has (states, actions, forgetting, ids) = {their_settings}, but "
                    f"rank 0 has {ranks[0][0]}. Build every rank's abstraction alike."
                )
            if on_sight:
                raise ValueError(_NUMBERED_ON_SIGHT)
            if their_digest not in (None, ranks[0][2]):
                raise ValueError(
                    f"Rank {rank} already holds other counts than rank 0, and some may be in both. "
                    "Build the pool before the first reset or observe, and load a checkpoint "
                    "on rank 0, or the same one on every rank."
                )
        abstraction.register_load_state_dict_post_hook(_note_load)
        self._copy_leader()

    def sync(self) -> None:
        """Add up what each rank counted since the last call, refit if due, and share the result.

        Afterwards all ranks hold the same counts and ids. From the first call on, refits happen
        only here, on the first rank, whose hooks and logs see them.
        """
        abstraction = self.abstraction
        replaced = abstraction in _reloaded or abstraction.steps < self._shared.steps
        encoder: Any = abstraction.encoder
        cells = None if encoder is None else (encoder.fixed, _digest(encoder.state_dict()))
        ranks = self._from_all((abstraction.steps - self._shared.steps, cells, replaced))
        for rank, (steps, their_cells, replaced) in enumerate(ranks):
            if replaced:
                raise ValueError(
                    f"Rank {rank} loaded or cleared its abstraction after the pool was built, so "
                    "its new steps cannot be told from old ones. Build the pool after loading."
                )
            if steps and their_cells and (not their_cells[0] or their_cells != ranks[0][1]):
                raise ValueError(
                    f"Rank {rank} counted in cells that differ from rank 0's or may still move, so "
                    "the counts cannot be added. Warm up on rank 0 alone and sync before the "
                    "others reset, or give all ranks one fitted encoder."
                )
        fresh = abstraction.counts.since(self._shared)
        parts: list[Any] = [None] * len(ranks)
        dist.gather_object(
            None if self._leads else fresh.state_dict(),
            parts if self._leads else None,
            group=self.group,
            group_dst=0,
            weights_only=True,
        )
        try:
            if self._leads:
                for part in parts[1:]:
                    fresh.load_state_dict(part)
                    abstraction.counts.merge(fresh)
                abstraction.auto_refit = True
                abstraction.observe([], [], [], [])  # Refits if due, and heeds the guards.
        finally:
            # Even if the refit fails, the others must learn that their counts were taken.
            self._copy_leader()
            abstraction.auto_refit = not abstraction.steps  # A warm-up to come needs its refits.

    def learn(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any = None,
        truncated: Any = None,
    ) -> None:
        """Do ``StateAbstraction.learn`` on the steps of all ranks, and share the result.

        Each rank passes its own steps. The encoder is fitted once, on the first rank.
        """
        columns = (actions, rewards, next_observations, terminated, truncated)
        failure, mine = None, None
        try:
            mine = raw.read_raw_steps(self.abstraction, observations, *columns).on_host()
        except (TypeError, ValueError) as error:
            failure = error
        self._raise_everywhere(failure)
        self.sync()
        parts: list[Any] = [None] * dist.get_world_size(self.group)
        dist.gather_object(mine, parts if self._leads else None, group=self.group, group_dst=0)
        try:
            if self._leads:
                raw.learn(self.abstraction, RawSteps.joined(parts), column_names(observations))
        except (TypeError, ValueError) as error:
            failure = error
        self._copy_leader()
        self.abstraction.auto_refit = not self.abstraction.steps
        self._raise_everywhere(failure)

    def _raise_everywhere(self, failure: Exception | None) -> None:
        for rank, message in enumerate(self._from_all(failure and str(failure))):
            if message is not None:
                raise ValueError(f"On rank {rank}: {message}") from failure

    def _copy_leader(self) -> None:
        state = [self.abstraction.state_dict() if self._leads else None]
        dist.broadcast_object_list(state, group=self.group, group_src=0, weights_only=True)
        if not self._leads:
            self.abstraction.load_state_dict(state[0])  # type: ignore[arg-type]
        _reloaded.discard(self.abstraction)
        self._shared = self.abstraction.counts.copy()

    def _from_all(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values


def _note_load(module: nn.Module, _: Any) -> None:
    _reloaded.add(module)


def _digest(state: Any) -> bytes:
    """Return a fingerprint of the values in a nested ``state_dict``."""
    if isinstance(state, torch.Tensor):
        data = (
            state.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
            if state.numel()
            else b""
        )
    elif isinstance(state, dict):
        data = b"".join(_digest(key) + _digest(value) for key, value in state.items())
    else:
        data = repr(state).encode()
    return hashlib.blake2b(data).digest()
