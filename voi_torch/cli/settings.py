"""The command's settings, from flags and from a TOML file."""

import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from voi_torch.config import parse_settings


def _read_pairs(pairs: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"write KEY=VALUE, not {pair!r}")
        try:
            values[key] = tomllib.loads(f"v = {text}")["v"]
        except tomllib.TOMLDecodeError:
            values[key] = {"true": True, "false": False, "none": None}.get(text.lower(), text)
    return values


_PAIRS = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="KEY=VALUE ...",
    instance_from_str=_read_pairs,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda values: [f"{key}={value!r}" for key, value in values.items()],
)


def _read_folder(words: list[str]) -> Path | None:
    if not words[0].strip():  # An unset shell variable, which Path would read as ".".
        raise ValueError("the name of the folder is empty")
    return None if words[0] == "None" else Path(words[0])


_FOLDER = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="FOLDER",
    instance_from_str=_read_folder,
    is_instance=lambda value: isinstance(value, Path | None),
    str_from_instance=lambda folder: [str(folder)],
)


def _with_one_list_of_pairs(arguments: Sequence[str]) -> list[str]:
    """Join the values of every ``--env-kwargs``. The parser would keep only the last one's."""
    others: list[str] = []
    pairs: list[str] = []
    inside = False
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") == "--env-kwargs":
            inside, pairs = not equals, pairs + [value] * bool(equals)
        elif inside and not argument.startswith("-"):
            pairs.append(argument)
        else:
            inside = False
            others.append(argument)
    return [*others, "--env-kwargs", *pairs] if pairs else others


@dataclass
class Settings:
    """Explore an environment, group its states, solve the reduced MDP, and play that policy."""

    env_id: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV_ID")] = ""
    """A Gymnasium id, such as Taxi-v4, or module:id to import the module that registers it."""
    steps: int = 100_000
    """Steps of experience to collect."""
    logdir: Annotated[Path | None, _FOLDER] = None
    """A folder for TensorBoard logs and a checkpoint."""
    config: Path | None = None
    """A TOML file with any of these settings. Flags override it."""
    max_groups: int = 64
    """The most groups to use."""
    objective: Literal["control", "decode", "compress", "dynamics"] = "control"
    """What the groups preserve."""
    discount: float = 0.99
    """The planner's discount."""
    encoder: Literal["learned", "tree", "grid", "kmeans"] | None = None
    """Turns Box observations into states. By default it is chosen from the steps."""
    action_bins: int | None = None
    """Levels on each axis of a continuous action."""
    max_states: int = 1_000_000
    """The limit on distinct states."""
    episodes: int = 100
    """Episodes over which each policy's return is averaged."""
    max_episode_steps: int | None = None
    """The time limit. By default the environment's own, or 1,000 if it has none."""
    env_kwargs: Annotated[dict[str, Any], _PAIRS] = field(default_factory=dict)
    """Arguments for the environment, such as is_rainy=true."""
    seed: int = 0
    """Fixes the whole run."""


def read_settings(arguments: Sequence[str] | None) -> Settings:
    """Return the checked settings that the arguments, and the file they name, give."""
    arguments = _with_one_list_of_pairs(sys.argv[1:] if arguments is None else arguments)
    settings = parse_settings(Settings, arguments, prog="voi-torch")
    if not settings.env_id:
        raise ValueError("Name an environment, as in `voi-torch Taxi-v4`, or set env_id in a file.")
    for name, least in (("steps", 1), ("episodes", 1), ("max_episode_steps", 1), ("seed", 0)):
        if (value := getattr(settings, name)) is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return settings
