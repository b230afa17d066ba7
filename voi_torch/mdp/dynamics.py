"""The paper's objective for each action: group the states whose futures are alike."""

import numpy as np
import scipy.sparse as sp
import torch

from voi_torch.mdp.experience import Experience
from voi_torch.mdp.levels import sparse_rows, squared_term
from voi_torch.solver import KLTerm, Problem, Term

_ENTRIES_PER_ROW = 64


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
    """Return counts ``[n * A, n + 1]`` of where a pair is ``lag`` steps later.

    After the first step, actions are chosen as they were in the data. The last column is the end
    of the episode. A state that was never left stays put.
    """
    e, n = experience, experience.n_states
    columns = np.where(e.ended, n, e.successors)
    rows = sp.csr_array((e.weights, (e.pairs, columns)), shape=(n * e.n_actions, n + 1))
    if lag > 1:
        rng = np.random.default_rng(seed)
        chances = e.weights / e.visits.take(e.sources)
        step = sp.csr_array((chances, (e.sources, columns)), shape=(n + 1, n + 1))
        step = _thinned(step + sp.diags_array(np.append(e.visits == 0, 1.0), format="csr"), rng)
        for _ in range(lag - 1):
            rows = _thinned(_thinned(rows, rng) @ step, rng)
    return rows


def dynamics_problem(
    experience: Experience, lag: int, seed: int, features: np.ndarray | None = None
) -> Problem:
    """Return one KL term for each action, weighted by how often each state took it."""
    visits, n_actions = experience.visits, experience.n_actions
    weights, counts = visits / visits.sum(), futures(experience, lag, seed)
    terms: list[Term] = []
    for action in range(n_actions):
        rows = counts[action::n_actions].sorted_indices()
        shares = rows.data / visits.repeat(np.diff(rows.indptr))
        if rows.nnz:
            terms.append(KLTerm(sparse_rows(rows.indptr, rows.indices, shares, rows.shape[1])))
    if features is not None:
        terms.append(squared_term(features, weights))
    return Problem(torch.from_numpy(weights), terms)
