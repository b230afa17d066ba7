"""The model behind a refit: experience, decoded where the data support that, and solved."""

import copy
import random
from functools import cached_property

import numpy as np

from voi_torch.abstraction.decoding import Decoding
from voi_torch.exploration.actor import Table
from voi_torch.exploration.explorer import Explorer
from voi_torch.exploration.trial import Trial
from voi_torch.mdp.experience import Experience, RewardScale, find, number_distinct
from voi_torch.mdp.legality import Legal
from voi_torch.mdp.planning import Plan

#: A state explores with its class if the class has this much of its posterior.
_SURE = 0.9
_CELLS_AT_ONCE = 2**20


class Model:
    """A planner's view of ``experience``, whose rows are the ground ``states``.

    Args:
        scale: The units of the experience's rewards, and so of all values here.
        decoding: The classes to pool the states by, if any.
        kinds: States of different kinds, ``[n]``, are not pooled.
        values: Earlier values to start planning from, ``[n]``.
        cells: The states are cells of a continuous space. They hide slow drifts, so plans in them
            keep a margin.

    Attributes:
        units: The row of ``pooled`` for each state, ``[n]``: its class, or else itself.
        pooled: The experience that is planned in.
    """

    def __init__(
        self,
        states: np.ndarray,
        experience: Experience,
        scale: RewardScale,
        discount: float,
        decoding: Decoding | None = None,
        kinds: np.ndarray | int = 0,
        values: np.ndarray | None = None,
        cells: bool = False,
    ) -> None:
        self.states, self.experience, self.scale = states, experience, scale
        self.discount, self.decoding, self._start = discount, decoding, values
        self.cells = cells
        self.units, self.pooled = np.arange(len(states)), experience
        if decoding is not None:
            if experience.legal is not None:
                kinds = experience.legal.kinds + len(states) * kinds
            # Decoding knows nothing of the states in which episodes only end.
            keys = np.where(experience.ends, 0, 1 + decoding.classes + decoding.n_classes * kinds)
            used, self.units = number_distinct(keys, int(keys.max()) + 1)
            self.pooled = experience.pooled(self.units, len(used))

    def restarted(self, values: np.ndarray) -> Model:
        """Return this model as if it were built anew, to plan from ``values``."""
        twin = copy.copy(self)
        twin._start = values
        for name in ("plan", "_returns"):
            vars(twin).pop(name, None)
        return twin

    def unit_means(self, table: np.ndarray) -> np.ndarray:
        """Return the mean of each unit's states, for ``[n]`` or ``[n, d]``."""
        if table.ndim == 2:
            return np.column_stack([self.unit_means(column) for column in table.T])
        return np.bincount(self.units, table) / np.bincount(self.units)

    @cached_property
    def plan(self) -> Plan:
        start = None if self._start is None else self.unit_means(self._start)
        return Plan(self.pooled, self.discount, start, margin=self.cells)

    @cached_property
    def candidates(self) -> np.ndarray:
        """Each decoded state's unit, then a unit of each class that it might belong to instead."""
        assert self.decoding is not None
        members, ordinary = np.zeros(self.decoding.n_classes, np.int64), ~self.experience.ends
        members[self.decoding.classes[ordinary]] = self.units[ordinary]
        runners_up: np.ndarray = members[self.decoding.candidates[:, 1:]]
        others = np.where(ordinary[:, None], runners_up, 0)
        return np.column_stack([self.units, others])

    def q_values(self, places: np.ndarray) -> np.ndarray:
        """Return the action values of the states at these places, ``[..., A]``."""
        if self.decoding is None:
            return self.plan.choices.rows(self.plan.q_values, places)
        return self._corrected(self._returns, places)

    def _corrected(self, returns: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Let states' own ``returns`` correct their classes, for as far as those fail them."""
        assert self.decoding is not None
        e, plan, strength = self.experience, self.plan, max(self.decoding.strength, 4.0)
        classes = plan.choices.rows(plan.q_values, self.candidates[places])
        pooled = np.einsum("...k,...ka->...a", self.decoding.chances[places], classes)
        own, tries = (e.choices.rows(table, places) for table in (returns, e.tries))
        return (own + strength * pooled) / (tries + strength)

    @cached_property
    def _returns(self) -> np.ndarray:
        """The total over each pair's steps of the reward and the value that followed, ``[P]``."""
        e = self.experience
        returns = np.zeros(len(e.choices))
        assert self.decoding is not None
        values = (self.decoding.chances * self.plan.values[self.candidates]).sum(axis=1)
        for backup in range(3):
            if backup:
                rows = (self._corrected(returns, places) for places in self._chunks())
                values = np.concatenate([q.max(axis=1) for q in rows])
            future = self.discount * e.weights * ~e.ended * values.take(e.successors)
            returns = e.per_pair(e.sums[1] + future)
        return returns

    def _chunks(self) -> list[np.ndarray]:
        n_chunks = 1 + len(self.states) * self.experience.n_actions // _CELLS_AT_ONCE
        return np.array_split(np.arange(len(self.states)), n_chunks)

    @cached_property
    def known(self) -> np.ndarray:
        """Whether each state, or another of its class, has been left, ``[n]``."""
        return self.pooled.visits[self.units] > 0

    @property
    def typical_q_values(self) -> np.ndarray:
        """The action values of an unseen state, which is most like those seen least, ``[A]``."""
        rarity = self.known * self.experience.rarity
        return sum(rarity[some] @ self.q_values(some) for some in self._chunks()) / rarity.sum()

    def q_values_of(self, states: np.ndarray, legal: Legal | None = None) -> np.ndarray:
        """Return the action values of any ground states, ``[..., A]``, in the rewards' units.

        Args:
            legal: The legal actions of the flattened ``states``. No other is then the best.
        """
        q = np.zeros((*states.shape, self.experience.n_actions))
        if len(self.states):
            places, found = find(self.states, states)
            found &= self.known[places]
            q = self.q_values(places)
            if not found.all():
                q = np.where(found[..., None], q, self.typical_q_values)
        if legal is not None:
            allowed = legal.rows().reshape(q.shape)
            best = np.where(allowed, q, -np.inf).max(axis=-1, keepdims=True)
            q = np.where(allowed | (q < best), q, best - 1e-3)
        return self.scale.to_values(q, self.discount)

    def explorer(self, seed: int, rewarded: bool) -> Explorer:
        """Return an optimistic planner. States whose class is in doubt explore on their own."""
        units, pooled, scale = self.units, self.pooled, self.scale
        if self.decoding is not None:
            own = np.arange(len(self.states)) + pooled.n_states
            keys = np.where(self.decoding.chances[:, 0] < _SURE, own, units)
            used, units = number_distinct(keys, int(keys.max()) + 1)
            pooled = self.experience.pooled(units, len(used))
        if not rewarded:
            scale = RewardScale.ignoring()
            pooled = pooled.rescaled(scale)
        rows = np.column_stack([self.states, units])
        explorer = Explorer.planned(rows, pooled, scale, self.discount, seed, self.cells)
        if self.decoding is not None:
            explorer.patience = np.inf  # A new plan needs a new decoding, which waits for a refit.
        return explorer

    def trial(self, seed: int) -> Trial:
        """Return an actor that plays the plan, and checks its values."""
        plan, prior = self.plan, self.typical_q_values
        q = plan.q_values
        if self.cells:  # Their plan is checked against the best that any plan could do.
            q = q - plan.values[plan.choices.states] + plan.ceiling
            prior = prior - prior.max() + plan.ceiling
        rows = np.column_stack([self.states, self.units])[self.known]
        return Trial(
            Table.of(rows, self.pooled, q, prior), self.discount, self.scale, random.Random(seed)
        )
