"""Files that release 0.1.0 wrote. They must open, whole, in every later one: never remake them."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from voi_torch import VoIAggregator, checkpoint
from voi_torch.wrappers import AggregateObservation

FOLDER = Path(__file__).parent / "version_1"
RUNS = {
    "lake": (partial(gym.make, "FrozenLake-v1"), {}),
    "blackjack": (partial(gym.make, "Blackjack-v1"), {"objective": "decode"}),
    "cartpole": (partial(gym.make, "CartPole-v1"), {"forgetting": 0.999}),
}
STEPS = 612
IDS = {
    "lake": [1, 0, 1, 3, 1, 1, 0, 3, 1, 0, 0, 0],
    "blackjack": [1, 0, 1, 2, 0, 2, 2, 2, 1, 2, 0, 0],
    "cartpole": [1, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1],
}


def play(env):
    ids = [env.reset(seed=1)[0]]
    for step in range(12):
        observation, _, terminated, truncated, _ = env.step(step // 2 % 2)
        ids.append(env.reset()[0] if terminated or truncated else observation)
    return [int(i) for i in ids]


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_gives_its_steps_and_ids_and_goes_on_learning(name):
    make, options = RUNS[name]
    env = AggregateObservation(make(), frozen=True, **options)
    checkpoint.load(env.abstraction, FOLDER / f"{name}.pt")
    assert env.abstraction.steps == STEPS
    assert play(env)[:12] == IDS[name]
    env.frozen = False
    play(env)
    assert env.abstraction.refit() is not None
    assert env.abstraction.steps == STEPS + 12


def test_a_saved_aggregator_opens():
    module = VoIAggregator(4, 3)
    module.load_state_dict(torch.load(FOLDER / "aggregator.pt"))
    assert module.labels.tolist() == [0, 0, 1, 1]
    assert module.phi[0].tolist() == [1, 0, 0]
