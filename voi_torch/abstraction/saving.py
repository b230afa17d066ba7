"""An abstraction's learned state as a flat dictionary of tensors.

Every entry is named here, so that renaming a field breaks no file.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from torch import Tensor, nn

from voi_torch.abstraction.examples import Examples
from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.migrations import from_format_1, from_format_2
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.settings import OBJECTIVES, Settings
from voi_torch.exploration.actor import Actor
from voi_torch.exploration.audit import Returns
from voi_torch.exploration.explorer import Explorer
from voi_torch.exploration.stopping import Phase
from voi_torch.exploration.trial import Trial
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.saved import pack, section, unpack

FORMAT = 3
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
    "fit_watched": (int, 0),
    "fit_watch_due": (int, 0),
    "fit_changed_at": (int, 0),
    "fit_blurred": (bool, 0),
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
    "actor_pairs": (int, 2),
    "actor_q_values": (float, 1),
    "actor_tries": (float, 1),
    "actor_n_untried": (int, 1),
    "actor_prior": (float, 1),
    "actor_scale": (float, 1),
    "actor_numbers": (float, 1),
    "actor_random": (int, 1),
    "returns_plan": (float, 2),
    "returns_random": (float, 2),
    "returns_predicted": (float, 0),
    "returns_promised": (float, 0),
    "returns_modelled": (float, 1),
    "returns_idle": (float, 0),
    "returns_blurred": (bool, 0),
    "returns_steps": (int, 0),
    "examples_states": (int, 1),
    "examples_texts": (np.uint8, 1),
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
    returns: Returns | None
    examples: Examples


def save(learned: Learned, settings: Settings) -> dict[str, Tensor]:
    """Return copies of the state. The names are the same whatever has been learned."""
    fit, partition, actor = learned.fit, learned.partition, learned.actor
    entries = {
        "format": FORMAT,
        "options": _options(settings),
        "seed": learned.seed % 2**31,
        "hold_ids": learned.hold_ids,
        "warmup_unfinished": learned.warmup_unfinished,
        **_named("fit_", vars(fit)),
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
        **_named("actor_", actor.saved() if actor else {}),
        **_named("returns_", vars(learned.returns) if learned.returns else {}),
        **_named("examples_", learned.examples.saved()),
    }
    return _packed(entries) | _named("counts_", learned.counts.state_dict())


def _named(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in entries.items()}


def current(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return ``saved`` in this release's format."""
    (version,) = unpack(saved, format=int)
    if version in (1, 2):
        saved = from_format_1(saved) if version == 1 else saved
        entries, kept = from_format_2(saved)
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
    fit = replace(Fit(**section(x, "fit_")), phase=Phase(x["fit_phase"]))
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
    returns = Returns(**section(x, "returns_")) if len(x["returns_plan"]) else None
    flags = x["hold_ids"], x["seed"], x["warmup_unfinished"]
    examples = Examples.load(section(x, "examples_"))
    return Learned(counts, fit, partition, actor, *flags, returns, examples)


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
    assert entries.keys() <= arrays.keys(), "A renamed field needs a migration."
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
