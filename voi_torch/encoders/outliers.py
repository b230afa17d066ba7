"""Outliers among observations, and which of them are bad readings, such as a sensor's -9999."""

import numpy as np
import torch
from scipy.special import chdtr, chdtri
from torch import Tensor

from voi_torch.latent.relevance import Entries
from voi_torch.latent.sample import Sample, means, standardised

#: At most one value in this many, at each end, can be an outlier.
_RARITY = 20
#: The chance that bad readings pass for a rare state, and the fewest that can show they are one.
_FALSE_ALARMS, _LEAST_VISITS = 1e-3, 5
#: An outlier is of a usual size if this many features have a range within this factor of it.
_LIKE_FEATURES, _LIKE_FACTOR = 8, 3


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


def without_codes(columns: np.ndarray, gap: float) -> np.ndarray:
    """Return ``[d, N]`` with outliers moved to ``gap`` ranges away, if they share one value.

    Such a value, often a code for "no reading", then stays apart and leaves the rest their room.
    """
    low, high = (end[:, None] for end in inlier_range(columns, gap))
    least, most = np.minmax(columns, axis=1, keepdims=True)
    one_below = ((columns >= low) | (columns == least)).all(1, keepdims=True)
    one_above = ((columns <= high) | (columns == most)).all(1, keepdims=True)
    margin = gap * (high - low)
    floor, ceiling = (
        np.where(one_below, low - margin, least),
        np.where(one_above, high + margin, most),
    )
    return columns.clip(floor, ceiling)


def odd_values(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Mark the values outside their inlier ranges that are of an unusual size, ``[K, d]``.

    A pixel that is seldom lit is an outlier too, but one as large as what other pixels show. Where
    all pixels are seldom lit, over a quarter of the points have outliers, and then none is odd.
    """
    outside, widths = (points < low) | (points > high), (high - low).sort().values
    rows, columns = outside.nonzero(as_tuple=True)
    sizes = (points[rows, columns] - (low + high)[columns] / 2).abs()
    first, last = (torch.searchsorted(widths, sizes * x) for x in (1 / _LIKE_FACTOR, _LIKE_FACTOR))
    outside[rows, columns] = last - first < _LIKE_FEATURES
    return outside & (4 * outside.any(1).sum() < len(points))


def bad_readings(sample: Sample, odd: Tensor, raw: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Mark the points whose odd values hide a feature that matters, and show no state, ``[K]``.

    They may be a rare state, and are kept, if they vary as measurements do, if they follow points
    that are alike, or if their feature is otherwise mere noise, and so has nothing to hide.

    Args:
        sample: With the odd values clipped.
        raw: The odd values as they came, in the order of ``odd.nonzero()``.
    """
    pairs = torch.stack([odd.nonzero()[:, 1].to(raw), raw]).unique(dim=1)
    n_values = pairs[0].long().bincount(minlength=odd.shape[1])
    suspect = (n_values > 0) & (n_values < _LEAST_VISITS)
    if suspect.any():
        suspect &= ~_follow_like_points(sample, odd, low, high)
        suspect &= ~_is_noise(sample.without(odd.any(1)))
    return (odd & suspect).any(1)


def _is_noise(sample: Sample) -> Tensor:
    """Mark the features that depend neither on their last value nor on the actions, ``[d]``."""
    before, after = map(standardised, sample.ends(sample.points))
    z = (before * after).sum(0) / len(sample) ** 0.5
    return (z.square() < chdtri(1, _FALSE_ALARMS / len(z))) & ~Entries.of(sample).moved()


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
