"""PPO on the raw observation, and on that with the group beside it, at equal agent steps.

python -m benchmarks.keep_observation [--seeds 5] [--tasks LunarLander-v3]
"""

import argparse
import warnings
from functools import partial

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import header, row
from voi_torch.sb3 import VecAggregateObservation

N_ENVS = 8


def door_key() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")))


TASKS = {
    "LunarLander-v3": (partial(gym.make, "LunarLander-v3"), 200_000),
    "MiniGrid DoorKey-5x5": (door_key, 100_000),
}


def final_return(task: str, seed: int, wrapped: bool) -> float:
    make, steps = TASKS[task]
    train, test = (make_vec_env(make, N_ENVS, seed + offset) for offset in (0, 10_000))
    if wrapped:
        train = VecAggregateObservation(train, keep_observation=True, seed=seed)
        test = VecAggregateObservation(
            test, keep_observation=True, abstraction=train.abstraction, frozen=True
        )
    policy = "MultiInputPolicy" if wrapped else "MlpPolicy"
    agent = PPO(policy, train, n_steps=256, batch_size=256, seed=seed, device="cpu")
    return evaluate_policy(agent.learn(steps), test, 32, deterministic=False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The warm-up")

    header("PPO's final return", "Task", "Seed", "Raw", "With the group")
    for task in args.tasks:
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            row([task, seed, *(f"{final_return(task, seed, kept):.2f}" for kept in (False, True))])


if __name__ == "__main__":
    main()
