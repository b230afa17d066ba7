"""Train Stable-Baselines3's PPO and DQN on raw observations and on groups, with equal settings.

    python rl_examples/sb3_agents.py --env-id voi_torch/BlockMDP-v0
    python rl_examples/sb3_agents.py --env-id Taxi-v4 --agents DQN --max-steps 300000

The greedy policy is scored exactly from the environment's model: 1 is optimal, 0 is random.
"""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from voi_torch.envs import Scorer

N_ENVS = 8
AGENTS = {"PPO": PPO, "DQN": DQN}
# The best of a few settings for the agents WITHOUT the wrapper, on one block MDP.
SETTINGS: dict[str, dict[str, Any]] = {
    "PPO": {
        "gamma": 0.95,
        "learning_rate": 1e-3,
        "n_steps": 64,
        "batch_size": 256,
        "n_epochs": 4,
        "gae_lambda": 0.8,
        "ent_coef": 0.1,
    },
    "DQN": {
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "train_freq": 2,
        "batch_size": 128,
        "learning_starts": 500,
        "target_update_interval": 500,
        # Constant exploration, so that a run does not depend on the step limit.
        "exploration_initial_eps": 0.3,
        "exploration_final_eps": 0.3,
    },
}


@dataclass
class Args:
    env_id: str = "voi_torch/BlockMDP-v0"
    """An environment whose model is known: a toy-text one, or one from voi_torch.envs."""
    agents: tuple[Literal["PPO", "DQN"], ...] = ("PPO", "DQN")
    """The agents to train."""
    max_steps: int = 300_000
    """Give up at the first checkpoint past this many steps that misses the target."""
    target: float = 0.9
    """Stop once the score has reached this at two checkpoints in a row."""
    seed: int = 0
    """Seeds the agent and the episodes."""


def make_agent(name: str, env: VecEnv, seed: int, **changes: Any) -> BaseAlgorithm:
    return AGENTS[name]("MlpPolicy", env, seed=seed, device="cpu", **SETTINGS[name] | changes)


class StopAtScore(BaseCallback):
    """Score the greedy policy at checkpoints 20% apart, and stop when it holds the target."""

    def __init__(self, scorer: Scorer, n_states: int, abstraction: Any, args: Args) -> None:
        super().__init__()
        self.scorer, self.n_states, self.abstraction, self.args = (
            scorer,
            n_states,
            abstraction,
            args,
        )
        self.curve: list[tuple[int, float]] = []
        self.reached: int | None = None
        self.warmup = 0

    def _on_training_start(self) -> None:
        self.warmup = self.abstraction.steps if self.abstraction else 0
        self.due = 1000.0
        while self.due <= self.warmup:
            self.due *= 1.2

    def _on_step(self) -> bool:
        steps = self.warmup + self.num_timesteps
        if steps < self.due:
            return True
        self.due *= 1.2
        seen = self.abstraction.labels.numpy() if self.abstraction else np.arange(self.n_states)
        self.curve.append((steps, self.scorer(self.model.predict(seen, deterministic=True)[0])))
        passed = [score >= self.args.target for _, score in self.curve[-2:]]
        if passed == [True, True]:
            self.reached = self.curve[-2][0]
        return self.reached is None and (steps < self.args.max_steps or passed[-1])


def train(
    agent: str, wrapped: bool, args: Args, env_options: dict | None = None, **changes: Any
) -> StopAtScore:
    """Train one agent, and return its learning curve. Steps include the wrapper's warm-up."""

    def make_env() -> gym.Env:
        return gym.make(args.env_id, **env_options or {})

    env: VecEnv = DummyVecEnv([make_env] * N_ENVS)
    n_states = int(env.observation_space.n)
    abstraction = None
    if wrapped:
        from voi_torch.sb3 import VecAggregateObservation

        env = VecAggregateObservation(env)
        abstraction = env.abstraction
    progress = StopAtScore(Scorer(make_env()), n_states, abstraction, args)
    make_agent(agent, env, args.seed, **changes).learn(10**9, callback=progress)
    env.close()
    return progress


def main(args: Args) -> None:
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    for agent in args.agents:
        for wrapped in (True, False):
            run = train(agent, wrapped, args)
            steps = f"{run.reached:,}" if run.reached else f"more than {args.max_steps:,}"
            inputs = f"{run.abstraction.n_groups} groups" if wrapped else f"{run.n_states} states"
            print(f"{agent} on {inputs}: {steps} steps to a score of {args.target}")


if __name__ == "__main__":
    main(tyro.cli(Args))
