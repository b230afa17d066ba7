"""Recover the true transitions of a Gymnasium vector environment, in any autoreset mode."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from voi_torch.chains.states import to_numpy
from voi_torch.encoders.batches import detach, unstack
from voi_torch.wrappers.masks import masks_of, vector_mask_method
from voi_torch.wrappers.players import VectorStep

_NO_FINALS: Mapping[int, Any] = frozendict()


class EpisodeTracker:
    """Resets and steps a vector environment, and knows which of its steps are transitions.

    Attributes:
        masks: The action mask of each environment whose episode goes on.
    """

    def __init__(self, env: VectorEnv) -> None:
        if (mode := env.metadata.get("autoreset_mode")) is None:
            raise ValueError(
                f"{env} does not say how it restarts episodes, and a guess would miscount them. "
                "Set env.metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self.env = env
        self.mode = AutoresetMode(mode)
        self._next_step = self.mode is AutoresetMode.NEXT_STEP
        self._same_step = self.mode is AutoresetMode.SAME_STEP
        # The environments whose last step ended an episode, and which have not restarted.
        self.finished = np.zeros(env.num_envs, dtype=bool)
        self._observations: Any = None
        self.masks: Sequence[Any] | None = None
        self._doubtful: np.ndarray | None = None
        self._next_seed: int | None = None
        self._mask_method = vector_mask_method(env)

    def saved(self) -> dict[str, Any]:
        """Return where the episodes stand."""
        return {
            "finished": self.finished,
            "observations": self._observations,
            "masks": self.masks,
            "doubtful": self._doubtful,
            "next_seed": self._next_seed,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.finished, self._observations = saved["finished"], saved["observations"]
        self.masks, self._doubtful = saved.get("masks"), saved.get("doubtful")
        self._next_seed = saved.get("next_seed")

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let others seed the environments, without fixing the next unseeded reset."""
        generator = np.ravel([self.env.unwrapped.np_random])[0]
        seed = int(generator.integers(2**31))
        try:
            yield
        finally:
            self._next_seed = seed

    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, Any]:
        mask = options.get("reset_mask") if options else None  # The reset removes it.
        seed, self._next_seed = self._next_seed if seed is None else seed, None
        observations, info = self.env.reset(seed=seed, options=options)
        restarted = np.ones_like(self.finished)
        if mask is not None and not self._ignored(mask, observations):
            restarted = to_numpy(mask, "reset_mask").astype(bool)
        base = self.env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self._next_step:
            # Gymnasium 1.4 keeps the pending resets here, and so restarts them again.
            pending = self.finished if self._doubtful is None else self.finished | self._doubtful
            self._doubtful = pending
        self.finished = self.finished & ~restarted
        new, old = masks_of(info, self._mask_method), self.masks
        if old is not None and not restarted.all():
            new = [new and new[i] if fresh else old[i] for i, fresh in enumerate(restarted)]
        self._observations, self.masks = observations, self._going_on(new)
        return observations, info

    def step(self, actions: Any) -> tuple[VectorStep, Any]:
        """Return the step on the host, and the environment's own five results."""
        observations, rewards, terminated, truncated, info = results = self.env.step(actions)
        if type(rewards) is not np.ndarray:
            rewards, terminated, truncated = (to_numpy(x, "A step") for x in results[1:4])
        ended = np.logical_or(terminated, truncated)
        finals, real, idle = _NO_FINALS, None, self.finished
        if self._same_step:
            finals = {i: _final(info, i) for i in np.flatnonzero(ended).tolist()}
        else:
            self.finished = ended if self._next_step else ended | idle
            if self._doubtful is not None:
                idle, self._doubtful = idle | (self._doubtful & (rewards == 0) & ~ended), None
            real = ~idle if np.count_nonzero(idle) else None
        self._observations = observations
        self.masks = masks = self._going_on(masks_of(info, self._mask_method))
        return VectorStep(
            observations, rewards, terminated, truncated, finals, real, masks
        ), results

    def _going_on(self, masks: Sequence[Any] | None) -> Sequence[Any] | None:
        if masks is None or not np.count_nonzero(self.finished):
            return masks
        return [None if over else x for x, over in zip(masks, self.finished, strict=True)]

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

    def reset(self, seed: int | None) -> tuple[Any, Sequence[Any] | None]:
        return self._tracker.reset(seed, dict(self._options) or None)[0], self._tracker.masks

    def step(self, actions: Any) -> VectorStep:
        tracker = self._tracker
        step, _ = tracker.step(actions)
        if tracker.mode is not AutoresetMode.DISABLED or not tracker.finished.any():
            return step
        last = unstack(detach(step.observations))
        finals = {i: last[i] for i in np.flatnonzero(tracker.finished).tolist()}
        step = copy.deepcopy(step._replace(observations=None, finals=finals))  # Buffers get reused.
        observations, _ = tracker.reset(None, {**self._options, "reset_mask": tracker.finished})
        return step._replace(observations=observations, masks=tracker.masks)


def _final(info: Any, i: int) -> Any:
    listed = isinstance(info, list)
    if "final_obs" not in (info[i] if listed else info):
        raise ValueError(
            f"Environment {i} ended an episode in SAME_STEP mode, but info has no 'final_obs'. "
            "Check the environment's metadata['autoreset_mode']."
        )
    return info[i]["final_obs"] if listed else info["final_obs"][i]
