"""The scale of the observations that a ``LearnedEncoder`` was fitted to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voi_torch.encoders.batches import RawSteps, chunks
from voi_torch.encoders.front import Part
from voi_torch.encoders.outliers import bad_readings, inlier_range
from voi_torch.latent.sample import Sample

#: Features are clipped this many times their range beyond it. A rare state then still stands
#: clear of the noise, and a stray reading no longer dwarfs what the feature usually shows.
_MARGIN = 2.0
#: Numbers this many times smaller or larger than any in the fit are in other units.
_OTHER_UNITS = 64
#: Fewer numbers than this cannot tell other units from one odd reading.
_LEAST_NUMBERS = 64
_LARGEST = 1e36
_BLOCK = 2**22


@dataclass(frozen=True)
class Scale:
    """Turns features into the float32 points that are clustered: centred, with outliers clipped.

    Attributes:
        origin: A typical value of each feature, in float64, ``[d]``.
        low: The limits of the points, ``[d]``.
        high: Likewise.
        ranges: For each part, ``[P, 3]``: its least and greatest number, and the least that the
            largest magnitude in one observation has been.
    """

    origin: Tensor
    low: Tensor
    high: Tensor
    ranges: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        # The difference is taken in float64, so that a large offset costs no digits.
        return (features - self.origin).float().clamp_(self.low, self.high)

    def refuse_other_units(
        self,
        parts: Sequence[Part],
        arrays: Sequence[Tensor],
        spans: list[list[float]],
        discrete: bool,
    ) -> None:
        """Raise an error if a part is far smaller or larger than anything in the fit.

        Args:
            arrays: The parts of a batch.
            spans: The least and greatest number of each.
            discrete: If not, a short vector may shrink towards zero, as a regulator's state does.
        """
        for i, (part, x, (least, most)) in enumerate(zip(parts, arrays, spans, strict=True)):
            if part.categorical or x.numel() < _LEAST_NUMBERS or not least < most:
                continue
            low, high, faintest = self.ranges[i].tolist()
            size, usual = max(-least, most), max(-low, high)
            smaller = _OTHER_UNITS * size < faintest and (
                discrete or x[0].numel() >= _LEAST_NUMBERS
            )
            # A few stray readings are clipped. Other units change most of the numbers.
            larger = (
                size > _OTHER_UNITS * usual > 0 and 2 * (x.abs() > usual).sum() > x.count_nonzero()
            )
            if smaller or larger:
                where = "".join(f"[{key!r}]" for key in part.path)
                raise ValueError(
                    f"The numbers in observation{where} run from {least:.4g} to {most:.4g}, but "
                    f"the encoder was fitted to numbers from {low:.4g} to {high:.4g}. Pass them in "
                    "the units of the fit, or fit another encoder."
                )


def scaled_sample(
    steps: RawSteps,
    read: Callable[[Any], tuple[Tensor, Tensor]],
    pixels: np.ndarray,
    origin: Tensor | None,
) -> tuple[Sample, Scale]:
    """Return the steps that hold no bad reading as points, and the scale that makes such points.

    Args:
        read: Gives a batch's features, ``[B, d]``, and the extremes of its parts, ``[B, P, 2]``.
        pixels: Marks the features that come from images, ``[d]``, or holds one flag for all.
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
    good = ~bad_readings(sample, low, high, factor=1 + _MARGIN)
    sample = sample.only(good[sample.before] & good[sample.after])
    # Pixels share their units, so an outlier that is no bad reading is a pixel that is seldom lit.
    is_pixel = torch.from_numpy(pixels).to(points.device)
    low, high = (
        sample.points.amin(0).where(is_pixel, low),
        sample.points.amax(0).where(is_pixel, high),
    )
    margin = _MARGIN * (high - low)
    sample.points.clamp_(low := low - margin, high := high + margin)

    extremes = torch.cat(seen)[sample.places]
    least, most = extremes.unbind(2)
    faintest = extremes.abs().amax(2).where(most > least, torch.inf).amin(0).nan_to_num(posinf=0)
    ranges = torch.stack([least.amin(0), most.amax(0), faintest], 1)
    return sample, Scale(origin, low, high, ranges.cpu())
