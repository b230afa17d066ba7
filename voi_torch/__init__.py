"""Shrink Markov chains and MDPs by value-of-information aggregation."""

from voi_torch import chains
from voi_torch.abstraction import StateAbstraction
from voi_torch.aggregator import (
    Aggregation,
    KLTerm,
    SquaredTerm,
    VoIAggregator,
    aggregate,
    evaluate_partition,
)
from voi_torch.mdp import TabularMDP, TransitionCounts

__all__ = [
    "Aggregation",
    "KLTerm",
    "SquaredTerm",
    "StateAbstraction",
    "TabularMDP",
    "TransitionCounts",
    "VoIAggregator",
    "aggregate",
    "chains",
    "evaluate_partition",
]
