"""Files of format 3. They must open, whole, in every later release: never remake them."""

import pickle
from pathlib import Path

import gymnasium as gym
import torch

from voi_torch import StateAbstraction, checkpoint
from voi_torch.wrappers import AggregateObservation

FOLDER = Path(__file__).parent / "version_3"


def test_a_checkpoint_keeps_its_diagnosis_and_its_examples():
    abstraction = AggregateObservation(gym.make("Blackjack-v1"), 8).abstraction
    checkpoint.load(abstraction, FOLDER / "blackjack.pt")
    then, now = torch.load(FOLDER / "blackjack_results.pt"), abstraction.diagnose()

    assert (abstraction.steps, now.episodes, now.plan_return) == then["figures"]
    assert abstraction.labels.equal(then["labels"])
    assert abstraction.members(0).examples == then["examples"] != {}


def test_masks_and_an_explorer_of_many_actions_resume():
    then = torch.load(FOLDER / "masked.pt")
    loaded = StateAbstraction(30, 500, 4)
    loaded.load_state_dict(then["state_dict"])

    for now in (loaded, pickle.loads((FOLDER / "masked.pickle").read_bytes())):
        actions = [now.explore(state) for state in range(30)]
        assert actions == then["actions"]
        assert all((state + action) % 7 == 0 for state, action in enumerate(actions))


def test_the_space_that_a_saved_agent_holds_opens():
    space = pickle.loads((FOLDER / "space.pickle").read_bytes())

    assert space == gym.spaces.Discrete(8)
    assert space.voi_torch_mark.sizes == (704, 8, 2)
