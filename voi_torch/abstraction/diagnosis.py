"""Whether the groups can be trusted and, if not, why."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from voi_torch.abstraction.model import Model
from voi_torch.abstraction.prediction import Errors
from voi_torch.exploration.audit import GOOD_SHARE, Returns
from voi_torch.exploration.stopping import PATIENCE, TOLERANCE, exhausted, new_states, untried_reach


class Verdict(StrEnum):
    GOOD = "good"
    UNCHECKED = "unchecked"
    NO_DECISIONS = "no decisions"
    NO_REWARD = "no reward found"
    NO_RECURRENCE = "observations do not recur"
    TOO_FEW_GROUPS = "too few groups"
    NOT_MARKOV = "observations are not Markov"
    RAN_OUT = "the warm-up ran out"


_KEEP = "With keep_observation=True, poor groups cannot hold an agent back."
_ADVICE = {
    Verdict.GOOD: "The plan beats a random policy, and earns about what the model promised.",
    Verdict.UNCHECKED: (
        "The counts show no fault, but the present plan has not been played. Call a wrapper's "
        "check_plan()."
    ),
    Verdict.NO_DECISIONS: "There is no choice of action to judge the groups by.",
    Verdict.NO_REWARD: (
        "No way of acting has earned more than doing nothing, so the groups serve no goal. Explore "
        "for longer with warm_up(steps), reward progress, or use objective='dynamics'."
    ),
    Verdict.NO_RECURRENCE: (
        "Too many observations are seen only once to learn from. Pass encoder='learned', or a "
        f"function that keeps only what matters. {_KEEP}"
    ),
    Verdict.TOO_FEW_GROUPS: "States that need different actions share an id. Raise max_groups.",
    Verdict.NOT_MARKOV: (
        "States that look the same behave differently, so real episodes do not follow the model. "
        "Show more of the state, for example with FrameStackObservation, or pass an encoder that "
        f"keeps what matters. {_KEEP}"
    ),
    Verdict.RAN_OUT: (
        "Too little has been tried for a plan to rest on. Raise warmup_steps, or call "
        "warm_up(steps)."
    ),
}
_COARSE_CELLS = (
    "The cells of the continuous space hide too much, so real episodes do not follow the model. "
    f"Pass an encoder that keeps fewer and more telling numbers. {_KEEP}"
)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Figures and a verdict. Returns are undiscounted, and NaN unless the plan has been played.

    Attributes:
        verdict: A string that names the cause, and ``advice`` the way out.
        plan_return: The mean of ``episodes`` real episodes of the reduced MDP's policy, which
            ended at step ``played_at``.
        predicted_return: What the reduced MDP predicted for them.
        promised_return: What the model without groups predicted for its own plan.
        random_return: That of a random policy: in real episodes, unless the model is trusted.
        reward_error: The root mean square error of the reduced MDP on held-out steps.
        next_group_error: One less the mean chance that it gave to their next groups.
        new_share: The share of those steps that led to a ground state not seen before.
        value_loss: The share of the model's gain that acting on ids gives away.
    """

    verdict: Verdict
    advice: str
    plan_return: float = math.nan
    predicted_return: float = math.nan
    promised_return: float = math.nan
    random_return: float = math.nan
    reward_error: float = math.nan
    next_group_error: float = math.nan
    new_share: float = math.nan
    value_loss: float = math.nan
    episodes: int = 0
    played_at: int = 0

    @property
    def good(self) -> bool:
        """Whether the plan has proved itself in real episodes."""
        return self.verdict is Verdict.GOOD

    @property
    def bad(self) -> bool:
        """Whether a fault was found."""
        return self.verdict not in (Verdict.GOOD, Verdict.UNCHECKED, Verdict.NO_DECISIONS)

    @property
    def figures(self) -> dict[str, float]:
        """The figures that are known, by name."""
        return {k: x for k, x in vars(self).items() if isinstance(x, float) and math.isfinite(x)}

    def __repr__(self) -> str:
        lines = [f"{name.replace('_', ' '):<18}{x:>10.4g}" for name, x in self.figures.items()]
        if self.episodes:
            lines[0] += f"  ({self.episodes} real episodes, up to step {self.played_at:,})"
        return "\n".join([*lines, f"verdict: {self.verdict}. {self.advice}"])


