"""Repeat the experiments of Sledge and Príncipe (2019), section 4, and draw their figures.

The paper does not print its matrices, so these are generated from its descriptions.

    python rl_examples/reproduce_paper.py --out paper_figures
"""

from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from torch import Tensor
from torch.nn.functional import one_hot

from voi_torch import Aggregation, aggregate, chains, plot
from voi_torch.solver import FreeEnergy, KLTerm, Problem, relax, solve_soft

N = 9


@dataclass
class Args:
    out: Path = Path("paper_figures")
    """Where the figures go."""
    trials: int = 1000
    """Monte Carlo trials in each check."""
    draws: int = 100
    """Further chains of each kind, on which the rules for the group count are tried."""
    seed: int = 0
    """Seeds the chains and the trials."""


def generate(sizes: list[int], stay: float, rng: np.random.Generator, noise: float = 0.2) -> Tensor:
    """Rows follow a random limit distribution inside and outside their block, up to noise."""
    blocks = np.arange(len(sizes)).repeat(sizes)
    shape = rng.dirichlet(np.full(N, 20.0)) * rng.lognormal(0, noise, (N, N))
    inside, outside = shape * (blocks[:, None] == blocks), shape * (blocks[:, None] != blocks)
    inside, outside = (part / part.sum(1, keepdims=True) for part in (inside, outside))
    stays = (stay + rng.uniform(-0.07, 0.07, len(sizes)))[blocks, None]
    return torch.from_numpy(stays * inside + (1 - stays) * outside)


def same_partition(a: Tensor, b: Tensor) -> Tensor:
    """Compare labels up to a renumbering of the groups."""
    together = [labels.unsqueeze(-1) == labels.unsqueeze(-2) for labels in (a, b)]
    return (together[0] == together[1]).flatten(-2).all(-1)


def share(flags: Tensor) -> str:
    return f"{int(flags.sum()):,} of {flags.numel():,}"


def objective(P: Tensor, betas: Tensor, penalty: str = "information") -> FreeEnergy:
    """One chain at many betas. The solver's own layer runs the updates with nothing added."""
    batch = P.expand(len(betas), N, N).contiguous()
    return FreeEnergy(
        Problem(chains.stationary_distribution(batch), [KLTerm(batch)]), betas, penalty
    )


def draw_levels(P: Tensor, whole: Aggregation, m: int) -> plt.Figure:
    """Figures 4.1 and 4.2: partitions and reduced chains around the planted group count."""
    figure, axes = plt.subplots(2, 4, figsize=(15, 7), layout="constrained")
    for (top, bottom), count in zip(axes.T, range(m - 2, m + 2), strict=True):
        result = aggregate(P, count, exact=True)
        title = f"{count} groups, from β = {whole.path[count - 1].beta:.3g}"
        plot.matrix(P, result, ax=top).set_title(title)
        plot.graph(result, ax=bottom)
    return figure


def draw_convergence(whole: Aggregation, m: int, runs: list[Aggregation]) -> plt.Figure:
    """Figure 4.3: the curve, and the mean course of the updates after each split."""
    figure, (left, *axes) = plt.subplots(1, 1 + len(runs), figsize=(16, 3.8), layout="constrained")
    plot.curve(whole, mark=m, ax=left)
    for ax, run in zip(axes, runs, strict=True):
        distortion, surprise = (x[:, :15].mean(0) for x in run.trace[1:])
        updates = range(1, len(distortion) + 1)
        ax.plot(updates, distortion, color="tab:blue", label="distortion")
        ax.plot(updates, surprise, color="tab:red", label="cross-entropy")
        ax.set(
            xlabel="update",
            xticks=updates[::2],
            ylim=(0, None),
            title=f"{run.psi.shape[-1]} groups",
        )
    axes[0].set_ylabel("nats")
    axes[0].legend()
    return figure


def check_group_count(sizes: list[int], stay: float, args: Args, rng: np.random.Generator) -> None:
    batch = torch.stack([generate(sizes, stay, rng) for _ in range(args.draws)])
    planted = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    # The printed value is 2^I / 2n with I <= log2(n) bits, so it is at most 1/2.
    results = {
        "Proposition 3.5 as printed": aggregate(batch, beta=0.5),
        "Proposition 3.5 inverted": aggregate(batch, rule="finite_sample"),
        "the default rule": aggregate(batch),
    }
    for name, result in results.items():
        print(f"  planted groups found by {name}: {share(same_partition(result.labels, planted))}")


def check_between_critical_values(P: Tensor, whole: Aggregation, args: Args) -> None:
    """Solve at random betas, and compare the solutions that have equally many groups."""
    low, high = whole.path[1].beta.log(), (2 * whole.path[-1].beta).log()
    betas = (low + (high - low) * torch.rand(args.trials, dtype=torch.float64)).exp().sort().values
    start = torch.ones(args.trials, N, 1, dtype=torch.float64)
    psi, converged, _ = solve_soft(objective(P, betas), start, N, args.seed)
    counts, labels = psi.any(1).sum(1), psi.argmax(-1)
    agree, drift = [], 0.0
    for count in counts.unique():
        same = counts == count
        agree.append(same_partition(labels[same][:, None], labels[same]).sum(1).max())
        certainty = psi[same].amax(-1)
        drift = max(drift, float((certainty.amax(0) - certainty.amin(0)).max()))
    print(f"  random betas that converged: {share(converged)}")
    print(
        f"  ... with the usual likeliest groups for their count: {sum(agree):,} of {len(betas):,}"
    )
    print(f"  ... largest change in an entry of psi at one count: {drift:.2f}")


