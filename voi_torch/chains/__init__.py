"""The Markov chain toolkit.

Every function takes a row-stochastic matrix as a tensor, an array or nested lists, ``[..., n, n]``,
or as one sparse matrix, and returns tensors on its device. A DataFrame, a NetworkX graph or a
``Named`` matrix also names the states: other arguments are then matched to them by name, and
results are in the order of ``state_names``.
"""

from voi_torch.chains.comparison import divergence
from voi_torch.chains.counting import count_transitions, from_counts
from voi_torch.chains.decomposable import (
    Courtois,
    coupling,
    courtois,
    courtois_error_orders,
    nearly_decomposable,
)
from voi_torch.chains.dynamics import evolve, n_step, path_probability, sample
from voi_torch.chains.passage import absorption_probabilities, mean_passage_times
from voi_torch.chains.relaxation import timescales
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
from voi_torch.chains.tables import Named
from voi_torch.chains.validation import state_names

__all__ = [
    "Classes",
    "Courtois",
    "Named",
    "absorption_probabilities",
    "communicating_classes",
    "count_transitions",
    "coupling",
    "courtois",
    "courtois_error_orders",
    "divergence",
    "evolve",
    "from_counts",
    "is_irreducible",
    "is_primitive",
    "mean_passage_times",
    "n_step",
    "nearly_decomposable",
    "path_probability",
    "period",
    "periods",
    "reachable",
    "sample",
    "state_names",
    "stationary_distribution",
    "stationary_distributions",
    "timescales",
]
