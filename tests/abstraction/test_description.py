"""What each group is, and real observations of its states."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

from tests.abstraction.test_saving import through_a_file
from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Witness, play
from voi_torch import StateAbstraction
from voi_torch.wrappers import AggregateObservation, vector

IMAGES = spaces.Box(0, 255, (6, 6, 3), np.uint8)
SPACES = [
    spaces.Discrete(9, start=-3),
    spaces.MultiDiscrete([3, 4]),
    IMAGES,
    spaces.Box(-1, 1, (2,)),
    spaces.Dict(
        text=spaces.Text(9, charset='é\n"=a'), both=spaces.Tuple([IMAGES, spaces.Discrete(2)])
    ),
]


def test_the_table_of_a_task_worked_by_hand():
    abstraction = StateAbstraction(5, 2, 3, discount=0.5)
    abstraction.observe(
        [0, 1, 1, 2], [1, 1, 1, 0], [0.0, 0.0, 0.0, 4.0], [2, 2, 2, 2], [0, 0, 0, 1]
    )
    abstraction.set_labels([2, 2, 0, 0, 0])

    assert abstraction.describe() == [(0, 0.25, 0, 4, 3), (2, 0.75, 1, 2, 2)]
    assert str(abstraction.describe()).splitlines()[2].split() == ["2", "75.0%", "1", "2", "2"]
    states, visits, examples = abstraction.members(2)
    assert (states.tolist(), visits.tolist(), examples) == ([1, 0], [2, 1], {0: 0, 1: 1})
    assert not abstraction.members(1).examples
    with pytest.raises(ValueError, match="from 0 to 2"):
        abstraction.members(3)


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("space", SPACES)
@expects_untrusted_groups
def test_every_member_has_a_real_example_also_after_loading(space, many):
    def build():
        if many:
            inner = SyncVectorEnv([lambda: Witness(space, 12)] * 2)
            return vector.AggregateObservation(inner, 4, warmup_steps=400)
        return AggregateObservation(Witness(space, 12), 4, warmup_steps=400)

    env, loaded, views = build(), build().abstraction, Witness(space, 12).views
    env.reset()
    loaded.load_state_dict(through_a_file(env.abstraction))

    for row in loaded.describe():
        members = loaded.members(row.group)
        assert len(members.examples) == len(members.states) == row.size
        for state, example in members.examples.items():
            assert loaded.id_of(state) == row.group
            assert loaded.encoder.encode(example) == state
            assert any(data_equivalence(plain(example), plain(view)) for view in views)


def plain(observation):
    if isinstance(observation, dict):
        return {key: plain(item) for key, item in observation.items()}
    if isinstance(observation, tuple):
        return [plain(item) for item in observation]
    return np.asarray(observation).tolist()


def test_examples_keep_to_their_budget_and_every_group_keeps_some(monkeypatch):
    monkeypatch.setattr("voi_torch.abstraction.examples.MAX_BYTES", 10_000)
    env = AggregateObservation(Witness(IMAGES, 400), 4, encoder=bytes, warmup_steps=0)
    play(env, 3000)
    abstraction = env.abstraction

    assert abstraction.state_dict()["examples_texts"].numel() < 10_000
    assert all(abstraction.members(row.group).examples for row in abstraction.describe())


def test_a_new_abstraction_has_nothing_to_describe():
    abstraction = StateAbstraction(5, 2)

    assert (abstraction.describe(), abstraction.members(0).examples) == ([], {})


def test_logged_observations_are_examples_too():
    abstraction = AggregateObservation(gym.make("Blackjack-v1")).abstraction
    abstraction.learn([(20, 5, 0)], [0], [1.0], [(20, 5, 0)], [True])

    assert list(abstraction.members(abstraction.describe()[0].group).examples.values()) == [
        (20, 5, 0)
    ]
