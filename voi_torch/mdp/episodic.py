"""Undiscounted values: policy iteration among the policies under which every episode ends."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from voi_torch.mdp.bellman import Matrix, evaluate_chain


def solve_episodic(
    matrix: Matrix, rewards: np.ndarray, terminations: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the action values ``[n, A]`` at discount 1, and a policy that earns them, ``[n]``.

    Staying for ever among steps that pay nothing counts as an end. Actions of equal value may
    lead round in circles, so a greedy policy would not do.
    """
    (n, n_actions), links = rewards.shape, sp.csr_array(matrix > 0)
    first, paid = np.arange(n) * n_actions, rewards.ravel()
    available, idle = np.isfinite(paid), _idle_pairs(links, rewards)
    ends, resting = (terminations.ravel() > 0) & available, idle.any(axis=1)
    pairs = _way_out(links, np.flatnonzero(available), ends | idle.ravel(), n_actions)
    if (pairs < 0).any():
        raise ValueError(
            f"From state {pairs.argmin()} the episode never ends and rewards never stop, so at "
            "discount 1 its value is not finite. Use a discount below 1."
        )
    pairs[resting] = (first + idle.argmax(axis=1))[resting]
    while True:
        moving = sp.diags_array(1.0 * ~resting, format="csr")
        values = evaluate_chain(moving @ matrix[pairs], paid[pairs], 1.0, True, tolerance)
        q = rewards + (matrix @ values).reshape(n, n_actions)
        better = q.max(axis=1) > values + max(tolerance / n, 1e-12) * np.abs(values).max() + 1e-100
        if not better.any():
            return q, pairs - first
        pairs, resting = np.where(better, first + q.argmax(axis=1), pairs), resting & ~better
        exits = ends.copy()
        exits[pairs[resting]] = True
        if (lost := _way_out(links, pairs, exits, n_actions) < 0).any():
            raise ValueError(
                f"From state {lost.argmax()} an episode can earn for ever, so at discount 1 "
                "its value is not finite. Use a discount below 1."
            )


def _idle_pairs(links: sp.csr_array, rewards: np.ndarray) -> np.ndarray:
    """Mark the pairs by which a state can earn nothing from now on, ``[n, A]``."""
    idle = rewards == 0
    while True:
        leaves = (links @ (1.0 * ~idle.any(axis=1))).reshape(idle.shape) > 0
        if not (idle & leaves).any():
            return idle
        idle &= ~leaves


def _way_out(
    links: sp.csr_array, pairs: np.ndarray, exits: np.ndarray, n_actions: int
) -> np.ndarray:
    """Return for each state one of ``pairs`` that can lead nearer to an exit, or else -1."""
    n, steps = links.shape[1], links[pairs].tocoo()
    # Backwards from a root: to the exits, from pairs to their states, and from states to pairs.
    nodes, root = n + np.arange(len(pairs)), n + len(pairs)
    last = nodes[exits[pairs]]
    tails = np.concatenate([np.full_like(last, root), nodes, steps.col])
    heads = np.concatenate([last, pairs // n_actions, n + steps.row])
    graph = sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(root + 1,) * 2)
    before = breadth_first_order(graph, root)[1][:n]
    return np.where(before < 0, -1, pairs[(before - n).clip(min=0)])
