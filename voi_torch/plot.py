"""Pictures of an aggregation. Needs the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes. A group has the same colour
in every picture. Where the states have names, the pictures show them.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import scipy.sparse as sp

from voi_torch.aggregator import Aggregation
from voi_torch.chains.linear import entry_rows
from voi_torch.chains.names import States, by_state, is_instance, is_named, match, read_labels
from voi_torch.chains.states import read_states, to_numpy
from voi_torch.chains.tables import unwrap
from voi_torch.chains.validation import read_links

try:
    import matplotlib.pyplot as plt
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install 'voi-torch[plot]'.") from error
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, Rectangle

__all__ = ["curve", "graph", "group_map", "hierarchy", "matrix", "summary"]

_PIXELS = 400
_MOST_NAMES = 40
_MOST_NOTES = 12
_MOST_ARROWS = 300
_MOST_MEMBERS = 3
_MOST_LETTERS = 14
_BEND = 0.15
_INK = "0.25"


def matrix(
    transitions: Any, groups: Any, *, names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a transition or count matrix with its states in the order of their groups.

    Above 400 states a pixel is the mean over several, so sparse input is never made dense.

    Args:
        transitions: One ``[n, n]`` matrix, dense or sparse. Rows are scaled to sum to 1.
        groups: An ``Aggregation``, or labels ``[n]``.
        names: What to call the states, if not by their own names. Shown for up to 40 states.
        ax: Where to draw.
    """
    rows, batch_shape, states = read_links(transitions)
    labels, n = _labels(groups, states), rows.shape[1]
    if names is not None:
        names = by_state(names, states, "names")
    elif is_named(states):
        names = states
    elif isinstance(groups, Aggregation) and is_named(groups.states):
        names = [groups.states[i] for i in match(groups.states, states, "groups")]
    if batch_shape or labels.shape != (n,) or (names is not None and len(names) != n):
        raise ValueError(
            f"The matrix has shape {(*batch_shape, n, n)} and the labels {labels.shape}. "
            "Pass one chain, with one label (and name) for each state."
        )
    order, side = labels.argsort(stable=True), min(n, _PIXELS)
    pixel = order.argsort() * side // n
    pool = sp.csr_array((1 / np.bincount(pixel)[pixel], (np.arange(n), pixel)))
    chain = rows.to_scipy()
    chain.data /= chain.sum(axis=1)[entry_rows(chain)]
    image = (pool.T @ chain @ pool).toarray()

    ax = _axes(ax)
    # A few large entries would otherwise leave the rest white.
    top = np.quantile(image[image > 0], 0.99) if n > _MOST_NAMES else image.max()
    shown = ax.imshow(image, cmap="Greys", norm=PowerNorm(0.5, 0, top), extent=(0, n, n, 0))
    ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="probability")
    used, sizes = np.unique(labels, return_counts=True)
    starts = sizes.cumsum() - sizes
    for start, size, colour in zip(starts.tolist(), sizes.tolist(), _colours(used), strict=True):
        ax.add_patch(Rectangle((start, start), size, size, fill=False, edgecolor=colour, lw=2))
        for corner, shape in (
            ((start, -0.035 * n), (size, 0.025 * n)),
            ((-0.035 * n, start), (0.025 * n, size)),
        ):
            ax.add_patch(Rectangle(corner, *shape, facecolor=colour))
    each = n <= _MOST_NAMES
    wide = sizes >= n / _MOST_NAMES
    ticks = np.arange(n) + 0.5 if each else (starts + sizes / 2)[wide]
    text = [str(i if names is None else names[i]) for i in order] if each else used[wide]
    style: dict[str, Any] = {"parse_math": False, "fontsize": "small"}
    ax.set_xticks(ticks, text, rotation=90 if names is not None else 0, **style)
    ax.set_yticks(ticks, text, **style)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    unit = "state" if each else "states, by group"
    ax.set(xlim=(-0.04 * n, 1.005 * n), ylim=(1.005 * n, -0.04 * n))
    ax.set(xlabel=f"to {unit}", ylabel=f"from {unit}")
    return ax


