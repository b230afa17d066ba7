"""A chain's counts as a mixture, and the number of its blocks."""

import torch
from torch import Tensor

from voi_torch.chains.memory import room
from voi_torch.chains.rows import DenseRows, Rows, membership
from voi_torch.solver.choice import Choice
from voi_torch.solver.hierarchy import labels_at, merge_tree
from voi_torch.solver.knee import find_knee, measure_curve
from voi_torch.solver.mixture import Cuts, Mixture
from voi_torch.solver.problem import Groups, Problem, group_totals
from voi_torch.solver.regroup import best_partners, propose_splits, split_directions
from voi_torch.solver.schedule import noise
from voi_torch.solver.terms import KLTerm, floored

#: Cuts are found on a sample of about this many states a group.
_SAMPLE = 64


class ChainMixture(Mixture):
    """Describes each state by its counts to and from the groups of ``psi``, in a dense row."""

    def __init__(self, links: Rows, psi: Tensor) -> None:
        out = room(psi, *psi.shape[:2], 2 * psi.shape[2])
        rows = DenseRows(torch.cat([links.matmul(psi), links.rmatmul(psi)], 2, out=out))
        parts = torch.eye(2, dtype=psi.dtype, device=psi.device).repeat_interleave(psi.shape[-1], 1)
        seen = links.row_sums().add_(links.transpose().row_sums()).sign_()
        # A block leads to most others, so the prior favours full rows: half a count for each group.
        super().__init__(rows, parts, seen, psi, max(8, psi.shape[-1] / 2))
        self.links = links

    def cuts(self, labels: Tensor, groups: Groups, seed: int, price: Tensor, last: Tensor) -> Cuts:
        if self.n_states <= 2 * _SAMPLE * groups.alpha.shape[1]:
            shares = self.divide(labels, groups, seed, 4, n_updates=3)
        else:
            shares = self._divide_sample(labels, groups, seed)
        if price.isneginf().all():  # Any cut will do.
            return Cuts(shares, torch.zeros_like(groups.alpha), self)
        cuts = self.judge(labels, groups, shares)
        stuck = last.unsqueeze(1) & (cuts.gain <= price).all(1, keepdim=True)
        if not stuck.any():
            return cuts
        shares, gain, finer = self._row_cuts(labels, groups.alpha.shape[1], seed)
        return Cuts(shares.where(stuck, cuts.shares), gain.where(stuck, cuts.gain), finer)

    def _divide_sample(self, labels: Tensor, groups: Groups, seed: int) -> Tensor:
        """Return ``divide``'s shares, as found on about equally many states of each group."""
        sizes, m = groups.alpha, groups.alpha.shape[1]
        priority = noise(sizes, (self.n_states,), seed, stream=6) * sizes.gather(1, labels)
        chosen = (priority / self.weights).topk(_SAMPLE * m, largest=False, sorted=False).indices
        drawn, seen = labels.gather(1, chosen), self.weights.gather(1, chosen)
        weights = (sizes / floored(group_totals(seen, drawn, m))).gather(1, drawn) * seen
        rows = self.rows.values.gather(1, chosen.unsqueeze(-1).expand(-1, -1, self.rows.shape[2]))
        psi = membership(drawn, torch.ones_like(seen), m)
        sample = Mixture(DenseRows(rows), self.parts, weights, psi, self.prior_mass)
        shares = sample.divide(drawn, sample.groups, seed, 4, n_updates=3)
        return self.leaving(labels, sample.halves(drawn, sample.groups, shares))

    def _row_cuts(self, labels: Tensor, m: int, seed: int) -> Cuts:
        """Cut by the counts between states, for blocks that look the same from outside."""
        rows = row_problem(self.links)
        side = split_directions(rows, rows.gather(labels, m), labels, seed, n_steps=4)[0] > 0
        psi = membership(labels + m * side, torch.ones_like(self.weights), 2 * m)
        finer = ChainMixture(self.links, psi)
        sibling = torch.arange(2 * m, device=labels.device).roll(m).expand(len(labels), -1)
        gain = finer.merges(finer.groups).exact(sibling)[:, :m]
        both = finer.groups.alpha.view(-1, 2, m).all(1)
        return Cuts(side.to(psi.dtype), gain.where(both, -torch.inf), finer)


def choose_blocks(links: Rows, labels: Tensor, max_groups: int, seed: int) -> Choice:
    """Look for the knee among the blocks that the counts pay for."""
    n, m = labels.shape[1], int(labels.max()) + 1
    mixture = ChainMixture(links, membership(labels, torch.ones_like(labels, dtype=links.dtype), m))
    groups = mixture.groups
    used = (groups.alpha > 0).sum(1, keepdim=True)
    slots, gains = merge_tree(mixture.unpriced, groups, n_tried=1)
    # Past the last level lies noise, so that level is the answer unless the curve has a knee.
    # Noise is judged at the scale of the last split kept, which may be between two single states.
    cost, partner = best_partners(mixture.unpriced, groups, n_tried=1)
    price = (cost - mixture.merges(groups).exact(partner)).gather(1, cost.argmin(1, keepdim=True))
    splits = propose_splits(mixture.unpriced, labels, m, seed, n_steps=3, n_updates=0)
    next_gain = splits.gain.amax(1, keepdim=True).fmin(price).clamp_(min=1e-6)
    levels = torch.arange(m + 1, device=gains.device)
    gains = torch.nn.functional.pad(gains, (0, 1)).where(levels < used, next_gain)
    count, sharp, clear = find_knee(measure_curve(mixture.unpriced, labels, slots, gains), n)
    count = count.where(sharp, used[:, 0]).minimum(used[:, 0])

    count = count.where(mixture.pays(mixture.parts[:, 0]), 1)
    if (capped := count >= max_groups).any():
        further = mixture.cuts(labels, groups, seed, torch.zeros_like(price), capped).gain
        clear &= ~capped | (further <= 0).all(1)
    return Choice(labels_at(labels, slots, count), clear | (count == 1))


def row_problem(links: Rows) -> Problem:
    """Describe each state by its counts to every state, noise and all."""
    batch, n, _ = links.shape
    return Problem(links.values.new_full((batch, n), 1 / n), [KLTerm(links)])
