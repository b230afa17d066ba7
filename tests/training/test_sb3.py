import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
)

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Line, Witness, counted, moves, small_block_mdp, witnessed
from voi_torch import checkpoint
from voi_torch.sb3 import AggregationCallback, VecAggregateObservation
from voi_torch.wrappers import AggregateObservation, vector

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
ZERO = np.zeros(1, dtype=int)


def test_the_terminal_observation_is_mapped():
    env = VecAggregateObservation(DummyVecEnv([Line]), warmup_steps=0)
    env.abstraction.set_labels([0, 0, 1])
    env.reset()
    env.step(ZERO)

    observations, _, _, infos = env.step(ZERO)

    assert (observations[0], infos[0]["terminal_observation"]) == (0, 1)
    assert infos[0]["ground_state"] == 2
    assert moves(env.abstraction) == {(0, 1): 1, (1, 2): 1}


def test_set_attr_freezes_through_outer_wrappers():
    env = VecMonitor(VecAggregateObservation(DummyVecEnv([Line]), warmup_steps=0))
    env.reset()
    env.set_attr("frozen", True)
    env.step(ZERO)

    assert env.frozen and env.abstraction.steps == 0


def test_one_trajectory_gives_the_same_counts_and_ids_through_all_wrappers():
    actions = np.random.default_rng(0).integers(2, size=(700, 1))
    one = AggregateObservation(Witness(), warmup_steps=0)
    one.reset(seed=3)
    for action in actions:
        if any(one.step(action[0])[2:4]):
            one.reset()
    inner = SyncVectorEnv([Witness], autoreset_mode=AutoresetMode.SAME_STEP)
    many = vector.AggregateObservation(inner, warmup_steps=0)
    many.reset(seed=3)
    venv = VecAggregateObservation(DummyVecEnv([Witness]), warmup_steps=0)
    venv.seed(3)
    venv.reset()
    for action in actions:
        many.step(action)
        venv.step(action)

    assert counted(one.abstraction) == witnessed([one.unwrapped.log])
    for other in (many.abstraction, venv.abstraction):
        torch.testing.assert_close(other.counts.state_dict(), one.abstraction.counts.state_dict())
        assert other.labels.tolist() == one.abstraction.labels.tolist()


@expects_untrusted_groups
def test_the_warm_up_is_counted_exactly_and_leaves_the_seed_to_the_agent():
    env, bare = (DummyVecEnv([lambda: Witness(n=50)] * 3) for _ in range(2))
    env.seed(7)
    bare.seed(7)
    env = VecAggregateObservation(env, warmup_steps=90)

    env.reset()

    assert counted(env.abstraction) == witnessed(env.get_attr("log"))
    assert env.abstraction.steps == 90
    assert env.get_attr("position") == bare.reset().tolist()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1"])
@expects_untrusted_groups
def test_the_checker_passes(env_id, soft):
    check_env(AggregateObservation(gym.make(env_id), warmup_steps=50, soft=soft))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_alone(clone):
    env = VecAggregateObservation(DummyVecEnv([Line]), warmup_steps=0)
    env.reset()
    env.step(ZERO)
    twin = clone(env)
    twin.step(ZERO)

    assert moves(twin.abstraction) == {(0, 1): 1, (1, 2): 1}
    assert env.abstraction.steps == 1


class Diary(VecEnvWrapper):
    """Keeps what the agent was shown."""

    def reset(self):
        self.shown = [self.venv.reset()]
        return self.shown[-1]

    def step_wait(self):
        result = self.venv.step_wait()
        self.shown.append(result[0])
        return result


@expects_untrusted_groups
def test_ids_improve_under_a_replay_buffer_which_keeps_what_the_agent_saw():
    env = Diary(VecAggregateObservation(DummyVecEnv([small_block_mdp]), warmup_steps=100))
    model = DQN("MlpPolicy", env, learning_starts=10**6, buffer_size=900, seed=0).learn(4)
    before = env.abstraction.labels.tolist()

    model.learn(800, reset_num_timesteps=False)

    assert env.abstraction.labels.tolist() != before
    stored = model.replay_buffer.observations[:804].ravel()
    assert stored.tolist() == np.ravel(env.shown[:804]).tolist()


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "CartPole-v1"])
@expects_untrusted_groups
def test_tuples_and_boxes_train_through_the_wrapper(env_id):
    env = VecAggregateObservation(DummyVecEnv([lambda: gym.make(env_id)] * 2), warmup_steps=50)
    ppo(env).learn(128)

    assert env.abstraction.steps == 178


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=64, batch_size=128, n_epochs=1, seed=0)


