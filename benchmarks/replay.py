"""What stale ids in a replay buffer cost a DQN.

    python -m benchmarks.replay [--seeds 10]

One agent keeps the ids that it saw in a plain list. The other keeps ground states, and maps each
sampled batch to the present ids.
"""

import argparse
import copy
import random
import statistics

import torch
from torch import nn

from benchmarks.control import CHECKPOINTS, EPSILON, steps_to_target
from benchmarks.control_tasks import TASKS
from benchmarks.harness import header, row
from voi_torch.envs import Scorer
from voi_torch.wrappers import AggregateObservation

SHOWN = ("Block MDP", "Random block MDPs", "Maze with noise")
DISCOUNT, BATCH, TRAIN_EVERY, TARGET_EVERY, MAX_STEPS = 0.9, 64, 4, 100, 100_000


def dqn(task: str, seed: int, relabel: bool) -> float:
    """Return the steps to a score of 0.9, the warm-up included."""
    torch.manual_seed(seed)
    env, rng = TASKS[task](seed), random.Random(seed)
    score, env = Scorer(env), AggregateObservation(env, seed=seed, progress=False)
    abstraction, n_actions = env.abstraction, int(env.action_space.n)
    net = nn.Sequential(nn.Embedding(abstraction.n_ids, 32), nn.ReLU(), nn.Linear(32, n_actions))
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 3e-3)
    buffer, points, greedy = [], [], [0] * abstraction.n_ids

    def stored(group: int, info: dict) -> int:
        return info["ground_state"] if relabel else group

    def update() -> None:
        before, actions, rewards, after, ends = zip(*rng.choices(buffer, k=BATCH), strict=True)
        ids = torch.tensor(abstraction.ids_of([before, after]) if relabel else [before, after])
        with torch.no_grad():
            future = DISCOUNT * target(ids[1]).amax(1) * ~torch.tensor(ends)
        chosen = net(ids[0])[range(BATCH), actions]
        optimizer.zero_grad()
        nn.functional.mse_loss(chosen, torch.tensor(rewards) + future).backward()
        optimizer.step()
        greedy[:] = net(torch.arange(abstraction.n_ids)).argmax(1).tolist()

    group, info = env.reset(seed=seed)
    for checkpoint in (c for c in CHECKPOINTS if abstraction.steps < c < MAX_STEPS):
        while abstraction.steps < checkpoint:
            action = rng.randrange(n_actions) if rng.random() < EPSILON else greedy[group]
            before = stored(group, info)
            group, reward, terminated, truncated, info = env.step(action)
            buffer.append((before, action, float(reward), stored(group, info), bool(terminated)))
            if terminated or truncated:
                group, info = env.reset()
            if len(buffer) % TRAIN_EVERY == 0:
                update()
            if len(buffer) % TARGET_EVERY == 0:
                target.load_state_dict(net.state_dict())
        points.append((checkpoint, score(torch.tensor(greedy)[abstraction.labels])))
        if steps_to_target(points) < MAX_STEPS:
            break
    return steps_to_target(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    header("Median steps to a score of 0.9", "Task", "Ids as they were", "Relabelled")
    for task in SHOWN:
        runs = ([dqn(task, seed, relabel) for seed in seeds] for relabel in (False, True))
        row([task, *(f"{statistics.median(steps):,.0f}" for steps in runs)])


if __name__ == "__main__":
    main()
