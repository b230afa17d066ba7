"""What one refit leaves for the next, and the model that is built from it."""

from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from voi_torch.abstraction.grouping import unit_features
from voi_torch.abstraction.partition import carry
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp import decoding
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.experience import Experience
from voi_torch.mdp.model import Model


class Origin(IntEnum):
    """What a partition came from. The numbers are saved."""

    NOTHING = 0
    CONTROL = 1
    DYNAMICS = 2
    GIVEN = 3
    SPREAD = 4


def _no_integers() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Fit:
    """The state of the last refit, besides the partition.

    Attributes:
        states: The states seen, to which ``classes``, ``policy``, ``values`` and
            ``tries`` belong.
        classes: The last decoding, or nothing if the states are not pooled.
        rejected: The step at which a decoding was last found useless.
        quiet: How many refits in a row, since the warm-up, found nothing to change.
        rerouted: How many refits moved states because of an agent's habits.
        rerouted_at: The step of the last of them.
        accepted: The loss of the groups that the last search chose.
        released: Whether an agent may have learned from the ids.
        served: Whether the ids were made for an agent, or one has been seen to follow them.
        followed: Whether one followed them in the steps before the last scheduled refit.
    """

    version: int = 0
    steps: int = 0
    n_pairs: int = 0
    states: np.ndarray = field(default_factory=_no_integers)
    classes: np.ndarray = field(default_factory=_no_integers)
    policy: np.ndarray = field(default_factory=_no_integers)
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    tries: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    origin: int = int(Origin.NOTHING)
    rejected: int = 0
    quiet: int = 0
    rerouted: int = 0
    rerouted_at: int = 0
    accepted: float = 0.0
    released: bool = False
    served: bool = False
    followed: bool = False
    ready: bool = False

    def after(self, model: Model, steps: int) -> "Fit":
        """Return the next version, with what ``model`` knows."""
        return replace(
            self,
            version=self.version + 1,
            steps=steps,
            n_pairs=int((model.experience.tries > 0).sum()),
            states=model.states,
            tries=model.experience.tries,
            classes=_no_integers() if model.decoding is None else model.decoding.classes,
            policy=model.q_values.argmax(axis=1),
            values=model.plan.values[model.units],
        )


def build_model(
    counts: TransitionCounts, settings: Settings, last: Fit
) -> tuple[Model, np.ndarray | None, int]:
    """Return the counts' model, the user's features for its units, and the new ``Fit.rejected``."""
    states, experience = counts.experience()
    if not len(states):
        return Model(states, experience, settings.discount), None, 0
    steps, found, rejected = counts.steps, None, last.rejected
    seed, settled = settings.seed_at(steps), last.steps == steps
    classes = carry(last.states, last.classes, states, -1) if len(last.classes) else None
    if classes is not None or (not settled and _should_decode(experience, settings, last, steps)):
        with_rewards = settings.objective != "dynamics"
        found = decoding.decode(experience, classes, seed, with_rewards, settled)
        if settings.objective != "decode" and not decoding.helps(experience, found):
            found, rejected = None, steps
    values = None
    if len(last.values):
        values = carry(last.states, last.values, states, last.values.mean())
    model = Model(states, experience, settings.discount, found, values)
    return model, unit_features(model, settings, seed), rejected


def _should_decode(experience: Experience, settings: Settings, last: Fit, steps: int) -> bool:
    if settings.objective in ("decode", "compress"):
        return settings.objective == "decode"
    # Cells have many successors because they blur their states, not because they repeat them.
    if settings.cells or steps < last.rejected * (8 if last.ready else 2):
        return False
    if settings.objective == "dynamics":
        return experience.branching >= 1.5
    return decoding.could_help(experience)
