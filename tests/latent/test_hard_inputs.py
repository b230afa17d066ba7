"""Logged observations as people really have them: bad readings, offsets, other units and tables."""

import pickle
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.latent.helpers import learned, rollout, share_right, small_mazes
from tests.marks import expects_untrusted_groups
from voi_torch import StateAbstraction, VoIAggregator, checkpoint
from voi_torch.encoders import (
    DiscreteEncoder,
    GridEncoder,
    KMeansEncoder,
    LearnedEncoder,
    LookupEncoder,
    TreeEncoder,
)
from voi_torch.encoders.batches import chunks
from voi_torch.encoders.outliers import inlier_range, odd_values
from voi_torch.wrappers import AggregateObservation, vector

MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


def walk(n, seed, side=4):
    """Return ``n + 1`` noisy places on a grid beside 4 distractors, the actions and the cells."""
    rng = np.random.default_rng(seed)
    actions, places = rng.integers(4, size=n), np.zeros((n + 1, 2), dtype=int)
    for t, action in enumerate(actions):
        places[t + 1] = (places[t] + MOVES[action]).clip(0, side - 1)
    x = np.hstack([rng.normal(places, 0.05), rng.normal(size=(n + 1, 4))])
    return x, actions, places @ [side, 1]


def fit(x, actions):
    return learned([x[:-1], actions, np.zeros(len(actions)), x[1:]])


def states_match(encoder, x, cells):
    found = encoder.encode_batch(x)
    return len(set(zip(found, cells, strict=True))) == len(set(cells)) == encoder.n_found


@pytest.mark.parametrize(
    ("values", "inliers"),
    [
        ([*range(99), -9999], (0, 98)),
        ([*range(96), 9999, 9999, -9999, -1e30], (0, 95)),
        ([*range(98), 200, 500], (0, 500)),  # A long tail has no wide gap.
        ([*[1] * 98, 9, -9999], (1, 9)),
        ([7] * 100, (7, 7)),
        ([3], (3, 3)),
    ],
)
def test_the_inlier_range_ends_at_a_wide_gap(values, inliers):
    assert np.ravel(inlier_range(np.array([values], dtype=float), gap=2)).tolist() == [*inliers]


@pytest.mark.parametrize("units", [1, np.array([1e-3, 1, 1e6, 1, 1, 1e-6])])
@pytest.mark.parametrize(
    ("value", "columns", "times"),
    [(-9999, 0, 1), (65535, 1, 12), (-9999, slice(None), 2), (1e200, 0, 1)],
)
def test_bad_readings_change_no_state(value, columns, times, units):
    x, actions, _ = walk(1500, seed=times)
    x *= units
    x[np.random.default_rng(0).choice(1500, times), columns] = value
    fresh, _, cells = walk(500, seed=99)

    assert states_match(fit(x, actions).encoder, fresh * units, cells)


def test_bad_readings_among_rotated_features_change_no_state():
    env, rng = gym.make("voi_torch/Rotated-v0", n_hidden=8), np.random.default_rng(0)
    steps = rollout(env, 3000)[0]
    for t, feature in zip(rng.choice(2999, 10), rng.choice(32, 10), strict=True):
        steps[0][t + 1, feature] = steps[3][t, feature] = -9999

    assert learned(steps).encoder.n_found == 8


def test_bad_pixels_change_no_state():
    steps, rng = rollout(small_mazes(), 1000)[0], np.random.default_rng(0)
    for t in rng.choice(999, 6):
        pixel = rng.integers(7), rng.integers(21)
        steps[0][t + 1][pixel] = steps[3][t][pixel] = -9999

    assert share_right(learned(steps), small_mazes()) == 1


@pytest.mark.parametrize("seed", range(2))
def test_a_rare_state_with_a_huge_reading_is_no_bad_reading(seed):
    def log(n, seed):
        x, actions, cells = walk(n, seed, side=9)
        x[:, 2] += 1000 * (cells == 40)
        return x, actions, cells

    x, actions, cells = log(4000, seed)
    assert 5 <= (cells == 40).sum() < 80
    found = fit(x, actions).encoder.encode_batch(x)

    assert set(found[cells == 40]).isdisjoint(found[cells != 40])


