"""Read and check the tables that users give to :class:`TabularMDP`."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from voi_torch.chains.linear import entry_rows
from voi_torch.chains.rows import SparseRows
from voi_torch.chains.states import read_states, to_numpy
from voi_torch.chains.validation import rounding_slack

type Table = np.ndarray | sp.csr_array

_NEGATIVE_SLACK = 1e-6
_SUM_SLACK = 1e-3


def _is_sparse(array: Any) -> bool:
    return array.layout != torch.strided if isinstance(array, torch.Tensor) else sp.issparse(array)


def _to_table(array: Any, name: str) -> tuple[Table, tuple[int, ...]]:
    """Return ``array`` as a float64 matrix with its leading axes merged, and its own shape."""
    sparse = _is_sparse(array)
    array = array if sparse else to_numpy(array, name)
    shape = tuple(array.shape)
    merged = (math.prod(shape[:-1]), math.prod(shape[-1:]))
    if not sparse:
        return np.ascontiguousarray(array, dtype=np.float64).reshape(merged), shape
    if isinstance(array, torch.Tensor):
        entries = array.detach().cpu().to_sparse_coo().coalesce()
        if entries.dense_dim():
            return _to_table(entries.to_dense(), name)
        coordinates = tuple(entries.indices().numpy())
        array = sp.coo_array((entries.values().double().numpy(), coordinates), shape=shape)
    return sp.csr_array(array.reshape(merged), dtype=np.float64, copy=True), shape


def _pair(row: int, n_actions: int) -> str:
    return f"state {row // n_actions}, action {row % n_actions}"


def _check_entries(table: Table, n_actions: int) -> Table:
    """Clip entries that rounding made negative, and refuse other negative or missing ones."""
    entries = table.ravel() if isinstance(table, np.ndarray) else table.data
    if (lowest := entries.min(initial=0.0)) >= 0:
        return table
    if lowest >= -_NEGATIVE_SLACK:
        return np.maximum(table, 0) if isinstance(table, np.ndarray) else table.maximum(0)
    at = int(np.argmin(entries >= -_NEGATIVE_SLACK))
    row, column = (
        divmod(at, table.shape[1])
        if isinstance(table, np.ndarray)
        else (entry_rows(table)[at], table.indices[at])
    )
    raise ValueError(
        f"The transition from {_pair(row, n_actions)} to state {column} is {entries[at]}. "
        "Probabilities must be numbers between 0 and 1."
    )


def _first_bad_sum(errors: np.ndarray, *parts: Table) -> int | None:
    """Return the first row of ``parts``, side by side, that misses 1 by more than rounding."""
    if errors.max() <= _SUM_SLACK:
        return None
    suspects = (~(errors <= _SUM_SLACK)).nonzero()[0]
    entries = sp.hstack([sp.csr_array(part[suspects], dtype=np.float64) for part in parts]).tocsr()
    indptr, indices, values = map(torch.from_numpy, (entries.indptr, entries.indices, entries.data))
    slack = rounding_slack(SparseRows(indptr, indices, values, entries.shape[1]))[0].numpy()
    bad = suspects[~(errors[suspects] <= slack)]
    return int(bad[0]) if len(bad) else None


def _per_pair(array: Any, name: str, n: int, n_actions: int) -> np.ndarray:
    """Return a new ``[n, A]`` array from one given per pair or per state."""
    values = to_numpy(array, name).astype(np.float64, order="C")
    if values.shape in ((n, n_actions), (n * n_actions,), (n * n_actions, 1)):
        return values.reshape(n, n_actions)
    if values.shape == (n,):
        return values[:, None].repeat(n_actions, axis=1)
    raise ValueError(
        f"{name} has shape {values.shape}, but the transitions have {n} states and {n_actions} "
        f"actions. Pass shape ({n}, {n_actions})."
    )


def read_model(
    transitions: Any, rewards: Any, terminations: Any
) -> tuple[Table, np.ndarray, np.ndarray]:
    """Return the matrix ``[n * A, n]``, the expected rewards ``[n, A]`` and the terminations.

    The matrix and the terminations together sum to 1. An unavailable action needs no transitions:
    whatever its row lacks terminates.
    """
    table, shape = _to_table(transitions, "transitions")
    n = table.shape[1]
    fits = shape[0] == n if len(shape) == 3 else len(shape) == 2 and n and shape[0] % n == 0
    if 0 in shape or not fits:
        hint = " For [A, n, n], swap the first two axes." if shape[1:] == (n, n) else ""
        raise ValueError(
            f"transitions must have shape [n, A, n] or [n * A, n], but has shape {shape}.{hint}"
        )
    n_actions = table.shape[0] // n
    table = _check_entries(table, n_actions)
    ends = np.zeros((n, n_actions))
    if terminations is not None:
        ends = _per_pair(terminations, "terminations", n, n_actions)
        if not (valid := (ends >= -_NEGATIVE_SLACK) & (ends <= 1 + _SUM_SLACK)).all():
            at = int(valid.argmin())
            raise ValueError(
                f"terminations is {ends.flat[at]} for {_pair(at, n_actions)}. "
                "It must be a probability."
            )
        ends = ends.clip(min=0)
    totals = table @ np.ones(n) + ends.ravel()
    expected = _read_rewards(rewards, table, empty=np.flatnonzero(totals == 0))
    blank = np.isneginf(expected).ravel() & (totals < 1 - _SUM_SLACK)
    ends.ravel()[blank] += 1 - totals[blank]
    totals[blank] = 1.0
    errors = np.abs(totals - 1)
    if (row := _first_bad_sum(errors, table, ends.reshape(-1, 1))) is not None:
        way_out = (
            "Divide counts by their totals, or pass the chance of ending as terminations=."
            if terminations is None
            else "transitions must leave out the steps that terminate."
        )
        if totals[row] == 0:
            way_out += " If the action is not available, give it a reward of -inf."
        raise ValueError(
            f"The probabilities of {_pair(row, n_actions)} sum to {totals[row]:.6g}, not 1. "
            + way_out
        )
    if errors.max() > 1e-14:
        ends /= totals.reshape(n, n_actions)
        if isinstance(table, np.ndarray):
            table = table / totals[:, None]
        else:
            table.data /= totals.repeat(np.diff(table.indptr))
    return table, expected, ends


def _read_rewards(rewards: Any, table: Table, empty: np.ndarray) -> np.ndarray:
    """Return expected rewards ``[n, A]`` from rewards per state, pair or transition.

    The ``empty`` rows have no outcome to average over, so any -inf in them marks the action.
    """
    n = table.shape[1]
    n_actions = table.shape[0] // n
    rewards = rewards if _is_sparse(rewards) else to_numpy(rewards, "rewards")
    if tuple(rewards.shape) in {(n, n_actions, n), table.shape} - {(n, n_actions)}:
        paid, _ = _to_table(rewards, "rewards")
        # Only possible transitions count, so that the others may hold NaN or infinity.
        possible = sp.coo_array(table)
        possible.eliminate_zeros()
        amounts = possible.data * paid[possible.row, possible.col] if possible.nnz else None
        rewards = np.bincount(possible.row, amounts, table.shape[0]).astype(np.float64)
        marks = sp.coo_array(paid[empty])
        rewards[empty[marks.row[np.isneginf(marks.data)]]] = -np.inf
    expected = _per_pair(rewards, "rewards", n, n_actions)
    if not np.isfinite(expected).all():
        if not (valid := expected < np.inf).all():
            row = int(valid.argmin())
            raise ValueError(
                f"The reward of {_pair(row, n_actions)} is {expected.flat[row]}. "
                "Rewards must be finite, or -inf for an action that is not available."
            )
        if not (playable := np.isfinite(expected).any(axis=1)).all():
            raise ValueError(
                f"Every action of state {playable.argmin()} has reward -inf. "
                "Give the state one available action."
            )
    return expected


def read_weights(weights: Any, name: str, n: int) -> np.ndarray:
    """Return ``n`` non-negative weights as a distribution."""
    values = to_numpy(weights, name).astype(np.float64)
    if values.shape != (n,):
        raise ValueError(f"{name} has shape {values.shape}. Pass one number a state: ({n},).")
    if not (values.min() >= 0 and 0 < values.sum() < np.inf):
        raise ValueError(f"{name} must be finite and non-negative, and not all zero.")
    return values / values.sum()


def read_policy(policy: Any, n: int, n_actions: int) -> np.ndarray:
    """Return actions ``[n]``, or their probabilities ``[n, A]``."""
    values = to_numpy(policy, "policy")
    if values.shape == (n,):
        return read_states(values, "policy", n_actions)
    if values.shape != (n, n_actions):
        raise ValueError(
            f"policy has shape {values.shape}. Pass actions ({n},) or their probabilities "
            f"({n}, {n_actions}); lift a policy over groups to the states first."
        )
    totals = values.sum(axis=1, dtype=np.float64)
    errors = np.where((values >= 0).all(axis=1), np.abs(totals - 1), np.inf)
    if (state := _first_bad_sum(errors, values.astype(np.float64, copy=False))) is not None:
        raise ValueError(
            f"The policy of state {state} is {values[state].tolist()}. "
            "Probabilities must be non-negative and sum to 1."
        )
    return values / totals[:, None]


def read_env(env: Any) -> tuple[sp.csr_array, np.ndarray, np.ndarray, Any]:
    """Return transitions, rewards, terminations and the start distribution from ``env.P``."""
    base = getattr(env, "unwrapped", env)
    if (model := getattr(base, "P", None)) is None:
        raise TypeError(
            f"{type(base).__name__} has no transition table P. "
            "Estimate a model from experience with TransitionCounts."
        )
    states = sorted(model) if hasattr(model, "keys") else range(len(model))
    choices = model[states[0]]
    actions = sorted(choices) if hasattr(choices, "keys") else range(len(choices))
    n, n_actions = len(states), len(actions)
    index = {state: i for i, state in enumerate(states)}
    try:
        outcomes = [
            (i * n_actions + j, probability, index[successor], reward, terminated)
            for i, state in enumerate(states)
            for j, action in enumerate(actions)
            for probability, successor, reward, terminated in model[state][action]
        ]
    except (KeyError, IndexError) as error:
        raise ValueError(f"P must list every action of every state, but lacks {error}.") from error
    pairs, probabilities, successors, rewards, ends = np.array(outcomes, dtype=np.float64).T
    pairs, successors, size = pairs.astype(np.int64), successors.astype(np.int64), n * n_actions
    moves = sp.csr_array((probabilities * (1 - ends), (pairs, successors)), shape=(size, n))
    moves.eliminate_zeros()
    # The outcomes of an unavailable action may all have probability 0, and 0 * -inf is NaN.
    empty = np.bincount(pairs, probabilities, size) == 0
    paid = np.where(probabilities > 0, rewards, 0) * probabilities
    expected = np.bincount(pairs, np.where(empty[pairs], rewards, paid), size)
    return (
        moves,
        expected.reshape(n, n_actions),
        np.bincount(pairs, probabilities * ends, size).reshape(n, n_actions),
        getattr(base, "initial_state_distrib", None),
    )
