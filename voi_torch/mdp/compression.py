"""Compression: grouping different states that call for the same decision."""

from typing import NamedTuple

import numpy as np
import torch

from voi_torch.mdp.experience import number_distinct
from voi_torch.mdp.planning import Plan
from voi_torch.solver.problem import Problem
from voi_torch.solver.regroup import propose_splits
from voi_torch.solver.terms import SquaredTerm, Term
from voi_torch.solver.updates import harden, nearest_groups

FEATURE_TOLERANCE = 0.01
_VALUE_WEIGHT = 3.0


class Level(NamedTuple):
    """A partition of a model's states, and how good it is."""

    labels: np.ndarray
    information: float
    distortion: float
    actions: np.ndarray
    """The action that each group stands for, or -1."""
    loss: float = 0.0
    shortfall: float = 0.0
    """At most 1 if the partition is good enough."""

    @property
    def beta(self) -> float:
        """The inverse temperature at which a typical state is still held by its group."""
        return 2 / max(self.distortion, 1e-6)

    @property
    def n_groups(self) -> int:
        return int(self.labels.max()) + 1


def entropy(masses: np.ndarray) -> float:
    shares = masses[masses > 0] / masses.sum()
    return abs(float(shares @ np.log(shares)))


def squared_term(features: np.ndarray, weights: np.ndarray) -> SquaredTerm:
    return SquaredTerm(torch.from_numpy(features - weights @ features))


def measure(problem: Problem, labels: np.ndarray) -> Level:
    """Return a partition with its groups numbered without gaps, and its distortion."""
    used, labels = number_distinct(labels, int(labels.max()) + 1)
    groups = problem.gather(torch.from_numpy(labels)[None], len(used))
    information, actions = entropy(groups.alpha[0].numpy()), np.full(len(used), -1)
    return Level(labels, information, float(problem.distortion(groups)), actions)


def complete(problem: Problem, labels: np.ndarray) -> np.ndarray:
    """Put the states labelled -1 in the nearest group."""
    if not (new := (labels < 0) & (problem.weights[0].numpy() > 0)).any():
        return np.where(labels < 0, labels.max(), labels)
    groups = problem.gather(torch.from_numpy(labels + 1)[None], int(labels.max()) + 2)
    groups.alpha[:, 0] = 0
    labels = np.where(new, nearest_groups(problem, groups)[0].numpy() - 1, labels)
    return np.where(labels < 0, max(labels.max(), 0), labels)


class Compressor:
    """Describes a solved model to the solver, and judges partitions by the return they lose."""

    def __init__(self, plan: Plan, tolerance: float, features: np.ndarray | None = None) -> None:
        self.plan, self.tolerance, self.weights = plan, tolerance, plan.occupancy
        values, known = plan.values, self.weights > 0
        spread = np.sqrt(self.weights @ (values - self.weights @ values) ** 2)
        regrets = values[:, None] - plan.q_values
        slack = max(tolerance * plan.stake * 0.3, 1e-5 * np.abs(values).max(), 1e-300)
        self.suits = (1 - regrets / slack).clip(min=0) * known[:, None]
        scale = _VALUE_WEIGHT / max(min(np.ptp(values[known]), 4 * spread), slack)
        terms: list[Term] = [
            squared_term(np.column_stack([self.suits, scale * values]), self.weights)
        ]
        weights = torch.from_numpy(self.weights)
        self.user = None
        if features is not None:
            terms.append(squared_term(features, self.weights))
            self.user = Problem(weights, terms[1:])
        self.problem = Problem(weights, terms)

    def reduced(self, labels: np.ndarray) -> Plan:
        """Solve the model that an agent who sees only the groups would learn."""
        e, n_groups = self.plan.experience, int(labels.max()) + 1
        pooled = e.pooled(labels, n_groups, e.evened(self.weights))
        start = np.bincount(labels, self.weights * self.plan.values) / pooled_mass(
            labels, self.weights
        )
        return Plan(pooled, self.plan.discount, start)

    def judge(self, labels: np.ndarray) -> Level:
        level = measure(self.problem, labels)
        actions = self.reduced(level.labels).policy
        loss = self.plan.loss(actions[level.labels])
        shortfall = loss / self.tolerance
        if self.user is not None:
            shortfall = max(shortfall, measure(self.user, labels).distortion / FEATURE_TOLERANCE)
        return level._replace(actions=actions, loss=loss, shortfall=shortfall)

    def grow(self, max_groups: int, seed: int) -> list[Level]:
        """Split until a partition is good enough, or no more groups are allowed."""
        path = [self.judge(np.zeros(len(self.weights), dtype=np.int64))]
        while path[-1].shortfall > 1 and (m := path[-1].n_groups) < max_groups:
            labels = torch.from_numpy(path[-1].labels)[None]
            splits = propose_splits(self.problem, labels, m, seed + m, n_steps=3)
            gains = splits.gain[0].numpy()
            chosen = (-gains).argsort().argsort() < min(-(-m // 5), max_groups - m)
            chosen = torch.from_numpy(chosen & (gains > 1e-12))
            labels = harden(self.problem, labels + m * (splits.side & chosen[labels]), 2 * m, 2)
            level = self.judge(labels[0].numpy())
            if level.n_groups <= m:
                break
            path.append(level)
        return path


def pooled_mass(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.bincount(labels, weights).clip(min=1e-300)
