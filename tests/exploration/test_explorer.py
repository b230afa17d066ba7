"""What the warm-up's actions head for."""

import numpy as np
import pytest

from voi_torch import StateAbstraction, TransitionCounts
from voi_torch.exploration.explorer import Explorer
from voi_torch.mdp.experience import RewardScale


def explorer_after(steps, cells=False):
    """Plan from (state, action, reward, successor, terminated) among states that start at 0."""
    counts = TransitionCounts(9, 2)
    counts.observe(*map(list, zip(*steps, strict=True)))
    states, experience = counts.experience()
    scale, rows = RewardScale.of(experience), np.column_stack([states, states])
    return Explorer.planned(rows, experience.rescaled(scale), scale, 0.9, 0, cells)


def share_of_action_1(explorer):
    return np.mean([explorer.act(0) for _ in range(1000)])


def test_a_reward_for_staying_does_not_hold_it_back_from_a_far_untried_pair():
    steps = [(0, 0, 1.0, 0, False), (0, 1, 0.0, 1, False), (1, 0, 0.0, 0, False)]

    assert share_of_action_1(explorer_after(steps)) == 1
    # In cells it is not worth a detour, and a tenth of the actions are random.
    assert share_of_action_1(explorer_after(steps, cells=True)) == pytest.approx(0.05, abs=0.02)


def test_an_unlucky_action_gets_another_try():
    steps = [(0, 0, float(turn % 2), 0, True) for turn in range(100)] + [(0, 1, 0.2, 0, True)]

    assert share_of_action_1(explorer_after(steps)) == 1
    assert share_of_action_1(explorer_after(steps, cells=True)) < 0.1


def test_with_no_reward_it_goes_where_the_tries_are_fewest():
    assert (
        share_of_action_1(explorer_after([(0, 0, 0.0, 0, True)] * 9 + [(0, 1, 0.0, 0, True)])) == 1
    )


def test_values_follow_a_sure_outcome_at_once():
    explorer = explorer_after([(0, 0, 1.0, 0, True), (0, 1, 0.5, 0, True)] * 50)
    explorer.learn(0, 0, 0.0, 0, ended=True)

    assert explorer.act(0) == 1


def test_it_plans_anew_after_something_new_but_not_at_every_step():
    explorer = explorer_after([(0, 0, 1.0, 0, False), (0, 1, 0.0, 0, False)])
    for _ in range(100):
        explorer.learn(0, 0, 1.0, 0, ended=False)
    assert not explorer.stale
    explorer.learn(1, 0, 1.0, 0, ended=False)
    assert explorer.stale

    explorer = explorer_after([(0, 0, 1.0, 0, False), (0, 1, 0.0, 0, False)])
    explorer.learn(1, 0, 1.0, 0, ended=False)
    assert not explorer.stale
    explorer.learn(0, 0, 50.0, 0, ended=False)  # Far outside the rewards that set its optimism.
    assert explorer.stale


@pytest.mark.parametrize(
    ("objective", "least", "most"), [("control", 0.9, 1), ("dynamics", 0.4, 0.6)]
)
def test_rewards_draw_it_unless_the_objective_ignores_them(objective, least, most):
    abstraction, actions = StateAbstraction(1, 2, objective=objective), []
    for _ in range(200):
        actions.append(abstraction.explore(0))
        abstraction.record(0, actions[-1], float(actions[-1]), 0, True)

    assert least < np.mean(actions) < most
