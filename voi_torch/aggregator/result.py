"""The result of an aggregation, and what can be learned from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.names import States
from voi_torch.chains.relaxation import slowest
from voi_torch.chains.rows import DenseRows, Rows, membership
from voi_torch.chains.scatter import add_up_rows, batch_slots, running_totals
from voi_torch.chains.states import read_count
from voi_torch.chains.stationary import long_run
from voi_torch.chains.staying import mostly_stay
from voi_torch.solver.critical import split_strengths
from voi_torch.solver.free_energy import Trace
from voi_torch.solver.hierarchy import labels_at, level_betas, merge_tree
from voi_torch.solver.problem import Groups, Problem, group_totals, suits_float32
from voi_torch.solver.terms import floored, plogp
from voi_torch.solver.updates import assign_states, information


class Level(NamedTuple):
    """One level of the hierarchy. All but ``n_groups`` carry the batch axes."""

    n_groups: int
    beta: Tensor
    """The critical β at which this level appears; 0 for one group."""
    distortion: Tensor
    information: Tensor
    labels: Tensor


class Timescales(NamedTuple):
    """The slowest implied timescales, in steps, ``[..., m - 1]`` each."""

    chain: Tensor
    reduced: Tensor
    """Those of ``phi``. Unused slots add zeros at the end."""


def _derived[T](method: Callable[[Aggregation], T]) -> cached_property[T]:
    """Compute on first use, whatever PyTorch mode the caller is in by then."""
    return cached_property(wraps(method)(plain_tensors()(method)))


@dataclass(frozen=True, eq=False, repr=False)
class Aggregation:
    """A partition of a chain's ``n`` states into ``m`` groups, and the reduced chain.

    Tensors lie on the input's device and carry its batch axes ``...``. Information is in nats. In a
    batch, ``m`` is the most that any member uses, and ``alpha == 0`` marks a slot that is not used.
    All but the partition is computed on first use, from a private copy of the chain.
    """

    _problem: Problem
    _batch_shape: torch.Size
    _is_chain: bool
    _labels: Tensor
    _beta: Tensor
    _converged: Tensor
    _soft: Tensor | None = None
    _clear_knee: Tensor | None = None
    _trace: Trace | None = None
    _states: States | None = None
    _by_moves: bool = False

    @property
    def states(self) -> States:
        """The states' names, in the order of ``labels``; ``range(n)`` for a plain matrix."""
        return range(self._problem.n_states) if self._states is None else self._states

    def members(self, group: int) -> list[Any]:
        """Return the states of a group, in the order of ``states``; nested lists for a batch."""
        inside = self.labels == read_count(group, "group", most=self._width - 1)

        def listed(marks: Tensor) -> list[Any]:
            if marks.ndim > 1:
                return [listed(member) for member in marks]
            return [self.states[i] for i in marks.nonzero().flatten().tolist()]

        return listed(inside)

    @_derived
    def labels(self) -> Tensor:
        """Each state's group, or its likeliest one, ``[..., n]``."""
        return self._shaped(self._labels.clone())

    @_derived
    def psi(self) -> Tensor:
        """The probability of each group for each state, ``[..., n, m]``."""
        return self._shaped(self._psi() if self._soft is None else self._soft.clone())

    @_derived
    def theta(self) -> Tensor:
        """Each group's distribution of the next state, ``[..., m, n]``.

        For a list of terms, each group's centres side by side, ``[..., m, columns]``.
        """
        return self._shaped(self._theta().mT)

    @_derived
    def phi(self) -> Tensor:
        """The reduced chain ``ΘΨ``, ``[..., m, m]``."""
        return self._shaped(self._phi())

    @_derived
    def alpha(self) -> Tensor:
        """The weight of each group, ``[..., m]``."""
        return self._shaped(self._alpha().clone())

    @_derived
    def weights(self) -> Tensor:
        """The weight of each state, ``[..., n]``, summing to 1."""
        return self._shaped(self._problem.weights.clone())

    @_derived
    def n_groups(self) -> Tensor:
        """The number of groups in use, ``[...]``."""
        return self._shaped((self._alpha() > 0).sum(1))

    @_derived
    def beta(self) -> Tensor:
        """The β of a soft solution; infinite for a hard partition, ``[...]``."""
        return self._shaped(self._beta.clone())

    @_derived
    def converged(self) -> Tensor:
        """Whether the soft updates reached their fixed point; true for a hard partition."""
        return self._shaped(self._converged.clone())

    @_derived
    def clear_knee(self) -> Tensor | None:
        """Whether the chosen group count sits at a clear knee; ``None`` if it was not chosen so."""
        return None if self._clear_knee is None else self._shaped(self._clear_knee.clone())

    @_derived
    def stays_put(self) -> Tensor:
        """Whether most states mostly stay, so that all rows are about equally far apart, ``[...]``.

        The least distortion then says little, and ``by_moves=True`` finds better groups.
        """
        never = torch.zeros_like(self._converged)
        return self._shaped(mostly_stay(self._rows) if self._is_chain else never)

    @_derived
    def trace(self) -> Trace | None:
        """F, D and the partition cross-entropy after each update, if ``trace=True`` was given."""
        return self._trace and Trace(*(self._shaped(x.clone()) for x in self._trace))

    @_derived
    def distortion(self) -> Tensor:
        """D, the mean KL divergence of a state's row from its group's, ``[...]``."""
        return self._shaped(self._problem.distortion(self._groups))

    @_derived
    def information(self) -> Tensor:
        """I(state; group), ``[...]``."""
        if self._soft is None:
            return self._shaped(_entropy(self._alpha()))
        return self._shaped(information(self._soft, self._problem.weights))

    @_derived
    def information_kept(self) -> Tensor:
        """I(group; next state), ``[...]``."""
        kept = self._problem.score(self._groups) - self._problem.score(self._problem.whole())
        return self._shaped(kept.clamp_(min=0).to(self._beta.dtype))

    @_derived
    def fraction_kept(self) -> Tensor:
        """I(group; next state) as a share of I(state; next state); 1 if that is 0, ``[...]``."""
        total = self.information_kept + self.distortion
        some = total > 64 * torch.finfo(total.dtype).eps
        return torch.where(some, self.information_kept / total, 1)

    @_derived
    def critical_beta(self) -> Tensor:
        """The β above which each group splits; infinite if its rows are equal, ``[..., m]``.

        With over 2¹⁹ entries it has only two or three digits: noise makes the last ones slow.
        """
        problem, psi = self._problem, self._psi()
        narrow = problem.narrowed() if problem.n_entries > 2**19 else problem
        strengths = split_strengths(narrow, psi.to(narrow.weights))[0]
        if narrow is not problem and not suits_float32(strengths[self._alpha() > 0]):
            strengths = split_strengths(problem, psi)[0]
        return self._shaped(strengths.to(psi).reciprocal())

    @_derived
    def lumpability_error(self) -> Tensor:
        """The mean total variation between a state's next group and its group's, ``[...]``.

        It is 0 when the groups form a Markov chain of their own.
        """
        psi = self._psi()
        gap = self._rows.matmul(psi).sub_(torch.bmm(psi, self._phi())).abs_().sum(-1)
        return self._shaped((gap * self._problem.weights).sum(1) / 2)

    @_derived
    def stationary_error(self) -> Tensor:
        """The total variation between the long-run group shares of the chain and of ``phi``.

        Both start with equal weight on every state. Counts in which some state was never left have
        no long run, so there ``phi`` starts from ``alpha`` and is compared with it.
        """
        psi, rows = self._psi(), self._rows
        start = exact = self._alpha()
        if rows.row_sums().all():
            start, exact = psi.mean(1), (long_run(rows).unsqueeze(1) @ psi).squeeze(1)
        # Powers of the lazy chain have the same long run, and converge even if phi is periodic.
        power = self._phi().double() + torch.eye(
            self._width, device=psi.device, dtype=torch.float64
        )
        for _ in range(64):
            power = power @ power
            power /= power.sum(-1, keepdim=True)
        reduced = (start.double().unsqueeze(1) @ power).squeeze(1)
        return self._shaped((exact - reduced).abs().sum(1).to(psi.dtype) / 2)

    @_derived
    def timescales(self) -> Timescales:
        """The slowest implied timescales of the chain and of ``phi``, as ``chains.timescales``.

        They agree when the groups keep the chain's slow processes.
        """
        rows, k = self._rows, min(self._width, self._problem.n_states) - 1
        if (unknown := rows.row_sums() == 0).any():
            rows = self._redirected(unknown)
        both = slowest(rows, k), slowest(DenseRows(self._phi()), k)
        return Timescales(*map(self._shaped, both))

    @_derived
    def path(self) -> tuple[Level, ...]:
        """The hierarchy from one group down to ``labels``, each level splitting one group."""
        problem, m = self._problem, self._width
        groups = problem.gather(self._labels, m)
        slots, gains = merge_tree(problem, groups)
        betas = level_betas(problem, self._labels, slots)
        lost = gains.sum(1, keepdim=True) - running_totals(gains)
        distortions = problem.distortion(groups).unsqueeze(1) + lost.clamp_(min=0)
        levels = []
        for k in range(m):
            labels = labels_at(self._labels, slots, torch.full_like(slots[:, 0, 0], k + 1))
            nats = _entropy(group_totals(problem.weights, labels, m))
            values = (betas[:, k], distortions[:, k], nats, labels)
            levels.append(Level(k + 1, *map(self._shaped, values)))
        return tuple(levels)

    @plain_tensors()
    def soft_psi(self, beta: float) -> Tensor:
        """Return Ψ after one update at ``beta``, ``[..., n, m]``, with each own group first."""
        psi = assign_states(self._problem.costs(self._groups), self._alpha(), beta)
        psi.scatter_(-1, self._labels.unsqueeze(-1), 1.01 * psi.amax(-1, keepdim=True))
        return self._shaped(psi.div_(psi.sum(-1, keepdim=True)))

    @plain_tensors()
    def lift(self) -> Tensor:
        """Return ``phi`` as a dense chain on the original states, ``[..., n, n]``.

        A step picks the next group by ``phi``, then a state of that group by its weight.
        """
        n = self._problem.n_states
        self._check_size(n, "The lifted chain")
        psi = self._psi()
        share = psi * self._problem.weights.unsqueeze(-1) / floored(self._alpha()).unsqueeze(1)
        return self._shaped(psi @ self._phi() @ share.mT)

    @plain_tensors()
    def joint_model(self) -> Tensor:
        """Return the weights of the joint model's edges, ``[..., m + n, m + n]`` (Definition 3.4).

        The groups come first. Each leads to the states by its row of ``theta``.
        """
        n, m = self._problem.n_states, self._width
        self._require_chain()
        self._check_size(m + n, "The joint model")
        return self._shaped(torch.nn.functional.pad(self._theta().mT, (m, 0, 0, n)))

    def __repr__(self) -> str:
        size = f"n_states={self._problem.n_states}"
        if self._batch_shape:
            return f"Aggregation({size}, batch_shape={tuple(self._batch_shape)})"
        notes = "" if self.clear_knee is None else f", clear_knee={bool(self.clear_knee)}"
        if self._by_moves:
            notes += ", by_moves=True"
        elif self.stays_put:
            notes += ", stays_put=True: rows are about equally far apart, so try by_moves=True"
        return (
            f"Aggregation({size}, n_groups={self.n_groups}, beta={self.beta:g}, "
            f"distortion={self.distortion:.4g}, fraction_kept={self.fraction_kept:.3g}{notes})"
        )

    @property
    def _rows(self) -> Rows:
        self._require_chain()
        return self._problem.terms[0].rows

    @cached_property
    def _width(self) -> int:
        return int(self._labels.max()) + 1 if self._soft is None else self._soft.shape[-1]

    @cached_property
    def _groups(self) -> Groups:
        if self._soft is None:
            return self._problem.gather(self._labels, self._width)
        return self._problem.gather_soft(self._soft)

    def _psi(self) -> Tensor:
        if self._soft is None:
            return membership(self._labels, torch.ones_like(self._problem.weights), self._width)
        return self._soft

    def _alpha(self) -> Tensor:
        if self._soft is None:
            return group_totals(self._problem.weights, self._labels, self._width)
        return self._groups.alpha

    def _theta(self) -> Tensor:
        """``[B, c, m]``. An unused slot gets the mean row, so that every row is a distribution."""
        groups = self._groups
        if not groups.alpha.all():
            used = groups.alpha.unsqueeze(1) > 0
            groups = groups.map(lambda x: torch.where(used, x, x.sum(-1, keepdim=True)))
        centres = []
        for term, sums in self._problem.each(groups):
            centre = term.centres(sums, groups.alpha)
            centres.append(centre if term.origin is None else centre + term.origin)
        return centres[0] if len(centres) == 1 else torch.cat(centres, 1)

    def _phi(self) -> Tensor:
        self._require_chain()
        if self._soft is not None:
            return torch.bmm(self._theta().mT, self._soft)
        batch, m = self._problem.batch, self._width
        into = add_up_rows(self._theta().flatten(0, 1), batch_slots(self._labels, m), batch * m)
        return into.view(batch, m, m).mT.contiguous()

    def _redirected(self, unknown: Tensor) -> Rows:
        """Return the chain in which the states with no row lead to their group's heaviest state."""
        heaviest = (self._psi() * self._problem.weights.unsqueeze(-1)).argmax(1)
        targets = heaviest.gather(1, self._labels)
        return self._rows.add_entries(targets, unknown.to(self._rows.dtype))

    def _require_chain(self) -> None:
        if not self._is_chain:
            raise ValueError("A list of terms has no next states, and so no reduced chain.")

    def _shaped(self, x: Tensor) -> Tensor:
        return x.reshape((*self._batch_shape, *x.shape[1:]))

    def _check_size(self, side: int, what: str) -> None:
        if side > 2**15:
            raise ValueError(
                f"{what} would be a dense {side:,} x {side:,} matrix, past the limit of 32,768. "
                "Work with psi, theta and phi instead."
            )


def _entropy(alpha: Tensor) -> Tensor:
    return plogp(alpha).sum(-1).neg_().clamp_(min=0).abs_()
