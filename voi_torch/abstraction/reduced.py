"""The MDP over ids: the counted steps, pooled."""

from dataclasses import replace
from typing import Any

import numpy as np

from voi_torch.abstraction.partition import Partition
from voi_torch.chains.states import to_numpy
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.experience import Experience
from voi_torch.mdp.steps import MAX_REWARD


def pooled_over_ids(experience: Experience, states: np.ndarray, partition: Partition) -> Experience:
    """Pool ``experience``, whose rows are the ground ``states``.

    A spare id may have no steps. It then gets those of the states seen least, which unseen ones
    resemble most.
    """
    e, ids, every = experience, partition.ids_of(states), np.arange(partition.n_ids)
    own = e.pooled(ids, len(every))
    empty = partition.spare[own.visits[partition.spare] == 0]
    if len(partition.spare) == len(every) or not len(empty):
        return own
    rare = e.sums * e.rarity.take(e.sources)
    usual: Any = ...
    if e.legal is not None:  # An action that is seldom legal pays only where it is.
        allowed = e.legal.rows(e.visits > 0).sum(axis=0)
        usual = allowed[e.actions] >= allowed[e.actions].max() / 2
    actions, after, ended = (column[usual] for column in (e.actions, ids[e.successors], e.ended))
    typical = Experience(e.n_actions, actions, after, ended, rare[:, usual], own.starts)
    typical = typical.pooled(every, len(every))
    return Experience(
        e.n_actions,
        np.append(own.pairs, empty[:, None] * e.n_actions + typical.pairs),
        np.append(own.successors, np.tile(typical.successors, len(empty))),
        np.append(own.ended, np.tile(typical.ended, len(empty))),
        np.hstack([own.sums, np.tile(typical.sums, len(empty))]),
        own.starts,
        own.legal,
    ).pooled(every, len(every))


def best_legal(
    q_values: np.ndarray, ids: np.ndarray, states: np.ndarray, counts: TransitionCounts
) -> np.ndarray:
    """Return the action with the highest value for each state's id, among its legal ones."""
    actions, ids = q_values.argmax(axis=1)[ids.ravel()], ids.ravel()
    if (legal := counts.masks.of(states.ravel())) is not None:
        wrong = np.flatnonzero(~legal.allows(np.arange(len(ids)), actions))
        values: np.ndarray = q_values[ids[wrong]]
        values = np.where(legal.rows(wrong), values, -np.inf)
        actions[wrong] = values.argmax(axis=1)
    return actions.reshape(states.shape)


def with_rewards(
    experience: Experience, states: np.ndarray, rewards: Any, n_states: int
) -> Experience:
    """Return ``experience``, whose rows are the ground ``states``, under other ``rewards``."""
    e, n_actions = experience, experience.n_actions
    steps = states[e.sources], e.actions.copy(), states[e.successors]
    if callable(rewards):
        paid = to_numpy(rewards(*steps), "The result of rewards")
        if paid.shape != e.pairs.shape:
            raise ValueError(
                f"rewards gave shape {paid.shape} for {len(e.pairs)} steps. Return one for each."
            )
    else:
        table = to_numpy(rewards, "rewards")
        shapes = [(n_states, n_actions, n_states)[:axes] for axes in (1, 2, 3)]
        if table.shape not in shapes:
            raise ValueError(
                f"rewards has shape {table.shape}, not one of {shapes}: it is a table over the "
                "ground states. For one over the ids, pass rewards[abstraction.labels]."
            )
        paid = table[steps[: table.ndim]]
    paid = paid.astype(np.float64)
    if not (valid := np.abs(paid) < MAX_REWARD).all():
        at = valid.argmin()
        raise ValueError(
            f"rewards is {paid[at]} for action {e.actions[at]} in state {states[e.sources[at]]}. "
            "Use finite numbers below 1e100."
        )
    return replace(e, sums=e.weights * np.stack([np.ones_like(paid), paid, paid**2]))
