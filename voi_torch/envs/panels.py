"""Images in which the agent steers one walker, and copies beside it move at random."""

from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.ndimage import gaussian_filter1d

from voi_torch.chains.states import read_count
from voi_torch.envs.maze import grid_moves
from voi_torch.envs.observed import Observed, unbounded
from voi_torch.envs.tabular import TabularEnv
from voi_torch.mdp.tabular import TabularMDP


class _Panels(Observed):
    """The agent's walker comes first. ``moves`` holds the successors, ``[n, A]``."""

    def __init__(
        self, hidden: TabularEnv, moves: np.ndarray, n_others: int, space: spaces.Box
    ) -> None:
        super().__init__(hidden, space)
        self._moves, self._others = moves, np.zeros(read_count(n_others, "The copies"), dtype=int)

    def _walkers(self, state: int, first: bool) -> np.ndarray:
        n, n_actions = self._moves.shape
        draws = self.np_random.integers(n if first else n_actions, size=len(self._others))
        self._others = draws if first else self._moves[self._others, draws]
        return np.append(state, self._others)


class _Board(_Panels):
    """Deterministic moves between ``cells``, and no reward. A wall is 0, a floor 1, a walker 9."""

    def __init__(
        self, size: int, cells: np.ndarray, moves: np.ndarray, n_copies: int, initial: Any = None
    ) -> None:
        mdp = TabularMDP(np.eye(len(moves))[moves], np.zeros(moves.shape), initial=initial)
        space = spaces.Box(0, 9, (size, size * n_copies), np.float32)
        super().__init__(TabularEnv(mdp), moves, n_copies - 1, space)
        self.cells, self._board = cells, np.zeros((size, n_copies, size))
        self._board[cells[:, 0], :, cells[:, 1]] = 1

    def _show(self, state: int, first: bool) -> np.ndarray:
        rows, columns = self.cells[self._walkers(state, first)].T
        image = self._board.copy()
        image[rows, np.arange(len(rows)), columns] = 9
        return image.reshape(len(image), -1)


class NineMazes(_Board):
    """Copies of a four-room maze (Lamb et al., 2022).

    Args:
        size: Pixels along a maze's side, with its outer walls.
        doors: The places of the doors in the walls to the north, south, west and east.
    """

    def __init__(
        self, size: int = 11, doors: tuple[int, ...] = (2, 8, 2, 8), n_copies: int = 9
    ) -> None:
        walls, middle = np.ones((size, size), dtype=bool), size // 2
        walls[1:-1, 1:-1] = False
        walls[middle] = walls[:, middle] = True
        walls[doors[:2], middle] = walls[middle, doors[2:]] = False
        super().__init__(size, np.argwhere(~walls), grid_moves(walls), n_copies)

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return arguments with a random size, doors and number of copies."""
        rng = np.random.default_rng([seed, 1])
        size = int(rng.integers(9, 12))
        doors = rng.integers([1, size // 2 + 1] * 2, [size // 2, size - 1] * 2).tolist()
        return {"size": size, "doors": tuple(doors), "n_copies": int(rng.integers(7, 11))}


class PeriodicTrack(_Board):
    """Copies of a track round the border of a square (Levine, Stone and Zhang, 2024).

    Every step advances by one place. At place ``5 * i``, action 1 first jumps to ``5 * jumps[i]``.
    All walkers start at multiples of 5, and so keep time with each other.
    """

    def __init__(
        self, jumps: tuple[int, ...] = (6, 5, 0, 1, 6, 3, 4, 3), n_copies: int = 9
    ) -> None:
        places, side = np.arange(n := 5 * len(jumps)), -(-n // 4)
        moves = np.column_stack([places, places])
        moves[::5, 1] = 5 * np.array(jumps)
        along, edge = places % side, places // side
        rows = np.choose(edge, [0, along, side, side - along])
        columns = np.choose(edge, [along, side, side - along, 0])
        cells, starts = np.column_stack([rows, columns]), (places % 5 == 0) / len(jumps)
        super().__init__(side + 1, cells, (moves + 1) % n, n_copies, starts)

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return arguments with a random length, jumps and number of copies."""
        rng = np.random.default_rng([seed, 1])
        n = int(rng.integers(6, 10))
        jumps = (np.arange(n) + rng.integers(1, n, size=n)) % n
        return {"jumps": tuple(jumps.tolist()), "n_copies": int(rng.integers(7, 11))}

    def _walkers(self, state: int, first: bool) -> np.ndarray:
        walkers = super()._walkers(state, first)
        if first:
            walkers[1:] = self._others = self._others // 5 * 5
        return walkers


class VisualGrid(_Panels):
    """An open grid, drawn with jitter, blur and noise (Allen et al., 2021).

    Episodes start anywhere, each step costs 1, and entering the goal ends the episode.

    Args:
        size: Cells along a side. Each is 3 pixels wide.
        distractors: Add three panels of random walkers, and let moves slip with chance 0.2.
        rgb: Draw 64 × 64 colour pixels in place of the panels: a red square on a noisy floor,
            with the three walkers as green and blue squares on the same grid.
        layout_seed: Draws the goal.
    """

    def __init__(
        self, size: int = 6, distractors: bool = False, rgb: bool = False, layout_seed: int = 0
    ) -> None:
        moves = grid_moves(np.zeros((size, size), dtype=bool))
        self.size, self._rgb, n = size, rgb, size * size
        self.goal = int(np.random.default_rng(layout_seed).integers(n))
        steps, slip = np.eye(n)[moves], 0.2 * distractors
        steps = (1 - slip) * steps + slip * steps.mean(axis=1, keepdims=True)
        others = np.arange(n) != self.goal
        mdp = TabularMDP(
            steps * others, -np.ones((n, 4)), steps[..., self.goal], others / others.sum()
        )
        grey = unbounded(3 * size, 3 * size * (1 + 3 * distractors))
        space = spaces.Box(0, 255, (64, 64, 3), np.uint8) if rgb else grey
        super().__init__(TabularEnv(mdp, self.goal), moves, 3 * distractors, space)
        self._blur = gaussian_filter1d(np.eye(3 * size), 0.6, mode="constant")

    @staticmethod
    def draw_shape(seed: int) -> dict[str, Any]:
        """Return arguments with a random size and goal."""
        return {"size": int(np.random.default_rng([seed, 1]).integers(5, 8)), "layout_seed": seed}

    def _show(self, state: int, first: bool) -> np.ndarray:
        cells = np.column_stack(np.divmod(self._walkers(state, first), self.size))
        centres = self.np_random.normal(cells + 0.5, 0.05)
        if self._rgb:
            image = self.np_random.normal(40, 10, (64, 64, 3))
            for i, (row, column) in enumerate(
                np.rint((centres - 0.3) * 64 / self.size).astype(int)
            ):
                width = round(0.6 * 64 / self.size)
                image[row : row + width, column : column + width, (0, 1, 2, 1)[i]] += 160
            return image.clip(0, 255)
        rows, columns = self._blur[(3 * centres).astype(int).T]
        image = np.einsum("pr,pc->rpc", rows, columns).reshape(3 * self.size, -1)
        return self.np_random.normal(image, 0.01)
