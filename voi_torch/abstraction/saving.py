"""An abstraction's learned state as a flat dictionary of tensors.

Every entry is named here, so that renaming a field breaks no file.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from torch import Tensor, nn

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.migrations import from_format_1
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.settings import OBJECTIVES, Settings
from voi_torch.exploration.explorer import Actor, Explorer
from voi_torch.exploration.stopping import Phase
from voi_torch.exploration.trial import Trial
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.saved import pack, section, unpack

FORMAT = 2
_OPTIONS = ("n_states", "max_groups", "objective", "discount", "tolerance", "lag", "features")
_ACTORS: tuple[Any, ...] = (type(None), Explorer, Trial)

#: The kind and the number of axes of each entry. The counts and the encoder add their own.
_SCHEMA: dict[str, tuple[type, int]] = {
    "format": (int, 0),
    "options": (float, 1),
    "seed": (int, 0),
    "hold_ids": (bool, 0),
    "warmup_unfinished": (bool, 0),
    "fit_version": (int, 0),
    "fit_steps": (int, 0),
    "fit_due": (int, 0),
    "fit_phase": (int, 0),
    "fit_states": (int, 1),
    "fit_classes": (int, 1),
    "fit_values": (float, 1),
    "fit_undecoded_at": (int, 0),
    "fit_quiet": (int, 0),
    "partition_states": (int, 1),
    "partition_candidates": (int, 2),
    "partition_chances": (float, 2),
    "partition_spare": (int, 1),
    "partition_alpha": (float, 1),
    "partition_beta": (float, 0),
    "theta_columns": (int, 0),
    "theta_cells": (int, 2),
    "theta_entries": (float, 1),
    "actor_kind": (int, 0),
    "actor_rows": (int, 2),
    "actor_q_values": (float, 2),
    "actor_tries": (float, 1),
    "actor_scale": (float, 1),
    "actor_numbers": (float, 1),
    "actor_random": (int, 1),
}


class MismatchError(ValueError, RuntimeError):
    """A saved state does not fit. PyTorch raises ``RuntimeError`` for that, so this is one too."""


class Learned(NamedTuple):
    """Everything that an abstraction saves."""

    counts: TransitionCounts
    fit: Fit
    partition: Partition
    actor: Actor | None
    hold_ids: bool
    seed: int
    warmup_unfinished: bool


def save(learned: Learned, settings: Settings) -> dict[str, Tensor]:
    """Return copies of the state. The names are the same whatever has been learned."""
    fit, partition, actor = learned.fit, learned.partition, learned.actor
    entries = {
        "format": FORMAT,
        "options": _options(settings),
        "seed": learned.seed % 2**31,
        "hold_ids": learned.hold_ids,
        "warmup_unfinished": learned.warmup_unfinished,
        "fit_version": fit.version,
        "fit_steps": fit.steps,
        "fit_due": fit.due,
        "fit_phase": fit.phase.value,
        "fit_states": fit.states,
        "fit_classes": fit.classes,
        "fit_values": fit.values,
        "fit_undecoded_at": fit.undecoded_at,
        "fit_quiet": fit.quiet,
        "partition_states": partition.states,
        "partition_candidates": partition.candidates,
        "partition_chances": partition.chances,
        "partition_spare": partition.spare,
        "partition_alpha": partition.alpha,
        "partition_beta": partition.beta,
        "theta_columns": partition.theta.shape[1],
        "theta_cells": partition.theta.coords,
        "theta_entries": partition.theta.data,
        "actor_kind": _ACTORS.index(type(actor)),
        **{f"actor_{name}": table for name, table in (actor.saved() if actor else {}).items()},
    }
    counts = {f"counts_{name}": value for name, value in learned.counts.state_dict().items()}
    return _packed(entries) | counts


def current(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return ``saved`` in this release's format."""
    (version,) = unpack(saved, format=int)
    if version == 1:
        entries, kept = from_format_1(saved)
        return _packed(entries) | kept
    if version != FORMAT:
        raise ValueError(
            f"The saved abstraction has format {version}, but this release reads formats up to "
            f"{FORMAT}. Upgrade voi-torch."
        )
    return saved


