import copy
import pickle
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import (
    Line,
    Sabotage,
    Witness,
    counted,
    moves,
    play,
    small_block_mdp,
    witnessed,
)
from voi_torch.abstraction import StateAbstraction
from voi_torch.wrappers import AggregateObservation


def test_line_is_counted_and_mapped():
    env = AggregateObservation(Line(), warmup_steps=0)
    env.abstraction.set_labels([1, 1, 0])

    assert play(env, 4) == [1, 1, 0, 1, 1, 0, 1]
    assert moves(env.abstraction) == {(0, 1): 2, (1, 2): 2}
    assert env.step(0)[4] == {"ground_state": 1}
    assert env.observation_space == spaces.Discrete(3)


@expects_untrusted_groups
def test_first_reset_warms_up_once_and_keeps_the_seed():
    env = AggregateObservation(gym.make("Taxi-v4"), warmup_steps=300)

    observation, info = env.reset(seed=5)
    env.reset()

    assert env.abstraction.steps == 300
    assert info["ground_state"] == gym.make("Taxi-v4").reset(seed=5)[0]
    assert observation == env.abstraction.labels[info["ground_state"]]
    assert env.observation_space == spaces.Discrete(64)


def test_warm_up_can_be_explicit_or_replaced_by_logged_data():
    explicit = AggregateObservation(Witness())
    assert explicit.warm_up(70, seed=0) == 70
    explicit.reset()
    assert counted(explicit.abstraction) == witnessed([explicit.unwrapped.log])
    assert explicit.abstraction.steps == 70

    logged = StateAbstraction(3, 2)
    logged.observe([0, 1], [0, 0], [1.0, 1.0], [1, 2], [False, True])
    AggregateObservation(Line(), abstraction=logged).reset()
    assert (logged.steps, logged.version) == (2, 1)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("space", "stop"), [(None, 20), (spaces.Box(0, 1, (2,)), 20), (spaces.Box(0, 1, (2,)), 40)]
)
@expects_untrusted_groups
def test_an_interrupted_warm_up_is_finished_by_the_next_reset(space, stop, saved):
    class Interrupted(Witness):
        def step(self, action):
            if len(self.log) == stop and not hasattr(self, "done"):
                self.done = True
                raise KeyboardInterrupt
            return super().step(action)

    env = AggregateObservation(Interrupted(space), warmup_steps=50)
    with pytest.raises(KeyboardInterrupt):
        env.reset(seed=0)
    if saved:
        state, env = env.abstraction.state_dict(), AggregateObservation(env.env, warmup_steps=50)
        env.abstraction.load_state_dict(state)
    env.reset(seed=0)
    env.reset(seed=0)

    encoder = env.abstraction.encoder
    assert encoder.fixed and env.abstraction.steps == 50
    assert counted(env.abstraction) == witnessed([env.unwrapped.log[-50:]], encoder.encode)


@expects_untrusted_groups
def test_warm_up_uses_the_reset_options_and_draws_nothing():
    class Fussy(Line):
        def reset(self, *, seed=None, options=None):
            self.resets.append((options.pop("level"), self.render_mode))
            return super().reset(seed=seed)

    inner = Fussy()
    inner.render_mode, inner.resets = "human", []
    AggregateObservation(inner, warmup_steps=4).reset(options={"level": 3})

    assert inner.resets == [(3, None)] * 3 + [(3, "human")]


@pytest.mark.parametrize("how", ["eval", "frozen"])
def test_freezing_stops_counting_and_thawing_resumes(how):
    env = gym.wrappers.TimeLimit(AggregateObservation(Line(), warmup_steps=0), 10)
    abstraction = env.get_wrapper_attr("abstraction")

    def freeze(value):
        abstraction.train(not value) if how == "eval" else env.set_wrapper_attr("frozen", value)

    abstraction.set_labels([0, 1, 2])
    freeze(True)
    play(env, 601)
    assert (abstraction.steps, abstraction.version) == (0, 1)
    freeze(False)
    env.step(0)
    assert moves(abstraction) == {(1, 2): 1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"frozen": True}, "frozen"), ({"warmup_steps": 0, "online": False}, "online"), ({}, "eval")],
)
def test_a_wrapper_that_can_never_get_groups_says_so(options, cause):
    env = AggregateObservation(Line(), 2, **options)
    env.abstraction.train(cause != "eval")
    with pytest.warns(UserWarning, match=f"no groups.*{cause}"):
        env.reset()


