"""DQN on soft group assignments, in a plain PyTorch loop with no wrapper.

The replay buffer keeps ground states, so a refit never changes what its entries mean.

python rl_examples/dqn.py --config configs/examples/dqn.toml
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from voi_torch import StateAbstraction
from voi_torch.config import parse_settings
from voi_torch.envs import Scorer


@dataclass
class Args:
    env_id: str = "voi_torch/BlockMDP-v0"
    """An environment with a known model, so that policies can be scored exactly."""
    steps: int = 30_000
    """Environment steps, the warm-up included."""
    warmup_steps: int = 15_000
    """The most steps in which the planner acts in place of the network."""
    max_groups: int = 64
    """The width of the network's input."""
    discount: float = 0.95
    """The discount of the network, the planner and the score."""
    epsilon: float = 0.1
    """The share of random actions after the warm-up."""
    learning_rate: float = 2e-3
    """Adam's step size, which falls to 0 by the end."""
    batch_size: int = 128
    """Transitions in one update."""
    train_every: int = 8
    """Environment steps between updates."""
    target_every: int = 200
    """Environment steps between copies to the target network."""
    seed: int = 0
    """Fixes the run."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""


def main(args: Args) -> float:
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    env = gym.make(args.env_id)
    score = Scorer(env, args.discount)
    n_states, n_actions = int(env.observation_space.n), int(env.action_space.n)

    abstraction = StateAbstraction(
        n_states, n_actions, args.max_groups, discount=args.discount, seed=args.seed
    )
    head = nn.Sequential(nn.Linear(abstraction.n_ids, 64), nn.ReLU(), nn.Linear(64, n_actions))
    target_head = copy.deepcopy(head)
    network = nn.Sequential(abstraction, head)  # Its state_dict holds the groups too.
    optimizer = torch.optim.Adam(network.parameters(), args.learning_rate)
    moves = torch.zeros(args.steps, 3, dtype=torch.int64)  # State, action and successor.
    outcomes = torch.zeros(args.steps, 2)  # Reward and termination.

    state, _ = env.reset(seed=args.seed)
    for step in range(1, args.steps + 1):
        warming_up = step <= args.warmup_steps and not abstraction.warmed_up
        if warming_up:
            action = abstraction.explore(state)
        elif rng.random() < args.epsilon:
            action = int(rng.integers(n_actions))
        else:
            with torch.no_grad():
                action = int(network(torch.tensor(state)).argmax())
        successor, reward, terminated, truncated, _ = env.step(action)
        abstraction.record(state, action, reward, successor, terminated, truncated)
        moves[step - 1] = torch.tensor([state, action, successor])
        outcomes[step - 1] = torch.tensor([reward, terminated])
        state = env.reset()[0] if terminated or truncated else successor

        if not warming_up and step % args.train_every == 0:
            batch = torch.randint(step, (args.batch_size,))
            (states, actions, successors), (rewards, ends) = moves[batch].T, outcomes[batch].T
            with torch.no_grad():
                future = target_head(abstraction(successors)).amax(dim=1)
            chosen = network(states).gather(1, actions[:, None])[:, 0]
            loss = nn.functional.mse_loss(chosen, rewards + args.discount * (1 - ends) * future)
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % args.target_every == 0:
            target_head.load_state_dict(head.state_dict())
        if step % 2500 == 0 or step == args.steps:
            latest = score(network(torch.arange(n_states)).argmax(dim=1))
            note = " (warm-up)" if warming_up else ""
            print(f"step {step:>7}  groups {abstraction.n_groups:>3}  score {latest:5.2f}{note}")
    env.close()
    return latest


if __name__ == "__main__":
    main(parse_settings(Args))
