"""The learned encoder behind the wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.latent.helpers import share_right, small_mazes
from tests.marks import expects_untrusted_groups
from voi_torch import checkpoint
from voi_torch.encoders import ArrayLookupEncoder, TreeEncoder
from voi_torch.envs import AddNoise, CombinationLock
from voi_torch.wrappers import AggregateObservation, history, vector


def warmed(env, **options):
    wrapped = AggregateObservation(env, **options)
    wrapped.reset(seed=0)
    return wrapped.abstraction


def in_bytes(env):
    space = spaces.Box(0, 9, env.observation_space.shape, np.uint8)
    return TransformObservation(env, lambda x: x.astype(np.uint8), space)


@pytest.mark.parametrize("make", [small_mazes, lambda: in_bytes(small_mazes())])
@expects_untrusted_groups
def test_images_that_do_not_recur_get_their_hidden_states(make):
    abstraction = warmed(make(), warmup_steps=1200)

    assert (abstraction.steps, abstraction.n_groups) == (1200, 20)
    assert share_right(abstraction, make()) == 1


@expects_untrusted_groups
def test_integer_images_that_recur_are_looked_up():
    env = in_bytes(gym.make("voi_torch/NineMazes-v0", size=7, doors=(1, 4, 1, 4), n_copies=1))
    encoder = warmed(env, warmup_steps=600).encoder

    assert isinstance(encoder.plain, ArrayLookupEncoder)
    assert encoder.n_seen == 20


@expects_untrusted_groups
def test_plain_cells_stay_where_every_number_matters():
    clean, noisy = (
        warmed(AddNoise(gym.make("CartPole-v1"), n), warmup_steps=1500).encoder for n in (0, 3)
    )

    assert isinstance(clean.plain, TreeEncoder)
    assert noisy.entries.tolist() == [0, 1, 2, 3]


def test_a_mixed_space_keeps_the_part_that_matters():
    rng, lake = np.random.default_rng(0), gym.make("FrozenLake-v1", is_slippery=False)
    space = spaces.Dict(cell=lake.observation_space, noise=spaces.Box(0, 1, (5,), np.float64))
    env = TransformObservation(lake, lambda cell: {"cell": cell, "noise": rng.random(5)}, space)
    abstraction = warmed(env, warmup_steps=3000)
    cells = {"cell": np.arange(11).repeat(2), "noise": rng.random((22, 5))}
    groups = abstraction.assign(cells).argmax(-1)

    assert abstraction.encoder.entries.max() < 16
    assert groups[::2].tolist() == groups[1::2].tolist()
    assert len(groups.unique()) >= 9


@pytest.mark.parametrize("distractors", [False, True])
def test_the_lock_is_opened_and_the_warm_up_ends(distractors):
    env = CombinationLock(6, distractors=distractors)
    abstraction = warmed(env)
    policy, observation = abstraction.policy(), env.reset()[0]
    for _ in range(6):
        observation, reward, *_ = env.step(policy[abstraction.encoder.encode(observation)].item())

    assert env.hidden.opened_in <= 400
    assert env.hidden.episodes < 600
    assert abstraction.warmed_up
    assert reward == 1


def test_new_states_are_still_met_when_the_store_is_full(monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 1500 * 4 * 16)
    kept, steps = [], history.History.steps
    monkeypatch.setattr(history.History, "steps", lambda h: kept.append(steps(h)) or kept[-1])
    env = CombinationLock(10)
    abstraction = warmed(env)

    assert len(kept[-1][0].actions) == 1500 < 10 * env.hidden.opened_in <= abstraction.steps


def test_cartpoles_warm_up_ends_once_the_pole_stays_up():
    abstraction = warmed(env := gym.make("CartPole-v1"))
    policy, observation = abstraction.policy(), env.reset(seed=1)[0]
    for _ in range(250):
        observation, _, fell, *_ = env.step(policy[abstraction.encoder.encode(observation)].item())
        assert not fell

    assert abstraction.steps < 100_000


@expects_untrusted_groups
def test_many_environments_share_one_encoder():
    envs = vector.AggregateObservation(
        gym.vector.SyncVectorEnv([small_mazes] * 4), warmup_steps=1200
    )
    groups, _ = envs.reset(seed=0)

    assert share_right(envs.abstraction, small_mazes()) == 1
    assert groups in envs.observation_space


@expects_untrusted_groups
def test_a_checkpoint_brings_the_encoder_to_a_new_wrapper(tmp_path):
    checkpoint.save(abstraction := warmed(small_mazes(), warmup_steps=1000), tmp_path / "a.pt")
    env = AggregateObservation(small_mazes(), frozen=True)
    checkpoint.load(env.abstraction, tmp_path / "a.pt")

    for seed in range(10):
        observation = small_mazes().reset(seed=seed)[0]
        assert env.reset(seed=seed)[0] == abstraction.assign(observation).argmax()
    with pytest.raises(checkpoint.CheckpointError, match="observations with parts"):
        checkpoint.load(AggregateObservation(CombinationLock(6, 4)).abstraction, tmp_path / "a.pt")


@expects_untrusted_groups
def test_tensorboard_shows_examples_of_each_group(tmp_path):
    abstraction = warmed(small_mazes(), warmup_steps=1000, logdir=tmp_path)
    pictures, states = abstraction.encoder.examples
    walkers = pictures[:, :, :7, 0].reshape(len(states), -1).argmax(axis=1)

    assert len(set(zip(walkers, states, strict=True))) == len(set(states)) == 20
    assert EventAccumulator(str(tmp_path)).Reload().Images("groups/examples")[-1].step == 1000


@pytest.mark.parametrize(
    ("space", "options", "error", "message"),
    [
        (spaces.Box(0, 1, (1025, 1024)), {}, ValueError, "limit is 1,048,576"),
        (spaces.Box(0, 1, (4097,)), {}, ValueError, "limit is 4,096"),
        (spaces.Text(5), {"encoder": "learned"}, TypeError, "arrays of numbers"),
    ],
)
def test_what_it_cannot_read_is_refused_at_once(space, options, error, message):
    with pytest.raises(error, match=message):
        AggregateObservation(TransformObservation(small_mazes(), None, space), **options)


def test_it_needs_a_warm_up():
    with pytest.raises(ValueError, match="learns in the warm-up"):
        warmed(small_mazes(), encoder="learned", warmup_steps=0)
