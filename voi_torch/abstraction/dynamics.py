"""The paper's objective for each action: group the states whose futures are alike."""

import numpy as np
import scipy.sparse as sp

from voi_torch.mdp.experience import Experience, number_distinct
from voi_torch.solver import KLTerm, Term

_ENTRIES_PER_ROW = 64
_MAX_TERMS = 32


def _thinned(matrix: sp.csr_array, rng: np.random.Generator) -> sp.csr_array:
    """Drop small entries at random and enlarge the rest, which keeps every expectation."""
    totals = matrix.sum(axis=1)
    lengths = np.diff(matrix.indptr)
    least = (totals * (lengths > _ENTRIES_PER_ROW) / _ENTRIES_PER_ROW).repeat(lengths)
    kept = matrix.data >= least * rng.random(matrix.nnz)
    matrix.data = np.maximum(matrix.data, least) * kept
    matrix.eliminate_zeros()
    return matrix


def futures(experience: Experience, lag: int, seed: int) -> sp.csr_array:
    """Return counts ``[P, n + 1]`` of where a pair is ``lag`` steps later.

    After the first step, actions are chosen as they were in the data. The last column is the end
    of the episode. A state that was never left stays put.
    """
    e, n = experience, experience.n_states
    columns = np.where(e.ended, n, e.successors)
    rows = sp.csr_array((e.weights, (e.slots, columns)), shape=(len(e.choices), n + 1))
    if lag > 1:
        rng = np.random.default_rng(seed)
        chances = e.weights / e.visits.take(e.sources)
        step = sp.csr_array((chances, (e.sources, columns)), shape=(n + 1, n + 1))
        step = _thinned(step + sp.diags_array(np.append(e.visits == 0, 1.0), format="csr"), rng)
        for _ in range(lag - 1):
            rows = _thinned(_thinned(rows, rng) @ step, rng)
    return rows


def dynamics_terms(experience: Experience, lag: int, seed: int) -> list[Term]:
    """Return one KL term for each action, weighted by how often each state took it.

    Where actions are many they share terms, each with columns for just the futures that it had.
    """
    e, left = experience, experience.visits > 0
    counts = futures(e, lag, seed).tocoo()
    states, width = e.choices.states[counts.row], counts.shape[1]
    turns, owners = np.divmod(e.choices.actions[counts.row], _MAX_TERMS)
    rows, shares = (left.cumsum() - 1)[states], counts.data / e.visits[states]
    terms: list[Term] = []
    for owner in np.unique(owners):
        own = owners == owner
        columns, n_columns = counts.col[own] + width * turns[own], width
        if e.n_actions > _MAX_TERMS:
            used, columns = number_distinct(columns, width * e.n_actions)
            n_columns = len(used)
        shape = (int(left.sum()), n_columns)
        terms.append(KLTerm(sp.csr_array((shares[own], (rows[own], columns)), shape=shape)))
    return terms
