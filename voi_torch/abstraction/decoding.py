"""Decoding: finding the hidden states behind many observations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voi_torch.aggregator import Aggregation
from voi_torch.latent.terms import count_terms
from voi_torch.mdp.experience import Experience, number_distinct

MAX_CLASSES = 256
# With fewer effective successors than the first, no hidden state has many observations. From the
# second on, a state's own counts say so little that even rough classes help.
_MAYBE_NOISY, _CLEARLY_NOISY = 3.5, 12.0
_FEW_TRIES = 3


class Decoding(NamedTuple):
    """Classes of states that behave alike.

    Attributes:
        candidates: Each state's likeliest classes, best first, ``[n, k]``.
        chances: Their posterior probabilities, ``[n, k]``.
        strength: How many of a state's own steps its class's successors are worth.
    """

    candidates: np.ndarray
    chances: np.ndarray
    strength: float

    @property
    def classes(self) -> np.ndarray:
        return self.candidates[:, 0]

    @property
    def n_classes(self) -> int:
        return int(self.classes.max()) + 1


def could_help(experience: Experience) -> bool:
    """Say whether states have many successors, and too few steps of their own to know them."""
    typical_tries = np.square(experience.tries).sum() / experience.weights.sum()
    return experience.branching >= _MAYBE_NOISY and typical_tries < 10 * experience.branching


def helps(experience: Experience, decoding: Decoding) -> bool:
    """Say whether a state's class predicts its successors better than its own steps do."""
    if experience.branching < _CLEARLY_NOISY:
        # Unless many steps can be compared, a high strength is luck.
        compared = experience.tries[experience.tries >= 2].sum() >= 50 * experience.branching
        return bool(compared and decoding.strength >= 4 * experience.branching)
    mean_tries = experience.weights.sum() / (experience.tries > 0).sum()
    return bool(mean_tries < _FEW_TRIES or decoding.strength >= 2 * experience.branching)


def decode(
    fit: Callable[..., Aggregation],
    experience: Experience,
    start: np.ndarray | None,
    seed: int,
    with_rewards: bool = True,
    settled: bool = False,
) -> Decoding:
    """Group the states whose counts could have come from one hidden state.

    Args:
        fit: ``aggregate``, or the ``fit`` of a ``VoIAggregator``. Its result is the decoding.
        start: Classes to continue from, ``[n]``, with -1 for a new state.
        settled: Keep ``start`` as it is, and only say how sure its classes are.
    """
    e, settled = experience, settled and start is not None
    most = min(MAX_CLASSES, max(e.n_states // 2, 2))
    # New states start in a class of their own.
    start = None if start is None else start + 1
    terms = count_terms(e, with_rewards)
    result = fit(terms, max_groups=most, start=start, effort=0 if settled else 1, seed=seed)
    own, psi = result.labels.unsqueeze(1), result.psi
    candidates = psi.scatter(1, own, 2).topk(min(3, psi.shape[1])).indices
    chances = psi.gather(1, candidates).cpu().numpy().astype(np.float64)
    classes = candidates.cpu().numpy()
    chances /= chances.sum(axis=1, keepdims=True)
    return Decoding(classes, chances, _pooling_strength(e, classes[:, 0]))


def _pooling_strength(experience: Experience, classes: np.ndarray) -> float:
    """Return how many of a state's own samples its class's successors are worth.

    Two steps from one pair agree more often than two from different states of a class, unless
    the class is one hidden state. The excess gives the Dirichlet's concentration.
    """
    e, moves = experience, ~experience.ended
    weights, successors = e.weights[moves], e.successors[moves]
    pairs = classes.take(e.sources[moves]) * e.n_actions + e.actions[moves]
    size = (int(classes.max()) + 1) * e.n_actions
    places = number_distinct(pairs * e.n_states + successors, size * e.n_states)[1]
    own = e.per_pair(e.weights * moves).take(e.slots[moves])
    others = np.bincount(pairs, weights).take(pairs) - own
    agreeing = np.bincount(places, weights).take(places) - weights
    own_rate = (weights - 1).clip(min=0) / (own - 1).clip(min=1)
    # Only pairs that can be compared both ways count.
    weights = weights * ((own >= 2) & (others > 0.5))
    within = weights @ own_rate
    across = weights @ (agreeing / others.clip(min=0.5))
    return float((weights.sum() - within + 1e-9) / max(within - across, 1e-3 * within, 1e-9))
