"""Mending groups so that each one's action is legal for all of its states."""

import numpy as np

from voi_torch.abstraction.partition import overlap
from voi_torch.mdp.experience import number_distinct
from voi_torch.mdp.planning import Plan


def lawful_groups(
    plan: Plan, labels: np.ndarray, actions: np.ndarray, weights: np.ndarray, budget: int
) -> np.ndarray:
    """Move each state for which its group's action is illegal to the best group that suits it.

    A group's action is the one that most of its weight wants. The arrays are over the states that
    were left. A state stays only if the budget has no room for any of its legal actions.
    """
    e, legal = plan.experience, plan.experience.legal
    assert legal is not None
    states, labels = np.flatnonzero(e.visits > 0), labels.copy()
    votes = overlap(labels, actions, weights, (budget, e.n_actions))
    mass, wanted = votes.sum(axis=1), votes.argmax(axis=1)
    values = np.bincount(labels, weights * plan.values[states], budget)
    values = values / np.bincount(labels, weights, budget).clip(min=1e-300)
    while len(lost := np.flatnonzero(~legal.allows(states, wanted[labels]))):
        groups, rows = np.flatnonzero(mass), states[lost, None]
        regrets = plan.values[rows] - plan.q_values[plan.choices.find(rows, wanted[groups])]
        costs = regrets + np.abs(plan.values[rows] - values[groups])
        suits = legal.allows(rows, wanted[groups])
        placed = suits.any(axis=1)
        labels[lost[placed]] = groups[np.where(suits, costs, np.inf).argmin(axis=1)[placed]]
        # The rest need another action: in an empty group, or in one whose action is also another's.
        free = (mass == 0) | (np.bincount(wanted[groups], minlength=e.n_actions)[wanted] > 1)
        if placed.all() or not free.any():
            break
        stranded, group = lost[~placed], np.where(free, mass, np.inf).argmin()
        wanted[group] = legal.rows(states[stranded]).sum(axis=0).argmax()
        mass[group], values[group] = 1.0, plan.values[states[stranded]].mean()
    return number_distinct(labels, budget)[1]
