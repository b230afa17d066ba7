import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.abstraction.helpers import same_state
from voi_torch import TransitionCounts

STEPS = st.lists(
    st.tuples(
        st.integers(0, 4),
        st.integers(0, 1),
        st.floats(-10, 10),
        st.integers(0, 4),
        st.booleans(),
        st.booleans(),
    ),
    min_size=1,
    max_size=60,
)
FORGETTING = st.sampled_from([None, 0.5, 0.97])


def counted(steps, n_states=5, forgetting=None):
    counts = TransitionCounts(n_states, 2, forgetting)
    for step in steps:
        counts.record(*step)
    return counts


def entries(counts):
    tensor = counts.to_tensor()
    return dict(zip(map(tuple, tensor.indices().T.tolist()), tensor.values().tolist(), strict=True))


@given(STEPS, st.sampled_from([5, 10**6, 10**15]))
def test_counts_match_a_counter_however_many_states_are_allowed(steps, n_states):
    offset = n_states - 5
    steps = [(s + offset, a, r, t + offset, *flags) for s, a, r, t, *flags in steps]
    counts = counted(steps, n_states)

    states, experience = counts.experience()
    found = Counter()
    for source, action, successor, weight in zip(
        states[experience.sources].tolist(),
        experience.actions.tolist(),
        states[experience.successors].tolist(),
        experience.weights,
        strict=True,
    ):
        found[source, action, successor] += weight
    assert found == Counter((s, a, t) for s, a, _, t, *_ in steps)
    assert counts.steps == len(steps)


@given(STEPS, FORGETTING, st.integers(1, 20))
def test_batching_and_flushing_change_no_bit(steps, forgetting, size):
    batched = TransitionCounts(5, 2, forgetting)
    for first in range(0, len(steps), size):
        batched.observe(*zip(*steps[first : first + size], strict=True))
        batched.flush()

    assert same_state(batched.state_dict(), counted(steps, 5, forgetting).state_dict())


@given(STEPS, STEPS, FORGETTING)
def test_an_increment_merges_back_to_the_whole(first, second, forgetting):
    whole = counted(first, 5, forgetting)
    snapshot = whole.copy()
    whole.observe(*zip(*second, strict=True))

    increment = whole.since(snapshot)

    assert entries(increment) == entries(counted(second))
    assert snapshot.steps == len(first)
    torch.testing.assert_close(snapshot.merge(increment).state_dict(), whole.state_dict())


def test_a_hand_worked_table():
    counts = counted([(0, 0, 1.0, 1), (0, 0, 3.0, 1), (0, 0, 5.0, 2, True), (1, 1, -1.0, 0)], 3)

    assert counts.to_tensor().dtype == torch.int64
    assert entries(counts) == {(0, 0, 1): 2, (0, 0, 2): 1, (1, 1, 0): 1}
    assert counts.visits().tolist() == [[3, 0], [0, 1], [0, 0]]
    assert counts.terminations().tolist() == [[1, 0], [0, 0], [0, 0]]
    assert counts.mean_rewards().tolist() == [[3, 0], [0, -1], [0, 0]]
    mdp = counts.to_mdp()
    assert mdp.transitions.to_dense()[0, 0].tolist() == pytest.approx([0, 2 / 3, 0])
    assert mdp.terminations[0, 0] == pytest.approx(1 / 3)
    assert mdp.solve(0.9).policy[:2].tolist() == [0, 1]


def test_truncation_is_a_transition_and_marks_a_start():
    counts = counted([(0, 0, 0.0, 1), (1, 0, 0.0, 2, False, True), (2, 0, 0.0, 1, True)], 3)

    mdp = counts.to_mdp()
    assert mdp.transitions.to_dense()[1, 0, 2] == 1
    assert mdp.initial.tolist() == [0.5, 0, 0.5]


def test_forgetting_weighs_rewards_but_leaves_the_integers():
    counts = counted([(0, 0, 0.0, 0), (0, 0, 0.0, 0), (0, 0, 7.0, 0)], forgetting=0.5)

    assert counts.mean_rewards()[0, 0] == pytest.approx(7 / 1.75)
    assert entries(counts) == {(0, 0, 0): 3}


