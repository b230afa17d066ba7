"""Where the curve of distortion against group count bends."""

from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.scatter import add_up, running_totals
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.terms import floored

#: A knee is clear when the last split kept gains this many times as much as the next.
CLEAR = 2.0
#: A bend this sharp could be a clear knee on a curve that was drawn a little differently.
_NEARLY = 1.5
#: Splits are real if they gain this many times what the scatter within the groups would give.
REAL = 3.0
#: Up to this many states, the curve is drawn to its end.
FEW = 60


class Curve(NamedTuple):
    """Entry ``k - 1`` of each ``[B, K]`` describes the level with ``k`` groups."""

    gains: Tensor
    """The fall in distortion from the level before."""
    distortion: Tensor
    freedom: Tensor
    """The distortion that would be left if every row had an independent error of unit size."""


class Knee(NamedTuple):
    """Each is ``[B]``."""

    n_groups: Tensor
    sharp: Tensor
    """Whether the curve has a knee there, not merely its likeliest bend."""
    clear: Tensor
    """Whether that knee is beyond doubt."""


def measure_curve(problem: Problem, leaves: Tensor, slots: Tensor, gains: Tensor) -> Curve:
    """Complete the ``gains`` of a ``merge_tree``, which may go one level past its ``slots``."""
    weights, m = problem.weights.double(), slots.shape[2]
    levels = torch.arange(gains.shape[1], device=slots.device).clamp_(max=slots.shape[1] - 1)
    slots = slots[:, levels]

    def pooled(values: Tensor) -> Tensor:
        totals = group_totals(values, leaves, m).unsqueeze(1).expand_as(slots)
        return add_up(totals, slots, m)

    freedom = weights.sum(1, keepdim=True) - (pooled(weights**2) / floored(pooled(weights))).sum(2)
    distortion = problem.distortion(problem.whole()).unsqueeze(1) - running_totals(gains)
    return Curve(gains, distortion.clamp_(min=0), freedom.clamp_(min=0).to(gains.dtype))


def find_knee(curve: Curve, n_states: int, floor: Tensor | None = None) -> Knee:
    """Return the finest real knee, or else the likeliest bend.

    Args:
        n_states: With few states, chance alone makes bends, and the curve ends at ``n_states``.
        floor: The gain that sampling noise could give at each level, ``[B, K]``.
    """
    gains, sharpness = curve.gains, _sharpness(curve.gains, n_states, floor)
    levels = torch.arange(1, gains.shape[1] + 1, device=gains.device)
    best = sharpness.amax(1, keepdim=True)
    # The curve also bends where the scatter in some small blocks is used up. So, as in an analysis
    # of variance, compare what each level gains on a coarser one with the scatter that it leaves.
    gained = (curve.distortion.unsqueeze(2) - curve.distortion.unsqueeze(1)) * curve.freedom[
        :, None
    ]
    chance = (curve.freedom.unsqueeze(2) - curve.freedom.unsqueeze(1)) * curve.distortion[:, None]
    # Beside a very sharp knee, a finer one must be sharper too, or it is the end of some noise.
    keenness = sharpness.unsqueeze(1) / floored(sharpness.clamp(max=1e4).pow(0.6)).unsqueeze(2)
    coarser = (levels.unsqueeze(1) < levels) & (best >= CLEAR).unsqueeze(2)

    def finest(least: Tensor, wariness: float) -> Tensor:
        bends = (sharpness >= least) & (sharpness > 0)
        weak = (keenness < wariness) | (gained < wariness * REAL * chance)
        refuted = (bends.unsqueeze(2) & coarser & weak).any(1)
        return (levels * (bends & ~refuted)).amax(1)

    least = (0.9 * best).clamp(max=CLEAR)
    count = finest(least, 1)
    # A knee is clear only if neither a bolder nor a warier reading finds another.
    clear = finest(least, 1.4) == count
    clear &= finest((0.55 * best).clamp(_NEARLY, CLEAR), 1 / 1.4) == count
    if n_states > FEW:
        # A long, smooth curve has no bend to speak of: keep the splits that gain above the mean.
        above = (gains >= gains[:, 1:].mean(1, keepdim=True)) & (sharpness > 0)
        # But a bend that is nearly a knee is kept, unless the curve ends too soon after to tell.
        kept = (best[:, 0] >= CLEAR) | ((best[:, 0] >= _NEARLY) & (count + 3 < len(levels)))
        count = count.where(kept, (levels * above).amax(1))
    sharp = (best[:, 0] >= CLEAR) | (count == 0)
    return Knee(count.clamp(min=1), sharp, sharp & clear)


def _sharpness(gains: Tensor, n_states: int, floor: Tensor | None) -> Tensor:
    """Return each level's gain over the next one's; 0 where the gain could be noise."""
    levels = torch.arange(1, gains.shape[1] + 1, device=gains.device)
    real = gains > 1e-12
    following = gains.roll(-1, 1)
    if floor is not None:
        real &= (gains > floor) & (running_totals(gains) > running_totals(floor) - floor[:, :1])
        following = following.maximum(floor.roll(-1, 1) / CLEAR)
    mean_gain = running_totals(gains) / (levels - 1).clamp(min=1)
    sharpness = gains / floored(following + 2 * n_states**-1.5 * mean_gain)
    lossless = following <= 1e-12
    sharpness *= torch.where(lossless, 1, (2 - 2 * levels / n_states).clamp(1e-3, 1))
    if n_states > FEW:
        # With no knee at all, gains fall as 1 / k. A knee must exceed what the tail shows of that.
        later = gains[:, (2 * levels + 1).clamp(max=len(levels) - 1)]
        usual = (following / floored(later)).clamp_(1, 2) ** (1 / (levels - 1).clamp(min=1))
        sharpness = sharpness.where(sharpness >= CLEAR * usual, sharpness / usual)
    # The last level has nothing to compare with. It is chosen only if no other is real.
    sharpness[:, -1] = 1e-6
    return sharpness.where(real & (levels > 1), 0)
