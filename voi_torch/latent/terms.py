"""The counts by which states are told apart: successors, endings and rewards."""

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtr

from voi_torch.mdp.experience import Experience
from voi_torch.solver import CountTerm, StepTerm

_MAX_SYMBOLS, _NOISY_BINS = 8, 5
_MAX_MULTINOMIALS = 32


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


def _table(
    states: np.ndarray, columns: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
) -> sp.csr_array:
    return sp.csr_array((counts, (states, columns)), shape=shape)


def count_terms(e: Experience, with_rewards: bool) -> list[CountTerm]:
    """Return each state's counts of successors and endings, and of rewards, for each action.

    Where actions are many they share multinomials, in which only their rewards stay apart.
    """
    n, k = e.n_states, min(e.n_actions, _MAX_MULTINOMIALS)
    columns = np.where(e.ended, n, e.successors) * k + e.actions % k
    terms: list[CountTerm] = [StepTerm(_table(e.sources, columns, e.weights, (n, (n + 1) * k)), k)]
    if with_rewards:
        entries, symbols, counts, n_symbols = _reward_symbols(e)
        if n_symbols > 1:
            width = -(-e.n_actions // k) * k
            columns = symbols * width + e.actions[entries]
            rewards = _table(e.sources[entries], columns, counts, (n, n_symbols * width))
            terms.append(CountTerm(rewards, k))
    return terms
