"""The soft objectives, and the iteration that takes a partition to one of their fixed points."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from voi_torch.solver.problem import Groups, Problem
from voi_torch.solver.schedule import is_check
from voi_torch.solver.terms import floored, plogp
from voi_torch.solver.updates import information, normalised_exp_, uncertainty

Penalty = Literal["information", "entropy"]

_MAX_BETA = 1e30


class Trace(NamedTuple):
    """One value per update, each ``[..., iterations]``."""

    free_energy: Tensor
    distortion: Tensor
    cross_entropy: Tensor
    """``−Σ γ_i ψ_ij log ψ'_ij``, with ``ψ'`` the partition one update earlier."""


@dataclass
class FreeEnergy:
    """The objective at one β per member, ``[B]``, and the update that lowers it.

    The entropy penalty is ``F = D − H(group | state) / β``: its update leaves α out.
    """

    problem: Problem
    beta: Tensor
    penalty: Penalty = "information"

    def select(self, members: Tensor) -> Self:
        return replace(self, problem=self.problem.select(members), beta=self.beta[members])

    def to(self, problem: Problem) -> Self:
        """Return this objective for the same problem in another precision."""
        return replace(self, problem=problem, beta=self.beta.to(problem.weights.dtype))

    def logits(self, groups: Groups) -> Tensor:
        """Return the log of the update, less a constant in each row. All are finite."""
        prior = groups.alpha if self.penalty == "information" else groups.alpha.sign()
        return self._tilted(self._excess(groups), prior.log().unsqueeze(1))

    def update(self, groups: Groups) -> Tensor:
        return normalised_exp_(self.logits(groups))

    def value(self, psi: Tensor, groups: Groups) -> Tensor:
        weights = self.problem.weights
        if self.penalty == "information":
            return self.problem.distortion(groups) + information(psi, weights) / self.beta
        return self.problem.distortion(groups) - uncertainty(psi, weights) / self.beta

    def stands_still(self, update: Tensor, psi: Tensor, rough: bool = False) -> Tensor:
        """Say whether no entry of ``psi`` moves by more than the tolerance and rounding, ``[B]``.

        The rounding of a cost is multiplied by β in its logit, and that by ``ψ (1 − ψ)``.
        """
        rounding = self.problem.offset().abs() * self.beta.unsqueeze(1)
        change = (
            (update - psi)
            .abs_()
            .addcmul_(
                update * (1 - update), rounding.unsqueeze(-1), value=-4 * torch.finfo(psi.dtype).eps
            )
        )
        return change.amax((1, 2)) <= tolerance(psi, rough)

    def admits(self, psi: Tensor) -> Tensor:
        """Say whether a ``psi`` that stands still is a solution, ``[B]``."""
        return torch.ones_like(self.beta, dtype=torch.bool)

    def before_splits(self, psi: Tensor, strength: Tensor) -> None:
        """Prepare for the splits of groups with these ``1 / β_c``, ``[B, m]``."""

    def _excess(self, groups: Groups) -> Tensor:
        """Return the costs less each state's least, lest a huge β swamp log α."""
        costs = self.problem.costs(groups)
        nearest = (costs + (groups.alpha.sign().reciprocal_() - 1).unsqueeze(1)).amin(-1, True)
        return costs.sub_(nearest).clamp_(min=0)

    def _tilted(self, excess: Tensor, log_prior: Tensor) -> Tensor:
        logits = torch.addcmul(log_prior, excess, self.beta[:, None, None], value=-1)
        return logits.clamp_(min=-1e4)


