import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Line, Sabotage, Witness, counted, moves, witnessed
from voi_torch import wrappers
from voi_torch.wrappers.vector import AggregateObservation

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
ZERO = np.zeros(1, dtype=int)


@pytest.mark.parametrize(("mode", "episodes"), [(NEXT, 2), (SAME, 3)])
def test_six_steps_of_line(mode, episodes):
    envs = AggregateObservation(SyncVectorEnv([Line], autoreset_mode=mode), warmup_steps=0)
    envs.reset()
    for _ in range(6):
        envs.step(ZERO)

    assert moves(envs.abstraction) == {(0, 1): episodes, (1, 2): episodes}


@pytest.mark.parametrize("soft", [False, True])
def test_the_final_observation_is_mapped(soft):
    inner = SyncVectorEnv([Line], autoreset_mode=SAME)
    envs = AggregateObservation(inner, warmup_steps=0, soft=soft)
    envs.abstraction.set_labels([0, 0, 1])
    envs.reset()
    envs.step(ZERO)

    observations, *_, info = envs.step(ZERO)

    read = np.argmax if soft else int
    assert (read(observations[0]), read(info["final_obs"][0])) == (0, 1)
    assert info["final_obs"][0] in envs.single_observation_space
    assert (info["ground_state"][0], info["final_info"]["ground_state"][0]) == (0, 2)


def drive(envs, script, seed=0):
    """Follow a script of steps (``None``) and reset masks, checking what is emitted."""
    rng = np.random.default_rng(seed)
    envs.reset(seed=seed)
    for mask in script:
        if mask is None:
            observations, _, *ends, info = envs.step(rng.integers(2, size=envs.num_envs))
            mask = (ends[0] | ends[1]) & (envs.autoreset_mode is DISABLED)
        if np.any(mask):
            options = None if np.all(mask) else {"reset_mask": np.array(mask)}
            observations, info = envs.reset(options=options)
        assert observations in envs.observation_space
        assert (observations == envs.abstraction.ids_of(info["ground_state"])).all()
        info["ground_state"][:] = 0  # What the caller does with it must not matter.


MASKS = st.lists(st.booleans(), min_size=3, max_size=3).filter(any)
SCRIPTS = st.lists(st.one_of(st.none(), st.none(), MASKS), min_size=10, max_size=60)
SPACES = [None, spaces.Dict(b=spaces.Box(0, 1, (2,)), a=spaces.Discrete(3, start=1))]


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
@given(SCRIPTS, st.sampled_from([0, 25]), st.booleans(), st.sampled_from(SPACES), st.integers(0, 9))
@expects_untrusted_groups
def test_no_transition_is_lost_or_invented(mode, script, warmup, copies, space, seed):
    inner = SyncVectorEnv([lambda: Witness(space)] * 3, copy=copies, autoreset_mode=mode)
    envs = AggregateObservation(inner, 3, warmup_steps=warmup)

    drive(envs, script, seed)

    logs = inner.get_attr("log")
    assert counted(envs.abstraction) == witnessed(logs, envs.abstraction.encoder.encode)
    ends = sum(terminated for log in logs for *_, terminated in log)
    assert envs.abstraction.counts.terminations().sum() == ends


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
@expects_untrusted_groups
def test_worker_processes_are_counted_exactly(mode, shared_memory):
    inner = AsyncVectorEnv([Witness] * 2, shared_memory=shared_memory, autoreset_mode=mode)
    envs = AggregateObservation(inner, warmup_steps=20)
    try:
        drive(envs, [None, None, [True, False], None, [True, True]] * 15)
        assert counted(envs.abstraction) == witnessed(inner.get_attr("log"))
    finally:
        envs.close()


def test_stepping_a_finished_worker_is_not_counted():
    class Overrun(Line):
        def step(self, action):
            self.position = min(self.position, 1)
            return super().step(action)

    inner = AsyncVectorEnv([Overrun], autoreset_mode=DISABLED)
    envs = AggregateObservation(inner, warmup_steps=0)
    envs.reset()
    for _ in range(5):
        envs.step(ZERO)
    envs.close()

    assert moves(envs.abstraction) == {(0, 1): 1, (1, 2): 1}


def test_a_native_environment_that_ignores_the_mask_loses_no_step():
    envs = AggregateObservation(gym.make_vec("CartPole-v1", num_envs=4), warmup_steps=0)
    envs.reset(seed=0)
    paid = 0
    for _ in range(60):
        _, rewards, terminated, *_ = envs.step(np.zeros(4, dtype=int))
        paid += rewards.sum()  # Every real step pays 1.
        if terminated.any() and not terminated.all():
            envs.reset(options={"reset_mask": ~terminated})

    assert envs.abstraction.steps == paid


def test_a_bad_reward_is_named_and_later_steps_are_right():
    inner = SyncVectorEnv([lambda: Sabotage(Witness(ending=0))] * 2)
    envs = AggregateObservation(inner, warmup_steps=0)
    drive(envs, [None] * 3)
    inner.envs[1].bad = {"reward": np.nan}

    with pytest.raises(ValueError, match=r"reward nan \(item 1"):
        envs.step(np.zeros(2, dtype=int))
    envs.step(np.zeros(2, dtype=int))

    logs = inner.get_attr("log")
    assert counted(envs.abstraction) == witnessed([log[:3] + log[4:] for log in logs])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_remembers_the_pending_reset(clone):
    envs = AggregateObservation(SyncVectorEnv([Line]), warmup_steps=0)
    drive(envs, [None, None])
    twin = clone(envs)
    twin.step(ZERO)
    twin.step(ZERO)

    assert moves(twin.abstraction) == {(0, 1): 2, (1, 2): 1}
    assert envs.abstraction.steps == 2


def test_an_unknown_autoreset_mode_is_refused():
    inner = gym.make_vec("CartPole-v1", 2)
    inner.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        AggregateObservation(inner)


def test_each_wrapper_points_to_the_other():
    with pytest.raises(TypeError, match=r"wrappers\.vector\.AggregateObservation"):
        wrappers.AggregateObservation(SyncVectorEnv([Line]))
    with pytest.raises(TypeError, match=r"wrappers\.AggregateObservation"):
        AggregateObservation(Line())


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_independent_wrappers_inside_a_vector_environment_are_caught(vector):
    envs = vector([lambda: wrappers.AggregateObservation(Line())] * 2)
    with pytest.raises(RuntimeError, match="Wrap the vector environment itself"):
        envs.reset()
    envs.close(terminate=True)


@pytest.mark.parametrize(("vector", "frozen"), [(SyncVectorEnv, False), (AsyncVectorEnv, True)])
def test_shared_or_frozen_wrappers_inside_a_vector_environment_are_allowed(vector, frozen):
    shared = wrappers.AggregateObservation(Line()).abstraction
    shared.set_labels([1, 1, 0])
    make = lambda: wrappers.AggregateObservation(Line(), abstraction=shared, frozen=frozen)  # noqa: E731
    envs = vector([make] * 2)

    assert envs.reset()[0].tolist() == [1, 1]
    envs.close()
