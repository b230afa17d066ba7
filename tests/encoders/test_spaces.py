import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from voi_torch.encoders import FunctionEncoder, GridEncoder, StateLimitError
from voi_torch.wrappers.spaces import make_actions, make_encoder

REAL = spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, np.inf]))
IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.Discrete(10**12),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]),
    spaces.MultiDiscrete([10] * 20),
    spaces.MultiBinary([2, 3]),
    spaces.MultiBinary(100),
    spaces.Box(-2, 2, (2,), np.int8),
    spaces.Box(0, 1, (3,), np.bool_),
    spaces.Box(-np.inf, np.inf, (3,), np.int64),
    spaces.Box(0, 1, ()),
    spaces.Box(np.float32([0, 1]), np.float32([1, 1])),
    spaces.Box(-np.inf, np.inf, (4, 10)),
    REAL,
    IMAGE,
    spaces.Text(3),
    spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
    spaces.Tuple([spaces.Text(2), spaces.Tuple([REAL, spaces.Discrete(2)])]),
    spaces.Dict(view=IMAGE, direction=spaces.Discrete(4), mission=spaces.Text(4)),
    spaces.Dict(at=REAL, goal=spaces.Box(0, 1, (2, 2)), flag=spaces.MultiBinary(1)),
]


def samples(space, count=40):
    space = copy.deepcopy(space)
    space.seed(0)
    items = [space.sample() for _ in range(count)]
    return items, concatenate(space, items, create_empty_array(space, count))


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_single_batched_saved_and_pickled_encoders_agree(space):
    items, batch = samples(space)
    encoder = make_encoder(space).fit(batch)
    states = [encoder.encode(item) for item in items]
    file = io.BytesIO()
    torch.save(encoder.state_dict(), file)
    loaded = make_encoder(space, seed=1).eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    assert all(type(state) is int and 0 <= state < encoder.n_states for state in states)
    assert len(set(states)) > 1
    assert not loaded.adaptive
    for other in (encoder, loaded, pickle.loads(pickle.dumps(encoder)).eval()):
        assert other.encode_batch(batch).tolist() == states
        assert other.encode_batch(items).tolist() == states


def test_small_spaces_are_numbered_in_row_major_order():
    space = spaces.MultiDiscrete([2, 3], start=[1, -1])
    members = list(itertools.product([1, 2], [-1, 0, 1]))
    as_tuple = spaces.Tuple([spaces.Discrete(2, start=1), spaces.Discrete(3, start=-1)])

    assert make_encoder(space).encode_batch(np.array(members)).tolist() == list(range(6))
    assert [make_encoder(as_tuple).encode(member) for member in members] == list(range(6))


@pytest.mark.parametrize(
    ("space", "bad", "message"),
    [
        (spaces.Discrete(3, start=1), 0, "it is 0, not a whole number from 1 to 3"),
        (spaces.Discrete(3), -1, "it is -1"),
        (spaces.Discrete(3), 1.5, "it is 1.5"),
        (spaces.Discrete(3), np.nan, "it is NaN"),
        (spaces.Discrete(3), None, "None.* not made of numbers"),
        (spaces.Discrete(3), np.array([1]), "has shape"),
        (spaces.MultiDiscrete([2, 2]), np.array([0, 2]), "entry 1 is 2"),
        (spaces.Box(0, 9, (30,), np.uint8), np.full(30, 256), "entry 0 is 256"),
        (spaces.Box(0, 9, (30,), np.uint8), np.full(30, 10, np.uint8), "entry 0 is 10"),
        (REAL, np.array([0, np.nan, 0]), "entry 1 is NaN"),
        (REAL, np.array([0, np.inf, 0]), "entry 1 is inf"),
        (REAL, np.zeros(2), "has shape"),
        (spaces.Text(2), "too long", "'too long' is outside"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 2}, r"\['a'\].*it is 2"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"\['a'\].*no such part"),
    ],
)
def test_a_bad_observation_is_named(space, bad, message):
    with pytest.raises(ValueError, match=message):
        make_encoder(space).encode(bad)
    with pytest.raises(ValueError, match=message):
        make_encoder(space).encode_batch([bad])


