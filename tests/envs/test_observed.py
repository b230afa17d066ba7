"""The tasks that are seen through vectors and images."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.linalg import hadamard

from voi_torch.envs import AddNoise, CombinationLock, NineMazes, PeriodicTrack, Rotated, VisualGrid


@pytest.mark.filterwarnings("ignore:.*(infinity|observation space|unwrapped)")
@pytest.mark.parametrize("kind", [NineMazes, PeriodicTrack, Rotated, VisualGrid])
@pytest.mark.parametrize("seed", range(3))
def test_every_drawn_shape_is_a_valid_environment(kind, seed):
    env = kind(**kind.draw_shape(seed))
    check_env(env, skip_render_check=True)

    assert env.reset(seed=0)[1]["hidden_state"] in env.hidden.observation_space


def test_nine_mazes():
    env = NineMazes()
    image, info = env.reset(seed=0)

    assert (image.size, (image > 0).sum(), (image == 9).sum()) == (1089, 9 * 68, 9)
    assert image[tuple(env.cells[info["hidden_state"]])] == 9
    assert all(image[door] > 0 for door in [(2, 5), (8, 5), (5, 2), (5, 8)])


def test_the_track_jumps_at_every_fifth_place_and_all_walkers_keep_time():
    env = PeriodicTrack()
    place = env.reset(seed=0)[1]["hidden_state"]
    for step in range(1, 21):
        start = 5 * (6, 5, 0, 1, 6, 3, 4, 3)[place // 5] if place % 5 == 0 else place
        image, *_, info = env.step(1)
        place = info["hidden_state"]
        assert place == (start + 1) % 40
        walkers = image.reshape(11, 9, 11)[env.cells[:, 0], :, env.cells[:, 1]].argmax(axis=0)
        assert (walkers % 5 == step % 5).all()


def test_the_visual_grid_shows_the_agent_and_ends_at_the_goal():
    env, ended = VisualGrid(distractors=True), False
    env.reset(seed=0)
    while not ended:
        image, reward, ended, _, info = env.step(int(env.np_random.integers(4)))
        row, column = divmod(image[:, :18].argmax(), 18)
        assert (reward, row // 3 * 6 + column // 3) == (-1, info["hidden_state"])

    assert (image.shape, info["hidden_state"]) == ((18, 72), env.goal)


def test_the_locks_code_opens_it_and_its_observations_decode():
    env = CombinationLock(6, distractors=True)
    state = env.reset(seed=0)[1]["hidden_state"]
    for level in range(6):
        seen, reward, ended, _, info = env.step(env.hidden.code[level][state % 3])
        state, plain = info["hidden_state"], hadamard(16).T @ seen[:16] / 16
        assert np.flatnonzero(plain > 0.5).tolist() == [state % 3, level + 4]

    assert (reward, ended, len(seen), env.hidden.opened_in) == (1, True, 22, 1)


def test_added_numbers_drift_and_leave_the_task_alone():
    env = AddNoise(gym.make("MountainCar-v0"), 200, kept=0.9)
    first, second = env.reset(seed=0)[0], env.step(0)[0]

    assert first[:2].tolist() == gym.make("MountainCar-v0").reset(seed=0)[0].tolist()
    assert np.corrcoef(first[2:], second[2:])[0, 1] == pytest.approx(0.9, abs=0.05)
