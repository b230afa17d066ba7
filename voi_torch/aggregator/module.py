"""``VoIAggregator``: the solver as an ``nn.Module``."""

from typing import Any

import torch
from torch import Tensor, nn

from voi_torch._runtime import plain_tensors
from voi_torch.aggregator.fitting import evaluate, solve, step_once
from voi_torch.aggregator.inputs import Input, read_input, read_partition
from voi_torch.aggregator.options import Options
from voi_torch.aggregator.result import Aggregation
from voi_torch.chains.names import States, is_named, locate, match, read_names
from voi_torch.chains.states import read_count, refuse_one_hot, to_numpy

FORMAT_VERSION = 1


class VoIAggregator(nn.Module):
    """Holds a partition of ``n_states`` in ``max_groups`` slots, and refits it on request.

    The buffers ``labels``, ``psi``, ``theta``, ``phi``, ``alpha`` and ``beta`` are as in
    ``Aggregation``, padded to ``max_groups`` with zeros: ``alpha == 0`` marks a free slot. After a
    batched fit they carry its batch axes. Until the first fit, all states are in group 0. A list
    of terms has no reduced chain, and leaves ``phi`` zero.

    ``states`` names the rows of the buffers, as the last fit had them. A ``state_dict`` holds no
    names, so loading one forgets them: assign them again afterwards.
    """

    labels: Tensor
    psi: Tensor
    theta: Tensor
    phi: Tensor
    alpha: Tensor
    beta: Tensor
    format_version: Tensor
    _states: States | None = None

    def __init__(self, n_states: int, max_groups: int = 32, *, seed: int = 0) -> None:
        super().__init__()
        self.n_states = n = read_count(n_states, "n_states", least=1)
        self.max_groups = m = read_count(max_groups, "max_groups", least=1)
        self.seed = seed
        Options(max_groups=m, seed=seed).capacity(n)
        with torch.inference_mode(False):
            first = (torch.arange(m) == 0).to(torch.get_default_dtype())
            self.register_buffer("labels", torch.zeros(n, dtype=torch.int64))
            self.register_buffer("psi", first.repeat(n, 1))
            self.register_buffer("theta", first.unsqueeze(1).repeat(1, n) / n)
            self.register_buffer("phi", first.diag())
            self.register_buffer("alpha", first)
            self.register_buffer("beta", torch.tensor(torch.nan))
            self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))

    @property
    def n_groups(self) -> Tensor:
        """The number of slots in use, ``[...]``."""
        return (self.alpha > 0).sum(-1)

    @property
    def states(self) -> States:
        """The states' names, in the order of the buffers; ``range(n_states)`` if they have none."""
        return range(self.n_states) if self._states is None else self._states

    @states.setter
    def states(self, names: Any) -> None:
        states = read_names(names, "states")
        if len(states) != self.n_states:
            raise ValueError(f"states has {len(states)} names. Pass {self.n_states}, one a state.")
        self._states = states

    def forward(self, states: Any) -> Tensor:
        """Return the rows of ``psi`` for these states, ``[..., *states.shape, max_groups]``."""
        if is_named(self.states):
            states = locate(states, self.states, "states")
        states = torch.as_tensor(states, device=self.psi.device)
        if states.ndim > 1 and states.shape[-1] == self.n_states:
            refuse_one_hot(to_numpy(states, "states"), self.n_states)
        if states.is_floating_point() or states.dtype == torch.bool:
            raise TypeError(f"states must be integers, but are {states.dtype}. Pass state numbers.")
        states = states.long()
        outside = (states < 0) | (states >= self.n_states)
        if outside.any():
            raise ValueError(
                f"State {int(states[outside][0])} does not exist. Use 0 to {self.n_states - 1}."
            )
        rows = self.psi.index_select(-2, states.flatten())
        return rows.view(*self.psi.shape[:-2], *states.shape, self.max_groups)

    @plain_tensors()
    def fit(
        self,
        transitions: Any,
        n_groups: int | None = None,
        *,
        warm_start: bool = False,
        weights: Any = None,
        counts: bool = False,
        start: Any = None,
        **options: Any,
    ) -> Aggregation:
        """Aggregate a chain or terms on this module's device, keep the result, and return it.

        With ``warm_start``, continue from the last fit; groups that persist keep their order. The
        other arguments are those of ``aggregate``.
        """
        settings = Options(
            n_groups, **{"max_groups": self.max_groups, "seed": self.seed, **options}
        )
        given = self._read(transitions, weights, counts)
        if start is not None:
            start = read_partition(start, given, "start")
        elif warm_start:
            start = self._start(given, settings.is_soft)
        return self._keep(solve(given, settings, start))

    @plain_tensors()
    def adopt(
        self, transitions: Any, partition: Any, *, weights: Any = None, counts: bool = False
    ) -> Aggregation:
        """Keep a partition as it is given, and return what ``evaluate_partition`` would."""
        given = self._read(transitions, weights, counts)
        return self._keep(evaluate(given, read_partition(partition, given, "partition")))

    @plain_tensors()
    def step(
        self, transitions: Any, beta: float, *, weights: Any = None, counts: bool = False
    ) -> Aggregation:
        """Make one update of α, Θ and Ψ at ``beta`` from the present ``psi``. No group splits."""
        beta = Options(beta=beta).beta or 0.0
        given = self._read(transitions, weights, counts)
        psi = self._start(given, soft=True)
        if psi is None:
            raise RuntimeError("step continues a fit, and there is none yet. Call fit first.")
        return self._keep(step_once(given, psi, beta))

    def extra_repr(self) -> str:
        return f"n_states={self.n_states}, max_groups={self.max_groups}"

    def _read(self, transitions: Any, weights: Any, counts: bool) -> Input:
        given = read_input(transitions, weights, counts, self.psi.device)
        if given.problem.n_states != self.n_states:
            raise ValueError(
                f"The matrix has {given.problem.n_states} states and this module {self.n_states}. "
                f"Build a VoIAggregator(n_states={given.problem.n_states})."
            )
        return given

    def _start(self, given: Input, soft: bool) -> Tensor | None:
        if self.beta.isnan().all():
            return None
        if self.beta.shape != given.batch_shape:
            raise ValueError(
                f"The last fit had batch shape {tuple(self.beta.shape)} and this one has "
                f"{tuple(given.batch_shape)}. Fit without warm_start."
            )
        order = match(self.states, given.states, "The last fit")
        if not soft:
            return self.labels.reshape(-1, self.n_states)[:, order]
        width = min(self.max_groups, self.n_states)
        psi = self.psi.reshape(-1, self.n_states, self.max_groups)[:, order, :width]
        psi = psi.to(given.problem.weights.dtype)
        return psi / psi.sum(-1, keepdim=True)

    def _keep(self, result: Aggregation) -> Aggregation:
        free = self.max_groups - result.alpha.shape[-1]
        if free < 0:
            raise ValueError(f"The result has more groups than max_groups={self.max_groups}.")
        used = (result.alpha > 0).unsqueeze(-1)
        dtype, pad = self.psi.dtype, nn.functional.pad
        phi = result.phi if result._is_chain else result.alpha.diag_embed().zero_()
        self._buffers.update(
            labels=result.labels.clone(),
            psi=pad(result.psi.to(dtype), (0, free)),
            theta=pad(result.theta.to(dtype) * used, (0, 0, 0, free)),
            phi=pad(phi.to(dtype) * used, (0, free, 0, free)),
            alpha=pad(result.alpha.to(dtype), (0, free)),
            beta=result.beta.to(dtype, copy=True),
        )
        self._states = result.states
        return result

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Check everything before changing anything, and take on the saved batch shape."""
        saved = {name: state_dict.get(prefix + name) for name in self._buffers}
        if any(value is not None for value in saved.values()):
            self._check_saved(saved)
            self._states = None
            with torch.inference_mode(False):
                for name, value in saved.items():
                    setattr(self, name, getattr(self, name).new_zeros(value.shape))  # type: ignore[union-attr]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_saved(self, saved: dict[str, Any]) -> None:
        if missing := [name for name, value in saved.items() if not isinstance(value, Tensor)]:
            raise RuntimeError(f"The saved VoIAggregator lacks {missing}. Load a whole state_dict.")
        if (version := int(saved["format_version"])) != FORMAT_VERSION:
            raise RuntimeError(f"The saved VoIAggregator has format {version}. Upgrade voi-torch.")
        batch, n, m = saved["beta"].shape, self.n_states, self.max_groups
        theta = (m, *saved["theta"].shape[-1:])  # Terms set its width.
        shapes = {"psi": (n, m), "labels": (n,), "theta": theta, "phi": (m, m), "alpha": (m,)}
        for name, shape in shapes.items():
            if saved[name].shape != (*batch, *shape):
                raise RuntimeError(
                    f"The saved {name} has shape {tuple(saved[name].shape)}, which does not fit "
                    f"n_states={n} and max_groups={m}. Build the module with the saved sizes."
                )