def check_stability(P: Tensor, whole: Aggregation, m: int, args: Args) -> list[Aggregation]:
    """Section 4.1's protocol: deal one group's states at random into two, then run the updates."""
    batch, runs = P.expand(args.trials, N, N), []
    for count in range(m - 2, m + 2):
        before, after = whole.path[count - 2], whole.path[count - 1]
        parts = [len(after.labels[before.labels == j].unique()) for j in range(count - 1)]
        members = before.labels == parts.index(2)
        draws = torch.rand(args.trials, N).masked_fill(~members, torch.nan)
        lowest, highest = draws.nan_to_num(1).amin(1, True), draws.nan_to_num(0).amax(1, True)
        moved = draws > (lowest + highest) / 2  # Neither half is empty.
        dealt = one_hot(before.labels.masked_fill(moved, count - 1), count).double()
        start = 0.9 * dealt + 0.1 / count  # The cross-entropy from a hard start is infinite.
        beta = 1.5 * float(after.beta)
        run = aggregate(batch, beta=beta, max_groups=count, start=start, trace=True)
        best, energy = aggregate(P, count, exact=True), run.trace.free_energy
        updates = (energy > energy[:, -1:] + 1e-6).sum(1) + 1
        print(
            f"  {count} groups, β = {beta:.3g}: best hard partition in "
            f"{share(same_partition(run.labels, best.labels))}; "
            f"lowest F in {share(energy[:, -1] < energy.min() + 1e-6)}; "
            f"F rose in {int((energy.diff() > 1e-12).any(1).sum())}; "
            f"median updates {updates.median()}"
        )
        runs.append(run)
    shuffles = torch.rand(args.trials, N).argsort(1)
    shuffled = aggregate(P[shuffles.unsqueeze(2), shuffles.unsqueeze(1)])
    stable = same_partition(shuffled.labels, aggregate(P).labels[shuffles])
    print(f"  aggregate(P) unchanged by renumbering the states: {share(stable)}")
    return runs


def compare_penalties(rng: np.random.Generator) -> plt.Figure:
    """Figure 4.4: nine groups for nine states, under each penalty."""
    examples = {
        "three groups of equal rows": generate([3, 3, 3], 0.6, rng, noise=0.0),
        "two groups of distinct rows": generate([4, 5], 0.2, rng, noise=1.0),
    }
    betas = torch.tensor([10.0, 1000.0], dtype=torch.float64)
    figure, axes = plt.subplots(2, 5, figsize=(15, 6.4), layout="constrained")
    for (name, P), row in zip(examples.items(), axes, strict=True):
        plot.matrix(P, torch.zeros(N), ax=row[0]).set_title(name)
        start = (10 * torch.eye(N) + torch.rand(N, N)).double().softmax(-1).expand(len(betas), N, N)
        for penalty, panels in (("information", row[1:3]), ("entropy", row[3:])):
            solutions, _ = relax(objective(P, betas, penalty), start)
            for beta, psi, ax in zip(betas, solutions, panels, strict=True):
                columns = psi[:, psi.amax(0) > 1e-6]
                shapes = (columns / columns.sum(0)).T
                copies = int((torch.cdist(shapes, shapes) < 1e-4).triu(1).any(0).sum())
                print(f"  {name}, {penalty}, β = {beta:g}: {len(shapes)} in use, {copies} copies")
                ax.imshow(psi.numpy(), cmap="Blues", vmin=0, vmax=1)
                ax.set(title=f"Ψ: {penalty}, β = {beta:g}", xlabel="group", ylabel="state")
    return figure


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    rng, figures = np.random.default_rng(args.seed), {}
    examples = {"four_groups": ([3, 2, 2, 2], 0.9), "outliers": ([3, 1, 1, 1, 1, 1, 1], 0.7)}
    for name, (sizes, stay) in examples.items():
        P, m = generate(sizes, stay, rng), len(sizes)
        whole = aggregate(P, N)
        print(f"{name}: critical betas", *(f"{level.beta:.3g}" for level in whole.path[1:]))
        check_group_count(sizes, stay, args, rng)
        check_between_critical_values(P, whole, args)
        runs = check_stability(P, whole, m, args)
        figures[f"{name}_levels"] = draw_levels(P, whole, m)
        figures[f"{name}_convergence"] = draw_convergence(whole, m, runs)
    print("coincident groups")
    figures["penalties"] = compare_penalties(rng)
    orders = chains.courtois_error_orders(
        *chains.nearly_decomposable([3, 2, 2, 2], 0.01, seed=args.seed)
    )
    print(
        f"Courtois's error orders: phi {orders.phi:.2f}, its stationary vector {orders.alpha:.2f}"
    )

    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(args.out / f"{name}.png", dpi=100)
        plt.close(figure)
    print(f"Figures are in {args.out}")


if __name__ == "__main__":
    main(tyro.cli(Args))
