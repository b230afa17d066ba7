"""Counting and mapping for wrappers of many environments."""

from typing import Any

import numpy as np

from voi_torch.wrappers.core import WrapperCore
from voi_torch.wrappers.warmup import VectorStep


class BatchedCore(WrapperCore):
    """Follows the ground state of every environment through the steps that a wrapper reports."""

    # Where the next transitions start, or None if that is not known.
    _states: np.ndarray | None = None

    def _see_reset(self, observations: Any) -> np.ndarray:
        self._states = self._encode_batch(observations)
        return self._states

    def _before_step(self, actions: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the states and actions to count, having refused a bad action."""
        states, departure = self._states, None
        if states is not None and not self._frozen and self._abstraction.training:
            departure = states, self._actions.indices(actions)
        self._states = None  # If the step fails, the next one must not start from here.
        return departure

    def _see_step(
        self, departure: tuple[np.ndarray, np.ndarray] | None, step: VectorStep
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count a step. Return the states that come next, and the states that it led to.

        The two differ for an environment that ended its episode and has already restarted.
        """
        successors = states = self._encode_batch(step.observations)
        if step.finals:
            successors = states.copy()
            for i, final in step.finals.items():
                successors[i] = self._encode(final)
        self._states = states
        if departure is not None:
            columns = (*departure, step.rewards, successors, step.terminated, step.truncated)
            if step.real is None:
                self._abstraction.record_batch(*columns)
            else:
                real = step.real
                self._abstraction.record_batch(*[column[real] for column in columns])
        return states, successors
