"""Updating a partition with ``inertia``, adopting one, and softening one."""

import numpy as np
import pytest
import torch

from tests import oracle
from voi_torch import SquaredTerm, VoIAggregator, aggregate, evaluate_partition


def places(*values):
    return [SquaredTerm([[float(value)] for value in values])]


@pytest.mark.parametrize(("inertia", "group"), [(7.9, 1), (8.1, 0)])
def test_a_state_moves_only_to_save_more_than_the_inertia(inertia, group):
    # The weightless state at 3 lies 9 from its own centre and 1 from the other.
    start, weights = [0, 0, 1], [1, 0, 1]

    result = aggregate(places(0, 3, 4), 2, start=start, weights=weights, inertia=inertia)

    assert result.labels.tolist() == [0, group, 1]


@pytest.mark.parametrize(("min_gain", "n_groups"), [(0.9, 3), (1.1, 2)])
def test_a_free_slot_goes_to_a_split_that_beats_min_gain(min_gain, n_groups):
    # Splitting the first group lowers its mean squared error from 1 to 0. Inertia has no say.
    terms, start = places(0, 2, 50, 50), [0, 0, 1, 1]

    result = aggregate(terms, 3, start=start, inertia=100, min_gain=min_gain)

    assert result.n_groups == n_groups


@pytest.mark.parametrize(("inertia", "traded"), [(23.9, True), (24.1, False)])
def test_a_split_pays_for_its_merge_and_for_the_states_that_change_groups(inertia, traded):
    # The split gains 50 / 4 and the merge costs 2 / 4. Each gives one state of four a new group.
    result = aggregate(places(0, 10, 100, 102), 3, start=[0, 0, 1, 2], inertia=inertia)

    assert oracle.ari([0, 1, 2, 2] if traded else [0, 0, 1, 2], result.labels) == 1


def test_an_update_keeps_the_numbers_of_its_start():
    result = aggregate(places(0, 1, 10, 11, 20), 3, start=[2, 2, 0, 1, 1], inertia=0.1)

    assert result.labels.tolist() == [2, 2, 0, 0, 1]


def test_an_update_without_a_start_grows_from_one_group(device):
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.arange(120) % 8)
    features = torch.tensor(truth[:, None] + rng.normal(0, 0.01, (120, 1)), device=device)

    result = aggregate([SquaredTerm(features)], 20, inertia=0, min_gain=0.01)

    assert oracle.ari(truth, result.labels.cpu()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inertia": 0.1}, "Pass n_groups"),
        ({"n_groups": 2, "inertia": 0.1, "beta": 1.0}, "no beta"),
        ({"n_groups": 2, "inertia": -1}, "inertia must be finite and at least 0"),
        ({"n_groups": 2, "min_gain": 0.1}, "Pass inertia"),
    ],
)
def test_bad_updates_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        aggregate(places(0, 1, 2), **options)


def test_an_adopted_partition_is_kept_however_poor(device):
    chain = [[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    module = VoIAggregator(4, 3).to(device)

    result = module.adopt(chain, [7, 2, 7, 2], weights=[1, 1, 1, 1])

    assert module.labels.tolist() == result.labels.tolist() == [1, 0, 1, 0]
    assert module.alpha.tolist() == [0.5, 0.5, 0]
    assert module.phi.tolist() == [[0.75, 0.25, 0], [0.25, 0.75, 0], [0, 0, 0]]


def test_a_soft_partition_is_adopted_as_it_is():
    module, psi = VoIAggregator(2, 2), [[0.75, 0.25], [0.25, 0.75]]

    module.adopt(places(0, 4), psi)

    assert module.psi.tolist() == psi
    assert module.theta.tolist() == [[1], [3]]


def test_a_partition_with_too_many_groups_is_not_adopted():
    module = VoIAggregator(3, 2)

    with pytest.raises(ValueError, match="max_groups=2"):
        module.adopt(places(0, 1, 2), [0, 1, 2])

    assert module.labels.tolist() == [0, 0, 0]


def test_soft_psi_is_one_update_from_the_hard_groups():
    # The centres are 0 and 2, with weights 2 / 3 and 1 / 3.
    psi = evaluate_partition(places(0, 0, 2), [0, 0, 1]).soft_psi(beta=0.5)

    odds = np.array([[2, np.exp(-2)], [2, np.exp(-2)], [2 * np.exp(-2), 1]])
    np.testing.assert_allclose(psi, odds / odds.sum(1, keepdims=True), atol=0.003)


def test_soft_psi_ranks_each_state_s_own_group_first():
    labels = [0, 0, 1, 0]  # The last state is nearer to group 1.

    psi = evaluate_partition(places(0, 0, 9, 8), labels).soft_psi(beta=1.0)

    assert psi.argmax(1).tolist() == labels
    np.testing.assert_allclose(psi.sum(1), 1)
