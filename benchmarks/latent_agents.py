"""Agents behind the learned encoder, beside the same agents without it.

    python -m benchmarks.latent_agents [--parts q-learning ppo outside] [--seeds 10]

Every environment step counts, those of the warm-up too.
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.control import QLearner
from benchmarks.harness import header, row, spread
from rl_examples.sb3_agents import N_ENVS, make_agent
from voi_torch.sb3 import VecAggregateObservation
from voi_torch.wrappers import AggregateObservation

GRID = "voi_torch/VisualGrid-v0"
Q_STEPS, PPO_LIMIT, OUTSIDE_STEPS = 6000, 300_000, 100_000
#: Allen et al. (2021) report 6.8 steps an episode where 4 are optimal.
SLACK = 1.7


def grid(seed: int, distractors: bool, true_states: bool) -> gym.Env:
    env = gym.make(GRID, distractors=distractors, layout_seed=seed)
    return gym.wrappers.TimeLimit(env.unwrapped.hidden, 100) if true_states else env


def q_learning(seed: int, method: str) -> float:
    """Return the greedy policy's steps an episode, after ``Q_STEPS`` steps in all."""
    env, used = grid(seed, False, method == "true states"), 0
    if method != "true states":
        options = {"encoder": "kmeans", "warmup_steps": 3000} if method == "k-means" else {}
        env = AggregateObservation(env, seed=seed, **options)
    agent = QLearner(env, seed)
    if method != "true states":
        used = env.abstraction.steps
    if method == "started":
        agent.q = env.abstraction.reduced_mdp().solve().q_values.tolist()
    if used > Q_STEPS:
        return np.inf
    agent.learn(Q_STEPS - used)
    env.frozen, steps = True, 0
    for episode in range(200):
        state, ends = env.reset(seed=10_000 + episode)[0], [False]
        while not any(ends):
            state, _, *ends, _ = env.step(int(np.argmax(agent.q[state])))
            steps += 1
    return steps / 200


def wrap_both(make, seed: int, wrapped: bool, **options):
    """Return environments for training and for evaluation, and the steps used so far."""
    train, test = (make_vec_env(make, N_ENVS, seed + offset) for offset in (0, 10_000))
    if not wrapped:
        return train, test, 0
    train = VecAggregateObservation(train, seed=seed, **options)
    train.reset()
    bins = options.get("action_bins")
    test = VecAggregateObservation(
        test, abstraction=train.abstraction, frozen=True, action_bins=bins
    )
    return train, test, train.abstraction.steps


def ppo_on_grid(seed: int, method: str) -> float:
    """Return the steps until episodes last at most ``SLACK`` times the optimum, twice in a row."""
    make = partial(grid, seed, True, method == "true states")
    mdp = make().unwrapped.mdp if method == "true states" else make().unwrapped.hidden.mdp
    best = float(mdp.initial @ mdp.solve(0.9999).values)
    train, test, used = wrap_both(make, seed, method == "wrapped")
    agent, passed = make_agent("PPO", train, seed), None
    while (steps := used + agent.num_timesteps) < PPO_LIMIT:
        good = evaluate_policy(agent, test, 32)[0] >= SLACK * best
        if good and passed:
            return passed
        passed = steps if good else None
        agent.learn(max(steps // 5, 1), reset_num_timesteps=False)
    return np.inf


def minigrid() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)


OUTSIDE = {
    "LunarLander-v3": (partial(gym.make, "LunarLander-v3"), {}),
    "Pendulum-v1": (partial(gym.make, "Pendulum-v1"), {"action_bins": 3}),
    "MiniGrid DoorKey-5x5": (minigrid, {}),
    "MinAtar Breakout": (breakout, {}),
}


def ppo_outside(task: str, seed: int, wrapped: bool) -> list[float]:
    """Return default PPO's mean return after ``OUTSIDE_STEPS`` steps in all, and the warm-up's."""
    make, options = OUTSIDE[task]
    train, test, used = wrap_both(make, seed, wrapped, warmup_steps=OUTSIDE_STEPS // 2, **options)
    agent = PPO("MlpPolicy", train, n_steps=256, batch_size=256, seed=seed, device="cpu")
    agent.learn(OUTSIDE_STEPS - used)
    return [evaluate_policy(agent, test, 24, deterministic=False)[0], used / 1000]


def main() -> None:
    parts = ("q-learning", "ppo", "outside")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tasks", nargs="+", choices=OUTSIDE, default=list(OUTSIDE))
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    if "q-learning" in args.parts:
        header(f"Steps an episode after {Q_STEPS:,} steps", "Q-learning on", "Median (least, most)")
        for method in ("wrapped", "started", "k-means", "true states"):
            row([method, *spread([[q_learning(seed, method)] for seed in seeds], [1])])
    if "ppo" in args.parts:
        header("Steps on the grid with distractors", "PPO on", "Median (least, most)", "Each seed")
        for method in ("wrapped", "true states", "images"):
            runs = [[ppo_on_grid(seed, method)] for seed in seeds]
            row([method, *spread(runs, [0]), np.ravel(runs).tolist()])
    if "outside" in args.parts:
        header(f"PPO after {OUTSIDE_STEPS:,} steps", "Task", "Raw", "Wrapped", "Warm-up, thousands")
        for task in args.tasks:
            runs = [ppo_outside(task, s, False)[:1] + ppo_outside(task, s, True) for s in seeds]
            row([task, *spread(runs, [2, 2, 0])])


if __name__ == "__main__":
    main()
