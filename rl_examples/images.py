"""Find the hidden states behind images of nine mazes, eight of which are distractors.

python rl_examples/images.py --picture mazes.png
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from scipy.sparse.csgraph import shortest_path

import voi_torch.envs  # noqa: F401  Registers the environments.
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    steps: int = 2500
    """Steps of the warm-up."""
    picture: Path | None = None
    """Draw observations, groups and the reduced graph in this file. Needs matplotlib."""
    seed: int = 0
    """Fixes the run."""


def main(args: Args) -> float:
    env = gym.make("voi_torch/NineMazes-v0")
    wrapped = AggregateObservation(env, max_groups=128, warmup_steps=args.steps, seed=args.seed)
    wrapped.reset(seed=args.seed)
    abstraction = wrapped.abstraction

    fresh = [env.reset(seed=args.seed + 1 + i) for i in range(5000)]
    images = np.array([image for image, _ in fresh])
    hidden = np.array([info["hidden_state"] for _, info in fresh])
    groups = abstraction.assign(images).argmax(-1).numpy()
    right = sum(np.bincount(hidden[groups == group]).max() for group in set(groups)) / len(groups)
    print(f"{len(set(groups))} groups for {len(set(hidden))} hidden states")
    print(f"{right:.1%} of fresh images are in their state's group")

    if args.picture:
        draw(images, groups, abstraction.phi.numpy(), args.picture)
    return right


def draw(images: np.ndarray, groups: np.ndarray, phi: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    used = np.unique(groups)
    shown, colours = used[:: len(used) // 4][:4], ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    panels = figure.subfigures(1, 3, wspace=0.06)
    pictures = {
        "Observations": [images[groups == group][0] for group in shown],
        "The mean image of their groups": [images[groups == group].mean(0) for group in shown],
    }
    for panel, (title, four) in zip(panels, pictures.items(), strict=False):
        panel.suptitle(title)
        for axis, image, colour in zip(panel.subplots(2, 2).flat, four, colours, strict=True):
            axis.imshow(np.vstack(np.hsplit(image, 3)), cmap="gray", vmax=4)
            axis.set(xticks=[], yticks=[])
            axis.spines[:].set(color=colour, linewidth=3)

    # Place the groups by their distances in the reduced chain alone.
    linked = phi[np.ix_(used, used)] > 0
    distances = shortest_path(linked, directed=False, unweighted=True)
    centring = np.eye(len(used)) - 1 / len(used)
    places = 30 * np.linalg.eigh(centring @ distances**2 @ centring)[1][:, :2]
    places += np.random.default_rng(0).normal(0, 0.1, places.shape)
    weights = np.where(distances > 0, distances, np.inf)[..., None] ** -2
    for _ in range(500):  # Stress majorisation.
        offsets = places[:, None] - places
        lengths = np.linalg.norm(offsets, axis=2, keepdims=True) + 1e-9
        wishes = places + distances[..., None] * offsets / lengths
        places = (weights * wishes).sum(1) / weights.sum(1)
    panels[2].suptitle(f"The reduced graph: {len(used)} groups")
    axis = panels[2].subplots()
    for ends in np.argwhere(linked):
        axis.plot(*places[ends].T, color="#9ca3af", linewidth=1, zorder=0)
    axis.scatter(*places.T, color="#4b5563", s=12)
    axis.scatter(*places[used.searchsorted(shown)].T, color=colours, s=70)
    axis.set_axis_off()
    axis.set_aspect(1)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(tyro.cli(Args))
