"""Reading the states that earlier releases saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voi_torch.abstraction.schedule import WATCH_INTERVAL
from voi_torch.exploration.stopping import Phase
from voi_torch.mdp.saved import pack, unpack

_KEPT_FROM_1 = (
    *("options", "seed", "hold_ids", "warmup_unfinished"),
    *("fit_version", "fit_steps", "fit_states", "fit_classes", "fit_values", "fit_quiet"),
    *("partition_states", "partition_candidates", "partition_chances"),
)


def from_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state in format 2, less the entries that are empty.

    Format 1 has no centres, so ``theta`` is empty until the next refit. Its explorer is left
    behind, since the counts hold all that it knew.
    """
    steps, ready, rejected = unpack(saved, fit_steps=int, fit_ready=bool, fit_rejected=int)
    actions, default = unpack(saved, partition_actions=int, partition_default=int)
    added = {
        "actor_kind": 0,
        "fit_due": steps + max(steps // 5, 250),
        "fit_phase": int(Phase.READY if ready else Phase.EXPLORING),
        "fit_undecoded_at": rejected,
        "partition_spare": [default] if default >= 0 else np.arange(np.size(actions)),
        "partition_alpha": np.zeros(np.size(actions)),
        "partition_beta": np.inf,
        "theta_cells": np.zeros((2, 0), np.int64),
    }
    kept = {name: saved.get(name) for name in _KEPT_FROM_1}
    return pack(added) | kept | {name: x for name, x in saved.items() if name.startswith("counts_")}


def from_format_2(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of the entries that format 3 adds or changes, and the tensors it keeps.

    Format 2 lists every action of each of the explorer's rows, and then its prior.
    """
    steps, kind = unpack(saved, fit_steps=int, actor_kind=int)
    added = {"format": 3, "fit_watched": steps, "fit_watch_due": steps + WATCH_INTERVAL}
    if kind:
        table, counted = unpack(saved, actor_q_values=float, actor_tries=float)
        q_values, tries = table[:-1], np.ones_like(table[:-1])
        if kind == 1:  # An explorer, whose last rows may not have been left.
            tries = np.pad(counted, (0, q_values.size - counted.size)).reshape(q_values.shape)
        added |= {
            "actor_pairs": np.argwhere(tries),
            "actor_q_values": q_values[tries > 0],
            "actor_tries": tries[tries > 0],
            "actor_n_untried": (tries == 0).sum(axis=1),
            "actor_prior": table[-1],
            "actor_rows": np.unique(unpack(saved, actor_rows=int)[0], axis=0),
        }
    changed = {*added, "actor_q_values", "actor_tries"}
    return added, {name: x for name, x in saved.items() if name not in changed}
