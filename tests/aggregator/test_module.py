import copy
import io

import numpy as np
import pytest
import torch

from benchmarks import cases
from tests import oracle
from voi_torch import VoIAggregator

CYCLE = np.kron(np.roll(np.eye(3), 1, 1), np.full((2, 2), 0.5))


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return torch.load(file)


def test_forward_looks_up_rows_and_never_learns(device):
    module = VoIAggregator(6, max_groups=4).to(device)
    assert module(5).tolist() == [1, 0, 0, 0]
    module.fit(CYCLE)
    assert module(torch.tensor([[0, 5]], dtype=torch.uint8)).tolist() == [
        [[1, 0, 0, 0], [0, 0, 1, 0]]
    ]
    assert (module.n_groups, module.psi.device.type) == (3, device.type)
    for states in (-1, [6]):
        with pytest.raises(ValueError, match="does not exist"):
            module(states)
    with pytest.raises(TypeError, match="integers"):
        module([0.5])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_fitted_module_loads_into_a_fresh_parent(device, batch):
    parent, fresh = (torch.nn.ModuleList([VoIAggregator(6, 4)]).to(device) for _ in range(2))
    with torch.inference_mode():
        parent[0].fit(np.broadcast_to(CYCLE, (*batch, 6, 6)))
    fresh.load_state_dict(saved(parent))
    parent.load_state_dict(saved(copy.deepcopy(fresh)))
    torch.testing.assert_close(fresh.state_dict(), parent.state_dict())
    assert fresh[0].labels.flatten()[:6].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_failed_fit_or_load_changes_nothing():
    module = VoIAggregator(6, 4)
    module.fit(CYCLE)
    before = saved(module)
    with pytest.raises(ValueError, match="n_states=2"):
        module.fit(np.eye(2))
    with pytest.raises(ValueError, match="above max_groups"):
        module.fit(CYCLE, 5)
    with pytest.raises(RuntimeError, match="max_groups=4"):
        module.load_state_dict(VoIAggregator(6, 5).state_dict())
    with pytest.raises(RuntimeError, match="format 2"):
        module.load_state_dict({**before, "format_version": torch.tensor(2)})
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.parametrize("options", [{}, {"n_groups": 4}, {"beta": 1.7}])
@pytest.mark.parametrize("n", [8, 60])
def test_a_warm_start_follows_a_change_and_keeps_the_ids(device, n, options):
    truth = np.arange(n) % 4
    module = VoIAggregator(n, 6).to(device)
    for step in range(2):
        same = truth[:, None] == truth
        matrix = torch.tensor(0.98 * same / same.sum(1) + 0.02 / n, device=device)
        module.fit(matrix, warm_start=True, **options)
        assert module.labels.tolist() == truth.tolist()
        # State 0 changes sides, which would renumber the groups of a cold fit.
        truth[0] = 3 * (step == 0)


def test_a_warm_start_finds_a_group_that_has_appeared(device):
    case = cases.dense(90, 3, seed=0)
    module = VoIAggregator(90, 8).to(device)
    module.fit(case.matrix, 2)
    module.fit(case.matrix, 3, warm_start=True)
    assert oracle.ari(case.truth, module.labels.cpu()) == 1
    assert module.fit(case.matrix, 2, warm_start=True).n_groups == 2


def test_step_is_one_update_of_the_oracle(device):
    matrix, weights = oracle.random_chain(12, seed=0)
    module = VoIAggregator(12, 5).double().to(device)
    with pytest.raises(RuntimeError, match="fit first"):
        module.step(matrix, 4.0)
    psi = module.fit(matrix, 3, weights=weights).psi.cpu().numpy()
    module.step(matrix, 4.0, weights=weights)
    np.testing.assert_allclose(module.psi[:, :3].cpu(), oracle.update(matrix, weights, psi, 4.0))
    assert not module.psi[:, 3:].any()
