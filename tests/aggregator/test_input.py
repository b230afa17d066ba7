import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from voi_torch import aggregate, evaluate_partition

GOOD = np.array([[0.5, 0.5, 0.0], [0.5, 0.5, 0.0], [0.0, 0.25, 0.75]])


@pytest.mark.parametrize("store", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0.5, 0.5]], r"square.*\(1, 2\)"),
        ([[1.1, -0.1], [0.5, 0.5]], r"negative entry \(0, 1\): -0.1"),
        ([[0.5, 0.5], [np.nan, 0.5]], r"NaN at entry \(1, 0\)"),
        ([[0.5, np.inf], [0.5, 0.5]], r"infinite entry \(0, 1\)"),
        ([[0.5, 0.5], [0.9, 0.9]], "row 1 sums to 1.8.*counts=True"),
        ([[0.9, 0.5], [0.1, 0.5]], "row 0 sums to 1.4.*transpose"),
        ([[0.5, 0.48], [0.5, 0.5]], "row 0 sums to 0.98"),
        ([[0.5, 0.5], [0.0, 0.0]], "row 1 sums to 0.*diagonal"),
        ([[3, 1], [2, 2]], "counts=True"),
    ],
)
def test_a_bad_matrix_gets_its_cause_and_a_way_out(store, matrix, message):
    with pytest.raises(ValueError, match=message):
        aggregate(store(np.array(matrix)), 2)


def test_an_error_in_a_batch_names_the_member():
    batch = np.tile(GOOD, (2, 3, 1, 1))
    batch[1, 2, 0, 0] = 2
    with pytest.raises(ValueError, match=r"batch index \[1, 2\].*row 0"):
        aggregate(batch)


@pytest.mark.parametrize(
    "matrix",
    [
        np.full((3, 3), 0.3333),
        np.full((3, 3), 0.33),
        np.full((7, 7), 0.1429),
        np.full((10, 10), np.float32(0.1), dtype=float),
        torch.full((7, 7), 1 / 7, dtype=torch.bfloat16),
    ],
)
def test_rounded_rows_are_renormalised(matrix):
    np.testing.assert_allclose(
        aggregate(matrix).theta, np.full((1, len(matrix)), 1 / len(matrix)), 1e-6
    )


def test_a_slightly_negative_entry_is_clipped():
    assert aggregate([[1 + 1e-12, -1e-12], [0.5, 0.5]], 2).theta[0].tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "store",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.lil_matrix,
        lambda x: scipy.sparse.csr_array(
            (np.tile(x / 2, 2).ravel(), [0, 1, 2] * 6, [0, 6, 12, 18])
        ),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).to_sparse_csr(),
        lambda x: torch.tensor(x).to_sparse_csc(),
    ],
)
def test_every_kind_of_storage_gives_the_same_result(store):
    np.testing.assert_allclose(aggregate(store(GOOD), 2).phi, [[1, 0], [0.25, 0.75]])


def test_duplicate_narrow_counts_do_not_overflow():
    entries = (np.array([200, 200, 100, 1], np.uint8), ([0, 0, 0, 1], [0, 0, 1, 1]))
    assert aggregate(scipy.sparse.coo_array(entries), 2, counts=True).theta[0].tolist() == [
        0.8,
        0.2,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_groups": 0}, "n_groups must be at least 1"),
        ({"n_groups": 2.5}, "n_groups must be an integer"),
        ({"beta": -1}, "beta must be finite"),
        ({"beta": 2, "max_information": 1}, "only one"),
        ({"weights": [1, 1]}, "one per state"),
        ({"weights": [1, -1, 1]}, r"weights\[1\] is -1"),
        ({"weights": [0, 0, 0]}, "all zeros"),
        ({"rule": "elbow"}, "rule must be one of"),
        ({"penalty": "entropy"}, "Pass beta and n_groups"),
        ({"start": [0, -1, 1]}, r"start\[1\] is -1"),
        ({"start": [0, 1]}, "one label for each state"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        aggregate(GOOD, **options)


def test_input_past_a_limit_is_refused():
    with pytest.raises(ValueError, match="past the limit of 67,108,864"):
        aggregate(scipy.sparse.coo_array((10**10, 10**10)))
    with pytest.raises(ValueError, match="Ask for at most 2,684"):
        aggregate(scipy.sparse.eye_array(100_000), 5000)
    with pytest.raises(ValueError, match="limited to 16 states"):
        aggregate(np.eye(17), 2, exact=True)
    with pytest.raises(ValueError, match="past the limit of 32,768"):
        evaluate_partition(scipy.sparse.eye_array(40_000), np.zeros(40_000)).lift()


@given(
    st.integers(1, 70),
    st.integers(0, 9999),
    st.sampled_from([0.0, 0.8, 1.0]),
    st.sampled_from([{}, {"n_groups": 2}, {"n_groups": 9}, {"beta": 3.0, "max_groups": 4}]),
    st.sampled_from([np.float32, np.float64]),
    st.booleans(),
)
def test_any_chain_gives_a_proper_reduced_chain(n, seed, zeros, options, dtype, counts):
    matrix = oracle.random_chain(n, seed, zeros=zeros)[0]
    if counts:
        matrix = np.random.default_rng(seed).poisson(3 * matrix)
        matrix[0, -1] += 1
    result = aggregate(matrix.astype(dtype), counts=counts, **options)
    assert result.labels.max() < result.n_groups == len(result.alpha)
    for table in (result.psi, result.theta, result.phi, result.alpha):
        assert table.min() >= 0
        np.testing.assert_allclose(table.sum(-1), 1, atol=1e-5)
    assert 0 <= result.fraction_kept <= 1
