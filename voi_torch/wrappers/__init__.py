"""Gymnasium wrappers that replace observations by the ids of their groups."""

from voi_torch.wrappers import vector
from voi_torch.wrappers.single import AggregateObservation

__all__ = ["AggregateObservation", "vector"]
