"""Counts, tabular models, planning, and the terms that describe an MDP to the solver."""

from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.tabular import Solution, TabularMDP

__all__ = ["Solution", "TabularMDP", "TransitionCounts"]
