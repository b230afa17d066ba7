"""Nothing learned is lost: not by saving, copying, interrupts or PyTorch's modes."""

import copy
import io
import pickle
import pickletools
import random
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from tests.abstraction.helpers import (
    abstraction_for,
    explore,
    random_steps,
    same_state,
    small_block_mdp,
)
from voi_torch import StateAbstraction

ENVS = {"decoded": small_block_mdp, "compressed": lambda: gym.make("FrozenLake-v1")}


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return torch.load(file)


def reloaded(abstraction, env, **options):
    parent = nn.ModuleDict({"groups": abstraction_for(env, seed=99, **options)})
    parent.load_state_dict(through_a_file(nn.ModuleDict({"groups": abstraction})))
    return parent["groups"]


@pytest.fixture(scope="module")
def steps():
    return random_steps(small_block_mdp(), 1000)


def fit(steps, **options):
    abstraction = StateAbstraction(100, 3, **options)
    abstraction.observe(*steps)
    return abstraction


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize(
    ("stop", "forgetting"), [(0, None), (137, None), (500, None), (611, 0.999)]
)
def test_a_resumed_run_is_the_unbroken_one(kind, stop, forgetting):
    env = ENVS[kind]()
    unbroken = abstraction_for(env, forgetting=forgetting)
    explore(env, unbroken, 1100, until_ready=False)

    env = ENVS[kind]()
    first = abstraction_for(env, forgetting=forgetting)
    state = explore(env, first, stop, until_ready=False)
    resumed = reloaded(first, env, forgetting=forgetting)
    assert torch.equal(resumed.q_values(), first.q_values())
    explore(env, resumed, 1100 - stop, state, until_ready=False)

    assert same_state(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_equal_and_independent_and_leaves_hooks_behind(steps, clone):
    abstraction, reports = fit(steps), []
    abstraction.register_refit_hook(lambda report: reports.append(report))
    abstraction.record(0, abstraction.explore(0), 0.0, 1)

    twin = clone(abstraction)
    assert same_state(twin.state_dict(), abstraction.state_dict())
    twin.observe(*steps)

    assert (abstraction.steps, twin.steps, reports) == (1001, 2001, [])


def test_a_pickle_holds_what_was_learned_only_as_the_versioned_state(steps):
    abstraction = fit(steps)
    abstraction.explore(0)
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(abstraction))}

    ours = {name for name in strings if isinstance(name, str) and name.startswith("voi_torch")}
    assert ours == {"voi_torch"}
    with pytest.raises(ValueError, match=r"checkpoint\.save"):
        abstraction.__setstate__(vars(abstraction))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_groups": 8}, "max_groups = 64, but this one has 8"),
        ({"objective": "dynamics"}, "objective = 'control'"),
        ({"discount": 0.9}, "discount = 0.99"),
        ({"forgetting": 0.999}, "forgetting"),
        ({"encoder": nn.Linear(2, 2)}, "weight"),
    ],
)
def test_a_mismatched_state_changes_nothing(steps, options, message):
    abstraction = fit([column[:300] for column in steps], **options)
    before = copy.deepcopy(abstraction.state_dict())

    with pytest.raises(RuntimeError, match=message):
        abstraction.load_state_dict(fit(steps).state_dict())

    assert same_state(abstraction.state_dict(), before)


def test_a_damaged_state_changes_nothing_not_even_the_encoder(steps):
    saved = fit(steps, encoder=nn.Linear(2, 2)).state_dict()
    abstraction = StateAbstraction(100, 3, encoder=nn.Linear(2, 2))
    before = copy.deepcopy(abstraction.state_dict())
    damaged = [{name: saved[name] for name in saved if name != missing} for missing in saved]
    damaged += [{**saved, name: saved[name][1:]} for name in ("counts_pairs", "fit_values")]
    damaged += [{**saved, name: saved[name] + 64} for name in ("format", "partition_candidates")]

    for state in damaged:
        with pytest.raises(RuntimeError):
            abstraction.load_state_dict(state)

    assert same_state(abstraction.state_dict(), before)


def test_a_parent_may_load_without_the_abstraction_if_not_strict(steps):
    parent = nn.ModuleDict({"groups": fit(steps), "head": nn.Linear(2, 2)})
    saved = nn.ModuleDict({"head": nn.Linear(2, 2)}).state_dict()

    assert parent.load_state_dict(saved, strict=False).missing_keys == ["groups.format"]
    assert parent["groups"].steps == 1000


def test_an_interrupted_refit_leaves_the_partition_and_every_count(steps, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    abstraction, unbroken = fit(steps), fit(steps)
    psi = abstraction.psi
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("voi_torch.abstraction.ids.assign_ids", interrupt)
        abstraction.observe(*steps)

    assert (abstraction.steps, abstraction.version) == (2000, 1)
    assert torch.equal(abstraction.psi, psi)
    abstraction.observe([], [], [], [])  # The refit is still due.
    unbroken.observe(*steps)
    assert same_state(abstraction.state_dict(), unbroken.state_dict())


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("objective", ["control", "compress", "dynamics"])
@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.float16),
        lambda: torch.device("meta"),
    ],
)
def test_pytorch_modes_change_nothing(steps, mode, objective):
    plain = fit(steps, objective=objective)
    with mode():
        abstraction = fit(steps, objective=objective)
        state, psi, policy = abstraction.state_dict(), abstraction.psi, abstraction.policy()

    assert same_state(state, plain.state_dict())
    assert torch.equal(psi, plain.psi)
    assert torch.equal(policy, plain.policy())
    abstraction.load_state_dict(state)


def test_half_changes_only_the_output_and_no_buffer_holds_anything(steps):
    abstraction = fit(steps)
    before = abstraction.state_dict()

    assert abstraction.half()([0]).dtype == torch.float16
    assert same_state(abstraction.state_dict(), before)
    # DistributedDataParallel overwrites buffers with those of rank 0.
    assert sum(buffer.numel() for buffer in abstraction.buffers()) == 0


def test_global_random_state_is_left_alone():
    def draws():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    env, before = small_block_mdp(), draws()
    explore(env, abstraction_for(env))

    assert draws() == before


def test_an_unfinished_warm_up_is_remembered(steps):
    abstraction = fit(steps)
    abstraction.warmup_unfinished = True
    abstraction.refit()
    abstraction.clear()

    assert reloaded(abstraction, small_block_mdp()).warmup_unfinished
