"""A list of terms in place of a chain."""

import numpy as np
import pytest
import scipy.sparse
import torch

from tests import oracle
from voi_torch import KLTerm, SquaredTerm, VoIAggregator, aggregate

PLACES = [[0.0], [2.0], [10.0], [14.0]]
FUTURES = [[1.0, 0.0], [1.0, 0.0], [0.5, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize("form", [np.array, torch.tensor, scipy.sparse.csr_array])
def test_centres_are_weighted_means_side_by_side(device, form):
    module = VoIAggregator(4, 3).to(device)

    result = module.fit([SquaredTerm(PLACES), KLTerm(form(FUTURES))], 2, weights=[1, 1, 3, 1])

    assert module.labels.tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(module.theta.cpu(), [[1, 1, 0], [11, 0.5, 0.5], [0, 0, 0]])
    assert float(result.distortion) == pytest.approx((1 + 1 + 3 + 9) / 6)
    fresh = VoIAggregator(4, 3).to(device)
    fresh.load_state_dict(module.state_dict())
    assert torch.equal(fresh.theta, module.theta)


def test_one_kl_term_is_the_chain():
    matrix, weights = oracle.random_chain(30, seed=0)
    chain, terms = (aggregate(x, 3, weights=weights) for x in (matrix, [KLTerm(matrix)]))

    assert torch.equal(terms.labels, chain.labels)
    torch.testing.assert_close(terms.theta, chain.theta)


def test_a_batch_of_terms_keeps_its_axes():
    places = torch.tensor([[PLACES, [[0.0], [9.0], [1.0], [8.0]]]])

    assert aggregate([SquaredTerm(places)], 2).labels.tolist() == [[[0, 0, 1, 1], [0, 1, 0, 1]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregate([SquaredTerm(PLACES), KLTerm(FUTURES[:3])]), r"Term 1 .*\(3,\)"),
        (lambda: aggregate([SquaredTerm(PLACES), FUTURES]), "Item 1 .* list"),
        (lambda: aggregate([SquaredTerm([[0.0], [np.nan]])]), "Term 0 holds NaN"),
        (lambda: aggregate([KLTerm([[1.0], [-1.0]])]), "negative"),
        (lambda: SquaredTerm([1.0, 2.0]), "one row a state"),
        (lambda: aggregate([SquaredTerm(PLACES)], 2).phi, "no reduced chain"),
    ],
)
def test_bad_terms_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("options", [{}, {"n_groups": 8}, {"n_groups": 8, "inertia": 0.0}])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e6), (torch.float64, -1e9)])
def test_an_offset_changes_only_the_centres(device, dtype, offset, sparse, options):
    rng = np.random.default_rng(0)
    points = 4 * rng.normal(size=(8, 3))[np.arange(200) % 8] + 0.3 * rng.normal(size=(200, 3))
    # Eighths survive the offset in float32. The last column has no offset, and many zeros.
    points = np.column_stack([np.round(8 * points) / 8, np.arange(200) % 2])
    plain = torch.tensor(points, dtype=dtype, device=device)
    shift = plain.new_tensor([offset, offset, offset, 0])
    shifted = (plain + shift).to_sparse() if sparse else plain + shift

    expected, result = (aggregate([SquaredTerm(x)], **options) for x in (plain, shifted))

    assert torch.equal(result.labels, expected.labels)
    torch.testing.assert_close(result.theta, expected.theta + shift)
    torch.testing.assert_close(result.distortion, expected.distortion, rtol=1e-3, atol=0)
