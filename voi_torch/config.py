"""Fill a dataclass from command-line flags and from the TOML file that ``--config`` names."""

import dataclasses
import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import tyro

_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path (in single quotes if it holds backslashes)",
    dict: "a table",
}


def parse_settings[T](
    cls: type[T], arguments: Sequence[str] | None = None, *, prog: str | None = None
) -> T:
    """Return the defaults of ``cls``, overridden by the file, overridden by the flags.

    Args:
        cls: A dataclass whose fields all have defaults, among them ``config: Path | None``.
        arguments: The flags. By default, those of this process.
        prog: The command's name in its help.

    Raises:
        ValueError: The file cannot be read, or holds an unknown key or a value of the wrong type.
    """
    flagged: Any = tyro.cli(cls, args=arguments, prog=prog)
    if flagged.config is None:
        return flagged
    values = _read_file(flagged.config, get_type_hints(cls))
    settings: Any = tyro.cli(cls, args=arguments, prog=prog, default=cls(**values))
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    merged = {key: table | getattr(settings, key) for key, table in tables.items()}
    return dataclasses.replace(settings, **merged)


def _read_file(path: Path, types: dict[str, Any]) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None
    keys = [key for key in types if key != "config"]
    values = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in keys:
            guesses = difflib.get_close_matches(key, keys, n=1)
            hint = f"Did you mean {guesses[0]}?" if guesses else f"The keys are {', '.join(keys)}."
            raise ValueError(f"{path} has an unknown key, {written!r}. {hint}")
        if key in values:
            raise ValueError(f"{path} sets {key} twice.")
        values[key] = _convert(value, types[key], f"In {path}, {written}")
    return values


def _convert(value: Any, kind: Any, name: str) -> Any:
    if isinstance(kind, UnionType):  # TOML has no null: a key is left out instead.
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is Literal:
        if value in get_args(kind):
            return value
        raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")
    kind = get_origin(kind) or kind
    if (
        type(value) is kind
        or (kind is float and type(value) is int)
        or (kind is int and type(value) is float and value.is_integer())
    ):
        return kind(value)
    # In double quotes, TOML reads the \t of "runs\taxi" as a tab.
    if kind is Path and isinstance(value, str) and value and min(value) >= " ":
        return Path(value).expanduser()
    raise ValueError(f"{name} must be {_NAMES.get(kind, kind)}, not {value!r}.")
