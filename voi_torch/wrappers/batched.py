"""Counting and mapping for wrappers of many environments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voi_torch.mdp.steps import MAX_REWARD, STEP, read_indices, read_steps
from voi_torch.wrappers.core import WrapperCore
from voi_torch.wrappers.masks import flat_mask
from voi_torch.wrappers.players import VectorStep

Departure = tuple[np.ndarray, np.ndarray]


class BatchedCore(WrapperCore):
    """Follows the ground state of every environment through the steps that a wrapper reports."""

    #: Where the next transitions start, or None if that is not known.
    _states: np.ndarray | None
    _masks: Sequence[Any] | None

    def _mask_of(self, i: int) -> np.ndarray:
        """Return which actions are legal now in one environment."""
        return flat_mask(None if self._masks is None else self._masks[i], self._actions.space)

    def _see_reset(
        self, observations: Any, masks: Sequence[Any] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what to emit for these observations, and their states."""
        states = self._encode_batch(observations)
        emitted = self._emit(states)  # This also checks what a user's encoder returned.
        if self._shows:
            self._abstraction.keep_examples(states, observations)
        if masks is not None and not self._frozen:
            knows = self._abstraction.counts.knows
            for state, mask in zip(states.tolist(), masks, strict=True):
                if not knows(state, mask):
                    self._restrict(state, mask)
        self._states, self._masks = states, masks
        return emitted, states

    def _before_step(self, actions: Any) -> Departure | None:
        """Return the states and actions to count, having refused a bad action."""
        states, departure = self._states, None
        if states is not None and not self._frozen and self._abstraction.training:
            departure = states, self._actions.indices(actions)
        self._states = None  # If the step fails, the next one must not start from here.
        return departure

    def _see_step(
        self, departure: Departure | None, step: VectorStep
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count a step. Return what to emit, its states, and the states that the step led to.

        The last two differ for an environment that ended its episode and has already restarted.
        """
        abstraction = self._abstraction
        emitted, states = self._see_reset(step.observations, step.masks)
        successors = states
        if step.finals:
            successors = states.copy()
            successors[list(step.finals)] = [self._encode(one) for one in step.finals.values()]
            read_indices(successors, "state", abstraction.n_states)
        if departure is not None:
            version = abstraction.version
            abstraction.record_steps(self._pack(*departure, successors, step))
            if abstraction.version != version:
                emitted = self._emit(states)
        return emitted, states, successors

    def _pack(
        self, states: np.ndarray, actions: np.ndarray, successors: np.ndarray, step: VectorStep
    ) -> np.ndarray:
        """Return the true transitions as ``read_steps`` would, without checking indices again."""
        batch = np.empty(len(states), STEP)
        batch["state"], batch["action"], batch["next_state"] = states, actions, successors
        batch["terminated"], batch["truncated"] = step.terminated, step.truncated
        batch["reward"] = step.rewards
        sizes = np.abs(batch["reward"])
        if not sizes.item(sizes.argmax()) < MAX_REWARD:  # argmax finds NaN, and beats max.
            limits = self._abstraction.n_states, self._abstraction.n_actions
            read_steps(states, actions, batch["reward"], successors, None, None, *limits)  # Raises.
        return batch if step.real is None else batch.compress(step.real)