@dataclass
class Bounded(FreeEnergy):
    """The least distortion with I at most ``limit`` (Definition 3.11).

    Each update first moves β towards the value at which it would meet the bound. So solutions
    inside a jump of I(β), which no fixed β holds, are fixed points too.
    """

    limit: float = 0.0

    def logits(self, groups: Groups) -> Tensor:
        excess, log_prior = self._excess(groups), groups.alpha.log().unsqueeze(1)
        psi, weights = normalised_exp_(self._tilted(excess, log_prior)), self.problem.weights
        scaled = (excess * self.beta[:, None, None]).clamp_(max=1e3)
        mean = (psi * scaled).sum(-1, keepdim=True)
        slope = ((psi * (scaled - mean).square_()).sum(-1) * weights).sum(-1)
        used = plogp(psi).sum(-1) - (psi @ floored(groups.alpha).log().unsqueeze(-1)).squeeze(-1)
        step = (self.limit - (used * weights).sum(-1)) / floored(slope)  # Newton's, in log β.
        self.beta = (self.beta * step.clamp_(-0.7, 0.7).exp_()).clamp_(1 / _MAX_BETA, _MAX_BETA)
        return self._tilted(excess, log_prior)

    def value(self, psi: Tensor, groups: Groups) -> Tensor:
        over = information(psi, self.problem.weights) - self.limit
        return self.problem.distortion(groups) + over.clamp(min=0) / self.beta

    def admits(self, psi: Tensor) -> Tensor:
        return information(psi, self.problem.weights) <= 1.001 * self.limit

    def before_splits(self, psi: Tensor, strength: Tensor) -> None:
        """With information to spare, go just past the next critical β."""
        spare = information(psi, self.problem.weights) < 0.999 * self.limit
        strongest = strength.amax(1)
        self.beta = torch.where(spare & (strongest > 0), 1.5 / strongest, self.beta)


def tolerance(psi: Tensor, rough: bool = False) -> float:
    """Return the change in ``psi`` below which an update counts as standing still."""
    if rough or psi.dtype != torch.float64:
        return 2e-5
    return 1e-9 if psi.shape[1] <= 256 else 1e-7


def relax(
    objective: FreeEnergy, psi: Tensor, max_steps: int = 1536, rough: bool = False
) -> tuple[Tensor, Tensor]:
    """Iterate the updates to a fixed point. Returns ``psi`` and whether it converged, ``[B]``.

    Near a critical β the plain updates crawl. Nesterov's momentum on their logits takes the root
    of their number, and starts again whenever the motion turns uphill. States too light to show in
    that test would swing for ever, so each of those also starts again when its own motion does.
    """
    problem = objective.problem
    weights = problem.weights.unsqueeze(-1)
    done = torch.zeros_like(weights[:, :1], dtype=torch.bool)
    ahead, age = psi, torch.zeros_like(weights[:, :1])
    light = faint if (faint := weights < 1e-4 / problem.n_states).any() else None
    logits = last = aim = behind = None
    for step in range(1, max_steps + 1):
        last, logits = logits, objective.logits(problem.gather_soft(ahead))
        if step == max_steps or step % 32 == 0 or is_check(step):
            update = normalised_exp_(logits.clone())
            psi = torch.where(done, psi, update)
            still = objective.stands_still(update, ahead, rough)
            done = done | (still & objective.admits(psi))[:, None, None]
            if step == max_steps or done.all():
                break
        if aim is not None and behind is not None:
            slopes = (logits - aim).mul_(ahead - behind).sum(2, keepdim=True)
            downhill = torch.bmm(weights.mT, slopes) > 0
            if light is not None:
                downhill = downhill & (~light | (slopes >= 0))
            age = torch.where(downhill, age + 1, 0)
        aim = logits
        if last is not None:  # A logit leaps when a centre first reaches a column.
            aim = torch.addcmul(logits, last.sub(logits).clamp_(-2, 2), age / (age + 3), value=-1)
        behind, ahead = ahead, normalised_exp_(aim.clone())
    return psi, done.flatten()


def trace_updates(
    objective: FreeEnergy, psi: Tensor, max_steps: int = 16_384
) -> tuple[Tensor, Tensor, Trace]:
    """Like ``relax``, with the paper's plain updates and a record of each."""
    problem = objective.problem
    groups, rows = problem.gather_soft(psi), []
    for step in range(1, max_steps + 1):
        previous, psi = psi, objective.update(groups)
        groups = problem.gather_soft(psi)
        surprise = -((psi * floored(previous).log()).sum(-1) * problem.weights).sum(-1)
        rows.append((objective.value(psi, groups), problem.distortion(groups), surprise))
        if is_check(step) and objective.stands_still(psi, previous).all():
            break
    done = objective.stands_still(psi, previous)
    return psi, done, Trace(*(torch.stack(column, -1) for column in zip(*rows, strict=True)))
