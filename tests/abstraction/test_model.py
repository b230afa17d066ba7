"""The planner's model of decoded states, on hand-worked cases."""

import numpy as np
import pytest

from voi_torch import TransitionCounts
from voi_torch.abstraction.decoding import Decoding, could_help, helps
from voi_torch.abstraction.model import Model
from voi_torch.mdp.experience import RewardScale
from voi_torch.mdp.planning import Plan


def experience_of(*columns):
    counts = TransitionCounts(2000, 2)
    counts.observe(*columns)
    return counts.experience()[1]


def one_class(experience, sureness=1.0, strength=4.0):
    n = experience.n_states
    decoding = Decoding(np.zeros((n, 1), dtype=int), np.full((n, 1), 1.0) * sureness, strength)
    return Model(np.arange(n), experience, RewardScale(0, 1, 0, 1), 0.9, decoding)


def test_a_states_own_steps_correct_its_class():
    states = np.repeat([0, 1], 4)
    model = one_class(experience_of(states, 0, 1.0 * states, states, True))

    assert model.q_values(np.arange(2))[:, 0] == pytest.approx([0.25, 0.75])


def test_a_state_in_which_episodes_only_end_joins_no_class():
    model = one_class(experience_of([0, 1], 0, 1.0, [1, 2], [False, True]))

    assert model.units[0] == model.units[1] != model.units[2]


def test_an_unseen_state_is_valued_like_those_seen_least():
    states = np.array([0] * 9 + [1])
    experience = experience_of(states, 0, 1.0 * states, states, True)
    model = Model(np.arange(2), experience, RewardScale(0, 1, 0, 1), 0.9)

    assert model.typical_q_values[0] == pytest.approx(25 / 26)


@pytest.mark.parametrize(("sureness", "action"), [(0.95, 0), (0.8, 1)])
def test_a_state_explores_with_its_class_unless_that_is_in_doubt(sureness, action):
    # State 0 has not tried action 1, which state 1 found to be worse.
    experience = experience_of([0, 1, 1], [0, 0, 1], [1.0, 1.0, 0.0], 0, True)
    explorer = one_class(experience, np.array([[sureness], [1]])).explorer(0, True)

    assert explorer.act(0) == action


def test_a_decoded_explorer_waits_for_the_next_refit():
    explorer = one_class(experience_of([0, 1], [0, 1], [1.0, 0.0], 0, True)).explorer(0, True)
    for state in range(2, 100):
        explorer.learn(state, 0, 1.0, state, ended=True)

    assert not explorer.stale


def fanning_out(n_states, branching, tries):
    """Return ``tries`` steps from each state, spread at random over ``branching`` successors."""
    states = np.arange(n_states).repeat(tries)
    successors = np.random.default_rng(0).integers(branching, size=len(states))
    return experience_of(states, 0, 0.0, successors)


@pytest.mark.parametrize(
    ("branching", "tries", "expected"), [(6, 10, True), (3, 10, False), (6, 100, False)]
)
def test_decoding_could_help_states_with_many_successors_and_few_steps(branching, tries, expected):
    assert could_help(fanning_out(200, branching, tries)) == expected


@pytest.mark.parametrize(
    ("n_states", "branching", "tries", "strength", "expected"),
    [
        (200, 6, 10, 30, True),
        (200, 6, 10, 20, False),
        (20, 6, 10, 1000, False),
        (200, 20, 10, 50, True),
        (200, 20, 10, 30, False),
        (2000, 20, 2, 1, True),
    ],
)
def test_classes_are_kept_if_they_are_worth_more_than_a_states_own_steps(
    n_states, branching, tries, strength, expected
):
    decoding = Decoding(np.zeros((0, 1)), np.zeros((0, 1)), strength)

    assert helps(fanning_out(n_states, branching, tries), decoding) == expected


def test_a_gain_within_the_solvers_precision_is_no_stake():
    plans = [Plan(experience_of([0, 0], [0, 1], [1.0, best], 0), 0.9) for best in (1.0001, 2.0)]

    assert [plan.stake for plan in plans] == pytest.approx([0, 5], rel=1e-2)