def curve(result: Aggregation, *, mark: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw distortion against information, with a point where each new group appears.

    Args:
        result: The curve ends at its level. Aggregate with more groups to see past the knee.
        mark: A group count to single out, such as the one that ``aggregate`` chose.
        ax: Where to draw.
    """
    _labels(result)
    counts, betas, distortions, informations = _path(result)
    if mark is not None and not 1 <= mark <= len(counts):
        raise ValueError(f"mark is {mark}, but the curve has 1 to {len(counts)} groups.")
    ax = _axes(ax)
    ax.plot(informations, distortions, "o-", color=_INK, markersize=4)
    points = np.stack([informations, distortions], axis=1)
    spread = np.maximum(np.ptp(points, axis=0), 1e-12)
    noted: list[int] = []
    for k in [*([] if mark is None else [int(mark) - 1]), *range(len(counts))]:
        gaps = np.abs(points[noted] - points[k]) / spread
        if not ((gaps[:, 0] < 0.45) & (gaps[:, 1] < 0.06)).any():
            noted.append(k)
            text = f"{k + 1} at β = {betas[k]:.3g}" if k else "1 group"
            ax.annotate(text, points[k], (5, 4), textcoords="offset points", fontsize="small")
    if mark is not None:
        ax.plot(*points[int(mark) - 1], "o", markersize=11, fillstyle="none", color="tab:red")
    ax.margins(0.06, 0.1)
    ax.set_xlim(right=informations[-1] + 0.2 * spread[0] + 0.01)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel="information (nats)", ylabel="distortion (nats)")
    return ax


def hierarchy(result: Aggregation, *, ax: Axes | None = None) -> Axes:
    """Draw the tree of splits. Each hangs at the distortion that it starts from, with its β."""
    leaves = _labels(result)
    _, betas, distortions, _ = _path(result)
    used, first, sizes = np.unique(leaves, return_index=True, return_counts=True)
    levels = np.stack([to_numpy(level.labels, "labels")[first] for level in result.path])
    order = np.lexsort(levels[::-1])
    x, y = order.argsort().astype(float), np.full(len(used), distortions[-1])
    ax = _axes(ax)
    ax.scatter(x.copy(), y.copy(), c=_colours(used), s=min(120, 3000 / len(used)), zorder=3)
    for k in range(len(levels) - 1, 0, -1):
        for parent in np.unique(levels[k - 1]):
            members = levels[k - 1] == parent
            if np.ptp(levels[k][members]):
                a, b = (members.nonzero()[0][pick(x[members])] for pick in (np.argmin, np.argmax))
                height = distortions[k - 1]
                ax.plot(x[[a, a, b, b]], [y[a], height, height, y[b]], color=_INK, lw=1.2)
                x[members], y[members] = (x[a] + x[b]) / 2, height
                if k < _MOST_NOTES and height - distortions[-1] > 0.05 * np.ptp(distortions):
                    note = f"β = {betas[k]:.3g}"
                    at = (x[a], height)
                    ax.annotate(note, at, (3, 3), textcoords="offset points", fontsize="small")
    few = len(used) <= _MOST_NOTES
    text = [f"{used[i]}\n({sizes[i]:,})" if few else str(used[i]) for i in order]
    if few and is_named(result.states):
        text = [f"{used[i]}\n{_members(result, used[i])}" for i in order]
    shown = len(used) if len(used) <= _MOST_NAMES else 0
    size = "small" if few else "xx-small"
    ax.set_xticks(range(shown), text[:shown], fontsize=size, parse_math=False)
    ax.margins(0.08)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel="group (states)" if few else "group", ylabel="distortion (nats)")
    return ax


def graph(reduced: Any, *, threshold: float = 0.02, ax: Axes | None = None) -> Axes:
    """Draw the reduced chain. A node's area is its weight, and its caption the chance of staying.

    Args:
        reduced: An ``Aggregation``, a ``StateAbstraction``, or a matrix ``[m, m]``.
        threshold: Moves rarer than this are left out, but never a group's likeliest way out.
        ax: Where to draw.
    """
    table = unwrap(reduced)
    names = table.states if table.states is not None and is_named(table.states) else None
    if table.states is not None:
        chain = read_links(reduced)
        reduced = unwrap(chain._replace(rows=chain.rows.walk()).matrix()).matrix
    phi = to_numpy(getattr(reduced, "phi", reduced), "phi")
    if phi.ndim != 2 or phi.shape[0] != phi.shape[1]:
        raise ValueError(f"phi has shape {phi.shape}. Pass one square matrix, not a batch.")
    alpha = to_numpy(getattr(reduced, "alpha", np.ones(len(phi))), "alpha")
    present = np.isin(np.arange(len(phi)), _labels(reduced)) if hasattr(reduced, "labels") else True
    used = ((alpha > 0) & present).nonzero()[0]
    phi, alpha, m = phi[np.ix_(used, used)], alpha[used], len(used)
    moves = phi - np.diag(phi.diagonal())

    tour = [0]  # Following the strongest links puts related groups side by side.
    for _ in range(m - 1):
        links = moves[tour[-1]] + moves[:, tour[-1]] / 2
        links[tour] = -1
        tour.append(int(links.argmax()))
    rank = np.argsort(tour)
    angles = np.pi / 2 - 2 * np.pi * rank / m
    places = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    radii = min(0.22, 2 / m) * np.sqrt(alpha / alpha.max()).clip(min=0.45)

    ax, colours, few = _axes(ax), _colours(used), m <= _MOST_NOTES
    lists_members = few and isinstance(reduced, Aggregation) and is_named(reduced.states)
    nodes = [Circle(tuple(places[i]), radii[i], color=colours[i], zorder=3) for i in range(m)]
    for i, node in enumerate(nodes):
        ax.add_patch(node)
        if few:
            centred: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small"}
            ax.annotate(str(used[i]), node.center, color="white", weight="bold", **centred)
        if m <= 2 * _MOST_NAMES:
            caption, size = (f"{phi[i, i]:.2f}", "small") if few else (str(used[i]), "xx-small")
            if names is not None:
                caption = f"{names[int(used[i])]}\n{caption}" if few else str(names[int(used[i])])
            elif lists_members:
                caption = f"{_members(reduced, int(used[i]))}\n{caption}"
            _write_beside(ax, caption, places[i] * (1 + radii[i]), places[i], color=_INK, size=size)
    drawn = np.argwhere((moves > 0) & (moves >= np.minimum(threshold, moves.max(1, keepdims=True))))
    for i, j in sorted(drawn.tolist(), key=lambda edge: moves[*edge])[-_MOST_ARROWS:]:
        strength = np.sqrt(moves[i, j] / moves.max())
        arrow = FancyArrowPatch(
            places[i],
            places[j],
            patchA=nodes[i],
            patchB=nodes[j],
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={_BEND}",
            mutation_scale=13 if few else 6,
            linewidth=(2.8 if few else 1.2) * strength,
            color=colours[i],
        )
        ax.add_patch(arrow)
        if m <= 8 and (rank[i] - rank[j]) % m in (1, m - 1):
            # Numbers would collide inside the ring, so only neighbours get them, outside it.
            chord = places[j] - places[i]
            outward = chord[::-1] * (1, -1) * (-1 if m > 2 and (rank[j] - rank[i]) % m == 1 else 1)
            at = places[i] + 0.36 * chord + _BEND / 2 * outward
            _write_beside(ax, f"{moves[i, j]:.2g}", at, outward, color=colours[i], size="small")
    reach = 2.1 if lists_members or (few and names) else 1.5 if few else 1.2
    ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    ax.set_axis_off()
    return ax


def group_map(
    groups: Any,
    layout: Any = None,
    *,
    extent: tuple[float, float, float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour a grid, or the plane of a two-dimensional encoder, by group.

    Args:
        groups: An ``Aggregation``, a ``StateAbstraction``, or labels ``[n]``.
        layout: ``(rows, columns)`` for states in row-major order; a boolean array that is true at
            the cells that are states; or an encoder. By default the abstraction's encoder.
        extent: For an encoder, ``(x_low, x_high, y_low, y_high)``. By default, its cells' range.
        ax: Where to draw.
    """
    n = len(groups) if isinstance(groups, Sized) else len(getattr(groups, "states", ()))
    labels = _labels(groups, range(n) if n else None)
    layout = getattr(groups, "encoder", None) if layout is None else layout
    if layout is None:
        raise ValueError("Pass the layout: (rows, columns), a boolean mask, or an encoder.")
    is_encoder = hasattr(layout, "encode_batch")
    if is_encoder:
        extent = _extent(layout) if extent is None else extent
        steps = (np.arange(_PIXELS) + 0.5) / _PIXELS
        xs, ys = (low + (high - low) * steps for low, high in (extent[:2], extent[2:]))
        states = layout.encode_batch(np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2))
        states, size = states.reshape(_PIXELS, _PIXELS), layout.n_states
    else:
        mask = to_numpy(layout, "layout")
        mask = np.ones(read_states(mask, "layout"), bool) if mask.shape == (2,) else mask != 0
        if mask.ndim != 2:
            raise ValueError(f"layout has shape {mask.shape}. Pass (rows, columns) or a 2-D mask.")
        states, size = np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1), mask.sum()
    if size != len(labels):
        raise ValueError(f"The layout has {size} cells, but there are {len(labels)} labels.")
    image = np.where((states >= 0)[..., None], _colours(labels[states]), 0.2)
    ax = _axes(ax)
    if is_encoder:
        ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="nearest")
        ax.set(xlabel="observation[0]", ylabel="observation[1]")
    else:
        ax.imshow(image, interpolation="nearest")
        ax.set(xticks=[], yticks=[])
    return ax


