"""Decoding: finding the hidden states behind many observations."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from voi_torch.mdp.dynamics import dynamics_problem
from voi_torch.mdp.experience import Experience, number_distinct
from voi_torch.mdp.levels import sparse_rows
from voi_torch.solver import partition
from voi_torch.solver.evidence import CountMixture

MAX_CLASSES = 256
_MAX_SYMBOLS, _NOISY_BINS = 8, 5
_MAX_ROUNDS = 6
_SPECTRAL_VISITS, _SPECTRAL_CLASSES = 4, 12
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
    return bool(mean_tries < _FEW_TRIES or explains(experience, decoding))


def explains(experience: Experience, decoding: Decoding) -> bool:
    """Say whether the classes account for most of what a state's successors have in common."""
    return decoding.strength >= 2 * experience.branching


def _reward_symbols(experience: Experience) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return entries, reward symbols and their counts, and the number of symbols."""
    weights, rewards, squares = experience.sums
    means = rewards / weights
    variances = squares / weights - means**2
    mixed = variances > 1e-9 * means**2 + 1e-300
    values = np.unique(means[~mixed].astype(np.float32)).astype(np.float64)
    if not 0 < len(values) <= _MAX_SYMBOLS or mixed.mean() > 0.5:
        low, high = np.quantile(means, [0.002, 0.998])
        deviation = np.sqrt(np.median(variances[mixed])) if mixed.any() else 0.0
        edges = np.linspace(low - deviation, high + deviation, _NOISY_BINS + 1)[1:-1]
    else:
        edges = (values[1:] + values[:-1]) / 2
    pure, mixed = (~mixed).nonzero()[0], mixed.nonzero()[0]
    # An entry keeps only two moments of its rewards, so it is spread over the bins as a Gaussian.
    below = ndtr((edges - means[mixed, None]) / np.sqrt(variances[mixed, None]))
    spread = np.diff(below, prepend=0, append=1) * weights[mixed, None]
    rows, symbols = (spread > 0.01).nonzero()
    return (
        np.concatenate([pure, mixed[rows]]),
        np.concatenate([edges.searchsorted(means[pure]), symbols]),
        np.concatenate([weights[pure], spread[rows, symbols]]),
        len(edges) + 1,
    )


class _Features:
    """Each state's counts: per action the next class and the reward, and whence it was reached."""

    def __init__(self, experience: Experience, with_rewards: bool) -> None:
        self.experience = e = experience
        n_actions, moves = e.n_actions, ~e.ended
        self.moves = e.sources[moves], e.actions[moves], e.successors[moves], e.weights[moves]
        # Columns that do not depend on the classes come first, and among them the totals.
        tried, everyone = np.flatnonzero(e.tries), np.arange(e.n_states)
        states, actions = np.divmod(tried, n_actions)
        each, arrived = np.arange(n_actions), n_actions
        arrivals = np.bincount(self.moves[2], self.moves[3], e.n_states)
        self.total_of = [*each, arrived, *each]
        parts = [
            (states, actions, e.tries.take(tried)),
            (everyone, np.full_like(everyone, arrived), arrivals),
            (e.sources[e.ended], arrived + 1 + e.actions[e.ended], e.weights[e.ended]),
        ]
        if with_rewards:
            entries, symbols, counts, n_symbols = _reward_symbols(e)
            if n_symbols > 1:
                first, owners, taken = len(self.total_of), e.sources[entries], e.actions[entries]
                self.total_of += [*(first + each)] * (n_symbols + 1)
                parts.append((owners, first + taken, counts))
                parts.append((owners, first + (symbols + 1) * n_actions + taken, counts))
        self.fixed = self._add_up(parts, len(self.total_of))

    def _add_up(self, parts: list, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        keys = np.concatenate([states * width + columns for states, columns, _ in parts])
        keys, places = number_distinct(keys, self.experience.n_states * width)
        counts = np.bincount(places, np.concatenate([part[2] for part in parts]))
        keys, counts = keys[counts > 0], counts[counts > 0]
        states = keys // width
        return states, keys - states * width, counts

    def mixture(self, classes: np.ndarray, n_classes: int) -> CountMixture:
        n_actions, first = self.experience.n_actions, len(self.total_of)
        sources, actions, successors, weights = self.moves
        size = n_classes * n_actions
        going = first + classes.take(successors) * n_actions + actions
        coming = first + size + classes.take(sources) * n_actions + actions
        parts = [self.fixed, (sources, going, weights), (successors, coming, weights)]
        states, columns, counts = self._add_up(parts, first + 2 * size)
        indptr = states.searchsorted(np.arange(self.experience.n_states + 1))
        total_of = np.concatenate([self.total_of, np.arange(size) % n_actions, [n_actions] * size])
        rows = sparse_rows(indptr, columns, counts, len(total_of))
        return CountMixture(rows, torch.from_numpy(total_of))


def _renumber(classes: np.ndarray) -> tuple[np.ndarray, int]:
    used, classes = number_distinct(classes, int(classes.max()) + 1)
    return classes, len(used)


def _merge(mixture: CountMixture, classes: np.ndarray, n_classes: int) -> tuple[np.ndarray, int]:
    """Merge classes for as long as the evidence rises."""
    while n_classes > 1:
        partners, gains = (x.numpy() for x in mixture.merges(torch.from_numpy(classes), n_classes))
        target, free = np.arange(n_classes), np.ones(n_classes, dtype=bool)
        for one in (-gains).argsort(kind="stable")[: (gains > 0).sum()]:
            if free[one] and free[partners[one]]:
                target[one], free[[one, partners[one]]] = partners[one], False
        if free.all():
            break
        classes, n_classes = _renumber(target[classes])
    return classes, n_classes


def decode(
    experience: Experience,
    start: np.ndarray | None,
    seed: int,
    with_rewards: bool = True,
    settled: bool = False,
) -> Decoding:
    """Group the states whose counts could have come from one hidden state.

    Args:
        start: Classes to continue from, ``[n]``, with -1 for a new state.
        settled: Keep ``start`` as it is, and only say how sure its classes are.
    """
    features = _Features(experience, with_rewards)
    classes = np.zeros(experience.n_states, dtype=np.int64) if start is None else start
    if settled and start is not None:
        return _with_chances(features, classes)
    new = classes < 0
    classes, n_classes = _renumber(classes + 1)
    if new.any() and n_classes > 1:
        scores = features.mixture(classes, n_classes).posterior(
            torch.from_numpy(classes), n_classes
        )
        classes, n_classes = _renumber(np.where(new, scores[:, 1:].numpy().argmax(1) + 1, classes))
    classes = _improve(features, classes, _MAX_ROUNDS * (3 if start is None else 1), seed)
    if not classes.any() and experience.weights.sum() >= _SPECTRAL_VISITS * experience.n_states:
        # Nothing told the states apart, so their successors' classes could not. Their raw
        # successors may.
        problem = dynamics_problem(experience, 1, seed)
        classes = partition(problem, _SPECTRAL_CLASSES, seed, effort=0)[0].numpy()
        classes = _improve(features, classes, 3 * _MAX_ROUNDS, seed)
    return _with_chances(features, classes)


def _improve(features: _Features, classes: np.ndarray, rounds: int, seed: int) -> np.ndarray:
    """Reassign, merge and split, until the classes rest."""
    classes, n_classes = _renumber(classes)
    most = min(MAX_CLASSES, max(len(classes) // 2, 2))
    for round_ in range(rounds + 1):
        for _ in range(2):
            mixture = features.mixture(classes, n_classes)
            best = mixture.posterior(torch.from_numpy(classes), n_classes).numpy().argmax(1)
            moved = (best != classes).mean()
            classes, n_classes = _renumber(best)
            if moved < 0.01:
                break
        classes, n_classes = _merge(mixture, classes, n_classes)
        if round_ == rounds:
            break
        side, gains = (
            x.numpy() for x in mixture.splits(torch.from_numpy(classes), n_classes, seed + round_)
        )
        chosen = (gains > 0) & ((-gains).argsort().argsort() < most - n_classes)
        if not chosen.any() and moved < 0.02:
            break
        classes, n_classes = _renumber(classes + n_classes * (side & chosen[classes]))
    return classes


def _with_chances(features: _Features, classes: np.ndarray) -> Decoding:
    n_classes, own = int(classes.max()) + 1, torch.from_numpy(classes)
    scores = features.mixture(classes, n_classes).posterior(own, n_classes)
    candidates = scores.scatter(1, own[:, None], np.inf).topk(min(3, n_classes)).indices
    chances = scores.gather(1, candidates).double().softmax(1).numpy()
    return Decoding(candidates.numpy(), chances, _pooling_strength(features.experience, classes))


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
    own = e.per_pair(e.weights * moves).take(e.pairs[moves])
    others = np.bincount(pairs, weights).take(pairs) - own
    agreeing = np.bincount(places, weights).take(places) - weights
    own_rate = (weights - 1).clip(min=0) / (own - 1).clip(min=1)
    # Only pairs that can be compared both ways count.
    weights = weights * ((own >= 2) & (others > 0.5))
    within = weights @ own_rate
    across = weights @ (agreeing / others.clip(min=0.5))
    return float((weights.sum() - within + 1e-9) / max(within - across, 1e-3 * within, 1e-9))
