from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from voi_torch.chains.linear import Csr
from voi_torch.envs.tabular import TabularEnv
from voi_torch.mdp.bellman import evaluate_chain, optimal_q_values
from voi_torch.mdp.tabular import TabularMDP


def random_model(rng, n, n_actions, kind, ending):
    """Dense tables. A ring has local moves and mixes slowly; the other kinds jump anywhere."""
    successors = {"deterministic": 1, "sparse": 2, "ring": 3, "dense": n}[kind]
    shape = (n, n_actions, successors)
    targets = rng.integers(n, size=shape)
    if kind == "ring":
        targets = (np.arange(n)[:, None, None] + rng.integers(-1, 2, shape)) % n
    P = np.zeros((n, n_actions, n))
    np.add.at(P, (*np.indices(shape)[:2], targets), rng.random(shape) + 0.01)
    ends = (rng.random((n, n_actions)) < ending) * rng.choice([0.5, 1.0], (n, n_actions))
    rewards = rng.normal(size=(n, n_actions)) * (rng.random((n, n_actions)) < rng.choice([0.02, 1]))
    return P * ((1 - ends) / P.sum(-1))[..., None], rewards - rng.choice([0, 1]), ends


def exact_values(P, rewards, policy, discount):
    chain = np.einsum("sa,sat->st", policy, P)
    return np.linalg.solve(np.eye(len(P)) - discount * chain, (policy * rewards).sum(1))


@settings(max_examples=150)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 7, 90, 300]),
    st.sampled_from([1, 3]),
    st.sampled_from(["deterministic", "sparse", "ring", "dense"]),
    st.sampled_from([0, 0.02, 0.5]),
    st.sampled_from([0, 0.9, 0.99, 0.9999]),
    st.booleans(),
)
def test_solutions_satisfy_bellmans_equations(seed, n, n_actions, kind, ending, discount, sparse):
    rng = np.random.default_rng(seed)
    P, rewards, ends = random_model(rng, n, n_actions, kind, ending)
    mdp = TabularMDP(sp.csr_array(P.reshape(-1, n)) if sparse else P, rewards, ends)

    values, q_values, policy = mdp.solve(discount)

    exact = exact_values(P, rewards, np.eye(n_actions)[policy.numpy()], discount)
    close = {"rtol": 0, "atol": 1e-8 * np.abs(exact).max() + 1e-14}
    np.testing.assert_allclose(values, exact, **close)
    np.testing.assert_allclose(q_values, rewards + discount * P @ exact, **close)
    np.testing.assert_allclose(q_values.amax(1), exact, **close)
    np.testing.assert_allclose(mdp.evaluate(policy, discount), exact, **close)
    np.testing.assert_allclose(mdp.solve(discount, 50 * rng.normal(size=n)).values, exact, **close)
    mixed = rng.dirichlet(np.ones(n_actions), n)
    exact = exact_values(P, rewards, mixed, discount)
    np.testing.assert_allclose(
        mdp.evaluate(mixed, discount), exact, atol=1e-8 * np.abs(exact).max()
    )


def test_rows_are_taken_in_order_with_their_repeated_entries():
    matrix = Csr(np.array([0, 2, 2, 3]), np.array([1, 1, 0]), np.array([1.0, 2.0, 4.0]), 2)

    taken = matrix.take(np.array([2, 1, 0, 2]))

    assert taken.to_scipy().toarray().tolist() == [[4, 0], [0, 0], [0, 3], [4, 0]]


