"""Sums by label that come out the same at every run, also on a GPU."""

import torch
from torch import Tensor

_FEW_LABELS, _MAX_ONE_HOT = 1024, 2**26


def add_up(values: Tensor, labels: Tensor, n_labels: int) -> Tensor:
    """Add up the last axis of ``values`` by ``labels``, of the same shape: ``[..., n_labels]``."""
    totals = values.new_zeros(*values.shape[:-1], n_labels)
    if values.is_cpu or not values.is_floating_point():
        return totals.scatter_add_(-1, labels, values)
    # A GPU's scatter adds in no fixed order. This form sorts first.
    firsts = torch.arange(0, totals.numel(), n_labels, device=values.device)
    cells = labels + firsts.view(*values.shape[:-1], 1)
    return totals.view(-1).index_put((cells,), values, accumulate=True).view_as(totals)


def add_up_rows(rows: Tensor, labels: Tensor, n_labels: int) -> Tensor:
    """Add up the first axis of ``rows`` by ``labels``, ``[N]``, giving ``[n_labels, ...]``."""
    totals = rows.new_zeros(n_labels, *rows.shape[1:])
    if rows.is_cpu:
        return totals.index_add_(0, labels, rows)
    if (
        rows.is_floating_point()
        and n_labels <= _FEW_LABELS
        and len(rows) * n_labels <= _MAX_ONE_HOT
    ):
        # A GPU adds up each label's rows one after another, which is slow if the labels are few.
        one_hot = torch.arange(n_labels, device=rows.device).unsqueeze(1) == labels
        return (one_hot.to(rows.dtype) @ rows.reshape(len(rows), -1)).view_as(totals)
    return totals.index_put((labels,), rows, accumulate=True)


def running_totals(values: Tensor) -> Tensor:
    """Return the cumulative sums along a short last axis. A GPU would add in no fixed order."""
    return values.cpu().cumsum(-1).to(values.device)


def batch_slots(labels: Tensor, n_labels: int) -> Tensor:
    """Flatten ``[B, n]`` labels, giving each member of the batch ``n_labels`` of its own."""
    members = torch.arange(len(labels), device=labels.device).unsqueeze(1)
    return labels.add(members, alpha=n_labels).flatten()
