import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import cases
from tests import oracle
from voi_torch import aggregate, evaluate_partition

WEATHER = [[0.8, 0.2], [0.4, 0.6]]


def free_energy(result):
    return result.distortion + result.information / result.beta


@pytest.mark.parametrize("zeros", [0.0, 0.6])
@pytest.mark.parametrize("beta", [2.0, 6.0, 40.0])
def test_the_solution_is_a_fixed_point_of_the_oracle(device, beta, zeros):
    matrix, weights = oracle.random_chain(12, seed=1, concentration=0.4, zeros=zeros)
    result = aggregate(torch.tensor(matrix, device=device), beta=beta, weights=weights)
    psi = result.psi.cpu().numpy()
    alpha, theta = oracle.centres(matrix, weights, psi)

    assert result.converged
    np.testing.assert_allclose(oracle.update(matrix, weights, psi, beta), psi, atol=1e-8)
    np.testing.assert_allclose(result.alpha.cpu(), alpha, atol=1e-12)
    np.testing.assert_allclose(result.theta.cpu(), theta, atol=1e-12)
    np.testing.assert_allclose(result.phi.cpu(), theta @ psi, atol=1e-12)
    assert float(result.distortion) == pytest.approx(oracle.distortion(matrix, weights, psi))
    assert float(result.information) == pytest.approx(oracle.information(weights, psi))
    assert (result.critical_beta > 0.999 * beta).all()


def test_the_trace_follows_the_oracle_step_by_step(device):
    matrix, weights = oracle.random_chain(9, seed=2)
    psi = np.random.default_rng(0).dirichlet(np.ones(3), size=9)
    options = {"beta": 12.0, "weights": weights, "start": psi, "trace": True}
    trace = aggregate(torch.tensor(matrix, device=device), 3, **options).trace
    for free_energy, distortion, cross_entropy in torch.stack(trace, 1)[:6].tolist():
        previous, psi = psi, oracle.update(matrix, weights, psi, 12.0)
        assert distortion == pytest.approx(oracle.distortion(matrix, weights, psi))
        assert free_energy == pytest.approx(distortion + oracle.information(weights, psi) / 12)
        assert cross_entropy == pytest.approx(-weights @ (psi * np.log(previous)).sum(1))


@given(st.integers(3, 12), st.integers(0, 999), st.floats(1, 30), st.sampled_from([0.0, 0.7]))
def test_free_energy_never_rises(n, seed, beta, zeros):
    matrix, weights = oracle.random_chain(n, seed, zeros=zeros)
    start = np.random.default_rng(seed).dirichlet(np.ones(3), size=n)
    trace = aggregate(matrix, 3, beta=beta, weights=weights, start=start, trace=True).trace
    assert (trace.free_energy.diff() < 1e-12).all()
    assert trace.free_energy.isfinite().all()


def test_two_states_split_at_6_25(device):
    weather = torch.tensor(WEATHER, dtype=torch.float64, device=device)
    assert float(aggregate(weather, 1).critical_beta) == pytest.approx(6.25)
    assert [float(level.beta) for level in aggregate(weather, 2).path] == pytest.approx([0, 6.25])
    grown = [aggregate(weather, beta=b, start=[0, 0]) for b in (0, 6.24, 6.26)]
    assert [int(result.n_groups) for result in grown] == [1, 1, 2]
    # The transition is of first order: two groups are the better solution a little earlier.
    assert [int(aggregate(weather, beta=b).n_groups) for b in (0, 6, 6.24)] == [1, 1, 2]
    assert free_energy(aggregate(weather, beta=6.24)) < free_energy(grown[1]) - 1e-4
    assert aggregate(weather, beta=6.26).converged


def test_critical_beta_matches_the_singular_value(device):
    matrix, weights = oracle.random_chain(40, seed=4, zeros=0.7)
    psi = np.random.default_rng(0).dirichlet(np.full(3, 0.3), size=40)
    result = evaluate_partition(torch.tensor(matrix, device=device), psi, weights=weights)
    expected = [oracle.critical_beta(matrix, weights, column) for column in psi.T]
    np.testing.assert_allclose(result.critical_beta.cpu(), expected, rtol=1e-6)


