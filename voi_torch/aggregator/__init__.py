"""Aggregation of Markov chains: the function, its result and the module."""

from voi_torch.aggregator.fitting import aggregate, evaluate_partition
from voi_torch.aggregator.module import VoIAggregator
from voi_torch.aggregator.result import Aggregation, Level, Timescales
from voi_torch.solver.terms import KLTerm, SquaredTerm

__all__ = [
    "Aggregation",
    "KLTerm",
    "Level",
    "SquaredTerm",
    "Timescales",
    "VoIAggregator",
    "aggregate",
    "evaluate_partition",
]
