"""Learning curves with their spread, and how often an agent dips after it has succeeded.

python -m benchmarks.control_curves [--output docs/images/learning.png]
"""

import argparse
from itertools import takewhile

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.control import CHECKPOINTS, METHODS, TARGET, steps_to_target
from benchmarks.control_tasks import TASKS

SHOWN = ("Taxi", "Random block MDPs", "Maze with noise", "FrozenLake 8x8")
LINES = {
    "raw": ("Q-learning", "#6b7280"),
    "wrapped": ("Q-learning, wrapped", "#0072b2"),
    "started": ("Started from the reduced MDP", "#e69f00"),
}
STEPS = 400_000


def run(task: str, method: str, seed: int) -> list[tuple[int, float, int]]:
    curve = METHODS[method](TASKS[task](seed), seed)
    return list(takewhile(lambda point: point[0] <= STEPS, curve))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="docs/images/learning.png")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()

    figure, axes = plt.subplots(2, 2, figsize=(8, 5.2), sharex=True, sharey=True, layout="tight")
    print("| Task | Agent | Later checkpoints | Below 0.9 |\n|---|---|---|---|")
    for task, axis in zip(SHOWN, axes.flat, strict=True):
        for method, (label, colour) in LINES.items():
            runs = [run(task, method, seed) for seed in range(200, 200 + args.seeds)]
            steps = [c for c in CHECKPOINTS if c <= STEPS]
            # During the warm-up the agent has no policy yet, which scores 0.
            scores = [[0.0] * (len(steps) - len(r)) + [point[1] for point in r] for r in runs]
            low, median, high = np.quantile(scores, [0.1, 0.5, 0.9], axis=0)
            axis.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            axis.plot(steps, median, color=colour, label=label)
            later = [p[1] for r in runs for p in r if p[0] > 1.3 * steps_to_target(r)]
            print(f"| {task} | {label} | {len(later)} | {sum(x < TARGET for x in later)} |")
        axis.axhline(TARGET, color="black", linewidth=0.5, linestyle=":")
        axis.set(title=task, xscale="log", xlim=(1000, STEPS), ylim=(-0.05, 1.05))
        axis.spines[["top", "right"]].set_visible(False)
    for axis in axes[1]:
        axis.set_xlabel("Environment steps, warm-up included")
    for axis in axes[:, 0]:
        axis.set_ylabel("Score")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False
    )
    figure.set_layout_engine("tight", rect=(0, 0, 1, 0.94))
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
