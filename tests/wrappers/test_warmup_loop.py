from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.marks import expects_untrusted_groups
from voi_torch import StateAbstraction
from voi_torch.wrappers import AggregateObservation, vector
from voi_torch.wrappers.spaces import make_actions, make_encoder
from voi_torch.wrappers.warmup import most_steps, warm_up


class Drift(gym.Env):
    """A random walk that logs its true transitions, and reuses its observation's buffer."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, log, as_dict=False):
        self.log, self.as_dict, self.at, self.resets = log, as_dict, np.zeros(2), 0
        if as_dict:
            self.observation_space = spaces.Dict(
                at=Drift.observation_space, side=spaces.Discrete(2)
            )

    def see(self, at):
        return {"at": at, "side": int(at[0] > 0)} if self.as_dict else at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.normal(size=2)
        return self.see(self.at), {}

    def step(self, action):
        before = self.at.copy()
        self.at += self.np_random.normal(size=2) + action - 5.5
        self.log.append((self.see(before), int(action) - 5, self.see(self.at.copy())))
        return self.see(self.at), float(self.at[0] > 0), bool(abs(self.at[0]) > 4), False, {}


class Trap(gym.Env):
    """Falls into state 1 at once, pays nothing and never ends."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 0.0, False, False, {}


def build(env, **options):
    encoder, actions = make_encoder(env.observation_space), make_actions(env.action_space)
    return StateAbstraction(
        encoder.n_states, actions.n_actions, encoder=encoder, **options
    ), actions


def assert_counts_match(abstraction, log):
    encode, counts = abstraction.encoder.encode, abstraction.counts.to_tensor()
    found = dict(
        zip(map(tuple, counts.indices().T.tolist()), counts.values().tolist(), strict=True)
    )
    assert abstraction.steps == len(log)
    assert found == Counter((encode(x), action, encode(y)) for x, action, y in log)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("steps", [1, 2100])
def test_every_step_is_counted_once_in_the_final_cells(steps, as_dict):
    env = Drift([], as_dict)
    abstraction, actions = build(env)

    assert warm_up(env, abstraction, actions, steps, seed=0, progress=False) == steps

    assert not abstraction.encoder.adaptive
    assert_counts_match(abstraction, env.log)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
@expects_untrusted_groups
def test_many_environments_are_recounted_exactly(mode):
    log = []
    env = gym.vector.SyncVectorEnv([lambda: Drift(log, True)] * 3, copy=False, autoreset_mode=mode)
    env = vector.AggregateObservation(env)

    assert 1200 <= env.warm_up(1200, seed=0) < 1203
    assert_counts_match(env.abstraction, log)


@pytest.mark.parametrize("warmup_steps", [0, 300])
@expects_untrusted_groups
def test_cells_never_move_under_counts_that_cannot_be_redone(warmup_steps):
    inner = Drift([])
    env = AggregateObservation(inner, warmup_steps=warmup_steps)
    env.reset(seed=0)
    for _ in range(300):
        if env.step(5)[2]:
            env.reset()
    env.warm_up(600)

    assert_counts_match(env.abstraction, inner.log)


def test_an_interrupted_recount_leaves_the_old_cells_and_all_counts(monkeypatch):
    env = Drift([])
    abstraction, actions = build(env)
    cell = abstraction.encoder.encode([1.0, -1.0])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(abstraction, "observe", interrupt)
    with pytest.raises(KeyboardInterrupt):
        warm_up(env, abstraction, actions, 1000, seed=0, progress=False)

    assert abstraction.encoder.encode([1.0, -1.0]) == cell
    assert_counts_match(abstraction, env.log)


def test_an_episode_that_never_ends_is_restarted_without_inventing_a_step(capsys):
    abstraction, actions = build(Trap())

    warm_up(Trap(), abstraction, actions, 2500)

    assert abstraction.counts.to_tensor().to_dense().sum(1).tolist() == [[0, 3], [0, 2497]]
    assert "Warm-up" in capsys.readouterr().err


def test_it_stops_when_ready_and_a_seed_repeats_it():
    runs = []
    for _ in range(2):
        env = gym.make("voi_torch.envs:voi_torch/Maze-v0")
        abstraction, actions = build(env)
        runs.append((warm_up(env, abstraction, actions, seed=1), abstraction.labels.tolist()))

    assert abstraction.warmed_up
    assert runs[0] == runs[1]
    assert runs[0][0] < 20_000


def test_a_frozen_abstraction_and_bad_step_counts_are_refused():
    abstraction, actions = build(Trap())
    with pytest.raises(ValueError, match="is -1"):
        warm_up(Trap(), abstraction, actions, -1)
    with pytest.raises(RuntimeError, match="frozen"):
        warm_up(Trap(), abstraction.eval(), actions, 10)


def test_actions_are_held_until_there_is_something_to_aim_for():
    env = AggregateObservation(gym.make("MountainCar-v0"), warmup_steps=20_000)
    env.reset(seed=0)

    assert env.abstraction.reduced_mdp().terminations.max() > 0


def test_cells_get_a_shorter_limit_than_states_that_can_all_be_tried():
    assert [most_steps(build(env)[0]) for env in (Drift([]), Trap())] == [90_000, 990_000]