@pytest.mark.parametrize(("n_features", "odd"), [(8, True), (9, False)])
def test_an_outlier_is_not_odd_beside_eight_features_of_its_size(n_features, odd):
    points, high = torch.zeros(100, n_features), torch.ones(n_features)
    points[0, 0], high[0] = 1, 0.01

    assert odd_values(points, 0 * high, high).nonzero().tolist() == [[0, 0]] * odd


@pytest.mark.parametrize(("n_lit", "n_odd"), [(24, 24), (25, 0)])
def test_outliers_in_a_quarter_of_the_points_are_not_odd(n_lit, n_odd):
    points, high = torch.eye(100)[:, :n_lit], torch.full((n_lit,), 0.01)

    assert odd_values(points, 0 * high, high).sum() == n_odd


def test_a_code_that_marks_one_place_is_no_bad_reading():
    x, actions, cells = walk(4000, seed=0, side=9)
    x[cells == 40, 0] = -9999
    found = fit(x, actions).encoder.encode_batch(x)

    assert set(found[cells == 40]).isdisjoint(found[cells != 40])


@pytest.mark.parametrize("exact", [False, True])
def test_a_rare_alarm_that_comes_at_random_is_a_state(exact):
    x, actions, _ = walk(3000, seed=0)
    alarm = np.random.default_rng(0).random(3001) < 0.015
    x[alarm, 2] = 100 + (not exact) * x[alarm, 2]
    found = learned([x[:-1], actions, -10.0 * alarm[:-1], x[1:]]).encoder.encode_batch(x)

    assert set(found[alarm]).isdisjoint(found[~alarm])


@pytest.mark.parametrize("shape", [(6,), (1, 6), (2, 3)])
def test_a_feature_as_wide_as_a_bad_reading_does_not_excuse_it(shape):
    (x, actions, _), (fresh, _, cells) = walk(1500, seed=0), walk(500, seed=99)
    x, fresh = (y * [1, 1, 2000, 1, 1, 1] for y in (x, fresh))
    x[700, 0] = -9999

    assert states_match(
        fit(x.reshape(-1, *shape), actions).encoder, fresh.reshape(-1, *shape), cells
    )


@pytest.mark.parametrize("kind", [TreeEncoder, KMeansEncoder, GridEncoder])
@pytest.mark.parametrize("far", [np.linspace(9, 10, 10), np.full(10, 1000)])
def test_plain_cells_keep_a_rare_far_region_apart(kind, far):
    x = np.append(np.linspace(0, 1, 990), far)[:, None]
    found = kind([-np.inf], [np.inf], 32).fit(x).encode_batch(x)

    assert set(found[990:]).isdisjoint(found[:990])


def test_an_offset_that_a_network_cannot_resolve_is_refused():
    x, actions, _ = walk(200, seed=0)
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        learned([x[:-1] + 1e8, actions, 0 * actions, x[1:] + 1e8], network=nn.Flatten())


