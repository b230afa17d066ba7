"""The callback that logs, checkpoints, and keeps evaluation in step with training."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from voi_torch import checkpoint
from voi_torch.abstraction import StateAbstraction
from voi_torch.chains.states import read_count
from voi_torch.wrappers.core import WrapperCore
from voi_torch.wrappers.single import find_wrapper


class AggregationCallback(BaseCallback):
    """Log each refit to the agent's logger, save the groups, and share them with evaluation.

    Args:
        eval_env: A wrapped environment to freeze and give the training groups, now and after every
            refit. That of an ``EvalCallback`` passed to the same ``learn`` is found without this.
        save_path: A folder. ``abstraction.pt`` is written there when training ends.
        save_freq: Also write ``abstraction_N_steps.pt`` every this many calls. With the same
            value as a ``CheckpointCallback``, each saved model has its groups.
    """

    def __init__(
        self,
        eval_env: Any = None,
        save_path: str | os.PathLike[str] | None = None,
        save_freq: int | None = None,
    ) -> None:
        super().__init__()
        if save_freq is not None and save_path is None:
            raise ValueError("save_freq needs save_path, the folder for the checkpoints.")
        self.eval_env = eval_env
        self.save_path = None if save_path is None else Path(save_path)
        self.save_freq = None if save_freq is None else read_count(save_freq, "save_freq", least=1)
        self._hook: Any = None

    @property
    def abstraction(self) -> StateAbstraction:
        """The training environment's abstraction."""
        return _wrappers(self.training_env, "training")[0].abstraction

    def _on_training_start(self) -> None:
        abstraction = self.abstraction
        if self.save_path is not None:
            self.save_path.mkdir(parents=True, exist_ok=True)  # Fail now, not after training.
        training = _wrappers(self.training_env, "training")
        for env in (self.eval_env, *_evaluation_envs(self.locals.get("callback"))):
            for wrapper in [] if env is None else _wrappers(env, "evaluation"):
                if wrapper not in training:
                    wrapper._follow(training[0])
        self._stop_logging()
        self._hook = abstraction.register_refit_hook(self._log)
        self.logger.record("aggregation/n_groups", abstraction.n_groups)

    def _on_step(self) -> bool:
        if self.save_freq is not None and self.n_calls % self.save_freq == 0:
            self._save(f"abstraction_{self.num_timesteps}_steps.pt")
        return True

    def _on_training_end(self) -> None:
        self._stop_logging()
        self._save("abstraction.pt")

    def _log(self, report: Any) -> None:
        for name, value in report.metrics.items():
            self.logger.record(f"aggregation/{name}", value)
        diagnosis = self.abstraction.diagnose()
        for name, value in {**diagnosis.figures, "verdict": str(diagnosis.verdict)}.items():
            self.logger.record(f"diagnosis/{name}", value)

    def _stop_logging(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _save(self, name: str) -> None:
        if self.save_path is not None:
            checkpoint.save(self.abstraction, self.save_path / name)


def _wrappers(env: Any, role: str) -> list[WrapperCore]:
    """Return the aggregating wrapper around a ``VecEnv``, or those inside it."""
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, WrapperCore):
            return [env]
        env = env.venv
    found = [find_wrapper(one) for one in getattr(env, "envs", [env])]
    if None in found:
        raise ValueError(
            f"The {role} environment does not aggregate its observations. "
            "Wrap it in voi_torch.sb3.VecAggregateObservation."
        )
    return list(filter(None, found))


def _evaluation_envs(callback: Any) -> Iterator[Any]:
    yield getattr(callback, "eval_env", None)
    for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
        if child is not None:
            yield from _evaluation_envs(child)