def test_counts_stay_exact_past_2_to_the_53():
    counts = counted([(0, 0, 0.0, 1)])
    for _ in range(54):
        counts.merge(counts.copy())
    counts.record(0, 0, 0.0, 1)

    assert entries(counts) == {(0, 0, 1): 2**54 + 1}


def test_the_buffer_stays_small_once_the_states_are_known():
    counts = TransitionCounts(2)
    for _ in range(300):
        counts.observe(np.zeros(1000, int), 0, 0.0, np.ones(1000, int))

    assert counts.steps == 300_000
    assert len(pickle.dumps(counts)) < 3_000_000


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((-1, 0, 0.0, 1), "state -1"),
        ((0, 0, 0.0, 5), "next state 5"),
        ((0, 2, 0.0, 1), "action 2"),
        ((0, -1, 0.0, 1), "action -1"),
        ((0.5, 0, 0.0, 1), "state 0.5"),
        ((0, 0, float("nan"), 1), "reward nan"),
        ((0, 0, -np.inf, 1), "reward -inf"),
        ((0, 0, np.float32("inf"), 1), "reward inf"),
    ],
)
def test_a_bad_step_is_named_and_counts_nothing(step, message):
    good = (0, 1, 1.0, 2)
    counts = counted([good])
    before = counts.state_dict()

    with pytest.raises(ValueError, match=message):
        counts.record(*step)
    with pytest.raises(ValueError, match=rf"{message}\S* \(item 1 "):
        counts.observe(*zip(good, step, strict=True))

    assert same_state(counts.state_dict(), before)


def test_columns_of_other_lengths_are_refused():
    counts = TransitionCounts(5, 2)

    with pytest.raises(ValueError, match=r"reward has shape \(1,\)"):
        counts.observe([0, 1], [0, 1], [1.0], [1, 2])
    with pytest.raises(TypeError, match="reward"):
        counts.record(0, 0, None, 1)
    assert counts.steps == 0


def test_steps_are_read_as_users_store_them():
    counts = TransitionCounts(300, 2)
    counts.observe(
        torch.tensor([255, 3], dtype=torch.uint8),
        torch.tensor([[1], [0]]),
        torch.tensor([0.5, 2.0], dtype=torch.bfloat16, requires_grad=True),
        np.array([4, 299], dtype=">i2")[::-1],
        torch.tensor([0.0, 1.0]),
    )
    counts.record(np.uint8(255), torch.tensor(1), np.array([1.5]), np.int32(299), np.False_)
    counts.observe([], [], [], [])

    assert entries(counts) == {(255, 1, 299): 2, (3, 0, 4): 1}
    assert counts.mean_rewards()[255, 1] == 1
    assert counts.terminations().sum() == 1


def test_copies_are_independent():
    counts = counted([(0, 0, 0.0, 1)])
    twins = [copy.deepcopy(counts), pickle.loads(pickle.dumps(counts)), counts.copy()]
    counts.record(0, 0, 0.0, 1)
    counts.to_tensor().values().zero_()
    counts.state_dict()["counts"].zero_()

    assert entries(counts) == {(0, 0, 1): 2}
    assert all(entries(twin) == {(0, 0, 1): 1} for twin in twins)


def test_unlike_counts_are_refused():
    counts, other = counted([(0, 0, 0.0, 1)]), counted([(1, 0, 0.0, 1)])

    with pytest.raises(ValueError, match="cannot be combined"):
        counts.merge(TransitionCounts(6, 2))
    with pytest.raises(ValueError, match="older copy"):
        counts.since(other)
    with pytest.raises(ValueError, match="saved settings"):
        counts.load_state_dict(TransitionCounts(6, 2).state_dict())
    with pytest.raises(ValueError, match=r"2\*\*51"):
        TransitionCounts(2**50, 4)
    assert entries(counts) == {(0, 0, 1): 1}
