"""When the warm-up ends.

Once exploring seldom meets anything new, the plan is played in real episodes. The warm-up ends if
they earn what the model predicted, and otherwise explores on.
"""

from enum import IntEnum

from voi_torch.mdp.experience import Experience
from voi_torch.mdp.planning import Plan, solve

#: The most steps for the episodes that judge the groups, once exploring has ended.
AUDIT_STEPS = 10_000
MAX_STEPS = 1_000_000 - AUDIT_STEPS
#: From here on, only untried pairs among states that recur are a reason to go on.
PATIENCE = 100_000 - AUDIT_STEPS
#: Both "seldom" and the share of the plan's gain by which its prediction may be off.
TOLERANCE, THOROUGH_TOLERANCE = 0.1, 0.004
#: With fewer steps, cells are too coarse for a short check to be trusted.
_FINE_CELLS = 25_000
#: With this many steps for each pair, no plan that passes is going to turn up.
_EXHAUSTING_TRIES = 200


class Phase(IntEnum):
    """Where a warm-up stands. The numbers are saved."""

    EXPLORING = 0
    CHECKING = 1
    READY = 2


def next_phase(
    ground: Experience, plan: Plan, steps: int, gap: float | None, tolerance: float
) -> Phase:
    """Return what follows a refit during the warm-up.

    Args:
        ground: The steps between ground states, which ``plan`` may have pooled.
        gap: How far real returns were from the last plan's prediction, if it has been played since.
    """
    if steps >= MAX_STEPS:
        return Phase.READY
    if new_states(ground) > tolerance:
        return Phase.EXPLORING if steps < PATIENCE else Phase.READY
    if untried_reach(plan) > tolerance:
        return Phase.EXPLORING
    if exhausted(ground, steps):
        return Phase.READY
    if not plan.stake or plan.idles:  # No goal is known, so there is nothing to check.
        return Phase.EXPLORING
    if gap is None:
        return Phase.CHECKING
    return Phase.READY if gap <= tolerance * plan.stake else Phase.EXPLORING


def next_phase_in_cells(plan: Plan, steps: int, gap: float | None, tolerance: float) -> Phase:
    """Return what follows where the states are cells, which could always be finer.

    A coarse plan can predict itself well. So only one that no plan could beat ends a warm-up early.

    Args:
        gap: How far real returns may have been from the ceiling, if a plan has just been played.
    """
    if steps >= PATIENCE or (gap is not None and gap < tolerance * plan.stake):
        return Phase.READY
    promising = steps >= _FINE_CELLS and plan.ceiling - plan.optimum < plan.stake / 2
    return Phase.CHECKING if promising and gap is None else Phase.EXPLORING


def exhausted(ground: Experience, steps: float) -> bool:
    """Say whether more tries of the same pairs are futile."""
    return bool(steps >= min(PATIENCE, _EXHAUSTING_TRIES * int((ground.tries > 0).sum())))


def new_states(experience: Experience) -> float:
    """Return Good and Turing's estimate of the chance that a step meets a new state."""
    return experience.n_singletons / float(experience.weights.sum())


def untried_reach(plan: Plan) -> float:
    """Return the discounted chance that an episode can be steered to an untried pair."""
    e = plan.experience
    return float(e.initial @ solve(e, e.transitions(), e.untried.astype(float), plan.discount)[1])
