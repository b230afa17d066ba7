"""Whether the reduced MDP is a true model, whether it serves new goals, and the deep lock.

python -m benchmarks.models [--seeds 10] [--parts values goals lock] [--tasks Taxi ...]
"""

import argparse

import gymnasium as gym
import numpy as np
import torch

from benchmarks.control import DISCOUNT, QLearner
from benchmarks.control_tasks import TASKS
from benchmarks.harness import header, row, spread
from voi_torch import TabularMDP
from voi_torch.envs import AddDistractor, Lock, Maze, Scorer, ground_mdp
from voi_torch.wrappers import AggregateObservation

STEPS = 100_000


def value_error(values: torch.Tensor, truth: torch.Tensor, visits: torch.Tensor) -> float:
    """Return the deviation of the error over that of the true values, both weighted by visits."""
    error, spread = (np.cov(x, aweights=visits, ddof=0) for x in (values - truth, truth))
    return float(np.sqrt(error / spread))


def model_quality(task: str, seed: int) -> list[float]:
    """Return the groups, then the value error and the score of the reduced and the full model."""
    env = TASKS[task](seed)
    wrapped = AggregateObservation(env, seed=seed, progress=False)
    abstraction = wrapped.abstraction
    QLearner(wrapped, seed).learn(STEPS - abstraction.steps)
    labels, visits = abstraction.labels, abstraction.counts.visits().sum(1)
    reduced = abstraction.reduced_mdp().solve(DISCOUNT)
    full = abstraction.counts.to_mdp(DISCOUNT).solve(DISCOUNT)
    truth, score = ground_mdp(env).solve(DISCOUNT).values, Scorer(env)
    errors = [value_error(x, truth, visits) for x in (reduced.values[labels], full.values)]
    return [abstraction.n_groups, *errors, score(reduced.policy[labels]), score(full.policy)]


def new_goals(seed: int, n_goals: int = 3) -> list[float]:
    """Return the scores of plans to reach and keep random cells, after the default warm-up."""
    maze = Maze(**Maze.draw_shape(seed))
    env = AddDistractor(gym.wrappers.TimeLimit(maze, 200), 40)
    wrapped = AggregateObservation(env, objective="dynamics", seed=seed, progress=False)
    wrapped.reset(seed=seed)
    abstraction, scores = wrapped.abstraction, []
    cells = torch.arange(abstraction.n_states) // env.n_symbols
    for goal in np.random.default_rng(seed).permutation(len(maze.cells) - 1)[:n_goals].tolist():
        plan = abstraction.reduced_mdp(rewards=cells == goal).solve(DISCOUNT).policy
        choices = torch.eye(4, dtype=torch.float64)[plan[abstraction.labels]]
        rewards = torch.zeros_like(maze.mdp.rewards).index_fill_(0, torch.tensor(goal), 1)
        truth = TabularMDP(maze.mdp.transitions, rewards, maze.mdp.terminations, maze.mdp.initial)
        policies = choices.view(-1, env.n_symbols, 4).mean(1), torch.full_like(rewards, 0.25)
        earned, floor = (truth.initial @ truth.evaluate(p, DISCOUNT) for p in policies)
        best = truth.initial @ truth.solve(DISCOUNT).values
        scores.append(float((earned - floor) / (best - floor)))
    return [abstraction.steps, min(scores)]


def lock(seed: int) -> list[float]:
    """Return the episodes until the 100-level lock first opens, and until the warm-up ends."""
    env = Lock(100, layout_seed=seed)
    AggregateObservation(env, seed=seed, progress=False).reset(seed=seed)
    return [env.opened_in or np.inf, env.episodes]


def main() -> None:
    parts = ("values", "goals", "lock")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    if "values" in args.parts:
        columns = ("Groups", "Value error", "Ungrouped", "Score", "Ungrouped")
        header(f"After {STEPS:,} steps: median (least, most)", "Task", *columns)
        for task in args.tasks:
            row([task, *spread([model_quality(task, seed) for seed in seeds], [0, 2, 2, 2, 2])])
    if "goals" in args.parts:
        header("Three new goals in a noisy maze", "Warm-up steps", "Worst score")
        row(spread([new_goals(seed) for seed in seeds], [0, 3]))
    if "lock" in args.parts:
        header("Episodes in the 100-level lock", "First opened", "Warm-up ends")
        row(spread([lock(seed) for seed in seeds], [0, 0]))


if __name__ == "__main__":
    main()
