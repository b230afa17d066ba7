"""Acting greedily on a plan's action values, one step at a time and in plain Python."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from voi_torch.mdp.experience import Experience, RewardScale


class Table(NamedTuple):
    """The values of the actions tried. Several states may share a row.

    Attributes:
        rows: Ground states, in order, each beside its row, ``[k, 2]``.
        pairs: The row and the action of each entry, in order, ``[E, 2]``.
        n_untried: How many legal actions each row lacks, ``[R]``.
        prior: The action values of a state that has no row, ``[A]``.
    """

    rows: np.ndarray
    pairs: np.ndarray
    q_values: np.ndarray
    tries: np.ndarray
    n_untried: np.ndarray
    prior: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, e: Experience, q_values: np.ndarray, prior: np.ndarray) -> Self:
        tried = np.flatnonzero(e.tries)
        pairs = np.column_stack([e.choices.states[tried], e.choices.actions[tried]])
        return cls(rows, pairs, q_values[tried], e.tries[tried], e.n_untried, prior)


@dataclass(slots=True)
class Row:
    """One row of a table, once it has been met."""

    number: int
    q_values: dict[int, float]
    tries: dict[int, float]
    n_untried: int


@dataclass
class Actor:
    """Takes the legal action with the highest value. It copies only the rows that it meets.

    Attributes:
        scale: Turns rewards into the table's units.
    """

    table: Table
    discount: float
    scale: RewardScale
    rng: random.Random
    _by_state: dict[int, Row] = field(default_factory=dict, init=False)
    _by_number: dict[int, Row] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        table = self.table
        self.n_actions, self._n_rows = len(table.prior), len(table.n_untried)
        self._states = np.ascontiguousarray(table.rows[:, 0])
        self._bounds = table.pairs[:, 0].searchsorted(np.arange(self._n_rows + 1))
        self._prior = float(table.prior.max())

    def act(self, state: int, legal: list[int] | None = None) -> int:
        """Return an action, which is one of ``legal`` if that is given."""
        row = self._by_state.get(state) or self._row(state)
        q = row.q_values
        if legal is not None:
            q = {action: q[action] for action in legal if action in q}
            row.n_untried = len(legal) - len(q)
        best, untried = max(q.values(), default=-math.inf), self._untried_value(row)
        ties = [action for action, value in q.items() if value == best] if best >= untried else []
        if row.n_untried and untried >= best:
            ties += self._best_untried(row, legal)
        if len(ties) == 1:
            return ties[0]
        return sorted(ties)[int(self.rng.random() * len(ties))]

    def learn(self, state: int, action: int, reward: float, successor: int, ended: bool) -> None:
        """Take note of one step."""
        raise NotImplementedError

    def _untried_value(self, row: Row) -> float:
        raise NotImplementedError

    def _best_untried(self, row: Row, legal: list[int] | None) -> list[int]:
        return [action for action in legal or range(self.n_actions) if action not in row.q_values]

    def _value(self, state: int) -> float:
        row = self._by_state.get(state) or self._row(state)
        return max((self._untried_value(row), *row.q_values.values()))

    def _target(self, reward: float, successor: int, ended: bool) -> float:
        target = (reward - self.scale.offset) / self.scale.unit
        return target if ended else target + self.discount * self._value(successor)

    def _row(self, state: int) -> Row:
        table, at = self.table, self._states.searchsorted(state)
        if at == len(self._states) or self._states[at] != state:
            row, self._n_rows = Row(self._n_rows, {}, {}, self.n_actions), self._n_rows + 1
        elif (number := table.rows.item(at, 1)) in self._by_number:
            row = self._by_number[number]
        else:
            own = slice(self._bounds.item(number), self._bounds.item(number + 1))
            actions = table.pairs[own, 1].tolist()
            q_values = dict(zip(actions, table.q_values[own].tolist(), strict=True))
            tries = dict(zip(actions, table.tries[own].tolist(), strict=True))
            row = Row(number, q_values, tries, table.n_untried.item(number))
        self._by_state[state] = self._by_number[row.number] = row
        return row

    def saved(self) -> dict[str, Any]:
        """Return the arrays that ``load`` reads. They do not depend on which rows were met."""
        table, met = self.table, self._by_number.values()
        states = np.array([(state, row.number) for state, row in self._by_state.items()], np.int64)
        rows = np.unique(np.vstack([table.rows, states.reshape(-1, 2)]), axis=0)
        n_untried = np.pad(table.n_untried, (0, self._n_rows - len(table.n_untried)))
        n_untried[list(self._by_number)] = [row.n_untried for row in met]
        entries = np.column_stack([table.pairs, table.q_values, table.tries])
        entries = entries[~np.isin(table.pairs[:, 0], list(self._by_number))]
        new = [(row.number, a, q, row.tries[a]) for row in met for a, q in row.q_values.items()]
        entries = np.vstack([entries, np.reshape(new, (-1, 4))])
        entries = entries[np.lexsort((entries[:, 1], entries[:, 0]))]
        now = Table(rows, entries[:, :2], entries[:, 2], entries[:, 3], n_untried, table.prior)
        return now._asdict() | {"scale": self.scale, "random": self.rng.getstate()[1]}

    @classmethod
    def load(cls, saved: Mapping[str, Any], discount: float) -> Self:
        table = Table(*(saved[name] for name in Table._fields))
        if not (
            table.rows.shape[1:] == table.pairs.shape[1:] == (2,)
            and len(table.pairs) == len(table.q_values) == len(table.tries)
            and np.all((table.rows[:, 1] >= 0) & (table.rows[:, 1] < len(table.n_untried)))
            and np.all((table.pairs >= 0) & (table.pairs[:, 1:] < len(table.prior)))
        ):
            raise ValueError("The saved explorer is damaged: its entries do not fit together.")
        rng = random.Random(0)
        rng.setstate((rng.getstate()[0], tuple(saved["random"].tolist()), None))
        scale = RewardScale(*saved["scale"].tolist())
        return cls(table, discount, scale, rng, *saved["numbers"].tolist())