@pytest.mark.parametrize("bad", [({"a": 0}, 1, 1), ({"a": 0, "b": 1}, 1)])
def test_extra_parts_of_an_observation_are_refused(bad):
    space = spaces.Tuple([spaces.Dict(a=spaces.Discrete(2)), spaces.Discrete(2)])
    env = AggregateObservation(Sabotage(Witness(space)), warmup_steps=0)
    env.reset(seed=0)
    env.env.bad = {"observation": bad}

    with pytest.raises(ValueError, match="parts, but its space has"):
        env.step(0)
    assert env.abstraction.steps == 0


def test_a_frozen_wrapper_follows_a_shared_abstraction_without_touching_it():
    space = spaces.MultiBinary(64)
    training = AggregateObservation(Witness(space, n=3), warmup_steps=50)
    evaluation = AggregateObservation(
        Witness(space, n=9), abstraction=training.abstraction, frozen=True
    )
    training.reset(seed=0)

    play(evaluation, 100)

    assert training.abstraction.steps == 50
    assert training.abstraction.encoder.n_seen == 3
    assert training.abstraction.encoder.training


def test_soft_observations_are_rows_of_psi():
    env = AggregateObservation(small_block_mdp(), 8, warmup_steps=600, soft=True)
    env.reset(seed=0)
    observation, *_, info = env.step(0)

    assert env.observation_space == spaces.Box(0, 1, (8,), np.float32)
    assert observation in env.observation_space
    expected = env.abstraction(torch.tensor(info["ground_state"]))
    np.testing.assert_allclose(observation, expected, atol=1e-6)
    assert observation.sum() == pytest.approx(1)


def test_continuous_actions_need_bins():
    with pytest.raises(TypeError, match="action_bins"):
        AggregateObservation(gym.make("Pendulum-v1"))
    env = AggregateObservation(gym.make("Pendulum-v1"), action_bins=3, warmup_steps=0)
    env.reset(seed=0)
    env.step(np.array([1.9], dtype=np.float32))

    assert [action for _, action, _ in counted(env.abstraction)] == [2]


SPACES = st.recursive(
    st.sampled_from(
        [
            spaces.Discrete(7, start=-3),
            spaces.MultiDiscrete([[2, 3], [4, 2]]),
            spaces.MultiBinary(3),
            spaces.MultiBinary(70),
            spaces.Box(-np.inf, np.inf, (2,)),
            spaces.Box(0, 255, (3, 3), np.uint8),
            spaces.Text(3),
        ]
    ),
    lambda part: (
        st.tuples(part, part).map(spaces.Tuple)
        | st.fixed_dictionaries({"b": part, "a": part}).map(spaces.Dict)
    ),
    max_leaves=3,
)


@given(SPACES, st.sampled_from([0, 40]), st.integers(1, 5), st.booleans(), st.integers(0, 99))
@expects_untrusted_groups
def test_any_space_is_counted_exactly_and_emits_inside_the_space(space, warmup, m, soft, seed):
    env = AggregateObservation(Witness(copy.deepcopy(space)), m, warmup_steps=warmup, soft=soft)

    seen = play(env, 40, seed)

    assert all(observation in env.observation_space for observation in seen)
    encode = env.abstraction.encoder.encode
    assert counted(env.abstraction) == witnessed([env.unwrapped.log], encode)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"reward": float("nan")}, "reward nan"),
        ({"reward": float("inf")}, "reward inf"),
        ({"observation": 6}, "Observation 6"),
        ({"observation": -1}, "Observation -1"),
    ],
)
def test_a_bad_step_is_named_and_invents_no_transition(bad, message):
    env = AggregateObservation(Sabotage(Witness(ending=0)), warmup_steps=0)
    log = env.unwrapped.log
    play(env, 10)
    env.env.bad = bad

    with pytest.raises(ValueError, match=message):
        env.step(0)
    assert counted(env.abstraction) == witnessed([log[:10]])
    play(env, 10, reset=False)

    # After a bad observation, nobody knows where the next step started.
    assert counted(env.abstraction) == witnessed([log[:10], log[11 + ("observation" in bad) :]])


