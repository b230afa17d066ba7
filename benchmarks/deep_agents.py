"""Steps that PPO and DQN need for a score of 0.9, with and without the wrapper.

    python -m benchmarks.deep_agents

Each seed draws another block MDP. The whole table takes about ten minutes on one core.
"""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from rl_examples import sb3_agents

BLOCK_MDP = "voi_torch/BlockMDP-v0"
STEP_LIMITS = {BLOCK_MDP: 500_000, "Taxi-v4": 300_000}


@dataclass
class Args:
    seeds: int | None = None
    """Runs for each cell: by default 10 on block MDPs, whose runs are short, and 5 elsewhere."""
    envs: tuple[str, ...] = tuple(STEP_LIMITS)
    """Environment ids."""
    cache: Path | None = None
    """A JSON file that keeps the runs without the wrapper, which no change here can affect."""


def run(agent: str, env_id: str, wrapped: bool, seed: int) -> dict:
    args = sb3_agents.Args(env_id, max_steps=STEP_LIMITS.get(env_id, 300_000), seed=seed)
    options = {"layout_seed": seed} if env_id == BLOCK_MDP else {}
    result = sb3_agents.train(agent, wrapped, args, options)
    return {"steps": result.reached, "limit": args.max_steps, "warmup": result.warmup}


def raw_run(agent: str, env_id: str, seed: int, cache: Path | None) -> dict:
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}
    key = json.dumps([agent, env_id, seed, STEP_LIMITS.get(env_id), sb3_agents.SETTINGS[agent]])
    if key not in known:
        known[key] = run(agent, env_id, False, seed)
        if cache:
            cache.write_text(json.dumps(known))
    return known[key]


def median_steps(runs: list[dict]) -> float:
    return statistics.median(one["steps"] or math.inf for one in runs)


def describe(runs: list[dict]) -> str:
    def thousands(steps: float | None) -> str:
        return (
            f"{steps / 1000:.1f}" if steps and steps < math.inf else f">{runs[0]['limit'] // 1000}"
        )

    return f"{thousands(median_steps(runs))} ({', '.join(thousands(one['steps']) for one in runs)})"


def main(args: Args | None = None) -> None:
    args = args or Args()
    torch.set_num_threads(1)
    print("Thousands of steps, warm-up included: the median, then each seed.\n")
    print("| Environment | Agent | Raw | Wrapped | Of which warm-up | Raw / wrapped |")
    print("|---|---|---|---|---|---|")
    for env_id in args.envs:
        seeds = range(args.seeds or (10 if env_id == BLOCK_MDP else 5))
        for agent in sb3_agents.AGENTS:
            raw = [raw_run(agent, env_id, seed, args.cache) for seed in seeds]
            wrapped = [run(agent, env_id, True, seed) for seed in seeds]
            before, after = median_steps(raw), median_steps(wrapped)
            ratio = f"{before / after:.1f}"
            if math.isinf(before):
                ratio = f"more than {raw[0]['limit'] / after:.1f}"
            if math.isinf(after):
                ratio = "unknown"
            warmup = statistics.median(one["warmup"] for one in wrapped) / 1000
            cells = (env_id, agent, describe(raw), describe(wrapped), f"{warmup:.1f}", ratio)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
