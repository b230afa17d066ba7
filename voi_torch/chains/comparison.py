"""How far one chain is from another on the same states."""

from typing import Any

import torch
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.chains.dynamics import broadcast_batches, look_up
from voi_torch.chains.names import match
from voi_torch.chains.rows import DenseRows, Rows, SparseRows
from voi_torch.chains.stationary import long_run
from voi_torch.chains.validation import read_chain, read_weights


@plain_tensors()
def divergence(transitions: Any, other: Any, weights: Any = None) -> Tensor:
    """Return ``Σ_i γ_i KL(π_i ‖ φ_i)`` in nats per step, ``[...]`` (Definition 3.2).

    It is infinite if a state with weight has a transition that ``other`` lacks.

    Args:
        transitions: The chain whose rows are ``π_i``, ``[..., n, n]``.
        other: The chain whose rows are ``φ_i``. Batches broadcast, and storage may differ.
        weights: ``γ``. By default the stationary distribution of ``transitions``, which makes this
            the rate at which the two chains' paths diverge.
    """
    rows, batch_shape, states = read_chain(transitions)
    model, model_shape, model_states = read_chain(other)
    n, model = rows.shape[1], model.to_device(rows.device)
    if model.shape[1] != n:
        raise ValueError(
            f"The chains have {n} and {model.shape[1]} states. Lift a reduced chain back to the "
            "ground states before comparing it."
        )
    if model_states != states:
        order = match(model_states, states, "other")
        model = model.reorder(order).transpose().reorder(order).transpose()
    shape = broadcast_batches(batch_shape, model_shape, "other")
    if weights is None:
        gamma = long_run(rows)
    else:
        gamma = read_weights(weights, rows, batch_shape, states=states)
    members = torch.arange(model.shape[0], device=rows.device).reshape(*model_shape, 1)
    if isinstance(rows, SparseRows):
        p, share = rows.values, rows.by_row(gamma)
        q = look_up(model, members, rows.row_indices, rows.indices)
    else:
        p, share = rows.values.reshape(*batch_shape, n, n), gamma.reshape(*batch_shape, n, 1)
        q = _dense(model).reshape(*model_shape, n, n)
    terms = torch.where((share > 0) & (p > 0), share * p * (p.log() - q.log()), 0.0)
    return terms.reshape(*shape, -1).sum(-1).clamp(min=0)


def _dense(rows: Rows) -> Tensor:
    if isinstance(rows, DenseRows):
        return rows.values
    return torch.from_numpy(rows.to_scipy().toarray()).to(rows.device)
