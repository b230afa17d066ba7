"""The scale of the observations that a ``LearnedEncoder`` was fitted to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voi_torch.encoders.batches import RawSteps, chunks
from voi_torch.encoders.front import Part
from voi_torch.encoders.outliers import bad_readings, inlier_range, odd_values
from voi_torch.latent.sample import Sample

#: Features are clipped this many times their range beyond it. A rare state then still stands
#: clear of the noise, and a stray reading no longer dwarfs what the feature usually shows.
_MARGIN = 2.0
#: Numbers this many times smaller or larger than the fit's may be in other units.
_OTHER_UNITS = 16
#: Fewer numbers than this cannot tell other units from one odd reading.
_LEAST_NUMBERS = 64
#: With fewer observations than this, small numbers may be only a few dark images.
_LEAST_OBSERVATIONS = 16
#: Centred features are cut off here, so that they and their differences stay finite in float32.
_LARGEST = 1e36
_BLOCK = 2**22


@dataclass(frozen=True)
class Scale:
    """Turns features into the float32 points that are clustered: centred, with outliers clipped.

    Attributes:
        origin: A typical value of each feature, in float64, ``[d]``.
        low: The limits of the points, ``[d]``.
        high: Likewise.
        ranges: For each part, ``[P, 4]``: its least and greatest number, the first percentile of
            the largest magnitude in one observation, and 1 if it holds whole numbers.
    """

    origin: Tensor
    low: Tensor
    high: Tensor
    ranges: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        # The difference is taken in float64, so that a large offset costs no digits.
        return (features - self.origin).float().clamp_(self.low, self.high)

    def refuse_other_units(
        self, i: int, part: Part, x: Tensor, span: list[float], discrete: bool
    ) -> None:
        """Raise an error if a batch of part ``i`` is on another scale than in the fit.

        Args:
            span: Its least and greatest number.
            discrete: If not, a short vector may shrink towards zero, as a regulator's state does.
        """
        least, most = span
        if part.categorical or x.numel() < _LEAST_NUMBERS or not least < most:
            return
        low, high, faint, whole = self.ranges[i].tolist()
        size, usual = max(-least, most), max(-low, high)
        if size > _OTHER_UNITS * usual > 0:  # A bad reading leaves most numbers as they were.
            other = bool(2 * (x.abs() > usual).sum() > x.count_nonzero())
        elif _OTHER_UNITS * size < usual:
            # A dark image is small too, but its bytes stay whole, and it seldom fills a batch.
            divided = whole and usual > _OTHER_UNITS and bool((x % 1).any())
            many = len(x) >= _LEAST_OBSERVATIONS and (discrete or x[0].numel() >= _LEAST_NUMBERS)
            other = divided or (many and _OTHER_UNITS * size < faint)
        else:
            other = False
        if other:
            where = "".join(f"[{key!r}]" for key in part.path)
            raise ValueError(
                f"The numbers in observation{where} run from {least:.4g} to {most:.4g}, but the "
                f"encoder was fitted to numbers from {low:.4g} to {high:.4g}. Pass them in the "
                "units of the fit, or fit another encoder."
            )


def scaled_sample(
    steps: RawSteps,
    read: Callable[[Any], tuple[Tensor, Tensor]],
    origin: Tensor | None,
) -> tuple[Sample, Scale]:
    """Return the steps that hold no bad reading as points, and the scale that makes such points.

    Args:
        read: Gives a batch's features, ``[B, d]``, and the extremes of its parts, ``[B, P, 2]``.
        origin: By default, the median of the first steps.
    """
    if origin is None:
        first = read(next(chunks(steps.before)))[0]
        origin = first.double().sort(0).values[len(first) // 2].clone()
    seen: list[Tensor] = []

    def centred(observations: Any) -> Iterator[Tensor]:
        for features, extremes in map(read, chunks(observations)):
            seen.append(extremes)
            yield (features - origin).clamp_(-_LARGEST, _LARGEST).float()

    outcomes = steps.actions, steps.rewards, steps.terminated
    sample = Sample.of(centred(steps.before), centred(steps.after), *outcomes)
    points = sample.points
    blocks = (x.T.contiguous().cpu().numpy() for x in points.split(_BLOCK // len(points) + 1, 1))
    low, high = points.new_tensor(np.hstack([inlier_range(x, _MARGIN) for x in blocks]))
    odd = odd_values(points, low, high)
    raw = points[odd]
    usual = points.where(~odd, low) if len(raw) else points
    least, most = usual.amin(0), usual.amax(0)
    limits = least - _MARGIN * (most - least), most + _MARGIN * (most - least)
    if len(raw):
        points.clamp_(*limits)
        sample = sample.without(bad_readings(sample, odd, raw, low, high))
    return sample, Scale(origin, *limits, _ranges(torch.cat(seen)[sample.places].cpu().double()))


def _ranges(extremes: Tensor) -> Tensor:
    """Return ``Scale.ranges``, given each observation's extremes, ``[N, P, 2]``."""
    # A bad reading in a feature that does not matter is still among them.
    ends = extremes.flatten(1).T.contiguous().numpy()
    low, high = (torch.from_numpy(x) for x in inlier_range(ends, _MARGIN))
    sizes = extremes.abs().amax(2).sort(0).values
    whole = (extremes % 1 == 0).all(2).all(0)
    return torch.stack([low[::2], high[1::2], sizes[len(sizes) // 100], whole.double()], 1)
