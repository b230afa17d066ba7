import numpy as np
import pytest
import torch
from scipy.stats import dirichlet_multinomial

from voi_torch.chains.rows import DenseRows
from voi_torch.solver.evidence import CountMixture


def mixture(counts):
    table = torch.from_numpy(np.column_stack([counts, counts.sum(1)])).double()
    total_of = torch.full((table.shape[1],), table.shape[1] - 1)
    return CountMixture(DenseRows(table[None]).to_sparse(), total_of)


def test_the_posterior_is_the_dirichlet_multinomial_of_the_other_states():
    counts = np.array([[3, 0, 1], [2, 1, 0], [40, 2, 1], [0, 4, 1], [1, 2, 2]])
    labels, prior = np.array([0, 0, 0, 1, 1]), counts.sum(0) / counts.sum()
    expected = np.zeros((5, 2))
    for state, group in np.ndindex(5, 2):
        others = (labels == group) & (np.arange(5) != state)
        law = dirichlet_multinomial(prior + counts[others].sum(0), counts[state].sum())
        expected[state, group] = law.pmf(counts[state]) * others.sum()

    found = mixture(counts).posterior(torch.from_numpy(labels), 2).exp().numpy()

    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_only_a_real_difference_splits_and_only_noise_merges(seed):
    rng = np.random.default_rng(seed)
    laws = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4], [0.3, 0.3, 0.4]]
    counts = np.concatenate([rng.multinomial(20, law, size=50) for law in laws])
    truth = torch.arange(200) // 50

    side, gain = mixture(counts).splits(truth // 2, 2, seed)
    partners, gains = mixture(counts).merges(truth, 4)

    assert gain[0] > 0 > gain[1]
    assert side[:100].tolist() in ([True] * 50 + [False] * 50, [False] * 50 + [True] * 50)
    assert (gains > 0).tolist() == [False, False, True, True]
    assert partners[2:].tolist() == [3, 2]
