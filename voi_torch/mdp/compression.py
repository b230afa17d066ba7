"""Compression: grouping different states that call for the same decision.

Every group stands for one action, the best of all its states. That alone makes the optimal policy
expressible, and it is what agents learn soonest. Groups are then split by value, but only for as
long as the reduced model would otherwise choose wrongly.
"""

import numpy as np
import torch

from voi_torch.mdp.levels import Level, group_costs, measure, squared_term
from voi_torch.mdp.planning import Plan
from voi_torch.solver import Problem, propose_splits

FEATURE_TOLERANCE = 0.01
_VALUE_WEIGHT = 3.0
#: The loss, as a share of the tolerance, that a further group must save.
_GROUP_PRICE = 0.25
#: Up to this many groups, and entries times groups, each split is tried before one is chosen.
_FEW_GROUPS, _SMALL_WORK = 10, 300_000


def choose_actions(
    plan: Plan, max_groups: int, preferred: np.ndarray | None, tie: float
) -> np.ndarray:
    """Return a best action for each state, using at most ``max_groups`` different ones.

    Among actions within ``tie`` of the best, the ``preferred`` one wins, and then the one that
    suits the most states.
    """
    weights, regrets = plan.occupancy, plan.values[:, None] - plan.q_values
    regrets[weights == 0] = 0
    if plan.experience.n_actions > max_groups:
        allowed, least = np.zeros(regrets.shape[1], dtype=bool), np.full((len(weights), 1), np.inf)
        for _ in range(max_groups):
            action = np.where(allowed, np.inf, weights @ np.minimum(regrets, least)).argmin()
            allowed[action], least = True, np.minimum(least, regrets[:, [action]])
        regrets = np.where(allowed, regrets - least, np.inf)
    suits = regrets <= tie
    actions = (suits * (1 + weights @ suits)).argmax(axis=1)
    if preferred is None:
        return actions
    kept = (preferred >= 0) & suits[np.arange(len(suits)), preferred] & (weights > 0)
    return np.where(kept, preferred, actions)


