"""From raw observations to flat feature vectors: the parts side by side, with images pooled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from voi_torch.encoders.base import describe
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.composite import Path, located, select

MAX_FEATURES, MAX_NUMBERS = 4096, 2**20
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
        """Return a batch as ``[B, channels, height, width]``."""
        if not (axes := self.image_axes):
            return x.reshape(len(x), 1, 1, -1)
        x = x.movedim([axis + 1 for axis in axes], [-2, -1])
        return x.reshape(len(x), -1, *x.shape[-2:])


class Front:
    """Reads observations that are made of these parts. With ``hues``, it splits up colours."""

    def __init__(self, parts: Sequence[Part], hues: bool = False) -> None:
        self.parts, self.hues = list(parts), hues
        if (size := sum(math.prod(part.shape) for part in parts)) > MAX_NUMBERS:
            raise ValueError(
                f"Observations hold {size:,} numbers, and the limit is {MAX_NUMBERS:,}. "
                "Crop or resize them, for example with gymnasium.wrappers.ResizeObservation."
            )
        sizes = {pool: sum(part.n_features(pool, hues) for part in parts) for pool in range(1, 33)}
        self._pool = next((pool for pool, n in sizes.items() if n <= MAX_FEATURES), 32)
        self.n_features = sizes[self._pool]

    @staticmethod
    def can_read(parts: Sequence[Part]) -> bool:
        """Say whether such observations are within both limits."""
        size = sum(math.prod(part.shape) for part in parts)
        return size <= MAX_NUMBERS and Front(parts).n_features <= MAX_FEATURES

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Return the front for observations like those of a batch."""
        return cls([Part(path, tuple(np.shape(x)[1:])) for path, x in _leaves(batch, ())])

    @property
    def layout(self) -> list[tuple[Path, tuple[int, ...], bool]]:
        return [(part.path, part.shape, part.categorical) for part in self.parts]

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        path, shape = self.parts[0][:2]
        whole = tuple(np.shape(select(observations, [path], batched=True)))
        return whole[: len(whole) - len(shape)]

    def read(self, observations: Any, device: torch.device, batched: bool = True) -> list[Tensor]:
        """Return each part, checked, as a batch in float32."""
        found = []
        for part in self.parts:
            try:
                value = select(observations, [part.path], batched=batched)
                found.append(_read(value, part, batched).to(device))
            except ValueError as error:
                raise (located(error, [part.path]) if part.path else error) from None
        return found

    def features(self, arrays: list[Tensor]) -> Tensor:
        """Return ``[B, n_features]``, given what ``read`` returned."""
        columns = []
        for part, x in zip(self.parts, arrays, strict=True):
            if part.bounds is not None and part.categorical:
                sizes = (part.bounds.high - part.bounds.low + 1).ravel()
                firsts = x.new_tensor(sizes.cumsum() - sizes - part.bounds.low.ravel())
                places = (x.reshape(len(x), -1) + firsts).long()
                x = x.new_zeros(len(x), int(sizes.sum())).scatter_(1, places, 1)
            elif part.image_axes:
                x = _hues(part.planes(x)) if self.hues and part.coloured else part.planes(x)
                x = functional.avg_pool2d(x, self._pool, ceil_mode=True) if self._pool > 1 else x
            columns.append(x.reshape(len(x), -1))
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def pictures(self, arrays: list[Tensor]) -> np.ndarray:
        """Return small RGB pictures of the largest part, ``[B, height, width, 3]``."""
        part, x = max(zip(self.parts, arrays, strict=True), key=lambda pair: pair[1].numel())
        x = part.planes(x)
        x = x if x.shape[1] == 3 else x.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        x = functional.adaptive_avg_pool2d(x, tuple(map(min, x.shape[2:], _PICTURE, strict=False)))  # type: ignore[arg-type]
        x = (x - x.min()) / (x.max() - x.min()).clamp(min=1e-30)
        return (255 * x).byte().movedim(1, -1).cpu().numpy()


def _hues(x: Tensor) -> Tensor:
    """Split RGB into grey and six hues, so that things of different colours share few entries."""
    one, two = x.roll(1, 1), x.roll(2, 1)
    primary, secondary = x - one.maximum(two), one.minimum(two) - x
    return torch.cat([primary.relu_(), secondary.relu_(), x.amin(1, keepdim=True)], 1)


def _leaves(batch: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(batch, Mapping | tuple):
        for key in sorted(batch) if isinstance(batch, Mapping) else range(len(batch)):
            yield from _leaves(batch[key], (*path, key))
    else:
        yield path, batch


def _read(value: Any, part: Part, batched: bool) -> Tensor:
    if part.bounds is not None and (part.categorical or not isinstance(value, Tensor)):
        value = value.detach().cpu() if isinstance(value, Tensor) else value
        columns = part.bounds.rows(value) if batched else part.bounds.check(value)
        return torch.from_numpy(columns.astype(np.float32)).reshape(-1, *part.shape)
    if not isinstance(value, Tensor):
        if (array := np.asarray(value)).dtype.kind not in "fiub":
            raise ValueError(f"Observation {describe(value)} is not made of numbers.")
        value = torch.from_numpy(array.astype(np.float32))
    x = value.detach().float() if batched else value.detach().float().unsqueeze(0)
    if x.shape[1:] != part.shape or not x.ndim:
        raise ValueError(
            f"Observations have shape {tuple(x.shape[1:])}, but the encoder takes {part.shape}."
        )
    if not x.isfinite().all():
        raise ValueError("An observation holds NaN or infinity. Pass finite numbers.")
    return x
