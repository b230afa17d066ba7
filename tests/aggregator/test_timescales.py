import numpy as np
import pytest
import scipy.sparse as sp
import torch

from benchmarks import cases
from voi_torch import SquaredTerm, aggregate, chains, evaluate_partition

WEATHER = np.array([[0.8, 0.2], [0.4, 0.6]])
LUMPABLE = np.kron(WEATHER, [[0.6, 0.4], [0.4, 0.6]])  # Eigenvalues 1, 0.4, 0.2 and 0.08.


def test_the_reduced_chain_keeps_only_the_process_that_its_groups_follow(device):
    P = torch.tensor(LUMPABLE, device=device)

    both = evaluate_partition(torch.stack([P, P]), [[0, 0, 1, 1], [0, 1, 0, 1]]).timescales

    np.testing.assert_allclose(both.chain.cpu(), -1 / np.log([[0.4], [0.4]]))
    np.testing.assert_allclose(both.reduced.cpu(), -1 / np.log([[0.4], [0.2]]))
    np.testing.assert_allclose(aggregate(P.to_sparse(), 2).timescales[0].cpu(), -1 / np.log(0.4))
    assert aggregate(P, 1).timescales.reduced.shape == (0,)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_a_state_that_was_seen_only_last_adds_no_slow_process(store):
    walk = [*chains.sample(LUMPABLE, 20_000, seed=0).tolist(), 4]
    counts = store(chains.count_transitions(walk, 6).numpy())

    for found in aggregate(counts, 2, counts=True).timescales:
        np.testing.assert_allclose(found, -1 / np.log(0.4), 0.05)


def test_terms_have_no_timescales():
    with pytest.raises(ValueError, match="no reduced chain"):
        _ = aggregate([SquaredTerm([[0.0], [1.0]])], 2).timescales


def test_a_large_dense_chain_has_the_timescales_of_its_eigenvalues():
    matrix = cases.dense(700, 4, seed=0, unequal=True).matrix
    moduli = np.sort(np.abs(np.linalg.eigvals(matrix)))[-2:-5:-1]

    np.testing.assert_allclose(chains.timescales(matrix, 3), -1 / np.log(moduli), rtol=1e-8)
