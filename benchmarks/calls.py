"""Every other call on a chain, and every field of a result: ``python -m benchmarks.calls``.

Each time is given as a multiple of the hard fit's, so that one out of proportion stands out.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import tyro

from benchmarks import cases
from benchmarks.harness import duration, header, measure, row
from voi_torch import VoIAggregator, aggregate, chains, evaluate_partition

FIELDS = (
    "psi theta phi distortion fraction_kept stays_put critical_beta lumpability_error "
    "stationary_error timescales path"
)


def calls(case: cases.Case) -> Iterator[tuple[str, Callable[[], object]]]:
    n, m, fit = len(case.weights), case.n_groups, partial(aggregate, case.matrix, **case.options)
    chain = chains.from_counts(case.joint)
    yield "no settings", fit
    yield "default weights", partial(aggregate, chain, m)
    yield "`by_moves`", partial(fit, m, by_moves=True)
    yield "`inertia`", partial(fit, m, start=case.truth, inertia=0.1)
    yield "`finite_sample`", partial(fit, rule="finite_sample")
    yield (
        "`evaluate_partition`",
        partial(evaluate_partition, case.matrix, case.truth, **case.options),
    )
    yield "`VoIAggregator.fit`", partial(VoIAggregator(n, m).fit, case.matrix, m, **case.options)
    yield "`from_counts`", partial(chains.from_counts, case.joint)
    yield "`stationary_distribution`", partial(chains.stationary_distribution, chain)
    yield "`divergence`", partial(chains.divergence, chain, chain)
    yield "`timescales`", partial(chains.timescales, chain, 3)
    yield "`mean_passage_times`", partial(chains.mean_passage_times, chain, [0])


def times(case: cases.Case) -> dict[str, float]:
    fit = partial(aggregate, case.matrix, case.n_groups, **case.options)
    found = {"hard fit": measure(fit, budget=0.3).seconds}
    found |= {name: measure(call, budget=0.1).seconds for name, call in calls(case)}
    for field in FIELDS.split():
        result, start = fit(), time.perf_counter()
        getattr(result, field)
        found[f"`.{field}`"] = time.perf_counter() - start
    return found


def main(seed: int = 0, threads: int = 1) -> None:
    torch.set_num_threads(threads)
    columns = {
        "dense 30/3": times(cases.dense(30, 3, seed)),
        "dense 2,000/8": times(cases.dense(2000, 8, seed)),
        "metastable 50,000/16": times(cases.metastable(50_000, 16, seed)),
    }
    header("Time, and its multiple of the hard fit's", "Call", *columns)
    for name in columns["dense 30/3"]:
        cells = (f"{duration(x[name])}, {x[name] / x['hard fit']:.1f}" for x in columns.values())
        row([name, *cells])


if __name__ == "__main__":
    tyro.cli(main)