def unexpected(saved: Mapping[str, Any]) -> list[str]:
    """Return the names in a current state that are neither the abstraction's nor its encoder's."""
    known = _SCHEMA.keys() | {f"counts_{name}" for name in TransitionCounts(1).state_dict()}
    return [name for name in saved if name not in known and "." not in name]


def load(saved: Mapping[str, Any], settings: Settings, like: TransitionCounts) -> Learned:
    """Return a current state's contents, or raise a ``ValueError`` that says what is amiss."""
    kinds = {name: kind for name, (kind, _) in _SCHEMA.items()}
    x = dict(zip(kinds, unpack(saved, **kinds), strict=True))
    for name, (_, n_axes) in _SCHEMA.items():
        if np.ndim(x[name]) != n_axes:
            raise ValueError(f"The saved entry {name!r} is damaged: it has the wrong shape.")
    _check_options(x["options"], settings)
    counts = like.copy()
    counts.load_state_dict(section(saved, "counts_"))
    fit = Fit(
        version=x["fit_version"],
        steps=x["fit_steps"],
        due=x["fit_due"],
        phase=Phase(x["fit_phase"]),
        states=x["fit_states"],
        classes=x["fit_classes"],
        values=x["fit_values"],
        undecoded_at=x["fit_undecoded_at"],
        quiet=x["fit_quiet"],
    )
    if len(fit.values) != len(fit.states) or len(fit.classes) not in (0, len(fit.states)):
        raise ValueError("The saved fit is damaged: its entries do not fit together.")
    theta = x["theta_entries"], tuple(x["theta_cells"])
    partition = Partition(
        n_states=settings.n_states,
        states=x["partition_states"],
        candidates=x["partition_candidates"],
        chances=x["partition_chances"],
        spare=x["partition_spare"],
        alpha=x["partition_alpha"],
        theta=sp.coo_array(theta, shape=(settings.n_ids, x["theta_columns"])),
        beta=x["partition_beta"],
    )
    partition.check()
    actor = None
    if x["actor_kind"]:
        actor = _ACTORS[x["actor_kind"]].load(section(x, "actor_"), settings.discount)
    return Learned(counts, fit, partition, actor, x["hold_ids"], x["seed"], x["warmup_unfinished"])


def try_encoder(encoder: nn.Module | None, saved: Mapping[str, Any]) -> None:
    """Raise whatever loading ``saved`` into the encoder would, without changing it."""
    if isinstance(encoder, nn.Module):
        copy.deepcopy(encoder).load_state_dict(saved)
    elif saved:
        raise ValueError("The saved abstraction has an encoder. Build this one with the same kind.")


def _packed(entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the schema's entries as tensors. One that is left out is empty, or 0."""
    arrays: dict[str, Any] = {
        name: np.asarray(entries.get(name, np.zeros((0,) * n_axes)), kind)
        for name, (kind, n_axes) in _SCHEMA.items()
    }
    return pack(arrays)


def _options(settings: Settings) -> list[float]:
    s, objective = settings, OBJECTIVES.index(settings.objective)
    return [s.n_states, s.n_ids, objective, s.discount, s.tolerance, s.lag, s.features is not None]


def _check_options(options: np.ndarray, settings: Settings) -> None:
    for name, theirs, mine in zip(_OPTIONS, options.tolist(), _options(settings), strict=True):
        if theirs != mine:
            show = (lambda x: repr(OBJECTIVES[int(x)])) if name == "objective" else "{:.15g}".format
            raise ValueError(
                f"The saved abstraction has {name} = {show(theirs)}, but this one has "
                f"{show(mine)}. Build it with the saved settings."
            )