def test_a_bad_action_is_refused_before_the_environment_moves():
    env = AggregateObservation(Line(), warmup_steps=0)
    env.reset()
    with pytest.raises(ValueError, match="Action 2"):
        env.step(2)
    env.step(1)

    assert counted(env.abstraction) == {(0, 1, 1): 1}


def test_an_inner_autoreset_is_not_a_transition():
    env = AggregateObservation(gym.wrappers.Autoreset(Line()), warmup_steps=0)
    env.reset()
    for _ in range(6):
        env.step(0)

    assert moves(env.abstraction) == {(0, 1): 2, (1, 2): 2}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"warmup_steps": -1}, ValueError, "warmup_steps"),
        ({"warmup": 0}, TypeError, "no option 'warmup'.*warmup_steps"),
        ({"max_groups": 0}, ValueError, "max_groups"),
        ({"abstraction": "a.pt"}, TypeError, "StateAbstraction"),
        ({"abstraction": StateAbstraction(4, 2)}, ValueError, "4 states"),
        ({"abstraction": StateAbstraction(3, 5)}, ValueError, "5 actions"),
        ({"abstraction": StateAbstraction(3, 2), "discount": 0.5}, ValueError, "discount"),
        ({"abstraction": StateAbstraction(3, 2), "max_groups": 2}, ValueError, "max_groups"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        AggregateObservation(Line(), **options)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "CartPole-v1"])
@pytest.mark.parametrize("options", [{"warmup_steps": 0}, {"warmup_steps": 260, "soft": True}])
@expects_untrusted_groups
def test_gymnasiums_checker_passes(env_id, options):
    check_env(AggregateObservation(gym.make(env_id), **options), skip_render_check=True)


@expects_untrusted_groups
def test_the_spec_rebuilds_the_wrapper_even_through_json(tmp_path):
    env = AggregateObservation(gym.make("FrozenLake-v1"), 5, warmup_steps=30, logdir=tmp_path)

    rebuilt = gym.make(EnvSpec.from_json(env.spec.to_json()))
    rebuilt.reset(seed=0)
    rebuilt.close()

    assert rebuilt.observation_space == spaces.Discrete(5)
    assert (rebuilt.abstraction.steps, env.abstraction.steps) == (30, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_made_in_mid_episode_goes_on_alike_and_alone(clone):
    env = AggregateObservation(small_block_mdp(), warmup_steps=0)
    play(env, 333)
    twin = clone(env)

    expected = play(env, 400, reset=False)
    assert twin.abstraction.steps == 333
    assert play(twin, 400, reset=False) == expected
    assert counted(twin.abstraction) == counted(env.abstraction)


def ids_after_play(**options):
    env = AggregateObservation(small_block_mdp(), **options)
    env.warm_up(260, seed=0)
    env.abstraction.set_labels(np.arange(60) % 7)
    env.abstraction.hold_ids = False
    play(env, 600)
    assert env.abstraction.steps == 860
    return env.abstraction.labels.tolist()


def test_ids_follow_the_data_unless_held_whatever_the_caller_holds():
    given, alone = [state % 7 for state in range(60)], ids_after_play()
    replay_buffer = deque([(0, 1, 0.0, 2)], maxlen=10_000)

    assert ids_after_play() == alone != given
    assert ids_after_play(online=False) == given
    assert len(replay_buffer) == 1


@pytest.mark.parametrize("outside", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
def test_a_warning_points_at_the_users_line(outside):
    env = outside(AggregateObservation(gym.make("FrozenLake-v1"), warmup_steps=20))
    with pytest.warns(UserWarning, match="The warm-up ended") as caught:
        env.reset(seed=0)

    assert caught[0].filename == __file__
