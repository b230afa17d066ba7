"""Recover the true transitions of a Gymnasium vector environment, in any autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from voi_torch.encoders.batches import detach, unstack
from voi_torch.wrappers.warmup import VectorStep

_NO_FINALS: dict[int, Any] = {}


class EpisodeTracker:
    """Resets and steps a vector environment, and knows which of its steps are transitions."""

    def __init__(self, env: VectorEnv) -> None:
        if "autoreset_mode" not in env.metadata:
            raise ValueError(
                f"{env} does not say how it restarts episodes, and a guess would miscount them. "
                "Set env.metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self.env = env
        self.mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._next_step = self.mode is AutoresetMode.NEXT_STEP
        self._same_step = self.mode is AutoresetMode.SAME_STEP
        # The environments whose last step ended an episode, and which have not restarted.
        self.finished = np.zeros(env.num_envs, dtype=bool)
        self._observations: Any = None

    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        mask = options.get("reset_mask") if options else None  # The reset removes it.
        observations, info = self.env.reset(seed=seed, options=options)
        base = self.env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self._next_step:
            pass  # Gymnasium 1.4 keeps the pending resets here: the next step restarts them again.
        elif mask is None or self._ignored(mask, observations):
            self.finished = np.zeros_like(self.finished)
        else:
            self.finished = self.finished & ~np.asarray(mask, dtype=bool)
        self._observations = observations
        return observations, info

    def step(self, actions: Any) -> tuple[VectorStep, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        ended = np.logical_or(terminated, truncated)
        self._observations = observations
        if self._same_step:
            finals = {i: _final(info, i) for i in np.flatnonzero(ended).tolist()}
            return VectorStep(observations, rewards, terminated, truncated, finals), info
        finished = self.finished
        self.finished = ended if self._next_step else ended | finished
        real = ~finished if np.count_nonzero(finished) else None
        return VectorStep(observations, rewards, terminated, truncated, _NO_FINALS, real), info

    def _ignored(self, mask: Any, observations: Any) -> bool:
        """Return whether a native environment restarted all its members despite the mask."""
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return False
        if self._observations is None:
            return True
        before, after = unstack(self._observations), unstack(observations)
        spared = np.flatnonzero(np.logical_not(mask)).tolist()
        return not all(data_equivalence(before[i], after[i], exact=True) for i in spared)


class WarmupSource:
    """Presents a tracked environment to the warm-up as one that restarts on its own."""

    def __init__(self, tracker: EpisodeTracker, options: dict[str, Any] | None) -> None:
        self._tracker = tracker
        self._options = {key: item for key, item in (options or {}).items() if key != "reset_mask"}

    def reset(self, seed: int | None) -> Any:
        return self._tracker.reset(seed, dict(self._options) or None)[0]

    def step(self, actions: Any) -> VectorStep:
        tracker = self._tracker
        step, _ = tracker.step(actions)
        if tracker.mode is not AutoresetMode.DISABLED or not tracker.finished.any():
            return step
        last = unstack(detach(step.observations))
        finals = {i: last[i] for i in np.flatnonzero(tracker.finished).tolist()}
        step = detach(step._replace(observations=None, finals=finals))  # Buffers get reused.
        observations, _ = tracker.reset(None, {**self._options, "reset_mask": tracker.finished})
        return step._replace(observations=observations)


def _final(info: dict[str, Any], i: int) -> Any:
    if "final_obs" not in info:
        raise ValueError(
            f"Environment {i} ended an episode in SAME_STEP mode, but info has no 'final_obs'. "
            "Check the environment's metadata['autoreset_mode']."
        )
    return info["final_obs"][i]
