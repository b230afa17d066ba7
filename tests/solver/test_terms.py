"""Each shortcut of a term, against distortions worked out from scratch."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

from tests import oracle
from voi_torch.chains.rows import DenseRows
from voi_torch.solver import (
    FreeEnergy,
    KLTerm,
    Mover,
    Problem,
    SquaredTerm,
    assign_states,
    best_partners,
    partition,
    propose_splits,
    relax,
    split_strengths,
)
from voi_torch.solver.regroup import merge_bounds

N, M = 14, 4
LABELS = np.arange(N) % M


@pytest.fixture(params=["dense", "sparse"])
def mixed(request, device):
    """A KL term with uneven and empty rows, and a squared term; and their plain distortion."""
    rng = np.random.default_rng(3)
    rows = rng.integers(4, size=(N, 6)) * (rng.random((N, 6)) < 0.6) / 3
    rows[5] = 0
    features, weights = rng.normal(size=(N, 2)), rng.dirichlet(np.ones(N))

    def plain(labels):
        result = 0.0
        for members in oracle.one_hot(labels).T > 0:
            w, r, x = weights[members], rows[members], features[members]
            centre = w @ r / max((w @ r).sum(), 1e-300)
            result += w @ rel_entr(r, r.sum(1, keepdims=True) * centre).sum(1)
            result += w @ np.square(x - w @ x / w.sum()).sum(1)
        return result

    stored = DenseRows(torch.tensor(rows[None], device=device))
    stored = stored.to_sparse() if request.param == "sparse" else stored
    terms = [KLTerm(stored), SquaredTerm(torch.tensor(features, device=device))]
    problem = Problem(torch.tensor(weights, device=device), terms)
    return problem, torch.tensor(LABELS[None], device=device), plain


def test_distortion_adds_up_the_terms(mixed):
    problem, labels, plain = mixed
    assert float(problem.distortion(problem.gather(labels, M))) == pytest.approx(plain(LABELS))


def test_move_costs_give_the_change_in_distortion(mixed):
    problem, labels, plain = mixed
    costs = Mover(problem, M, seed=0).costs(problem.gather(labels, M), labels)[0].cpu().numpy()
    for state, weight in enumerate(problem.weights[0].tolist()):
        for group in range(M):
            change = plain(np.where(np.arange(N) == state, group, LABELS)) - plain(LABELS)
            predicted = weight * (costs[state, group] - costs[state, LABELS[state]])
            assert predicted == pytest.approx(change, abs=2e-4)


def test_move_bounds_never_hide_a_good_move(mixed):
    problem, labels, _ = mixed
    term, groups = problem.terms[0], problem.gather(labels, M)
    exact = term.move_costs(problem.weights, M)(groups.sums[0], groups.alpha, labels)
    gap = term.move_bounds(problem.weights, groups.sums[0], groups.alpha, labels) - exact
    own = torch.nn.functional.one_hot(labels).bool()
    assert gap[own].min() > -1e-9
    assert gap[~own].max() < 0.02


@pytest.mark.parametrize("n", [12, 120])
@pytest.mark.parametrize("sparse", [False, True])
def test_cavity_costs_price_a_state_that_joins_a_soft_group_without_it(device, n, sparse):
    rng = np.random.default_rng(n)
    matrix, weights = rng.dirichlet(np.full(n, 0.3), n), rng.dirichlet(np.full(n, 0.5))
    features, psi = (
        rng.normal(size=(n, 2)) / 4,
        rng.dirichlet(np.full(3, 0.2), (n, 2)).reshape(n, 6),
    )

    def distortion(mass):
        centres = [mass @ x / mass.sum() for x in (matrix, features)]
        return mass @ (rel_entr(matrix, centres[0]).sum(1) + ((features - centres[1]) ** 2).sum(1))

    def cost(state, group):
        others, joined = (np.where(np.arange(n) == state, x, psi[:, group]) for x in (0, 1))
        return (distortion(joined * weights) - distortion(others * weights)) / weights[state]

    rows = DenseRows(torch.tensor(matrix[None], device=device))
    terms = (
        KLTerm(rows.to_sparse() if sparse else rows),
        SquaredTerm(torch.tensor(features, device=device)),
    )
    arguments = (torch.tensor(x[None], device=device) for x in (weights, psi))
    state_weights, memberships = arguments
    found = sum(term.cavity_costs(state_weights, 3)(memberships) for term in terms)[0].cpu().numpy()
    expected = np.array([[cost(state, group) for group in range(6)] for state in range(n)])
    assert np.abs(np.diff(found - expected)).mean() < 0.05 * np.abs(np.diff(expected)).mean()


def test_merge_costs_are_exact_and_above_their_bounds(mixed):
    problem, labels, plain = mixed
    groups = problem.gather(labels, M)
    merged = [[plain(np.where(a == LABELS, b, LABELS)) for b in range(M)] for a in range(M)]
    expected = np.array(merged) - plain(LABELS) + np.diag([np.inf] * M)
    costs, partners = best_partners(problem, groups)
    np.testing.assert_allclose(costs[0].cpu(), expected.min(1))
    assert partners[0].tolist() == expected.argmin(1).tolist()
    assert (merge_bounds(problem, groups)[0].cpu().numpy() <= expected + 1e-12).all()


def test_large_sparse_groups_have_exact_merge_costs(device):
    n = 3000
    ring = torch.eye(n, dtype=torch.float64, device=device)
    ring = DenseRows(((ring.roll(1, 1) + ring.roll(-1, 1)) / 2)[None]).to_sparse()
    problem = Problem(ring.values.new_full((n,), 1 / n), [KLTerm(ring)])
    costs, _ = best_partners(
        problem, problem.gather(torch.arange(n, device=device)[None] // 100, 30)
    )
    # Naming two arcs of 100 states, less the two columns that both reach with half a state each.
    assert costs.cpu().numpy() == pytest.approx((200 - 2) * np.log(2) / n)


def test_split_gains_are_exact(mixed):
    problem, labels, plain = mixed
    splits = propose_splits(problem, labels, M, seed=0)
    after = plain(LABELS + M * splits.side[0].cpu().numpy())
    assert float(splits.gain.sum()) == pytest.approx(plain(LABELS) - after)
    assert (splits.gain > 0).all()


def test_several_terms_split_at_their_critical_beta(mixed):
    problem, _, _ = mixed
    strength, direction = split_strengths(problem, torch.ones_like(problem.weights)[..., None])
    start = torch.cat([0.05 * direction, -0.05 * direction], -1).softmax(-1)
    below, above = (relax(FreeEnergy(problem, k / strength[0]), start)[0] for k in (0.97, 1.03))
    assert below.std(1).max() < 1e-6 < 0.01 < above.std(1).min()


def test_the_search_with_several_terms_leaves_no_good_move(mixed):
    problem, _, plain = mixed
    found = partition(problem, 3)[0].cpu().numpy()
    moved = [np.where(np.arange(N) == i, j, found) for i in range(N) for j in range(3)]
    assert plain(found) <= min(map(plain, moved)) + 1e-9


def test_equal_costs_return_the_group_masses(device):
    alpha = torch.tensor([0.25, 0.75, 0.0], device=device)
    psi = assign_states(torch.ones(4, 3, device=device), alpha, beta=200.0)
    torch.testing.assert_close(psi, alpha.expand(4, 3))
