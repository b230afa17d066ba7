"""The abstraction's interface."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.abstraction.helpers import abstraction_for, random_steps, same_state, small_block_mdp
from voi_torch import StateAbstraction


@pytest.fixture(scope="module")
def steps():
    return random_steps(small_block_mdp(), 1500)


@pytest.fixture
def fitted(steps):
    abstraction = abstraction_for(small_block_mdp(), 8)
    abstraction.observe(*steps)
    return abstraction


@given(
    st.integers(1, 12),
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from(["control", "decode", "compress", "dynamics"]),
    st.sampled_from([0.0, 1e-9, 1.0, 1e12]),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.sampled_from([None, 0.5]),
    st.lists(st.integers(1, 200), min_size=1, max_size=3),
)
def test_any_data_give_valid_results(
    n, n_actions, most, objective, scale, ending, forgetting, sizes
):
    rng = np.random.default_rng(sizes)
    abstraction = StateAbstraction(n, n_actions, most, objective=objective, forgetting=forgetting)
    for size in sizes:
        states, actions, successors = rng.integers(0, [[n], [n_actions], [n]], size=(3, size))
        rewards = scale * rng.normal(size=size).round()
        abstraction.observe(states, actions, rewards, successors, rng.random(size) < ending)
        report = abstraction.refit()

        assert np.isfinite(list(report.metrics.values())).all()
        assert torch.equal(abstraction.psi.argmax(1), abstraction.labels)
        torch.testing.assert_close(abstraction.psi.sum(1), torch.ones(n))
        assert abstraction.n_groups == len(abstraction.labels.unique()) <= most
        assert abstraction.q_values().isfinite().all()
        assert abstraction.reduced_mdp().solve().q_values.isfinite().all()
        assert 0 <= abstraction.explore(0) < n_actions
    assert abstraction.steps == abstraction.counts.to_tensor().sum() == sum(sizes)


def test_a_new_abstraction_is_usable():
    abstraction = StateAbstraction(5, 2, 3)

    assert abstraction.refit() is None
    assert abstraction.labels.tolist() == [0, 1, 2, 0, 1]
    assert (abstraction.steps, abstraction.version, abstraction.n_groups) == (0, 0, 3)
    assert abstraction.q_values().tolist() == [[0, 0]] * 5
    assert abstraction.policy().tolist() == [0] * 5
    assert torch.equal(abstraction.phi, torch.eye(3, dtype=torch.float64))


def test_all_three_ways_in_count_alike(steps):
    one, batch, whole = (abstraction_for(small_block_mdp()) for _ in range(3))
    for step in zip(*steps, strict=True):
        one.record(*step)
    for first in range(0, 1500, 7):
        batch.record_batch(*(column[first : first + 7] for column in steps))
    whole.observe(*map(torch.from_numpy, steps))

    assert one.steps == 1500
    assert same_state(one.counts.state_dict(), batch.counts.state_dict())
    assert same_state(one.counts.state_dict(), whole.counts.state_dict())


def test_every_look_up_agrees(fitted, device):
    states = torch.arange(100, device=device).view(4, 25)
    psi = fitted(states)

    assert psi.shape == (4, 25, 8)
    assert psi.device == states.device
    assert psi.argmax(-1).flatten().tolist() == fitted.labels.tolist()
    assert fitted.ids_of(states).ravel().tolist() == fitted.labels.tolist()
    for kind in (int, np.int32, torch.tensor):
        assert [fitted.id_of(kind(state)) for state in range(100)] == fitted.labels.tolist()
    assert fitted.to(device).labels.device == states.device


def test_rarely_seen_observations_have_softer_rows():
    env = small_block_mdp(n_emissions=150)
    abstraction = abstraction_for(env, objective="decode")
    abstraction.observe(*random_steps(env, 2500))

    sureness, visits = abstraction.psi.amax(1), abstraction.counts.visits().sum(1)
    assert sureness[visits == 1].mean() < 0.95 < sureness[visits > 5].mean()


@pytest.mark.parametrize("state", [-1, 100, 0.5])
def test_a_state_outside_the_range_is_named(fitted, state):
    for call in (fitted.id_of, fitted.ids_of, fitted, fitted.explore, fitted.q_values):
        with pytest.raises(ValueError, match=f"state {state} "):
            call(state)


def test_a_huge_state_limit_costs_nothing(steps):
    stride, (states, actions, rewards, successors, *ends) = 10**12, steps
    huge, small = StateAbstraction(101 * stride, 3), StateAbstraction(101, 3)
    huge.observe(states * stride, actions, rewards, successors * stride, *ends)
    small.observe(*steps)

    everyone = np.arange(101)
    assert huge.ids_of(everyone * stride).tolist() == small.labels.tolist()
    assert torch.equal(huge.policy(everyone * stride), small.policy())
    assert huge.id_of(17) == small.id_of(100)
    with pytest.raises(ValueError, match="ids_of"):
        huge.q_values()


def test_an_unseen_state_gets_the_action_of_the_rare_ones():
    abstraction = StateAbstraction(5, 2, 4)
    states = np.array([0, 0] * 200 + [1, 1, 2, 2])
    actions = np.arange(len(states)) % 2
    abstraction.observe(states, actions, actions == (states > 0), 0, True)

    assert abstraction.policy().tolist() == [0, 1, 1, 1, 1]


def test_eval_freezes_and_train_resumes(fitted, steps):
    before = fitted.state_dict()
    fitted.eval().observe(*steps)
    fitted.record(0, 0, 0.0, 1)
    fitted.record_batch(*steps)
    assert same_state(fitted.state_dict(), before)

    fitted.train().observe(*steps)
    assert (fitted.steps, fitted.version) == (3000, 2)


@pytest.mark.parametrize("how", ["hold_ids", "guard", "auto_refit"])
def test_ids_can_be_held_while_counting_goes_on(fitted, steps, how):
    psi = fitted.psi
    if how == "guard":
        fitted.register_refit_guard(lambda: False)
    else:
        setattr(fitted, how, how == "hold_ids")
    states, actions, _, *rest = steps
    best = fitted.q_values().argmax(1)
    fitted.observe(states, actions, 100.0 * (actions == 0), *rest)

    assert torch.equal(fitted.psi, psi)
    assert fitted.steps == 3000
    assert (best == 0).sum() < 50 < 90 < (fitted.q_values().argmax(1) == 0).sum()
    assert fitted.refit_due == (how == "auto_refit")
    assert (fitted.refit().metrics["churn"] == 0) == (how == "hold_ids")


def test_given_labels_stay_and_give_the_pooled_model():
    abstraction = StateAbstraction(3, 1, 2)
    abstraction.set_labels([0, 0, 1])
    abstraction.observe([0, 1] * 200, 0, [1.0, 3.0] * 200, [1, 2] * 200, [False, True] * 200)

    mdp = abstraction.reduced_mdp()
    assert abstraction.labels.tolist() == [0, 0, 1]
    assert mdp.transitions.to_dense()[0, 0].tolist() == [0.5, 0]
    assert (mdp.rewards[0, 0], mdp.terminations[0, 0]) == (2, 0.5)
    assert abstraction.phi.tolist() == [[0.5, 0.5], [0, 1]]
    with pytest.raises(ValueError, match="label 2"):
        abstraction.set_labels([0, 2, 1])
    with pytest.raises(ValueError, match="one id a state"):
        abstraction.set_labels([0, 1])


def test_the_hook_sees_how_visits_moved(steps):
    abstraction, reports = abstraction_for(small_block_mdp(), 8), []
    handle = abstraction.register_refit_hook(reports.append)
    old = abstraction.labels
    abstraction.observe(*steps)
    handle.remove()
    new = abstraction.labels
    abstraction.refit()

    (report,) = reports
    expected = np.zeros((8, 8))
    np.add.at(expected, (old[steps[0]], new[steps[0]]), 1 / 1500)
    shares = expected.sum(0)[expected.sum(0) > 0]
    np.testing.assert_allclose(report.overlap, expected)
    assert report.metrics["churn"] == pytest.approx(1 - expected.trace())
    assert report.metrics["information"] == pytest.approx(-shares @ np.log(shares))
    assert (report.version, report.steps, report.metrics["n_classes"]) == (1, 1500, 5)
    assert torch.equal(report.group_sizes, new[report.states].bincount(minlength=8))
    assert torch.equal(report.psi.argmax(1), new[report.states])
    assert report.phi.sum(1).tolist() == pytest.approx([1] * 8)
    assert report.metrics["n_groups"] in report.curve[:, 0]


def test_clear_forgets_all_but_the_version(fitted):
    fitted.clear()

    assert (fitted.steps, fitted.version, fitted.warmed_up) == (0, 1, False)
    assert fitted.labels.tolist() == [state % 8 for state in range(100)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_groups": 0}, "max_groups"),
        ({"objective": "value"}, "objective"),
        ({"discount": 1}, "discount"),
        ({"tolerance": 0}, "tolerance"),
        ({"lag": 2}, "dynamics"),
        ({"forgetting": 1000}, "1 - 1 / N"),
        ({"features": np.zeros((3, 2))}, "one row a state"),
        ({"features": [0, 1, np.nan, 3]}, "Row 2"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        StateAbstraction(4, 2, **options)
