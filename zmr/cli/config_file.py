"""Loads the TOML file of `--config` as a source of settings for the command-line parser."""

import difflib
import os
import tomllib
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from cyclopts import App, ArgumentCollection, Token, config

from zmr.config import MasterSettings, WorkerSettings, get_public_name
from zmr.errors import UsageError

_TABLE_SETTINGS = ("input", "param", "env")
"""The settings that may be TOML tables. As flags, they take NAME=VALUE."""


def load_config_sources(app: App, arguments: Sequence[str]) -> list[Any]:
    """Return the cyclopts sources for the file that `arguments` or ZMR_CONFIG names, if any.

    One file serves all subcommands of `app`, so a setting is rejected only if none of them has it.
    """
    if not (path := _find_config_path(arguments)):
        return []
    has_commands = bool(_list_commands(app))
    valid_names = _list_flag_names(app)
    if has_commands:  # A machine's ZMR_CONFIG may be the file of a daemon.
        valid_names |= {"log-level", *map(get_public_name, fields(MasterSettings) + fields(WorkerSettings))}
    document = _read_toml(path)
    settings = {name: _convert_setting(path, name, value, valid_names) for name, value in document.items()}
    source = config.Dict(_nest_by_command(app, settings), source=path, allow_unknown=has_commands)
    # Only a table certainly holds named inputs, since `day=1` in a list may be a directory.
    names = [
        name for name in _TABLE_SETTINGS if isinstance(document.get(name), dict if name == "input" else dict | list)
    ]
    return [source, partial(_merge_tables, {f"--{name}": settings[name] for name in names}, path)]


def _list_commands(app: App) -> list[str]:
    return [name for name in app if not name.startswith("-")]


def _list_flag_names(app: App) -> set[str]:
    """Return the flags of `app` or of its subcommands, at any depth."""
    if commands := _list_commands(app):
        return {name for command in commands for name in _list_flag_names(app[command])}
    return {name.removeprefix("--") for flag in app.assemble_argument_collection() for name in flag.names}


def _nest_by_command(app: App, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` under the path of each subcommand, where the parser looks for them."""
    return {command: _nest_by_command(app[command], settings) for command in _list_commands(app)} or settings


def _merge_tables(tables: dict[str, list[Any]], path: str, _: App, __: object, arguments: ArgumentCollection) -> None:
    """Add the entries of `tables` that no flag overrides. By default, one flag would replace all entries."""
    for argument in arguments:
        overridden_names = {token.value.partition("=")[0] for token in argument.tokens}
        for entry in map(str, tables.get(argument.name, ())):
            if entry.partition("=")[0] not in overridden_names:
                argument.tokens.append(Token(value=entry, source=path))


def _find_config_path(arguments: Sequence[str]) -> str | None:
    """Search `arguments` without the parser, which needs the file's contents before it runs."""
    paths = [value for flag, value in pairwise(arguments) if flag == "--config"]
    paths += [argument.partition("=")[2] for argument in arguments if argument.startswith("--config=")]
    return paths[0] if paths else os.environ.get("ZMR_CONFIG")


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the settings file {path}: {error}") from None


def _convert_setting(path: str, name: str, value: Any, valid_names: set[str]) -> Any:
    """Validate a setting and flatten a table. The parser would silently ignore a table and round a float."""
    if name.replace("_", "-") not in valid_names:
        suggestion = "".join(f". Did you mean {match}?" for match in difflib.get_close_matches(name, valid_names, 1))
        raise UsageError(f"unknown setting {name} in {path}{suggestion}")
    if isinstance(value, dict) and name in _TABLE_SETTINGS:
        lists = {key: item if name == "input" and isinstance(item, list) else [item] for key, item in value.items()}
        return [f"{key}={_format_value(item)}" for key, items in lists.items() for item in items]
    if isinstance(value, dict | float):
        raise UsageError(f'{name} in {path} must be an integer, or a string such as "500ms"')
    return value


def _format_value(value: Any) -> str:
    value = msgspec.to_builtins(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
