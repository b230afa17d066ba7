"""The one model of counts, a mixture of multinomials, and the loop that fits it.

On scarce counts the least distortion is reached by partitions that memorise which transitions
happened to be seen. Here a state is described only by its counts to and from each *group*. The
paper's update, at β = 1 per count, is then the posterior, and Bayesian evidence prices the noise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import (
    best_partners,
    choose_merges,
    either,
    merge_bounds,
    merge_down,
    split_directions,
)
from voi_torch.solver.terms import KLTerm, Merges, own, plogp
from voi_torch.solver.updates import normalised_exp_

#: The log Bayes factor by which groups must beat one group: strong evidence, on Jeffreys's scale.
_STRONG = math.log(10)


class Cuts(NamedTuple):
    """A way to cut every group of a mixture in two."""

    shares: Tensor
    """Each state's chance of leaving its group, ``[B, n]``."""
    gain: Tensor
    """The log evidence gained, ``[B, m]``."""
    mixture: Mixture
    """A description of the states in which the halves differ."""


class Mixture(Problem):
    """States described by counts, which each group draws from multinomials of its own.

    Each multinomial has a Dirichlet prior on the overall frequencies, and the partition has the
    Chinese restaurant's.

    Args:
        rows: The counts, ``[B, n, c]``.
        parts: Marks the columns of each multinomial with ones, ``[p, c]``.
        weights: How many states each row stands for, ``[B, n]``, so that all scores are in nats.
        psi: The present groups, ``[B, n, m]``.
        prior_mass: How many counts the prior is worth.
    """

    def __init__(
        self, rows: Rows, parts: Tensor, weights: Tensor, psi: Tensor, prior_mass: float
    ) -> None:
        super().__init__(weights, [KLTerm(rows)])
        self.rows, self.parts, self.prior_mass = rows, parts, prior_mass
        self.groups = self.gather_soft(psi)
        overall = self.groups.sums[0].sum(2, keepdim=True).add_(1e-9)
        self.prior = prior_mass * overall / self._totals(overall)

    @property
    def unpriced(self) -> Problem:
        """The same counts under the plain KL divergence."""
        return Problem(self.weights, self.terms)

    def log_odds(self) -> Tensor:
        """Return the log of ``posterior``, less a constant in each row."""
        fit = self.rows.matmul(self._log_means(self.groups))
        return fit.add_(self.groups.alpha.log().unsqueeze(1))

    def posterior(self) -> Tensor:
        """Return each state's probability of each of the present groups, ``[B, n, m]``."""
        return normalised_exp_(self.log_odds())

    def evidence(self, groups: Groups) -> Tensor:
        """Return the log evidence of each group, ``[B, m]``, in float64."""
        return self._log_marginal(groups.sums[0]) + groups.alpha.double().clamp(min=1).lgamma_()

    def pays(self, own: Tensor) -> Tensor:
        """Say whether the present groups, which must be hard, clearly beat one group, ``[B]``.

        Groups that were fitted to noise together can each look worth keeping, so the whole is
        tested too: by its Bayes factor against the overall frequencies, which must also pay for
        naming each state's group.

        Args:
            own: Ones for the multinomials of the states' own steps, ``[p]``. The arrivals are the
                same steps again.
        """
        sums, sizes = self.groups.sums[0], self.groups.alpha.double()
        sums = sums * (own @ self.parts).unsqueeze(1)
        together = (sums.sum(2).double() * (self.prior[..., 0] / self.prior_mass).log()).sum(1)
        apart = (self._log_marginal(sums) + plogp(sizes)).sum(1) - plogp(sizes.sum(1))
        return apart - together > _STRONG

    def merges(self, groups: Groups) -> Merges:
        """Return the evidence that merging loses. The bounds only rank the partners."""
        alone = self.evidence(groups)

        def exact(partner: Tensor) -> Tensor:
            pairs = groups.map(lambda x: x + x.gather(2, partner.unsqueeze(1).expand_as(x)))
            return alone + alone.gather(1, partner) - self.evidence(pairs)

        return Merges(super().merges(groups).bounds, exact)

    def linearise(self, groups: Groups) -> Callable[[Tensor], Tensor]:
        """Damp rare columns and busy states, lest the top singular vector be theirs alone."""
        sums, totals = groups.sums[0] + 2, self._totals(groups.sums[0]).add_(2)
        mass = self.rows.row_sums().unsqueeze(-1)
        mass += mass.mean(1, keepdim=True)

        def respond(shift: Tensor) -> Tensor:
            change = self.rows.rmatmul(shift)
            return self.rows.matmul(change / sums - self._totals(change) / totals).div_(mass)

        return respond

    def cuts(self, labels: Tensor, groups: Groups, seed: int, price: Tensor, last: Tensor) -> Cuts:
        """Cut every group in two.

        Args:
            labels: The states' groups, ``[B, n]``, whose statistics are ``groups``.
            seed: Fixes the result.
            price: The gain that a cut must exceed to be of any use, ``[B, 1]``.
            last: Whether the fit would end with a group to spare if no cut is found, ``[B]``.
        """
        return self.judge(labels, groups, self.divide(labels, groups, seed, 6, n_updates=8))

    def divide(
        self, labels: Tensor, groups: Groups, seed: int, n_steps: int, n_updates: int
    ) -> Tensor:
        """Return ``Cuts.shares``: start along the top singular vector, then update the halves."""
        direction = split_directions(self, groups, labels, seed, n_steps)[0]
        shares = direction.mul_(2 * groups.alpha.sqrt().gather(1, labels)).sigmoid_()
        for _ in range(n_updates):
            shares = self.leaving(labels, self.halves(labels, groups, shares))
        return shares

    def judge(self, labels: Tensor, groups: Groups, shares: Tensor) -> Cuts:
        """Score cuts by the variational bound, which credits them for states left in doubt."""
        m = groups.alpha.shape[1]
        apart = self.evidence(self.halves(labels, groups, shares))
        gain = apart[:, :m] + apart[:, m:] - self.evidence(groups)
        gain -= group_totals((plogp(shares) + plogp(1 - shares)) * self.weights, labels, m)
        leaving = group_totals((shares > 0.5) * self.weights, labels, m)
        return Cuts(shares, gain.where((leaving > 0) & (leaving < groups.alpha), -torch.inf), self)

    def halves(self, labels: Tensor, groups: Groups, shares: Tensor) -> Groups:
        """Return what stays in each of the ``m`` groups, and then what leaves."""
        mass = membership(labels, self.weights * shares, groups.alpha.shape[1])
        sums, sizes = self.rows.rmatmul(mass), mass.sum(1)
        sums = torch.cat([(groups.sums[0] - sums).clamp_(min=0), sums], 2)
        return Groups(torch.cat([(groups.alpha - sizes).clamp_(min=0), sizes], 1), (sums,))

    def leaving(self, labels: Tensor, halves: Groups) -> Tensor:
        """Return each state's posterior of the second half of its group, ``[B, n]``."""
        stay, leave = self._log_means(halves).chunk(2, 2)
        staying, leaving = halves.alpha.log1p().chunk(2, 1)
        odds = own(self.rows.matmul(leave - stay), labels) + (leaving - staying).gather(1, labels)
        # Subnormal chances would slow every product.
        return odds.clamp_(min=-30).sigmoid_()

    def _log_marginal(self, sums: Tensor) -> Tensor:
        """Return the Dirichlet-multinomial log probability of each group's counts, ``[B, m]``."""
        sums, prior = sums.double(), self.prior.double()
        cells = (sums + prior).lgamma_().sub_(prior.lgamma()).sum(1)
        totals = (self.parts.double() @ sums).add_(self.prior_mass).lgamma_()
        return cells - totals.sub_(math.lgamma(self.prior_mass)).sum(1)

    def _totals(self, sums: Tensor) -> Tensor:
        """Give each column of ``sums``, ``[B, c, m]``, the total of its multinomial."""
        return self.parts.T @ (self.parts @ sums)

    def _log_means(self, groups: Groups) -> Tensor:
        sums = groups.sums[0]
        return (sums + self.prior).div_(self._totals(sums).add_(self.prior_mass)).log_()


