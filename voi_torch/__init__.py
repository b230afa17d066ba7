"""Shrink Markov chains and MDPs by value-of-information aggregation."""

# Lazy, so that the command's help need not wait for PyTorch.
lazy from voi_torch import abstraction, aggregator, chains, encoders, mdp, solver  # noqa: F401
lazy from voi_torch.abstraction import StateAbstraction
lazy from voi_torch.aggregator import (
    Aggregation,
    KLTerm,
    SquaredTerm,
    VoIAggregator,
    aggregate,
    evaluate_partition,
)
lazy from voi_torch.mdp import TabularMDP, TransitionCounts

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
