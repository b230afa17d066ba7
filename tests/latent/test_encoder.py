"""``LearnedEncoder`` as a module: its inputs, ``assign``, saving and refusals."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from tests.latent.helpers import learned, rollout, share_right, small_mazes
from voi_torch import StateAbstraction, checkpoint
from voi_torch.encoders import GridEncoder, LearnedEncoder, LookupEncoder
from voi_torch.envs import AddNoise


@pytest.fixture(scope="module")
def steps():
    return rollout(small_mazes(), 1000)[0]


@pytest.fixture(scope="module")
def fitted(steps):
    return learned(steps)


def test_assign_takes_any_leading_axes_on_any_device(fitted, steps, device):
    abstraction, x = copy.deepcopy(fitted).to(device), steps[0][:24]
    ids = torch.tensor([fitted.id_of(fitted.encoder.encode(item)) for item in x])

    for shape in ((24,), (2, 3, 4)):
        for batch in (x.reshape(*shape, 7, 21), torch.tensor(x, device=device).view(*shape, 7, 21)):
            psi = abstraction.assign(batch)
            assert (psi.shape, psi.device.type) == ((*shape, 128), device.type)
            assert torch.equal(psi.argmax(-1).flatten().cpu(), ids)
            torch.testing.assert_close(psi.sum(-1), torch.ones_like(psi[..., 0]))
    assert abstraction.assign(x[0]).shape == (128,)
    assert abstraction.assign(x[:0]).shape == (0, 128)


def test_it_fits_on_any_device(steps, device):
    abstraction = StateAbstraction(1024, 4, encoder=LearnedEncoder()).to(device)
    abstraction.learn(*(torch.tensor(column, device=device) for column in steps))

    assert abstraction.encoder.entries.device.type == device.type
    assert share_right(abstraction, small_mazes()) == 1


def test_an_observation_between_two_states_is_shared(fitted, steps):
    moved = np.flatnonzero((steps[0] != steps[3])[:, :, :7].any(axis=(1, 2)))[0]
    rows = fitted.assign(
        steps[0][moved] + np.linspace(0, 1, 20001)[:, None, None] * (steps[3] - steps[0])[moved]
    )

    assert rows.amax(1).min() < 0.9


def test_assign_serves_other_encoders_and_learns_nothing():
    grid = StateAbstraction(4, 1, encoder=GridEncoder([0, 0], [1, 1], 2))
    lookup = StateAbstraction(11, 1, encoder=LookupEncoder(10))

    assert grid.assign(torch.tensor([[[0.1, 0.9]], [[0.9, 0.9]]])).argmax(-1).tolist() == [[1], [3]]
    assert StateAbstraction(4, 1).assign([[2, 3]]).argmax(-1).tolist() == [[2, 3]]
    assert lookup.assign(["a", "b"]).argmax(-1).tolist() == [0, 0]
    assert lookup.encoder.n_seen == 0


def test_images_give_the_same_states_however_they_are_stored():
    env = gym.make("voi_torch/VisualGrid-v0", size=3, rgb=True)
    steps, found = rollout(env, 300)[0], []
    for change in (lambda x: x[:, ::2, ::2], lambda x: np.moveaxis(x[:, ::2, ::2], 3, 1) / 255):
        columns = [change(x) if x.ndim > 1 else x for x in steps]
        found.append(learned(columns).encoder.encode_batch(columns[0]))

    assert len(set(zip(*found, strict=True))) == len(set(found[0])) == len(set(found[1])) >= 8


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_the_units_of_the_numbers_do_not_matter(fitted, steps, scale):
    columns = [x * scale if x.ndim > 1 else x for x in steps]

    assert torch.equal(learned(columns).encoder.entries, fitted.encoder.entries)


def test_dicts_and_lists_of_observations_are_read(fitted, steps):
    def parts(x):
        return {"own": x[..., :7], "others": (x[..., 7:14], x[..., 14:])}

    abstraction = learned([parts(steps[0]), *steps[1:3], [*map(parts, steps[3])], *steps[4:]])

    assert abstraction.n_groups == fitted.n_groups
    assert abstraction.assign(parts(steps[0].reshape(10, 100, 7, 21))).shape == (10, 100, 128)


def test_a_network_replaces_the_front_and_is_saved(steps, tmp_path):
    def network():
        layer = nn.Linear(147, 147)
        nn.init.eye_(layer.weight)
        return nn.Sequential(nn.Flatten(), nn.Dropout(), layer)

    abstraction = learned(steps, network=network()).train()
    checkpoint.save(abstraction, tmp_path / "a.pt")
    loaded = StateAbstraction(1024, 4, 128, encoder=LearnedEncoder(network()))
    checkpoint.load(loaded, tmp_path / "a.pt")

    assert share_right(abstraction, small_mazes()) == 1
    assert torch.equal(loaded.assign(steps[0]), abstraction.assign(steps[0]))


@pytest.mark.parametrize("continuous", [False, True])
def test_checkpoints_and_pickles_give_the_same_rows(steps, continuous, tmp_path):
    steps = rollout(AddNoise(gym.make("CartPole-v1")), 500)[0] if continuous else steps
    abstraction = learned(steps)
    checkpoint.save(abstraction, tmp_path / "a.pt")
    loaded = StateAbstraction(1024, abstraction.n_actions, 128, encoder=LearnedEncoder())
    checkpoint.load(loaded, tmp_path / "a.pt")

    for other in (loaded, pickle.loads(pickle.dumps(abstraction))):
        assert torch.equal(other.assign(steps[0]), abstraction.assign(steps[0]))
        assert other.encoder.continuous == continuous


def test_more_logged_steps_are_counted_in_the_same_states(fitted, steps):
    abstraction = copy.deepcopy(fitted)
    abstraction.learn(*rollout(small_mazes(), 300, seed=1)[0])

    assert abstraction.steps == 1300
    assert torch.equal(abstraction.encoder(steps[0]), fitted.encoder(steps[0]))


def test_a_fit_repeats_and_leaves_global_random_state_alone(fitted, steps):
    state = torch.get_rng_state()
    with torch.inference_mode():
        again = learned(steps)

    assert torch.equal(again.assign(steps[0]), fitted.assign(steps[0]))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: [x[:50] for x in s], "at least 128 steps"),
        (lambda s: [s[0][1:], *s[1:]], "999 observations and 1000 next"),
        (lambda s: [s[0], s[1] + 3, *s[2:]], "action"),
        (lambda s: [*s[:3], s[3] * np.nan, *s[4:]], "NaN"),
        (lambda s: [*s[:3], s[3][:, 1:], *s[4:]], r"shape \(6, 21\)"),
        (lambda s: [np.zeros((1000, 5000)), *s[1:]], "limit is 4,096"),
    ],
)
def test_bad_steps_are_named_and_change_nothing(steps, spoil, message):
    abstraction = StateAbstraction(1024, 4, encoder=LearnedEncoder())
    with pytest.raises(ValueError, match=message):
        abstraction.learn(*spoil(steps))

    assert (abstraction.steps, abstraction.encoder.fitted) == (0, False)
    abstraction.learn(*(x.reshape(1000, -1).squeeze() for x in steps))
    assert abstraction.n_groups > 15


def test_an_encoder_that_cannot_be_used_yet_says_so(steps):
    with pytest.raises(RuntimeError, match="has seen no steps"):
        StateAbstraction(1024, 4, encoder=LearnedEncoder()).assign(steps[0])
    with pytest.raises(TypeError, match="needs whole steps"):
        LearnedEncoder().fit(steps[0])
    with pytest.raises(TypeError, match="no Encoder"):
        StateAbstraction(4, 4).learn(*steps)
