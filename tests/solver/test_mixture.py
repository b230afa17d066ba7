"""The model of counts, against SciPy's Dirichlet-multinomial, and the loop that fits it."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import gammaln, softmax
from scipy.stats import dirichlet_multinomial

from tests import oracle
from voi_torch.chains.rows import DenseRows
from voi_torch.solver import CountTerm, StepTerm, best_partners
from voi_torch.solver.blocks import ChainMixture
from voi_torch.solver.mixture import Mixture, fit_mixture
from voi_torch.solver.steps import StepMixture, Steps

#: Two multinomials side by side, in the first three columns and the last two.
COUNTS = np.array(
    [[3, 0, 1, 2, 0], [2, 1, 0, 1, 1], [40, 2, 1, 0, 3], [0, 4, 1, 5, 0], [1, 2, 2, 0, 0]]
)
PARTS = [slice(0, 3), slice(3, 5)]
LABELS = np.array([0, 0, 0, 1, 1])


def one_hot(labels):
    return torch.eye(int(max(labels)) + 1)[np.asarray(labels)][None]


def describe(counts, psi, parts=None, prior_mass=1.0):
    rows = DenseRows(torch.tensor(counts, dtype=torch.float32)[None])
    parts = torch.ones(1, counts.shape[1]) if parts is None else parts
    return Mixture(rows, parts, torch.ones(1, len(counts)), psi, prior_mass)


def two_parts(labels, prior_mass):
    parts = torch.tensor([[1.0, 1, 1, 0, 0], [0, 0, 0, 1, 1]])
    return describe(COUNTS, one_hot(labels), parts, prior_mass)


def log_chance_of_a_sequence(counts, prior):
    """SciPy gives the chance of the counts, in any order."""
    orders = gammaln(counts.sum() + 1) - gammaln(counts + 1).sum()
    return dirichlet_multinomial.logpmf(counts, prior, counts.sum()) - orders


def log_evidence(members, prior_mass):
    priors = [prior_mass * COUNTS[:, part].sum(0) / COUNTS[:, part].sum() for part in PARTS]
    sums = [COUNTS[members, part].sum(0) for part in PARTS]
    return sum(map(log_chance_of_a_sequence, sums, priors, strict=False)) + gammaln(members.sum())


def chances_given_the_others(tables, labels):
    """Return the posterior of each state's group, with the state's own counts left out."""
    odds = np.zeros((len(labels), labels.max() + 1))
    for state, group in np.ndindex(odds.shape):
        others = (labels == group) & (np.arange(len(labels)) != state)
        odds[state, group] = np.log(others.sum())
        for table in tables:
            prior = table.sum(0) / table.sum() + table[others].sum(0)
            for column in table[state].nonzero()[0]:
                one_draw = np.eye(len(prior))[column]
                chance = dirichlet_multinomial.logpmf(one_draw, prior + 1e-12, 1)
                odds[state, group] += table[state, column] * chance
    return softmax(odds, axis=1)


@pytest.mark.parametrize("prior_mass", [1.0, 8.0])
def test_the_evidence_is_the_dirichlet_multinomial_of_each_group(prior_mass):
    mixture = two_parts(LABELS, prior_mass)

    expected = [log_evidence(group == LABELS, prior_mass) for group in range(2)]

    np.testing.assert_allclose(mixture.evidence(mixture.groups)[0], expected, rtol=1e-5)


def test_a_merge_costs_the_evidence_that_it_loses():
    mixture = two_parts(LABELS, 1.0)
    apart = log_evidence(LABELS == 0, 1.0) + log_evidence(LABELS == 1, 1.0)

    loss, partner = best_partners(mixture, mixture.groups)

    assert partner.tolist() == [[1, 0]]
    np.testing.assert_allclose(loss[0], apart - log_evidence(LABELS >= 0, 1.0), rtol=1e-4)


def test_the_posterior_multiplies_group_size_and_mean_frequencies():
    # The groups' sums are (3, 1) and (0, 4), and the prior adds (3, 5).
    counts = np.array([[2, 0], [1, 1], [0, 4]])

    psi = describe(counts, one_hot([0, 0, 1]), prior_mass=8.0).posterior()

    odds = 2 * np.array([1 / 4, 1 / 4, 1 / 16]) / np.array([1 / 16, 3 / 16, 81 / 256])
    np.testing.assert_allclose(psi[0, :, 0], odds / (1 + odds), rtol=1e-5)


def test_a_chain_is_described_by_its_counts_to_and_from_each_group():
    links = DenseRows(torch.tensor([[[0.0, 1, 2], [3, 0, 4], [5, 6, 0]]]))

    mixture = ChainMixture(links, one_hot([0, 0, 1]))

    assert mixture.rows.values.tolist() == [[[1, 2, 3, 5], [3, 4, 1, 6], [11, 0, 6, 0]]]


def test_the_posterior_of_steps_leaves_each_state_out():
    rng = np.random.default_rng(0)
    labels = np.array([0, 0, 0, 1, 1, 1])
    steps = rng.poisson(0.4, size=(6, 7, 2))  # The seventh outcome ends the episode.
    rewards = rng.poisson(1.0, size=(6, 3, 2))
    terms = [StepTerm(steps.reshape(6, -1), 2), CountTerm(rewards.reshape(6, -1), 2)]
    going = np.einsum("sta,tg->sga", steps, np.eye(3)[[*labels, 2]])
    coming = np.einsum("sta,sg->tga", steps[:, :6], np.eye(2)[labels]).reshape(6, -1)
    tables = [going[..., 0], going[..., 1], rewards[..., 0], rewards[..., 1], coming]

    psi = StepMixture(Steps(terms), one_hot(labels)).posterior()

    np.testing.assert_allclose(psi[0], chances_given_the_others(tables, labels), atol=1e-5)


def four_kinds(seed):
    """Fifty states of each kind. The last two kinds are one and the same."""
    laws = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6], [0.2, 0.2, 0.6]]
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.multinomial(40, law, size=50) for law in laws]), np.arange(200) // 50


@pytest.mark.parametrize("seed", range(4))
def test_only_a_real_difference_splits(seed):
    counts, kinds = four_kinds(seed)
    mixture, labels = describe(counts, one_hot(kinds // 2)), torch.tensor(kinds // 2)[None]

    shares = mixture.divide(labels, mixture.groups, seed, n_steps=6, n_updates=8)
    gain = mixture.judge(labels, mixture.groups, shares).gain[0]

    assert gain[0] > 0 > gain[1]
    assert oracle.ari(kinds[:100], (shares[0, :100] > 0.5).long()) == 1


@pytest.mark.parametrize("seed", range(4))
def test_only_noise_merges(seed):
    counts, kinds = four_kinds(seed)
    mixture = describe(counts, one_hot(kinds))

    loss, partner = best_partners(mixture, mixture.groups)

    assert (loss[0] < 0).tolist() == [False, False, True, True]
    assert partner[0, 2:].tolist() == [3, 2]


def test_a_cut_is_credited_for_the_states_that_it_leaves_in_doubt():
    counts = np.array([[4, 0], [0, 4], [0, 0]])
    mixture, labels = describe(counts, one_hot([0, 0, 0])), torch.zeros(1, 3, dtype=torch.int64)

    sure, unsure = (
        mixture.judge(labels, mixture.groups, torch.tensor([[0, 1, share]])).gain
        for share in (0.0, 0.5)
    )

    assert float(unsure - sure) == pytest.approx(np.log(2) + 2 * gammaln(1.5), abs=1e-5)


def test_the_first_cut_ignores_how_often_each_multinomial_was_drawn():
    # Half of the states take one action more often. Across those halves, the outcomes differ.
    states = np.arange(40)
    outcomes, tries = np.array([[3, 2], [2, 3]])[states % 2], np.array([[9, 1], [1, 9]])
    counts = (tries[states // 20, :, None] * outcomes[:, None]).reshape(40, 4)
    mixture = describe(counts, one_hot(0 * states), torch.eye(2).repeat_interleave(2, 1))

    shares = mixture.divide(torch.zeros(1, 40, dtype=torch.int64), mixture.groups, 0, 6, 0)

    assert oracle.ari(states % 2, (shares[0] > 0.5).long()) == 1


@pytest.mark.parametrize("n_at_first", [1, 20])
def test_the_fit_reaches_the_true_groups_from_too_few_and_too_many(n_at_first):
    counts, kinds = four_kinds(0)
    start = one_hot(np.arange(200) * n_at_first // 200)

    psi = fit_mixture(partial(describe, counts), start, budget=32, seed=0, max_rounds=32)

    assert oracle.ari(kinds.clip(max=2), psi[0].argmax(1)) == 1


def test_the_last_rounds_make_no_split_that_would_go_untested():
    counts, kinds = four_kinds(0)

    psi = fit_mixture(partial(describe, counts), one_hot(0 * kinds), 32, seed=0, max_rounds=2)

    assert psi.shape[-1] == 1


def test_the_fit_ends_when_states_only_swap_groups():
    counts, kinds = four_kinds(0)
    rounds = []

    def swapping(psi):
        """Let ten states always prefer whichever of the first two groups they are not in."""
        rounds.append(psi)
        mixture = describe(counts, psi)
        update = mixture.posterior()
        update[:, 45:55] = psi[:, 45:55, [1, 0, 2]]
        mixture.posterior = lambda: update
        return mixture

    start = one_hot(kinds.clip(max=2))
    fit_mixture(swapping, start, budget=3, seed=0, max_rounds=32)

    assert len(rounds) <= 4


def test_a_state_that_is_alone_is_not_taken_out_of_its_group():
    terms = [CountTerm([[9, 0], [9, 0], [0, 9]])]

    assert StepMixture(Steps(terms), one_hot([0, 0, 1])).posterior()[0, 2, 1] > 0.99


@pytest.mark.parametrize("spend", [True, False])
def test_young_groups_that_must_fill_a_budget_split_on_trust(spend):
    rng, kinds = np.random.default_rng(0), np.arange(400) % 8
    counts = rng.poisson(20 * np.eye(8)[kinds] + 1)
    widths = []

    def hesitant(psi):
        """Keep the first update unsure, so that the second is not at rest."""
        widths.append(psi.shape[-1])
        mixture = describe(counts, psi)
        if len(widths) == 1:
            mixture.posterior = lambda: 0.8 * one_hot(kinds) + 0.2 / 8
        return mixture

    start = 0.6 * one_hot(kinds) + 0.4 / 8
    fit_mixture(hesitant, start, budget=16, seed=0, max_rounds=8, spend=spend)

    assert (widths[2] > 8) == spend


def test_a_nearly_right_start_takes_one_update():
    counts, kinds = four_kinds(0)
    truth, rounds = kinds.clip(max=2), []
    start = np.where(np.arange(200) % 50 == 0, (truth + 1) % 3, truth)  # 2% are wrong.

    psi = fit_mixture(lambda x: rounds.append(x) or describe(counts, x), one_hot(start), 3, 0, 32)

    assert psi[0].argmax(1).tolist() == truth.tolist()
    assert len(rounds) == 1
