"""The search for blocks in scarce counts, from the starts to the final labels.

A state is described by its counts to and from groups, so a fit can only improve groups that already
say something. It is therefore tried from one start after another, until the groups that it finds
pass the test of ``Mixture.pays``. An MDP starts from the blocks of its chain.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from voi_torch.chains.rows import Rows, membership
from voi_torch.solver.block_checks import are_few, block_table, explained, misfit
from voi_torch.solver.block_start import degree_start, set_apart, spectral_start
from voi_torch.solver.blocks import ChainMixture, choose_blocks, row_problem
from voi_torch.solver.choice import Choice
from voi_torch.solver.mixture import fit_mixture
from voi_torch.solver.problem import group_totals
from voi_torch.solver.regroup import close_gaps
from voi_torch.solver.steps import StepMixture, Steps
from voi_torch.solver.tracking import track

#: A start has this many groups if their number is not given. Splits and merges find the rest.
_FIRST_GROUPS = 16


class Doubts(NamedTuple):
    """What the blocks of each member may have missed, ``[B]``."""

    structure: Tensor
    """Part of the spectrum that stands above the noise."""
    detail: Tensor
    """Only differences between single entries. This is checked if the count is given."""


def partition_blocks(
    counts: Rows, n_groups: int | None, max_groups: int, seed: int, start: Tensor | None
) -> tuple[Rows, Choice, Doubts]:
    """Return the counts that were fitted, the blocks, and what those may miss."""
    caps, sticky = _self_transition_caps(counts)
    whole = counts.to(torch.float32)
    links = whole.cap_diagonal(caps)
    # One group has no features to grow from, so it is no start.
    first = start if start is not None and start.any(1).all() else None
    blocks, doubts = _fit_links(links, n_groups, max_groups, seed, first)
    if len(marked := sticky.any(1).nonzero().squeeze(1)):
        labels = blocks.labels[marked]
        if n_groups:
            # The sticky states will take some of the groups, so find how many the rest can pay for.
            labels = _fit_links(links.select(marked), None, max_groups, seed, None)[0].labels
        links = whole.cap_diagonal(caps.masked_fill(sticky, torch.inf))
        psi = set_apart(labels, sticky[marked], links.dtype)
        blocks = blocks.replace(
            marked, _fit(links.select(marked), psi, n_groups, max_groups, seed)[0]
        )
    return links, blocks, doubts


def partition_steps(
    steps: Steps, max_groups: int, seed: int, start: Tensor | None, effort: float
) -> Tensor:
    """Return the labels of the groups that count terms pay for, ``[B, n]``."""
    m = min(_FIRST_GROUPS, max_groups)
    few = are_few((steps.moves or steps.terms[0]).rows.row_sums())

    def fit(part: Steps, first: Tensor) -> tuple[Choice, Tensor]:
        rounds = math.ceil(effort * (12 if first is start else 48))
        psi = membership(first, torch.ones_like(part.seen), int(first.max()) + 1)
        psi = fit_mixture(partial(StepMixture, part), psi, max_groups, seed, rounds)
        mixture = StepMixture(part, psi)
        pays = mixture.pays(part.own)
        if first is start:
            # No other start would see more, and rough groups improve as more counts come in.
            pays |= few
        return Choice(mixture.labels * pays.unsqueeze(1), pays), ~pays

    def by_chain(part: Steps) -> Tensor:
        if part.moves is None or not part.links.row_sums().any(1).all():
            return torch.zeros_like(part.seen, dtype=torch.int64)
        return partition_blocks(part.links, None, max_groups, seed, None)[1].labels

    def by_action(part: Steps) -> Tensor:
        """Actions that lead apart can add up to a chain with no blocks."""
        assert part.moves is not None
        rows = part.moves.rows.to(torch.float32)
        return spectral_start(part.links, rows.row_sums(), m, seed, rows)[0].argmax(-1)

    starts = [by_chain] if start is None else [lambda _: start, by_chain]
    if steps.moves and steps.moves.n_actions > 1 and not few.all():
        starts.append(by_action)
    return _first_found(steps, fit, starts).labels


def _first_found[T: (Rows, Steps)](
    counts: T,
    fit: Callable[[T, Tensor], tuple[Choice, Tensor]],
    starts: Sequence[Callable[[T], Tensor]],
) -> Choice:
    """Fit from each start in turn, for the members in which ``fit`` has found nothing so far."""
    choice, lost = fit(counts, starts[0](counts))
    for start in starts[1:]:
        if not len(members := lost.nonzero().squeeze(1)):
            break
        part = counts.select(members)
        again, lost[members] = fit(part, start(part))
        found = ~lost[members]
        choice = choice.replace(members[found], Choice(*(x[found] for x in again)))
    return choice


def _self_transition_caps(counts: Rows) -> tuple[Tensor, Tensor]:
    """Return the self-transitions that chance could give each state, and the sticky states.

    More would tie a state to its group, right or wrong, so the block fit drops them. But if only a
    few states keep to themselves, that is what marks them out.
    """
    totals = counts.row_sums()
    chance = totals.square() / totals.sum(1, keepdim=True)
    caps = chance + 3 * chance.sqrt() + 1
    lazy = counts.diagonal() > caps + (0.25 * totals).clamp(min=3)
    few = lazy.sum(1) < ((totals > 0).sum(1) / 4).clamp(max=256)
    return caps.float(), lazy & few.unsqueeze(1)


def _fit(
    links: Rows, psi: Tensor, n_groups: int | None, max_groups: int, seed: int
) -> tuple[Choice, Tensor]:
    """Return the blocks, and whether the fit found nothing to hold on to."""
    psi = fit_mixture(partial(ChainMixture, links), psi, max_groups, seed, 64, n_groups is not None)
    labels = psi.max(-1).indices
    sizes = group_totals(torch.ones_like(labels), labels, psi.shape[-1])
    labels = close_gaps(sizes).gather(1, labels)
    if n_groups is None:
        found = choose_blocks(links, labels, max_groups, seed)
        return found, ~found.labels.any(1)
    lost = psi[:, :: max(1, psi.shape[1] // 4096)].amax(-1).mean(1) < 0.8
    lost |= ~labels.any(1)
    if ((sizes > 0).sum(1) < n_groups).any():
        # The slots that the fit left free go to the best splits of the rows. No state moves.
        labels = track(row_problem(links), labels, n_groups, 1e30, 0, seed)
    return Choice(labels, torch.ones_like(lost)), lost


def _fit_links(
    links: Rows, n_groups: int | None, max_groups: int, seed: int, start: Tensor | None
) -> tuple[Choice, Doubts]:
    """Fit the block likelihood."""
    n, totals = links.shape[1], links.row_sums()
    m = min(n_groups or min(_FIRST_GROUPS, max_groups), n)
    if start is None:
        psi, excess = spectral_start(links, totals, m, seed)
    else:
        psi = membership(start, torch.ones_like(totals), n_groups or int(start.max()) + 1)
        excess = torch.zeros_like(totals[:, 0])
    fit = partial(_fit, n_groups=n_groups, max_groups=max_groups, seed=seed)
    choice = _first_found(links, fit, [lambda _: psi, partial(degree_start, m=m)])
    if not totals.all():
        choice = choice._replace(labels=assign_unvisited(links, choice.labels))
    doubtful, rough = excess > 0, torch.zeros_like(choice.clear)
    if n_groups or doubtful.any():
        table = block_table(links, choice.labels)
        doubtful &= ~choice.clear | (explained(table) < 0.9 * excess)
        rough = misfit(links, choice.labels, table) & ~doubtful if n_groups else rough
    return choice, Doubts(doubtful, rough)


def assign_unvisited(counts: Rows, labels: Tensor) -> Tensor:
    """Give states that were never left the group that their incoming counts make likeliest."""
    unvisited = counts.row_sums() == 0
    if not unvisited.any():
        return labels
    psi = membership(labels, (~unvisited).to(counts.dtype), int(labels.max()) + 1)
    return torch.where(unvisited, ChainMixture(counts, psi).posterior().argmax(-1), labels)