def fit_mixture(
    describe: Callable[[Tensor], Mixture],
    psi: Tensor,
    budget: int,
    seed: int,
    max_rounds: int,
    spend: bool = False,
) -> Tensor:
    """Alternate posterior updates with splits and merges, until both rest. Returns ``psi``.

    Args:
        describe: Gives the states' counts to and from the groups of a ``psi``.
        psi: The start, ``[B, n, m]``.
        budget: The most groups.
        seed: Fixes the result.
        max_rounds: The most updates. Splits and merges follow every second one, and any that rests.
        spend: Keep groups that the evidence does not pay for, until a split needs their slot.
    """
    active = torch.ones_like(psi[:, 0, 0], dtype=torch.bool)
    stride, earlier = max(1, psi.shape[1] // 4096), psi
    for round_ in range(max_rounds):
        mixture, m = describe(psi), psi.shape[-1]
        update = mixture.posterior()
        moved = _moved(update, psi, stride)
        if earlier is not psi and earlier.shape == psi.shape:
            # States that were seen mostly with each other can swap groups for ever.
            moved = moved.minimum(2 * _moved(update, earlier, stride))
        # A start that one update hardly changes is mended by that update.
        resting, earlier = moved < (0.015 if round_ else 0.03), psi
        due = active & (resting | bool(round_ % 2))
        if 3 < m == budget and resting.any():
            due &= ~(resting & _evenly_apart(mixture))
        if due.any():
            # A few young groups say too little about a state for the evidence to see true splits.
            # Any split helps them, and the merges that follow keep the best.
            eager = ~resting & (round_ <= 6 and (spend or m < 8))
            # The last rounds only merge, so that no group is left that has not been tested.
            split_seed = seed + round_ if round_ < max_rounds - 2 else None
            trial, changed = _regroup(mixture, update, budget, spend, split_seed, resting, eager)
            update, resting = either(due & changed, trial, update), resting & ~(due & changed)
        psi = either(active, update, psi)
        active &= ~resting
        if not active.any():
            break
    return psi


def _moved(new: Tensor, old: Tensor, stride: int) -> Tensor:
    """Return the share of the states that moved, or more if a small group still changes size."""
    old = old[:, ::stride]
    change = new[:, ::stride] - old
    growth = change.sum(1).abs_().div_(old.sum(1) + 32).amax(1)
    return (change.abs_().sum((1, 2)) / (2 * old.shape[1])).maximum(growth / 4)


def _evenly_apart(mixture: Mixture) -> Tensor:
    """If two blocks share a group, another has two, which are unusually alike. Say if none are.

    This saves the cuts. It needs four groups, or the closest pair is the median too.
    """
    groups = mixture.groups
    nearest = merge_bounds(mixture.unpriced, groups).amin(2).where(groups.alpha > 0, 0)
    ranked = nearest.sort().values
    return ranked[:, 0] > 0.4 * ranked[:, ranked.shape[1] // 2]


def _regroup(
    mixture: Mixture,
    psi: Tensor,
    budget: int,
    spend: bool,
    seed: int | None,
    resting: Tensor,
    eager: Tensor,
) -> tuple[Tensor, Tensor]:
    """Make the merges and, given a ``seed``, the splits that pay. Says which members changed."""
    labels, m = psi.max(-1).indices, psi.shape[-1]
    groups = mixture.gather(labels, m)
    loss, partner = best_partners(mixture, groups)
    used, cheapest = (groups.alpha > 0).sum(1, keepdim=True), loss.amin(1, keepdim=True)
    changed = (used > budget)[:, 0] | ((cheapest <= 0)[:, 0] & (not spend))
    target = labels if spend else choose_merges(loss, partner, quota=0).gather(1, labels)
    if seed is not None:
        # With the budget used up, a split must pay for the merge that makes room for it.
        price = cheapest.clamp(min=0).where(used >= budget, 0)
        spare = (cheapest <= 0) | (used < budget)
        price.masked_fill_(spare & eager.unsqueeze(1), -torch.inf)
        last = resting & ~changed & spare[:, 0]
        shares, gain, mixture = mixture.cuts(labels, groups, seed, price, last)
        target = torch.where((shares > 0.5) & (gain > price).gather(1, labels), labels + m, target)
        changed |= (gain > price).any(1)
    if changed.any():
        labels = merge_down(mixture.unpriced, target, 2 * m, budget)
        psi = membership(labels, torch.ones_like(mixture.weights), int(labels.max()) + 1)
    return psi, changed