@pytest.mark.parametrize("n", [5, 200, 3000])
def test_a_corridor_with_repeated_entries_is_solved_and_left_unchanged(n):
    # Each step pays 1 and moves left, by two entries of a half. The step from state 0 terminates.
    indptr, indices = np.r_[0, 2 * np.arange(n)], np.arange(n - 1).repeat(2)
    corridor = Csr(indptr, indices, np.full(len(indices), 0.5), n)
    for array in corridor[:3]:
        array.setflags(write=False)

    q_values = optimal_q_values(corridor, np.ones((n, 1)), 0.999, True, None, 1e-9)
    values = evaluate_chain(corridor, np.ones(n), 0.999, True, 1e-9)

    exact = (1 - 0.999 ** np.arange(1, n + 1)) / 0.001
    np.testing.assert_allclose([q_values[:, 0], values], [exact, exact], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Taxi-v4"])
def test_termination_belongs_to_the_transition(name):
    state, value = {"CliffWalking-v1": (36, -7.458), "Taxi-v4": (16, 20.0)}[name]

    solution = TabularMDP.from_env(gym.make(name)).solve(0.9)

    assert solution.values[state] == pytest.approx(value, abs=1e-3)


def test_repeated_successors_add_up():
    mdp = TabularMDP.from_env(gym.make("CliffWalkingSlippery-v1"))

    # Going right from the start slips up, walks off the cliff, or slips down into the wall.
    assert mdp.transitions.to_dense()[36, 1, 36] == pytest.approx(2 / 3)
    assert mdp.rewards[36, 1] == pytest.approx(-34)
    assert mdp.initial[36] == 1


FORMS = [np.array, sp.csr_array, sp.coo_matrix, torch.tensor, lambda x: torch.tensor(x).to_sparse()]


@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", FORMS)
def test_sparse_and_dense_arguments_mix(first, second):
    mdp = TabularMDP(first([[0.5, 0.5], [0, 1]]), second([[0, 2], [0, 0]]))

    assert mdp.rewards.tolist() == [[1], [0]]


def test_three_sparse_axes_round_trip(device):
    P, rewards, ends = random_model(np.random.default_rng(0), 6, 2, "sparse", 0.3)

    for given_as in (sp.coo_array(P), torch.tensor(P, device=device).to_sparse()):
        mdp = TabularMDP(given_as, rewards, ends)
        np.testing.assert_allclose(mdp.transitions.to_dense().cpu(), P)
    assert mdp.solve().policy.device.type == device.type


def test_unavailable_actions_are_never_chosen():
    mdp = TabularMDP(np.ones((1, 2, 1)), [[-np.inf, -1]])

    assert mdp.solve(0.5).values.tolist() == mdp.evaluate([[0, 1]], 0.5).tolist() == [-2]
    with pytest.raises(ValueError, match="not available"):
        mdp.evaluate([0], 0.5)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array, lambda x: torch.tensor(x).to_sparse()])
@pytest.mark.parametrize("per_transition", [False, True])
def test_an_unavailable_action_needs_no_transitions(store, per_transition):
    # State 0 can only move to 1, for 1. State 1 stays for 2, or goes back for 0.
    P, rewards = np.array([[0, 0], [0, 1], [0, 1], [1, 0.0]]), np.array([[-np.inf, 1], [2, 0]])
    paid = store(rewards.reshape(4, 1).repeat(2, 1)) if per_transition else rewards

    mdp = TabularMDP(store(P), paid)

    values, q_values, policy = mdp.solve(0.5)
    np.testing.assert_allclose(q_values, [[-np.inf, 3], [4, 1.5]])
    np.testing.assert_allclose(mdp.evaluate(policy, 0.5), values)
    merged = mdp.reduce([0, 0])
    again = TabularMDP(merged.transitions, merged.rewards, merged.terminations)
    np.testing.assert_allclose(again.solve(0.5).q_values, [[-np.inf, 1]])
    env = TabularEnv(TabularMDP(store(P), paid, initial=[1, 0]))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="not available"):
        env.step(0)
    assert env.step(1)[:3] == (1, 1, False)
    with pytest.raises(ValueError, match=r"state 0, action 0 sum to 0.*reward of -inf"):
        TabularMDP(store(P), np.ones((2, 2)))


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("ending", "discount"), [(0, 0.999), (0.1, 0.9), (0.1, 1)])
def test_the_rows_of_unavailable_actions_play_no_part(store, ending, discount):
    rng, n = np.random.default_rng(0), 90
    P, rewards, _ = random_model(rng, n, 3, "sparse", 0)
    P, ends = P * (1 - ending), np.full(n, ending)
    rewards[np.arange(n), rng.integers(3, size=n)] = -np.inf
    blank = P * np.isfinite(rewards)[..., None]

    full, found = (TabularMDP(store(x.reshape(-1, n)), rewards, ends) for x in (P, blank))

    np.testing.assert_allclose(found.solve(discount)[1], full.solve(discount)[1], 1e-7)