def test_a_lookup_stops_at_its_limit_and_does_not_grow_while_frozen():
    encoder = make_encoder(IMAGE, max_states=3)
    images, _ = samples(IMAGE, 4)

    assert [encoder.encode(image) for image in images[:2] * 2] == [1, 2, 1, 2]
    assert encoder.eval().encode_batch(images).tolist() == [1, 2, 0, 0]
    assert encoder.train().encode(images[3]) == 3
    with pytest.raises(StateLimitError, match="max_states=3"):
        encoder.encode(images[2])
    assert encoder.n_seen == 3


def test_a_function_may_return_a_state_or_any_key():
    by_key = make_encoder(REAL, lambda x: (x[0] > 0, "text"))
    by_state = FunctionEncoder(lambda x: int(x[0]), n_states=2)

    assert by_key.encode_batch(np.outer([1, -1, 0.5], [1, 0, 0])).tolist() == [1, 2, 1]
    assert by_state.encode([1.5]) == 1
    with pytest.raises(ValueError, match=r"gave 2 for observation \[2.5\]"):
        by_state.encode([2.5])
    with pytest.raises(ValueError, match="NaN"):
        make_encoder(REAL, lambda x: x[0] > 0).encode(np.array([np.nan, 0, 0]))
    with pytest.raises(ValueError, match="NaN"):
        FunctionEncoder(np.round).encode(np.array([np.nan]))


def test_unsupported_spaces_and_encoders_name_the_way_out():
    with pytest.raises(TypeError, match=r"Sequence.*Pass encoder="):
        make_encoder(spaces.Sequence(spaces.Discrete(2)))
    with pytest.raises(ValueError, match="needs Box observations"):
        make_encoder(spaces.Discrete(2), "grid")
    with pytest.raises(ValueError, match="takes 2 numbers"):
        make_encoder(REAL, GridEncoder([0, 0], [1, 1], 4))


@pytest.mark.parametrize(
    ("space", "bins", "count"),
    [
        (spaces.Discrete(3, start=-1), None, 3),
        (spaces.MultiDiscrete([[2], [3]], start=[[1], [-4]]), None, 6),
        (spaces.MultiBinary(3), None, 8),
        (spaces.Box(np.float32([-2, 0, 1]), np.float32([2, 0.1, 1])), 4, 16),
    ],
)
def test_actions_make_the_round_trip(space, bins, count):
    actions = make_actions(space, bins)
    played = [actions.action(i) for i in range(actions.n_actions)]

    assert all(space.contains(action) for action in played)
    assert [actions.index(action) for action in played] == list(range(count))
    assert actions.indices(actions.actions(np.arange(count))).tolist() == list(range(count))


def test_continuous_actions_are_binned_or_ignored_but_never_guessed():
    space = spaces.Box(-2, 2, (1,))
    ignored = make_actions(space, 1)

    assert make_actions(space, 3).indices([[-9], [-0.9], [1.1]]).tolist() == [0, 1, 2]
    assert ignored.indices(ignored.actions(np.zeros(4, int))).tolist() == [0] * 4
    assert ignored.action(0) != ignored.action(0)
    with pytest.raises(TypeError, match=r"action_bins=5.*action_bins=1"):
        make_actions(space)
    with pytest.raises(ValueError, match=r"Action.*NaN"):
        make_actions(space, 3).index([np.nan])
    with pytest.raises(ValueError, match=r"Action 0\.5"):
        make_actions(spaces.Discrete(2)).index(0.5)
    with pytest.raises(ValueError, match="more than 4,096"):
        make_actions(spaces.Box(-1, 1, (40,)), 5)
