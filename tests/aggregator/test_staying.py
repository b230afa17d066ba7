import numpy as np
import pytest
import scipy.sparse as sp
import torch

from tests import oracle
from voi_torch import SquaredTerm, aggregate, evaluate_partition


def lazy(moves, stay=0.95):
    return stay * np.eye(len(moves)) + (1 - stay) * moves / moves.sum(1, keepdims=True)


def migration(seed):
    """Between 51 regions in 4 areas, where 97.7% stay. Movers favour large and near regions."""
    rng, areas = np.random.default_rng(seed), np.arange(51) % 4
    people = rng.lognormal(0, 1, 51)
    moves = people * np.where(areas[:, None] == areas, 8, 1) * rng.gamma(5, size=(51, 51))
    return lazy(moves * (1 - np.eye(51)), 0.977), areas, people


@pytest.mark.parametrize("m", [4, None])
@pytest.mark.parametrize("seed", [0, 2])
def test_a_chain_that_stays_put_can_be_grouped_by_its_moves(m, seed, device):
    P, areas, people = migration(seed)
    counts = np.random.default_rng(seed).poisson(10**5 * people[:, None] * P)

    results = (
        aggregate(torch.tensor(P, device=device), m, by_moves=True),
        aggregate(sp.csr_array(counts), m, counts=True, by_moves=True),
    )

    for result in results:
        assert oracle.ari(areas, result.labels.cpu()) == 1
        assert repr(result).endswith(", by_moves=True)")
    np.testing.assert_allclose(results[0].phi.cpu(), evaluate_partition(P, areas).phi)


def test_by_default_the_rows_decide_and_the_result_names_the_other_call():
    P, areas, _ = migration(0)
    by_rows = aggregate(P, 4)

    batch = aggregate(np.stack([P, lazy(P - np.diag(P.diagonal()), 0.1)]), 4)

    assert by_rows.distortion < evaluate_partition(P, areas).distortion
    assert "equally far apart, so try by_moves=True" in repr(by_rows)
    assert batch.stays_put.tolist() == [True, False]
    assert "by_moves" not in repr(aggregate([SquaredTerm([[0.0], [1.0]])]))


def test_neighbours_on_a_path_stay_together():
    P = lazy(np.eye(12, k=1) + np.eye(12, k=-1))

    assert aggregate(P, 3, by_moves=True).labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_states_that_all_move_alike_are_one_group_unless_more_are_asked_for():
    P = lazy(np.ones((40, 40)))

    assert aggregate(P, by_moves=True).n_groups == 1
    assert [int(aggregate(P, m, by_moves=True).n_groups) for m in (5, 40)] == [5, 40]


def test_a_few_lasting_states_are_not_merged_for_want_of_moves():
    P = [[0.99, 0.01], [0.02, 0.98]]

    assert aggregate(P).labels.tolist() == aggregate(P, 2).labels.tolist() == [0, 1]


def test_ratings_that_rarely_change_keep_default_apart():
    moves = np.eye(7, k=1) + np.eye(7, k=-1)
    moves[2, 3] = moves[3, 2] = 0.1
    P = lazy(moves)
    P[6] = np.eye(7)[6]
    counts = 10**5 * P

    assert aggregate(counts, 3, counts=True, by_moves=True).labels.tolist() == [0, 0, 0, 1, 1, 1, 2]


def test_moves_need_a_chain_and_a_hard_partition():
    with pytest.raises(ValueError, match="terms has no moves"):
        aggregate([SquaredTerm([[0.0], [1.0]])], by_moves=True)
    with pytest.raises(ValueError, match="hard partitions"):
        aggregate(np.eye(2), beta=2.0, by_moves=True)
