import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from voi_torch.encoders import GridEncoder, KMeansEncoder, TreeEncoder

KINDS = {
    "grid": lambda low, high: GridEncoder(low, high, 4),
    "kmeans": lambda low, high: KMeansEncoder(low, high, 20),
    "tree": lambda low, high: TreeEncoder(low, high, 20),
}


def test_a_grid_numbers_cells_row_by_row_and_clips():
    grid = GridEncoder([0, -1], [1, 1], bins=[2, 4])
    points = [[0, -1], [0.49, 0], [0.5, -0.5], [1, 1], [-7, 9]]

    assert grid.encode_batch(points).tolist() == [0, 2, 5, 7, 3]
    assert [grid.encode(point) for point in points] == [0, 2, 5, 7, 3]
    assert grid.centres[5].tolist() == [0.75, -0.25]
    assert not grid.adaptive


def test_a_grid_with_infinite_limits_is_fitted_to_the_data():
    grid = GridEncoder([-np.inf], [np.inf], 2)
    assert grid.adaptive

    grid.fit(np.linspace(100, 300, 201)[:, None])

    np.testing.assert_allclose(grid.edges[0], [101, 200, 299])
    assert not grid.adaptive


def test_kmeans_finds_the_means_and_the_nearest_centre():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(400, 2)) * [0.01, 10] + np.repeat([[0, 0], [1, 900]], 200, axis=0)
    encoder = KMeansEncoder([-np.inf] * 2, np.inf, 2).fit(data)
    queries = rng.random((300, 2)) * [1, 900]

    centres = encoder.centres
    distances = (((queries[:, None] - centres) / data.std(axis=0)) ** 2).sum(-1)

    np.testing.assert_allclose(np.sort(centres, axis=0), data.reshape(2, 200, 2).mean(axis=1))
    assert encoder.encode_batch(queries).tolist() == distances.argmin(axis=1).tolist()


def test_a_tree_tiles_its_range_with_small_boxes_where_the_data_is():
    data = np.random.default_rng(0).normal(size=(5000, 3)) * [1e-3, 1, 1e3]
    encoder = TreeEncoder([-np.inf] * 3, np.inf).fit(data)
    boxes = encoder.boxes
    low, high = boxes[..., 0].min(axis=0), boxes[..., 1].max(axis=0)
    volumes = np.diff(boxes)[..., 0].prod(axis=1)
    inside = data[((data > low) & (data < high)).all(axis=1)]
    own = boxes[encoder.encode_batch(inside)]

    assert len(boxes) == 200
    assert volumes.sum() == pytest.approx((high - low).prod())
    assert ((own[..., 0] <= inside) & (inside < own[..., 1])).all()
    assert volumes[encoder.encode([0, 0, 0])] < volumes.mean() / 3


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 5), st.integers(1, 60), st.sampled_from([0, 1e-9, 1, 1e9]), st.booleans())
def test_any_data_gives_valid_cells_alike_one_by_one_and_batched(kind, axes, count, scale, fit):
    rng = np.random.default_rng(count)
    data = (rng.integers(-3, 4, (count, axes)) * scale).astype(np.float32)
    queries = np.concatenate([data, rng.standard_cauchy((10, axes)), np.full((1, axes), -3e38)])
    encoder = KINDS[kind](np.full(axes, -np.inf), np.inf)
    if fit:
        encoder.fit(data)

    states = encoder.encode_batch(queries)

    assert states.dtype == np.int64
    assert ((states >= 0) & (states < encoder.n_states)).all()
    assert states.tolist() == [encoder.encode(query) for query in queries]


@pytest.mark.parametrize("kind", KINDS)
def test_cells_ignore_torch_modes_and_load_only_into_their_like(kind, device):
    data = torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
    plain = KINDS[kind]([0, 0], [1, 1]).fit(data)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        saved = KINDS[kind]([0, 0], [1, 1]).fit(data.numpy()).half().state_dict()
    loaded = KINDS[kind]([0, 0], [5, 5])
    loaded.load_state_dict(saved)

    assert torch.equal(loaded(data.to(device)), plain(data).to(device))
    with pytest.raises(ValueError, match="The saved encoder is"):
        KINDS[kind]([0], [1]).load_state_dict(saved)


def test_impossible_cells_are_refused():
    with pytest.raises(ValueError, match=r"more than 2\*\*31 cells"):
        GridEncoder(np.zeros(20), 1, 10)
    with pytest.raises(ValueError, match="up to its high"):
        GridEncoder([1], [0], 2)
    with pytest.raises(ValueError, match="Use KMeansEncoder"):
        TreeEncoder(np.zeros(9), 1)