def test_dense_sparse_and_batched_input_agree(device):
    matrices = [cases.dense(18, m, seed=m).matrix for m in (2, 3, 4)]
    batch = aggregate(torch.tensor(np.stack(matrices), device=device), beta=1.6)
    assert batch.n_groups.tolist() == [2, 3, 4]
    for member, matrix in enumerate(matrices):
        for single in (matrix, scipy.sparse.csr_array(matrix)):
            psi = aggregate(single, beta=1.6).psi
            torch.testing.assert_close(batch.psi[member, :, : psi.shape[1]].cpu(), psi)
    torch.testing.assert_close(batch.phi.sum(-1), torch.ones_like(batch.alpha))


def test_a_huge_beta_is_the_hard_limit(device):
    matrix = torch.tensor(cases.dense(20, 4, seed=0).matrix, device=device, dtype=torch.float32)
    torch.testing.assert_close(aggregate(matrix, 4, beta=1e25).psi, aggregate(matrix, 4).psi)


@pytest.mark.parametrize("limit", [0.0, 0.3, 1.1])
def test_an_information_bound_is_met_and_used(device, limit):
    matrix, weights = oracle.random_chain(8, seed=5, concentration=0.5)
    result = aggregate(torch.tensor(matrix, device=device), max_information=limit, weights=weights)
    assert 0.98 * limit <= oracle.information(weights, result.psi.cpu().numpy()) <= limit + 1e-12


@pytest.mark.parametrize(("limit", "max_groups"), [(0.4, None), (1.0, None), (1.0, 3)])
def test_a_bound_inside_a_jump_keeps_a_nat_for_each_nat(limit, max_groups):
    result = aggregate(np.eye(4), max_information=limit, max_groups=max_groups)
    assert float(result.information) == pytest.approx(limit, rel=0.01)
    assert float(result.information_kept) == pytest.approx(float(result.information))


def test_the_entropy_penalty_leaves_alpha_out(device):
    matrix, weights = oracle.random_chain(9, seed=6, concentration=0.3)
    options = {"beta": 8.0, "weights": weights, "penalty": "entropy"}
    psi = aggregate(torch.tensor(matrix, device=device), 3, **options).psi.cpu().numpy()
    assert psi.shape == (9, 3)
    np.testing.assert_allclose(oracle.update(matrix, weights, psi, 8.0, False), psi, atol=1e-8)


def plain_free_energy(matrix, weights, psi, beta):
    for _ in range(300):
        psi = oracle.update(matrix, weights, psi, beta)
    return oracle.distortion(matrix, weights, psi) + oracle.information(weights, psi) / beta


@pytest.mark.parametrize("seed", range(6))
def test_plain_updates_from_singletons_find_nothing_lower(seed):
    matrix, weights = oracle.random_chain(16, seed)
    result = aggregate(matrix, beta=6.0, weights=weights)
    assert free_energy(result) <= plain_free_energy(matrix, weights, np.eye(16), 6.0) + 1e-9


def test_zeros_do_not_hold_a_sparse_chain_at_its_hard_partition():
    case = cases.grid(8, 4, seed=0)
    hard, soft = (aggregate(case.matrix, 4, beta=b, **case.options) for b in (None, 1.2))
    assert soft.converged and soft.information < 0.95 * hard.information
    assert free_energy(soft) < hard.distortion + hard.information / 1.2


def test_a_ring_converges_just_past_its_critical_beta():
    ring = (np.roll(np.eye(150), 1, 1) + np.roll(np.eye(150), -1, 1) + 2 * np.eye(150)) / 4
    beta = 1.002 / np.cos(np.pi / 150) ** 4
    result = aggregate(ring, beta=beta)
    psi, weights = result.psi.numpy(), np.full(150, 1 / 150)
    assert result.converged and result.n_groups > 1
    np.testing.assert_allclose(oracle.update(ring, weights, psi, beta), psi, atol=1e-8)


