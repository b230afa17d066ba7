"""Stock wrappers, overshooting observations, raw observations beside groups, and threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Line, Sabotage, Witness, counted, moves, play, witnessed
from voi_torch.encoders import GridEncoder
from voi_torch.sb3 import VecAggregateObservation
from voi_torch.wrappers import AggregateObservation, vector

ZERO = np.zeros(1, dtype=int)


@pytest.mark.parametrize(("value", "cell"), [(2.5077, 4), (-1e30, 0)])
def test_a_real_outside_its_box_is_counted_in_the_outermost_cell(value, cell):
    inner = Sabotage(Witness(spaces.Box(-2.5, 2.5, (1,))))
    env = AggregateObservation(inner, encoder=GridEncoder([-2.5], [2.5], 5), warmup_steps=0)
    env.reset()
    inner.bad = {"observation": np.float32([value])}

    assert env.step(0)[4]["ground_state"] == cell
    assert env.abstraction.steps == 1
    assert env.abstraction.encoder.encode_batch(np.float32([[value]])).tolist() == [cell]


@pytest.mark.parametrize("encoder", [None, "learned", "kmeans", lambda x: int(x[0] > 0)])
@expects_untrusted_groups
def test_every_encoder_takes_what_a_stock_wrapper_makes_of_a_wrong_box(encoder):
    space = spaces.Box(-0.01, 0.01, (4,))
    inner = wrappers.TransformObservation(gym.make("CartPole-v1"), np.asarray, space)
    env = AggregateObservation(inner, encoder=encoder, warmup_steps=400)
    play(env, 50)

    assert env.abstraction.steps == 450


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("mode", "n"), [(AutoresetMode.NEXT_STEP, 2), (AutoresetMode.SAME_STEP, 3)]
)
def test_infos_may_be_a_list(mode, n, inside):
    def wrap(env):
        env = vector.AggregateObservation(env, warmup_steps=0)
        env.abstraction.set_labels([0, 0, 1])
        wrap.abstraction = env.abstraction
        return env

    env, to_list = SyncVectorEnv([Line], autoreset_mode=mode), wrappers.vector.DictInfoToList
    env = wrap(to_list(env)) if inside else to_list(wrap(env))
    env.reset()
    infos = [env.step(ZERO)[4][0] for _ in range(6)]

    assert moves(wrap.abstraction) == {(0, 1): n, (1, 2): n}
    assert infos[0]["ground_state"] == 1
    assert mode is AutoresetMode.NEXT_STEP or infos[1]["final_obs"] == 1


def kept(wrapper, inner):
    env = wrapper(inner, keep_observation=True, warmup_steps=0)
    env.abstraction.set_labels([1, 1, 0])
    return env


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_the_raw_observation_is_kept_beside_its_group():
    env = kept(AggregateObservation, Line())

    assert env.observation_space == spaces.Dict(
        observation=spaces.Discrete(3), group=spaces.Discrete(3)
    )
    seen = [env.reset()[0], env.step(0)[0], env.step(0)[0]]
    assert [(x["observation"], x["group"]) for x in seen] == [(0, 1), (1, 1), (2, 0)]
    check_env(kept(AggregateObservation, Line()), skip_render_check=True)


def test_final_observations_are_kept_too():
    inner = SyncVectorEnv([Line], autoreset_mode=AutoresetMode.SAME_STEP)
    many = kept(vector.AggregateObservation, inner)
    venv = kept(VecAggregateObservation, DummyVecEnv([Line]))
    for env in (many, venv):
        env.reset()
        env.step(ZERO)
    (seen, *_, info), (other, *_, infos) = many.step(ZERO), venv.step(ZERO)

    assert seen in many.observation_space
    assert seen == other == {"observation": [0], "group": [1]}
    assert info["final_obs"][0] == infos[0]["terminal_observation"]
    assert info["final_obs"][0] == {"observation": 2, "group": 0}


@expects_untrusted_groups
def test_ppo_takes_both():
    inner = DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2)
    env = VecAggregateObservation(inner, keep_observation=True, warmup_steps=100)
    model = PPO("MultiInputPolicy", env, n_steps=32, n_epochs=1).learn(64)

    assert model.policy.features_dim == 4 + 64


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("space", [None, spaces.Text(12)])
@expects_untrusted_groups
def test_counts_stay_exact_when_threads_share_an_abstraction(restless_threads, space):
    first = AggregateObservation(Witness(space, 300), warmup_steps=500)
    abstraction, done = first.abstraction, threading.Event()
    second = AggregateObservation(Witness(space, 300), abstraction=abstraction, warmup_steps=500)
    onlooker = AggregateObservation(Witness(space, 300), abstraction=abstraction, frozen=True)

    def look():
        while not done.is_set():
            play(onlooker, 20)
            abstraction.counts.to_tensor()

    with ThreadPoolExecutor(3) as pool:
        looking = pool.submit(look)
        try:
            list(pool.map(play, (first, second), (6000, 6000), (1, 2)))
        finally:
            done.set()
        looking.result()

    logs = first.unwrapped.log, second.unwrapped.log
    assert abstraction.steps == 12_500
    assert counted(abstraction) == witnessed(logs, abstraction.encoder.encode)
