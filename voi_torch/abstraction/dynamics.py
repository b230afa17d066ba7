"""The paper's objective for each action: group the states whose futures are alike."""

import numpy as np
import scipy.sparse as sp

from voi_torch.mdp.experience import Experience
from voi_torch.solver import KLTerm, Term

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


def dynamics_terms(experience: Experience, lag: int, seed: int) -> list[Term]:
    """Return one KL term for each action, weighted by how often each state took it."""
    left, counts = experience.visits > 0, futures(experience, lag, seed)
    shares = sp.diags_array(1 / experience.visits[left])
    tables = (
        counts[action :: experience.n_actions][left] for action in range(experience.n_actions)
    )
    return [KLTerm(shares @ table) for table in tables if table.nnz]
