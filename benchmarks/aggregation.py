"""Time, memory and quality of ``aggregate`` beside the peers, with equal threads."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.harness import Timing, duration, header, measure, row
from benchmarks.peers import PEERS, ari, gpcca, information_kept
from voi_torch import VoIAggregator, aggregate

SPECTRAL = ("SVD", "SVD-2")
ALL = ("sib", *SPECTRAL)


def ours(case: Case, choose: bool = False, reduced: bool = True) -> torch.Tensor:
    """The whole public call. ``reduced`` also asks for Φ and D, which the peers do not compute."""
    result = aggregate(case.matrix, None if choose else case.n_groups, **case.options)
    if reduced:
        _ = result.phi, result.distortion
    return result.labels


def quality(case: Case, labels: Any) -> float:
    return information_kept(case.joint, labels) if case.truth is None else ari(case.truth, labels)


def planted(seed: int) -> Iterator[tuple[str, Case, tuple[str, ...]]]:
    """sib is left out where it takes minutes; it is the slowest peer wherever it runs."""
    yield "dense 9/3", cases.dense(9, 3, seed), (*ALL, "G-PCCA")
    yield "dense 200/8", cases.dense(200, 8, seed), (*ALL, "G-PCCA")
    yield "dense 200/8, unequal", cases.dense(200, 8, seed, unequal=True), ALL
    yield "cycle 400/8", cases.cycle(400, 8, seed), ALL
    yield "dense 2,000/8", cases.dense(2000, 8, seed), ALL
    yield "dense 5,000/16", cases.dense(5000, 16, seed), SPECTRAL
    yield "metastable 10,000/16", cases.metastable(10_000, 16, seed), ALL
    yield "blocks 10,000/16", cases.blocks(10_000, 16, seed), ALL
    yield "metastable 100,000/32", cases.metastable(100_000, 32, seed), SPECTRAL
    yield "blocks 100,000/32", cases.blocks(100_000, 32, seed), SPECTRAL


def unplanted(seed: int, data: Path | None) -> Iterator[tuple[str, Case, tuple[str, ...]]]:
    yield "grid 128 × 128/64", cases.grid(128, 64, seed), ALL
    for n, m in ((12, 3), (16, 4), (32, 4), (100, 5), (300, 8), (500, 8)):
        yield f"random {n}/{m}", cases.random_chain(n, m, seed), ALL
    for path in sorted(data.glob("*.npz")) if data else ():
        case = cases.load(path)
        reversible = abs(case.joint - case.joint.T).max() < 1e-12 * case.joint.max()
        peers = (*ALL, "PCCA+") if reversible else ALL
        yield f"{path.stem} {len(case.weights):,}/{case.n_groups}", case, peers


def compare(name: str, case: Case, peers: tuple[str, ...]) -> None:
    """The rival is the fastest peer within 0.2% of our quality, or else the best one."""
    mine = measure(partial(ours, case))
    score = quality(case, mine.result)
    runs = {peer: measure(partial(PEERS[peer], case)) for peer in peers}
    scores = {peer: quality(case, run.result) for peer, run in runs.items()}
    close = [peer for peer in peers if case.truth is not None or scores[peer] >= 0.998 * score]
    rival = (
        min(close, key=lambda p: runs[p].seconds) if close else max(peers, key=scores.__getitem__)
    )

    def cell(run: Timing, value: float) -> str:
        return f"{duration(run.seconds)}, {run.megabytes:.0f} MB, {value:.4f}"

    others = "; ".join(
        f"{p} {duration(runs[p].seconds)}, {scores[p]:.4f}" for p in peers if p != rival
    )
    labels = measure(partial(ours, case, reduced=False))
    row(
        [
            name,
            cell(mine, score),
            duration(labels.seconds),
            f"{rival} {cell(runs[rival], scores[rival])}",
            f"**{runs[rival].seconds / mine.seconds:.3g}**",
            others,
        ]
    )


def batches(seed: int) -> None:
    header("1,024 chains of 32 states, 4 groups", "Chains", "Ours", "Loop over a peer", "Ratio")
    for name, make in (("planted", cases.dense), ("random", cases.random_chain)):
        chains = [make(32, 4, seed * 1024 + i) for i in range(1024)]
        matrices, weights = (
            np.stack([getattr(c, key) for c in chains]) for key in ("matrix", "weights")
        )

        def describe(run: Timing, chains: list[Case] = chains) -> str:
            mean = np.mean([quality(c, x) for c, x in zip(chains, run.result, strict=True)])
            return f"{duration(run.seconds)}, {mean:.4f}"

        mine = measure(lambda p=matrices, w=weights: aggregate(p, 4, weights=w).labels)
        loops = {p: measure(lambda p=p, c=chains: list(map(PEERS[p], c))) for p in ("sib", "SVD")}
        ratio = min(run.seconds for run in loops.values()) / mine.seconds
        peers = "; ".join(f"{peer} {describe(run)}" for peer, run in loops.items())
        row([name, describe(mine), peers, f"**{ratio:.3g}**"])


def choosing(seed: int) -> None:
    header("Choosing the group count", "Case", "Chosen", "Time", "Over m given", "G-PCCA's search")
    for name, case, _ in planted(seed):
        chosen, given = (measure(partial(ours, case, x, reduced=False)) for x in (True, False))
        search = ""
        if name in ("dense 200/8", "cycle 400/8"):
            seconds = measure(partial(gpcca, case, (2, 12))).seconds
            search = f"{duration(seconds)} (**{seconds / chosen.seconds:.0f}**)"
        ratio = f"**{chosen.seconds / given.seconds:.2g}**"
        row([name, int(chosen.result.max()) + 1, duration(chosen.seconds), ratio, search])


def warm_refits(seed: int) -> None:
    header("Refitting after 10% more counts", "Case", "Call", "Cold", "Warm", "Ratio", "Warm ARI")
    for make, n, m in (
        (cases.metastable, 10_000, 16),
        (cases.blocks, 10_000, 16),
        (cases.blocks, 100_000, 32),
    ):
        case = make(n, m, seed, steps_per_state=33)
        earlier = case.joint.copy()
        earlier.data = np.random.default_rng(seed).binomial(earlier.data.astype(int), 1 / 1.1)
        module = VoIAggregator(n, m)
        start = module.fit(earlier, m, counts=True)
        calls: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
            "`aggregate`": (aggregate, {"start": start}),
            "`VoIAggregator.fit`": (module.fit, {"warm_start": True}),
        }
        for name, (fit, options) in calls.items():
            call = partial(fit, case.joint, m, counts=True)
            warm, cold = measure(partial(call, **options)), measure(call)
            times = [
                duration(cold.seconds),
                duration(warm.seconds),
                f"**{cold.seconds / warm.seconds:.2g}**",
            ]
            row(
                [
                    f"{make.__name__} {n:,}/{m}",
                    name,
                    *times,
                    f"{ari(case.truth, warm.result.labels):.4f}",
                ]
            )


def extremes(seed: int) -> None:
    header("Extremes", "Case", "Time", "Peak memory", "Result")
    for make, n, m in (
        (cases.metastable, 100_000, 64),
        (cases.metastable, 1_000_000, 64),
        (cases.blocks, 100_000, 64),
        (cases.metastable, 50_000, 512),
    ):
        case = make(n, m, seed)
        run = measure(partial(ours, case, reduced=False), budget=3)
        score = f"ARI {ari(case.truth, run.result):.4f}"
        row([f"{make.__name__} {n:,}/{m}", duration(run.seconds), f"{run.megabytes:.0f} MB", score])
    case = cases.dense(4096, 512, seed)
    run = measure(partial(ours, case, reduced=False))
    row(
        [
            "dense 4,096/512",
            duration(run.seconds),
            f"{run.megabytes:.0f} MB",
            f"ARI {ari(case.truth, run.result):.4f}",
        ]
    )


def main(seed: int = 0, data: Path | None = None) -> None:
    warm_up = cases.dense(40, 2, seed)
    for call in (ours, *(PEERS[peer] for peer in (*ALL, "G-PCCA"))):
        call(warm_up)
    columns = ("Ours", "Labels alone", "Rival", "Ratio", "Other peers")
    header("Planted groups: time, memory, ARI", "Case n/m", *columns)
    for entry in planted(seed):
        compare(*entry)
    header("No planted groups: time, memory, I(group; next state)", "Case n/m", *columns)
    for entry in unplanted(seed, data):
        compare(*entry)
    for table in (batches, choosing, warm_refits, extremes):
        table(seed)
