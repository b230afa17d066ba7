"""Tests of whether the latest steps come from the same MDP as the earlier ones."""

import numpy as np
from scipy.special import betaln

from voi_torch.mdp.experience import Experience

#: The log odds that a change must have. A task that never changes reaches them once in e¹⁵ tests.
_EVIDENCE = 15.0
#: The standard errors by which the past must show.
_CLEAR = 4.0
#: Where states hide something, a pair's steps are worth at most this many independent ones.
_BLURRED_STEPS = 8.0
_SHARES = np.geomspace(1e-4, 0.9, 12)[:, None]


def changed_pairs(every: Experience, latest: Experience, blurred: bool) -> np.ndarray:
    """Return the pairs whose rewards or successors have probably changed, as ``pairs`` names them.

    Some unknown share of all pairs changed. So one surprise among many agreements is taken as
    chance, and one among many surprises as change.

    Args:
        latest: The entries of ``every``, with only the sums of its latest steps.
        blurred: The states hide something, so that outcomes shift with the policy too.
    """
    n_new = every.per_pair(latest.weights)
    compared = (n_new > 0) & (every.tries > n_new + 0.5)
    old, new = every.sums - latest.sums, latest.sums

    def total(entries: np.ndarray) -> np.ndarray:
        return every.per_pair(entries)[compared]

    sizes = n_old, n_new = total(old[0]), n_new[compared]
    # Rewards are compared as numbers, and outcomes as one-hot vectors.
    means = total(old[1]) / n_old, total(new[1]) / n_new
    squares = total(old[2]) / n_old, total(new[2]) / n_new
    rounding = 1e-10 * (squares[0] + squares[1]) + 1e-300
    spreads = [(x - mean**2).clip(min=0) + rounding for x, mean in zip(squares, means, strict=True)]
    by_reward = _surprise((means[0] - means[1]) ** 2, spreads, sizes, blurred)
    norms = total(old[0] ** 2) / n_old**2, total(new[0] ** 2) / n_new**2
    distance = norms[0] + norms[1] - 2 * total(old[0] * new[0]) / (n_old * n_new)
    by_outcome = _surprise(distance.clip(min=0), [1 + 1e-9 - x for x in norms], sizes, blurred)
    odds = np.maximum(by_reward, by_outcome)
    if odds.clip(min=0).sum() < _EVIDENCE:
        return np.zeros(0, dtype=np.int64)
    totals = np.logaddexp(np.log1p(-_SHARES), np.log(_SHARES) + odds).sum(axis=1)
    share = _SHARES[totals.argmax(), 0]
    changed = (odds > np.log((1 - share) / share)) & (totals.max() > _EVIDENCE)
    slots = np.flatnonzero(compared)[changed]
    return every.choices.states[slots] * every.n_actions + every.choices.actions[slots]


def _surprise(
    distance: np.ndarray, spreads: list[np.ndarray], sizes: tuple[np.ndarray, ...], blurred: bool
) -> np.ndarray:
    """Return log odds that two samples differ, given their means' squared distance and variances.

    It takes the least of three measures, so that neither few steps nor rare prizes can fool it.
    """
    one, two = (x * n / (n - 1).clip(min=1) for x, n in zip(spreads, sizes, strict=True))
    usual = np.where(sizes[0] >= sizes[1], one, two)
    n, k = (size / (1 + size / _BLURRED_STEPS) if blurred else size for size in sizes)
    harmonic, freedom = n * k / (n + k), (n + k - 2).clip(min=1e-9)
    student = freedom / 2 * np.log1p(harmonic * distance / np.maximum(one, two) / freedom)
    cantelli = np.minimum(n, k) * np.log1p(distance / usual)
    orders = -betaln(n + 1, k + 1) - np.log1p(n + k)
    return np.minimum(np.minimum(student, cantelli), orders) - np.log(2 + 2 * harmonic)


def past_matters(steps: np.ndarray, n_actions: int) -> bool:
    """Say whether earlier steps help to predict a step's outcome, as in no Markov chain.

    A change of the task looks the same, so both halves of the steps must show it.

    Args:
        steps: An array of ``STEP``, in order. Those of several environments may be interleaved.
    """
    return all(_memory(half, n_actions) > _CLEAR for half in np.array_split(steps, 2))


def _memory(steps: np.ndarray, n_actions: int) -> float:
    """Return by how many standard errors outcomes repeat too often.

    Each is compared with the last one of its pair, and the last one after the same two pairs.
    """
    pairs = _numbered(steps["state"] * n_actions + steps["action"])
    outcomes = np.where(steps["terminated"], 0, 1 + _numbered(steps["next_state"]))
    n = len(pairs)
    # The step before is the latest that led here, if no other has left since.
    arrivals = np.where(steps["terminated"] | steps["truncated"], -1, steps["next_state"])
    before = _previous(np.column_stack([steps["state"], arrivals]).ravel())[::2]
    contexts = np.where((before >= 0) & (before % 2 == 1), pairs[before // 2], n)
    kinds = _numbered(pairs * (n + 1) + outcomes)
    chances = (np.bincount(kinds)[kinds] - 1) / (np.bincount(pairs)[pairs] - 1).clip(min=1)
    alike, last = _previous(pairs * (n + 1) + contexts), _previous(pairs)
    one, other = (((outcomes == outcomes[x]) - chances[x]) * (x >= 0) for x in (alike, last))
    gains = one + other
    return float(gains.sum() / np.sqrt(gains @ gains + 1))


def _numbered(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _previous(keys: np.ndarray) -> np.ndarray:
    """Return the place of the last equal key before each one, or -1."""
    order, previous = keys.argsort(kind="stable"), np.full(len(keys), -1)
    same = keys[order[1:]] == keys[order[:-1]]
    previous[order[1:][same]] = order[:-1][same]
    return previous
