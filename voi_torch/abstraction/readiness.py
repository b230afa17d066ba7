"""When the warm-up has done its work."""

import numpy as np

from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.model import Model

MAX_STEPS = 1_000_000
NEW_STATES, NEW_PAIRS, SETTLED = 0.05, 0.01, 0.05
_TRIES_WITHOUT_REWARD = 200
SMALL = 3000
KNOWN_STATES, STRANDED, LENIENT_PAIRS = 0.005, 0.02, 0.15


def is_covered(model: Model, batch: int, n_states_before: int, n_pairs_before: int) -> bool:
    """Say whether further steps would seldom meet a new state or an untried pair.

    Each rate is the lower of that over the last ``batch`` steps and Good and Turing's estimate,
    the share of steps that were the only one of their kind.
    """
    e, batch = model.experience, max(batch, 1)
    total = e.weights.sum()
    new_states = (np.abs(e.visits - 0.75) < 0.75).sum() / total
    new_pairs = (np.abs(model.pooled.tries - 0.75) < 0.75).sum() / total
    if batch >= 100:
        new_states = min(new_states, (e.n_states - n_states_before) / batch)
        new_pairs = min(new_pairs, ((e.tries > 0).sum() - n_pairs_before) / batch)
    # An untried action matters less once every state is known, and has a way to a goal.
    lenient = new_states < KNOWN_STATES and model.plan.stranded < STRANDED
    return bool(new_states < NEW_STATES and new_pairs < (LENIENT_PAIRS if lenient else NEW_PAIRS))


def is_ready(
    model: Model, settings: Settings, steps: int, covered: bool, last_policy: np.ndarray
) -> bool:
    """Say whether the groups are worth handing to an agent, or more steps are unlikely to help."""
    if steps >= MAX_STEPS or not covered:
        return steps >= MAX_STEPS
    if steps >= _TRIES_WITHOUT_REWARD * (model.experience.tries > 0).sum():
        return True
    if settings.objective == "dynamics":
        return bool(steps >= 5 * (model.experience.tries > 0).sum())
    pooled = model.pooled
    # Chance hides outcomes of pairs that count as tried. In a small model, looking on is cheap.
    if steps < min(SMALL, 10 * (pooled.branching - 1) * (pooled.tries > 0).sum()):
        return False
    if not model.plan.stake or model.plan.idles:
        return False
    return model.loss(np.where(last_policy < 0, model.q_values.argmax(1), last_policy)) < SETTLED
