"""From raw observations to flat feature vectors: the parts side by side, with images pooled."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from voi_torch._runtime import full_precision_layers
from voi_torch.encoders.base import describe
from voi_torch.encoders.batches import map_leaves, on_host
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.composite import Path, located, select

MAX_FEATURES, MAX_NUMBERS = 4096, 2**20
#: An observation with more numbers than this is scaled down as soon as it is read.
_LARGE = 2**15
#: Starts the field names of ``Reading.condensed``, by which its records are recognised.
_CONDENSED = "condensed_"
#: A smaller batch may vary too little to show whether float32 resolves its numbers.
_LEAST_BATCH = 64
_N_HUES = 7
_PICTURE = (64, 128)


class Part(NamedTuple):
    """One array of an observation.

    Attributes:
        bounds: Its limits, if its space is known.
        categorical: Whether its numbers only name things, and so are spelled out one-hot.
    """

    path: Path
    shape: tuple[int, ...]
    bounds: Bounds | None = None
    categorical: bool = False

    @property
    def image_axes(self) -> list[int]:
        """Of the two longest axes, the height and the width. The others are channels."""
        longest = sorted(range(len(self.shape)), key=lambda axis: -self.shape[axis])[:2]
        return sorted(longest) if len(longest) == 2 and not self.categorical else []

    @property
    def coloured(self) -> bool:
        return len(self.shape) == 3 and min(self.shape) == 3 and not self.categorical

    def n_features(self, pool: int, hues: bool) -> int:
        if self.bounds is not None and self.categorical:
            return int((self.bounds.high - self.bounds.low + 1).sum())
        axes = self.image_axes
        size = math.prod(-(-n // pool) if i in axes else n for i, n in enumerate(self.shape))
        return size // 3 * _N_HUES if hues and self.coloured else size

    def planes(self, x: Tensor) -> Tensor:
        """Return a batch of images as ``[B, channels, height, width]``."""
        x = x.movedim([axis + 1 for axis in self.image_axes], [-2, -1])
        return x.reshape(len(x), -1, *x.shape[-2:])


class Reading(NamedTuple):
    """A checked batch of observations, with its large images scaled down.

    Attributes:
        outputs: The features that the user's network gave, or ``[B, 0]``.
        extremes: Those of the parts as they came, if a fit needs them.
    """

    arrays: list[Tensor]
    outputs: Tensor
    extremes: Tensor | None

    def condensed(self) -> np.ndarray:
        """Return it on the host, with one record for each observation.

        A warm-up keeps thousands. As many small arrays, they would fragment the heap between the
        large images that come and go, and so hold on to gigabytes.
        """
        arrays = on_host((self.extremes, self.outputs, *self.arrays))
        records = np.empty(len(arrays[0]), _record(*((x.dtype, x.shape[1:]) for x in arrays)))
        for name, array in zip(records.dtype.names or (), arrays, strict=True):
            records[name] = array
        return records

    @classmethod
    def from_condensed(cls, records: np.ndarray, device: torch.device) -> Self:
        fields = (records[name].copy() for name in records.dtype.names or ())
        extremes, outputs, *arrays = (torch.from_numpy(x).to(device) for x in fields)
        return cls(arrays, outputs, extremes)


@cache
def _record(*fields: tuple[np.dtype, tuple[int, ...]]) -> np.dtype:
    return np.dtype([(f"{_CONDENSED}{i}", *field) for i, field in enumerate(fields)])


def extremes(arrays: list[Tensor]) -> Tensor:
    """Return the least and greatest number of each part of each observation, ``[B, P, 2]``."""
    rows = (x.reshape(len(x), -1) for x in arrays)
    return torch.stack([torch.stack([x.amin(1), x.amax(1)], 1) for x in rows], 1)


def check_size(n_numbers: int) -> None:
    if n_numbers > MAX_NUMBERS:
        raise ValueError(
            f"Observations hold {n_numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
            "Crop or resize them, for example with gymnasium.wrappers.ResizeObservation."
        )


def is_condensed(observations: Any) -> bool:
    first = observations[0] if isinstance(observations, list) and observations else observations
    return isinstance(first, np.ndarray | np.void) and f"{_CONDENSED}0" in (first.dtype.names or ())


class Front:
    """Reads observations that are made of these parts.

    Args:
        hues: Split colours into grey and six hues.
        shrinks: Scale large images down before anything else, and not after splitting colours.

    Attributes:
        shrinkage: The factor by which they are scaled down at first.
    """

    def __init__(self, parts: Sequence[Part], hues: bool = False, shrinks: bool = True) -> None:
        self.parts, self.hues, self.shrinks = list(parts), hues, shrinks
        size = sum(math.prod(part.shape) for part in parts)
        check_size(size)
        large = shrinks and size > _LARGE and any(part.image_axes for part in parts)
        self.shrinkage = self._least_pool(1, hues=False) if large else 1
        self._pool = self._least_pool(self.shrinkage, hues)
        self.n_features = self._n_features(self.shrinkage * self._pool, hues)

    def _n_features(self, pool: int, hues: bool) -> int:
        return sum(part.n_features(pool, hues) for part in self.parts)

    def _least_pool(self, shrinkage: int, hues: bool) -> int:
        fitting = (k for k in range(1, 32) if self._n_features(k * shrinkage, hues) <= MAX_FEATURES)
        return next(fitting, 32)

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Return the front for observations like those of a batch."""
        return cls([Part(path, tuple(np.shape(x)[1:])) for path, x in _leaves(batch, ())])

    @property
    def layout(self) -> list[tuple[Path, tuple[int, ...], bool]]:
        return [(part.path, part.shape, part.categorical) for part in self.parts]

    def parts_of(self, features: np.ndarray) -> list[int]:
        """Return the parts that these features come from."""
        sizes = [part.n_features(self.shrinkage * self._pool, self.hues) for part in self.parts]
        return np.unique(np.cumsum(sizes).searchsorted(features, "right")).tolist()

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        path, shape = self.parts[0][:2]
        whole = tuple(np.shape(select(observations, [path], batched=True)))
        return whole[: len(whole) - len(shape)]

    def read(self, observations: Any, device: torch.device, batched: bool) -> list[Tensor]:
        """Return each part as a batch of its shape: in float32, unless that would lose digits."""
        return [x.to(device) for x in self._each(_read, observations, batched)]

    def check(self, observations: Any, batched: bool, spans: list[list[float]]) -> None:
        """Refuse values outside the space, given the least and greatest number of each part."""
        finite = all(math.isfinite(x) for span in spans for x in span)
        self._each(partial(_check_limits, finite=finite), observations, batched)
        if not finite:
            raise ValueError("An observation holds NaN or infinity. Pass finite numbers.")

    def _each[T](
        self, function: Callable[[Any, Part, bool], T], observations: Any, batched: bool
    ) -> list[T]:
        found = []
        for part in self.parts:
            try:
                found.append(
                    function(select(observations, [part.path], batched=batched), part, batched)
                )
            except ValueError as error:
                raise (located(error, [part.path]) if part.path else error) from None
        return found

    def shrink(self, arrays: list[Tensor]) -> list[Tensor]:
        """Return the parts that ``read`` gave, with images as ``[B, channels, height, width]``."""
        return [
            _pooled(part.planes(x), self.shrinkage) if part.image_axes else x
            for part, x in zip(self.parts, arrays, strict=True)
        ]

    def outputs(
        self, network: nn.Module | None, observations: Any, arrays: list[Tensor], to_fit: bool
    ) -> Tensor:
        """Run a user's network on what ``read`` gave, laid out as the observations are."""
        if network is None:
            return arrays[0].new_empty(len(arrays[0]), 0)
        by_path = dict(zip((part.path for part in self.parts), arrays, strict=True))
        dtype = next((p.dtype for p in network.parameters()), torch.float32)
        for x in arrays if to_fit and dtype != torch.float64 else ():
            _refuse_lost_digits(x)
        with full_precision_layers():
            features = network(map_leaves(lambda path, _: by_path[path].to(dtype), observations))
        features = features.reshape(len(arrays[0]), -1)
        if features.shape[1] > MAX_FEATURES or not features.isfinite().all():
            raise ValueError(
                f"network must give at most {MAX_FEATURES:,} finite features for each observation, "
                f"but gave {features.shape[1]:,}, from {features.min():g} to {features.max():g}."
            )
        return features

    def features(self, reading: Reading) -> Tensor:
        """Return ``[B, n_features]``."""
        columns = []
        for part, x in zip(self.parts, reading.arrays, strict=True):
            if part.bounds is not None and part.categorical:
                sizes = (part.bounds.high - part.bounds.low + 1).ravel()
                firsts = x.new_tensor(sizes.cumsum() - sizes - part.bounds.low.ravel())
                places = (x.reshape(len(x), -1) + firsts).long()
                x = x.new_zeros(len(x), int(sizes.sum()), dtype=torch.float32).scatter_(
                    1, places, 1
                )
            elif part.image_axes:
                x = _pooled(_hues(x) if self.hues and part.coloured else x, self._pool)
            columns.append(x.reshape(len(x), -1))
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def pictures(self, readings: Iterable[Reading]) -> np.ndarray:
        """Return small RGB pictures of the largest part, ``[B, height, width, 3]``."""
        i = max(range(len(self.parts)), key=lambda i: math.prod(self.parts[i].shape))
        small = []
        for reading in readings:
            x = reading.arrays[i]
            x = x if self.parts[i].image_axes else x.reshape(len(x), 1, 1, -1)
            x = x if x.shape[1] == 3 else x.mean(1, keepdim=True).expand(-1, 3, -1, -1)
            size = min(x.shape[2], _PICTURE[0]), min(x.shape[3], _PICTURE[1])
            small.append(functional.adaptive_avg_pool2d(x, size))
        x = torch.cat(small)
        x = (x - x.min()) / (x.max() - x.min()).clamp(min=1e-30)
        return (255 * x).byte().movedim(1, -1).cpu().numpy()


