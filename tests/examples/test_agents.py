from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.marks import expects_untrusted_groups
from voi_torch.config import parse_settings
from voi_torch.envs import Maze, Scorer

ROOT = Path(__file__).parents[2]
MAZE = "--env-id voi_torch/Maze-v0"


def load(name, flags):
    script = vars(import_module(f"rl_examples.{name}"))
    config = str(ROOT / "configs" / "examples" / f"{name}.toml")
    return script, parse_settings(script["Args"], ["--config", config, *flags.split()])


def run(name, flags):
    script, args = load(name, flags)
    return script["main"](args)


def test_q_learning_is_ahead_behind_the_wrapper():
    curves = run("q_learning", "--steps 25000")

    assert curves["wrapped"][-1] > max(0.8, curves["raw"][-1])


def test_planning_finds_good_policies():
    script, args = load("planning", f"{MAZE} --steps 4000 --model-steps 10000")
    maze = Maze(3, slip=0)

    assert script["main"](args)["reduced MDP, solved"] > 0.9
    assert Scorer(maze)(script["train_inside"](maze.mdp, args)) > 0.99


def test_offline_reads_a_file(tmp_path):
    script, args = load("offline", f"{MAZE} --steps 10000")
    args.data = tmp_path / "steps.npz"
    np.savez(args.data, **script["log_random_steps"](gym.make(args.env_id), args))

    assert script["main"](args) > 0.9


@expects_untrusted_groups
def test_mountain_car_reaches_the_flag():
    assert run("mountain_car", "--steps 40000 --episodes 5") > -200


def test_dqn_learns():
    assert run("dqn", f"{MAZE} --steps 7000 --warmup-steps 3000") > 0.5


@expects_untrusted_groups
def test_images_are_decoded_and_drawn(tmp_path):
    script = vars(import_module("rl_examples.images"))

    assert script["main"](script["Args"](picture=tmp_path / "mazes.png")) > 0.98
    assert (tmp_path / "mazes.png").stat().st_size > 10_000
