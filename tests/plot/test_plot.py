import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.patches import FancyArrowPatch

from voi_torch import StateAbstraction, aggregate, chains, plot
from voi_torch.encoders import GridEncoder, KMeansEncoder, TreeEncoder

CYCLE = np.kron(np.roll(np.eye(3), 1, axis=1), np.full((2, 2), 0.5))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_matrix_is_reordered_and_names_stay_text():
    order, names = [0, 2, 4, 1, 3, 5], ["$a", "$\\b$", "c", "d", "e", "f"]

    ax = plot.matrix(10 * CYCLE[order][:, order], [0, 1, 2, 0, 1, 2], names=names)
    ax.figure.canvas.draw()

    np.testing.assert_allclose(ax.images[0].get_array(), CYCLE)
    assert [label.get_text() for label in ax.get_yticklabels()] == [
        "$a",
        "d",
        "$\\b$",
        "e",
        "c",
        "f",
    ]


def test_the_pictures_show_the_names_of_a_table():
    names = ["a", "b", "c", "$\\d$", "e", "f"]
    frame = pd.DataFrame(CYCLE, names, names)
    result, shuffled = aggregate(frame, 3), frame.iloc[[0, 2, 4, 1, 3, 5], ::-1]

    figure = plot.summary(shuffled, result)
    figure.canvas.draw()

    left, middle, right = figure.axes
    np.testing.assert_allclose(left.images[0].get_array(), CYCLE)
    assert [label.get_text() for label in left.get_yticklabels()] == names
    assert "0\na\nb" in [label.get_text() for label in middle.get_xticklabels()]
    assert "e\nf\n0.00" in [text.get_text() for text in right.texts]
    by_name = plot.matrix(shuffled, dict(zip(names, "xxyyzz", strict=True)))
    np.testing.assert_allclose(by_name.images[0].get_array(), CYCLE)


def test_a_table_is_drawn_as_a_graph_by_name():
    frame = pd.DataFrame([[0.1, 0.9], [0.5, 0.5]], ["phi", "idle"], ["idle", "phi"])

    assert {"phi\n0.90", "idle\n0.50"} <= {text.get_text() for text in plot.graph(frame).texts}


def test_a_map_places_numbered_states_by_their_numbers():
    result = aggregate(pd.DataFrame(CYCLE).iloc[[0, 2, 4, 1, 3, 5]], 3)

    image = plot.group_map(result, (3, 2)).images[0].get_array()

    assert (image[:, 0] == image[:, 1]).all()


def test_a_large_sparse_matrix_is_pooled():
    n = 200_000

    image = plot.matrix(sp.eye_array(n), np.arange(n) % 7).images[0].get_array()

    np.testing.assert_allclose(image, np.eye(400) / 500)


def test_the_curve_and_the_tree_show_the_path():
    result = aggregate(chains.nearly_decomposable([3, 2, 2, 2], 0.1)[0], 4)
    points = [(float(level.information), float(level.distortion)) for level in result.path]

    np.testing.assert_allclose(plot.curve(result, mark=2).lines[0].get_xydata(), points)
    heights = [line.get_ydata()[1] for line in plot.hierarchy(result).lines]
    np.testing.assert_allclose(heights[::-1], [distortion for _, distortion in points[:-1]])


def test_the_graph_has_an_arrow_for_each_move():
    ax = plot.graph(aggregate(CYCLE, 3))

    assert sum(isinstance(patch, FancyArrowPatch) for patch in ax.patches) == 3


@pytest.mark.parametrize("options", [{"n_groups": 1}, {"beta": 3.0}])
def test_the_summary_draws_any_result(options):
    figure = plot.summary(CYCLE, aggregate(CYCLE, **options))
    figure.canvas.draw()

    assert [ax.get_title() for ax in figure.axes] == [
        "States, by group",
        "Hierarchy",
        "Reduced chain",
    ]


def test_a_map_skips_walls():
    image = plot.group_map([0, 1, 0], [[True, False], [True, True]]).images[0].get_array()

    assert (image[0, 0] == image[1, 1]).all()
    assert len(np.unique(image.reshape(-1, 3), axis=0)) == 3


@pytest.mark.parametrize("kind", [GridEncoder, KMeansEncoder, TreeEncoder])
def test_an_encoders_first_axis_runs_across(kind):
    encoder = kind([0, 10], [1, 30], 6)
    left = np.arange(encoder.n_states) == encoder.encode([0.001, 29.9])

    shown = plot.group_map(left, encoder, extent=(0, 1, 10, 30)).images[0].get_array()
    x_low, x_high, y_low, y_high = plot.group_map(left, encoder).images[0].get_extent()

    np.testing.assert_allclose(shown[-1, 0], plt.get_cmap("tab10")(1)[:3])
    assert 0 <= x_low < x_high <= 1 and 10 <= y_low < y_high <= 30


def test_an_abstraction_brings_its_own_encoder():
    abstraction = StateAbstraction(4, 1, encoder=GridEncoder([0, 0], [1, 1], 2))
    abstraction.observe([0, 1, 2, 3], [0] * 4, [0.0] * 4, [1, 2, 3, 0], [False] * 4)
    abstraction.set_labels([0, 0, 1, 1])

    image = plot.group_map(abstraction).images[0].get_array()

    assert (image[0, 0] == image[-1, 0]).all() and (image[0, 0] != image[0, -1]).any()
    assert len(plot.graph(abstraction).patches) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.curve(aggregate(np.stack([CYCLE] * 2), 3)), "not a batch"),
        (lambda: plot.matrix(CYCLE, [0, 1]), "one label"),
        (lambda: plot.group_map([0, 1], (2, 2)), "4 cells, but there are 2"),
        (lambda: plot.group_map([0] * 8, GridEncoder([0] * 3, [1] * 3, 2)), "these have 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
