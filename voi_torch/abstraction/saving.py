"""An abstraction's learned state as a flat dictionary of tensors."""

import copy
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from voi_torch.abstraction.fit import Fit
from voi_torch.abstraction.partition import Partition
from voi_torch.abstraction.settings import OBJECTIVES, Settings
from voi_torch.mdp.counts import TransitionCounts
from voi_torch.mdp.explorer import Explorer
from voi_torch.mdp.saved import pack, section, unpack

FORMAT = 1
_OPTIONS = ("n_states", "max_groups", "objective", "discount", "tolerance", "lag", "features")


class MismatchError(ValueError, RuntimeError):
    """A saved state does not fit. PyTorch raises ``RuntimeError`` for that, so this is one too."""


class Learned(NamedTuple):
    """Everything that an abstraction saves."""

    counts: TransitionCounts
    fit: Fit
    partition: Partition
    explorer: Explorer | None
    hold_ids: bool
    seed: int
    warmup_unfinished: bool = False


def _options(settings: Settings) -> list[float]:
    s, objective = settings, OBJECTIVES.index(settings.objective)
    return [s.n_states, s.n_ids, objective, s.discount, s.tolerance, s.lag, s.features is not None]


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def save(learned: Learned, settings: Settings) -> dict[str, Tensor]:
    """Return copies of the state. The names are the same whatever has been learned."""
    explorer = learned.explorer or Explorer.blank(learned.counts.n_actions)
    head = {
        "format": FORMAT,
        "options": np.array(_options(settings), dtype=np.float64),
        "seed": learned.seed % 2**31,
        "hold_ids": learned.hold_ids,
        "warmup_unfinished": learned.warmup_unfinished,
        "exploring": learned.explorer is not None,
    }
    return {
        **pack(head),
        **pack(_fields(learned.fit), "fit_"),
        **pack(_fields(learned.partition), "partition_"),
        **{f"counts_{name}": value for name, value in learned.counts.state_dict().items()},
        **{f"explorer_{name}": value for name, value in explorer.state_dict().items()},
    }


def names(settings: Settings) -> set[str]:
    """Return the names of what ``save`` returns."""
    empty = Learned(TransitionCounts(1), Fit(), Partition.hard(1, 1), None, False, 0)
    return set(save(empty, settings))


def _restore(like: Any, saved: Mapping[str, Any]) -> Any:
    kinds = {"i": int, "f": float, "b": bool}
    types = {name: kinds[np.asarray(x).dtype.kind] for name, x in _fields(like).items()}
    values = dict(zip(types, unpack(saved, **types), strict=True))
    for name, value in _fields(like).items():
        if np.ndim(value) != np.ndim(values[name]):
            raise ValueError(f"The saved entry {name!r} is damaged: it has the wrong shape.")
    return type(like)(**values)


def try_encoder(encoder: nn.Module | None, saved: Mapping[str, Any]) -> None:
    """Raise whatever loading ``saved`` into the encoder would, without changing it."""
    if isinstance(encoder, nn.Module):
        copy.deepcopy(encoder).load_state_dict(saved)
    elif saved:
        raise ValueError("The saved abstraction has an encoder. Build this one with the same kind.")


def load(saved: Mapping[str, Any], settings: Settings, like: TransitionCounts) -> Learned:
    """Return the saved state, or raise a ``ValueError`` that says why it does not fit."""
    (version,) = unpack(saved, format=int)
    if version != FORMAT:
        raise ValueError(
            f"The saved abstraction has format {version}, but this release reads format {FORMAT}. "
            "Upgrade voi-torch."
        )
    options, seed, hold_ids, exploring, unfinished = unpack(
        saved, options=float, seed=int, hold_ids=bool, exploring=bool, warmup_unfinished=bool
    )
    for name, theirs, mine in zip(_OPTIONS, options.tolist(), _options(settings), strict=True):
        if theirs != mine:
            show = (lambda x: repr(OBJECTIVES[int(x)])) if name == "objective" else "{:.15g}".format
            raise ValueError(
                f"The saved abstraction has {name} = {show(theirs)}, but this one has "
                f"{show(mine)}. Build it with the saved settings."
            )
    counts = like.copy()
    counts.load_state_dict(section(saved, "counts_"))
    fit = _restore(Fit(), section(saved, "fit_"))
    empty = Partition.hard(settings.n_states, settings.n_ids)
    partition = _restore(empty, section(saved, "partition_"))
    partition.check()
    n = len(fit.states)
    if partition.n_ids != settings.n_ids or {
        len(fit.values),
        len(fit.tries),
        len(fit.policy),
        len(fit.classes) or n,
    } != {n}:
        raise ValueError("The saved fit is damaged: its entries do not fit together.")
    explorer = Explorer.load(section(saved, "explorer_"))
    return Learned(
        counts, fit, partition, explorer if exploring else None, hold_ids, seed, unfinished
    )
