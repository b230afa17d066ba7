"""When the warm-up has done its work."""

import numpy as np

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.partition import carry
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.decoding import explains
from voi_torch.mdp.model import Model

MAX_STEPS = 1_000_000
# The share of steps that may meet a new state, or an untried pair.
_NEW_STATES, _NEW_OBSERVATIONS, _NEW_PAIRS = 0.05, 0.15, 0.01
# An untried pair matters less once nearly every state is known, and has a way to a goal.
_KNOWN_STATES, _STRANDED, _LATE_PAIRS = 0.005, 0.02, 0.15
# What the last policy may lose in the present model, and with the errors of decoding included.
_SETTLED_LOSS, _DECODED_LOSS = 0.05, 0.1
_CHEAP_STEPS, _CHEAP_TRIES = 3000, 10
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
    # Observations in which no hidden states have been found yet look like one well-known state.
    if model.decoding is not None:
        growing = model.decoding.n_classes > 1.5 * (last.classes.max(initial=0) + 1)
        unexplained = settings.objective != "decode" and not explains(
            model.experience, model.decoding
        )
        if unexplained or (growing and last.steps > steps / 2):
            return False
    if not plan.stake or plan.idles:
        return False
    # States with no way to a goal are more often unexplored than hopeless.
    if plan.stranded > 0.05 and steps < _PATIENT_TRIES * (pooled.tries > 0).sum():
        return False
    last_policy = carry(last.states, last.policy, model.states, -1)
    policy = np.where(last_policy < 0, model.q_values.argmax(axis=1), last_policy)
    return model.loss(policy) < (_DECODED_LOSS if model.decoded else _SETTLED_LOSS)
