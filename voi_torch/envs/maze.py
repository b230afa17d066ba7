"""Slippery grid worlds: four rooms and random mazes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from voi_torch.envs.tabular import Outcome, TabularEnv
from voi_torch.mdp.tabular import TabularMDP

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


def grid_moves(walls: np.ndarray) -> np.ndarray:
    """Return where each move leads from each free cell, ``[n, 4]``. Cells are numbered by rows."""
    states = {(row, column): i for i, (row, column) in enumerate(np.argwhere(~walls).tolist())}
    return np.array(
        [
            [states.get((row + down, column + right), state) for down, right in _MOVES]
            for (row, column), state in states.items()
        ]
    )


class GridWorld(TabularEnv):
    """Walk from the first free cell to the last, which pays 1 and ends the episode.

    Observations number the free cells row by row. Actions are up, right, down and left.

    Args:
        walls: ``[rows, columns]``, true where there is a wall.
        slip: The probability that a random action replaces the chosen one.
        random_start: Start in any free cell but the goal.

    Attributes:
        cells: The row and column of each observation, ``[n, 2]``.
        P: The outcomes of each state and action, as in Gymnasium's toy-text environments.
    """

    def __init__(self, walls: ArrayLike, slip: float = 0.2, random_start: bool = False) -> None:
        self.walls = np.array(walls, dtype=bool)
        self.cells = np.argwhere(~self.walls)
        if self.walls.ndim != 2 or len(self.cells) < 2:
            raise ValueError("walls must be a two-dimensional array with two free cells or more.")
        if not 0 <= slip <= 1:
            raise ValueError(f"slip is a probability, from 0 to 1, but is {slip}.")
        goal = len(self.cells) - 1
        self.P: dict[int, dict[int, list[Outcome]]] = {}
        for state, targets in enumerate(grid_moves(self.walls).tolist()):
            self.P[state] = {
                action: [
                    (slip / 4 + (1 - slip) * (move == action), to, float(to == goal), to == goal)
                    for move, to in enumerate(targets)
                ]
                for action in range(4)
            }
        self.P[goal] = {action: [(1.0, goal, 0.0, True)] for action in range(4)}
        starts = np.arange(goal + 1) < (goal if random_start else 1)
        self.initial_state_distrib = starts / starts.sum()
        super().__init__(TabularMDP.from_env(self))

    def _outcomes(self, state: int, action: int) -> list[Outcome]:
        return self.P[state][action]


class FourRooms(GridWorld):
    """The four rooms of Sutton, Precup and Singh (1999): 104 cells, from corner to corner."""

    def __init__(self, slip: float = 0.2, random_start: bool = False) -> None:
        walls = np.zeros((11, 11), dtype=bool)
        walls[:, 5] = walls[5, :5] = walls[6, 6:] = True
        walls[2, 5] = walls[9, 5] = walls[5, 1] = walls[6, 8] = False
        super().__init__(walls, slip, random_start)


class Maze(GridWorld):
    """A square with random walls that leave all free cells, and two far corners, connected.

    Args:
        size: Cells along a side.
        wall_share: The share of cells that are walls, if that many can be placed.
        layout_seed: Draws the walls. The seed of ``reset`` draws only the episodes.
    """

    def __init__(
        self,
        size: int = 6,
        wall_share: float = 0.25,
        slip: float = 0.2,
        random_start: bool = False,
        layout_seed: int = 0,
    ) -> None:
        if size < 2 or not 0 <= wall_share < 1:
            raise ValueError(
                f"A maze needs size >= 2 and 0 <= wall_share < 1, not {size=} and {wall_share=}."
            )
        walls = np.zeros((size, size), dtype=bool)
        for cell in np.random.default_rng(layout_seed).permutation(np.arange(1, size * size - 1)):
            if walls.sum() >= round(wall_share * walls.size):
                break
            walls.flat[cell] = True
            walls.flat[cell] = ndimage.label(~walls)[1] == 1
        super().__init__(walls, slip, random_start)

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return the arguments of a maze whose size and share of walls are random too."""
        rng = np.random.default_rng([seed, 1])
        size, wall_share = int(rng.integers(5, 9)), float(rng.uniform(0.15, 0.3))
        return {"size": size, "wall_share": wall_share, "layout_seed": seed}
