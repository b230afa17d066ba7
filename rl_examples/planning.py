"""Explore, solve the reduced MDP, lift its policy, and train an agent inside the reduced model.

python rl_examples/planning.py --config configs/examples/planning.toml
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from voi_torch import TabularMDP
from voi_torch.config import parse_settings
from voi_torch.envs import Scorer
from voi_torch.wrappers import AggregateObservation


@dataclass
class Args:
    env_id: str = "voi_torch/BlockMDP-v0"
    """An environment with a known model, so that policies can be scored exactly."""
    steps: int = 20_000
    """Steps in the real environment."""
    model_steps: int = 50_000
    """Q-learning steps inside the reduced model."""
    max_groups: int = 64
    """The most states that the reduced model may have."""
    discount: float = 0.99
    """The discount of the planner, the agent and the score."""
    seed: int = 0
    """Fixes the run."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""


def train_inside(model: TabularMDP, args: Args) -> np.ndarray:
    """Return the policy that Q-learning finds in the simulated model."""
    env = gym.make("voi_torch/Tabular-v0", mdp=model)
    q = np.zeros((model.n_states, model.n_actions))
    tries = np.zeros_like(q)
    state, _ = env.reset(seed=args.seed)
    rng = np.random.default_rng(args.seed)
    for _ in range(args.model_steps):
        action = rng.integers(model.n_actions) if rng.random() < 0.5 else q[state].argmax()
        successor, reward, terminated, truncated, _ = env.step(action)
        target = reward + args.discount * (0 if terminated else q[successor].max())
        tries[state, action] += 1
        q[state, action] += (target - q[state, action]) / tries[state, action] ** 0.6
        state = env.reset()[0] if terminated or truncated else successor
    return q.argmax(axis=1)


def main(args: Args) -> dict[str, float]:
    env = gym.make(args.env_id)
    score = Scorer(env, args.discount)
    env = AggregateObservation(env, args.max_groups, discount=args.discount, seed=args.seed)
    env.warm_up(args.steps, seed=args.seed)
    env.close()

    abstraction = env.abstraction
    model = abstraction.reduced_mdp()
    labels = abstraction.labels
    scores = {
        "planner's own action values": score(abstraction.q_values().argmax(dim=1)),
        "reduced MDP, solved": score(model.lift(model.solve(args.discount).policy, labels)),
        "agent trained inside it": score(model.lift(train_inside(model, args), labels)),
    }
    print(f"{abstraction.n_states} states in {abstraction.n_groups} groups. Scores, 1 is optimal:")
    for name, value in scores.items():
        print(f"  {name:<30}{value:.3f}")
    return scores


if __name__ == "__main__":
    main(parse_settings(Args))
