"""A policy never meets other ids in silence."""

import gymnasium as gym
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Witness
from voi_torch import checkpoint
from voi_torch.sb3 import AggregationCallback, VecAggregateObservation
from voi_torch.wrappers import AggregateObservation, vector

BUILD = {
    "single": lambda **x: AggregateObservation(gym.make("Taxi-v4"), warmup_steps=600, **x),
    "vector": lambda **x: vector.AggregateObservation(
        gym.make_vec("Taxi-v4", 3), warmup_steps=600, **x
    ),
    "sb3": lambda **x: VecAggregateObservation(make_vec_env("Taxi-v4", 3), warmup_steps=600, **x),
}


def start(env, seed):
    if isinstance(env, VecAggregateObservation):
        env.seed(seed)
        env.reset()
    else:
        env.reset(seed=seed)
    return env


@pytest.mark.parametrize("kind", BUILD)
@expects_untrusted_groups
def test_the_groups_follow_the_wrappers_seed_and_not_the_resets(kind):
    first, *others = (start(BUILD[kind](), seed).abstraction for seed in (0, 1, None))

    assert all(first.psi.equal(other.psi) for other in others)
    assert start(BUILD[kind](seed=1), 0).abstraction.labels.tolist() != first.labels.tolist()


@pytest.mark.parametrize("kind", BUILD)
@expects_untrusted_groups
def test_an_unseeded_reset_stays_random_after_the_warm_up(kind):
    def draw(env):
        generator = env.get_attr("np_random")[0] if kind == "sb3" else env.np_random
        return (generator[0] if kind == "vector" else generator).random()

    assert draw(start(BUILD[kind](), None)) != draw(start(BUILD[kind](), None))


def wrapped(**options):
    return VecAggregateObservation(make_vec_env(Witness), warmup_steps=40, **options)


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1)


def test_a_loaded_agent_needs_its_groups(tmp_path):
    env = wrapped()
    ppo(env).learn(32).save(tmp_path / "model")
    checkpoint.save(env.abstraction, tmp_path / "groups.pt")
    model, fresh = PPO.load(tmp_path / "model"), wrapped()

    with pytest.raises(RuntimeError, match=r"checkpoint\.load"):
        fresh.reset()
    assert fresh.abstraction.steps == 0
    other = wrapped()
    other.warm_up(40)  # Meant for another agent.
    other.reset()
    checkpoint.load(fresh.abstraction, tmp_path / "groups.pt")
    model.predict(fresh.reset())
    evaluate_policy(model, env, 1)
    wrapped().reset()  # The agent has its groups now.

    with pytest.raises(RuntimeError, match="lacks the groups"):
        evaluate_policy(model, other, 1)
    with pytest.raises(RuntimeError, match="lacks the groups"):
        PPO.load(tmp_path / "model", other).learn(1)
    model = PPO.load(tmp_path / "model", env)
    del fresh
    wrapped().reset()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_evaluation_gets_the_training_groups_or_an_error(nested, warm):
    def evaluation():
        env = wrapped()
        if warm:
            env.reset()
        callback = EvalCallback(env, eval_freq=1 if nested else 8, n_eval_episodes=1, verbose=0)
        return env, EveryNTimesteps(8, callback) if nested else callback

    with pytest.raises(RuntimeError, match="abstraction=train_env"):
        ppo(wrapped()).learn(32, evaluation()[1])

    (eval_env, callback), env = evaluation(), wrapped()
    ppo(env).learn(32, [callback, AggregationCallback()])
    assert eval_env.abstraction is env.abstraction
