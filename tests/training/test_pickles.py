"""Pickles hold public names, arguments and versioned state, which later releases can read."""

import copy
import gzip
import pickle
import pickletools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.wrappers.helpers import Line, Witness
from voi_torch import StateAbstraction
from voi_torch.encoders import Encoder, LookupEncoder
from voi_torch.wrappers import AggregateObservation

#: Wrappers that format 3 pickled in mid-episode, and what each showed next. Never remake the file.
FROZEN = pickle.loads(
    gzip.decompress(
        (Path(__file__).parents[1] / "formats/version_3/wrappers.pickle.gz").read_bytes()
    )
)
PUBLIC = {"voi_torch", *(f"voi_torch.{x}" for x in ["encoders", "monitor", "sb3", "wrappers"])}


def repickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [lambda env: env, repickled, copy.deepcopy])
@pytest.mark.parametrize("name", FROZEN)
def test_a_wrapper_of_format_3_goes_on_as_it_did_then(name, clone):
    then = FROZEN[name]
    env, shown = clone(pickle.loads(then["pickle"])), []
    action = np.array(then["action"]) if np.ndim(then["action"]) else then["action"]
    for _ in then["shown"]:
        observation, _, *ends, _ = env.step(action)
        shown.append(observation)
        if isinstance(env, gym.Env) and any(ends):
            env.reset()

    np.testing.assert_allclose(shown, then["shown"], atol=1e-6)
    assert env.abstraction.steps == then["steps"]


@pytest.mark.parametrize("name", FROZEN)
def test_a_pickle_names_only_what_users_import(name):
    state = pickle.loads(FROZEN[name]["pickle"]).__getstate__()
    del state["env"]
    strings = [argument for _, argument, _ in pickletools.genops(pickle.dumps(state))]

    assert {x for x in strings if isinstance(x, str) and x.startswith("voi_torch")} <= PUBLIC
    assert state["attributes"] == {}


class Parity(Encoder):
    def __init__(self, modulus):
        super().__init__()
        self._modulus = self.n_states = modulus

    def encode(self, observation):
        return observation % self._modulus


class Counting(AggregateObservation):
    def __init__(self, env, label):
        self._label = label
        super().__init__(env, encoder=Parity(2), warmup_steps=0)
        self._resets = 0


def test_a_users_subclasses_and_attributes_are_kept():
    env = Counting(Line(), "mine")
    env.note, env._resets = "hello", 3
    env.reset()
    twin = repickled(repickled(env))

    assert (type(twin), twin._label, twin._resets, twin.note) == (Counting, "mine", 3, "hello")
    assert [twin.step(0)[0], twin.step(0)[0]] == [1, 0]


@pytest.mark.parametrize("clone", [repickled, copy.deepcopy])
def test_what_a_user_set_on_a_wrapper_or_an_encoder_is_kept(clone):
    env = AggregateObservation(Line(), warmup_steps=0)
    env.observation_space, env.metadata = spaces.Box(0, 1, (3,), seed=1), {"render_fps": 7}
    env.abstraction.encoder._note = "mine"
    env.abstraction.encoder.register_forward_hook(negated)
    twin = clone(env)

    assert (twin.metadata, twin.abstraction.encoder._note) == ({"render_fps": 7}, "mine")
    assert twin.observation_space.sample().tolist() == env.observation_space.sample().tolist()
    assert twin.abstraction.encoder(np.array([2])).item() == -2


def negated(module, arguments, result):
    return -result


def test_an_encoder_keeps_its_mode_and_its_checks():
    env = AggregateObservation(Witness(spaces.MultiBinary(3)), encoder=sum, warmup_steps=0)
    env.reset(seed=0)
    encoder = repickled(env.abstraction.eval()).encoder

    assert encoder.encode(env.unwrapped.views[env.unwrapped.position]) == 1
    assert not encoder.numbering.training
    with pytest.raises(ValueError, match="outside its space"):
        encoder.encode([0, 2, 0])


@pytest.mark.parametrize("value", [AggregateObservation(Line()), LookupEncoder(3)])
def test_a_pickle_from_a_later_release_is_refused(value):
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        value.__setstate__(value.__getstate__() | {"pickle_format": 99})


def test_a_pickled_wrapper_keeps_its_spec():
    env = repickled(AggregateObservation(gym.make("FrozenLake-v1"), 5, discount=0.5))
    rebuilt = gym.make(env.spec).abstraction

    assert (rebuilt.n_ids, rebuilt.discount) == (5, 0.5)
    assert rebuilt is not env.abstraction


@pytest.mark.parametrize("n_outside", [0, 1, 2])
def test_a_spec_shares_the_abstraction_through_other_wrappers(n_outside):
    shared = StateAbstraction(16, 4)
    shared.set_labels(torch.arange(16) // 4)
    env = AggregateObservation(gym.make("FrozenLake-v1"), abstraction=shared)
    for wrapper in (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.Autoreset)[:n_outside]:
        env = wrapper(env)

    assert gym.make(env.spec).get_wrapper_attr("abstraction") is shared
    for twin in (copy.deepcopy(env), repickled(env)):
        own = twin.get_wrapper_attr("abstraction")
        assert own is not shared
        assert gym.make(twin.spec).get_wrapper_attr("abstraction") is own
