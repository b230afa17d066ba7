"""The online object: counts, a refit schedule, stable ids and hooks."""

from voi_torch.abstraction.module import StateAbstraction
from voi_torch.abstraction.report import RefitReport

__all__ = ["RefitReport", "StateAbstraction"]