def summary(transitions: Any, result: Aggregation, *, names: Sequence[Any] | None = None) -> Figure:
    """Return a figure of the matrix, the hierarchy and the reduced chain, side by side."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.9), layout="constrained")
    matrix(transitions, result, names=names, ax=left).set_title("States, by group")
    hierarchy(result, ax=middle).set_title("Hierarchy")
    graph(result, ax=right).set_title("Reduced chain")
    return figure


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(5.6, 4.6), layout="constrained")[1] if ax is None else ax


def _write_beside(ax: Axes, text: str, at: np.ndarray, toward: np.ndarray, **style: Any) -> None:
    dx, dy = toward / np.hypot(*toward)
    ha = "left" if dx > 0.35 else "right" if dx < -0.35 else "center"
    va = "bottom" if dy > 0.35 else "top" if dy < -0.35 else "center"
    offset = (3 * dx, 3 * dy)
    style.update(ha=ha, va=va, parse_math=False)
    ax.annotate(text, (at[0], at[1]), offset, textcoords="offset points", **style)


def _members(result: Aggregation, group: int) -> str:
    """Name a group's heaviest states, one to a line."""
    inside = (_labels(result) == group).nonzero()[0]
    weights = to_numpy(result.weights, "weights")[inside]
    heaviest = inside[np.argsort(weights, descending=True, stable=True)]
    shown = len(inside) if len(inside) <= _MOST_MEMBERS else _MOST_MEMBERS - 1
    names = [str(result.states[i]) for i in heaviest[:shown]]
    lines = [x if len(x) <= _MOST_LETTERS else x[: _MOST_LETTERS - 1] + "…" for x in names]
    return "\n".join(lines + [f"+{len(inside) - shown:,} more"] * (shown < len(inside)))


