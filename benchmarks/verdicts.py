"""Is the verdict right? Warm up on outside environments, then play the plan in fresh episodes.

    python -m benchmarks.verdicts [--seeds 2] [--tasks Taxi ...]

A plan's score is 0 at the random policy's return and 1 at that of a solved task. The verdict is
right if it is "good" exactly where the score is at least 0.8.
"""

import argparse
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from benchmarks.harness import header, row
from voi_torch.wrappers import AggregateObservation
from voi_torch.wrappers.spaces import make_actions

GOOD_SCORE, LEAST_EPISODES, LEAST_STEPS = 0.8, 20, 15_000


def minigrid(name: str, whole_view: bool = False) -> gym.Env:
    from minigrid.wrappers import FullyObsWrapper

    env = gym.make(f"MiniGrid-{name}-v0")
    return FullyObsWrapper(env) if whole_view else env


def minatar(game: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 1000)


def harsh_taxi() -> gym.Env:
    return gym.wrappers.TransformReward(gym.make("Taxi-v4"), lambda x: -1e9 if x == -10 else x)


def cart_without_speeds() -> gym.Env:
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


def stock(name: str, **arguments):
    return partial(gym.make, name, **arguments)


SHORT, THREE = {"warmup_steps": 50_000}, {"action_bins": 3}
#: How to make each task, the return at which it counts as solved, and the wrapper's options.
TASKS = {
    "Taxi": (stock("Taxi-v4"), 7.9, {}),
    "Rainy Taxi": (stock("Taxi-v4", is_rainy=True), 4.0, {}),
    "FrozenLake": (stock("FrozenLake-v1"), 0.74, {}),
    "FrozenLake 8x8": (stock("FrozenLake8x8-v1"), 0.86, {}),
    "CliffWalking": (stock("CliffWalking-v1", max_episode_steps=200), -13, {}),
    "Slippery cliff": (stock("CliffWalkingSlippery-v1", max_episode_steps=200), -64, {}),
    "Blackjack": (stock("Blackjack-v1"), -0.045, {}),
    "CartPole": (stock("CartPole-v1"), 475, {}),
    "MountainCar": (stock("MountainCar-v0"), -110, {}),
    "Acrobot": (stock("Acrobot-v1"), -100, {}),
    "Pendulum": (stock("Pendulum-v1"), -150, THREE),
    "InvertedPendulum": (stock("InvertedPendulum-v5"), 950, {"action_bins": 5}),
    "Empty-8x8": (partial(minigrid, "Empty-8x8"), 0.95, {}),
    "DoorKey-5x5": (partial(minigrid, "DoorKey-5x5"), 0.96, {}),
    "LavaGapS5": (partial(minigrid, "LavaGapS5"), 0.94, {}),
    "DoorKey-5x5, whole view": (partial(minigrid, "DoorKey-5x5", True), 0.96, {}),
    "DoorKey-8x8": (partial(minigrid, "DoorKey-8x8"), 0.97, SHORT),
    "MemoryS7": (partial(minigrid, "MemoryS7"), 0.96, SHORT),
    "LunarLander": (stock("LunarLander-v3"), 200, {}),
    "MountainCarContinuous": (stock("MountainCarContinuous-v0"), 90, THREE),
    "Hopper": (stock("Hopper-v5"), 3800, THREE | SHORT),
    "HalfCheetah": (stock("HalfCheetah-v5"), 4800, {"action_bins": 2} | SHORT),
    "Reacher": (stock("Reacher-v5"), -3.75, THREE | SHORT),
    "Breakout": (partial(minatar, "breakout"), 10, SHORT),
    "SpaceInvaders": (partial(minatar, "space_invaders"), 50, SHORT),
    "CartPole, no speeds": (cart_without_speeds, 475, {}),
    "Taxi, 4 groups": (stock("Taxi-v4"), 7.9, {"max_groups": 4}),
    "Taxi, 1,000 steps": (stock("Taxi-v4"), 7.9, {"warmup_steps": 1000}),
    "Taxi, harsh penalty": (harsh_taxi, 7.9, {"action_masks": False}),
}


def mean_return(env: gym.Env, act, seed: int) -> float:
    """Play fresh episodes. ``act`` takes an observation and the legal actions' mask, if any."""
    returns, steps = [], 0
    while len(returns) < LEAST_EPISODES or steps < LEAST_STEPS:
        observation, info = env.reset(seed=1_000_000 * (seed + 1) + len(returns))
        total, ends = 0.0, [False]
        while not any(ends):
            observation, reward, *ends, info = env.step(act(observation, info.get("action_mask")))
            total, steps = total + reward, steps + 1
        returns.append(total)
    return float(np.mean(returns))


def judge(task: str, seed: int) -> tuple[list, bool, bool]:
    """Return a row, whether the verdict was right, and whether the plan was good."""
    make, solved, options = TASKS[task]
    env, started = AggregateObservation(make(), seed=seed, **options), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.reset(seed=seed)
    seconds, abstraction = time.perf_counter() - started, env.abstraction.eval()
    found = abstraction.diagnose()
    assert sum("warm-up" in str(warning.message) for warning in caught) == found.bad
    actions = make_actions(env.action_space, options.get("action_bins"))
    policy = abstraction.reduced_mdp().solve().policy.tolist()
    env.action_space.seed(seed)
    plan = mean_return(env, lambda group, _: actions.action(policy[group]), seed)
    chance = mean_return(env.env, lambda _, mask: env.action_space.sample(mask), seed)
    score = (plan - chance) / (solved - chance)
    figures = plan, chance, score, found.plan_return, found.predicted_return, found.promised_return
    cells = [task, seed, abstraction.steps, f"{seconds:.0f}", *(f"{x:.3g}" for x in figures)]
    return [*cells, found.verdict], found.good == (score >= GOOD_SCORE), score >= GOOD_SCORE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    args = parser.parse_args()
    torch.set_num_threads(1)

    names = "Plan", "Random", "Score", "Its own episodes", "Predicted", "Promised", "Verdict"
    header("Verdicts", "Task", "Seed", "Steps", "Seconds", *names, "Right")
    outcomes = []
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        for task in args.tasks:
            cells, *outcome = judge(task, seed)
            row([*cells, "yes" if outcome[0] else "no"])
            outcomes.append(outcome)
    right, good = np.sum(outcomes, axis=0)
    print(f"\nRight in {right} of {len(outcomes)} runs, of which {good} had a good plan.")


if __name__ == "__main__":
    main()
