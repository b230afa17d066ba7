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


def with_exits(n_each, n_exits):
    """Count journeys of which ``n_exits`` go on from state 4, which has ``2 n_each`` arrivals."""
    counts = COUNTS.numpy() / 30 * n_each
    counts[4, 1] = n_exits
    return counts


@pytest.mark.parametrize("scale", [1e-6, 1 / 3, 1, 1000])
@pytest.mark.parametrize(("n_each", "n_exits"), [(30, 1), (330, 1), (331, 4), (5003, 20)])
def test_an_end_with_a_few_stray_exits_still_absorbs(n_each, n_exits, scale):
    counts = with_exits(n_each, n_exits)
    if n_exits > 8:  # Small entries show the scale.
        counts[4, :2] = 1, n_exits - 1

    for table in (scale * counts, sp.csr_array(scale * counts), (scale * counts).astype("f4")):
        result = aggregate(table, 4, counts=True)

        assert result.labels.tolist() == [0, 0, 1, 1, 2, 3]
        np.testing.assert_allclose(result.phi[2:], np.eye(4)[2:])
        np.testing.assert_allclose(result.weights, 1 / 6, 1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize("stays", [0, 100_000])
@pytest.mark.parametrize(("n_each", "n_exits"), [(330, 30), (330, 13), (5003, 101), (10, 1)])
def test_a_small_but_real_rate_of_exit_is_kept(n_each, n_exits, stays, scale):
    counts = with_exits(n_each, n_exits)
    counts[4, 4] = stays

    phi = evaluate_partition(scale * counts, range(6), counts=True).phi

    assert float(phi[4, 1]) == pytest.approx(n_exits / (n_exits + stays))


def test_a_state_that_is_seldom_entered_and_seldom_left_is_no_end():
    walk = [0, 1] * 500 + [2] * 5000 + [0, 1] * 500 + [2] * 5000

    phi = evaluate_partition(chains.count_transitions(walk), [0, 0, 1], counts=True).phi

    assert float(phi[1, 0]) == pytest.approx(1 / 9999)


@pytest.mark.parametrize("seed", range(10))
def test_hubs_that_return_few_links_are_no_ends(seed):
    rng, n = np.random.default_rng(seed), 2000
    pull = 1 / np.arange(1, n + 1)
    links = np.arange(n).repeat(3), rng.choice(n, 3 * n, p=pull / pull.sum())
    counts = sp.csr_array((np.ones(3 * n), links), shape=(n, n))
    assert counts.sum(0).max() > 600

    np.testing.assert_allclose(evaluate_partition(counts, np.zeros(n), counts=True).weights, 1 / n)


@pytest.mark.parametrize("lag", [2, 5])
def test_journeys_stay_at_an_end_with_a_stray_exit_at_longer_lags(lag):
    counts = chains.count_transitions(JOURNEYS * 11 + [[0, 1, 0, 4, 1]], lag=lag)

    assert counts[0, 4] / counts[2, 5] == pytest.approx(1, abs=0.01)
    assert evaluate_partition(counts, range(6), counts=True).phi[4, 4] == 1


SOFT = [
    {"beta": 0.0},
    {"beta": 100.0},
    {"beta": 100.0, "n_groups": 4},
    {"beta": 100.0, "max_groups": 4},
    {"beta": 3.0, "n_groups": 4, "penalty": "entropy"},
    {"beta": 5.0, "trace": True},
    {"beta": 5.0, "start": [0, 1, 2, 3, 0, 3]},
    {"beta": 5.0, "start": 0.1 + 0.6 * np.eye(4)[[0, 0, 1, 2, 0, 3]]},
    {"max_information": 1.0},
    {"max_information": 1.0, "n_groups": 4},
]


@pytest.mark.parametrize("options", SOFT)
def test_soft_fits_keep_the_ends_apart_and_absorbing(device, options):
    result = aggregate(COUNTS.to(device), counts=True, **options)
    psi, own = result.psi.cpu(), result.labels[4:].cpu()

    assert psi[:, own].tolist() == np.eye(6)[:, 4:].tolist()
    assert result.phi.cpu()[own, own].tolist() == [1, 1]
    assert result.converged and result.n_groups <= options.get("n_groups", 6)


@pytest.mark.parametrize("options", [{"beta": 100}, {"max_information": 1}])
def test_a_soft_fit_of_named_journeys_does_not_join_a_page_with_its_end(options):
    visits = "home find home left,find home find left,cart pay cart done,pay cart pay done"
    counts = chains.count_transitions([visit.split() for visit in visits.split(",")] * 30)

    result = aggregate(counts, counts=True, **options)
    groups = [result.members(group) for group in range(result.n_groups)]

    assert result.phi.diagonal()[[groups.index(["done"]), groups.index(["left"])]].tolist() == [
        1,
        1,
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{"beta": 4.0, "trace": True}, {"max_information": 1.2}])
def test_the_ordinary_states_of_a_soft_fit_are_at_the_oracles_fixed_point(options, seed):
    P = shop(12, 3, 2, seed)[0]
    counts = (1e5 * P).round() * (np.arange(14) < 12)[:, None]
    result = aggregate(counts, counts=True, **options)
    psi, weights, beta = result.psi.numpy(), result.weights.numpy(), float(result.beta)
    P[:12] = counts[:12] / counts[:12].sum(1, keepdims=True)

    inner, share = psi[:12, psi[:12].any(0)], weights[:12] / weights[:12].sum()
    assert inner.shape[1] == psi.shape[1] - 2 > 1
    np.testing.assert_allclose(oracle.update(P[:12], share, inner, beta), inner, atol=1e-7)
    distortion, nats = oracle.distortion(P, weights, psi), oracle.information(weights, psi)
    if result.trace is None:
        assert 1.199 < nats <= 1.2
    else:
        assert float(result.trace.distortion[-1]) == pytest.approx(distortion)
        assert float(result.trace.free_energy[-1]) == pytest.approx(distortion + nats / beta)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("limit", "n_absorbing"), [(0, 1), (0.3, 0), (0.63, 0), (0.64, 1), (0.86, 1), (0.87, 2), (9, 2)]
)
def test_a_bound_pays_for_the_ends_first(limit, n_absorbing, dtype):
    # The entropy of (2/3, 1/3) is 0.637, and that of (2/3, 1/6, 1/6) is 0.868.
    result = aggregate(COUNTS.to(dtype), counts=True, max_information=limit)

    assert result.information <= limit
    assert (result.phi.diagonal() > 0.9999).sum() == n_absorbing
    assert result.weights[4:].all() == (limit > 0.637)


@pytest.mark.parametrize("options", [{"beta": 6.0, "trace": True}, {"max_information": 1.0}])
def test_members_of_a_soft_batch_have_their_own_ends(options):
    matrices = [shop(14 - k, 2, k, seed=k)[0] for k in (3, 1)] + [oracle.random_chain(14, 0)[0]]
    counts = (5000 * np.stack(matrices)).round()

    batch = aggregate(counts, counts=True, **options)

    for member, table in enumerate(counts):
        single = aggregate(table, counts=True, **options)
        torch.testing.assert_close(batch.psi[member, :, : single.n_groups], single.psi)
        if single.trace:
            assert batch.trace.free_energy[member, -1] == single.trace.free_energy[-1]


def test_soft_refits_and_steps_keep_the_ends_in_their_slots(device):
    module, labels = VoIAggregator(6, 4).to(device), [1, 1, 3, 3, 2, 0]
    module.adopt(COUNTS, labels, counts=True)

    for _ in range(2):
        module.fit(COUNTS, beta=3.0, counts=True, warm_start=True)
        assert module.labels.tolist() == labels
        module.step(COUNTS, 0.01, counts=True)
        assert module.psi.cpu()[:, [2, 0]].tolist() == np.eye(6)[:, 4:].tolist()
