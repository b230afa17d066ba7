"""The one solver: pure tensor functions over state weights and a list of terms.

Every tensor has a leading batch axis ``B``. Call these under ``voi_torch._runtime.plain_tensors``.

>>> problem = Problem(weights, [KLTerm(rows), SquaredTerm(features)])  # doctest: +SKIP
>>> labels = partition(problem, n_groups=8)  # doctest: +SKIP
"""

from voi_torch.solver.critical import split_strengths
from voi_torch.solver.free_energy import FreeEnergy, relax, trace_updates
from voi_torch.solver.hierarchy import merge_tree
from voi_torch.solver.moves import Mover
from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.regroup import best_partners, merge_down, propose_splits
from voi_torch.solver.search import partition
from voi_torch.solver.soft import solve_soft
from voi_torch.solver.steps import CountTerm, StepTerm
from voi_torch.solver.terms import KLTerm, SquaredTerm, Term
from voi_torch.solver.updates import assign_states, harden, information, nearest_groups

__all__ = [
    "CountTerm",
    "FreeEnergy",
    "Groups",
    "KLTerm",
    "Mover",
    "Problem",
    "SquaredTerm",
    "StepTerm",
    "Term",
    "assign_states",
    "best_partners",
    "harden",
    "information",
    "merge_down",
    "merge_tree",
    "nearest_groups",
    "partition",
    "propose_splits",
    "relax",
    "solve_soft",
    "split_strengths",
    "trace_updates",
]
