"""What the learned encoder keeps, and which states it finds."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.latent.helpers import learned, rollout, share_right, small_mazes
from voi_torch.envs import AddNoise, VisualGrid
from voi_torch.envs.maze import grid_moves
from voi_torch.latent.merging import merge
from voi_torch.latent.sample import Sample, held_out_errors, held_out_fit


@pytest.mark.parametrize(
    ("name", "options", "n_steps", "n_states"),
    [
        ("NineMazes", {"size": 9, "doors": (2, 6, 2, 6), "n_copies": 4}, 2000, 40),
        ("PeriodicTrack", {"jumps": (2, 3, 0, 1), "n_copies": 5}, 1000, 20),
        ("VisualGrid", {"size": 4, "distractors": True}, 1500, 16),
        ("Rotated", {"n_hidden": 8, "n_rewards": 0}, 3000, 8),
    ],
)
def test_the_hidden_states_are_found(name, options, n_steps, n_states):
    env = gym.make(f"voi_torch/{name}-v0", **options)
    abstraction = learned(rollout(env, n_steps)[0])

    assert abstraction.n_groups == n_states
    assert share_right(abstraction, env) > 0.99
    assert not abstraction.encoder.continuous


def test_only_the_agents_pixels_are_kept():
    env = small_mazes()
    rows, columns = env.unwrapped.cells.T

    assert learned(rollout(env, 1000)[0]).encoder.entries.tolist() == (21 * rows + columns).tolist()


def test_a_policy_that_watches_a_distractor_does_not_make_it_matter():
    def policy(observation, rng):
        column = int(observation[:, 7:14].max(axis=0).argmax())
        return column % 4 if rng.random() < 0.6 else int(rng.integers(4))

    entries = learned(rollout(small_mazes(), 3000, policy=policy)[0]).encoder.entries

    assert len(entries) > 15
    assert (entries % 21 < 7).all()


@pytest.mark.parametrize("kept", [0.0, 0.95, 1.0])
def test_pure_noise_gives_one_group(kept):
    columns = rollout(AddNoise(gym.make("CartPole-v1"), 30, kept), 2000)[0]
    columns[0], columns[3] = columns[0][:, 4:], columns[3][:, 4:]
    abstraction = learned(columns)

    assert abstraction.assign(columns[0]).argmax(-1).unique().numel() == abstraction.n_groups == 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("name", "size"), [("CartPole-v1", 4), ("MountainCar-v0", 2)])
def test_a_continuous_task_gets_cells_in_its_own_numbers(name, size, seed):
    env = AddNoise(gym.make(name), 8, 0.95 * (seed % 2))
    encoder = learned(rollout(env, 2000, seed)[0]).encoder

    assert encoder.continuous
    assert encoder.entries.tolist() == list(range(size))


def test_jolts_do_not_hide_what_actions_move():
    rng = np.random.default_rng(0)
    actions, x = rng.integers(2, size=1000), rng.normal(size=(1001, 3))
    jolts = 300 * rng.normal(size=1000) * (rng.random(1000) < 0.03)
    x[1:, 0] = np.cumsum(2 * actions - 1 + jolts)

    assert learned([x[:-1], actions, np.zeros(1000), x[1:]]).encoder.entries.tolist() == [0]


class Errand(gym.Env):
    """One-hot places of the agent, of a goal that each episode draws, and of a random walker."""

    observation_space, action_space = spaces.Box(-9, 9, (27,)), spaces.Discrete(4)
    moves = grid_moves(np.zeros((3, 3), dtype=bool))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places = self.np_random.choice(9, 3, replace=False)
        return self.show()

    def show(self):
        seen = self.np_random.normal(np.eye(9)[self.places].ravel(), 0.05)
        return seen, {"hidden_state": 9 * self.places[0] + self.places[1]}

    def step(self, action):
        self.places[::2] = self.moves[self.places[::2], [action, self.np_random.integers(4)]]
        seen, info = self.show()
        return seen, float(won := self.places[0] == self.places[1]), bool(won), False, info


def test_a_goal_that_no_action_moves_is_kept():
    abstraction = learned(rollout(Errand(), 6000)[0])

    assert abstraction.encoder.entries.tolist() == list(range(18))
    assert share_right(abstraction, Errand()) > 0.9


def test_states_that_overlap_in_their_noise_are_parted():
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=3000)
    hidden = np.zeros(3001, dtype=int)
    for t, action in enumerate(actions):
        hidden[t + 1] = (hidden[t] + action) % 6
    centres = 12 * np.eye(6)
    centres[1] = centres[0] + 3.5 * np.eye(6)[1]
    x = rng.normal(centres[hidden])
    states = learned([x[:-1], actions, np.zeros(3000), x[1:]]).encoder.encode_batch(centres)

    assert len(set(states)) == 6


class Painted(VisualGrid):
    """Squares of red, yellow, green and blue that cover each other on a pale floor."""

    def _show(self, state, first):
        image = self.np_random.normal(220, 8, (12, 12, 3))
        colours = [(255, 0, 0), (255, 255, 0), (0, 255, 0), (0, 0, 255)]
        for place, colour in list(zip(self._walkers(state, first), colours, strict=True))[::-1]:
            row, column = 3 * np.array(divmod(place, 4))
            image[row : row + 3, column : column + 3] = colour
        return image


def test_distractors_of_other_colours_on_the_same_pixels_are_ignored():
    env = gym.wrappers.TimeLimit(Painted(4, distractors=True), 100)
    abstraction = learned(rollout(env, 1500)[0])

    assert share_right(abstraction, env) > 0.98
    assert abstraction.n_groups <= 20


def test_a_flicker_over_the_whole_image_is_ignored():
    columns, hidden = rollout(small_mazes(), 2000)
    rng = np.random.default_rng(0)
    patterns, flicker = rng.normal(size=(12, 7, 21)), 3 * rng.normal(size=(2001, 12))
    light = np.tensordot(flicker, patterns, 1) + rng.normal(0, 0.1, (2001, 7, 21))
    columns[0], columns[3] = columns[0] + light[:-1], columns[3] + light[1:]
    groups = learned(columns).assign(columns[3]).argmax(-1).numpy()

    assert len(set(zip(groups, hidden, strict=True))) <= 1.1 * len(set(groups)) < 25


def test_two_states_that_differ_in_one_action_of_ten_stay_apart():
    # Action 0 takes state 0 on to state 2, and action 1 does so for state 1. All else leads to 3.
    states, actions = np.indices((4, 10)).reshape(2, -1)
    after = np.where((states == actions) & (states < 2) | (states == 2), 2, 3)
    columns = (torch.tensor(x) for x in (states, after, actions, 1.0 * (states == 2), states < 0))
    classes = merge(
        Sample(torch.eye(4), *columns, torch.arange(40)),
        torch.arange(4),
        torch.eye(4),
        seed=0,
    )

    assert len(classes.unique()) == 4


def test_held_out_predictions_equal_refits_without_each_row():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 30, 3, generator=generator, dtype=torch.float64)
    labels, fit = torch.arange(30) % 4, held_out_fit(torch.linalg.qr(x).Q, y)
    for i in range(30):
        rest = torch.arange(30) != i
        torch.testing.assert_close(fit[i], x[i] @ torch.linalg.lstsq(x[rest], y[rest]).solution)
        mean = y[rest & (labels == labels[i])].mean(0)
        torch.testing.assert_close(held_out_errors(y, labels)[i], y[i] - mean)
