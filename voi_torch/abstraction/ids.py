"""From groups to ids: each id keeps its meaning, so that a refit undoes no learning."""

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linear_sum_assignment

from voi_torch.abstraction.model import Model
from voi_torch.abstraction.partition import Partition, overlap
from voi_torch.aggregator import Aggregation

_N_CANDIDATES = 3


def unit_ids(model: Model, ids: np.ndarray, n_ids: int) -> np.ndarray:
    """Return the id that most visits of each unit have, given the states' ``ids``, or else -1."""
    if model.decoding is None:
        return ids
    weights = np.where(ids >= 0, model.experience.visits + 1e-9, 0)
    shape = (model.pooled.n_states, n_ids + 1)
    return overlap(model.units, ids + 1, weights, shape).argmax(axis=1) - 1


def budget(model: Model, n_states: int, n_ids: int) -> int:
    """Return the ids for units that were left. One is kept back if any state is not in those."""
    needed = min(model.experience.n_actions, int((model.pooled.visits > 0).sum()))
    return n_ids - int((model.experience.visits > 0).sum() < n_states and n_ids > min(needed, 16))


def assign_ids(model: Model, result: Aggregation, old: Partition, renumber: bool) -> Partition:
    """Give each group the id that it shares most visits with, and the other states spare ids."""
    alpha, theta, n_ids = result.alpha.cpu().numpy(), result.theta.cpu().numpy(), old.n_ids
    listed = (model.experience.visits > 0) | ~model.known  # Too little is known of the others.
    groups, spare = _all_groups(model, result, n_ids, old.n_states - int(listed.sum()))
    if renumber:
        before = model.states if old.is_identity else old.listed_ids(model.states)
        visits = (model.experience.visits + 1e-3) * (before >= 0)
        shape = (n_ids, max(groups.max(), spare.max()) + 1)
        shared = overlap(before.clip(min=0), groups[model.units], visits, shape)
        shared[np.ix_(old.spare, spare)] += 1e-12
        lowest_first = 1e-16 * np.arange(n_ids)[:, None]
        names = linear_sum_assignment((shared - lowest_first).T, maximize=True)[1]
        spare = names[spare]
    else:
        names, spare = model.states[groups.argsort()], np.arange(n_ids)

    candidates, chances, beta = _soft_rows(model, result, groups)
    centres = sp.coo_array(theta)
    entries = centres.data, (names[centres.row], centres.col)
    theta = sp.coo_array(entries, shape=(n_ids, theta.shape[1]))
    alpha = np.bincount(names[: len(alpha)], alpha, n_ids)
    rows = model.states[listed], names[candidates[listed]], chances[listed]
    return Partition(old.n_states, *rows, spare, alpha, theta, beta)


def _all_groups(
    model: Model, result: Aggregation, n_ids: int, n_unseen: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the group of every unit, and the groups that unseen states share."""
    left, n_groups = model.pooled.visits > 0, len(result.alpha)
    groups = np.full(len(left), n_groups if n_groups < n_ids else int(result.alpha.argmax()))
    spare = groups[:1].copy()
    groups[left] = result.labels.cpu().numpy()
    if (used := n_groups + int((~left).sum())) + (n_unseen > 0) > n_ids:
        return groups, spare
    groups[~left] = np.arange(n_groups, used)
    # To an agent, an id that states from all over share is a shortcut between them. About as many
    # states are yet to come as were seen once, and they are spread as widely as the ids allow.
    n_spare = min(max(model.experience.n_singletons, 1), n_unseen, n_ids - used)
    return groups, used + np.arange(n_spare) if n_spare else np.zeros(1, dtype=np.int64)


def _soft_rows(
    model: Model, result: Aggregation, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each state's group and the next likeliest, their shares of Ψ, and its β."""
    left = model.pooled.visits > 0
    if model.decoding is not None:
        # The doubt is about the class, where each count weighs as at β = 1.
        chances = model.decoding.chances + 1e-12
        chances[~model.known, 1:] = 0
        others = chances[:, 1:].sum(axis=1, keepdims=True)
        # The largest entry of a row must be the state's id, even if the others share a group.
        chances[:, 1:] *= np.minimum(1, 0.99 * chances[:, :1] / others.clip(min=1e-300))
        return groups[model.candidates], chances / chances.sum(axis=1, keepdims=True), 1.0
    if (n_groups := result.alpha.shape[0]) == left.sum():
        return groups[:, None], np.ones((len(groups), 1)), np.inf
    beta = 2 / max(float(result.distortion), 1e-6)  # A typical state then costs 2.
    top = result.soft_psi(beta).topk(min(_N_CANDIDATES, n_groups))
    candidates = groups[:, None].repeat(top.indices.shape[1], axis=1)
    chances = np.ones(candidates.shape)
    candidates[left], chances[left] = top.indices.cpu().numpy(), top.values.cpu().numpy()
    return candidates, chances / chances.sum(axis=1, keepdims=True), beta
