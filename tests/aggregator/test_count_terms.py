"""``CountTerm`` and ``StepTerm``: groups that an MDP's counts can pay for."""

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks import cases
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


def spread_over_actions(counts, n_actions, n_endings, seed):
    """Give each counted step a random action, and let a tenth of them end in one of some ways."""
    rng, steps, n = np.random.default_rng(seed), counts.tocoo(), counts.shape[0]
    states, outcomes = (x.repeat(steps.data.astype(int)) for x in (steps.row, steps.col))
    if n_endings:
        outcomes[::10] = n + rng.integers(n_endings, size=len(outcomes[::10]))
    columns = outcomes * n_actions + rng.integers(n_actions, size=len(states))
    shape = n, (n + n_endings) * n_actions
    return StepTerm(
        scipy.sparse.csr_array((np.ones(len(states)), (states, columns)), shape), n_actions
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("n_actions", "n_endings"), [(1, 0), (1, 2), (3, 1)])
@pytest.mark.parametrize("make", [cases.blocks, cases.metastable])
def test_steps_show_the_blocks_that_their_chain_shows(make, n_actions, n_endings, seed):
    case = make(2000, 8, seed, steps_per_state=40)

    result = aggregate([spread_over_actions(case.matrix, n_actions, n_endings, seed)])

    assert result.n_groups == 8
    assert oracle.ari(case.truth, result.labels) > 0.95


def turning_steps(seed, m=4, n=200):
    """Action ``a`` leads ``a`` blocks on, so that the chain of all actions has no blocks."""
    rng, states, table = np.random.default_rng(seed), np.arange(n), np.zeros((n, n, m))
    for action in [*range(m)] * 5:
        successors = np.roll(rng.permuted(states.reshape(-1, m), axis=0), -action, 1)
        table[states, successors.ravel(), action] += 1
    return table.reshape(n, -1), states % m


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("start", [None, np.zeros(200), np.arange(200) // 100])
def test_blocks_that_only_single_actions_show_are_found(device, start, seed):
    table, truth = turning_steps(seed)

    result = aggregate([StepTerm(torch.tensor(table, device=device), 4)], start=start)

    assert oracle.ari(truth, result.labels.cpu()) == 1


def test_only_the_members_of_a_batch_that_need_another_start_get_it():
    noise = np.random.default_rng(0).poisson(0.025, (200, 800))
    table, truth = turning_steps(0)
    plain = 1.0 * (truth[:, None] == truth.repeat(4))

    result = aggregate([StepTerm(np.stack([plain, noise, table]), 4)])

    assert result.labels.tolist() == [truth.tolist(), [0] * 200, truth.tolist()]


@pytest.mark.parametrize("n_actions", [1, 3])
@pytest.mark.parametrize(("n", "per_state"), [(16, 2), (16, 5), (40, 5), (300, 10), (2000, 30)])
def test_no_start_makes_groups_of_noise(n, per_state, n_actions):
    for seed in range(1 + 100 // n):
        counts = cases.blocks(n, 1, seed, steps_per_state=per_state).matrix
        terms = [spread_over_actions(counts, n_actions, 1, seed)]

        assert aggregate(terms).n_groups == 1
        assert per_state <= 4 or aggregate(terms, start=np.arange(n) % 8).n_groups == 1


def test_steps_that_all_end_the_episode_are_grouped_by_their_endings():
    rows = np.hstack([np.zeros((6, 12)), [[30, 0, 0, 30], [0, 30, 30, 0]] * 3])

    assert aggregate([StepTerm(rows, 2)]).labels.tolist() == [0, 1] * 3
    assert aggregate([StepTerm(np.hstack([rows[:, :12], np.full((6, 4), 30)]), 2)]).n_groups == 1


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
