"""Soft solutions beside the hard fit, the paper's plain updates, and two peers.

    python -m benchmarks.soft [--parts single batch quality peers]

Times are the least of a few calls, on one thread.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import cases
from benchmarks.harness import duration, header, row
from voi_torch import aggregate, evaluate_partition

METASTABLE = cases.metastable
#: A chain, and the settings of its soft fit.
SINGLE = {
    "dense 1,000/10": (partial(cases.dense, 1000, 10), {"beta": 3.0}),
    "dense 200/8": (partial(cases.dense, 200, 8), {"beta": 3.0}),
    "dense 40/4": (partial(cases.dense, 40, 4), {"beta": 3.0}),
    "nested 600/12": (partial(cases.nested, 600, 12), {"beta": 1.5}),
    "dense 1,000/10, bound": (partial(cases.dense, 1000, 10), {"max_information": 1.5}),
    "dense 200/8, bound": (partial(cases.dense, 200, 8), {"max_information": 1.0}),
    "metastable 20,000/16": (partial(METASTABLE, 20_000, 16), {"beta": 5.0}),
    "metastable 20,000/16, given": (partial(METASTABLE, 20_000, 16), {"n_groups": 16, "beta": 5.0}),
    "grid 64 x 64": (lambda seed: cases.grid(64, 16, seed), {"beta": 1.01}),
    "grid 24 x 24": (lambda seed: cases.grid(24, 8, seed), {"beta": 1.03}),
}


def timed(call: Callable, budget: float = 0.5) -> tuple[float, object]:
    times = []
    while sum(times) < budget and len(times) < 20:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def free_energy(result, beta: float) -> torch.Tensor:
    return result.distortion + result.information / beta


def plain_updates(chain, weights, psi, beta: float, steps: int) -> torch.Tensor:
    """Run the paper's three updates on dense tensors, and return the free energy."""
    offset = torch.xlogy(chain, chain).sum(-1, keepdim=True)
    for _ in range(steps + 1):
        joint = psi * weights.unsqueeze(-1)
        alpha = joint.sum(-2, keepdim=True).clamp(min=1e-30)
        costs = offset - chain @ (chain.mT @ joint / alpha).clamp(min=1e-30).log()
        last, psi = psi, torch.softmax(alpha.log() - beta * costs, -1)
    return (joint * costs + torch.xlogy(joint, last / alpha) / beta).sum((-1, -2))


def random_chains(batch: int, n: int, seed: int, dtype=torch.float32) -> tuple:
    chains = torch.tensor(
        np.random.default_rng(seed).dirichlet(np.ones(n), (batch, n)), dtype=dtype
    )
    return chains, torch.full((batch, n), 1 / n, dtype=dtype), torch.eye(n, dtype=dtype)


def single(seed: int) -> None:
    columns = "Groups", "Converged", "Soft", "Hard", "Ratio", "`path`", "Ratio"
    header("Beside the hard fit", "Chain", "Settings", *columns)
    for name, (make, settings) in SINGLE.items():
        case = make(seed=seed)
        fit = partial(aggregate, case.matrix, **case.options)
        soft, result = timed(partial(fit, **settings))
        n_groups = max(int(result.n_groups), 2 if "beta" in settings else case.n_groups)
        hard, _ = timed(partial(fit, n_groups))
        path = timed(lambda fit=fit, m=n_groups: fit(m).path)[0] - hard
        times = duration(soft), duration(hard), f"{soft / hard:.1f}", duration(path)
        cells = int(result.n_groups), bool(result.converged), *times, f"{path / hard:.1f}"
        row([name, settings, *cells])