def test_an_env_can_list_an_unavailable_action_with_no_chance():
    env = SimpleNamespace(P=[[[(0.0, 0, -np.inf, False)], [(1.0, 0, 1.0, False)]]])

    np.testing.assert_allclose(TabularMDP.from_env(env).solve(0.5).q_values, [[-np.inf, 2]])


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_reducing_a_model_of_copies_loses_nothing(store):
    rng = np.random.default_rng(0)
    P, rewards, ends = random_model(rng, 4, 2, "dense", 0.3)
    labels = np.tile(np.arange(4), 3)
    ground = TabularMDP(
        store((P[labels][..., labels] / 3).reshape(-1, 12)), rewards[labels], ends[labels]
    )

    reduced = ground.reduce(labels, weights=rng.random(12) * (labels > 0), n_groups=5)
    solution = reduced.solve(0.9)

    np.testing.assert_allclose(reduced.transitions.to_dense()[:4, :, :4], P)
    assert reduced.terminations[4].tolist() == [1, 1]
    lifted = reduced.lift(solution.policy, labels)
    torch.testing.assert_close(ground.evaluate(lifted, 0.9), ground.solve(0.9).values)


def test_reduction_weights_the_states():
    mdp = TabularMDP(np.eye(2), [0, 4], initial=[1, 0]).reduce([0, 0], weights=[1, 3])

    assert (mdp.rewards.item(), mdp.initial.item()) == (3, 1)


def test_rounded_rows_are_normalised_in_a_copy():
    P = np.full((3, 1, 3), 0.33)

    np.testing.assert_allclose(TabularMDP(P, np.ones(3)).solve(0.99).values, 100)
    assert (P == 0.33).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TabularMDP([[0.5, 0.5], [0.9, 0.9]], [0, 0]), "state 1, action 0 sum to 1.8"),
        (lambda: TabularMDP([[1.1, -0.1], [0, 1]], [0, 0]), "state 0, action 0 to state 1 is -0.1"),
        (lambda: TabularMDP(sp.csr_array([[1, 0], [np.nan, 1]]), [0, 0]), "to state 0 is nan"),
        (lambda: TabularMDP(np.ones((2, 3, 3)) / 3, np.ones(3)), "swap the first two axes"),
        (lambda: TabularMDP(np.eye(2), [0, np.nan]), "reward of state 1, action 0 is nan"),
        (lambda: TabularMDP(np.eye(2), [0, 0, 0]), r"Pass shape \(2, 1\)"),
        (lambda: TabularMDP(np.eye(2), [0, 0], [0, 1]), "leave out the steps that terminate"),
        (lambda: TabularMDP(np.eye(2), [0, 0]).solve(1.1), "from 0 to 0.9999999"),
        (lambda: TabularMDP(np.eye(2), [1e307, 0]).solve(0.99), "overflow"),
        (lambda: TabularMDP(np.eye(2), [0, 0]).evaluate([0, -1]), r"policy\[1\] is -1"),
        (lambda: TabularMDP(np.eye(2), [0, 0]).evaluate([[1], [0.5]]), "policy of state 1"),
        (lambda: TabularMDP(np.eye(2), [0, 0]).lift([0, 0], [0, 2]), r"labels\[1\] is 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_environment_without_a_table_is_refused():
    with pytest.raises(TypeError, match="TransitionCounts"):
        TabularMDP.from_env(gym.make("Blackjack-v1"))


def test_ties_hidden_by_rounding_do_not_stop_the_solver():
    rng = np.random.default_rng(0)
    for _ in range(10):
        P, _, _ = random_model(rng, 400, 2, "ring", 0)
        rewards = (rng.random((400, 2)) < 0.02) - 1.0

        values, _, policy = TabularMDP(sp.csr_array(P.reshape(800, 400)), rewards).solve(0.9999999)

        exact = exact_values(P, rewards, np.eye(2)[policy.numpy()], 0.9999999)
        np.testing.assert_allclose(values, exact, atol=1)  # Of values up to ten million.
