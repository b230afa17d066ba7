"""The worked examples of an introductory course on Markov chains, with row = from."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from voi_torch import chains

WEATHER = [[0.8, 0.2], [0.4, 0.6]]
FOUR = [[0, 0.7, 0.3, 0], [0, 0, 0.6, 0.4], [0, 1, 0, 0], [0, 0, 0, 1]]
THREE = [[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.3, 0.3, 0.4]]
TWO_TRAPS = [[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]]
SWAP = [[0, 1], [1, 0]]
PATH = [[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]]


@pytest.fixture(params=["list", "tensor", "batch", "scipy", "torch sparse"])
def form(request, device):
    def convert(matrix):
        tensor = torch.tensor(matrix, dtype=torch.float64, device=device)
        return {
            "list": matrix,
            "tensor": tensor,
            "batch": tensor.expand(2, 3, -1, -1),
            "scipy": sp.csr_array(np.array(matrix)),
            "torch sparse": tensor.to_sparse(),
        }[request.param]

    convert.batch_shape = (2, 3) if request.param == "batch" else ()
    return convert


@pytest.fixture
def check(form):
    def compare(actual, expected, atol=1e-12):
        assert actual.shape == (*form.batch_shape, *np.shape(expected))
        expected = np.broadcast_to(np.array(expected, dtype=float), actual.shape)
        np.testing.assert_allclose(actual.to_dense().double().cpu(), expected, atol=atol, rtol=0)

    return compare


def test_sunny_sunny_rainy(form, check):
    check(chains.path_probability(form(WEATHER), [0, 0, 1]), 0.16)
    check(chains.path_probability(form(WEATHER), [0, 0, 1], [0.8, 0.2]), 0.128)


def test_one_step(form, check):
    check(chains.evolve(form(WEATHER), [1, 0]), [0.8, 0.2])
    check(chains.evolve(form(FOUR), [0, 1, 0, 0]), [0, 0, 0.6, 0.4])


def test_two_step_matrices(form, check):
    check(chains.n_step(form(WEATHER), 2), [[0.72, 0.28], [0.56, 0.44]])
    check(
        chains.n_step(form(FOUR), 2),
        [[0, 0.3, 0.42, 0.28], [0, 0.6, 0, 0.4], [0, 0, 0.6, 0.4], [0, 0, 0, 1]],
    )


def test_distributions_two_steps_later(form, check):
    check(chains.evolve(form(WEATHER), [0.8, 0.2], 2), [0.688, 0.312])
    check(chains.evolve(form(FOUR), [0.1, 0.3, 0.2, 0.4], 2), [0, 0.21, 0.162, 0.628])


def test_ten_days_of_weather_from_either_start(form, check):
    from_sun = [1, 0.8, 0.72, 0.688, 0.6752, 0.67008, 0.668032, 0.6672128, 0.66688512, 0.66675405]
    from_rain = [0, 0.4, 0.56, 0.624, 0.6496, 0.65984, 0.663936, 0.6655744, 0.66622976, 0.6664919]
    for sunny in (from_sun, from_rain):
        for day, p in enumerate(sunny):
            check(chains.evolve(form(WEATHER), [sunny[0], 1 - sunny[0]], day), [p, 1 - p], 1e-8)


def test_steady_states(form, check):
    for matrix, steady in ((WEATHER, [2 / 3, 1 / 3]), (THREE, [6 / 11, 3 / 11, 2 / 11])):
        check(chains.stationary_distribution(form(matrix)), steady)
        check(chains.evolve(form(matrix), steady), steady)


def test_two_traps_give_many_steady_states(form, check):
    check(chains.stationary_distributions(form(TWO_TRAPS)), [[1, 0, 0], [0, 0, 1]])
    check(chains.evolve(form(TWO_TRAPS), [0.6, 0, 0.4]), [0.6, 0, 0.4])
    check(chains.is_irreducible(form(TWO_TRAPS)), False)


def test_nothing_reaches_the_first_state_and_the_last_reaches_nothing(form, check):
    check(chains.reachable(form(FOUR)), [[1, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]])
    check(chains.reachable(form(FOUR), 2), [0, 1, 1, 1])
    check(chains.communicating_classes(form(FOUR)).labels, [0, 1, 1, 2])
    check(chains.communicating_classes(form(FOUR)).closed, [0, 0, 0, 1])


def test_the_swap_has_one_steady_state_but_never_converges(form, check):
    check(chains.is_irreducible(form(SWAP)), True)
    check(chains.stationary_distribution(form(SWAP)), [0.5, 0.5])
    check(chains.evolve(form(SWAP), [1, 0], 10**9 + 1), [0, 1])
    check(chains.period(form(SWAP)), 2)
    check(chains.is_primitive(form(SWAP)), False)


def test_the_walk_on_a_path_is_primitive(form, check):
    # The course prints the last row of this square as (0.25, 0.25, 0.25), which is a slip.
    check(chains.n_step(form(PATH), 2), (np.eye(3) + 1) / 4)
    check(chains.is_primitive(form(PATH)), True)


def test_time_and_ensemble_averages_agree(form, check):
    one_long = chains.sample(form(WEATHER), 20_000, start=1, seed=0)
    many_short = chains.sample(form(WEATHER), 15, start=1, n_paths=5000, seed=0)

    check(one_long.double().mean(-1), 1 / 3, 0.03)
    check(many_short[..., -1].double().mean(-1), 1 / 3, 0.03)
