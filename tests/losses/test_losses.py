import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from scipy.special import rel_entr
from torch.nn.functional import one_hot

from rl_examples import train_encoder
from voi_torch import chains, losses

STORES = [np.asarray, sp.csr_array]
CYCLE = np.kron(np.roll(np.eye(3), 1, axis=1), np.full((2, 2), 0.5))


def by_definition(psi, P, weights):
    joint = weights[:, None] * psi
    theta = (joint / joint.sum(0)).T @ P
    costs = rel_entr(P[:, None], theta).sum(-1)
    return (joint * costs).sum(), (weights[:, None] * rel_entr(psi, joint.sum(0))).sum()


def random_case(seed, n=7, m=3):
    rng = np.random.default_rng(seed)
    P = rng.random((n, n)) * (rng.random((n, n)) < 0.4) + np.roll(np.eye(n), 1, axis=1)
    return rng.dirichlet(np.ones(m), n), P / P.sum(1, keepdims=True), rng.dirichlet(np.ones(n))


@pytest.mark.parametrize("store", STORES)
def test_values_match_the_definitions(store, device):
    psi, P, weights = random_case(0)
    D, information = by_definition(psi, P, weights)
    psi = torch.tensor(psi, device=device)

    assert losses.distortion(psi, store(P), weights).item() == pytest.approx(D)
    assert losses.information(psi, weights).item() == pytest.approx(information)
    assert losses.free_energy(psi, store(P), 4, weights).item() == pytest.approx(
        D + information / 4
    )


def test_batches_of_chains_and_of_partitions():
    psi, P, weights = map(np.stack, zip(*map(random_case, range(3)), strict=True))

    each = losses.distortion(torch.tensor(psi), P, weights)
    shared = losses.distortion(torch.tensor(psi), sp.csr_array(P[0]), weights[0])

    np.testing.assert_allclose(
        each, [by_definition(*x)[0] for x in zip(psi, P, weights, strict=True)]
    )
    np.testing.assert_allclose(shared, [by_definition(x, P[0], weights[0])[0] for x in psi])


@pytest.mark.parametrize("store", STORES)
def test_first_and_second_derivatives(store):
    psi, P, _ = random_case(1)
    loss, logits = losses.ChainLoss(store(P)), torch.tensor(psi).log().requires_grad_()

    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: loss.free_energy(x.softmax(-1), 3.0), logits)


@pytest.mark.parametrize("store", STORES)
def test_gradients_are_finite_at_zeros_and_empty_groups(store):
    psi = one_hot(torch.arange(6) // 2, 4).float().requires_grad_()

    values = [
        losses.free_energy(psi, store(CYCLE), 2.0),
        losses.sampled_free_energy(psi, [2, 2, 4, 4, 0, 0], 2.0),
        losses.predictive_information(psi, psi.roll(2, 0)) / 2,
    ]

    for value in values:
        assert value.item() == pytest.approx(math.log(3) / 2)
        assert torch.autograd.grad(value, psi)[0].isfinite().all()


def test_samples_give_the_loss_of_their_counts():
    psi, P, _ = random_case(2)
    path, psi = chains.sample(P, 500, seed=0), torch.tensor(psi, requires_grad=True)
    states, successors = path[:-1], path[1:]

    exact = losses.ChainLoss(chains.count_transitions(path), counts=True).free_energy(psi, 3.0)
    sampled = losses.sampled_free_energy(psi[states], successors * 10**12, 3.0, states)
    shifted = losses.sampled_free_energy(psi[states], successors, 3.0)

    torch.testing.assert_close(sampled, exact)
    torch.testing.assert_close(torch.autograd.grad(shifted, psi), torch.autograd.grad(exact, psi))


def test_a_sparse_chain_too_large_to_be_dense():
    n = 300_000
    ring = sp.csr_array((np.ones(n), np.roll(np.arange(n), -1), np.arange(n + 1)))
    psi = torch.full((n, 2), 0.5, requires_grad=True)

    loss = losses.distortion(psi, ring, np.ones(n))
    loss.backward()

    assert loss.item() == pytest.approx(math.log(n), rel=1e-5)
    assert psi.grad.isfinite().all()


@pytest.mark.parametrize("store", STORES)
def test_autocast_and_inference_mode_change_nothing(store):
    psi, P, _ = random_case(3)
    psi = torch.tensor(psi, dtype=torch.float32, requires_grad=True)
    expected = losses.free_energy(psi, store(P), 2.0)
    with torch.inference_mode():
        loss = losses.ChainLoss(store(P))
        loss.free_energy(psi, 2.0)

    with torch.autocast("cpu"):
        found = loss.free_energy(psi, 2.0)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, psi), torch.autograd.grad(expected, psi))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.information(torch.tensor([[0.5, 0.5], [2, -1]])), r"psi\[1\].*softmax"),
        (lambda: losses.information(torch.tensor([0, 1])), "one_hot"),
        (lambda: losses.distortion(torch.eye(5), CYCLE), "each of the 6 states"),
        (lambda: losses.free_energy(torch.eye(6), CYCLE, 0), "beta must be positive"),
        (lambda: losses.sampled_distortion(torch.eye(2), [0]), "one id for each"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_example_encoder_assigns_unseen_observations():
    assert train_encoder.main(train_encoder.Args(updates=200)) > 0.95


def test_controlled_information_counts_what_actions_steer_and_no_distractor():
    # The first bit becomes the action. The second is a distractor that never changes.
    own, other, actions = torch.cartesian_prod(*[torch.arange(2)] * 3).T
    groupings = [(own, actions), (other, other), (2 * own + other, 2 * actions + other)]
    psi, next_psi = (torch.eye(4)[torch.stack(x)] for x in zip(*groupings, strict=True))
    found = losses.controlled_information(psi.requires_grad_(), actions, next_psi)

    assert (found / torch.tensor(2.0).log()).tolist() == pytest.approx([1, 0, 1], abs=1e-5)
    assert losses.predictive_information(psi, next_psi)[1] > 0.69
    assert torch.autograd.grad(found.sum(), psi)[0].isfinite().all()


@pytest.mark.parametrize("counts", [False, True])
def test_weights_are_matched_to_the_states_by_name(counts):
    frame = pd.DataFrame([[0.1, 0.9], [0.5, 0.5]], ["work", "idle"], ["idle", "work"])

    loss = losses.ChainLoss(frame, pd.Series({"idle": 1, "work": 3}), counts=counts)

    assert loss.weights.tolist() == [0.75, 0.25]
