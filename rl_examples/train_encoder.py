"""Train a small encoder on the free energy of sampled transitions, with no labels.

A hidden chain emits noisy vectors that never recur. Most of their variance is a distraction that
says nothing about the future, so clustering the vectors themselves would not find the states.

    python rl_examples/train_encoder.py
"""

from dataclasses import dataclass

import torch
import tyro
from torch import Tensor, nn

from voi_torch import chains, losses


@dataclass
class Args:
    n_hidden: int = 6
    """Hidden states."""
    steps: int = 20_000
    """Transitions to train on."""
    updates: int = 400
    """Gradient steps."""
    batch_size: int = 2048
    """Transitions in each gradient step. Keep it well above max_groups squared."""
    max_groups: int = 16
    """The encoder's outputs. Spare ones keep it from getting stuck, and fall out of use."""
    beta: float = 5.0
    """Larger values let the groups hold more information about the observation."""
    learning_rate: float = 1e-2
    """Adam's step size."""
    seed: int = 0
    """Seeds the task and the network."""


def main(args: Args) -> float:
    """Return the share of new observations that share their group's hidden state."""
    torch.manual_seed(args.seed)
    m = args.n_hidden
    hidden_chain = 0.8 * torch.eye(m).roll(1, dims=1) + 0.2 / m
    signatures, rotation = torch.randn(m, 8), torch.linalg.qr(torch.randn(16, 16)).Q

    def observe(states: Tensor) -> Tensor:
        signal = signatures[states] + 0.3 * torch.randn(len(states), 8)
        return torch.cat([signal, 2 * torch.randn(len(states), 8)], dim=1) @ rotation / 2

    observations = observe(chains.sample(hidden_chain, args.steps, seed=args.seed))
    encoder = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, args.max_groups), nn.Softmax(dim=-1)
    )
    optimizer = torch.optim.Adam(encoder.parameters(), args.learning_rate)

    for update in range(1, args.updates + 1):
        # Until the groups predict something, any price on information would flatten them.
        beta = args.beta if update > args.updates // 2 else torch.inf
        times = torch.randint(args.steps, (args.batch_size,))
        psi, next_psi = encoder(observations[times]), encoder(observations[times + 1])
        # The free energy up to a constant, with the next group standing in for the next state.
        loss = losses.information(psi) / beta - losses.predictive_information(psi, next_psi)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 100 == 0:
            print(f"update {update:5d}   free energy {loss.item():.3f}")

    states = torch.randint(m, (5000,))
    groups = encoder(observe(states)).argmax(-1)
    overlap = torch.bincount(groups * m + states, minlength=args.max_groups * m).view(-1, m)
    accuracy = overlap.amax(1).sum() / len(states)
    print(f"{len(states):,} new observations fall in {len(groups.unique())} groups")
    print(f"{accuracy:.1%} share their group's hidden state")
    return float(accuracy)


if __name__ == "__main__":
    main(tyro.cli(Args))