def _refuse_lost_digits(x: Tensor) -> None:
    """Raise an error if float32 would round away what varies in a batch around a large offset."""
    if x.dtype != torch.float64 or len(x) < _LEAST_BATCH:
        return
    low, high = x.amin(0), x.amax(0)
    rounding = high.abs() * torch.finfo(torch.float32).eps
    if (lost := (low < high) & (high - low < 16 * rounding) & (rounding > 1e-3)).any():
        raise ValueError(
            f"A number of the observations runs only from {low[lost][0]:.15g} to "
            f"{high[lost][0]:.15g}, which the network's float32 cannot resolve. Subtract that "
            "offset first, or give the network float64 parameters."
        )


def _pooled(x: Tensor, factor: int) -> Tensor:
    return functional.avg_pool2d(x, factor, ceil_mode=True) if factor > 1 else x


def _hues(x: Tensor) -> Tensor:
    """Split RGB into grey and six hues, so that things of different colours share few entries."""
    one, two = x.roll(1, 1), x.roll(2, 1)
    primary, secondary = x - one.maximum(two), one.minimum(two) - x
    return torch.cat([primary.relu_(), secondary.relu_(), x.amin(1, keepdim=True)], 1)


def _leaves(batch: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(batch, Mapping | tuple):
        for key in sorted(batch.keys()) if isinstance(batch, Mapping) else range(len(batch)):
            yield from _leaves(batch[key], (*path, key))
    else:
        yield path, batch


def _read(value: Any, part: Part, batched: bool) -> Tensor:
    if part.bounds is not None and not isinstance(value, Tensor):
        value = part.bounds.array(value, batch_axes=int(batched))
    if not isinstance(value, Tensor):
        if (array := np.asarray(value)).dtype.kind not in "fiub":
            raise ValueError(f"Observation {describe(value)} is not made of numbers.")
        exact = np.can_cast(array.dtype, np.float32)
        value = torch.from_numpy(array.astype(np.float32 if exact else np.float64))
    exact = value.dtype == torch.float32 or value.element_size() <= 2
    x = value.detach().to(torch.float32 if exact else torch.float64)
    x = x if batched else x.unsqueeze(0)
    if x.shape[1:] != part.shape or not x.ndim:
        raise ValueError(
            f"Observations have shape {tuple(x.shape[1:])}, but the encoder takes {part.shape}."
        )
    return x


def _check_limits(value: Any, part: Part, batched: bool, finite: bool) -> None:
    """Raise the space's error for a value outside it. Reals need only be finite.

    Tensors are checked only if they are categorical, which spares copying images from a device.
    """
    if part.bounds is None or (isinstance(value, Tensor) and not part.categorical):
        return
    if part.bounds.whole or not finite:
        (part.bounds.rows if batched else part.bounds.check)(value)
