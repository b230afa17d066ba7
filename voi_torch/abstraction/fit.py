"""What one refit leaves for the next, and the model that is built from it."""

from dataclasses import dataclass, field

import numpy as np

from voi_torch.abstraction import decoding
from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import carry
from voi_torch.abstraction.schedule import LEAST_INTERVAL, WATCH_INTERVAL
from voi_torch.abstraction.settings import Settings
from voi_torch.aggregator import SquaredTerm, VoIAggregator
from voi_torch.exploration.stopping import Phase
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.experience import Experience, RewardScale

#: The mean squared error of the user's features that a decoded class may hide.
_FEATURE_ERROR = 0.005


@dataclass(frozen=True)
class Fit:
    """The state of the last refit, besides the partition.

    Attributes:
        due: The step from which the next refit is due.
        states: The states seen, to which ``classes`` and ``values`` belong.
        classes: The last decoding, or nothing if the states are not pooled.
        undecoded_at: The step at which a decoding was last found useless.
        quiet: How many refits in a row, since the warm-up, found nothing to change.
        watched: The step of the last look for a change in the task, and ``watch_due`` of the next.
        changed_at: The step at which a change was last found.
        blurred: Whether the states have proved not to be Markov.
    """

    version: int = 0
    steps: int = 0
    due: int = LEAST_INTERVAL
    phase: Phase = Phase.EXPLORING
    states: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    undecoded_at: int = 0
    quiet: int = 0
    watched: int = 0
    watch_due: int = WATCH_INTERVAL
    changed_at: int = 0
    blurred: bool = False


def build_model(
    aggregator: VoIAggregator,
    counts: TransitionCounts,
    settings: Settings,
    last: Fit,
    refitting: bool = False,
) -> tuple[Model, int]:
    """Return the counts' model, and the new ``Fit.undecoded_at``. Only a refit begins to decode."""
    states, experience = counts.experience()
    experience = experience.lawful()
    scale = RewardScale.of(experience)
    experience = experience.rescaled(scale)
    steps, found, undecoded_at = counts.steps, None, last.undecoded_at
    seed, settled = settings.seed_at(steps), last.steps == steps
    classes = carry(last.states, last.classes, states, -1) if len(last.classes) else None
    may_begin = refitting and not settled
    if classes is not None or (may_begin and _should_decode(experience, settings, last, steps)):
        with_rewards = settings.objective != "dynamics"
        found = decoding.decode(aggregator.fit, experience, classes, seed, with_rewards, settled)
        if settings.objective != "decode" and not decoding.helps(experience, found):
            found, undecoded_at = None, steps
    kinds = 0 if found is None else _feature_kinds(aggregator, states, settings, seed)
    values = None
    if len(last.values):
        values = carry(last.states, last.values, states, last.values.mean())
        values = scale.from_values(values, settings.discount)
    model = Model(
        states, experience, scale, settings.discount, found, kinds, values, settings.cells
    )
    return model, undecoded_at


def _should_decode(experience: Experience, settings: Settings, last: Fit, steps: int) -> bool:
    if settings.objective in ("decode", "compress"):
        return settings.objective == "decode"
    # Cells have many successors because they blur their states, not because they repeat them.
    if settings.cells or steps < last.undecoded_at * (8 if last.phase is Phase.READY else 2):
        return False
    if settings.objective == "dynamics":
        return experience.branching >= 1.5
    return decoding.could_help(experience)


def _feature_kinds(
    aggregator: VoIAggregator, states: np.ndarray, settings: Settings, seed: int
) -> np.ndarray | int:
    """Group the states by the user's features alone, as coarsely as those allow."""
    if (features := settings.features_of(states)) is None:
        return 0
    terms, n_kinds = [SquaredTerm(features)], 1
    while True:
        kinds = aggregator.fit(terms, n_kinds, effort=0, seed=seed)
        if kinds.distortion <= _FEATURE_ERROR or n_kinds == settings.n_ids:
            return kinds.labels.cpu().numpy()
        n_kinds = min(max(n_kinds + 1, n_kinds * 3 // 2), settings.n_ids)