def batch(seed: int) -> None:
    columns = "Soft", "200 plain updates", "Ratio", "F no higher", "Converged"
    header("1,024 random chains of 32 states", "β", "dtype", *columns)
    for beta, dtype in ((12.0, torch.float32), (12.0, torch.float64), (25.0, torch.float32)):
        chains, weights, singletons = random_chains(1024, 32, seed, dtype)
        soft, result = timed(partial(aggregate, chains, beta=beta, weights=weights))
        plain, reached = timed(partial(plain_updates, chains, weights, singletons, beta, 200))
        shares = (free_energy(result, beta) <= reached + 1e-5), result.converged
        times = duration(soft), duration(plain), f"{soft / plain:.1f}"
        row([beta, dtype, *times, *(f"{x.double().mean():.1%}" for x in shares)])


def quality(seed: int) -> None:
    header("F no higher than 1,000 plain updates reach", "Chains", "From", "Share")
    for n, beta in ((8, 8.0), (16, 6.0), (32, 9.0), (60, 15.0)):
        chains, weights, singletons = random_chains(64, n, seed, torch.float64)
        found = free_energy(aggregate(chains, beta=beta, weights=weights), beta)
        lower = found <= plain_updates(chains, weights, singletons, beta, 1000) + 1e-6
        row([f"random {n}, β = {beta:g}", "singletons", f"{lower.double().mean():.0%}"])
    kinds = {
        "nested 240/8": (partial(cases.nested, 240, 8), (1.2, 1.5, 3.0)),
        "unequal 240/6": (partial(cases.dense, 240, 6, unequal=True), (1.1, 1.3, 3.0)),
        "grid 14 x 14": (partial(cases.grid, 14, 4), (1.05, 1.1, 1.2)),
    }
    for name, (make, betas) in kinds.items():
        lower = []
        for case, beta in ((make(seed=seed + k), beta) for k in range(4) for beta in betas):
            fit = partial(aggregate, case.matrix, **case.options)
            result = fit(beta=beta)
            chain = torch.tensor(case.matrix @ np.eye(len(case.weights)))
            start = fit(int(result.n_groups)).psi
            reached = plain_updates(chain, torch.tensor(case.weights), start, beta, 1000)
            lower.append(bool(free_energy(result, beta) <= reached + 1e-6))
        row([name, "the hard fit", f"{np.mean(lower):.0%}"])


def peers(seed: int) -> None:
    from dit.rate_distortion.blahut_arimoto import blahut_arimoto_ib
    from embo import InformationBottleneck

    # embo opens a process pool at each call. Under the default fork server, that imports PyTorch.
    multiprocessing.set_start_method("fork", force=True)
    header("Beside embo and dit: time, and F", "Chain", "β", "Ours", "embo", "dit", "Ratio")
    for n, m, beta in ((12, 3, 3.0), (40, 4, 3.0), (32, None, 12.0), (120, 6, 3.0)):
        case = cases.dense(n, m, seed) if m else cases.random_chain(n, 1, seed)
        joint, fit = case.joint, partial(aggregate, case.matrix, beta=beta, **case.options)
        np.random.seed(seed)
        ours, result = timed(fit)
        curve = {"minbeta": beta, "maxbeta": beta, "numbeta": 1}
        embo, found = timed(
            lambda j=joint, x=curve: InformationBottleneck(pxy=j, **x).get_bottleneck()
        )
        dit, (_, triple) = timed(partial(blahut_arimoto_ib, joint, beta, restarts=5))
        most, bits = float(fit(beta=0).distortion), np.log(2)
        psi = torch.tensor(triple.sum(1) / case.weights[:, None])
        values = (
            free_energy(result, beta),
            most + bits * (found[0].item() / beta - found[1].item()),
            free_energy(evaluate_partition(case.matrix, psi, **case.options), beta),
        )
        cells = (f"{duration(t)}, {x:.4f}" for t, x in zip((ours, embo, dit), values, strict=True))
        row([f"{n} states, {m or 'no'} blocks", beta, *cells, f"{min(embo, dit) / ours:.1f}"])


def main() -> None:
    parts = {part.__name__: part for part in (single, batch, quality, peers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Subnormal numbers would slow the plain updates.
    for part in args.parts:
        parts[part](args.seed)


if __name__ == "__main__":
    main()
