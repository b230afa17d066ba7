"""Distortion, information and free energy as differentiable functions of ``psi``.

``psi [..., n, m]`` holds each state's probabilities over the groups, such as an encoder's softmax.
The centres are always the best ones for it, so they need no parameters. Gradients flow to ``psi``
alone, and stay finite where it is zero. Results are in nats, in at least float32.
"""

from typing import Any

import torch
from torch import Tensor

from voi_torch._runtime import full_precision, plain_tensors
from voi_torch.chains.dynamics import broadcast_batches
from voi_torch.chains.rows import DenseRows, Rows
from voi_torch.chains.scatter import add_up_rows
from voi_torch.chains.states import read_states
from voi_torch.chains.validation import read_chain, read_links, read_weights
from voi_torch.chains.weights import default_weights
from voi_torch.solver.counts import count_problem
from voi_torch.solver.terms import KLTerm, floored

__all__ = [
    "ChainLoss",
    "controlled_information",
    "distortion",
    "free_energy",
    "information",
    "predictive_information",
    "sampled_distortion",
    "sampled_free_energy",
]


class ChainLoss:
    """The losses of one chain or batch of chains, checked and prepared once for many calls.

    Args:
        transitions: ``[..., n, n]``, or one sparse matrix, which is never made dense.
        weights: State weights ``[n]`` or ``[..., n]``. By default those of ``aggregate``. A
            Series or dict is matched by name. ``psi`` follows ``chains.state_names``.
        counts: Whether ``transitions`` holds counts. States are then weighted by their totals.
    """

    @plain_tensors()
    def __init__(self, transitions: Any, weights: Any = None, *, counts: bool = False) -> None:
        rows, self._batch_shape, states = (read_links if counts else read_chain)(transitions)
        if counts:
            observed = count_problem(rows)
            rows, shares = observed.terms[0].rows, observed.weights.reshape(*self._batch_shape, -1)
            weights = shares if weights is None else weights
        gamma = (
            default_weights(rows)
            if weights is None
            else read_weights(weights, rows, self._batch_shape, states=states)
        )
        self.weights = gamma.reshape(*self._batch_shape, -1)
        self._noise = -(gamma * KLTerm(rows).offset).sum(-1).reshape(self._batch_shape)
        self._arrivals = rows.scale_rows(gamma).transpose()
        self._copies: dict[tuple[torch.device, torch.dtype], Rows] = {}

    def _read(self, psi: Tensor) -> Tensor:
        psi = _read_psi(psi, "psi")
        if psi.shape[-2] != (n := self.weights.shape[-1]):
            raise ValueError(f"psi has {psi.shape[-2]} rows. Pass one for each of the {n} states.")
        return psi.expand(*broadcast_batches(self._batch_shape, psi.shape[:-2], "psi"), n, -1)

    def _arrivals_like(self, psi: Tensor) -> Rows:
        """Return ``(diag(γ) Π)ᵀ`` with the device and dtype of ``psi``."""
        if (key := (psi.device, psi.dtype)) not in self._copies:
            with plain_tensors():
                self._copies[key] = self._arrivals.to_device(psi.device).to(psi.dtype)
        return self._copies[key]

    def _distortion(self, psi: Tensor) -> Tensor:
        if not self._batch_shape:  # Several partitions of one chain share a product.
            columns = psi.movedim(-2, 0)
            joint = _Product.apply(self._arrivals_like(psi), columns.reshape(1, len(columns), -1))
            joint = joint.reshape(columns.shape).movedim(0, -2)
        else:
            dense = self._arrivals_like(psi).values
            with full_precision():
                joint = dense.reshape(*self._batch_shape, *dense.shape[1:]) @ psi
        return _conditional_entropy(joint) - self._noise.to(psi)

    def distortion(self, psi: Tensor) -> Tensor:
        """Return ``D = Σ γ_i ψ_ij KL(π_i ‖ θ_j)``, ``[...]``."""
        return self._distortion(self._read(psi))

    def information(self, psi: Tensor) -> Tensor:
        """Return ``I = Σ γ_i ψ_ij log(ψ_ij / α_j)``, ``[...]``."""
        return _information(self._read(psi), self.weights)

    def free_energy(self, psi: Tensor, beta: float) -> Tensor:
        """Return ``F = D + I / β``, ``[...]``."""
        psi = self._read(psi)
        return self._distortion(psi) + _information(psi, self.weights) / _read_beta(beta)


def distortion(psi: Tensor, transitions: Any, weights: Any = None) -> Tensor:
    """Return ``D``, ``[...]``. In a training loop, keep a :class:`ChainLoss` instead."""
    return ChainLoss(transitions, weights).distortion(psi)


def free_energy(psi: Tensor, transitions: Any, beta: float, weights: Any = None) -> Tensor:
    """Return ``F = D + I / β``, ``[...]``. In a training loop, keep a :class:`ChainLoss`."""
    return ChainLoss(transitions, weights).free_energy(psi, beta)


def information(psi: Tensor, weights: Any = None) -> Tensor:
    """Return the information between state and group, ``[...]``.

    The rows of ``psi`` count equally by default, which is right when they are sampled states.
    """
    psi = _read_psi(psi, "psi")
    if weights is None:
        return _information(psi, psi.new_full(psi.shape[-2:-1], 1 / psi.shape[-2]))
    with plain_tensors():
        rows = DenseRows(psi.detach().reshape(-1, *psi.shape[-2:]))
        gamma = read_weights(weights, rows, psi.shape[:-2]).reshape(psi.shape[:-1])
    return _information(psi, gamma)


