import numpy as np
import pytest
import scipy.sparse
import torch

from voi_torch.chains.rows import DenseRows
from voi_torch.chains.validation import read_table


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_operation_matches_numpy(device, sparse, dtype):
    rng = np.random.default_rng(0)
    a = rng.random((3, 20, 20)) * (rng.random((3, 20, 20)) < 0.3)
    a[1, 4] = a[2, :, 7] = 0
    x, w, labels = rng.random((3, 20, 4)), rng.random((3, 20)), rng.integers(4, size=(3, 20))

    def t(array):
        return torch.tensor(array, dtype=dtype, device=device)

    def same(found, expected):
        torch.testing.assert_close(found, t(expected))

    rows = DenseRows(t(a)).to_sparse() if sparse else DenseRows(t(a))
    z, at = torch.tensor(labels, device=device), a.transpose(0, 2, 1)
    same(rows.matmul(t(x)), a @ x)
    same(rows.rmatmul(t(x)), at @ x)
    same(rows.row_sums(), a.sum(2))
    same(rows.diagonal(), a.diagonal(0, 1, 2))
    same(rows.scale_rows(t(w)).rmatmul(t(x)), at @ (x * w[..., None]))
    same(rows.column_maxima(t(w)), (a * w[..., None]).max(1))
    same(rows.group_sums(z, t(w), 4), at @ (np.eye(4)[labels] * w[..., None]))
    picked = rows.sum_rows(rows.values * rows.pick(t(x), z))
    same(picked, np.take_along_axis(a @ x, labels[..., None], 2)[..., 0])
    same(rows.cap_diagonal(t(w)).row_sums(), a.sum(2) - (a.diagonal(0, 1, 2) - w).clip(0))
    same(rows.select(torch.tensor([0, 2], device=device)).matmul(t(x[::2])), (a @ x)[::2])


def test_the_sorting_transpose_matches_the_counting_one():
    values = torch.rand(2, 9, 7, generator=torch.Generator().manual_seed(0))
    rows = DenseRows(values * (values > 0.6)).to_sparse()
    by_sort = rows.with_values(rows.values.clone().requires_grad_()).transpose()

    assert torch.equal(by_sort.indptr, rows.transpose().indptr)
    assert torch.equal(by_sort.indices, rows.transpose().indices)
    assert torch.equal(by_sort.values, rows.transpose().values)


def test_large_results_made_in_parts_are_those_of_scipy():
    rng = np.random.default_rng(0)
    n, m = 2**15 + 5, 33
    matrix = scipy.sparse.random_array((n, n), density=34 / n, format="csr", rng=rng)
    rows, _ = read_table(matrix, "The matrix")
    x, labels, weights = rng.random((n, m)), rng.integers(m, size=n), rng.random(n)
    sums = rows.group_sums(torch.tensor(labels[None]), torch.tensor(weights[None]), m)

    np.testing.assert_allclose(rows.matmul(torch.tensor(x[None]))[0], matrix @ x)
    np.testing.assert_allclose(sums[0], matrix.T @ (np.eye(m)[labels] * weights[:, None]))


def test_long_dense_rows_are_added_up_as_numpy_does():
    rng = np.random.default_rng(0)
    values, labels = rng.random((2, 600, 900)), rng.integers(4, size=(2, 600))
    rows, weights = DenseRows(torch.tensor(values)), rng.random((2, 600))
    sums = rows.group_sums(torch.tensor(labels), torch.tensor(weights), 5)

    np.testing.assert_allclose(sums, values.mT @ (np.eye(5)[labels] * weights[..., None]))
    np.testing.assert_allclose(rows.sums_of(torch.square), (values**2).sum(2))
