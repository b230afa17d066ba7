"""Files that release 0.1.0 wrote. They must open, whole, in every later one: never remake them."""

import math
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from voi_torch import StateAbstraction, VoIAggregator, checkpoint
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


@pytest.mark.parametrize(
    ("name", "objective"),
    [("mid_warm_up", "decode"), ("never_fitted", "control"), ("given_labels", "control")],
)
def test_a_state_dict_gives_all_that_it_gave_then(name, objective):
    then = torch.load(FOLDER / f"{name}.pt")
    abstraction = StateAbstraction(40, 3, 8, objective=objective)
    abstraction.load_state_dict(then["state_dict"])
    resaved = StateAbstraction(40, 3, 8, objective=objective)
    resaved.load_state_dict(abstraction.state_dict())

    for now in (abstraction, resaved):
        for result in ("labels", "psi", "classes"):
            assert torch.equal(getattr(now, result), then[result])
        assert torch.equal(now.counts.to_tensor().to_dense(), then["counts"].long())
        assert now.warmup_unfinished == (name == "mid_warm_up")
        assert now.hold_ids == now.warmed_up == (name == "given_labels")
        assert 0 <= now.explore(0) < 3
        assert all(map(math.isfinite, now.refit().metrics.values()))


def test_a_saved_aggregator_opens():
    module = VoIAggregator(4, 3)
    module.load_state_dict(torch.load(FOLDER / "aggregator.pt"))
    assert module.labels.tolist() == [0, 0, 1, 1]
    assert module.phi[0].tolist() == [1, 0, 0]