def sampled_distortion(psi: Tensor, next_states: Any, states: Any = None) -> Tensor:
    """Return the distortion of the chain that ``N`` sampled transitions make up, ``[...]``.

    Args:
        psi: The assignments of the states that the transitions leave, ``[..., N, m]``.
        next_states: Their successors' integer ids, ``[N]``. They must recur within the sample.
        states: Their own ids, ``[N]``. Without them the result is larger by a constant, the
            entropy of the next state given the state, and the gradient is the same.
    """
    psi = _read_psi(psi, "psi")
    size = psi.shape[-2]
    targets, n_targets = _renumber(next_states, "next_states", psi)
    joint = add_up_rows(psi.movedim(-2, 0), targets, n_targets).movedim(0, -2) / size
    loss = _conditional_entropy(joint)
    if states is None:
        return loss
    sources, _ = _renumber(states, "states", psi)
    pairs = (sources * n_targets + targets).unique(return_counts=True)[1].to(psi) / size
    return loss + _plogp(pairs).sum() - _plogp(sources.bincount().to(psi) / size).sum()


def predictive_information(psi: Tensor, next_psi: Tensor) -> Tensor:
    """Return the information between the groups before and after ``N`` transitions, ``[...]``.

    It bounds ``I(X; X′) − D`` from below, so maximise it. It needs no state ids, which suits
    observations that never recur. Gradients flow to both arguments, ``[..., N, m]`` each.
    """
    psi, next_psi = _read_pair(psi, next_psi)
    with full_precision():
        joint = next_psi.to(psi.dtype).mT @ psi / psi.shape[-2]
    return -_plogp(joint.sum(-1)).sum(-1) - _conditional_entropy(joint)


def controlled_information(psi: Tensor, actions: Any, next_psi: Tensor) -> Tensor:
    """Return the information between action and next group, given the group before, ``[...]``.

    Maximise it. Unlike :func:`predictive_information`, it gives nothing for a distractor that
    can be predicted but not steered. The policy must not depend on more than the group does.

    Args:
        actions: Integers, ``[N]``.
    """
    psi, next_psi = _read_pair(psi, next_psi)
    taken, n_actions = _renumber(actions, "actions", psi)
    pairs = psi.unsqueeze(-2) * torch.nn.functional.one_hot(taken).unsqueeze(-1)
    with full_precision():
        joint = next_psi.to(psi.dtype).mT @ pairs.flatten(-2) / psi.shape[-2]
    without = joint.unflatten(-1, (n_actions, -1)).sum(-2)
    return _conditional_entropy(without) - _conditional_entropy(joint)


def sampled_free_energy(psi: Tensor, next_states: Any, beta: float, states: Any = None) -> Tensor:
    """Return :func:`sampled_distortion` plus the sample's information over ``beta``, ``[...]``."""
    return sampled_distortion(psi, next_states, states) + information(psi) / _read_beta(beta)


class _Product(torch.autograd.Function):
    """``rows @ x``. The sparse product's own backward pass is slow and has no derivative."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, x: Tensor) -> Tensor:
        ctx.rows = rows
        with full_precision():
            return rows.matmul(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, _Product.apply(ctx.rows.transpose(), gradients[0])


def _plogp(x: Tensor) -> Tensor:
    # xlogy(x, x) has a NaN gradient at 0.
    return x * floored(x).log()


def _conditional_entropy(joint: Tensor) -> Tensor:
    """Return the entropy of the row given the column, for a joint distribution ``[..., c, m]``."""
    return _plogp(joint.sum(-2)).sum(-1) - _plogp(joint).sum((-2, -1))


def _information(psi: Tensor, weights: Tensor) -> Tensor:
    weights = weights.to(psi).unsqueeze(-1)
    return (weights * _plogp(psi)).sum((-2, -1)) - _plogp((weights * psi).sum(-2)).sum(-1)


def _read_psi(psi: Any, name: str) -> Tensor:
    if not isinstance(psi, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(psi).__name__}.")
    if psi.ndim < 2 or psi.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(psi.shape)}, not [..., states, groups]. "
            "Turn labels into rows with torch.nn.functional.one_hot."
        )
    psi = psi if psi.dtype == torch.float64 else psi.float()
    totals = psi.sum(-1, keepdim=True)
    if not (valid := ((totals - 1).abs() < 0.02) & (psi.amin(-1, keepdim=True) > -1e-5)).all():
        row = (~valid).nonzero()[0, :-1].tolist()
        raise ValueError(
            f"{name}{row} is not a distribution: it sums to {totals[tuple(row)].item():.4g} and "
            f"its least entry is {psi[tuple(row)].min().item():.4g}. Apply softmax(-1) to logits."
        )
    return psi / totals  # A softmax in half precision misses 1.


def _read_pair(psi: Any, next_psi: Any) -> tuple[Tensor, Tensor]:
    psi, next_psi = _read_psi(psi, "psi"), _read_psi(next_psi, "next_psi")
    if psi.shape[:-1] != next_psi.shape[:-1]:
        raise ValueError(
            f"psi has shape {tuple(psi.shape)} and next_psi {tuple(next_psi.shape)}. "
            "Pass one row of each for every transition."
        )
    return psi, next_psi


def _read_beta(beta: float) -> float:
    if not beta > 0:
        raise ValueError(f"beta must be positive, but is {beta}. Groups form only above 1.")
    return beta


def _renumber(states: Any, name: str, psi: Tensor) -> tuple[Tensor, int]:
    """Number the distinct states from 0, so that memory follows the sample."""
    ids = torch.tensor(read_states(states, name).copy(), device=psi.device)
    if ids.shape != psi.shape[-2:-1]:
        raise ValueError(
            f"{name} has shape {tuple(ids.shape)}. Pass one id for each of psi's "
            f"{psi.shape[-2]} rows."
        )
    distinct, renumbered = ids.unique(return_inverse=True)
    return renumbered, len(distinct)
