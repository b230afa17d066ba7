"""How well the hidden states behind vectors and images are found, and how soon a lock is opened.

    python -m benchmarks.latent [--parts logged warm-up lock] [--tasks Rotated ...] [--seeds 10]

Each seed draws another shape. The baseline is k-means on the raw observations, told the true count.
"""

import argparse
import time
from contextlib import suppress

import gymnasium as gym
import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans

from benchmarks.harness import header, measure, row, spread
from voi_torch import StateAbstraction
from voi_torch.encoders import LearnedEncoder
from voi_torch.envs import CombinationLock, NineMazes, PeriodicTrack, Rotated, VisualGrid
from voi_torch.wrappers import AggregateObservation

#: The class, its options, the steps, the least share, and whether moves are deterministic.
TASKS = {
    "Nine mazes": (NineMazes, {}, 2500, 0.98, True),
    "Periodic track": (PeriodicTrack, {}, 2500, 0.98, True),
    "Visual grid": (VisualGrid, {"distractors": True}, 2500, 0.98, False),
    "Rotated": (Rotated, {"n_rewards": 0}, 10_000, 0.97, False),
    "RGB grid": (VisualGrid, {"distractors": True, "rgb": True}, 10_000, 0.97, False),
}
MAX_GROUPS, N_FRESH, N_GOALS = 128, 3000, 100


def make(task: str, seed: int) -> gym.Env:
    kind, options = TASKS[task][:2]
    return gym.make(f"voi_torch/{kind.__name__}-v0", **kind.draw_shape(seed), **options)


def random_steps(env: gym.Env, n_steps: int, seed: int) -> list[np.ndarray]:
    """Return the columns that ``learn`` takes, and then the hidden state that each step reached."""
    observation, steps = env.reset(seed=seed)[0], []
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=n_steps).tolist():
        after, reward, *ends, info = env.step(action)
        steps.append((observation, action, reward, after, *ends, info["hidden_state"]))
        observation = env.reset()[0] if any(ends) else after
    return [np.array(column) for column in zip(*steps, strict=True)]


def share_right(groups: np.ndarray, hidden: np.ndarray) -> float:
    """Return the share of observations whose group consists mostly of their hidden state."""
    table = np.zeros((groups.max() + 1, hidden.max() + 1))
    np.add.at(table, (groups, hidden), 1)
    return table.max(axis=1).sum() / len(hidden)


def goals_reached(env: gym.Env, abstraction: StateAbstraction, fresh: list) -> float:
    """Plan in the reduced MDP for the group of a fresh observation, and see if its state is met."""
    reached = 0
    for i in np.random.default_rng(0).choice(len(fresh[3]), N_GOALS).tolist():
        wanted = abstraction.labels == abstraction.assign(fresh[3][i]).argmax()
        policy = abstraction.reduced_mdp(rewards=wanted).solve(0.99).policy
        (observation, info), truncated = env.reset(seed=10_000 + i), False
        while info["hidden_state"] != fresh[6][i] and not truncated:
            action = policy[abstraction.assign(observation).argmax()].item()
            observation, _, _, truncated, info = env.step(action)
        reached += info["hidden_state"] == fresh[6][i]
    return reached / N_GOALS


def decode(task: str, seed: int, logged: bool) -> list[float]:
    """Return the share right, the groups for each state, goals, seconds, megabytes and k-means."""
    env, (_, _, n_steps, _, deterministic) = make(task, seed), TASKS[task]
    n_hidden, baseline = int(env.unwrapped.hidden.observation_space.n), np.nan
    fresh = random_steps(env, N_FRESH, seed + 10_000)
    if logged:
        steps, encoder = random_steps(env, n_steps, seed), LearnedEncoder(seed=seed)
        abstraction = StateAbstraction(
            encoder.n_states, env.action_space.n, MAX_GROUPS, encoder=encoder
        )
        timing = measure(lambda: abstraction.learn(*steps[:6]), budget=0)
        flat, other = (x.reshape(len(x), -1).astype(np.float32) for x in (steps[0], fresh[3]))
        cells = MiniBatchKMeans(n_hidden, random_state=seed).fit(flat)
        baseline = share_right(cells.predict(other), fresh[6])
    else:
        wrapped = AggregateObservation(env, MAX_GROUPS, warmup_steps=n_steps, seed=seed)
        abstraction, timing = wrapped.abstraction, measure(lambda: wrapped.reset(seed=seed), 0)
    share = share_right(abstraction.assign(fresh[3]).argmax(-1).numpy(), fresh[6])
    goals = goals_reached(env, abstraction, fresh) if deterministic else np.nan
    return [share, abstraction.n_groups / n_hidden, goals, *timing[:2], baseline]


class Done(Exception):
    pass


class Watched(gym.Wrapper):
    """Ends a warm-up when the lock has opened, or after ``limit`` episodes."""

    def __init__(self, env: gym.Env, lock: gym.Env, limit: int) -> None:
        super().__init__(env)
        self.lock, self.limit = lock, limit

    def reset(self, **options):
        if self.lock.opened_in or self.lock.episodes >= self.limit:
            raise Done
        return self.env.reset(**options)


def open_lock(n_levels: int, method: str, distractors: bool, seed: int) -> float:
    """Return the first episode that opened the lock during the default warm-up."""
    env, limit = CombinationLock(n_levels, 10, distractors, seed), 100 * n_levels
    watched = Watched(env.hidden if method == "true states" else env, env.hidden, limit)
    with suppress(Done):
        encoder = "kmeans" if method == "k-means" else None
        AggregateObservation(watched, encoder=encoder, seed=seed).reset(seed=seed)
    return env.hidden.opened_in or np.inf


def main() -> None:
    parts, methods = ("logged", "warm-up", "lock"), ("learned", "k-means", "true states")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--levels", nargs="+", type=int, default=[6, 20, 100])
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    columns = ("Share right", "Groups / states", "Goals", "Seconds", "More MB", "k-means")
    for part in (part for part in args.parts if part != "lock"):
        header(f"From {part} steps: median (least, most)", "Task", "Seeds on target", *columns)
        for task in args.tasks:
            runs = [decode(task, seed, part == "logged") for seed in seeds]
            met = sum(x[0] >= TASKS[task][3] and x[1] <= 1.2 and not x[2] < 0.98 for x in runs)
            row([task, met, *spread(runs, [3, 2, 2, 1, 0, 2])])
    if "lock" in args.parts:
        header(
            "Episodes until the lock opens", "Levels", "Method", "Plain", "Distractors", "Seconds"
        )
        for n_levels in args.levels:
            for method in args.methods:
                started = time.perf_counter()
                runs = [[open_lock(n_levels, method, d, s) for d in (False, True)] for s in seeds]
                seconds = (time.perf_counter() - started) / (2 * len(runs))
                row([n_levels, method, *spread(runs, [0, 0]), f"{seconds:.0f}"])


if __name__ == "__main__":
    main()
