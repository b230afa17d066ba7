"""How often ``aggregate`` finds the optimum, the planted groups and their number."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmarks import cases
from benchmarks.harness import header, measure, row
from benchmarks.peers import PEERS, ari, information_kept
from voi_torch import aggregate

FAMILIES: dict[str, Callable[..., cases.Case]] = {
    "equal": cases.dense,
    "unequal": partial(cases.dense, unequal=True),
    "weakly coupled": partial(cases.dense, inside=0.999),
    "cyclic": cases.cycle,
    "nested": lambda n, m, seed: cases.nested(n, max(4, m + m % 2), seed),
    "outliers": cases.outliers,
    "one large, the rest small": cases.lopsided,
    "blocks of about 4": cases.many_small,
}
SIZES = ((9, 2), (9, 3), (16, 4), (30, 3), (40, 6), (100, 10), (300, 30), (500, 5), (2000, 20))


def group_counts(seed: int, n_runs: int = 6) -> None:
    sizes = [f"{n:,}/{m}" for n, m in SIZES]
    header(f"Planted partition found with no settings, of {n_runs} runs", "Family", *sizes)
    runs = []
    for name, family in FAMILIES.items():
        found = [[_judge(family(n, m, seed * n_runs + i)) for i in range(n_runs)] for n, m in SIZES]
        runs += [run for size in found for run in size]
        row([name, *(sum(right for right, _ in size) for size in found)])
    right, clear = np.array(runs).T
    print(f"\nIn all: {right.sum()} of {len(runs)}.", end=" ")
    print(f"Of {clear.sum()} marked clear, {(clear & ~right).sum()} wrong.")


def _judge(case: cases.Case) -> tuple[bool, bool]:
    """Say whether the planted partition is found, and whether the result is marked clear."""
    result = aggregate(case.matrix)
    return ari(case.truth, result.labels) == 1, bool(result.clear_knee)


def recovery(seed: int, n_runs: int = 3) -> None:
    """Started from the planted groups, the fit shows what the counts allow at best."""
    columns = ("m given", "m chosen", "Started from the truth")
    header(f"ARI from counts, least of {n_runs} runs", "Case", *columns)
    for n, m in ((10_000, 16), (100_000, 32)):
        for name, options in (
            ("", {}),
            (", unequal", {"unequal": True}),
            (", uneven", {"uneven": True}),
        ):
            scores = []
            for i in range(n_runs):
                case = cases.blocks(n, m, seed * n_runs + i, **options)
                fit = partial(aggregate, case.joint, counts=True)
                scores.append(
                    [ari(case.truth, r.labels) for r in (fit(m), fit(), fit(m, start=case.truth))]
                )
            row([f"blocks {n:,}/{m}{name}", *(f"{x:.4f}" for x in np.min(scores, 0))])


def optimum(seed: int, n_runs: int = 200) -> None:
    """Up to about 11 states the search is the enumeration, so the test is of what comes after."""
    header(f"Random chains whose enumerated optimum is found, of {n_runs}", "n/m", "Ours", "sib")
    for n, m in ((9, 3), (11, 3), (13, 3), (14, 4)):
        chains = [cases.random_chain(n, m, seed * n_runs + i) for i in range(n_runs)]
        batch = torch.tensor(np.stack([c.matrix for c in chains]))
        best = aggregate(batch, m, exact=True).information_kept.numpy()
        found = aggregate(batch, m).information_kept.numpy()
        peer = np.array([information_kept(c.joint, PEERS["sib"](c)) for c in chains])
        row([f"{n}/{m}", *((x > best - 1e-9).sum() for x in (found, peer))])


def heavy_tails(seed: int, n_runs: int = 10) -> None:
    columns = "Least information over sib's", "Mean", "sib's time over ours"
    header(f"Heavy tails, {n_runs} runs", "Case n/m", *columns)
    families = {
        "landscape 500/3": partial(cases.landscape, 500, 3),
        "landscape 500/12": partial(cases.landscape, 500, 12),
        "hubs 1,000/2": partial(cases.hubs, 1000, 2),
        "hubs 2,000/8": partial(cases.hubs, 2000, 8),
        "hubs 1,000/4, 4 links a state": partial(cases.hubs, 1000, 4, degree=4),
        "hubs 1,000/3, of 8 blocks": lambda seed: cases.Case(cases.hubs(1000, 8, seed).joint, 3),
    }
    for name, family in families.items():
        kept, speed = np.transpose([_beside_sib(family(seed * n_runs + i)) for i in range(n_runs)])
        row([name, f"{kept.min():.2%}", f"{kept.mean():.2%}", f"{np.median(speed):.2g}"])


def _beside_sib(case: cases.Case) -> tuple[float, float]:
    ours = measure(lambda: aggregate(case.matrix, case.n_groups, **case.options).labels, budget=0.1)
    peer = measure(partial(PEERS["sib"], case), budget=0.1)
    kept = [information_kept(case.joint, run.result) for run in (ours, peer)]
    return kept[0] / kept[1], peer.seconds / ours.seconds


def real_chains(data: Path, n_runs: int = 10) -> None:
    columns = (
        "Distortion",
        f"Information kept over the best peer's, least of {n_runs} seeds",
        "Chosen count",
        "Worst level of `path` over a direct fit",
    )
    header("Real chains", "Case n/m", *columns)
    for path in sorted(data.glob("*.npz")):
        case = cases.load(path)
        best = max(information_kept(case.joint, PEERS[p](case)) for p in ("sib", "SVD", "SVD-2"))
        fit = partial(aggregate, case.matrix, **case.options)
        results = [fit(case.n_groups, seed=i) for i in range(n_runs)]
        least = min(information_kept(case.joint, r.labels) for r in results) / best
        chosen = fit()
        count = f"{chosen.n_groups}" + ("" if chosen.clear_knee else " (no clear knee)")
        name = f"{path.stem} {len(case.weights):,}/{case.n_groups}"
        nested = min(
            information_kept(case.joint, level.labels) / float(fit(level.n_groups).information_kept)
            for level in results[0].path[1:]
        )
        row([name, f"{results[0].distortion:.4f}", f"{least:.2%}", count, f"{nested:.1%}"])


def main(seed: int = 0, data: Path | None = None) -> None:
    for table in (group_counts, recovery, optimum, heavy_tails):
        table(seed)
    if data:
        real_chains(data)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.cli(main)