def test_a_bounded_solution_is_a_fixed_point_at_its_beta():
    case = cases.dense(60, 5, seed=0)
    result = aggregate(case.matrix, max_information=1.0, **case.options)
    psi, beta = result.psi.numpy(), float(result.beta)
    assert result.converged and 0.9999 < result.information <= 1
    np.testing.assert_allclose(oracle.update(case.matrix, case.weights, psi, beta), psi, atol=1e-7)


@pytest.mark.parametrize("settings", [{"beta": 5.0}, {"beta": 500.0}, {"max_information": 4.0}])
@pytest.mark.parametrize(("n", "steps"), [(1500, 30), (60, 3000)])
def test_the_noise_of_counts_adds_no_group(settings, n, steps):
    case = cases.metastable(n, 6, seed=0, steps_per_state=steps)
    assert aggregate(case.matrix, counts=True, **settings).n_groups == 6


def test_rows_of_a_large_chain_that_hardly_differ_split_at_their_critical_beta():
    sides = np.repeat([-1, 1], 100)
    matrix = (1 + 1e-4 * np.outer(sides, sides)) / 200  # Its critical beta is 1e8.

    assert float(aggregate(matrix, 2).path[1].beta) == pytest.approx(1e8, rel=1e-4)
    assert [int(aggregate(matrix, beta=beta).n_groups) for beta in (0.5e8, 2e8)] == [1, 2]


def test_duplicate_groups_are_merged(device):
    matrix = torch.tensor(np.kron(0.7 * np.eye(3) + 0.1, np.full((3, 3), 1 / 3)), device=device)
    result = aggregate(matrix, beta=10.0, start=np.arange(9))
    assert result.labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert result.psi.shape == (9, 3)


def test_critical_beta_of_a_large_chain_has_two_digits():
    case = cases.dense(800, 3, seed=0)
    result = aggregate(case.matrix, 3, **case.options)
    expected = [oracle.critical_beta(case.matrix, case.weights, x) for x in result.psi.numpy().T]

    np.testing.assert_allclose(result.critical_beta, expected, rtol=1e-2)


def double_well(n, height):
    """Return the Metropolis walk on a line in the potential ``height (x² − 1)²``."""
    rise = np.diff(height * (np.linspace(-2, 2, n) ** 2 - 1) ** 2)
    rates = [np.exp(-rise.clip(min=0)) / 2, np.exp(rise.clip(max=0)) / 2]
    moves = scipy.sparse.diags_array(rates, offsets=[1, -1])
    return (moves + scipy.sparse.diags_array(1 - moves.sum(1))).tocsr()


def test_a_bounded_fit_of_a_slowly_mixing_line_converges():
    matrix = double_well(3000, 10)
    result = aggregate(matrix, max_information=1)
    psi, weights, beta = result.psi.numpy(), result.weights.numpy(), float(result.beta)

    assert result.converged and 0.9999 < result.information <= 1
    alpha = weights @ psi
    theta = matrix.T @ (weights[:, None] * psi) / alpha
    odds = alpha * np.exp(beta * matrix @ np.log(theta.clip(min=1e-290)))
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), psi, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_reported_information_is_within_the_bound_in_float32(seed):
    matrix = oracle.random_chain(12, seed, concentration=0.3)[0].astype(np.float32)
    for limit in (0.1, 0.5, 1.0):
        assert limit - 1e-3 < float(aggregate(matrix, max_information=limit).information) <= limit


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [((), {"max_information": 1}, "another max_information"), ((2,), {"beta": 1.01}, "2 of 2")],
)
def test_a_fit_that_runs_out_of_updates_warns(monkeypatch, batch, options, message):
    monkeypatch.setattr("voi_torch.solver.soft._MAX_STEPS", 16)
    monkeypatch.setattr("voi_torch.solver.soft._ROUND_STEPS", 16)
    matrix = np.broadcast_to(double_well(150, 2).toarray(), (*batch, 150, 150))

    with pytest.warns(UserWarning, match=f"did not converge.*{message}") as caught:
        result = aggregate(matrix, **options)

    assert not result.converged.any() and caught[0].filename == __file__
