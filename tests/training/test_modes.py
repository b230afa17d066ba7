"""The caller's process-wide PyTorch modes, long runs and interrupts must not change results."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.wrappers.helpers import Line, counted, moves, play, small_block_mdp
from voi_torch import checkpoint
from voi_torch.wrappers import AggregateObservation


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "autocast": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "inference": torch.inference_mode,
    "tf32": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "float16": lambda: setting(torch.set_default_dtype, torch.float16, torch.float32),
    "meta": lambda: torch.device("meta"),
}


def run(make, folder):
    env = AggregateObservation(make(), warmup_steps=400, soft=True)
    seen = play(env, 300)
    checkpoint.save(env.abstraction, folder / "run.pt")
    checkpoint.load(env.abstraction, folder / "run.pt")
    return env, seen


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["block", "lake"])
def test_results_do_not_depend_on_the_mode(mode, name, tmp_path):
    import gymnasium as gym

    inner = [small_block_mdp() if name == "block" else gym.make("FrozenLake-v1") for _ in range(2)]
    plain, expected = run(inner.pop, tmp_path)
    with MODES[mode]():
        env, seen = run(inner.pop, tmp_path)

    np.testing.assert_array_equal(seen, expected)
    # What was made inside the mode goes on working outside it.
    np.testing.assert_array_equal(play(env, 300), play(plain, 300))
    assert counted(env.abstraction) == counted(plain.abstraction)
    torch.testing.assert_close(env.abstraction.q_values(), plain.abstraction.q_values())


def test_counts_stay_exact_past_two_to_the_24():
    env = AggregateObservation(Line(), warmup_steps=0)
    counts = env.abstraction.counts
    play(env, 1)
    for _ in range(25):
        counts.merge(counts.copy())
    env.abstraction.half()

    play(env, 1)

    assert moves(env.abstraction) == {(0, 1): 2**25 + 1}


@pytest.mark.parametrize("calls", [3, 10, 30, 100, 300])
def test_an_interrupt_during_a_refit_keeps_the_partition_and_the_counts(calls):
    env = AggregateObservation(small_block_mdp(), warmup_steps=0)
    abstraction = env.abstraction
    play(env, 900)
    abstraction.set_labels(np.arange(60) % 7)
    before = abstraction.version, counted(abstraction), abstraction.labels.tolist()
    left = iter(range(calls))

    def interrupt(frame, event, argument):
        if "voi_torch" in frame.f_code.co_filename and next(left, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), setting(sys.settrace, interrupt, sys.gettrace()):
        abstraction.refit()

    assert (abstraction.version, counted(abstraction), abstraction.labels.tolist()) == before
    assert torch.is_grad_enabled()
    play(env, 300)
    assert abstraction.steps == 1200
