"""When refits happen, and when they decode."""

import numpy as np
import pytest

from tests.abstraction.helpers import abstraction_for, random_steps, small_block_mdp
from voi_torch import StateAbstraction
from voi_torch.abstraction import decoding
from voi_torch.encoders import GridEncoder


def refit_times(abstraction, n_steps, width=1):
    times, zeros = [], np.zeros(width, dtype=int)
    abstraction.register_refit_hook(lambda _: times.append(abstraction.steps))
    for _ in range(n_steps // width):
        abstraction.record_batch(zeros, zeros, 1.0, zeros)
    return times


def test_refits_that_change_nothing_lengthen_the_wait():
    # The wait is at least 250 steps, and doubles from 2/5 of the steps so far up to twice them.
    assert refit_times(StateAbstraction(1, 1), 8000) == [250, 500, 900, 2340, 7020]


def test_refits_that_move_states_do_not():
    abstraction = StateAbstraction(4, 1, 2)
    abstraction.observe(np.arange(5000) % 4, 0, np.arange(5000) % 4 // 2, 0, True)

    assert refit_times(abstraction, 1000) == [6000]


def test_asking_again_does_not_lengthen_the_wait():
    abstraction = StateAbstraction(1, 1)
    abstraction.observe(np.zeros(1000, dtype=int), 0, 1.0, 0)
    for _ in range(5):
        abstraction.refit()

    assert refit_times(abstraction, 500) == [1400]


def test_refits_keep_up_with_forgetting():
    times = refit_times(StateAbstraction(1, 1, forgetting=1 - 1 / 2048), 4000)

    assert np.diff(times).max() == 2048 // 5


def test_wide_batches_wait_longer():
    assert refit_times(StateAbstraction(1, 1), 60_000, width=250) == [250, 1500, 9000, 54_000]


@pytest.fixture
def decodings(monkeypatch):
    """The steps at which a decoding was tried."""
    times, decode = [], decoding.decode

    def spy(fit, experience, *args):
        times.append(int(experience.weights.sum()))
        return decode(fit, experience, *args)

    monkeypatch.setattr(decoding, "decode", spy)
    return times


@pytest.mark.parametrize(("warmed_up", "times"), [(False, [1000, 2000, 4000]), (True, [1000])])
def test_a_decoding_that_does_not_help_is_tried_again_on_more_data(decodings, warmed_up, times):
    # Each state has its own four successors.
    rng, abstraction = np.random.default_rng(0), StateAbstraction(300, 1)
    successors = rng.integers(300, size=(300, 4))
    if warmed_up:
        abstraction.set_labels(np.zeros(300, dtype=int))
    for _ in range(7):
        states = rng.integers(300, size=1000)
        abstraction.observe(states, 0, states % 2, successors[states, rng.integers(4, size=1000)])

    assert decodings == times
    assert abstraction.classes.max() == -1


@pytest.mark.parametrize(
    ("n_emissions", "n_steps", "options", "tried"),
    [
        (20, 3000, {}, True),
        (1, 300, {}, False),  # Few successors.
        (4, 20_000, {}, False),  # Each observation has enough steps of its own.
        (20, 3000, {"objective": "compress"}, False),
        (20, 3000, {"encoder": GridEncoder([0], [1], 100)}, False),
    ],
)
def test_decoding_is_tried_only_where_it_could_help(
    decodings, n_emissions, n_steps, options, tried
):
    env = small_block_mdp(n_emissions=n_emissions)
    abstraction_for(env, **options).observe(*random_steps(env, n_steps))

    assert bool(decodings) == tried


def test_asking_for_values_begins_no_decoding(decodings):
    abstraction = abstraction_for(small_block_mdp())
    abstraction.auto_refit = False
    abstraction.observe(*random_steps(small_block_mdp(), 3000))
    abstraction.q_values()

    assert not decodings
