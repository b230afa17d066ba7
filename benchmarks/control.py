"""Steps to a good policy, with and without the wrapper. About half an hour of one core.

    python -m benchmarks.control [--seeds 10] [--tasks Taxi ...] [--results FILE]

A policy's score is its exact discounted return, with 1 optimal and 0 the floor. A run succeeds at
the first of two checkpoints in a row that score 0.9. Checkpoints lie 20% apart, and every
environment step counts, those of the warm-up too.
"""

import argparse
import json
import math
import random
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.control_tasks import LOGGED_STEPS, TASKS
from voi_torch.abstraction import StateAbstraction
from voi_torch.envs import Scorer
from voi_torch.wrappers import AggregateObservation

CHECKPOINTS = [round(250 * 1.2**k) for k in range(47)]
TARGET, DISCOUNT, EPSILON = 0.9, 0.99, 0.3

Curve = Iterator[tuple[int, float, int]]


class QLearner:
    """An ε-greedy agent that knows nothing of refits."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        n, n_actions = int(env.observation_space.n), int(env.action_space.n)
        self.q, self.tries = ([[0.0] * n_actions for _ in range(n)] for _ in range(2))
        self.env, self.rng, self.state = env, random.Random(seed), env.reset(seed=seed)[0]

    def learn(self, n_steps: int) -> None:
        env, rng, q, tries, state = self.env, self.rng, self.q, self.tries, self.state
        for _ in range(n_steps):
            row = q[state]
            if rng.random() < EPSILON:
                action = rng.randrange(len(row))
            else:
                best = max(row)
                action = rng.choice([a for a, value in enumerate(row) if value == best])
            successor, reward, terminated, truncated, _ = env.step(action)
            target = reward + (0 if terminated else DISCOUNT * max(q[successor]))
            tries[state][action] += 1
            row[action] += (target - row[action]) / math.sqrt(tries[state][action])
            state = env.reset()[0] if terminated or truncated else successor
        self.state = state


def q_learning(env: gym.Env, seed: int, wrapped: bool, started: bool = False) -> Curve:
    """Yield steps, score and groups. A ``started`` agent begins with the reduced MDP's values."""
    score = Scorer(env)
    if wrapped:
        env = AggregateObservation(env, seed=seed, progress=False)
    agent = QLearner(env, seed)
    if started:
        agent.q = env.abstraction.reduced_mdp().solve(DISCOUNT).q_values.tolist()
    steps = env.abstraction.steps if wrapped else 0
    for checkpoint in (c for c in CHECKPOINTS if c > steps):
        agent.learn(checkpoint - steps)
        steps, policy = checkpoint, np.argmax(agent.q, axis=1)
        if wrapped:
            yield steps, score(policy[env.abstraction.labels]), env.abstraction.n_groups
        else:
            yield steps, score(policy), len(policy)


def planner(env: gym.Env, seed: int, **options) -> Curve:
    """Yield steps, score and groups of the planner, which explores by itself."""
    score = Scorer(env)
    env = AggregateObservation(env, seed=seed, warmup_steps=0, **options)
    abstraction, info = env.abstraction, env.reset(seed=seed)[1]
    for checkpoint in CHECKPOINTS:
        for _ in range(checkpoint - abstraction.steps):
            *_, terminated, truncated, info = env.step(abstraction.explore(info["ground_state"]))
            if terminated or truncated:
                info = env.reset()[1]
        yield checkpoint, score(abstraction.q_values().argmax(1)), abstraction.n_groups


METHODS = {
    "raw": partial(q_learning, wrapped=False),
    "wrapped": partial(q_learning, wrapped=True),
    "started": partial(q_learning, wrapped=True, started=True),
    "ungrouped": partial(planner, objective="compress"),
    "planner": planner,
}


def learn(task: str, method: str, seed: int) -> list[tuple[int, float, int]]:
    """Return a run's checkpoints, up to its success."""
    points = []
    for point in METHODS[method](TASKS[task](seed), seed):
        points.append(point)
        if steps_to_target(points) < math.inf:
            break
    return points


def steps_to_target(points: list) -> float:
    pairs = pairwise(points)
    return next((one[0] for one, two in pairs if min(one[1], two[1]) >= TARGET), math.inf)


def random_steps(env: gym.Env, n_steps: int, seed: int) -> list[np.ndarray]:
    """Return the columns of a random policy's steps."""
    state, steps = env.reset(seed=seed)[0], []
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=n_steps).tolist():
        successor, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, reward, successor, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else successor
    return [np.array(column) for column in zip(*steps, strict=True)]


def logged(task: str, seed: int) -> tuple[float, int, int]:
    """Return the score of the reduced model's policy, its groups, and the states acted in."""
    env = TASKS[task](seed)
    steps = random_steps(env, LOGGED_STEPS.get(task, 200_000), seed)
    abstraction = StateAbstraction(env.observation_space.n, env.action_space.n, seed=seed)
    abstraction.observe(*steps)
    return Scorer(env)(abstraction.policy()), abstraction.n_groups, len(np.unique(steps[0]))


def table_row(task: str, runs: dict[str, list]) -> str:
    steps = {method: [steps_to_target(run) for run in runs[method]] for method in METHODS}
    raw, wrapped, started, ungrouped, planned = map(statistics.median, steps.values())
    failed = sum(w == math.inf > r for r, w in zip(steps["raw"], steps["wrapped"], strict=True))
    groups = statistics.median(run[-1][2] for run in runs["wrapped"])
    score, n_groups, n_states = np.median(runs["logged"], axis=0)
    return (
        f"| {task} | {_thousands(raw)} | {_thousands(wrapped)} ({groups:.0f}) "
        f"| {_gain(raw, wrapped)} | {failed} | {_thousands(started)} | {_gain(raw, started)} "
        f"| {_thousands(ungrouped)} | {_thousands(planned)} "
        f"| {score:.3f} | {n_groups:.0f} of {n_states:,.0f} |"
    )


def _thousands(steps: float) -> str:
    return f"{steps / 1e3:.1f}" if steps < math.inf else f"> {CHECKPOINTS[-2] / 1e3:.0f}"


def _gain(slow: float, quick: float) -> str:
    return f"{slow / quick:.1f}" if slow < math.inf else f"> {CHECKPOINTS[-2] / quick:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--results", type=Path, help="keep runs in this file, and reuse them")
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}

    print(
        "| Task | Raw | Wrapped (groups) | Gain | Seeds failed | Started | Gain "
        "| Planner, no groups | Planner | Logged: score | Logged: groups |\n" + "|---" * 11 + "|"
    )
    for task in args.tasks:
        runs: dict[str, list] = {method: [] for method in (*METHODS, "logged")}
        for method, done in runs.items():
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                if (key := f"{task}/{method}/{seed}") not in results:
                    run = logged(task, seed) if method == "logged" else learn(task, method, seed)
                    results[key] = run
                done.append(results[key])
        if args.results:
            args.results.write_text(json.dumps(results))
        print(table_row(task, runs), flush=True)


if __name__ == "__main__":
    main()
