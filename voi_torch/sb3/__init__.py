"""Adapters for Stable-Baselines3, which the ``sb3`` extra installs."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "voi_torch.sb3 needs Stable-Baselines3: pip install stable-baselines3",
        name="stable_baselines3",
    )

from voi_torch.sb3.callback import AggregationCallback
from voi_torch.sb3.wrapper import VecAggregateObservation

__all__ = ["AggregationCallback", "VecAggregateObservation"]
