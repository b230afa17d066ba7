"""The online state abstraction."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from voi_torch._runtime import plain_tensors
from voi_torch.abstraction import raw, schedule, watch
from voi_torch.abstraction.aggregator import OnlineAggregator
from voi_torch.abstraction.examples import Examples
from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.inspection import Inspection
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.persistence import Persistence
from voi_torch.abstraction.reduced import best_legal
from voi_torch.abstraction.refit import refit
from voi_torch.abstraction.report import RefitReport, group_chain
from voi_torch.abstraction.settings import Settings
from voi_torch.encoders.batches import column_names, plain_batch
from voi_torch.exploration.explorer import Explorer
from voi_torch.exploration.stopping import Phase
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.legality import legal_actions
from voi_torch.mdp.steps import read_indices, read_lookup, read_steps
from voi_torch.pickling import public


@public("voi_torch")
class StateAbstraction(Inspection, Persistence):
    """Learn online which of the ground states ``0 .. n_states - 1`` an agent may treat as one.

    Feed it steps with :meth:`record` or :meth:`observe`. It refits whenever they have grown by a
    fifth, or less often once refits change nothing, and maps each state to an id below
    :attr:`n_ids`. ``eval()`` freezes it: no counting and no scheduled refits. Before the first
    refit a state's id is its number modulo ``n_ids``. After it, unseen states share spare ids.
    Threads may share it.

    What it learns is kept on the host in int64 and float64, outside the module's buffers.
    ``to`` chooses the device of the fits and of results, and ``half`` the dtype of results.

    Args:
        n_states: The number of ground states, or an upper limit. Memory follows those seen.
        n_actions: The number of actions.
        max_groups: The most groups to use.
        encoder: A module that turns observations into ground states, kept for ``state_dict``.
        objective: ``"control"`` decodes hidden states where the data support that, and groups
            those that share action and value. ``"decode"`` always decodes, and keeps the hidden
            states as the groups if they fit. ``"compress"`` never decodes. ``"dynamics"``
            ignores rewards, and groups states with like futures.
        discount: The discount of the planner.
        tolerance: The share of the gain over a random policy that may be given away by taking
            nearly equal actions as equal.
        lag: For ``"dynamics"``, how many steps ahead the futures lie.
        features: A further squared-error term: ``[n_states, d]``, or a function from an array of
            ``k`` states to ``[k, d]``. A distance of 1 weighs as much as a different decision.
        forgetting: Each new step multiplies the weight of earlier ones by this factor. To
            remember about N steps, pass ``1 - 1 / N``.
        seed: Fixes every random choice.

    Attributes:
        aggregator: The :class:`VoIAggregator` whose fits make the groups.
        counts: The :class:`TransitionCounts` of all steps.
        n_ids: ``min(max_groups, n_states)``. Every id is below it.
        hold_ids: While true, refits update the planner but change no state's id.
        auto_refit: While false, only :meth:`refit` refits.
        thorough: Set it before a warm-up whose ids will be held. :attr:`warmed_up` then asks for
            more, since no later refit can mend them.
        warmup_unfinished: Set by a wrapper while its warm-up runs, and saved, so that a checkpoint
            taken then resumes the warm-up.
        given: Whether its groups were loaded, copied or imposed, and not made by this object.
        rank: Set by a ``CountPool``, so that each rank's warm-up plays other episodes.
    """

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
        self.aggregator = OnlineAggregator(self.n_states, self.n_ids)
        self._lock = self.counts.lock
        self._start_afresh(version=0)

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
            if self._actor is not None or steps >= self._next:
                with self._lock:
                    if self._actor is not None:
                        self._teach(state, action, reward, next_state, terminated)
                    if steps >= self._next:
                        self._tend(steps, 0)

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
            least = schedule.least_batch_interval(self._fit.steps, len(batch))
            self._count(batch, 0 if self._actor is not None and not self.warmed_up else least)

    def learn(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any = None,
        truncated: Any = None,
    ) -> None:
        """Fit the encoder to logged steps if it is not fitted yet, count them all, and refit.

        Pass each episode's steps in order. Observations come as a batch, a list, a Series, a
        DataFrame with a row for each, or a TensorDict. Steps are matched by position.
        """
        if self.training:
            columns = (actions, rewards, next_observations, terminated, truncated)
            steps = raw.read_raw_steps(self, observations, *columns)
            raw.learn(self, steps, column_names(observations))

    def restrict(self, states: Any, masks: Any) -> None:
        """Say which actions are legal in a state, or in each of a batch: 1 for those, else 0."""
        if self.training:
            self.counts.restrict(states, masks)

    def keep_examples(self, states: Any, observations: Any) -> None:
        """Keep the observation of a state, or those of an array of states, for :meth:`members`."""
        if type(states) is not int:
            states = read_indices(states, "state", self.n_states)
        if self.training and self._examples.wants(states):
            if not np.ndim(states):
                states, observations = (
                    read_indices([states], "state", self.n_states),
                    [observations],
                )
            with self._lock:
                self._examples.add(states, plain_batch(observations), self.ids_of)

    def _count(self, batch: np.ndarray, least_interval: int) -> None:
        with self._lock:
            steps = self.counts.add_steps(batch)
            if self._actor is not None:
                for state, action, successor, reward, ended, _ in batch.tolist():
                    self._actor.learn(state, action, reward, successor, ended)
            if steps >= self._next:
                self._tend(steps, least_interval)

    def _tend(self, steps: int, least_interval: int) -> None:
        """Look for a change and refit, as far as either is due."""
        if self.auto_refit:
            if steps >= self._fit.watched + least_interval:
                self._watch()
            if steps >= max(self._fit.due, self._fit.steps + least_interval):
                self._refit(scheduled=True)

    def _watch(self) -> None:
        if self.steps >= self._fit.watch_due:
            fit = watch.watch(self.counts, self._fit, self._current_settings().cells)
            returns = self._returns if fit.changed_at == self._fit.changed_at else None
            self._install(fit, self._partition, _actor=self._actor, _returns=returns)

    def _teach(self, *step: Any) -> None:
        assert self._actor is not None
        state, action, reward, successor, ended = (
            x.item() if hasattr(x, "item") else x for x in step
        )
        self._actor.learn(int(state), int(action), reward, int(successor), ended)

    # Looking up

    def id_of(self, state: int) -> int:
        """Return the id of one state."""
        try:
            return self._table[state]
        except KeyError, TypeError:
            if type(state) is not int or not 0 <= state < self.n_states:
                return self.ids_of(state).item()
            spare = self._partition.spare
            return spare.item(state % len(spare))

    def ids_of(self, states: Any) -> np.ndarray:
        """Return the ids of an array of states, as int64 NumPy array of the same shape."""
        return np.asarray(self._partition.ids_of(read_lookup(states, self.n_states)))

    def psi_of(self, states: Any) -> np.ndarray:
        """Return the states' soft assignments as a float32 NumPy array, ``[..., n_ids]``.

        A row sums to 1, and its largest entry is at the state's id.
        """
        return self._partition.psi_of(read_lookup(states, self.n_states))

    def forward(self, states: Any) -> Tensor:
        """Return the states' soft assignments, ``[..., n_ids]``, on their device. Never learns."""
        return self.aggregator(states)

    def assign(self, observations: Any) -> Tensor:
        """Return the soft assignments of raw observations, on this module's device. Never learns.

        A tensor or an array ``[..., *shape]``, or a dict or tuple of them, gives ``[..., n_ids]``.
        """
        return raw.assign(self, observations)

    @property
    def labels(self) -> Tensor:
        """The id of every ground state, ``[n_states]``."""
        return self.aggregator.labels

    @property
    def psi(self) -> Tensor:
        """The soft assignments of every ground state, ``[n_states, n_ids]``."""
        return self.aggregator.psi

    @property
    def theta(self) -> Tensor:
        """Each id's centre in the terms of the last fit, ``[n_ids, columns]``."""
        return self.aggregator.theta

    @property
    def phi(self) -> Tensor:
        """The chain between ids under the actions taken so far, ``[n_ids, n_ids]``."""
        states, experience = self.counts.experience()
        return self.aggregator.tensor(
            group_chain(experience, self._partition.ids_of(states), self.n_ids)
        )

    @property
    def classes(self) -> Tensor:
        """The hidden state decoded for each ground state, or -1 if none, ``[n_states]``."""
        classes = np.full_like(self.aggregator.all_states(), -1)
        classes[self._fit.states[: len(self._fit.classes)]] = self._fit.classes
        return self.aggregator.tensor(classes)

    @property
    def n_groups(self) -> int:
        """The number of ids in use. They need not be the lowest ones."""
        if (n_found := getattr(self.encoder, "n_found", None)) is not None:
            return len(np.unique(self.ids_of(np.arange(n_found))))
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
    def changed_at(self) -> int:
        """The step at which a change in the task was last noticed, or 0."""
        return self._fit.changed_at

    @property
    def seed(self) -> int:
        return self._settings.seed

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
        or illegal action is never the best. An unseen state is valued as the rarely seen ones.
        """
        states = self.aggregator.all_states() if states is None else states
        states = read_lookup(states, self.n_states)
        with self._lock, plain_tensors():
            legal = self.counts.masks.of(states.ravel())
            return self.aggregator.tensor(self._current_model().q_values_of(states, legal))

    def policy(self, states: Any = None) -> Tensor:
        """Return the reduced MDP's optimal action in each of ``states``, by default all.

        Where that is not legal in a state, it gives the best one that is.
        """
        states = self.aggregator.all_states() if states is None else states
        states = read_lookup(states, self.n_states)
        with self._lock:
            actions = best_legal(self._reduced_q_values(), self.ids_of(states), states, self.counts)
        return self.aggregator.tensor(actions)

    def explore(self, state: int, mask: Any = None) -> int:
        """Return an action that heads for what is untried or, failing that, for reward.

        Pass the resulting step to :meth:`record`, from which the explorer learns. The action is
        one that ``mask`` allows, which also goes to :meth:`restrict`.
        """
        if type(state) is not int or not 0 <= state < self.n_states:
            state = read_indices(state, "state", self.n_states).item()
        with self._lock:
            if mask is None:
                legal = self.counts.masks.actions(state)
            else:
                legal = legal_actions(mask, self.n_actions)
                self.restrict(state, mask)
            if self._actor is None or (isinstance(self._actor, Explorer) and self._actor.stale):
                with plain_tensors():
                    model, seed = self._current_model(), self._settings.seed_at(self.steps)
                    rewarded = self.objective != "dynamics"
                    self._actor = (
                        model.trial(seed) if self.checking else model.explorer(seed, rewarded)
                    )
            return self._actor.act(state, legal)

    @property
    def warmed_up(self) -> bool:
        """Whether the plan has passed its check in real episodes, or exploring on is futile."""
        return self._fit.phase is Phase.READY

    def explore_on(self) -> None:
        """Take back ``warmed_up``, until the steps have grown by half and a plan passes again."""
        with self._lock:
            fit = replace(self._fit, phase=Phase.EXPLORING, due=self.steps * 3 // 2)
            self._install(fit, self._partition, _returns=None)

    @property
    def checking(self) -> bool:
        """Whether ``explore`` is playing the plan, to check it."""
        return self._fit.phase is Phase.CHECKING

    # Refitting

    @property
    def refit_due(self) -> bool:
        """Whether the schedule asks for a refit."""
        return self.steps >= self._fit.due

    def refit(self) -> RefitReport | None:
        """Refit now, whatever the schedule and the guards say. With no steps, do nothing.

        If it is interrupted, the last partition and all counts remain.
        """
        with self._lock:
            self._watch()
            return self._refit(scheduled=False) if self.steps else None

    def _refit(self, scheduled: bool) -> RefitReport:
        hold = self.hold_ids or (
            scheduled and not all(ask() for ask in list(self._guards.values()))
        )
        settings = self._current_settings()
        with plain_tensors():
            model, fit, partition, report = refit(
                self.aggregator, self.counts, settings, self._fit, self._actor, hold, self.thorough
            )
        # Plan on as a run that was loaded at this point would.
        model = model.restarted(model.scale.from_values(fit.values, self.discount))
        self._install(fit, partition, _model=(self.counts.ledger, self.counts.masks.version, model))
        self._examples.reopen()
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
        with self._lock:
            self._install(
                replace(self._fit, version=self.version + 1, phase=Phase.READY),
                Partition.hard(self.n_states, self.n_ids, labels),
                hold_ids=True,
                warmup_unfinished=False,
                given=True,
                _returns=None,
            )

    def clear(self) -> None:
        """Forget all steps and groups. The encoder, the hooks and ``version`` stay."""
        with self._lock:
            self.counts.clear()
            self._start_afresh(self.version)

    def _start_afresh(self, version: int) -> None:
        partition = Partition.hard(self.n_states, self.n_ids)
        more = {"hold_ids": False, "given": False, "_returns": None, "_examples": Examples()}
        self._install(Fit(version=version), partition, **more)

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
