"""What a GPU needs: few operations and waits, the CPU's answers, and tensors from environments."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from benchmarks import cases
from tests import stand_in
from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Witness, counted
from voi_torch import VoIAggregator, aggregate, chains, evaluate_partition
from voi_torch.wrappers import AggregateObservation, vector

#: The settings of a call, and its most operations: on one large chain, and on many small ones.
BUDGETS = [
    ({"n_groups": 4}, 500, 500),
    ({}, 1000, 7000),
    ({"beta": 3.0}, 2000, 30_000),
    ({"n_groups": 4, "beta": 3.0}, 1000, 1000),
    ({"max_information": 1.0}, 7000, 16_000),
]

FIELDS = "distortion stays_put critical_beta lumpability_error stationary_error timescales path"
CALLS = {
    **{name: lambda x, name=name: getattr(aggregate(x, 4), name) for name in FIELDS.split()},
    "counts": lambda x: aggregate((x * 100).round(), 4, counts=True),
    "by_moves": lambda x: aggregate(x, 4, by_moves=True),
    "module": lambda x: VoIAggregator(len(x), 4).to(x.device).fit(x, 4),
    "evaluate": lambda x: evaluate_partition(x, np.arange(len(x)) % 4).phi,
    "stationary": chains.stationary_distribution,
    "divergence": lambda x: chains.divergence(x, x),
}


def cost(call, matrix):
    """Return the operations, and the waits or the uploads, whichever are more."""
    with stand_in.Strict():
        matrix = torch.tensor(matrix, dtype=torch.float32).to(stand_in.DEVICE)
        stand_in.counts.clear()
        call(matrix)
    return stand_in.counts["operations"], max(stand_in.counts["waits"], stand_in.counts["uploads"])


@pytest.mark.parametrize(("n", "batch"), [(200, 1), (900, 1), (32, 256)])
@pytest.mark.parametrize(("settings", "large", "many"), BUDGETS)
def test_a_fit_keeps_to_its_budget(settings, large, many, n, batch):
    matrices = np.stack([cases.dense(n, 4, seed).matrix for seed in range(batch)])
    operations, waits = cost(lambda matrix: aggregate(matrix, **settings).phi, matrices)

    assert operations <= (large if batch == 1 else many)
    assert waits <= 100 + operations / 100


@pytest.mark.parametrize("n", [200, 900])
@pytest.mark.parametrize("call", CALLS)
def test_other_calls_keep_to_a_budget(call, n):
    operations, waits = cost(CALLS[call], cases.dense(n, 4, seed=0).matrix)

    assert operations <= 4000
    assert waits <= 150


@pytest.mark.parametrize(("n", "batch"), [(32, 1), (32, 64), (200, 1)])
def test_annealing_keeps_to_a_budget(n, batch):
    matrices = np.stack([cases.random_chain(n, 4, seed).matrix for seed in range(batch)])
    operations, waits = cost(lambda matrix: aggregate(matrix, 4), matrices)

    assert operations <= 5000
    assert waits <= 100


def test_default_weights_of_a_large_chain_need_no_factors(device, monkeypatch):
    case = cases.dense(600, 4, seed=0)
    monkeypatch.delattr(torch.linalg, "lu_factor_ex")
    found = chains.stationary_distribution(torch.tensor(case.matrix, device=device))

    assert found.device.type == device.type
    np.testing.assert_allclose(found.cpu(), case.weights, rtol=1e-8)


def test_a_seed_gives_the_partition_that_it_gives_on_the_cpu(device):
    matrix = torch.tensor(cases.random_chain(40, 4, seed=0).matrix)

    assert (
        aggregate(matrix.to(device), 4, seed=3)
        .labels.cpu()
        .equal(aggregate(matrix, 4, seed=3).labels)
    )


def test_a_chain_is_compared_with_one_on_the_host(device):
    one, other = torch.tensor([[0.5, 0.5]] * 2), torch.tensor([[0.25, 0.75]] * 2)

    assert float(chains.divergence(one.to(device), other)) == pytest.approx(np.log(4 / 3) / 2)


class Tensors:
    """Gives observations, rewards and flags as tensors on a device."""

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return torch.as_tensor(observation, device=self.device), info

    def step(self, action):
        *results, info = self.env.step(action)
        return *(torch.as_tensor(x, device=self.device) for x in results), info


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("space", [None, gym.spaces.Box(-1, 1, (2,))])
@expects_untrusted_groups
def test_an_environment_may_give_tensors_on_a_device(device, space, many):
    def run(moved):
        env = SyncVectorEnv([lambda: Witness(space)] * 2) if many else Witness(space)
        if moved:
            env = type("Moved", (Tensors, VectorWrapper if many else gym.Wrapper), {})(env)
            env.device = device
        wrapper = vector.AggregateObservation if many else AggregateObservation
        env = wrapper(env, warmup_steps=100)
        env.reset(seed=0)
        reward = env.step(np.zeros(2, int) if many else 0)[1]
        assert isinstance(reward, torch.Tensor) == moved
        return counted(env.abstraction)

    assert run(moved=True) == run(moved=False)
