"""Choose how a Gymnasium space's observations and actions become integers."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from voi_torch.chains.states import read_count
from voi_torch.encoders import (
    ArrayLookupEncoder,
    CompositeEncoder,
    DiscreteEncoder,
    Encoder,
    FunctionEncoder,
    GridEncoder,
    KMeansEncoder,
    LearnedEncoder,
    LookupEncoder,
    MultiDiscreteEncoder,
    TreeEncoder,
)
from voi_torch.encoders.base import MAX_STATES, describe
from voi_torch.encoders.batches import unstack
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.composite import Path
from voi_torch.encoders.continuous import ContinuousEncoder
from voi_torch.encoders.front import MAX_FEATURES, Front, Part, check_size
from voi_torch.encoders.tree import MAX_AXES
from voi_torch.latent.states import MAX_CELLS
from voi_torch.mdp.legality import read_mask
from voi_torch.wrappers.masks import flat_mask

MAX_ACTIONS = 4096
MAX_REALS = 512

EncoderChoice = Encoder | Callable[[Any], Any] | str | None
_Container = spaces.Dict | spaces.Tuple


def make_encoder(
    space: Space,
    encoder: EncoderChoice = None,
    *,
    max_states: int = MAX_STATES,
    seed: int = 0,
    has_actions: bool = True,
) -> Encoder:
    """Return the encoder for one environment's observation space.

    Args:
        space: The observation space.
        encoder: An ``Encoder``; a function of one observation; ``"learned"``; ``"tree"``,
            ``"grid"`` or ``"kmeans"`` for the cells of ``Box`` parts; or ``None`` to choose.
        max_states: Larger spaces are numbered as their observations appear, up to this many.
        seed: Seeds the placing of cells.
        has_actions: If not, nothing is moved, and plain cells are preferred.
    """
    max_states = read_count(max_states, "max_states", least=1)
    if isinstance(encoder, Encoder):
        return _restricted(encoder, space)
    if callable(encoder):
        return _restricted(FunctionEncoder(encoder, max_states=max_states), space)
    if encoder not in (None, "learned", "tree", "grid", "kmeans"):
        raise ValueError(
            "encoder must be 'learned', 'tree', 'grid', 'kmeans', an Encoder or a function, "
            f"not {encoder!r}."
        )
    parts = _numeric_parts(space)
    n_reals = sum(math.prod(p.shape) for p in parts if p.bounds and not p.bounds.whole)
    if encoder == "learned" or (encoder is None and n_reals > MAX_REALS):
        return _restricted(LearnedEncoder(seed=seed), space)
    if encoder is None:  # Past the learned encoder's limit, looking states up would be as slow.
        check_size(
            sum(
                math.prod(leaf.shape or ())
                for _, leaf in _nodes(space)
                if isinstance(leaf, spaces.Box)
            )
        )
    readable = encoder is None and bool(parts) and Front(parts).n_features <= MAX_FEATURES
    plain = _plain_encoder(space, encoder, max_states, seed)
    if not (readable and has_actions) or plain.fixed or plain.n_states < MAX_CELLS:
        return plain
    return _restricted(LearnedEncoder(seed=seed, plain=plain), space)


def _numeric_parts(space: Space) -> list[Part]:
    """Return the arrays that make up a space, or nothing if any part is of another kind."""
    parts = []
    for path, leaf in _nodes(space):
        if limits := _integer_limits(leaf):
            names = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
            parts.append(Part(path, limits[0].shape, Bounds(*limits, whole=True), names))
        elif isinstance(leaf, spaces.Box):
            bounds = Bounds(leaf.low.astype(float), leaf.high.astype(float), whole=False)
            parts.append(Part(path, leaf.shape, bounds))
        elif not isinstance(leaf, _Container):
            return []
    return parts


def _plain_encoder(space: Space, encoder: str | None, max_states: int, seed: int) -> Encoder:
    boxes: dict[Path, spaces.Box] = {}
    parts: list[tuple[list[Path], Encoder]] = []
    for path, leaf in _nodes(space):
        if isinstance(leaf, _Container):
            continue
        if isinstance(leaf, spaces.Box) and (encoder or np.issubdtype(leaf.dtype, np.floating)):
            boxes[path] = leaf
        else:
            parts.append(([path], _countable_encoder(leaf, max_states)))
    if boxes:
        parts.append((list(boxes), _box_encoder(list(boxes.values()), encoder, seed)))
    elif encoder:
        raise ValueError(f"encoder={encoder!r} needs Box observations, not {space}. Leave it out.")
    if not parts:
        raise TypeError(f"Cannot count transitions over {space}: it is empty.")
    if parts[0][0] == [()]:
        return parts[0][1]
    lengths = {path: len(node) for path, node in _nodes(space) if isinstance(node, _Container)}
    return CompositeEncoder(parts, max_states, lengths)


def _restricted(encoder: Encoder, space: Space) -> Encoder:
    """Make the user's encoder refuse what lies outside a space of arrays."""
    if isinstance(encoder, LearnedEncoder):
        if not (parts := _numeric_parts(space)):
            raise TypeError(
                f"A LearnedEncoder reads arrays of numbers, not {describe(space)}. Drop the other "
                "parts, for example with gymnasium.wrappers.FilterObservation."
            )
        encoder.restrict(parts)
    elif isinstance(encoder, ContinuousEncoder) and isinstance(space, spaces.Box):
        encoder.restrict(space.low, space.high)
    elif isinstance(encoder, FunctionEncoder) and (limits := _integer_limits(space)):
        encoder.bounds = Bounds(*limits, whole=True)
    elif isinstance(encoder, FunctionEncoder) and isinstance(space, spaces.Box):
        encoder.bounds = Bounds(space.low.astype(float), space.high.astype(float), whole=False)
    return encoder


