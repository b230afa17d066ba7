"""When the warm-up has done its work."""

import numpy as np

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.partition import carry
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.decoding import Decoding, explains
from voi_torch.mdp.model import Model

MAX_STEPS = 1_000_000
# The share of steps that may meet a new state, or an untried pair.
_NEW_STATES, _NEW_OBSERVATIONS, _NEW_PAIRS = 0.05, 0.15, 0.01
# An untried pair matters less once nearly every state is known, and has a way to a goal.
_KNOWN_STATES, _STRANDED, _LATE_PAIRS = 0.005, 0.02, 0.2
# What the last policy may lose in the present model, and with the errors of decoding included.
_SETTLED_LOSS, _DECODED_LOSS = 0.05, 0.1
_CHEAP_STEPS, _CHEAP_TRIES = 3000, 10
# The share of the states seen that may have been seen only once.
_RARE, _FINAL_RARE = 0.4, 0.1
_CLASS_TRIES = 2
_FINAL_STEPS, _FINAL_LOSS = 5000, 0.02
_PATIENT_TRIES, _EXHAUSTING_TRIES = 10, 200


def is_covered(model: Model, batch: int, last: Fit) -> bool:
    """Say whether further steps would seldom meet a new state or an untried pair.

    Each rate is the lower of that over the last ``batch`` steps and Good and Turing's estimate,
    the share of steps that were the only one of their kind.
    """
    e, total = model.experience, model.experience.weights.sum()
    new_states = ((e.visits > 0) & (e.visits < 1.5)).sum() / total
    new_pairs = ((model.pooled.tries > 0) & (model.pooled.tries < 1.5)).sum() / total
    if batch >= 100:
        new_states = min(new_states, (e.n_states - len(last.states)) / batch)
        new_pairs = min(new_pairs, ((e.tries > 0).sum() - last.n_pairs) / batch)
    late = new_states < _KNOWN_STATES and model.plan.stranded < _STRANDED
    return bool(
        new_states < (_NEW_OBSERVATIONS if model.decoded else _NEW_STATES)
        and new_pairs < (_LATE_PAIRS if late else _NEW_PAIRS)
    )


def is_exhausted(model: Model, steps: int) -> bool:
    """Say whether the pairs have been tried so often that a goal would have shown."""
    return bool(steps >= min(MAX_STEPS, _EXHAUSTING_TRIES * (model.experience.tries > 0).sum()))


def is_ready(model: Model, settings: Settings, steps: int, covered: bool, last: Fit) -> bool:
    """Say whether the groups are worth handing to an agent, or more steps are unlikely to help."""
    if steps >= MAX_STEPS or (covered and is_exhausted(model, steps)):
        return True
    pooled, plan = model.pooled, model.plan
    # Chance hides outcomes of pairs that count as tried. In a small model, looking on is cheap.
    least = min(_CHEAP_STEPS, _CHEAP_TRIES * (pooled.branching - 1) * (pooled.tries > 0).sum())
    if not covered or steps < least:
        return False
    if settings.objective == "dynamics":
        return bool(steps >= 5 * (model.experience.tries > 0).sum())
    if model.decoding is not None and not _is_decoded(model, model.decoding, settings, steps, last):
        return False
    if not plan.stake or plan.idles:
        return False
    # States with no way to a goal are more often unexplored than hopeless.
    if plan.stranded > 0.05 and steps < _PATIENT_TRIES * (pooled.tries > 0).sum():
        return False
    # A task that one action solves is rare. More likely the states cannot be told apart yet.
    one_action = len(np.unique(plan.policy[pooled.visits > 0])) == 1
    if one_action and steps < _PATIENT_TRIES * (model.experience.tries > 0).sum():
        return False
    return _last_loss(model, last) < (_DECODED_LOSS if model.decoded else _SETTLED_LOSS)


def is_final(model: Model, steps: int, last: Fit) -> bool:
    """Say whether groups that are ready are also good enough never to change again."""
    e = model.experience
    if steps >= MAX_STEPS or is_exhausted(model, steps):
        return True
    rare = (e.visits > 0) & (e.visits < 1.5)
    return bool(
        steps >= _FINAL_STEPS
        and rare.sum() < _FINAL_RARE * e.n_states
        and _last_loss(model, last) < _FINAL_LOSS
    )


def _is_decoded(model: Model, found: Decoding, settings: Settings, steps: int, last: Fit) -> bool:
    """Say whether the classes can be trusted. Undecoded states look like one well-known state."""
    e = model.experience
    growing = found.n_classes > 1.5 * (last.classes.max(initial=0) + 1) and last.steps > steps / 2
    # Steps are no measure here: a few busy states can hide how little is known of the rest.
    rare = ((e.visits > 0) & (e.visits < 1.5)).sum() >= _RARE * e.n_states
    explained = settings.objective == "decode" or explains(e, found)
    # A class that has hardly been tried may be the door to states that have not been seen at all.
    tried = (
        model.pooled.tries[model.pooled.visits > 0].min() >= _CLASS_TRIES
        or steps >= 5 * e.tries.size
    )
    return bool(
        steps >= _CHEAP_STEPS
        and found.n_classes > 1
        and explained
        and tried
        and not (growing or rare)
    )


def _last_loss(model: Model, last: Fit) -> float:
    last_policy = carry(last.states, last.policy, model.states, -1)
    return model.loss(np.where(last_policy < 0, model.q_values.argmax(axis=1), last_policy))
