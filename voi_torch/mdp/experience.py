"""Weighted steps between densely numbered states, and the model that they estimate."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from voi_torch.chains.linear import Csr
from voi_torch.mdp.choices import Choices
from voi_torch.mdp.legality import Legal
from voi_torch.mdp.tabular import TabularMDP


def number_distinct(keys: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in order, and the place of each key among them.

    All keys lie in ``0 .. limit - 1``.
    """
    if limit > 64 * len(keys) + 4096:
        bits = len(keys).bit_length()
        if not len(keys) or limit << bits >= 2**63:
            return np.unique(keys, return_inverse=True)
        # Sorting keys that carry their own positions takes half the time of an argsort.
        tagged = keys << bits | np.arange(len(keys))
        tagged.sort()
        ordered = tagged >> bits
        first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        places = np.empty_like(tagged)
        places[tagged & (1 << bits) - 1] = first.cumsum() - 1
        return ordered[first], places
    present = np.zeros(limit, dtype=bool)
    present[keys] = True
    distinct = present.nonzero()[0]
    places = np.empty(limit, dtype=np.int64)
    places[distinct] = np.arange(len(distinct))
    return distinct, places.take(keys)


def find(known: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of ``states`` among the sorted ``known``, and whether they are there."""
    if not len(known):
        return np.zeros_like(states), np.zeros(states.shape, dtype=bool)
    places = known.searchsorted(states).clip(max=len(known) - 1)
    return places, known[places] == states


class RewardScale(NamedTuple):
    """Units in which the rewards seen span 1, so that no result depends on their offset or scale.

    Attributes:
        low: The lowest reward seen, and ``high`` the highest. The end of an episode pays 0 for
            ever, so where episodes end, 0 is among the rewards and there is no offset.
    """

    offset: float
    unit: float
    low: float
    high: float

    @classmethod
    def of(cls, experience: Experience) -> RewardScale:
        if not len(experience.weights):
            return cls(0.0, 1.0, math.inf, -math.inf)
        low, high = experience.reward_range
        if experience.ended.any():
            return cls(0.0, max(high, 0) - min(low, 0) or 1.0, min(low, 0), max(high, 0))
        # Means of one constant reward can differ by rounding.
        varies = high - low > 1e-12 * abs(low)
        return cls(low, high - low if varies else math.inf, low, high if varies else low)

    @classmethod
    def ignoring(cls) -> RewardScale:
        """Return the units in which every reward is 0."""
        return cls(0.0, math.inf, -math.inf, math.inf)

    def covers(self, reward: float, ended: bool) -> bool:
        """Say whether these units still suit, after a step."""
        slack = self.high - self.low + 1e-9 * abs(reward)
        return self.low - slack <= reward <= self.high + slack and not (ended and self.offset)

    def to_values(self, values: np.ndarray, discount: float) -> np.ndarray:
        """Return values in the units of the rewards themselves."""
        return values * (self.unit if self.unit < math.inf else 1.0) + self.offset / (1 - discount)

    def from_values(self, values: np.ndarray, discount: float) -> np.ndarray:
        return (values - self.offset / (1 - discount)) / self.unit


@dataclass(frozen=True)
class Experience:
    """What happened in ``n`` states, as one entry for each distinct kind of step.

    Attributes:
        pairs: ``state * n_actions + action`` of each entry, in increasing order.
        successors: The state that the step led to.
        ended: Whether the step terminated its episode.
        sums: ``[3, entries]``: the number of such steps, their rewards and their squared rewards.
        starts: How often an episode began in each state, ``[n]``.
        legal: The states' legal actions, if there are masks.
        lists_all: Whether ``choices`` lists every pair, however few were tried.
    """

    n_actions: int
    pairs: np.ndarray
    successors: np.ndarray
    ended: np.ndarray
    sums: np.ndarray
    starts: np.ndarray
    legal: Legal | None = None
    lists_all: bool = False

    @property
    def n_states(self) -> int:
        return len(self.starts)

    @property
    def weights(self) -> np.ndarray:
        return self.sums[0]

    @cached_property
    def sources(self) -> np.ndarray:
        return self.pairs // self.n_actions

    @cached_property
    def actions(self) -> np.ndarray:
        return self.pairs - self.sources * self.n_actions

    @cached_property
    def choices(self) -> Choices:
        if self.lists_all:
            return Choices(self.n_states, self.n_actions)
        return Choices.listing(self.pairs, self.n_states, self.n_actions)

    @cached_property
    def slots(self) -> np.ndarray:
        """The place of each entry's pair among the ``choices``."""
        every = self.choices.keys is None
        return self.pairs if every else self.choices.find(self.sources, self.actions)

    def per_pair(self, entries: np.ndarray) -> np.ndarray:
        """Add up one number an entry for each pair, giving ``[P]``."""
        return np.bincount(self.slots, entries, len(self.choices)).astype(np.float64, copy=False)

    def pair_means(self, totals: np.ndarray) -> np.ndarray:
        """Return the mean per step of each pair, ``[P]``, and 0 where there is none."""
        return self.per_pair(totals) / np.where(self.tries > 0, self.tries, 1)

    @cached_property
    def tries(self) -> np.ndarray:
        """How often each pair was taken, ``[P]``."""
        return self.per_pair(self.weights)

    @cached_property
    def visits(self) -> np.ndarray:
        """How often each state was left, ``[n]``."""
        return self.choices.per_state(self.tries)

    @cached_property
    def n_untried(self) -> np.ndarray:
        """The number of legal actions that each state has not tried, ``[n]``."""
        n_legal = self.n_actions if self.legal is None else self.legal.sizes
        return n_legal - self.choices.per_state(self.tries > 0).astype(np.int64)

    @cached_property
    def untried(self) -> np.ndarray:
        """Whether each pair is, or stands for, a legal action that was never tried, ``[P]``."""
        choices, untried = self.choices, self.tries == 0
        if choices.keys is not None:
            return untried & (self.n_untried > 0)[choices.states]
        return untried if self.legal is None else untried & self.legal.rows().ravel()

    @cached_property
    def chances(self) -> np.ndarray:
        """The probability of each entry, given its pair."""
        return self.weights / self.tries.take(self.slots)

    @cached_property
    def initial(self) -> np.ndarray:
        """The distribution of first states. Where none is known, that of the visits."""
        for weights in (self.starts, self.visits):
            if (total := weights.sum()) > 1e-6:
                return weights / total
        return np.full(self.n_states, 1 / max(self.n_states, 1))

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest mean reward of an entry."""
        means = self.sums[1] / self.weights
        return (float(means.min()), float(means.max())) if len(means) else (0.0, 0.0)

    @cached_property
    def branching(self) -> float:
        """The effective number of successors of a pair, judged by how often two steps agree."""
        moves = self.weights * ~self.ended
        n = self.per_pair(moves)
        agreements = self.per_pair(moves * (moves - 1).clip(min=0))
        repeated = n >= 2
        return float(
            (n[repeated].sum() + 1) / ((agreements[repeated] / (n[repeated] - 1)).sum() + 1)
        )

    @cached_property
    def n_singletons(self) -> int:
        """The number of states that were left only once."""
        return int(((self.visits > 0) & (self.visits < 1.5)).sum())

    @cached_property
    def rarity(self) -> np.ndarray:
        """How much each state has to say about those not yet seen, ``[n]``."""
        return (self.visits + 1) ** -2.0

    @cached_property
    def ends(self) -> np.ndarray:
        """Whether each state was seen only at the end of an episode, ``[n]``."""
        reached = np.bincount(self.successors, ~self.ended, self.n_states)
        return (self.visits == 0) & (reached == 0)

    def lawful(self) -> Experience:
        """Return the steps that took a legal action, or all if there are none."""
        if self.legal is None:
            return self
        kept = self.legal.allows(self.sources, self.actions)
        if kept.all() or not kept.any():
            return self
        entries = {name: getattr(self, name)[kept] for name in ("pairs", "successors", "ended")}
        return replace(self, sums=self.sums[:, kept], **entries)

    def rescaled(self, scale: RewardScale) -> Experience:
        """Return the same steps with their rewards in other units."""
        weights, rewards, squares = self.sums
        means = rewards / weights
        variances = squares / weights - means**2
        variances[variances < 1e-12 * means**2] = 0  # No more than rounding.
        means = (means - scale.offset) / scale.unit
        squares = variances / scale.unit / scale.unit + means**2
        return replace(self, sums=np.stack([weights, weights * means, weights * squares]))

    def return_variance(self, values: np.ndarray, discount: float) -> float:
        """Return the variance of reward plus discounted next value among the steps of a pair."""
        weights, rewards, squares = self.sums
        future = discount * values.take(self.successors) * ~self.ended
        returns = rewards + weights * future
        second = self.pair_means(squares + future * (rewards + returns))
        scatter = (self.tries * (second - self.pair_means(returns) ** 2).clip(min=0)).sum()
        return float(scatter / max((self.tries - 1).clip(min=0).sum(), 1))

    def pooled(self, labels: np.ndarray, n_groups: int) -> Experience:
        """Return the experience of groups of states, given the group of each, ``[n]``."""
        pairs = labels.take(self.sources) * self.n_actions + self.actions
        keys = (pairs * n_groups + labels.take(self.successors)) * 2 + self.ended
        keys, places = number_distinct(keys, n_groups**2 * self.n_actions * 2)
        pairs, successors = np.divmod(keys >> 1, n_groups)
        totals = np.array([np.bincount(places, row, len(keys)) for row in self.sums], np.float64)
        starts = np.bincount(labels, self.starts, n_groups)
        legal = self.legal and self.legal.pooled(labels, n_groups)
        return Experience(self.n_actions, pairs, successors, keys & 1 == 1, totals, starts, legal)

    def transitions(self, staying: np.ndarray | None = None) -> Csr:
        """Return the chances of moving on, ``[P, n]``. Untried pairs in ``staying`` loop."""
        moves = ~self.ended
        lengths = np.bincount(self.slots[moves], minlength=self.tries.size)
        loops = np.zeros(0, dtype=np.int64) if staying is None else np.flatnonzero(staying)
        lengths[loops] = 1
        indptr = np.concatenate([[0], lengths.cumsum()])
        indices, data = np.empty(indptr[-1], dtype=np.int64), np.ones(indptr[-1])
        seen = np.ones(indptr[-1], dtype=bool)
        seen[indptr[loops]] = False
        indices[indptr[loops]] = self.choices.states[loops]
        indices[seen], data[seen] = self.successors[moves], self.chances[moves]
        return Csr(indptr, indices, data, self.n_states)

    def average_value(self, discount: float) -> float:
        """Return the value of taking average steps until an average episode ends."""
        if not (total := self.weights.sum()):
            return 0.0
        ending = self.weights[self.ended].sum() / total
        return float(self.sums[1].sum() / total / (1 - discount * (1 - ending)))

    def cautious_model(self, discount: float) -> tuple[Csr, np.ndarray]:
        """Return transitions ``[P, n]`` and rewards ``[P]`` that favour nothing untried.

        An untried action stays put and pays less than any reward seen, and an illegal one less
        still. A state that was never left ends the episode with the average value.
        """
        low, high = self.reward_range
        penalty, unknown = 1e-3 * (max(high, -low) or 1), (self.visits == 0)[self.choices.states]
        rewards, staying = self.pair_means(self.sums[1]), (self.tries == 0) & ~unknown
        rewards[staying] = min(low, 0) - penalty
        rewards[unknown] = self.average_value(discount)
        if self.legal is not None:
            rewards[(self.tries == 0) & ~self.untried] -= penalty
        return self.transitions(staying), rewards

    def to_mdp(self, discount: float) -> TabularMDP:
        """Return the cautious model of the legal steps as a sparse :class:`TabularMDP`."""
        transitions, rewards = replace(self.lawful(), lists_all=True).cautious_model(discount)
        matrix, rewards = transitions.to_scipy(), rewards.reshape(-1, self.n_actions)
        matrix.sum_duplicates()
        return TabularMDP.trusted(matrix, rewards, initial=self.initial)
