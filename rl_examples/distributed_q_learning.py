"""Several processes train one Q-network on one set of groups.

    torchrun --standalone --nproc-per-node 2 rl_examples/distributed_q_learning.py

DistributedDataParallel averages the gradients, and a CountPool adds up the transitions.
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import nn

from voi_torch import checkpoint
from voi_torch.distributed import CountPool
from voi_torch.envs import Scorer
from voi_torch.wrappers.vector import AggregateObservation


@dataclass
class Args:
    env_id: str = "voi_torch/BlockMDP-v0"
    """An environment whose model is known, so that the policy can be scored exactly."""
    num_envs: int = 16
    """Environments in each process."""
    updates: int = 1000
    """Gradient steps, one for each step of the environments."""
    sync_every: int = 100
    """Updates between two poolings of the counts."""
    discount: float = 0.9
    """The agent's discount."""
    epsilon: float = 0.3
    """The chance of a random action."""
    logdir: Path | None = None
    """A folder for TensorBoard logs and a checkpoint."""


def main(args: Args) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    envs = AggregateObservation(
        gym.make_vec(args.env_id, args.num_envs), logdir=None if rank else args.logdir
    )
    abstraction = envs.abstraction
    pool = CountPool(abstraction)
    if rank == 0:
        envs.warm_up(seed=10**6)
    pool.sync()  # Now every rank has the groups, and no reset warms up again.

    table = nn.Embedding.from_pretrained(
        torch.zeros(abstraction.n_ids, abstraction.n_actions), freeze=False
    )
    network = nn.parallel.DistributedDataParallel(table)
    optimiser = torch.optim.SGD(network.parameters(), lr=1.0)
    scorer = Scorer(gym.make(args.env_id))
    rng = np.random.default_rng(rank)
    ids, _ = envs.reset(seed=rank * args.num_envs)
    ended = np.zeros(args.num_envs, dtype=bool)

    for update in range(1, args.updates + 1):
        q_values = network(torch.as_tensor(ids))
        random_actions = rng.integers(abstraction.n_actions, size=args.num_envs)
        explores = rng.random(args.num_envs) < args.epsilon
        actions = np.where(explores, random_actions, q_values.argmax(1).numpy())
        ids, rewards, terminated, truncated, info = envs.step(actions)

        future = table.weight.detach().numpy()[ids].max(1) * ~terminated
        targets = torch.as_tensor(rewards + args.discount * future, dtype=torch.float32)
        errors = q_values[torch.arange(args.num_envs), actions] - targets
        # The step after an episode's end only restarts the environment.
        loss = (errors.square() * torch.as_tensor(~ended)).mean()
        ended = terminated | truncated
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

        if update % args.sync_every == 0 or update == args.updates:
            pool.sync()
            ids = abstraction.ids_of(info["ground_state"])
            if rank == 0:
                score = scorer(table.weight.argmax(1)[abstraction.labels])
                print(f"{abstraction.steps:,} steps, {abstraction.n_groups} groups, {score=:.2f}")

    if rank == 0 and args.logdir:
        agent = nn.ModuleDict({"abstraction": abstraction, "q_table": table})
        checkpoint.save(agent, args.logdir / "agent.pt")
    envs.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(tyro.cli(Args))
