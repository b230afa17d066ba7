"""Reading the states that earlier releases saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voi_torch.exploration.stopping import Phase
from voi_torch.mdp.saved import unpack

_KEPT_FROM_1 = (
    *("options", "seed", "hold_ids", "warmup_unfinished"),
    *("fit_version", "fit_steps", "fit_states", "fit_classes", "fit_values", "fit_quiet"),
    *("partition_states", "partition_candidates", "partition_chances"),
)


def from_format_1(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of the entries that format 2 adds, and the tensors that it keeps.

    Format 1 has no centres, so ``theta`` is empty until the next refit. Its explorer is left
    behind, since the counts hold all that it knew.
    """
    steps, ready, rejected = unpack(saved, fit_steps=int, fit_ready=bool, fit_rejected=int)
    actions, default = unpack(saved, partition_actions=int, partition_default=int)
    added = {
        "format": 2,
        "fit_due": steps + max(steps // 5, 250),
        "fit_phase": Phase.READY if ready else Phase.EXPLORING,
        "fit_undecoded_at": rejected,
        "partition_spare": [default] if default >= 0 else np.arange(np.size(actions)),
        "partition_alpha": np.zeros(np.size(actions)),
        "partition_beta": np.inf,
        "theta_cells": np.zeros((2, 0)),
    }
    kept = {name: saved.get(name) for name in _KEPT_FROM_1}
    return added, kept | {name: x for name, x in saved.items() if name.startswith("counts_")}
