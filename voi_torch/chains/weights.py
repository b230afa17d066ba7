"""State weights for users who give none."""

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows
from voi_torch.chains.stationary import occupancy


def default_weights(rows: Rows) -> Tensor:
    """Return weights ``[B, n]`` that sum to 1 and leave no state out, in the rows' dtype.

    For an irreducible chain they are the stationary distribution. Otherwise that would be zero on
    the transient states, and any grouping of them would look perfect. So each closed class keeps
    its share of the states, spread by its own stationary distribution, and the transient states
    share theirs in proportion to the visits expected from a uniform start.
    """
    found = occupancy(rows)
    sizes = found.class_totals(torch.ones_like(found.within))
    return (found.within * sizes / rows.shape[1]).to(rows.dtype)
