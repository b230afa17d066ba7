"""Collect experience, aggregate, solve, and play."""

import inspect
import itertools
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm.auto import trange

import voi_torch.envs  # noqa: F401  Registers the package's environments.
from voi_torch import checkpoint
from voi_torch.cli.settings import Settings
from voi_torch.wrappers import AggregateObservation
from voi_torch.wrappers.masks import mask_method, mask_of
from voi_torch.wrappers.spaces import Actions, make_actions

CHECKPOINT = "abstraction.pt"
_DEFAULT_TIME_LIMIT = 1000


def run(settings: Settings) -> str:
    """Do the job, and return its report."""
    with closing(_make_env(settings)) as env:
        actions = make_actions(env.action_space, settings.action_bins, seed=settings.seed)
        logdir = None if settings.logdir is None else _unused_folder(settings.logdir)
        wrapped = AggregateObservation(
            env,
            settings.max_groups,
            encoder=settings.encoder,
            action_bins=settings.action_bins,
            max_states=settings.max_states,
            objective=settings.objective,
            discount=settings.discount,
            seed=settings.seed,
            logdir=logdir,
        )
        with closing(wrapped):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The warm-up ended")  # The report says why.
                wrapped.warm_up(settings.steps)
            abstraction = wrapped.abstraction.eval()
            if not (diagnosis := abstraction.diagnose()).episodes:
                diagnosis = wrapped.check_plan()
            if logdir is not None:
                checkpoint.save(abstraction, logdir / CHECKPOINT)

            encoder: Any = abstraction.encoder
            reduced = abstraction.reduced_mdp().solve(settings.discount).q_values.numpy()
            unreduced = cache(lambda state: abstraction.q_values(state).numpy())
            rng = np.random.default_rng(settings.seed)
            preferences: dict[str, Callable[[Any], np.ndarray]] = {
                "reduced model": lambda x: reduced[abstraction.id_of(encoder.encode(x))],
                "unreduced model": lambda x: unreduced(encoder.encode(x)),
                "random policy": lambda _: rng.random(actions.n_actions),
            }
            returns = {
                name: _play(env, name, prefer, actions, settings)
                for name, prefer in preferences.items()
            }

    lines = [
        f"environment  {settings.env_id}",
        f"steps        {abstraction.steps}",
        f"states       {len(abstraction.counts.experience()[0])} seen",
        f"groups       {abstraction.n_groups}",
        "",
        f"mean return over {settings.episodes} episodes (standard error)",
        *(_summary(name, values) for name, values in returns.items()),
        "",
        str(diagnosis),
    ]
    if logdir is not None:
        lines += ["", f"logs         {logdir}", f"checkpoint   {logdir / CHECKPOINT}"]
    return "\n".join(lines)


def _make_env(settings: Settings) -> gym.Env:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*out of date")  # The error says so too.
            env = gym.make(settings.env_id, settings.max_episode_steps, **settings.env_kwargs)
    except Exception as error:  # An environment's constructor may raise anything.
        given = f" with {settings.env_kwargs}" if settings.env_kwargs else ""
        cause = str(error) if isinstance(error, gym.error.Error) else repr(error)
        raise ValueError(f"Cannot make {settings.env_id}{given}. {cause}") from error
    for name, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        # Any text is true, so an environment would silently take "false" as true.
        value = settings.env_kwargs.get(name)
        if isinstance(value, str) and isinstance(parameter.default, int | float):
            env.close()
            raise ValueError(
                f"{name} is the text {value!r}, but {settings.env_id} expects a value such as "
                f"{str(parameter.default).lower()}, without quotes."
            )
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, _DEFAULT_TIME_LIMIT)
    return env


def _unused_folder(logdir: Path) -> Path:
    """Return ``logdir`` or, if it holds an earlier run, a new folder inside it."""
    logdir = logdir.expanduser()
    folders = itertools.chain([logdir], (logdir / f"run-{i}" for i in itertools.count(2)))
    return next(folder for folder in folders if not (folder / CHECKPOINT).exists())


def _play(
    env: gym.Env,
    name: str,
    prefer: Callable[[Any], np.ndarray],
    actions: Actions,
    settings: Settings,
) -> np.ndarray:
    """Return the undiscounted return of each episode. Every policy gets the same seeds.

    Args:
        prefer: Scores the actions for an observation. The best legal one is taken.
    """
    method = mask_method(env)
    returns = np.zeros(settings.episodes)
    for episode in trange(settings.episodes, desc=name, unit="episode", leave=False, disable=None):
        observation, info = env.reset(seed=settings.seed + 1 + episode)
        ended = False
        while not ended:
            scores, mask = prefer(observation), mask_of(info, method)
            if (legal := actions.mask(mask)) is not None:
                scores = np.where(legal, scores, -np.inf)
            action = actions.action(int(scores.argmax()), mask)
            observation, reward, terminated, truncated, info = env.step(action)
            returns[episode] += float(reward)
            ended = terminated or truncated
    return returns


def _summary(name: str, returns: np.ndarray) -> str:
    error = f"{returns.std(ddof=1) / np.sqrt(len(returns)):.2f}" if len(returns) > 1 else "unknown"
    return f"  {name:<16}{returns.mean():>10.2f}  ({error})"
