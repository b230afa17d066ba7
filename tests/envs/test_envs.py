import copy
import multiprocessing
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from voi_torch.envs import (
    AddDistractor,
    BlockMDP,
    FourRooms,
    GridWorld,
    Maze,
    Scorer,
    TabularEnv,
    ground_mdp,
)
from voi_torch.mdp.tabular import TabularMDP

NAMES = ["BlockMDP", "NoisyBlockMDP", "FourRooms", "Maze", "NoisyMaze", "DriftingMaze"]
SMALL = {
    "block": lambda: BlockMDP(3, 2, 2, reward_noise=0.1),
    "maze": lambda: Maze(3, random_start=True),
    "noise": lambda: AddDistractor(Maze(2, 0), 2),
    "drift": lambda: AddDistractor(BlockMDP(3, 2, 1), 3, drift=0.3),
    "table": lambda: TabularEnv(
        TabularMDP([[[0.2, 0.5]], [[0.0, 0.9]]], [[1.0], [-2.0]], [[0.3], [0.1]], [0.9, 0.1])
    ),
}


@pytest.mark.filterwarnings("ignore:.*unwrapped")
@pytest.mark.parametrize("name", NAMES)
def test_registered_environments_follow_the_api_and_copy(name):
    env = gym.make(f"voi_torch/{name}-v0")
    check_env(env, skip_render_check=True)
    env.reset(seed=3)
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env)), gym.make(env.spec)]
    twins[-1].reset(seed=3)

    steps = [[each.step(1) for _ in range(5)] for each in (env, *twins)]

    assert steps[1:] == [steps[0]] * 3


@pytest.mark.parametrize("name", SMALL)
def test_steps_follow_the_exact_model(name):
    env = SMALL[name]()
    mdp = ground_mdp(env)
    n, n_actions = mdp.n_states, mdp.n_actions
    counts, rewards = np.zeros((n, n_actions, n + 1)), np.zeros((n, n_actions))
    state, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(n_actions, size=20_000):
        successor, reward, terminated, _, _ = env.step(action)
        counts[state, action, n if terminated else successor] += 1
        rewards[state, action] += reward
        state = env.reset()[0] if terminated else successor

    visits = counts.sum(-1)
    seen = visits > 0
    exact = np.concatenate([mdp.transitions.to_dense(), mdp.terminations[..., None]], axis=-1)
    margin = 2 / np.sqrt(visits[seen])  # Four deviations of a coin.
    assert (abs(counts[seen] / visits[seen, None] - exact[seen]).max(-1) < margin).all()
    assert (abs(rewards[seen] / visits[seen] - mdp.rewards.numpy()[seen]) < margin).all()


@pytest.mark.parametrize("name", SMALL)
def test_scores_agree_with_the_full_model(name):
    env = SMALL[name]()
    mdp, scorer = ground_mdp(env), Scorer(env)
    policy = np.random.default_rng(0).integers(mdp.n_actions, size=mdp.n_states)

    assert scorer.expected_return(policy) == pytest.approx(
        float(mdp.initial @ mdp.evaluate(policy, 0.99))
    )
    assert scorer(mdp.solve(0.99).policy) == pytest.approx(1)


def test_hand_worked_scores():
    corridor = Scorer(GridWorld([[False] * 3], slip=0), discount=0.5)

    assert corridor.optimum == pytest.approx(0.5)
    assert corridor.expected_return([3, 3, 3]) == 0
    assert Scorer(gym.make("Taxi-v4")).floor == pytest.approx(-100)


def test_layouts_have_their_stated_sizes_and_can_be_solved():
    assert FourRooms().observation_space.n == 104
    assert np.bincount(BlockMDP().hidden_states).tolist() == [100] * 15
    for seed in range(10):
        maze = Maze(**Maze.draw_shape(seed))
        block = BlockMDP(**BlockMDP.draw_shape(seed))
        assert (maze.mdp.solve(0.99).values[:-1] > 0.1).all()
        assert (block.mdp.solve(0.99).values > 0.1).all()


def test_bad_arguments_and_actions_are_named():
    env = Maze()
    env.reset(seed=0)
    with pytest.raises(ValueError, match="Action -1"):
        env.step(-1)
    with pytest.raises(ValueError, match="n_hidden=2"):
        BlockMDP(2)
    with pytest.raises(TypeError, match="Discrete observations"):
        AddDistractor(gym.make("CartPole-v1"))


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="Windows")
def test_workers_know_the_ids_where_there_is_no_script_to_import():
    program = """
import gymnasium as gym, voi_torch.envs
envs = gym.vector.AsyncVectorEnv([lambda: gym.make("voi_torch/Maze-v0")] * 2, context="forkserver")
print(envs.reset(seed=0)[0].shape)
envs.close()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(2,)\n"
