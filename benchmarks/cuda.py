"""The GPU benchmark: ``python -m benchmarks.cuda``. Inputs are on the device before timing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import voi_torch.envs  # noqa: F401  Registers the environments.
from benchmarks import cases
from benchmarks.harness import Timing, duration, header, measure, row
from benchmarks.peers import ari
from benchmarks.soft import free_energy, random_chains
from voi_torch import VoIAggregator, aggregate
from voi_torch._runtime import plain_tensors
from voi_torch.chains import stationary_distribution
from voi_torch.solver import FreeEnergy, KLTerm, Problem
from voi_torch.wrappers import AggregateObservation


def timed(call: Callable[[], Any], device: str) -> Timing:
    def finished() -> Any:
        result = call()
        torch.get_device_module(device).synchronize()
        return result

    finished()
    return measure(finished, budget=3)


def compare(
    name: str, matrix: torch.Tensor, truth: np.ndarray, device: str, **options: Any
) -> None:
    """Time the device, and check it against a second run and against the CPU."""
    moved = matrix.to(device)
    run = timed(lambda: aggregate(moved, **options).labels, device)
    repeatable = torch.equal(run.result, aggregate(moved, **options).labels)
    scores = []
    for labels in (run.result.cpu(), aggregate(matrix, **options).labels):
        pairs = zip(truth, labels.view(-1, truth.shape[1]), strict=False)
        scores.append(f"{np.mean([ari(*pair) for pair in pairs]):.4f}")
    row([name, duration(run.seconds), *scores, repeatable])


def one_update(n: int, m: int, device: str) -> None:
    """An update reads the matrix twice and makes two products, whichever takes longer."""
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.rand(n, n, device=device, generator=generator)
    matrix /= matrix.sum(1, keepdim=True)
    psi = torch.rand(1, n, m, device=device, generator=generator).softmax(-1)
    weights = torch.full((n,), 1 / n, device=device)
    problem = Problem(weights, [KLTerm(matrix)])
    objective = FreeEnergy(problem, weights.new_tensor([4.0]))
    module = VoIAggregator(n, m).to(device)
    module.fit(matrix, m, weights=weights, effort=0)

    with plain_tensors():
        square = matrix[: n // 4, : n // 4].contiguous()
        rate = 2 * len(square) ** 3 / timed(lambda: square @ square, device).seconds
        floor = max(2 * timed(matrix.sum, device).seconds, 4 * n * n * m / rate)
        update = timed(lambda: objective.update(problem.gather_soft(psi)), device).seconds
    step = timed(partial(module.step, matrix, 4.0, weights=weights), device).seconds
    header(f"One update of a dense chain, {n:,}/{m}", "Call", "Time", "Over the floor")
    row(["The floor", duration(floor), 1])
    row(["The solver's update", duration(update), f"{update / floor:.2f}"])
    row(["`VoIAggregator.step`, with validation", duration(step), f"{step / floor:.2f}"])


def agree(name: str, call: Callable[[str], torch.Tensor], device: str) -> None:
    """Time a call that takes a device, and compare its result with the CPU's."""
    run, on_cpu = timed(partial(call, device), device), measure(partial(call, "cpu"), budget=0)
    found, expected = run.result.cpu(), on_cpu.result
    if found.is_floating_point():
        outcome = f"differs by {float((found - expected).abs().max() / expected.abs().max()):.0e}"
    else:
        outcome = f"ARI {ari(expected.numpy(), found):.4f}"
    row([name, duration(run.seconds), duration(on_cpu.seconds), outcome])


def other_calls(device: str, shrink: int) -> None:
    header("Beside the CPU, copies included", "Call", "Time", "On the CPU", "Result")
    n = 8192 // min(shrink, 16)
    matrix = torch.tensor(cases.dense(n, 16, seed=0).matrix).float()
    small, weights, _ = random_chains(4096 // shrink, 32, seed=0)

    def soft(on: str) -> torch.Tensor:
        return free_energy(aggregate(matrix.to(on), beta=3.0), 3.0)

    def soft_batch(on: str) -> torch.Tensor:
        return free_energy(aggregate(small.to(on), beta=12.0, weights=weights.to(on)), 12.0)

    def bounded(on: str) -> torch.Tensor:
        return aggregate(matrix.to(on), max_information=2.0).distortion

    def warmed_up(name: str, steps: int, on: str) -> torch.Tensor:
        env = AggregateObservation(gym.make(name))
        env.abstraction.to(on)
        env.warm_up(steps)
        fresh = [env.unwrapped.reset(seed=seed)[0] for seed in range(500)]
        return env.abstraction.assign(np.array(fresh)).argmax(-1)

    agree(f"Default weights, {n:,}", lambda on: stationary_distribution(matrix.to(on)), device)
    agree(f"`beta=3`, {n:,}/16", soft, device)
    agree(f"`max_information=2`, {n:,}/16", bounded, device)
    agree(f"`beta=12`, {len(small):,} chains of 32", soft_batch, device)
    agree("A wrapper's refits", partial(warmed_up, "voi_torch/BlockMDP-v0", 8000), device)
    agree("The learned encoder", partial(warmed_up, "voi_torch/VisualGrid-v0", 2500), device)


def main(device: str = "cuda", shrink: int = 1) -> None:
    """``shrink`` divides every size, for a small GPU or a trial on the CPU."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("No CUDA device is available. For a trial, use --device cpu --shrink 32.")
    print(torch.cuda.get_device_name(device) if device.startswith("cuda") else device)
    header("Whole calls", "Case", "Time", "ARI", "ARI on the CPU", "Repeatable")

    case = cases.metastable(1_000_000 // shrink, 64, seed=0)
    coo = case.joint.tocoo()
    counts = torch.sparse_coo_tensor(
        np.stack(coo.coords), coo.data, coo.shape, check_invariants=False
    )
    name = f"metastable {coo.shape[0]:,}/64"
    compare(name, counts.float().coalesce(), case.truth[None], device, n_groups=64, counts=True)

    chains = [cases.dense(32, 4, seed) for seed in range(65_536 // shrink)]
    batch = torch.tensor(np.stack([c.matrix for c in chains])).float()
    weights = torch.tensor(np.stack([c.weights for c in chains])).float()
    truth = np.stack([c.truth for c in chains[:1024]])
    compare(f"{len(chains):,} chains of 32/4", batch, truth, device, n_groups=4, weights=weights)
    one_update(32_768 // shrink, 64, device)
    other_calls(device, shrink)


if __name__ == "__main__":
    tyro.cli(main)
