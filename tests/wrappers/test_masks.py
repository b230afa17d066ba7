"""Action masks bind the warm-up, the planner and the reduced MDP."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv

from voi_torch import StateAbstraction, TransitionCounts
from voi_torch.sb3 import VecAggregateObservation
from voi_torch.wrappers import AggregateObservation, vector


class Strict(gym.Env):
    """A line of 7 states in which only action ``state % 2`` is legal, as its info says."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)

    def mask(self):
        return np.array([self.position % 2 == 0, self.position % 2], np.int8) * (self.position < 6)

    def see(self):
        return self.position, {"action_mask": self.mask()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.see()

    def step(self, action):
        assert self.mask()[action], "An illegal action."
        self.position += 1
        observation, info = self.see()
        return observation, 1.0, self.position == 6, False, info


class StrictByMethod(Strict):
    action_masks = Strict.mask

    def see(self):
        return self.position, {}


class StrictAndReal(Strict):
    observation_space = spaces.Box(0, 7, (1,))

    def see(self):
        seen = np.float32([self.position + self.np_random.random() / 10])
        return seen, {"action_mask": self.mask()}


def in_mode(mode):
    return lambda make: SyncVectorEnv([make] * 3, autoreset_mode=mode)


WRAPPERS = {
    "single": (AggregateObservation, lambda make: make()),
    **{mode.name: (vector.AggregateObservation, in_mode(mode)) for mode in AutoresetMode},
    "listed": (vector.AggregateObservation, lambda x: DictInfoToList(in_mode("SameStep")(x))),
    "sb3": (VecAggregateObservation, lambda make: DummyVecEnv([make] * 3)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [Strict, StrictByMethod])
@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("max_groups", [2, 7])
def test_no_illegal_action_is_taken_or_planned(kind, make, max_groups):
    wrapper, build = WRAPPERS[kind]
    env = wrapper(build(make), max_groups)
    env.reset()
    abstraction, legal = env.abstraction, [0, 1, 0, 1, 0, 1]

    assert abstraction.steps < 2000
    assert abstraction.policy()[:6].tolist() == legal
    assert abstraction.q_values().argmax(1)[:6].tolist() == legal
    assert abstraction.reduced_mdp().solve().policy[abstraction.labels][:6].tolist() == legal


def test_with_one_group_the_policy_still_gives_each_state_a_legal_action():
    env = AggregateObservation(Strict(), 1)
    env.reset()

    assert env.abstraction.policy()[:6].tolist() == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("kind", ["single", "NEXT_STEP"])
@pytest.mark.parametrize("options", [{"encoder": "tree"}, {"action_bins": 1}])
def test_masks_bind_while_cells_move_and_where_actions_are_ignored(kind, options):
    wrapper, build = WRAPPERS[kind]
    env = wrapper(build(StrictAndReal), warmup_steps=900, **options)
    env.reset()

    if "encoder" in options:
        states = env.abstraction.encoder.encode_batch(np.arange(6)[:, None] + 0.05)
        assert env.abstraction.policy(states).tolist() == [0, 1, 0, 1, 0, 1]
    assert env.abstraction.steps >= 900


@pytest.mark.parametrize("heeded", [True, False])
def test_taxi_keeps_to_its_mask_unless_told_not_to(heeded):
    env = AggregateObservation(gym.make("Taxi-v4"), action_masks=heeded)
    env.reset()
    legal = np.array([env.unwrapped.action_mask(state) for state in range(500)], bool)
    visits = env.abstraction.counts.visits().numpy()

    assert (visits[~legal].sum() == 0) == heeded
    assert env.abstraction.diagnose().good


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("objective", ["control", "dynamics"])
def test_a_groups_action_is_legal_for_all_of_its_states(seed, objective):
    rng, n, n_actions = np.random.default_rng(seed), 120, 5
    legal = rng.random((n, n_actions)) < 0.3
    legal[np.arange(n), rng.integers(n_actions, size=n)] = True
    successors, rewards = rng.integers(n, size=legal.shape), rng.normal(size=legal.shape)
    # Illegal steps are counted too, and pay best.
    states, actions = np.tile(np.argwhere(np.ones_like(legal)), (3, 1)).T
    abstraction = StateAbstraction(n, n_actions, 6, objective=objective)
    abstraction.restrict(np.arange(n), legal)
    abstraction.observe(
        states, actions, (rewards + 9 * ~legal)[states, actions], successors[states, actions]
    )
    policy = abstraction.reduced_mdp().solve().policy[abstraction.labels].numpy()

    assert legal[np.arange(n), policy].all()


@pytest.mark.parametrize("as_tuple", [False, True])
def test_each_axis_of_an_action_may_have_its_own_mask(as_tuple):
    class Axes(gym.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 3])

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": ([0, 1], [1, 0, 1]) if as_tuple else [0, 1, 1, 0, 1]}

        def step(self, action):
            return 0, float(action[1]), True, False, {}

    env = AggregateObservation(Axes(), warmup_steps=300)
    env.reset()

    assert env.abstraction.counts.visits()[0].nonzero().ravel().tolist() == [3, 5]


@pytest.mark.parametrize("n_actions", [3, 3000])
def test_a_state_that_was_never_left_gets_a_legal_action(n_actions):
    abstraction = StateAbstraction(4, n_actions)
    abstraction.restrict([1, 2], np.eye(n_actions)[[2, 1]])
    abstraction.observe([0], [0], [1.0], [1])

    assert abstraction.q_values([1, 2]).argmax(1).tolist() == [2, 1]
    assert abstraction.policy([1, 2]).tolist() == [2, 1]
    assert [abstraction.explore(state) for state in (1, 2)] == [2, 1]


def test_masks_that_vary_leave_what_is_always_legal_and_are_saved_and_merged():
    counts, other, loaded = (TransitionCounts(3, 10) for _ in range(3))
    counts.restrict([0, 1], np.eye(10)[[0, 1]] + np.eye(10)[9])
    other.restrict([0, 1], np.eye(10)[[9, 2]])
    loaded.load_state_dict(counts.merge(other).state_dict())

    assert [loaded.masks.actions(state) for state in range(3)] == [[9], [1, 2, 9], None]


@pytest.mark.parametrize(
    ("mask", "message"), [([1], "each of the 2"), ([0, 5], "a 0 or a 1"), ([0, 0], "allows an")]
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        StateAbstraction(3, 2).explore(0, mask)


@pytest.mark.parametrize("make", [Strict, StrictByMethod])
@pytest.mark.parametrize("kind", ["single", "sb3"])
def test_maskable_ppo_runs_behind_the_wrapper(kind, make):
    wrapper, build = WRAPPERS[kind]
    env = wrapper(build(make), warmup_steps=60)
    model = MaskablePPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1).learn(96)

    assert env.abstraction.steps == 60 + model.num_timesteps
