"""The ``VoIAggregator`` inside an abstraction."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voi_torch._runtime import plain_tensors
from voi_torch.abstraction.partition import Partition
from voi_torch.aggregator import Aggregation, VoIAggregator
from voi_torch.aggregator.inputs import Input, read_input
from voi_torch.mdp.steps import read_lookup

_MAX_LISTED = 10**8


class OnlineAggregator(VoIAggregator):
    """Makes an abstraction's fits on this module's device, and shows the last refit's results.

    Its fits cover the states or classes seen so far, and so may have any number of rows. One refit
    makes several, and they take effect together when it ends. The results then lie on the host,
    outside the buffers, where neither ``half`` nor ``DistributedDataParallel`` can alter them.
    """

    partition: Partition
    _anchor: Tensor

    def __init__(self, n_states: int, n_ids: int) -> None:
        nn.Module.__init__(self)
        self.n_states, self.max_groups, self.seed = n_states, n_ids, 0
        self.partition = Partition.hard(n_states, n_ids)
        with plain_tensors():
            anchor = torch.empty(0, dtype=torch.float32, device="cpu")
        self.register_buffer("_anchor", anchor, persistent=False)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def psi_like(self) -> Tensor:
        """An empty tensor with the device and dtype of results."""
        return self._anchor

    def forward(self, states: Any) -> Tensor:
        """Return the states' soft assignments, ``[..., max_groups]``, on their device."""
        psi = self.partition.psi_of(read_lookup(states, self.n_states))
        device = states.device if isinstance(states, Tensor) else self.device
        return torch.from_numpy(psi).to(device, self._anchor.dtype)

    @property
    def labels(self) -> Tensor:  # type: ignore[override]
        return self.tensor(self.partition.ids_of(self.all_states()))

    @property
    def psi(self) -> Tensor:  # type: ignore[override]
        return self.forward(self.all_states())

    @property
    def theta(self) -> Tensor:  # type: ignore[override]
        return self.tensor(self.partition.theta.toarray()).to(self._anchor.dtype)

    @property
    def phi(self) -> Tensor:  # type: ignore[override]
        return self._anchor.new_zeros(self.max_groups, self.max_groups)

    @property
    def alpha(self) -> Tensor:  # type: ignore[override]
        return self.tensor(self.partition.alpha).to(self._anchor.dtype)

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self._anchor.new_tensor(self.partition.beta)

    def all_states(self) -> np.ndarray:
        if self.n_states > _MAX_LISTED:
            raise ValueError(
                f"A table of all {self.n_states:,} states is too large. Ask for those you need, "
                "with ids_of(states), psi_of(states), q_values(states) or policy(states)."
            )
        return np.arange(self.n_states)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return an array as a tensor on this module's device."""
        return torch.from_numpy(np.asarray(array)).to(self.device)

    def _read(self, transitions: Any, weights: Any, counts: bool) -> Input:
        return read_input(transitions, weights, counts, self.device)

    def _start(self, given: Input, soft: bool) -> None:
        raise ValueError("An abstraction's aggregator continues only in refits. Call refit().")

    def _keep(self, result: Aggregation) -> Aggregation:
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the abstraction saves and loads the partition."""