def _labels(groups: Any, states: States | None = None) -> np.ndarray:
    """Return the labels in the order of ``states``, or in their own."""
    if isinstance(groups, Aggregation) and states is not None:
        groups = groups.labels[..., match(groups.states, states, "groups")]
    elif not is_instance(groups, "pandas", "Series"):
        groups = getattr(groups, "labels", groups)
    labels = read_states(
        groups if states is None else read_labels(groups, states, "groups"), "labels"
    )
    if labels.ndim != 1:
        raise ValueError(f"labels has shape {labels.shape}. Plot one chain, not a batch.")
    return labels


def _path(result: Aggregation) -> np.ndarray:
    """Return the group counts, critical betas, distortions and informations, ``[4, levels]``."""
    return np.array([[float(value) for value in level[:4]] for level in result.path]).T


def _colours(labels: np.ndarray) -> np.ndarray:
    """Return RGB colours: ten familiar ones, then hues spread by the golden ratio."""
    hsv = np.stack(
        [labels * 0.618034 % 1, 0.3 + 0.25 * (labels % 3), 0.95 - 0.3 * (labels // 3 % 2)], -1
    )
    familiar = plt.get_cmap("tab10")(labels % 10)[..., :3]
    return np.where((labels < 10)[..., None], familiar, hsv_to_rgb(hsv))


def _extent(encoder: Any) -> tuple[float, float, float, float]:
    if hasattr(encoder, "edges"):
        axes = encoder.edges
    elif hasattr(encoder, "centres"):
        axes = list(encoder.centres.T)
    elif hasattr(encoder, "boxes"):
        axes = list(encoder.boxes.swapaxes(0, 1))
    else:
        raise ValueError(f"{type(encoder).__name__} has no range. Pass a grid layout, or extent.")
    if len(axes) != 2:
        raise ValueError(f"A map needs observations of 2 numbers, but these have {len(axes)}.")
    return *np.minmax(axes[0]), *np.minmax(axes[1])
