"""``CountTerm`` and ``StepTerm``: groups that an MDP's counts can pay for."""

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks.control_tasks import TASKS
from tests import oracle
from voi_torch import KLTerm, TransitionCounts, aggregate
from voi_torch.abstraction.decoding import decode
from voi_torch.solver import CountTerm, StepTerm


def ring_steps(n_hidden, per_hidden, n_steps, seed):
    """Count steps on a hidden ring, where action 0 goes on and action 1 returns to the start."""
    rng, n = np.random.default_rng(seed), n_hidden * per_hidden
    states, actions = rng.integers(n, size=n_steps), rng.integers(2, size=n_steps)
    hidden = np.where(actions, 0, (states // per_hidden + 1) % n_hidden)
    successors = hidden * per_hidden + rng.integers(per_hidden, size=n_steps)
    entries = (np.ones(n_steps), (states, successors * 2 + actions))
    return scipy.sparse.csr_array(entries, shape=(n, 2 * n)), np.arange(n) // per_hidden


def test_outcomes_are_compared_within_each_action():
    # The kinds differ in what follows each action, but not in their totals. Within a kind, the
    # states differ only in which action they tried more.
    rows = [[30, 0, 0, 3], [3, 0, 0, 30], [0, 3, 30, 0], [0, 30, 3, 0]] * 5

    assert aggregate([CountTerm(rows, n_actions=2)]).labels.tolist() == [0, 0, 1, 1] * 5
    assert aggregate([CountTerm(rows)]).n_groups == 4


@pytest.mark.parametrize(("scale", "n_groups"), [(1, 1), (100, 2)])
def test_a_difference_counts_once_enough_steps_show_it(scale, n_groups):
    rows = scale * np.array([[3, 2], [2, 3]] * 4)

    assert aggregate([CountTerm(rows)]).n_groups == n_groups


@pytest.mark.parametrize("seed", range(3))
def test_hidden_states_are_found_from_the_groups_of_their_successors(device, seed):
    steps, truth = ring_steps(6, 40, 4000, seed)

    result = aggregate([StepTerm(torch.tensor(steps.toarray(), device=device), n_actions=2)])

    assert oracle.ari(truth, result.labels.cpu()) == 1
    assert result.psi.amax(1).mean() > 0.99


def test_steps_with_no_structure_give_one_group():
    assert aggregate([StepTerm(ring_steps(1, 200, 2000, 0)[0], n_actions=2)]).n_groups == 1


def test_max_groups_caps_the_groups():
    steps, _ = ring_steps(6, 40, 4000, 0)

    assert aggregate([StepTerm(steps, n_actions=2)], max_groups=4).n_groups == 4


def test_a_start_is_mended_unless_there_is_no_effort():
    steps, truth = ring_steps(6, 40, 4000, 0)
    terms, start = [StepTerm(steps, n_actions=2)], np.where(np.arange(240) == 100, 0, 5 - truth)

    mended, kept = (aggregate(terms, start=start, effort=effort) for effort in (1, 0))

    assert mended.labels.tolist() == (5 - truth).tolist()
    assert kept.labels.tolist() == start.tolist()
    assert kept.psi[100].argmax() == 3


def test_a_batch_of_steps_is_decoded_member_by_member():
    tables, truths = zip(ring_steps(6, 20, 2400, 0), ring_steps(3, 40, 2400, 1), strict=True)

    result = aggregate([StepTerm(np.stack([table.toarray() for table in tables]), n_actions=2)])

    assert result.labels.tolist() == [truth.tolist() for truth in truths]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CountTerm([[1, 2, 3]], n_actions=2), "3 columns do not divide among 2"),
        (lambda: aggregate([StepTerm([[1, 2], [3, 4]], n_actions=2)]), "too narrow"),
        (lambda: aggregate([CountTerm([[1], [2]]), KLTerm([[1], [2]])]), "Fit them separately"),
        (lambda: aggregate([CountTerm([[1], [2]])], beta=1.0), "set their own β"),
    ],
)
def test_bad_count_terms_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def decoded_ari(task, n_steps, seed):
    env, rng = TASKS[task](seed), np.random.default_rng(seed)
    counts = TransitionCounts(int(env.observation_space.n), int(env.action_space.n))
    state, _ = env.reset(seed=seed)
    for action in rng.integers(env.action_space.n, size=n_steps).tolist():
        successor, reward, terminated, truncated, _ = env.step(action)
        counts.record(state, action, reward, successor, terminated)
        state = env.reset()[0] if terminated or truncated else successor
    states, experience = counts.experience()
    classes = decode(aggregate, experience, None, seed).classes
    return oracle.ari(env.unwrapped.hidden_states[states], classes)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_few_classes_split_on_trust_until_the_evidence_can_see(seed):
    assert decoded_ari("Noisy block MDP", 9000, seed) > 0.85


def test_hidden_states_that_all_look_alike_are_decoded_from_their_successors():
    # Each hidden state leads to the next, and each observation is left and reached equally often.
    rng, truth = np.random.default_rng(0), np.arange(160) // 20
    counts = TransitionCounts(160, 1)
    for _ in range(12):
        successors = np.concatenate([rng.permutation(20) + 20 * k for k in (*range(1, 8), 0)])
        for state, successor in enumerate(successors.tolist()):
            counts.record(state, 0, 0.0, successor, False)

    assert oracle.ari(truth, decode(aggregate, counts.experience()[1], None, 0).classes) == 1
