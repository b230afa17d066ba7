"""What the groups are, for a person to read."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from voi_torch.abstraction.examples import Examples
from voi_torch.abstraction.partition import Partition
from voi_torch.encoders import MultiDiscreteEncoder
from voi_torch.mdp.experience import Experience


class Group(NamedTuple):
    """One id: its share of the visits, its action and value in the reduced MDP, and its states."""

    group: int
    share: float
    action: int
    value: float
    size: int


class Groups(list[Group]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = (
            f"{x.group:>5}  {x.share:>6.1%}  {x.action:>6}  {x.value:>10.4g}  {x.size:>7}"
            for x in self
        )
        return "\n".join(["group   share  action       value     size", *rows])


class Members(NamedTuple):
    """The ground states of one id, most visited first.

    Attributes:
        visits: How often each was left.
        examples: An observation of each, by state, as far as those were kept.
    """

    states: Tensor
    visits: Tensor
    examples: dict[int, Any]


def known_states(
    states: np.ndarray, experience: Experience, partition: Partition
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the states that were seen or given an id, their ids and their visits."""
    known = np.union1d(states, partition.states)
    visits = np.bincount(known.searchsorted(states), experience.visits, len(known))
    return known, partition.ids_of(known), visits


def describe(ids: np.ndarray, visits: np.ndarray, q_values: np.ndarray) -> Groups:
    sizes, shares = np.bincount(ids), np.bincount(ids, visits) / (visits.sum() or 1)
    return Groups(
        Group(
            i, float(shares[i]), int(q_values[i].argmax()), float(q_values[i].max()), int(sizes[i])
        )
        for i in np.flatnonzero(sizes).tolist()
    )


def examples_of(states: np.ndarray, encoder: Any, kept: Examples) -> dict[int, Any]:
    """Return an observation of each state that has one. A numbered state is its own example."""
    examples = {state: kept[state] for state in states.tolist() if state in kept}
    if encoder is not None and not isinstance(encoder, MultiDiscreteEncoder):
        return examples
    decoded = states if encoder is None else encoder.decode(states)
    observations = decoded.tolist() if decoded.ndim == 1 else decoded
    return dict(zip(states.tolist(), observations, strict=True)) | examples