def _nodes(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield a space and all the spaces nested in it."""
    yield path, space
    if isinstance(space, _Container):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _nodes(part, (*path, key))


def _integer_limits(space: Space) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the lowest and highest entries of a space of integers, or ``None`` for another."""
    if isinstance(space, spaces.Discrete):
        return np.array(int(space.start)), np.array(int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64)
        return start, start + space.nvec.astype(np.int64) - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, dtype=np.int64), np.ones(space.shape, dtype=np.int64)
    if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating):
        return space.low, space.high
    return None


def _numbering(low: np.ndarray, high: np.ndarray, limit: int, noun: str) -> Any:
    """Return an encoder of all arrays from ``low`` to ``high``, unless there are too many."""
    sizes = high.astype(np.float64) - low + 1
    if np.log(sizes).sum() > math.log(limit + 0.5):
        return None
    if not low.shape:
        return DiscreteEncoder(int(sizes), int(low), noun=noun)
    return MultiDiscreteEncoder(sizes.astype(np.int64), low, noun=noun)


def _countable_encoder(space: Space, max_states: int) -> Encoder:
    if limits := _integer_limits(space):
        return _numbering(*limits, max_states, "Observation") or ArrayLookupEncoder(
            *limits, dtype=np.dtype(space.dtype), max_states=max_states
        )
    if space.dtype is not None and space.dtype.kind == "U":
        return LookupEncoder(max_states, space.contains)
    raise TypeError(
        f"Cannot count transitions over {describe(space)}. Pass encoder=, a function that turns "
        "an observation into a number, a string or a tuple."
    )


def _box_encoder(boxes: list[spaces.Box], kind: str | None, seed: int) -> Encoder:
    low, high = boxes[0].low, boxes[0].high
    if len(boxes) > 1:
        low = np.concatenate([box.low.ravel() for box in boxes])
        high = np.concatenate([box.high.ravel() for box in boxes])
    if low.size > MAX_REALS:
        raise ValueError(
            f"Observations hold {low.size:,} real numbers, and cells are fitted to at most "
            f"{MAX_REALS}. Use encoder='learned', or a function that reduces an observation."
        )
    encoder: ContinuousEncoder
    if kind == "kmeans" or (kind is None and low.size > MAX_AXES):
        encoder = KMeansEncoder(low, high, seed=seed)
    elif kind == "grid":
        encoder = GridEncoder(low, high, adaptive=True)
    else:
        encoder = TreeEncoder(low, high)
    encoder.restrict(low, high)
    return encoder


def make_actions(space: Space, action_bins: int | None = None, *, seed: int = 0) -> Actions:
    """Return the numbering of one environment's actions.

    Args:
        space: The action space.
        action_bins: For a real-valued ``Box``, the number of evenly spaced levels on each axis.
            1 ignores actions, whatever the space.
        seed: Seeds the actions that the warm-up draws when actions are ignored.
    """
    if action_bins is not None and read_count(action_bins, "action_bins", least=1) == 1:
        return IgnoredActions(space, seed)
    way_out = "action_bins=1 to ignore actions (best with objective='dynamics')"
    if limits := _integer_limits(space):
        if action_bins is not None:
            raise ValueError(f"{space} is already discrete: leave action_bins out.")
        numbering = _numbering(*limits, MAX_ACTIONS, "Action")
        make = DiscreteActions if isinstance(space, spaces.Discrete) else Actions
    elif isinstance(space, spaces.Box) and space.is_bounded():
        if action_bins is None:
            raise TypeError(
                f"Cannot count the continuous actions of {space}. Pass action_bins=5 to count "
                f"each as the nearest of 5 levels an axis, or {way_out}."
            )
        last = np.where(space.high > space.low, action_bins - 1, 0)
        numbering = _numbering(np.zeros_like(last), last, MAX_ACTIONS, "Action")
        make = BinnedActions
    else:
        raise TypeError(
            f"Cannot count the actions of {describe(space)}. Use a discrete space or a Box with "
            f"finite limits, or pass {way_out}."
        )
    if numbering is None:
        raise ValueError(
            f"{describe(space)} gives more than {MAX_ACTIONS:,} distinct actions. "
            f"Use fewer, or pass {way_out}."
        )
    return make(space, numbering)