@expects_untrusted_groups
def test_the_callback_logs_saves_and_keeps_evaluation_in_step(tmp_path):
    class Recorder(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            logged.update(key_values)

    logged = {}
    env = VecAggregateObservation(DummyVecEnv([small_block_mdp] * 2), warmup_steps=100)
    eval_env = VecAggregateObservation(DummyVecEnv([small_block_mdp]))
    model = ppo(env)
    model.set_logger(Logger(None, [Recorder()]))
    evaluation = EvalCallback(eval_env, eval_freq=100, n_eval_episodes=1, verbose=0)

    model.learn(512, [evaluation, AggregationCallback(save_path=tmp_path, save_freq=200)])

    assert eval_env.frozen and eval_env.abstraction is env.abstraction
    assert env.abstraction.steps == 612  # The evaluation's steps are not counted.
    assert logged["aggregation/n_groups"] == env.abstraction.n_groups
    assert {"aggregation/churn", "diagnosis/verdict"} <= logged.keys()
    for name, steps in {"abstraction_400_steps.pt": 500, "abstraction.pt": 612}.items():
        restored = AggregateObservation(small_block_mdp()).abstraction
        checkpoint.load(restored, tmp_path / name)
        assert restored.steps == steps


@expects_untrusted_groups
def test_a_trained_agent_on_a_wrapper_built_from_nothing_is_caught():
    model = ppo(VecAggregateObservation(DummyVecEnv([Line] * 2), warmup_steps=10)).learn(1)

    with pytest.raises(RuntimeError, match="abstraction=train_env"):
        evaluate_policy(model, AggregateObservation(Line()))
    with pytest.raises(ValueError, match="evaluation environment does not aggregate"):
        model.learn(1, AggregationCallback(Line()))
    with pytest.raises(ValueError, match="same options"):
        model.learn(1, AggregationCallback(AggregateObservation(Line(), 2)))
    for restart in (False, True):
        model.set_env(VecAggregateObservation(DummyVecEnv([Line] * 2)))
        with pytest.raises(RuntimeError, match=r"checkpoint\.load"):
            model.learn(1, reset_num_timesteps=restart)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # Only a fork shares capfd.
def test_independent_wrappers_inside_a_vec_env_are_caught(capfd):
    makers = [lambda: AggregateObservation(Line())] * 2
    with pytest.raises(RuntimeError, match="VecAggregateObservation"):
        DummyVecEnv(makers).reset()

    workers = SubprocVecEnv(makers, start_method="fork")
    with pytest.raises(EOFError):  # Stable-Baselines3 lets a worker print its error and die.
        workers.reset()
    for process in workers.processes:
        process.join()
    assert "VecAggregateObservation" in capfd.readouterr().err


def test_the_wrappers_own_attributes_are_read_back():
    env = VecAggregateObservation(make_vec_env("Taxi-v4", 3, seed=0), warmup_steps=0)
    env.reset()
    env.set_attr("frozen", True)

    assert env.has_attr("frozen") and env.has_attr("action_masks")
    assert (env.get_attr("frozen"), env.get_attr("frozen", 1)) == ([True] * 3, [True])
    masks = [method() for method in env.get_attr("action_masks", [2, 0])]
    np.testing.assert_array_equal(
        masks, [env.unwrapped.reset_infos[i]["action_mask"] for i in (2, 0)]
    )


@expects_untrusted_groups
@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize(("low", "high"), [(1, 3), (-5, -2), (200, 250)])
def test_stacked_frames_may_be_padded_outside_their_space(low, high, in_dict):
    space = gym.spaces.Box(low, high, (2,), np.int16)
    inner = DummyVecEnv([lambda: Witness(gym.spaces.Dict(a=space) if in_dict else space)])
    env = VecAggregateObservation(VecFrameStack(inner, 3), warmup_steps=200)
    env.reset()
    env.step(ZERO)

    assert env.abstraction.steps == len(inner.envs[0].log) == 201
