"""From groups to ids: each id keeps its meaning, so that a refit undoes no learning."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from voi_torch.abstraction.grouping import Grouping, soft_rows
from voi_torch.abstraction.partition import Partition, carry, overlap
from voi_torch.mdp.model import Model

_RARE_VISITS = 3


def unit_ids(model: Model, old: Partition, with_default: bool = False) -> np.ndarray:
    """Return the id that most visits of each unit have, or -1 if none of its states has one."""
    ids = old.ids_of(model.states) if with_default else carry(old.states, old.ids, model.states, -1)
    if not model.decoded:
        return ids
    weights = np.where(ids >= 0, model.experience.visits + 1e-9, 0)
    shape = (model.pooled.n_states, old.n_ids + 1)
    return overlap(model.units, ids + 1, weights, shape).argmax(axis=1) - 1


def inherit_ids(shared: np.ndarray, old_actions: np.ndarray, new_actions: np.ndarray) -> np.ndarray:
    """Return an id for each new group, given its overlap with the old ids, ``[n_ids, m]``.

    What an agent has learned about an id is above all which action to take. A group therefore
    takes the id that it overlaps most among those that stood for its action, then an id that has
    stood for nothing, and only then one that the agent must unlearn.
    """
    known = (old_actions[:, None] >= 0) & (new_actions >= 0)
    mass = shared.sum(axis=0) + 1e-9
    agreement = np.where(old_actions[:, None] == new_actions, 0.1, -1.1) * known * mass
    lowest_first = 1e-13 * np.arange(len(shared))[:, None]
    return linear_sum_assignment((shared + agreement - lowest_first).T, maximize=True)[1]


def name_groups(model: Model, found: Grouping, old: Partition, afresh: bool) -> Partition:
    """Give the groups ids: ``0, 1, ...`` if ``afresh``, and otherwise those they inherit."""
    level = found.level
    # A state that was never left has no future to judge, but its past may reveal its class.
    listed = model.known
    states, visits = model.states[listed], model.experience.visits[listed]
    candidates, chances = (table[listed] for table in soft_rows(model, found))
    groups = candidates[:, 0]
    used = np.bincount(groups, minlength=level.n_groups) > 0
    names = np.zeros(level.n_groups, dtype=np.int64)
    if afresh:
        names[used] = np.arange(used.sum())
    else:
        shared = overlap(old.ids_of(states), groups, visits, (old.n_ids, level.n_groups))
        names[used] = inherit_ids(shared[:, used], old.actions, level.actions[used])
    names[~used] = names[used][0]
    actions = np.full(old.n_ids, -1) if afresh else old.actions.copy()
    actions[names[used]] = level.actions[used]
    # An unseen state is most like the states seen least, and gets the action best for them.
    rarity = model.rarity[listed]
    merits = np.append(model.typical_q_values, 0)[level.actions]
    suited = used & (merits == merits[used].max())
    default = int(names[(np.bincount(groups, rarity, level.n_groups) * suited).argmax()])
    stays = suited if visits.min() < _RARE_VISITS else used
    if not afresh and old.default in names[stays]:
        default = old.default
    return Partition(old.n_states, states, names[candidates], chances, default, actions)
