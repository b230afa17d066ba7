"""Small environments with known models. Importing this registers them under ``voi_torch/``."""

import multiprocessing

import gymnasium as gym

from voi_torch.envs.block import BlockMDP
from voi_torch.envs.distractor import AddDistractor, AddNoise
from voi_torch.envs.lock import CombinationLock, Lock
from voi_torch.envs.maze import FourRooms, GridWorld, Maze
from voi_torch.envs.observed import Rotated
from voi_torch.envs.panels import NineMazes, PeriodicTrack, VisualGrid
from voi_torch.envs.scoring import Scorer, ground_mdp
from voi_torch.envs.tabular import TabularEnv

__all__ = [
    "AddDistractor",
    "AddNoise",
    "BlockMDP",
    "CombinationLock",
    "FourRooms",
    "GridWorld",
    "Lock",
    "Maze",
    "NineMazes",
    "PeriodicTrack",
    "Rotated",
    "Scorer",
    "TabularEnv",
    "VisualGrid",
    "ground_mdp",
]

# Workers of a vector environment start from a fork server, which has not seen these ids.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["__main__", __name__])

gym.register("voi_torch/BlockMDP-v0", "voi_torch.envs:BlockMDP", max_episode_steps=100)
gym.register(
    "voi_torch/NoisyBlockMDP-v0",
    "voi_torch.envs:BlockMDP",
    max_episode_steps=100,
    kwargs={"n_hidden": 20, "n_actions": 6, "n_emissions": 150, "reward_noise": 0.5},
)
gym.register("voi_torch/FourRooms-v0", "voi_torch.envs:FourRooms", max_episode_steps=500)
gym.register("voi_torch/Maze-v0", "voi_torch.envs:Maze", max_episode_steps=200)
gym.register(
    "voi_torch/NoisyMaze-v0", "voi_torch.envs.distractor:distracted_maze", max_episode_steps=200
)
gym.register(
    "voi_torch/DriftingMaze-v0",
    "voi_torch.envs.distractor:distracted_maze",
    max_episode_steps=200,
    kwargs={"drift": 0.1},
)
gym.register("voi_torch/Tabular-v0", "voi_torch.envs:TabularEnv", max_episode_steps=1000)
gym.register("voi_torch/NineMazes-v0", "voi_torch.envs:NineMazes", max_episode_steps=200)
gym.register("voi_torch/PeriodicTrack-v0", "voi_torch.envs:PeriodicTrack", max_episode_steps=200)
gym.register("voi_torch/VisualGrid-v0", "voi_torch.envs:VisualGrid", max_episode_steps=100)
gym.register("voi_torch/Rotated-v0", "voi_torch.envs:Rotated", max_episode_steps=100)
gym.register("voi_torch/CombinationLock-v0", "voi_torch.envs:CombinationLock")
