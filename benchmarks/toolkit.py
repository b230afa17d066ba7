"""Time counting, stationary distributions and MDP solving beside deeptime and QuantEcon.

Each time is the whole call, checks included. The peer column is the fastest of the methods tried.
"""

import pickle
import subprocess
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import scipy.sparse as sp
import tyro
from deeptime.markov.tools.analysis import stationary_distribution as deeptime_stationary
from deeptime.markov.tools.estimation import count_matrix

from benchmarks.quantecon_peer import best_time
from voi_torch import chains
from voi_torch.mdp.tabular import TabularMDP

DISCOUNT = 0.99
Call = Callable[[], Any]
type Peers = dict[str, Call | QuantEcon]
type Row = tuple[str, Call, Peers]


class QuantEcon(NamedTuple):
    """A call of a function in ``quantecon_peer``."""

    function: str
    arguments: tuple[Any, ...]

    def time(self, python: Path) -> tuple[float, Any]:
        command = [python, "-m", "benchmarks.quantecon_peer"]
        return pickle.loads(subprocess.check_output(command, input=pickle.dumps(tuple(self))))


def counting(rng: np.random.Generator) -> Iterator[Row]:
    for n in (100, 2000, 100_000):
        path = rng.integers(-15, 16, 10_000_001).cumsum() % n
        yield (
            f"Count 10 million transitions, {n:,} states",
            partial(chains.count_transitions, path),
            {"deeptime": partial(count_matrix, path, 1)},
        )


def stochastic(weights: Any) -> sp.csr_array:
    return sp.csr_array(sp.diags_array(1 / weights.sum(axis=1)) @ weights)


def random_rows(rng: np.random.Generator, n_rows: int, n: int, successors: int) -> sp.csr_array:
    targets = rng.integers(n, size=n_rows * successors, dtype=np.int32)
    sources = np.arange(n_rows, dtype=np.int32).repeat(successors)
    return stochastic(sp.csr_array((rng.random(len(targets)), (sources, targets)), (n_rows, n)))


def lattice_moves(side: int) -> np.ndarray:
    """Return each cell's neighbour in four directions, ``[4, n]``. Edges block."""
    x, y = np.divmod(np.arange(side * side, dtype=np.int32), side)
    steps = ((0, 1), (1, 0), (0, -1), (-1, 0))
    return np.stack(
        [(x + i).clip(0, side - 1) * side + (y + j).clip(0, side - 1) for i, j in steps]
    )


def walk(rng: np.random.Generator, moves: np.ndarray, reversible: bool) -> sp.csr_array:
    n = moves.shape[1]
    sources = np.tile(np.arange(n, dtype=np.int32), len(moves))
    weights = sp.csr_array((rng.uniform(0.9, 1.1, moves.size), (sources, moves.ravel())))
    order = rng.permutation(n)
    return stochastic(weights + weights.T if reversible else weights)[order][:, order]


def stationary(rng: np.random.Generator) -> Iterator[Row]:
    def row(name: str, P: Any, deeptime: Callable[[Any], Any]) -> Row:
        peers: Peers = {"deeptime": partial(deeptime, P)}
        if not sp.issparse(P):
            peers["QuantEcon"] = QuantEcon("stationary", (P,))
        return f"Stationary, {name}", partial(chains.stationary_distribution, P), peers

    for n in (9, 200, 2000):
        P = rng.dirichlet(np.ones(n), n)
        yield row(f"dense {n:,}", P, deeptime=deeptime_stationary)
    P = chains.nearly_decomposable([250] * 8, 0.05)[0].numpy()
    yield row("dense 2,000 in 8 blocks", P, deeptime=deeptime_stationary)
    yield row(
        "1,024 chains of 32",
        rng.dirichlet(np.ones(32), (1024, 32)),
        deeptime=lambda batch: np.stack([deeptime_stationary(P) for P in batch]),
    )
    # QuantEcon makes sparse input dense. deeptime's LU fills in on an expander, and its
    # eigenvector mode crawls on the others, so each case gets the mode that suits it.
    ring = (np.arange(100_000, dtype=np.int32) + np.array([[-1], [0], [1]], np.int32)) % 100_000
    yield row("ring 100,000", walk(rng, ring, True), deeptime=deeptime_stationary)
    by_lu = partial(deeptime_stationary, mode="backward")
    yield row("ring 100,000, not reversible", walk(rng, ring, False), deeptime=by_lu)
    for reversible, name in ((True, "grid 300 × 300"), (False, "grid 300 × 300, not reversible")):
        yield row(name, walk(rng, lattice_moves(300), reversible), deeptime=deeptime_stationary)
    P = random_rows(rng, 100_000, 100_000, 20)
    yield row("expander 100,000", P, deeptime=partial(deeptime_stationary, mode="eigenvector"))


