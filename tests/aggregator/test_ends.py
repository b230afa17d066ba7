import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from tests import oracle
from voi_torch import VoIAggregator, aggregate, chains, evaluate_partition

JOURNEYS = [[0, 1, 4], [1, 0, 4], [2, 3, 5], [3, 2, 5]] * 30
COUNTS = chains.count_transitions(JOURNEYS)


def shop(n, m, k, seed):
    """Blocks of ordinary states, each of which leaves for the ``k`` ends in its own way."""
    rng, blocks = np.random.default_rng(seed), np.arange(n) % m
    inside = np.where(blocks[:, None] == blocks, 2.0 * m, 1)
    exits = rng.dirichlet(np.ones(k), m)[blocks] + 0.03
    P = np.eye(n + k)
    P[:n, :n] = 0.9 * inside / inside.sum(1, keepdims=True)
    P[:n, n:] = 0.1 * exits / exits.sum(1, keepdims=True)
    return P, np.append(blocks, m + np.arange(k))


@pytest.mark.parametrize("options", [{}, {"inertia": 0.0}, {"start": [0, 1, 2, 3, 0, 3]}])
def test_the_ends_of_journeys_stay_apart_and_absorb(device, options):
    for counts in (COUNTS, COUNTS.to_sparse(), COUNTS / 3):
        result = aggregate(counts.to(device), 4, counts=True, **options)
        order = result.labels[[0, 2, 4, 5]]

        assert oracle.ari(result.labels.cpu(), [0, 0, 1, 1, 2, 3]) == 1
        expected = [[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 1]]
        np.testing.assert_allclose(result.phi[order][:, order].cpu(), expected, 1e-6)
        np.testing.assert_allclose(result.weights.cpu(), 1 / 6, 1e-6)


@pytest.mark.parametrize(
    ("m", "labels"), [(1, [0] * 6), (3, [0, 0, 1, 1, 2, 2]), (6, [0, 1, 2, 3, 4, 5])]
)
def test_ends_share_a_group_only_when_groups_run_out(m, labels):
    assert aggregate(COUNTS, m, counts=True).labels.tolist() == labels


def test_ends_take_no_group_that_the_other_states_need():
    result = aggregate(COUNTS, 2, counts=True)

    assert result.labels.tolist() == [0, 0, 1, 1, 0, 1]
    np.testing.assert_allclose(result.theta[0], [0.25, 0.25, 0, 0, 0.5, 0])
    assert torch.equal(evaluate_partition(COUNTS, result.labels, counts=True).theta, result.theta)


def test_the_heaviest_of_too_many_ends_keep_their_own_groups():
    counts = np.zeros((7, 7))
    counts[0, 1:] = [20, 90, 30, 80, 40, 50]

    assert aggregate(counts, 4, counts=True).labels.tolist() == [0, 1, 2, 1, 3, 1, 1]


def test_a_state_that_mostly_leads_to_an_end_joins_it_only_for_the_least_distortion():
    P = np.array([[0.1, 0.8, 0.1, 0], [0.8, 0.1, 0.1, 0], [0.01, 0, 0, 0.99], [0, 0, 0, 1]])
    frame = pd.DataFrame(100 * P[:3], list("abc"), [*"abc", "end"])

    assert aggregate(frame, 2, counts=True).members(1) == ["end"]
    assert aggregate(P, 2).labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("scale", [1e-5, 1, 100])
def test_a_network_in_which_some_only_receive_has_no_ends(scale):
    rng = np.random.default_rng(0)
    sending, receiving = rng.lognormal(0, 2, 300), rng.lognormal(0, 0.5, 300)
    links = 1.0 * (rng.random((300, 300)) < 0.03 * sending[:, None] * receiving)
    assert links.sum(0)[links.sum(1) == 0].max() > 30

    weights = aggregate(scale * links, 8, counts=True).weights

    np.testing.assert_allclose(weights, links.sum(1) / links.sum())


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(
    ("n", "m", "k", "size"), [(60, 3, 5, 400), (24, 2, 3, 5000), (500, 4, 2, 2000)]
)
def test_blocks_and_ends_are_found_from_few_or_many_journeys(n, m, k, size, padded, given):
    P, truth = shop(n, m, k, seed=1)
    paths = chains.sample(P, 120, np.arange(size) % n, seed=1).numpy()
    journeys = paths if padded else [path[: (path < n).sum() + 1] for path in paths]

    result = aggregate(chains.count_transitions(journeys), m + k if given else None, counts=True)

    assert oracle.ari(truth, result.labels) == 1
    np.testing.assert_allclose(result.phi.diagonal()[m:], 1)


@pytest.mark.parametrize("m", [5, None])
def test_members_of_a_batch_have_their_own_ends(m):
    matrices = [shop(30 - k, 2, k, seed=k)[0] for k in (3, 1)] + [oracle.random_chain(30, 0)[0]]
    batch = (5000 * np.stack(matrices)).round()

    for counts, labels in zip(batch, aggregate(batch, m, counts=True).labels, strict=True):
        assert torch.equal(aggregate(counts, m, counts=True).labels, labels)


def test_given_partitions_and_refits_have_absorbing_ends_too():
    module = VoIAggregator(6, 4)
    first = module.adopt(COUNTS, [1, 1, 3, 3, 2, 0], counts=True)

    assert evaluate_partition(COUNTS, [0, 0, 0, 0, 1, 1], counts=True).phi[1].tolist() == [0, 1]
    assert torch.equal(module.fit(COUNTS, 4, counts=True, warm_start=True).labels, first.labels)


@pytest.mark.parametrize("per_state", [1, 3, 10])
@pytest.mark.parametrize("length", [2, 5, 1000])
def test_states_that_were_never_left_by_chance_are_no_ends(per_state, length):
    rng, n = np.random.default_rng(length), 1000
    walks = rng.choice(n, (n * per_state // length, length), p=rng.dirichlet(np.ones(n)))
    counts = sp.csr_array(chains.count_transitions(walks, n).numpy())

    weights = evaluate_partition(counts, np.zeros(n), counts=True).weights

    np.testing.assert_allclose(weights, counts.sum(1) / counts.sum())


def test_a_stray_state_among_many_ends_does_not_add_groups():
    counts = np.zeros((9, 9))
    counts[:2, :2], counts[0, 2:] = 500, [200] * 6 + [1]

    result = aggregate(counts, 3, counts=True)

    assert result.n_groups <= 3
    assert result.phi.diagonal().max() == pytest.approx(1)
