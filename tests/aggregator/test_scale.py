"""Counts that were multiplied by a factor."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from benchmarks import cases
from benchmarks.peers import information_kept
from tests import oracle
from voi_torch import aggregate, chains

SCALES = [1e-9, 0.005, 0.01, 0.0101, 0.011, 0.013, 0.015, 0.02, 0.3, 1]


def sample(matrix, per_state, seed=0):
    return np.random.default_rng(seed).multinomial(per_state, matrix)


@pytest.mark.parametrize("m", [3, None])
@pytest.mark.parametrize("n", [30, 150])
def test_clear_blocks_are_found_at_every_scale(device, n, m):
    case = cases.dense(n, 3, seed=0)
    scaled = torch.tensor(np.multiply.outer(SCALES, sample(case.matrix, 100)), device=device)

    for labels in aggregate(scaled, m, counts=True).labels:
        assert oracle.ari(case.truth, labels.cpu()) == 1


@pytest.mark.parametrize("scale", [1e-6, 0.02, 0.3])
def test_noise_that_was_scaled_down_is_still_noise(scale):
    assert (
        aggregate(scale * cases.blocks(400, 1, 0, steps_per_state=5).joint, counts=True).n_groups
        == 1
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_with_a_given_count_no_scale_changes_the_groups(dtype):
    counts = cases.blocks(400, 5, seed=0, steps_per_state=15).joint.astype(dtype)
    labels = aggregate(counts, 5, counts=True).labels

    for scale in (1e-7, 0.02, 0.7, 3, 1000):
        assert torch.equal(aggregate(counts * dtype(scale), 5, counts=True).labels, labels)


def test_a_ring_of_heavy_links_is_fitted_as_its_probabilities_are():
    ring = 500 * (np.roll(np.eye(40), 1, 1) + np.roll(np.eye(40), -1, 1))

    best = float(aggregate(ring / 1000, 4).distortion)

    assert aggregate(ring, 4, counts=True).distortion == pytest.approx(best)


def test_weighted_counts_keep_their_scale_however_light_the_lightest():
    case = cases.blocks(2000, 8, seed=1, steps_per_state=45)
    faint = case.joint + 1e-9 * sp.eye_array(2000, k=1)

    assert oracle.ari(case.truth, aggregate(faint, 8, counts=True).labels) > 0.99


def lazy_walk():
    """A walk on a lattice whose states hold it for very different times."""
    moves = cases.grid(16, 1, seed=0).matrix.toarray()
    leaving = np.random.default_rng(0).lognormal(-2, 1, (256, 1)).clip(max=1)
    P = leaving * moves + (1 - leaving) * np.eye(256)
    return [chains.count_transitions(chains.sample(P, 40_000, seed=s), 256).numpy() for s in (0, 1)]


def words():
    """Eight kinds of state, each with successors of its own. A few states take most steps."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 1001)
    rows = shares * rng.gamma(0.1, size=(8, 1000))
    joint = shares[:, None] * (rows / rows.sum(1, keepdims=True))[rng.integers(8, size=1000)]
    return rng.poisson(1000 * joint, (2, 1000, 1000))


@pytest.mark.parametrize("scale", [0.02, 1])
@pytest.mark.parametrize("draw", [lazy_walk, words])
def test_where_there_are_no_blocks_new_steps_are_predicted_as_by_the_rows(draw, scale):
    seen, new = draw()
    rows = cases.Case(seen, 8)

    counted = aggregate(scale * seen, 8, counts=True).labels
    plain = aggregate(rows.matrix, 8, **rows.options).labels

    assert information_kept(new, counted) > 0.97 * information_kept(new, plain)
