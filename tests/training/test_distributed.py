"""Two real processes on loopback. This file is also the program that each of them runs."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import torch.distributed as dist
from gymnasium import spaces
from torch import nn

from tests.latent.helpers import rollout, share_right, small_mazes
from tests.wrappers.helpers import Line, Witness, counted, play, witnessed
from voi_torch.abstraction import StateAbstraction
from voi_torch.distributed import CountPool
from voi_torch.encoders import LearnedEncoder
from voi_torch.wrappers import AggregateObservation


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def assert_pooled(env):
    logs = from_both(env.unwrapped.log)
    assert counted(env.abstraction) == witnessed(logs, env.abstraction.encoder.encode)
    mine, theirs = from_both((env.abstraction.labels.tolist(), env.abstraction.version))
    assert mine == theirs


def counts_are_added_once_and_ids_agree(rank):
    env = AggregateObservation(Witness(n=30), 8, warmup_steps=100)
    pool = CountPool(env.abstraction)
    for round_ in range(4):
        play(env, 150 + 200 * rank, seed=10 * round_ + rank)
        if round_:  # Between two syncs the ids stay the same on both.
            mine, theirs = from_both(env.abstraction.labels.tolist())
            assert mine == theirs
        pool.sync()
        pool.sync()
        assert_pooled(env)
    assert env.abstraction.version >= 4

    resumed = AggregateObservation(env.env, 8)
    resumed.abstraction.load_state_dict(env.abstraction.state_dict())
    pool = CountPool(resumed.abstraction)
    play(resumed, 50, seed=rank)
    pool.sync()
    assert_pooled(resumed)


def data_parallel_training_leaves_the_counts(rank):
    env = AggregateObservation(Witness(), warmup_steps=0)
    pool = CountPool(env.abstraction)
    play(env, 30 + rank, seed=rank)
    network = nn.parallel.DistributedDataParallel(nn.Sequential(env.abstraction, nn.Linear(6, 1)))
    for _ in range(2):
        network(torch.arange(6)).sum().backward()

    assert counted(env.abstraction) == witnessed([env.unwrapped.log])
    pool.sync()
    assert_pooled(env)


def a_failed_refit_counts_nothing_twice(rank):
    env = AggregateObservation(Witness(), warmup_steps=0)
    pool = CountPool(env.abstraction)
    play(env, 200, seed=rank)
    with env.abstraction.register_refit_hook(lambda report: 1 / 0):
        if rank:
            pool.sync()
        else:
            with pytest.raises(ZeroDivisionError):
                pool.sync()
    pool.sync()
    assert_pooled(env)


def cells_come_from_the_first_rank(rank):
    env = AggregateObservation(Witness(spaces.Box(0, 1, (2,))), warmup_steps=60)
    pool = CountPool(env.abstraction)
    if rank == 0:
        env.reset(seed=0)
    pool.sync()
    play(env, 40, seed=rank)
    pool.sync()
    assert_pooled(env)


def an_encoder_is_fitted_to_the_steps_of_both(rank):
    abstraction = StateAbstraction(1024, 4, encoder=LearnedEncoder())
    pool, steps = CountPool(abstraction), rollout(small_mazes(), 500 + rank, seed=rank)[0]
    with pytest.raises(ValueError, match=r"On rank 1: .*action"):
        pool.learn(steps[0], steps[1] + 4 * rank, *steps[2:])
    pool.learn(*steps)

    assert (abstraction.steps, abstraction.n_groups) == (1001, 20)
    assert share_right(abstraction, small_mazes()) == 1


def what_cannot_be_pooled_is_refused_on_both(rank):
    with pytest.raises(ValueError, match="alike"):
        CountPool(StateAbstraction(3 + rank, 2))
    with pytest.raises(ValueError, match="as they appear"):
        CountPool(AggregateObservation(Witness(spaces.MultiBinary(64))).abstraction)
    early = AggregateObservation(Line(), warmup_steps=0)
    play(early, 1 + rank)
    with pytest.raises(ValueError, match="before the first reset"):
        CountPool(early.abstraction)

    late = StateAbstraction(3, 2)
    pool = CountPool(late)
    late.load_state_dict(early.abstraction.state_dict())
    with pytest.raises(ValueError, match="after loading"):
        pool.sync()

    env = AggregateObservation(gym.make("CartPole-v1"), warmup_steps=30)
    pool = CountPool(env.abstraction)
    env.reset(seed=rank)
    with pytest.raises(ValueError, match="Warm up on rank 0 alone"):
        pool.sync()
    assert env.abstraction.steps == 30


def test_two_processes(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.test_distributed", str(rank), tmp_path / "meet"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_a_pool_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        CountPool(StateAbstraction(3, 2))


if __name__ == "__main__":
    rank, meeting = int(sys.argv[1]), Path(sys.argv[2]).as_uri()
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=2, rank=rank)
    counts_are_added_once_and_ids_agree(rank)
    data_parallel_training_leaves_the_counts(rank)
    a_failed_refit_counts_nothing_twice(rank)
    cells_come_from_the_first_rank(rank)
    an_encoder_is_fitted_to_the_steps_of_both(rank)
    what_cannot_be_pooled_is_refused_on_both(rank)
    dist.destroy_process_group()