class Actions:
    """Number the members of an integer action space from 0 to ``n_actions - 1``.

    Attributes:
        heeds_masks: Whether the environment's action masks bind.
    """

    heeds_masks = True

    def __init__(self, space: Space, numbering: MultiDiscreteEncoder) -> None:
        self.space = space
        self.n_actions = numbering.n_states
        self._numbering = numbering

    def index(self, action: Any) -> int:
        """Return an action's number, or raise a ``ValueError`` that names it."""
        return self._numbering.encode(action)

    def indices(self, actions: Any) -> np.ndarray:
        """Return the numbers of a batch of actions."""
        return self._numbering.encode_batch(actions)

    def mask(self, mask: Any) -> Any:
        """Return the mask over the numbers, given one for each axis: in a row, or as a tuple."""
        if mask is None or not self.heeds_masks:
            return None
        sizes = self._numbering.decode(self.n_actions - 1) - self._numbering.decode(0) + 1
        row = read_mask(flat_mask(mask, self.space), int(sizes.sum()))
        return reduce(np.logical_and.outer, np.split(row, sizes.cumsum()[:-1])).ravel()

    def action(self, index: int, mask: Any = None) -> Any:
        """Return the action with this number, in the form that the environment takes.

        Where a number stands for several actions, it is one that the environment's ``mask`` allows.
        """
        return self.actions(np.array([index]))[0, ...]

    def actions(self, indices: np.ndarray, masks: Any = None) -> Any:
        """Return the batch of actions with these numbers."""
        return self._numbering.decode(indices).astype(self.space.dtype)


class DiscreteActions(Actions):
    """Actions of a ``Discrete`` space, as Python integers."""

    def __init__(self, space: Space, numbering: MultiDiscreteEncoder) -> None:
        super().__init__(space, numbering)
        self.start = int(numbering.decode(0))

    def mask(self, mask: Any) -> Any:
        return mask if self.heeds_masks else None

    def action(self, index: int, mask: Any = None) -> int:
        return int(index) + self.start

    def actions(self, indices: np.ndarray, masks: Any = None) -> np.ndarray:
        return (np.asarray(indices) + self.start).astype(self.space.dtype, copy=False)


class BinnedActions(Actions):
    """Count a real action as the nearest of evenly spaced levels, which include both limits."""

    def mask(self, mask: Any) -> None:
        return None

    def __init__(self, space: Any, numbering: MultiDiscreteEncoder) -> None:
        super().__init__(space, numbering)
        self._last = numbering.decode(self.n_actions - 1)
        self._low, self._high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._spacing = np.where(self._last, self._high - self._low, 1) / np.maximum(self._last, 1)
        # Gaussian policies overshoot and environments clip, so only non-finite values are bad.
        unlimited = np.full(space.shape, np.inf)
        self._finite = Bounds(-unlimited, unlimited, whole=False, noun="Action")

    def index(self, action: Any) -> int:
        return super().index(self._levels(self._finite.check(action).reshape(self._low.shape)))

    def indices(self, actions: Any) -> np.ndarray:
        rows = self._finite.columns(actions).T
        return super().indices(self._levels(rows.reshape(-1, *self._low.shape)))

    def actions(self, indices: np.ndarray, masks: Any = None) -> np.ndarray:
        values = self._low + self._numbering.decode(indices) * self._spacing
        return np.minimum(values, self._high).astype(self.space.dtype)

    def _levels(self, actions: np.ndarray) -> np.ndarray:
        levels = np.rint((actions - self._low) / self._spacing)
        return np.minimum(np.maximum(levels, 0), self._last).astype(np.int64)


class IgnoredActions(Actions):
    """Count every action as the same one. Playing it draws an action at random."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(copy.deepcopy(space), DiscreteEncoder(1))
        self.space.seed(seed)

    def index(self, action: Any) -> int:
        return 0

    def indices(self, actions: Any) -> np.ndarray:
        return np.zeros(len(unstack(actions)), dtype=np.int64)

    def mask(self, mask: Any) -> None:
        return None

    def action(self, index: int, mask: Any = None) -> Any:
        space = self.space
        if mask is None or not self.heeds_masks or isinstance(space, spaces.Box):
            return space.sample()
        row = flat_mask(mask, space).astype(np.int8)
        if isinstance(space, spaces.MultiDiscrete):
            return space.sample(tuple(np.split(row, space.nvec.cumsum()[:-1])))
        if isinstance(space, spaces.MultiBinary):  # 0 and 1 fix an entry, and 2 leaves it free.
            return space.sample((row[1::2] * (1 + row[::2])).reshape(space.shape))
        return space.sample(row)

    def actions(self, indices: np.ndarray, masks: Any = None) -> Any:
        samples = [self.action(0, mask) for mask in masks or [None] * len(indices)]
        batch: Any = create_empty_array(self.space, len(samples))
        return concatenate(self.space, samples, batch)
