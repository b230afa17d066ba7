import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rl_examples import sb3_agents
from tests.marks import expects_untrusted_groups


@pytest.mark.parametrize("agent", ["PPO", "DQN"])
@pytest.mark.parametrize("wrapped", [False, True])
@expects_untrusted_groups
def test_the_sb3_example_counts_the_warm_up_among_its_steps(agent, wrapped):
    args = sb3_agents.Args(max_steps=1000, target=2.0)
    small = {"n_hidden": 4, "n_actions": 2, "n_emissions": 5}

    run = sb3_agents.train(agent, wrapped, args, small)

    ((steps, score),) = run.curve
    assert run.reached is None and score <= 1 + 1e-9
    assert steps == (run.abstraction.steps if wrapped else run.num_timesteps)


def test_the_torchrun_example_pools_both_ranks(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launch = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    example = "rl_examples/distributed_q_learning.py --updates 20 --sync-every 10"

    output = subprocess.check_output(
        [sys.executable, "-m", *launch.split(), "--", *example.split(), "--logdir", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        text=True,
        timeout=300,
    )

    first, second = (int(line.split()[0].replace(",", "")) for line in output.splitlines())
    assert second - first == 2 * 16 * 10
    assert "q_table.weight" in torch.load(tmp_path / "agent.pt")["state_dict"]
