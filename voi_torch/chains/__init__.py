"""The Markov chain toolkit.

Every function takes a row-stochastic matrix as a tensor, an array or nested lists, ``[..., n, n]``,
or as one sparse matrix, and returns tensors on its device.
"""

from voi_torch.chains.comparison import divergence
from voi_torch.chains.counting import count_transitions
from voi_torch.chains.decomposable import (
    Courtois,
    coupling,
    courtois,
    courtois_error_orders,
    nearly_decomposable,
)
from voi_torch.chains.dynamics import evolve, n_step, path_probability, sample
from voi_torch.chains.stationary import stationary_distribution, stationary_distributions
from voi_torch.chains.structure import (
    Classes,
    communicating_classes,
    is_irreducible,
    is_primitive,
    period,
    periods,
    reachable,
)

__all__ = [
    "Classes",
    "Courtois",
    "communicating_classes",
    "count_transitions",
    "coupling",
    "courtois",
    "courtois_error_orders",
    "divergence",
    "evolve",
    "is_irreducible",
    "is_primitive",
    "n_step",
    "nearly_decomposable",
    "path_probability",
    "period",
    "periods",
    "reachable",
    "sample",
    "stationary_distribution",
    "stationary_distributions",
]