def slippery_maze(rng: np.random.Generator, side: int) -> TabularMDP:
    n, moves = side * side, lattice_moves(side)
    walls = (rng.random(n) < 0.15) & (np.arange(n) < n - side - 2)
    moves = np.where(walls[moves], np.arange(n, dtype=np.int32), moves)
    targets = np.stack([np.roll(moves, turn, axis=0).T for turn in (0, 1, -1)], axis=-1).ravel()
    at_goal = (np.arange(4 * n) >= 4 * (n - 1)).astype(float)
    chances = np.outer(1 - at_goal, [0.8, 0.1, 0.1]).ravel()
    matrix = sp.csr_array((chances, (np.arange(4 * n, dtype=np.int32).repeat(3), targets)))
    return TabularMDP(matrix, at_goal, at_goal)


def mdp_row(name: str, mdp: TabularMDP, epsilon: float = 1e-3) -> Row:
    """QuantEcon's default error bound is 1e-3. Ours is 1e-9 of the largest value."""
    n, n_actions = mdp.n_states, mdp.n_actions
    matrix, rewards, ends = mdp.matrix, mdp.rewards.numpy(), mdp.terminations.numpy()
    if isinstance(matrix, np.ndarray):
        model = (rewards, matrix.reshape(n, n_actions, n), DISCOUNT)
    else:  # QuantEcon has no terminations, so they lead to one more, absorbing state.
        blocks = [[matrix, sp.csr_array(ends.reshape(-1, 1))], [None, sp.eye_array(1)]]
        pairs = np.divmod(np.arange(n * n_actions + 1), n_actions)
        padded = sp.block_array(blocks, format="csr")
        model = (np.append(rewards, 0.0), padded, DISCOUNT, *pairs)

    def ours() -> Any:
        return TabularMDP(matrix, rewards, ends).solve(DISCOUNT).values

    methods = ("mpi", "vi", "pi") if n < 1000 else ("mpi", "pi") if n == 1000 else ("mpi",)
    peers: Peers = {f"QuantEcon {m}": QuantEcon("values", (model, n, m, epsilon)) for m in methods}
    return f"MDP, {name}", ours, peers


def mdps(rng: np.random.Generator) -> Iterator[Row]:
    yield mdp_row("Taxi", TabularMDP.from_env(gym.make("Taxi-v4")))
    yield mdp_row("rainy Taxi", TabularMDP.from_env(gym.make("Taxi-v4", is_rainy=True)))
    yield mdp_row("FrozenLake 8 × 8", TabularMDP.from_env(gym.make("FrozenLake8x8-v1")))
    dense = rng.dirichlet(np.ones(1000), (1000, 4))
    yield mdp_row("dense 1,000 × 4", TabularMDP(dense, rng.normal(size=(1000, 4))))
    for n in (1000, 100_000):
        mdp = TabularMDP(random_rows(rng, 4 * n, n, 5), rng.normal(size=(n, 4)))
        yield mdp_row(f"random sparse {n:,} × 4", mdp)
    for side in (100, 300):
        maze = slippery_maze(rng, side)
        yield mdp_row(f"slippery maze {side} × {side}", maze)
    yield mdp_row("the same at equal error bounds", maze, epsilon=1e-9)


def difference(ours: Any, theirs: Any) -> float:
    if ours.is_sparse:
        entries = (ours.values().numpy(), tuple(ours.indices().numpy()))
        return float(abs(sp.coo_array(entries, shape=ours.shape) - theirs).max())
    return float(abs(ours.numpy() - theirs).max() / ours.abs().max())


def main(quantecon: Path) -> None:
    """Print the table, given a Python interpreter that has QuantEcon."""
    print("| Work | voi_torch, ms | Fastest peer | Its ms | Ratio | Largest relative difference |")
    print("|---|--:|---|--:|--:|--:|")
    warnings.simplefilter("ignore", DeprecationWarning)
    for section in (counting, stationary, mdps):
        for name, call, peers in section(np.random.default_rng(0)):
            ours, result = best_time(call)
            timed = {
                peer: other.time(quantecon) if isinstance(other, QuantEcon) else best_time(other)
                for peer, other in peers.items()
            }
            peer, (theirs, answer) = min(timed.items(), key=lambda item: item[1][0])
            print(
                f"| {name} | {1e3 * ours:.2f} | {peer} | {1e3 * theirs:.2f} "
                f"| {theirs / ours:.1f} | {difference(result, answer):.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
