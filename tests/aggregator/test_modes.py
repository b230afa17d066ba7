"""Results do not depend on PyTorch's global state, and the host seldom waits for the device."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import cases
from tests import oracle
from voi_torch import aggregate

RANDOM = oracle.random_chain(70, seed=0, zeros=0.5)[0].astype(np.float32)
COUNTS = cases.blocks(600, 4, seed=0).joint.toarray()
CALLS = [
    (RANDOM, {"n_groups": 3}),
    (RANDOM, {}),
    (RANDOM, {"beta": 9.0, "max_groups": 3}),
    (cases.dense(9, 3, 0).matrix, {"n_groups": 3}),
    (COUNTS, {"n_groups": 4, "counts": True}),
    (COUNTS, {"counts": True}),
]


@contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def everything(matrix, options):
    r = aggregate(matrix, **options)
    errors = (r.lumpability_error, r.stationary_error, r.fraction_kept)
    return r.labels, r.psi, r.phi, r.information, r.critical_beta, r.lift(), r.path, errors


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("matrix", "options"), CALLS)
def test_global_modes_change_nothing(device, matrix, options, sparse):
    matrix = torch.tensor(matrix, device=device)
    matrix = matrix.to_sparse() if sparse else matrix
    random_state = torch.get_rng_state()
    expected = everything(matrix, options)
    # Under the meta device, any tensor made without naming the input's device would fail.
    with (
        torch.autocast("cuda" if matrix.is_cuda else "cpu", torch.bfloat16),
        torch.inference_mode(),
        torch.device("meta"),
        setting(torch.set_default_dtype, torch.float64, torch.float32),
        setting(torch.set_float32_matmul_precision, "medium", "highest"),
    ):
        found = everything(matrix, options)
        assert torch.get_float32_matmul_precision() == "medium"
    torch.testing.assert_close(found, expected)
    assert not found[1].is_inference()
    assert torch.equal(torch.get_rng_state(), random_state)


class Waits(TorchDispatchMode):
    """Counts the operations that make the host wait for a device, and the matrix products."""

    NAMES = ("_local_scalar_dense", "nonzero", "equal", "_unique2", "_linalg_eigh", "masked_select")

    def __init__(self, call):
        super().__init__()
        self.waits = self.products = 0
        with self:
            call()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.waits += func.overloadpacket.__name__ in self.NAMES
        self.products += func.overloadpacket.__name__ == "bmm"
        return func(*args, **(kwargs or {}))


def waits(matrix, **options):
    matrix = torch.tensor(matrix)
    return Waits(partial(aggregate, matrix, weights=torch.ones(matrix.shape[-1]), **options))


@pytest.mark.parametrize("options", [{"n_groups": 4}, {}])
def test_waits_do_not_grow_with_states_or_batch(options):
    small, large = (cases.dense(n, 4, seed=0).matrix for n in (300, 1200))
    base = waits(small, **options).waits
    assert waits(large, **options).waits <= base
    assert waits(np.stack([small] * 16), **options).waits <= base


def test_waits_do_not_grow_by_one_per_iteration():
    short, long = (waits(RANDOM, n_groups=3, effort=effort) for effort in (1, 10))
    assert long.products > short.products + 300
    assert long.waits < short.waits + 30
    slow = waits([[0.8, 0.2], [0.4, 0.6]], beta=6.3, trace=True)
    assert slow.products > 20 * slow.waits


def test_a_backend_goes_on_following_the_process_wide_precision():
    backends = torch.backends
    for backend in (backends.cuda.matmul, backends.mkldnn.matmul):
        backend.fp32_precision = "none"
    with setting(partial(setattr, backends, "fp32_precision"), "tf32", "none"):
        aggregate(RANDOM, 2)
        assert backends.cuda.matmul.fp32_precision == "tf32"
        backends.fp32_precision = "ieee"
        assert backends.cuda.matmul.fp32_precision == "ieee"
