"""Keep the ids in an off-policy agent's replay buffer equal to the current ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecMonitor

from voi_torch.wrappers import callers

# Kept on the buffer itself, so that save_replay_buffer and load_replay_buffer carry it along.
_GROUND_STATES = "voi_ground_states"
_LAST_ROW = "voi_last_row"
_ROWS_AT_ONCE = 16_384


class ReplayRelabeller:
    """Notes the ground states behind each buffer entry, and rewrites the entries after a refit."""

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self._model = model
        self._buffer: Any = None
        self._version = -1

    @classmethod
    def of_caller(cls, env: VecEnv) -> "ReplayRelabeller | None":
        """Return one for the agent that is calling ``env``, if it stores what ``env`` emits."""
        model = callers.calling_agent()
        if not isinstance(model, OffPolicyAlgorithm):
            return None
        outer = model.env
        while isinstance(outer, VecMonitor | VecCheckNan):
            outer = outer.venv
        return cls(model) if outer is env else None

    def covers(self, buffer: Any) -> bool:
        """Return whether the ground states of all entries in ``buffer`` are known."""
        own: bool = buffer is self._model.replay_buffer
        return (
            own
            and type(buffer) in (ReplayBuffer, NStepReplayBuffer)
            and not buffer.optimize_memory_usage
            and (buffer.size() == 0 or _has_only_noted_rows(buffer))
        )

    def follow(
        self,
        states: np.ndarray,
        successors: np.ndarray,
        version: int,
        emit: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """Note the step that the agent is about to store, and catch up with any refit."""
        buffer: Any = self._model.replay_buffer
        if not self.covers(buffer):
            vars(buffer).pop(_LAST_ROW, None)
            return
        if not hasattr(buffer, _GROUND_STATES):
            shape = (2, buffer.buffer_size, buffer.n_envs)
            setattr(buffer, _GROUND_STATES, np.zeros(shape, dtype=np.int64))
        ground = getattr(buffer, _GROUND_STATES)
        if version != self._version or buffer is not self._buffer:
            for stored, known in zip(
                (buffer.observations, buffer.next_observations), ground, strict=True
            ):
                for start in range(0, buffer.size(), _ROWS_AT_ONCE):
                    rows = slice(start, min(start + _ROWS_AT_ONCE, buffer.size()))
                    stored[rows] = emit(known[rows].ravel()).reshape(stored[rows].shape)
            self._version, self._buffer = version, buffer
        # The agent stores the observation it acted on, which was emitted before this step.
        self._model._last_obs = emit(states)
        ground[:, buffer.pos] = states, successors
        setattr(buffer, _LAST_ROW, buffer.pos)


def _has_only_noted_rows(buffer: Any) -> bool:
    """Return false if entries came from elsewhere, such as demonstrations that a user added."""
    last = getattr(buffer, _LAST_ROW, None)
    return last is not None and (buffer.pos - last) % buffer.buffer_size <= 1
