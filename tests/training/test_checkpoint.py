import copy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Line, Witness, counted, play, small_block_mdp
from voi_torch import checkpoint
from voi_torch.abstraction import StateAbstraction
from voi_torch.checkpoint import CheckpointError
from voi_torch.wrappers import AggregateObservation


def line_abstraction(labels=(1, 1, 0), steps=4):
    env = AggregateObservation(Line(), warmup_steps=0)
    play(env, steps)
    env.abstraction.set_labels(labels)
    return env.abstraction


def assert_same_state(one, other):
    np.testing.assert_equal(*map(as_arrays, (one.state_dict(), other.state_dict())))


def as_arrays(state):
    if isinstance(state, dict):
        return {key: as_arrays(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state


def test_saved_groups_work_in_a_new_process(tmp_path):
    path = tmp_path / "new" / "folder" / "line.pt"
    checkpoint.save(line_abstraction(), path)
    program = (
        "import sys; from tests.wrappers.helpers import *; from voi_torch import checkpoint\n"
        "from voi_torch.wrappers import AggregateObservation\n"
        "env = AggregateObservation(Line())\n"
        "checkpoint.load(env.abstraction, sys.argv[1]); env.abstraction.eval()\n"
        "print(play(env, 2)[:3], moves(env.abstraction))"
    )

    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program, path], cwd=root, text=True)

    assert output.strip() == "[1, 1, 0] {(0, 1): 2, (1, 2): 2}"


@settings(max_examples=12)
@given(
    st.sampled_from(["block", "FrozenLake-v1", "CartPole-v1"]),
    st.sampled_from([{}, {"warmup_steps": 0}, {"forgetting": 0.999}, {"soft": True}]),
    st.integers(0, 600),
)
@expects_untrusted_groups
def test_a_resumed_run_equals_an_unbroken_one(tmp_path_factory, env_id, options, save_point):
    def build(inner=None):
        inner = inner or (small_block_mdp() if env_id == "block" else gym.make(env_id))
        return AggregateObservation(inner, **{"warmup_steps": 120} | options)

    path = tmp_path_factory.mktemp("resume") / "run.pt"
    unbroken, stopped, resumed = build(), build(), build()
    play(unbroken, save_point)
    play(stopped, save_point)
    checkpoint.save(stopped.abstraction, path)
    checkpoint.load(resumed.abstraction, path)

    np.testing.assert_array_equal(play(resumed, 400, seed=1), play(unbroken, 400, seed=1))
    assert_same_state(resumed.abstraction, unbroken.abstraction)


def test_it_loads_inside_a_parent_and_with_plain_torch_load(tmp_path):
    saved = nn.ModuleDict({"groups": line_abstraction(), "head": nn.Linear(3, 2)})
    fresh = AggregateObservation(Line()).abstraction
    parent = nn.ModuleDict({"groups": fresh, "head": nn.Linear(3, 2)})
    checkpoint.save(saved, tmp_path / "agent.pt")

    contents = torch.load(tmp_path / "agent.pt")
    parent.load_state_dict(contents["state_dict"])

    assert (contents["format"], contents["version"]) == ("voi_torch.checkpoint", 1)
    assert fresh.labels.tolist() == [1, 1, 0]
    assert counted(fresh) == counted(saved["groups"])


def test_any_truncation_or_flipped_value_is_refused_and_changes_nothing(tmp_path):
    path = tmp_path / "line.pt"
    checkpoint.save(nn.ModuleDict({"a": line_abstraction(), "b": nn.Linear(40, 40)}), path)
    whole = path.read_bytes()
    weights = torch.load(path)["state_dict"]["b.weight"].numpy().tobytes()
    flipped = whole.replace(weights, bytes([weights[0] ^ 1]) + weights[1:])
    target = nn.ModuleDict({"a": line_abstraction((0, 1, 2), 7), "b": nn.Linear(40, 40)})
    before = copy.deepcopy(target)

    for damaged in [flipped, *(whole[:end] for end in range(0, len(whole), len(whole) // 20))]:
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=r"line\.pt is truncated, corrupt"):
            checkpoint.load(target, path)

    assert_same_state(target, before)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (StateAbstraction(4, 2), nn.Linear(2, 2)),
        lambda: (StateAbstraction(3, 2, max_groups=2), nn.Linear(2, 2)),
        lambda: (line_abstraction((0, 1, 2), 9), nn.Linear(2, 3)),  # Fails after a part has loaded.
    ],
)
def test_a_mismatched_file_changes_nothing(tmp_path, build):
    checkpoint.save(nn.Sequential(line_abstraction(), nn.Linear(2, 2)), tmp_path / "a.pt")
    target = nn.Sequential(*build())
    before = copy.deepcopy(target)

    with pytest.raises(CheckpointError, match="does not fit"):
        checkpoint.load(target, tmp_path / "a.pt")

    assert_same_state(target, before)


def test_spaces_of_one_size_but_another_layout_do_not_load_into_each_other(tmp_path):
    two, six = spaces.Discrete(2), spaces.Discrete(6)
    kinds = [spaces.MultiDiscrete([2, 6]), spaces.MultiDiscrete([6, 2]), spaces.Discrete(12)]
    kinds += [spaces.Discrete(12, start=1), spaces.Tuple([two, six]), spaces.Tuple([six, two])]
    for saved in kinds:
        checkpoint.save(AggregateObservation(Witness(saved)).abstraction, tmp_path / "a.pt")
        for space in kinds:
            target = AggregateObservation(Witness(space)).abstraction
            with nullcontext() if space is saved else pytest.raises(CheckpointError, match="space"):
                checkpoint.load(target, tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format": "voi_torch.checkpoint", "version": 2}, "version 2.*Upgrade"),
        ({"weight": torch.ones(1)}, "load_state_dict"),
        (nn.Linear(1, 1), "Python objects"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, contents, message):
    torch.save(contents, tmp_path / "other.pt")
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(line_abstraction(), tmp_path / "other.pt")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch, failure):
    def write_half(contents, file):
        file.write(b"half")
        raise failure

    path = tmp_path / "line.pt"
    checkpoint.save(line_abstraction(), path)
    old = path.read_bytes()
    monkeypatch.setattr(torch, "save", write_half)

    with pytest.raises(failure):
        checkpoint.save(line_abstraction(steps=8), path)

    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "latest.pt"
    real.touch(mode=0o600)
    link.symlink_to(real)

    checkpoint.save(line_abstraction(), link)

    assert link.is_symlink() and real.stat().st_size
    assert real.stat().st_mode & 0o777 == 0o600