class Compressor:
    """Describes a solved model to the solver, and judges partitions by the return they lose.

    Args:
        features: The user's features of the model's states, ``[n, d]``.
        preferred: The action that each state's present group stands for, or -1, ``[n]``.
        strict: Count time spent on another action than the plan's as loss too. A model over
            cells understates small differences, which add up over an episode.
    """

    def __init__(
        self,
        plan: Plan,
        max_groups: int,
        tolerance: float,
        features: np.ndarray | None = None,
        preferred: np.ndarray | None = None,
        strict: bool = False,
    ) -> None:
        self.plan, self.max_groups, self.tolerance = plan, max_groups, tolerance
        self.weights, self._strict = plan.occupancy, strict
        tie = 0.0 if strict else 1e-4 * plan.stake
        self.actions = choose_actions(plan, max_groups, preferred, tie)
        self._scale = plan.experience.evened(self.weights)
        weights, values = torch.from_numpy(self.weights), plan.values
        columns = np.zeros((len(values), plan.experience.n_actions + 1))
        columns[np.arange(len(values)), self.actions] = 0.5**0.5
        spread = max(np.ptp(values[self.weights > 0]), 1e-3 * plan.stake, 1e-300)
        columns[:, -1] = _VALUE_WEIGHT * (values - values.min()) / spread
        terms = [squared_term(columns, self.weights)]
        self._user = None
        if features is not None:
            terms.append(squared_term(features, self.weights))
            self._user = Problem(weights, terms[1:])
        self.problem = Problem(weights, terms)

    def reduced(self, labels: np.ndarray) -> Plan:
        """Solve the model that an agent who sees only the groups would learn."""
        pooled = self.plan.experience.pooled(labels, int(labels.max()) + 1, self._scale)
        return Plan(pooled, self.plan.discount)

    def _loss(self, labels: np.ndarray) -> float:
        plan, policy = self.plan, self.reduced(labels).policy[labels]
        return max(plan.loss(policy), float(self.weights @ (policy != self.actions)) * self._strict)

    def judge(self, labels: np.ndarray) -> Level:
        level, n_actions = measure(self.problem, labels), self.plan.experience.n_actions
        pairs = level.labels * n_actions + self.actions
        votes = np.bincount(pairs, self.weights, level.n_groups * n_actions).reshape(-1, n_actions)
        blur = 0.0 if self._user is None else measure(self._user, labels).distortion
        return level._replace(actions=votes.argmax(1), loss=self._loss(level.labels), blur=blur)

    def cost(self, level: Level) -> float:
        """Return a partition's loss, and its blur and groups priced as loss, in tolerances."""
        faults = max(level.loss / self.tolerance, 1) + max(level.blur / FEATURE_TOLERANCE, 1)
        return faults + _GROUP_PRICE * level.n_groups

    def passes(self, level: Level) -> bool:
        return level.loss <= self.tolerance and level.blur <= FEATURE_TOLERANCE

    def place(self, labels: np.ndarray, group_actions: np.ndarray) -> np.ndarray:
        """Put the states labelled -1 in the nearest group of their action, or else in a new one."""
        labels, m = labels.copy(), len(group_actions)
        if (new := (labels < 0) & (self.weights > 0)).any():
            costs = group_costs(self.problem, labels, m)[new]
            suiting = np.where(group_actions == self.actions[new, None], costs, np.inf)
            placed = np.where(suiting.min(1) < np.inf, suiting.argmin(1), m + self.actions[new])
            if len(np.unique(np.concatenate([placed, labels[labels >= 0]]))) > self.max_groups:
                placed = costs.argmin(1)
            labels[new] = placed
        return np.where(self.weights > 0, labels, labels[self.weights.argmax()])

    def split(self, level: Level, seed: int) -> Level | None:
        """Return a finer partition, or ``None`` if there is none to be had."""
        labels, m = level.labels, level.n_groups
        splits = propose_splits(self.problem, torch.from_numpy(labels)[None], m, seed, n_steps=3)
        side, gains = splits.side[0].numpy(), splits.gain[0].numpy()
        order = (-gains).argsort()[: (gains > 1e-12).sum()]
        if m >= self.max_groups or not len(order):
            return None
        chosen = order[: min(-(-m // 5), self.max_groups - m)]
        small = m <= _FEW_GROUPS and m * len(self.plan.experience.pairs) <= _SMALL_WORK
        leaving = side & np.isin(labels, chosen)
        if small and level.blur <= FEATURE_TOLERANCE and level.loss > self.tolerance:
            cuts = [cut for group in order for cut in self._cuts(labels == group, side)]
            losses = np.array([self._loss(np.where(cut, m, labels)) for cut in cuts])
            if losses.min() < 0.8 * level.loss:
                leaving = cuts[losses.clip(min=self.tolerance).argmin()]
        return self.judge(labels + m * leaving)

    def _cuts(self, members: np.ndarray, side: np.ndarray) -> list[np.ndarray]:
        """Return ways to cut a group: the solver's, and off its highest or its lowest values."""
        values, cuts = self.plan.values, [members & side]
        low, high = np.quantile(
            values[members], [0.15, 0.85], weights=self.weights[members], method="inverted_cdf"
        )
        for cut in (members & (values > high), members & (values < low)):
            if self.weights[cut].any() and not any(
                np.array_equal(cut, x) for x in (cuts[0], members & ~side)
            ):
                cuts.append(cut)
        return cuts

    def search(self, seed: int, most: int) -> list[Level]:
        """Return ever finer partitions, until one passes, has ``most`` groups, or cannot pay."""
        known = self.weights > 0
        path = [self.judge(np.where(known, self.actions, self.actions[self.weights.argmax()]))]
        while not self.passes(path[-1]) and path[-1].n_groups < most:
            if 2 + _GROUP_PRICE * (path[-1].n_groups + 1) >= min(map(self.cost, path)):
                break
            if (finer := self.split(path[-1], seed)) is None:
                break
            path.append(finer)
        return path