def test_a_dark_frame_is_no_other_scale_and_hides_none():
    steps = rollout(small_mazes(), 600)[0]
    before, after = 28 * steps[0], 28 * steps[3]
    before[300] = after[299] = before[300] // 100
    abstraction = learned([before, *steps[1:3], after, *steps[4:]])

    assert abstraction.assign(before[5] // 100).sum() == pytest.approx(1)
    for other in (before[5] / 255, (before - before.mean()) / before.std()):
        with pytest.raises(ValueError, match="units of the fit"):
            abstraction.assign(other)


def test_a_part_that_does_not_matter_may_run_off():
    (x, actions, _), clock = walk(600, seed=0), np.arange(601.0)[:, None]
    parts = [{"x": x[at], "clock": clock[at]} for at in (slice(-1), slice(1, None))]
    abstraction = learned([parts[0], actions, 0 * actions, parts[1]])
    early, late = (abstraction.assign({"x": x, "clock": clock + t}) for t in (0, 1e6))

    assert torch.equal(early, late)


def test_a_checkpoint_of_plain_cells_keeps_the_order_of_the_columns():
    frame = pd.DataFrame(walk(300, seed=0)[0][:, :2], columns=["x", "y"])
    saved, loaded = (StateAbstraction(16, 1, encoder=GridEncoder([0, 0], [3, 3], 4)) for _ in "ab")
    saved.learn(frame[:-1], [0] * 300, [0] * 300, frame[1:])
    loaded.load_state_dict(saved.state_dict())

    assert torch.equal(loaded.assign(frame[["y", "x"]]), saved.assign(frame.to_numpy()))
    with pytest.raises(ValueError, match="same names, or the same order"):
        loaded.assign(frame.set_axis(["y", "X"], axis=1))


@pytest.mark.parametrize("kind", [TreeEncoder, KMeansEncoder, GridEncoder])
def test_plain_cells_ignore_a_bad_reading(kind):
    x, _, cells = walk(150, seed=0)
    spoiled = np.vstack([x[:, :2], [-9999, 0]])
    found = kind([-np.inf] * 2, [np.inf] * 2).fit(spoiled).encode_batch(x[:, :2])

    assert len(set(zip(found, cells, strict=True))) == len(set(found))


@pytest.mark.parametrize(
    "shift",
    [
        lambda x: x + 1e8,
        lambda x: torch.tensor(x - np.arange(6) * 1e10),
        lambda x: np.rint(100 * x).astype(np.int64) + 1_700_000_000_000,
    ],
)
def test_a_large_offset_changes_no_state(shift, tmp_path):
    (x, actions, _), (fresh, _, cells) = walk(1500, seed=0), walk(500, seed=99)
    loaded = StateAbstraction(1024, 4, 128, encoder=LearnedEncoder())
    checkpoint.save(fit(shift(x), actions), tmp_path / "a.pt")
    checkpoint.load(loaded, tmp_path / "a.pt")

    assert states_match(loaded.encoder, shift(fresh), cells)


@pytest.mark.parametrize(("fitted", "given"), [(1, 1 / 255), (1 / 255, 1), (1, 1000)])
def test_images_on_another_scale_are_refused(fitted, given):
    steps = rollout(small_mazes(), 600)[0]
    images = 28 * steps[0]
    abstraction = learned([images * fitted, *steps[1:3], 28 * steps[3] * fitted, *steps[4:]])
    ranges = (re.escape(f"from 0 to {252 * factor:.4g}") for factor in (given, fitted))
    message = "{}, but the encoder was fitted to numbers {}".format(*ranges)

    for call, x in (
        (abstraction.assign, images),
        (abstraction.assign, torch.tensor(images[0])),
        (abstraction.encoder.encode, images[0]),
        (lambda x: abstraction.learn(x, *steps[1:3], x), images),
    ):
        with pytest.raises(ValueError, match=message):
            call(x * given)
    assert abstraction.steps == 600
    images[0, 0, 0] = -9999e3  # Neither a bad pixel nor a blank frame is another scale.
    assert abstraction.assign([images[0] * fitted, 0 * images[0]]).isfinite().all()


@pytest.mark.parametrize("factor", [1e-4, 1e3])
def test_vectors_in_other_units_are_refused(factor):
    x, actions, _ = walk(600, seed=0)
    with pytest.raises(ValueError, match="units of the fit"):
        fit(x, actions).assign(x * factor)


def test_tables_and_tensordicts_give_what_arrays_give(tmp_path):
    x, actions, _ = walk(600, seed=0)
    frame = pd.DataFrame(x, index=np.arange(601)[::-1] + 10, columns=list("xyabcd"))
    turned, rows = frame[list("dcbayx")], pd.Series(list(x), frame.index)
    parts = TensorDict({"a": torch.tensor(x[:, :2]), "b": {"c": torch.tensor(x[:, 2:])}}, [601])
    others = pd.Series(actions, frame.index[1:], dtype="Int64"), pd.Series(np.zeros(600))
    expected = fit(x, actions).assign(x)

    for before, after, fresh in (
        (rows[:-1], rows[1:], rows),
        (parts[:-1], parts[1:], parts),
        (frame[:-1], frame[1:].add_prefix("next_"), x),
        (frame[:-1].convert_dtypes(), turned[1:], turned),
    ):
        abstraction = learned([before, *others, after])
        torch.testing.assert_close(abstraction.assign(fresh), expected)
    loaded = StateAbstraction(1024, 4, 128, encoder=LearnedEncoder())
    loaded.load_state_dict(abstraction.state_dict())
    torch.testing.assert_close(loaded.assign(turned.iloc[5]), expected[5])


@pytest.mark.parametrize("index", [range(8), range(10, 18), range(7, -1, -1)])
@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_members_are_the_observations_of_a_series_whatever_its_index(index, dtype):
    before, after = (pd.Series(list(x), index, dtype) for x in ("abcdabcd", "bcdabcda"))
    abstraction = StateAbstraction(11, 1, encoder=LookupEncoder(10))
    abstraction.learn(before, [0] * 8, [0, 0, 0, 1] * 2, after)
    examples = {**abstraction.members(group).examples for group in range(11)}

    assert examples == {1: "a", 2: "b", 3: "c", 4: "d"}


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
@pytest.mark.parametrize("encoder", [None, DiscreteEncoder(16)])
def test_one_hot_states_are_refused(encoder, dtype):
    abstraction = StateAbstraction(16, 2, encoder=encoder)
    one_hot = nn.functional.one_hot(torch.tensor([[3, 0, 15]]), 16).to(dtype)

    for call in ("assign", "ids_of", "psi_of", "forward", "policy", "q_values"):
        for states in (one_hot, one_hot[0], torch.cat([one_hot[0], 0 * one_hot[0, :1]]).to(dtype)):
            with pytest.raises(ValueError, match=r"one-hot.*argmax"):
                getattr(abstraction, call)(states)
    with pytest.raises(ValueError, match="one-hot"):
        VoIAggregator(16)(one_hot)
    assert abstraction.ids_of(np.eye(16, dtype=int)[3]).tolist() == [0] * 3 + [1] + [0] * 12


class Camera(gym.Env):
    """A red square on a grid of 3 x 3, in a noisy picture."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, height, width):
        self.observation_space = gym.spaces.Box(0, 255, (height, width, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(2, dtype=int)
        return self.step(1)[0], {}

    def step(self, action):
        self.place = (self.place + MOVES[action]).clip(0, 2)
        image = self.np_random.integers(40, size=self.observation_space.shape, dtype=np.uint8)
        (row, column), size = self.place, len(image) // 3
        image[row * size : (row + 1) * size, column * size : (column + 1) * size, 0] += 200
        return image, float(row + column == 4), False, False, {"hidden_state": 3 * row + column}


@expects_untrusted_groups
@pytest.mark.parametrize("many", [False, True])
def test_a_warm_up_keeps_large_images_scaled_down(many):
    def make():
        return gym.wrappers.TimeLimit(Camera(180, 240), 50)

    if many:
        inner = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep")
    env = vector.AggregateObservation(inner) if many else AggregateObservation(make())
    env.warm_up(400)
    kept = env.abstraction.encoder.condense(make().reset()[0], batched=False)

    assert env.abstraction.encoder.n_found == 9
    assert share_right(env.abstraction, make(), 60) == 1
    assert len(pickle.dumps(kept)) < 2**14
    shapes = {x.shape for i in range(64) for x in env.abstraction.members(i).examples.values()}
    assert shapes == {(180, 240, 3)}


def test_chunks_are_sized_by_their_numbers():
    images = np.broadcast_to(np.uint8(0), (10, 1024, 1024))

    assert [len(chunk) for chunk in chunks(images)] == [4, 4, 2]
    assert [len(chunk["a"]) for chunk in chunks({"a": np.zeros(600)})] == [512, 88]


def test_images_past_the_limit_are_refused_at_once():
    with pytest.raises(ValueError, match=r"6,220,800 numbers.*resize"):
        AggregateObservation(Camera(1080, 1920))


def test_a_fit_ignores_the_default_device():
    steps = rollout(gym.make("voi_torch/Rotated-v0", n_hidden=5), 600)[0]
    with torch.device("meta"):
        abstraction = learned(steps)

    assert torch.equal(abstraction.assign(steps[0]), learned(steps).assign(steps[0]))


class Precision(nn.Flatten):
    def forward(self, x):
        backends = torch.backends
        older = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        self.seen = *older, backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision
        return super().forward(x)


def test_a_network_runs_in_full_precision():
    network = Precision()
    torch.set_float32_matmul_precision("high")
    try:
        LearnedEncoder(network).encode_batch(np.zeros((2, 3, 3)))
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")

    assert network.seen == (False, False, "ieee", "ieee")
