"""The encoder that finds the hidden states behind vectors and images."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from voi_torch._runtime import plain_tensors
from voi_torch.chains.states import read_count
from voi_torch.encoders.base import Encoder
from voi_torch.encoders.batches import RawSteps, chunks, in_turns
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.front import MAX_FEATURES, Front, Part, Reading, extremes, is_condensed
from voi_torch.encoders.learned_states import Learned
from voi_torch.encoders.scale import Scale, scaled_sample
from voi_torch.latent.clusters import nearest
from voi_torch.latent.sample import Sample
from voi_torch.latent.states import MAX_CELLS, States, find_states
from voi_torch.latent.view import View
from voi_torch.mdp.saved import section
from voi_torch.pickling import public

MIN_STEPS = 128
_N_EXAMPLES = 256
_CROWDED = 0.15


@public("voi_torch.encoders")
class LearnedEncoder(Encoder):
    """Give observations the same state if they differ only in what does not matter.

    It keeps what actions move, what rewards depend on, and what helps to predict those. In what
    it keeps, it finds the hidden states or, where the task is continuous, places cells.

    Args:
        network: Replaces the built-in front. It turns a float32 batch, or a dict or tuple of
            them, into at most 4,096 features each. It runs in ``eval`` mode and is not trained.
        seed: Fixes every random choice.
        plain: An encoder to use instead, until the first fit and wherever the steps show that
            nothing is gained. The wrappers pass the one that suits the observation space.

    Attributes:
        examples: Pictures of some observations of the last fit, and their states.
    """

    _anchor: Tensor
    _plain: Encoder | None

    def __init__(
        self, network: nn.Module | None = None, *, seed: int = 0, plain: Encoder | None = None
    ) -> None:
        super().__init__()
        if network is not None and not isinstance(network, nn.Module):
            raise TypeError(f"network must be an nn.Module, not a {type(network).__name__}.")
        self.network = None if network is None else network.eval()
        self.n_states = MAX_CELLS if plain is None else plain.n_states
        self.adaptive, self._seed = True, read_count(seed, "seed")
        self.settled = plain is not None and not plain.continuous
        self.examples: tuple[np.ndarray, np.ndarray] | None = None
        self._front: Front | None = None
        self._knows_space = False
        self._learned: Learned | None = None
        vars(self)["_plain"] = plain  # As a submodule, its saved entries would get other names.
        with plain_tensors():
            self.register_buffer("_anchor", torch.empty(0, device="cpu"), persistent=False)

    def restrict(self, parts: list[Part]) -> None:
        """Take observations that are made of these parts, and refuse any outside their limits."""
        style = () if self._front is None else (self._front.hues, self._front.shrinks)
        self._front, self._knows_space = self._checked(Front(parts, *style)), True

    def _checked(self, front: Front) -> Front:
        if self.network is None and front.n_features > MAX_FEATURES:
            raise ValueError(
                f"Observations hold {front.n_features:,} numbers that cannot be pooled as an "
                f"image's are, and the limit is {MAX_FEATURES:,}. Give an image its height and "
                "width, or pass encoder=LearnedEncoder(network=...) to reduce them."
            )
        if self._learned and self._front and self._front.layout != front.layout:
            raise ValueError(
                f"The encoder was fitted to observations with parts {self._front.layout}, but "
                f"these have {front.layout}."
            )
        return front

    # What it has become

    @property
    def plain(self) -> Encoder | None:
        """The plain encoder, if that is in use."""
        return self._plain if self._learned is None else None

    def __getattr__(self, name: str) -> Any:
        if name in ("boxes", "centres", "n_seen", "clear") and self.plain is not None:
            return getattr(self.plain, name)
        return super().__getattr__(name)

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        if self._learned is not None:
            return self._learned.cells is not None
        return self._plain is not None and self._plain.continuous

    @property
    def fitted(self) -> bool:
        """Whether it can encode."""
        return self._learned is not None or self._plain is not None

    @property
    def fixed(self) -> bool:
        return not self.adaptive and (self.plain is None or self.plain.fixed)

    @property
    def n_found(self) -> int | None:
        """The number of hidden states that it gives, or ``None`` if it gives other states."""
        book = self._learned and self._learned.codebook
        return int(book.states.max()) + 1 if book else None

    @property
    def entries(self) -> Tensor | None:
        """The places of the features that it keeps, or ``None`` if it uses the plain encoder."""
        return None if self._learned is None else self._learned.view.entries.clone()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        if self._plain is not None:
            self._plain.train(mode)
        return self

    # Encoding

    def encode(self, observation: Any) -> int:
        if self._learned is None:
            return 0 if self._plain is None else self._plain.encode(observation)
        return self._states(observation, batched=False).item()

    def encode_batch(self, observations: Any) -> np.ndarray:
        if self._learned is None and self._plain is not None:
            return self._plain.encode_batch(observations)
        states = map(self._states, chunks(observations))
        return np.concatenate([np.zeros(0, dtype=np.int64), *states])

    def meet(self, observation: Any) -> int:
        if self._learned is None or not self.adaptive:
            return self.encode(observation)
        return self._states(observation, batched=False, growing=True).item()

    def meet_batch(self, observations: Any) -> np.ndarray:
        if self._learned is None or not self.adaptive:
            return self.encode_batch(observations)
        return self._states(observations, growing=True)

    def condense(self, observations: Any, batched: bool) -> Any:
        if self._front is None or self._front.shrinkage == 1:
            return observations
        with plain_tensors():
            condensed = self._read(observations, batched, to_fit=True).condensed()
        return condensed if batched else condensed[0]

    def batch_shape(self, observations: Any) -> tuple[int, ...]:
        if self._front is None:
            raise RuntimeError("This LearnedEncoder has seen no steps. Fit it, or warm up, first.")
        return self._front.batch_shape(observations)

    def posterior(self, observations: Any) -> tuple[Tensor, Tensor] | None:
        if self._learned is None or self._learned.codebook is None:
            return None
        learned = self._on_device()
        assert learned.codebook is not None
        with plain_tensors():
            features = (self._features(self._read(chunk)) for chunk in chunks(observations))
            z = torch.cat([learned.view(learned.points(x)) for x in features])
            return learned.codebook.scores(z).softmax(1), learned.codebook.states.to(z.device)

    def _on_device(self) -> Learned:
        assert self._learned is not None
        if self._learned.view.entries.device != self._anchor.device:
            with plain_tensors():
                self._learned = Learned.load(self._learned.saved(), self._anchor.device)
        return self._learned

    def _read(self, observations: Any, batched: bool = True, to_fit: bool = False) -> Reading:
        if is_condensed(observations):
            return Reading.from_condensed(observations, self._anchor.device)
        if (front := self._front) is None:
            front = self._front = self._checked(Front.of(observations))
        arrays = front.read(observations, self._anchor.device, batched)
        spans = [[x.amin().item(), x.amax().item()] for x in arrays]
        if (learned := self._learned) and learned.scale and not self.adaptive:
            for i in self._parts_in_use(front, learned):
                given = front.parts[i], arrays[i], spans[i]
                learned.scale.refuse_other_units(i, *given, discrete=learned.cells is None)
        front.check(observations, batched, spans)
        outputs = front.outputs(self.network, observations, arrays, to_fit)
        return Reading(front.shrink(arrays), outputs, extremes(arrays) if to_fit else None)

    def _parts_in_use(self, front: Front, learned: Learned) -> Sequence[int]:
        """Return the parts that states may depend on. Others, such as a clock, may run off."""
        if self.network is not None or len(front.parts) == 1:
            return range(len(front.parts))
        return front.parts_of(learned.view.entries.cpu().numpy())

    def _features(self, reading: Reading) -> Tensor:
        assert self._front is not None
        return self._front.features(reading) if self.network is None else reading.outputs

    def _states(self, observations: Any, batched: bool = True, growing: bool = False) -> np.ndarray:
        with plain_tensors():
            features = self._features(self._read(observations, batched))
            if self._learned is None:
                return np.zeros(len(features), dtype=np.int64)
            learned = self._on_device()
            return learned.states(learned.points(features), growing)

    # Learning

    def fit(self, observations: Any) -> Self:
        """Fit the plain encoder, and keep it. Observations alone do not show what matters."""
        if self._plain is None:
            raise TypeError(
                "A LearnedEncoder needs whole steps. Give it to a StateAbstraction, and call "
                "learn(observations, actions, rewards, next_observations, terminated, truncated)."
            )
        self._plain.adaptive = self._plain.continuous
        self.columns = self._plain.fit(observations).columns
        self._learned, self.examples, self.adaptive, self.settled = None, None, False, True
        return self

    def learn(self, steps: RawSteps, final: bool) -> bool:
        # The plain encoder cannot read scaled-down images. With those it can stay in use, but can
        # neither refit its cells nor take over from a learned fit.
        condensed = is_condensed(steps.before)
        plain = self.plain if condensed else self._plain
        if len(steps.actions) < MIN_STEPS:
            if plain is None:
                raise ValueError(
                    f"A LearnedEncoder needs at least {MIN_STEPS} steps, and usually thousands, "
                    f"but got {len(steps.actions)}. Collect more."
                )
            return self._use_plain(steps, final)
        with plain_tensors():
            was = self._learned and self._on_device()
            sample, scale = self._sample(steps, was)
            decoded = was is not None and was.codebook is not None and self.settled
            if plain is not None and not plain.continuous and not decoded and sample.recurs():
                return self._use_plain(steps, final=True)
            old = torch.zeros_like(sample.points[:, 0], dtype=torch.int64)
            if was is not None and was.codebook is not None:
                old = nearest(was.view(sample.points), was.codebook.centres.to(old.device))
            found = find_states(sample, old, self._seed, quick=self.continuous and self.settled)
            if not (self.settled and self.continuous):
                sample, scale, found = self._other_front(steps, found) or (sample, scale, found)
            firsts = sample.points[: len(sample)]
            if isinstance(found, States):
                self._learned = Learned.of_states(scale, found)
                self.settled = found.confirms(old[: len(sample)])
            elif plain and plain.continuous and not condensed and found.keeps_all(sample.points):
                return self._use_plain(steps, final)
            else:
                self._learned = Learned.of_cells(scale, found, firsts, self._seed)
                self.settled = True
            self._keep_examples(steps, sample, self._learned.states(firsts, growing=False))
            self.adaptive = not final
        return True

    def _sample(self, steps: RawSteps, was: Learned | None) -> tuple[Sample, Scale]:
        """Return the steps as points, around the origin that the last fit's view expects."""

        def read(observations: Any) -> tuple[Tensor, Tensor]:
            reading = self._read(observations, to_fit=True)
            assert reading.extremes is not None
            return self._features(reading), reading.extremes

        origin = None
        if was is not None:
            origin = self._anchor.new_zeros(1).double() if was.scale is None else was.scale.origin
        return scaled_sample(steps, read, origin)

    def _other_front(
        self, steps: RawSteps, found: States | View
    ) -> tuple[Sample, Scale, States | View] | None:
        """If states are suspiciously many, try colours the other way: as channels or as hues."""
        front, crowding = self._front, getattr(found, "crowding", math.inf)
        assert front is not None
        if (
            crowding < _CROWDED
            or self.network is not None
            or not any(part.coloured for part in front.parts)
        ):
            return None
        self._front = Front(front.parts, not front.hues, front.shrinks)
        sample, scale = self._sample(steps, None)
        rival = find_states(sample, sample.before.new_zeros(len(sample.points)), self._seed)
        if getattr(rival, "crowding", math.inf) < crowding / 2:
            return sample, scale, rival
        self._front = front
        return None

    def _use_plain(self, steps: RawSteps, final: bool) -> bool:
        assert self._plain is not None
        places = self._plain.continuous and not is_condensed(steps.before)
        moved = self._learned is not None or places
        if places:
            self._plain.adaptive = True
            self._plain.learn(steps, final)
        self._learned = self.examples = None
        self.adaptive, self.settled = not final, True
        return moved

    def settle(self) -> None:
        self.adaptive = False
        if self._plain is not None:
            self._plain.settle()

    def _keep_examples(self, steps: RawSteps, sample: Sample, states: np.ndarray) -> None:
        assert self._front is not None
        shown = len(states) - 1 - in_turns(states[::-1])[:_N_EXAMPLES]  # The latest come first.
        readings = map(self._read, chunks(steps.before, sample.places.cpu().numpy()[shown]))
        self.examples = self._front.pictures(readings), states[shown]

    # Saving

    def _saved(self) -> dict[str, Any]:
        parts = [] if self._front is None else self._front.parts
        limits = [
            (p.bounds.low, p.bounds.high) if p.categorical and p.bounds else () for p in parts
        ]
        return {
            "format": 2,
            "shrinks": self._front is None or self._front.shrinks,
            "hues": self._front is not None and self._front.hues,
            "adaptive": self.adaptive,
            "settled": self.settled,
            "parts": [
                (p.path, p.shape, [x.tolist() for x in ends])
                for p, ends in zip(parts, limits, strict=True)
            ],
            "learned": None if self._learned is None else self._learned.saved(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        if saved.get("format") not in (1, 2):
            raise ValueError("The saved LearnedEncoder is from a later release. Upgrade voi-torch.")
        parts = [
            Part(
                path, shape, Bounds(*map(np.array, ends), whole=True) if ends else None, bool(ends)
            )
            for path, shape, ends in saved["parts"]
        ]
        front = Front(parts) if parts else None
        if front and self._knows_space and self._front and front.layout != self._front.layout:
            raise ValueError(
                f"The saved encoder takes observations with parts {front.layout}, but these have "
                f"{self._front.layout}. Use the saved run's observation space."
            )
        with plain_tensors():
            learned = saved["learned"] and Learned.load(saved["learned"], self._anchor.device)
        parts = self._front.parts if self._front and self._knows_space else parts
        shrinks = saved.get("shrinks", not saved["hues"])  # The order matters only to hues.
        self._front = Front(parts, saved["hues"], shrinks) if parts else None
        self._learned, self.examples = learned, None
        self.adaptive, self.settled = saved["adaptive"], saved["settled"]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save a plain encoder that is here to stay exactly as if it stood alone."""
        if self.plain is not None:
            self.plain.state_dict(destination=destination, prefix=prefix)
        if self.plain is None or self.adaptive:
            destination[prefix + "learned"] = self._saved()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        mine = {
            k: x for k, x in section(state_dict, prefix).items() if not k.startswith("network.")
        }
        saved, columns = mine.pop("learned", None), mine.pop("columns", None)
        if self._plain is None and (saved is None or mine):
            raise ValueError("The saved encoder is of another kind. Build it as the saved run did.")
        if self._plain is not None and not (saved and saved.get("learned")):
            self._plain.load_state_dict(mine)
        if saved is not None:
            self._restore(saved)
        elif self._plain is not None:
            self._learned = self.examples = None
            self.adaptive, self.settled = self._plain.adaptive, True
        self.columns = columns

    def _arguments(self) -> dict[str, Any]:
        return {"network": self.network, "seed": self._seed, "plain": self._plain}

    def _pickled(self) -> dict[str, Any]:
        parts = self._front.parts if self._front and self._knows_space else []
        space = [(p.path, p.shape, p.bounds and p.bounds.arguments(), p.categorical) for p in parts]
        return {"space": space, "saved": self._saved()}

    def _unpickle(self, state: dict[str, Any]) -> None:
        if space := state["space"]:
            self.restrict(
                [Part(path, shape, x and Bounds(**x), names) for path, shape, x, names in space]
            )
        self._restore(state["saved"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("saved", None)  # Formats 2 and 3 hold this among the attributes.
        super().__setstate__(state)
        if saved is not None:
            self._restore(saved)