NO_STEPS = Diagnosis(Verdict.RAN_OUT, "No steps have been counted. Warm up, or pass logged steps.")


def diagnose(
    model: Model,
    errors: Errors,
    returns: Returns | None,
    value_loss: float,
    planning: bool,
    warmed_up: bool,
    hides_something: Callable[[], bool],
) -> Diagnosis:
    """Judge a model that holds steps.

    Args:
        planning: Whether the groups are meant to serve a plan.
    """
    verdict = _verdict(model, returns, value_loss, planning, warmed_up, hides_something)
    advice = _COARSE_CELLS if verdict is Verdict.NOT_MARKOV and model.cells else _ADVICE[verdict]
    found = Diagnosis(verdict, advice, value_loss=value_loss, **errors._asdict())
    if returns is None:
        return found
    return replace(
        found,
        plan_return=returns.of_plan()[0],
        predicted_return=float(returns.predicted),
        promised_return=float(returns.promised),
        random_return=float(returns.of_random()[0]),
        episodes=len(returns.plan),
        played_at=returns.steps,
    )


def explored(model: Model) -> bool:
    """Say whether little is left to try among discrete states."""
    if model.cells or new_states(model.experience) > TOLERANCE:
        return False
    return untried_reach(model.plan) <= TOLERANCE


def has_decisions(model: Model) -> bool:
    e = model.experience
    return bool(e.n_actions > 1 and (e.legal is None or e.legal.sizes[e.visits > 0].max() > 1))


def _verdict(
    model: Model,
    returns: Returns | None,
    value_loss: float,
    planning: bool,
    warmed_up: bool,
    hides_something: Callable[[], bool],
) -> Verdict:
    steps = model.experience.weights.sum()
    # Early on, most states of any task are new.
    if not model.cells and new_states(model.experience) > (TOLERANCE if steps >= PATIENCE else 0.9):
        return Verdict.NO_RECURRENCE
    if not (planning and has_decisions(model)):
        return Verdict.NO_DECISIONS
    thorough = explored(model)
    if _found_no_reward(model, thorough):
        return Verdict.NO_REWARD
    passed, coarse = returns is not None and returns.passed, value_loss > 1 - GOOD_SHARE
    if passed and (model.cells or (thorough and not coarse)):
        return Verdict.GOOD
    if model.cells and returns is None:
        return Verdict.UNCHECKED if warmed_up else Verdict.RAN_OUT
    if model.cells and returns is not None and returns.foreseen:
        return Verdict.TOO_FEW_GROUPS
    if model.cells or hides_something():
        return Verdict.NOT_MARKOV if returns is not None or not thorough else Verdict.UNCHECKED
    if not thorough:
        return Verdict.RAN_OUT
    if coarse or (returns is not None and returns.foreseen):
        return Verdict.TOO_FEW_GROUPS
    if returns is None:
        return Verdict.UNCHECKED
    if returns.shortfall <= 0:  # It earns what was promised, and that is no more than chance does.
        return Verdict.NO_REWARD
    futile = exhausted(model.experience, steps)
    return Verdict.NOT_MARKOV if futile else Verdict.RAN_OUT


def _found_no_reward(model: Model, thorough: bool) -> bool:
    """Say whether no choice matters or, with more to be found, one action suits every state."""
    plan = model.plan
    if thorough or not plan.stake:
        return not plan.stake
    return plan.loss(plan.reduced_policy(np.zeros_like(plan.policy))) <= TOLERANCE
