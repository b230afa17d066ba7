"""Models list only the pairs that were tried, and give what the full tables would."""

import io
import tracemalloc

import numpy as np
import pytest
import torch

from voi_torch import StateAbstraction


def sparse_steps(n, n_actions, n_steps, seed):
    rng = np.random.default_rng(seed)
    states, actions, after = (rng.integers(k, size=n_steps) for k in (n, n_actions, n + 3))
    return states, actions, rng.normal(size=n_steps), after, rng.random(n_steps) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_planner_agrees_with_the_full_model(seed):
    abstraction = StateAbstraction(103, 300, 8, objective="compress", discount=0.9)
    abstraction.observe(*sparse_steps(100, 300, 900, seed))
    experience = abstraction.counts.experience()[1]
    full = abstraction.counts.to_mdp(0.9).solve(0.9)

    assert len(experience.choices) <= 900 + 103
    tried = abstraction.counts.visits() > 0
    torch.testing.assert_close(
        abstraction.q_values()[tried], full.q_values[tried], atol=1e-3, rtol=0
    )
    assert abstraction.q_values().argmax(1)[:100].tolist() == full.policy[:100].tolist()


def test_the_explorer_tries_every_action_once_before_any_twice():
    abstraction, actions = StateAbstraction(1, 6000), []
    for _ in range(600):
        actions.append(abstraction.explore(0))
        abstraction.record(0, actions[-1], actions[-1] % 7, 0, True)

    assert len(set(actions)) == 600


@pytest.mark.parametrize("objective", ["control", "dynamics"])
def test_memory_and_the_checkpoint_follow_the_pairs_tried(objective):
    abstraction, file = StateAbstraction(4003, 4000, objective=objective), io.BytesIO()
    tracemalloc.start()
    abstraction.observe(*sparse_steps(4000, 4000, 8000, 0))
    abstraction.explore(0), abstraction.policy(), abstraction.diagnose()
    torch.save(abstraction.state_dict(), file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8 * 4000 * 4000 / 2  # Half of one table over all pairs.
    assert file.tell() < 2_000_000
