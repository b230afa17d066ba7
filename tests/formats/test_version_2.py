"""Files of format 2. They must open, whole, in every later release: never remake them."""

import pickle
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.formats.test_version_1 import RUNS, play
from tests.wrappers.helpers import moves
from voi_torch import StateAbstraction, TransitionCounts, checkpoint
from voi_torch.envs import AddNoise
from voi_torch.wrappers import AggregateObservation

FOLDER = Path(__file__).parent / "version_2"
STEPS_AND_IDS = {
    "lake": (750, [0, 4, 0, 1, 0, 0, 4, 8, 0, 4, 4, 4]),
    "blackjack": (750, [27, 45, 56, 56, 45, 63, 27, 27, 55, 27, 45, 45]),
    "cartpole": (1500, [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 13, 1]),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_gives_its_steps_and_ids(name):
    make, options = RUNS[name]
    env = AggregateObservation(make(), frozen=True, **options)
    checkpoint.load(env.abstraction, FOLDER / f"{name}.pt")

    assert (env.abstraction.steps, play(env)[:12]) == STEPS_AND_IDS[name]


@pytest.mark.parametrize("name", ["exploring", "checking"])
def test_a_state_dict_and_a_pickle_resume_the_warm_up(name):
    then = torch.load(FOLDER / f"{name}.pt")
    loaded = StateAbstraction(40, 3, 8, objective="decode")
    loaded.load_state_dict(then["state_dict"])

    for now in (loaded, pickle.loads((FOLDER / f"{name}.pickle").read_bytes())):
        for result in ("labels", "psi", "theta", "classes"):
            assert torch.equal(getattr(now, result), then[result])
        assert torch.equal(now.counts.to_tensor().to_dense(), then["counts"])
        assert [now.explore(state) for state in range(40)] == then["actions"]


LEARNED = {
    "colours": partial(gym.make, "voi_torch/VisualGrid-v0", size=2, rgb=True),
    "noisy_cartpole": lambda: AddNoise(gym.make("CartPole-v1")),
}


@pytest.mark.parametrize("name", LEARNED)
def test_a_learned_encoder_gives_the_same_rows(name):
    abstraction = AggregateObservation(LEARNED[name](), frozen=True).abstraction
    checkpoint.load(abstraction, FOLDER / f"{name}.pt")
    then = torch.load(FOLDER / f"{name}_rows.pt")

    assert len(then["psi"].argmax(1).unique()) >= 3
    torch.testing.assert_close(abstraction.assign(then["observations"]), then["psi"])


def test_counts_open_from_a_state_dict_and_from_a_pickle():
    loaded = TransitionCounts(3, 2)
    loaded.load_state_dict(torch.load(FOLDER / "counts.pt"))

    for counts in (loaded, pickle.loads((FOLDER / "counts.pickle").read_bytes())):
        assert counts.visits().tolist() == [[0, 2], [1, 0], [0, 0]]
        assert counts.mean_rewards().tolist() == [[0, 1.5], [3, 0], [0, 0]]


@pytest.mark.parametrize(
    ("name", "action", "counted"), [("wrapper", 0, 11), ("vector_wrapper", np.zeros(2, int), 12)]
)
def test_a_pickled_wrapper_goes_on_in_mid_episode(name, action, counted):
    env = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    env.step(action)
    env.reset()

    assert moves(env.abstraction) == {(0, 1): counted, (1, 2): counted}
