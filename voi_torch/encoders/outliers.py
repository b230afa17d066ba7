"""Outliers among observations, and which of them are bad readings, such as a sensor's -9999."""

import numpy as np
import torch
from scipy.special import chdtr
from torch import Tensor

from voi_torch.latent.sample import Sample, means

#: At most one value in this many, at each end, can be an outlier.
_RARITY = 50
#: The chance that bad readings pass for a rare state, and the fewest that can show they are one.
_FALSE_ALARMS, _LEAST_VISITS = 1e-3, 5


def inlier_range(columns: np.ndarray, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and greatest value of each row of ``[d, N]``, without its outliers.

    The range starts between two quantiles, and keeps taking in the values that lie within ``gap``
    times its width, as Tukey's fences do once. So a long tail is kept, and only values beyond a
    wide empty stretch are left out. A range of no width takes in the nearest other value.
    """
    n = columns.shape[1]
    k = min(n // _RARITY + 1, (n - 1) // 2)
    lowest = np.partition(columns, k)[:, : k + 1]
    highest = np.partition(columns, n - 1 - k)[:, n - 1 - k :]
    low, high = lowest[:, -1:].astype(np.float64), highest[:, :1].astype(np.float64)
    tails = np.hstack([lowest, highest]).astype(np.float64)
    while True:
        beyond = np.maximum(low - tails, tails - high)
        nearest = beyond.min(1, keepdims=True, where=beyond > 0, initial=np.inf)
        inside = beyond <= np.where(high > low, gap * (high - low), nearest)
        if not (inside & (beyond > 0)).any():
            return low[:, 0], high[:, 0]
        low, high = np.minmax(np.where(inside, tails, low), axis=1, keepdims=True)


def bad_readings(sample: Sample, low: Tensor, high: Tensor, factor: float) -> Tensor:
    """Mark the points that hold a value outside its inlier range for no reason, ``[K]``.

    A rare state may show outliers too. These signs keep them:

    - Some feature's range is within ``factor`` of their size, as with a pixel that is seldom lit.
    - They follow points that are alike, where bad readings come at any time.
    - A quarter of all points have them.
    """
    points, widths = sample.points, (high - low).sort().values
    outside = (points < low) | (points > high)
    rows, columns = outside.nonzero(as_tuple=True)
    sizes = (points[rows, columns] - (low + high)[columns] / 2).abs()
    odd = torch.searchsorted(widths, sizes / factor) == torch.searchsorted(widths, sizes * factor)
    outside[rows, columns] = odd
    if not odd.any() or 4 * outside.any(1).sum() >= len(points):
        return torch.zeros_like(outside[:, 0])
    return (outside & ~_follow_like_points(sample, outside, low, high)).any(1)


def _follow_like_points(sample: Sample, outside: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Test each feature's outliers, ``[d]``: does some feature vary less than usual before them?

    Each ratio of variances gets a χ² test, with a Bonferroni correction.
    """
    clean = ~outside.any(1)
    steps, columns = (outside[sample.after] & clean[sample.before, None]).nonzero(as_tuple=True)
    found, varies = torch.zeros_like(outside[0]), high > low
    if not len(steps):
        return found
    tested, labels, counts = columns.unique(return_inverse=True, return_counts=True)
    scaled = ((sample.points.clamp(low, high) - low) / (high - low))[:, varies]
    x = scaled[sample.before[steps]]
    variances = means((x - means(x, labels)[labels]).square(), labels)
    ratios, n = (variances / scaled.var(0)).amin(1).cpu().numpy(), counts.cpu().numpy()
    alike = chdtr(np.maximum(n - 1, 1), n * ratios) < _FALSE_ALARMS / x.shape[1]
    found[tested] = torch.from_numpy(alike & (n >= _LEAST_VISITS)).to(found.device)
    return found
