"""The online state abstraction."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from voi_torch._runtime import plain_tensors
from voi_torch.abstraction import saving
from voi_torch.abstraction.fit import Fit, Origin, build_model
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.refit import refit
from voi_torch.abstraction.report import RefitReport, group_chain
from voi_torch.abstraction.settings import Settings
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.explorer import Explorer
from voi_torch.mdp.model import Model
from voi_torch.mdp.saved import section
from voi_torch.mdp.steps import read_indices, read_steps
from voi_torch.mdp.tabular import TabularMDP

_LEAST_INTERVAL = 250
_MAX_LISTED = 10**8


class StateAbstraction(nn.Module):
    """Learn online which of the ground states ``0 .. n_states - 1`` an agent may treat as one.

    Feed it steps with :meth:`record` or :meth:`observe`. It refits whenever they have grown by a
    fifth, or less often once refits change nothing, and maps each state to an id below
    :attr:`n_ids`. ``eval()`` freezes it: no counting and no scheduled refits. Before the first
    refit a state's id is its number modulo ``n_ids``. After it, an unseen state gets the id that
    best suits the rarely seen ones.

    What it learns is kept on the host in int64 and float64, outside the module's buffers.
    ``to``, ``half`` and the like only choose the device and dtype of results.

    Args:
        n_states: The number of ground states, or an upper limit. Memory follows those seen.
        n_actions: The number of actions.
        max_groups: The most groups to use.
        encoder: A module that turns observations into ground states, kept for ``state_dict``.
        objective: ``"control"`` decodes hidden states where the data support that, and groups
            what calls for the same decision. ``"decode"`` always decodes, and keeps the hidden
            states as the groups if they fit. ``"compress"`` never decodes. ``"dynamics"``
            ignores rewards, and groups states with like futures.
        discount: The discount of the planner.
        tolerance: The share of the gain over a random policy that grouping may give away.
        lag: For ``"dynamics"``, how many steps ahead the futures lie.
        features: A further squared-error term: ``[n_states, d]``, or a function from an array of
            ``k`` states to ``[k, d]``. A distance of 1 weighs as much as a different decision.
        forgetting: Each new step multiplies the weight of earlier ones by this factor. To
            remember about N steps, pass ``1 - 1 / N``.
        seed: Fixes every random choice.

    Attributes:
        counts: The :class:`TransitionCounts` of all steps.
        n_ids: ``min(max_groups, n_states)``. Every id is below it.
        hold_ids: While true, refits update the planner but change no state's id.
        auto_refit: While false, only :meth:`refit` refits.
        thorough: Set it before a warm-up whose ids will be held. :attr:`warmed_up` then asks for
            more, since no later refit can mend them.
        warmup_unfinished: Set by a wrapper while its warm-up runs, and saved, so that a checkpoint
            taken then resumes the warm-up.
    """

    _anchor: Tensor
    _fit: Fit
    _partition: Partition
    _table: dict[int, int]
    _next_refit: int
    _explorer: Explorer | None
    _model: tuple[object, Model] | None

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        max_groups: int = 64,
        *,
        encoder: nn.Module | None = None,
        objective: str = "control",
        discount: float = 0.99,
        tolerance: float = 0.005,
        lag: int = 1,
        features: Any = None,
        forgetting: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.counts = TransitionCounts(n_states, n_actions, forgetting)
        self.n_states, self.n_actions = self.counts.n_states, self.counts.n_actions
        self._settings = Settings(
            self.n_states, max_groups, objective, discount, tolerance, lag, features, seed
        )
        self.max_groups, self.n_ids = self._settings.max_groups, self._settings.n_ids
        self.encoder = encoder
        self.hold_ids, self.auto_refit, self.thorough = False, True, False
        self.warmup_unfinished = False
        self._hooks: OrderedDict[int, Callable[[RefitReport], Any]] = OrderedDict()
        self._guards: OrderedDict[int, Callable[[], bool]] = OrderedDict()
        with plain_tensors():
            anchor = torch.empty(0, dtype=torch.float32, device="cpu")
        self.register_buffer("_anchor", anchor, persistent=False)
        self._install(Fit(), Partition.hard(self.n_states, self.n_ids))

    def extra_repr(self) -> str:
        return (
            f"n_states={self.n_states}, n_actions={self.n_actions}, n_groups={self.n_groups}, "
            f"objective={self.objective!r}, steps={self.steps}"
        )

    # Counting

    def record(
        self,
        state: int,
        action: int,
        reward: float,
        next_state: int,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Count one step given as scalars, and refit if that is due. Bad input changes nothing."""
        if self.training:
            steps = self.counts.record(state, action, reward, next_state, terminated, truncated)
            if self._explorer is not None:
                self._teach(state, action, reward, next_state, terminated)
            if steps >= self._next_refit and self.auto_refit:
                self._refit(scheduled=True)

    def observe(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
    ) -> None:
        """Count a batch of steps, all or none, and refit if that is due.

        Each argument is a tensor, an array or a list with one item a step. A step that ends an
        episode leads to that episode's final state, not to the first of the next.
        """
        if self.training:
            columns = (states, actions, rewards, next_states, terminated, truncated)
            self._count(read_steps(*columns, self.n_states, self.n_actions), 0)

    def record_batch(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
    ) -> None:
        """Count one step of many environments, as :meth:`observe` would.

        After the warm-up, refits are 250 to 2,000 such calls apart, or more: the wider the batch,
        the longer.
        """
        if self.training:
            columns = (states, actions, rewards, next_states, terminated, truncated)
            self.record_steps(read_steps(*columns, self.n_states, self.n_actions))

    def record_steps(self, batch: np.ndarray) -> None:
        """Do :meth:`record_batch` for an array of ``STEP`` that is already checked."""
        if self.training:
            # A refit costs as much as some hundred steps of a wide native environment.
            calls = max(_LEAST_INTERVAL, min(6 * len(batch), 2000)) * self._fit.ready
            self._count(batch, calls * len(batch))

    def _count(self, batch: np.ndarray, least_interval: int) -> None:
        steps = self.counts.add_steps(batch)
        if (
            steps >= self._next_refit
            and self.auto_refit
            and steps >= self._fit.steps + least_interval
        ):
            self._refit(scheduled=True)
        elif self._explorer is not None:
            for state, action, successor, reward, ended, _ in batch.tolist():
                self._explorer.learn(state, action, reward, successor, ended)

    def _teach(self, *step: Any) -> None:
        assert self._explorer is not None
        state, action, reward, successor, ended = (
            x.item() if hasattr(x, "item") else x for x in step
        )
        self._explorer.learn(int(state), int(action), reward, int(successor), ended)

    # Looking up

    def id_of(self, state: int) -> int:
        """Return the id of one state."""
        try:
            return self._table[state]
        except (KeyError, TypeError):
            if type(state) is not int or not 0 <= state < self.n_states:
                return self.ids_of(state).item()
            default = self._partition.default
            return state % self.n_ids if default < 0 else default

    def ids_of(self, states: Any) -> np.ndarray:
        """Return the ids of an array of states, as int64 NumPy array of the same shape."""
        return np.asarray(self._partition.ids_of(read_indices(states, "state", self.n_states)))

    def psi_of(self, states: Any) -> np.ndarray:
        """Return the states' soft assignments as a float32 NumPy array, ``[..., n_ids]``.

        A row sums to 1, and its largest entry is at the state's id.
        """
        return self._partition.psi_of(read_indices(states, "state", self.n_states))

    def forward(self, states: Any) -> Tensor:
        """Return the states' soft assignments, ``[..., n_ids]``, on their device. Never learns."""
        device = states.device if isinstance(states, Tensor) else self._anchor.device
        return torch.from_numpy(self.psi_of(states)).to(device, self._anchor.dtype)

    @property
    def labels(self) -> Tensor:
        """The id of every ground state, ``[n_states]``."""
        return self._tensor(self._partition.ids_of(self._everyone()))

    @property
    def psi(self) -> Tensor:
        """The soft assignments of every ground state, ``[n_states, n_ids]``."""
        return self.forward(self._everyone())

    @property
    def phi(self) -> Tensor:
        """The chain between ids under the actions taken so far, ``[n_ids, n_ids]``."""
        states, experience = self.counts.experience()
        return self._tensor(group_chain(experience, self._partition.ids_of(states), self.n_ids))

    @property
    def classes(self) -> Tensor:
        """The hidden state decoded for each ground state, or -1 if none, ``[n_states]``."""
        classes = np.full_like(self._everyone(), -1)
        classes[self._fit.states[: len(self._fit.classes)]] = self._fit.classes
        return self._tensor(classes)

    @property
    def n_groups(self) -> int:
        """The number of ids in use. They need not be the lowest ones."""
        return self._partition.n_groups

    @property
    def steps(self) -> int:
        """The number of transitions counted."""
        return self.counts.steps

    @property
    def version(self) -> int:
        """The number of refits so far."""
        return self._fit.version

    @property
    def objective(self) -> str:
        return self._settings.objective

    @property
    def discount(self) -> float:
        return self._settings.discount

    @property
    def tolerance(self) -> float:
        return self._settings.tolerance

    # Planning

    def q_values(self, states: Any = None) -> Tensor:
        """Return the planner's action values for ``states``, by default all: ``[..., n_actions]``.

        They rest on every step so far, so the first call after new steps plans anew. An untried
        action is never the best. An unseen state has the mean values of rarely seen ones.
        """
        states = self._everyone() if states is None else states
        states = read_indices(states, "state", self.n_states)
        with plain_tensors():
            return self._tensor(self._current_model().q_values_of(states))

    def reduced_mdp(self) -> TabularMDP:
        """Return the model of all steps so far over the ``n_ids`` ids. Unused ids terminate."""
        with plain_tensors():
            model = self._current_model()
            ids = self._partition.ids_of(model.states)
            for_control = self._fit.origin in (Origin.CONTROL, Origin.SPREAD) and self.steps
            mdp = model.reduced(ids, self.n_ids, self._partition.actions if for_control else None)
        mdp.device = self._anchor.device
        return mdp

    def policy(self, states: Any = None) -> Tensor:
        """Return the reduced MDP's optimal action in each of ``states``, by default all."""
        actions = self.reduced_mdp().solve(self.discount).policy
        return actions[self.labels if states is None else self._tensor(self.ids_of(states))]

    def explore(self, state: int) -> int:
        """Return an action that heads for what is untried or, failing that, for reward.

        Pass the resulting step to :meth:`record`, from which the explorer learns.
        """
        if type(state) is not int or not 0 <= state < self.n_states:
            state = read_indices(state, "state", self.n_states).item()
        if self._explorer is None:
            with plain_tensors():
                # The spread of a cell's outcomes never shrinks, so it earns no bonus.
                settings = self._current_settings()
                seed, curious = settings.seed_at(self.steps), not settings.cells
                self._explorer = self._current_model().explorer(seed, curious)
        elif self._explorer.stale:
            states, experience = self.counts.experience()
            self._explorer = self._explorer.planned(states, experience)
        return self._explorer.act(state)

    @property
    def warmed_up(self) -> bool:
        """Whether a refit has found the groups fit for an agent, or further exploring futile."""
        return self._fit.ready

    def _current_settings(self) -> Settings:
        self._settings.cells = getattr(self.encoder, "continuous", False)
        return self._settings

    def _current_model(self) -> Model:
        if self._model is None or self._model[0] is not self.counts.token():
            model = build_model(self.counts, self._current_settings(), self._fit)[0]
            self._model = self.counts.token(), model
        return self._model[1]

    def _everyone(self) -> np.ndarray:
        if self.n_states > _MAX_LISTED:
            raise ValueError(
                f"A table of all {self.n_states:,} states is too large. Ask for those you need, "
                "with ids_of(states), psi_of(states), q_values(states) or policy(states)."
            )
        return np.arange(self.n_states)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(array)).to(self._anchor.device)

    # Refitting

    @property
    def refit_due(self) -> bool:
        """Whether the schedule asks for a refit."""
        return self.steps >= self._next_refit

    def refit(self) -> RefitReport | None:
        """Refit now, whatever the schedule and the guards say. With no steps, do nothing.

        If it is interrupted, the last partition and all counts remain.
        """
        return self._refit(scheduled=False) if self.steps else None

    def _refit(self, scheduled: bool) -> RefitReport:
        hold = self.hold_ids or (
            scheduled and not all(ask() for ask in list(self._guards.values()))
        )
        with plain_tensors():
            model, fit, partition, report = refit(
                self.counts,
                self._current_settings(),
                self._fit,
                self._partition,
                hold=hold,
                exploring=self._explorer is not None,
                scheduled=scheduled,
                thorough=self.thorough,
            )
        self._install(fit, partition, _model=(self.counts.token(), model.restarted(fit.values)))
        for hook in list(self._hooks.values()):
            hook(report)
        return report

    def set_labels(self, labels: Any) -> None:
        """Impose an id on every ground state, and hold them until ``hold_ids`` is set false."""
        labels = read_indices(labels, "label", self.n_ids).copy()
        if labels.shape != (self.n_states,):
            raise ValueError(
                f"labels has shape {labels.shape}. Pass one id a state: ({self.n_states},)."
            )
        fit = replace(
            self._fit, version=self.version + 1, origin=int(Origin.GIVEN), released=True, ready=True
        )
        self._install(
            fit,
            Partition.hard(self.n_states, self.n_ids, labels),
            hold_ids=True,
            warmup_unfinished=False,
        )

    def clear(self) -> None:
        """Forget all steps and groups. The encoder, the hooks and ``version`` stay."""
        self.counts.clear()
        partition = Partition.hard(self.n_states, self.n_ids)
        self._install(Fit(version=self.version), partition, hold_ids=False)

    def register_refit_hook(self, hook: Callable[[RefitReport], Any]) -> RemovableHandle:
        """Call ``hook(report)`` after each refit. Copies and pickles leave hooks behind."""
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def register_refit_guard(self, guard: Callable[[], bool]) -> RemovableHandle:
        """Ask ``guard()`` before each scheduled refit, and hold the ids if it says false."""
        handle = RemovableHandle(self._guards)
        self._guards[handle.id] = guard
        return handle

    def _install(self, fit: Fit, partition: Partition, **more: Any) -> None:
        interval = fit.steps * min(2 ** min(fit.quiet, 4), 10) // 5
        if self.counts.forgetting is not None:
            interval = min(interval, int(0.2 / (1 - self.counts.forgetting)))
        # One call, so that an interrupt finds either the old state or the new.
        vars(self).update(
            {
                "_fit": fit,
                "_partition": partition,
                "_table": partition.table,
                "_next_refit": fit.steps + max(interval, _LEAST_INTERVAL),
                "_explorer": None,
                "_model": None,
                **more,
            }
        )

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        dropped: dict[str, Any] = {
            "_hooks": OrderedDict(),
            "_guards": OrderedDict(),
            "_model": None,
        }
        return {**super().__getstate__(), **dropped}

    def _learned(self) -> saving.Learned:
        parts = self.counts, self._fit, self._partition, self._explorer
        return saving.Learned(*parts, self.hold_ids, self._settings.seed, self.warmup_unfinished)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, value in saving.save(self._learned(), self._settings).items():
            destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        report = (missing_keys, others, error_msgs)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *report)
        saved = section(state_dict, prefix)
        if not saved:  # An error only if the caller is strict.
            missing_keys.append(prefix + "format")
            return
        # PyTorch loads what it can and reports afterwards, so everything is tried first.
        try:
            learned = saving.load(saved, self._settings, self.counts)
            saving.try_encoder(self.encoder, section(saved, "encoder."))
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise saving.MismatchError(str(error)) from error
        mine = saving.names(self._settings)
        unexpected_keys.extend(key for key in others if key[len(prefix) :] not in mine)
        self.counts.adopt(learned.counts)
        self._settings.seed, self.warmup_unfinished = learned.seed, learned.warmup_unfinished
        more = {"_explorer": learned.explorer, "hold_ids": learned.hold_ids}
        self._install(learned.fit, learned.partition, **more)
