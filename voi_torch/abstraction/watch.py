"""Noticing that the task has changed, and dropping the steps that no longer hold."""

from dataclasses import replace

import numpy as np

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.partition import carry
from voi_torch.abstraction.schedule import WATCH_INTERVAL
from voi_torch.mdp.changes import changed_pairs, past_matters
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.experience import number_distinct

#: The explorer's varied paths show best whether states hide something.
_EARLY_STEPS = 5 * WATCH_INTERVAL


def watch(counts: TransitionCounts, fit: Fit, cells: bool) -> Fit:
    """Compare the steps since the last look with all earlier ones, and renew what has changed.

    After a change, the result asks for a refit at once.
    """
    steps, n_new, decoded = counts.steps, counts.steps - fit.watched, len(fit.classes) > 0
    # A look costs as much as the table is long.
    due = steps + max(WATCH_INTERVAL, len(counts.ledger.keys) // 8)
    after = replace(fit, watched=steps, watch_due=due)
    if counts.forgetting is not None or not (decoded or counts.ledger.varies):
        return after
    states, ground, latest = counts.split(n_new)
    units, every = unit_of(fit, states), ground
    if decoded:
        used, units = number_distinct(units, int(units.max()) + 1)
        every, latest = (e.pooled(units, len(used)) for e in (ground, latest))
    elif steps <= _EARLY_STEPS and not (cells or fit.blurred):
        after = replace(after, blurred=hides_something(counts, fit))
    if not fit.watched:  # Logged steps may come in any order.
        return after
    changed = changed_pairs(every, latest, cells or after.blurred)
    if len(changed) and not (cells or after.blurred) and hides_something(counts, fit):
        changed = changed_pairs(every, latest, blurred=True)
        after = replace(after, blurred=not decoded)
    if not len(changed):
        return after
    pairs = units[ground.sources] if decoded else ground.sources
    stale = np.isin(pairs * ground.n_actions + ground.actions, changed)
    counts.renew(states[ground.sources[stale]], ground.actions[stale], n_new)
    return replace(after, changed_at=steps, due=steps, quiet=0)


def hides_something(counts: TransitionCounts, fit: Fit) -> bool:
    """Say whether the latest steps show that the states, or their classes, are not Markov."""
    steps = counts.ledger.latest_steps()
    for column in ("state", "next_state"):
        steps[column] = unit_of(fit, steps[column])
    return past_matters(steps, counts.n_actions)


def unit_of(fit: Fit, states: np.ndarray) -> np.ndarray:
    """Return each state's class or, where it has none, a higher number of its own."""
    if not len(fit.classes):
        return states
    classes = carry(fit.states, fit.classes, states, -1)
    return np.where(classes < 0, states + len(fit.classes), classes)
