"""The model behind a refit: experience, decoded where the data support that, and solved."""

import copy
from functools import cached_property

import numpy as np

from voi_torch.mdp.decoding import Decoding
from voi_torch.mdp.experience import Experience, find, number_distinct
from voi_torch.mdp.explorer import Explorer
from voi_torch.mdp.planning import Plan
from voi_torch.mdp.tabular import TabularMDP

_SURE = 0.9
_MISLEADING = 0.01


class Model:
    """A planner's view of ``experience``, whose rows are the ground ``states``.

    Args:
        decoding: The classes to pool the states by, if any.
        values: Earlier values to start planning from, ``[n]``.

    Attributes:
        units: The row of ``pooled`` for each state, ``[n]``.
        pooled: The experience that is planned in.
    """

    def __init__(
        self,
        states: np.ndarray,
        experience: Experience,
        discount: float,
        decoding: Decoding | None = None,
        values: np.ndarray | None = None,
    ) -> None:
        self.states, self.experience, self.discount = states, experience, discount
        self.decoding, self.decoded, self._start = decoding, decoding is not None, values
        self.units, self.pooled = np.arange(len(states)), experience
        if decoding is not None:
            self._pool(decoding.classes)

    def restarted(self, values: np.ndarray) -> "Model":
        """Return this model as if it were built anew, to plan from ``values``."""
        twin = copy.copy(self)
        twin._start = values
        for name in ("plan", "q_values"):
            vars(twin).pop(name, None)
        return twin

    def separate(self, kinds: np.ndarray) -> None:
        """Never pool states of different ``kinds``, ``[n]``. Call this before planning."""
        self._pool(self.units * (kinds.max() + 1) + kinds)

    def _pool(self, keys: np.ndarray) -> None:
        used, self.units = number_distinct(keys, int(keys.max()) + 1)
        self.pooled = self.experience.pooled(self.units, len(used))

    @cached_property
    def plan(self) -> Plan:
        start = self._start
        if start is not None and self.decoded:
            start = np.bincount(self.units, start) / np.bincount(self.units)
        return Plan(self.pooled, self.discount, start)

    @cached_property
    def candidates(self) -> np.ndarray:
        """Each decoded state's unit, then a unit of each class that it might belong to instead."""
        assert self.decoding is not None
        members = np.empty(self.decoding.n_classes, dtype=np.int64)
        members[self.decoding.classes] = self.units
        return np.column_stack([self.units, members[self.decoding.candidates[:, 1:]]])

    @cached_property
    def q_values(self) -> np.ndarray:
        """The action values of the states, ``[n, A]``."""
        if self.decoding is None:
            return self.plan.q_values
        e, chances = self.experience, self.decoding.chances
        pooled = np.einsum("nk,nka->na", chances, self.plan.q_values[self.candidates])
        # A state's own steps correct its class for as far as the class fails to explain them.
        q, strength = pooled, max(self.decoding.strength, 4.0)
        for _ in range(3):
            future = self.discount * e.weights * ~e.ended * q.max(axis=1).take(e.successors)
            q = (e.per_pair(e.sums[1] + future) + strength * pooled) / (e.tries + strength)
        return q

    @cached_property
    def known(self) -> np.ndarray:
        """Whether each state, or another of its class, has been left, ``[n]``."""
        return self.pooled.visits[self.units] > 0

    @cached_property
    def rarity(self) -> np.ndarray:
        """How much each known state has to say about those not yet seen, ``[n]``."""
        return self.known * (self.experience.visits + 1) ** -2.0

    @property
    def typical_q_values(self) -> np.ndarray:
        """The action values of an unseen state, ``[A]``."""
        return self.rarity @ self.q_values / self.rarity.sum()

    def q_values_of(self, states: np.ndarray) -> np.ndarray:
        """Return the action values of any ground states, ``[..., A]``."""
        if not len(self.states):
            return np.zeros((*states.shape, self.experience.n_actions))
        places, found = find(self.states, states)
        found &= self.known[places]
        return np.where(found[..., None], self.q_values[places], self.typical_q_values)

    def loss(self, policy: np.ndarray) -> float:
        """Return the share of the stake that a policy ``[n]`` over the states gives away.

        If they are decoded, that includes what is lost in observations that were put in the wrong
        class, and in those not yet seen, which are as frequent as those seen once.
        """
        if self.decoding is None:
            return self.plan.loss(policy)
        visits, shape = self.experience.visits, self.pooled.tries.shape
        pairs = self.candidates * shape[1] + policy[:, None]
        weights = self.decoding.chances * (visits[:, None] + 1e-9)
        shares = np.bincount(pairs.ravel(), weights.ravel(), shape[0] * shape[1]).reshape(shape)
        totals = shares.sum(axis=1).clip(min=1e-300)
        unseen = (np.bincount(self.units, visits * (visits < 1.5)) / totals).clip(max=1)
        shares = shares * ((1 - unseen) / totals)[:, None]
        shares[:, self.typical_q_values.argmax()] += unseen
        return self.plan.loss(shares)

    def reduced(self, labels: np.ndarray, n_groups: int, actions: np.ndarray | None) -> TabularMDP:
        """Return the MDP over groups of states.

        Args:
            actions: The action that each group stands for, or -1. States then weigh as much as an
                agent that follows the plan visits them. With ``None``, every step counts the same.
        """
        if actions is None:
            return self.experience.pooled(labels, n_groups).to_mdp(self.discount)
        scale = self.pooled.evened(self.plan.occupancy)[self.units]
        mdp = self.experience.pooled(labels, n_groups, scale).to_mdp(self.discount)
        if actions[labels].min() < 0:
            return mdp
        policy, actions = mdp.solve(self.discount).policy.cpu().numpy(), actions.clip(min=0)
        if self.loss(policy[labels]) <= self.loss(actions[labels]) + _MISLEADING:
            return mdp
        # Pooling has made up a shortcut: a step into a group reaches its best states as easily as
        # its nearest. Such actions are charged what they seem to gain, and a little more.
        values, rewards = mdp.evaluate(actions, self.discount).numpy(), mdp.rewards.numpy()
        gains = rewards + self.discount * (mdp.matrix @ values).reshape(rewards.shape)
        gains += 1e-3 * self.plan.stake - values[:, None]
        gains[np.arange(n_groups), actions] = 0
        used = np.bincount(labels, minlength=n_groups) > 0
        rewards = rewards - gains.clip(min=0) * used[:, None]
        return TabularMDP.trusted(mdp.matrix, rewards, initial=mdp.initial.numpy())

    def explorer(self, seed: int, curious: bool) -> Explorer:
        """Return an optimistic planner. States whose class is in doubt explore on their own."""
        blank = Explorer.blank(self.experience.n_actions, self.discount, seed, curious)
        if self.decoding is None:
            return blank.planned(self.states, self.experience)
        own = np.arange(len(self.states)) + self.pooled.n_states
        keys = np.where(self.decoding.chances[:, 0] < _SURE, own, self.units)
        used, units = number_distinct(keys, int(keys.max()) + 1)
        return blank.planned(self.states, self.experience.pooled(units, len(used)), units)
