"""What an agent has come to do with each id, read from the actions that it took.

An agent can settle on a wrong action for an id, and Q-learning then takes very long to leave it.
Moving the id's states to one for which it does the right thing is much quicker.
"""

import numpy as np

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.partition import Partition, find
from voi_torch.mdp.model import Model

_LEAST_STEPS, _DOMINANT = 20, 0.6
_OBEDIENT, _HARM = 0.3, 0.05
#: A slow learner never catches up with ids that keep moving, so after a few moves the steps
#: must grow by this factor before the next.
_FREE_REROUTES, _REST = 3, 4


def read_habits(
    model: Model, last: Fit, old: Partition, steps: int, decay: float
) -> np.ndarray | None:
    """Return the action that the agent prefers to each id's own, or -1, ``[n_ids]``.

    Habits that cost little are left out. If the latest steps do not look like those of an agent
    that follows the ids, or it must be left to mend its habits itself, the result is ``None``.

    Args:
        decay: The weight that forgetting has left to the steps before the last refit.
    """
    e, none = model.experience, np.full(old.n_ids, -1)
    places, found = find(last.states, model.states)
    recent = e.tries - np.where(found[:, None], decay * last.tries[places], 0)
    ids = old.ids_of(model.states)
    taken = np.zeros((old.n_ids, e.n_actions))
    np.add.at(taken, ids, recent.clip(min=0))
    totals = taken.sum(axis=1)
    firm = (totals >= _LEAST_STEPS) & (taken.max(axis=1) >= _DOMINANT * totals)
    habits = np.where(firm & (taken.argmax(axis=1) != old.actions), taken.argmax(axis=1), -1)
    if totals[firm & (habits < 0)].sum() <= _OBEDIENT * totals.sum():
        return None
    if habits.max() < 0:
        return none
    meant = old.actions.clip(min=0)
    harm = model.loss(np.where(habits < 0, meant, habits)[ids]) - model.loss(meant[ids])
    if harm <= _HARM:
        return none
    resting = last.rerouted >= _FREE_REROUTES and steps < _REST * last.rerouted_at
    return None if resting else habits
