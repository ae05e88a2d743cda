"""Code that the three commands share: sources of settings, error messages and exit statuses."""

import os
import signal
import sys
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter, UnusedCliTokensError, config

from zmr.cli.config_file import load_config_sources
from zmr.config import get_public_name, parse_setting
from zmr.errors import MasterUnreachable, UsageError, ZmrError
from zmr.logs import escape_unprintable, print_to_stderr
from zmr.report import Report
from zmr.units import parse_duration, parse_size
from zmr.version import VERSION

EXIT_FAILURE, EXIT_USAGE_ERROR, EXIT_CONNECTION_LOST, EXIT_INTERRUPTED = 1, 2, 3, 130

FLATTENED = Parameter(name="*")
"""Makes each field of a dataclass a flag."""
BooleanFlag = Annotated[bool, Parameter(negative=())]
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file of settings. Flags and ZMR_* variables override it.")]


def declare_flags[T: type](settings_class: T) -> T:
    """Annotate a subclass of a `zmr.config` dataclass with each field's flag name, converter and displayed default.

    `zmr.config` cannot declare these itself, since importing cyclopts would slow down `zmr.run`.
    """
    for setting in fields(settings_class):
        if setting.metadata:
            settings_class.__annotations__[setting.name] = Annotated[setting.type, _create_flag(setting)]
    return settings_class


def _create_flag(setting: Field[Any]) -> Parameter:
    if setting.metadata.get("is_python_only"):
        return Parameter(parse=False)
    parser = setting.metadata["parser"]
    return Parameter(
        name=f"--{get_public_name(setting)}",
        converter=(lambda _, tokens: parse_setting(setting, tokens[0].value)) if parser else None,
        metavar={parse_duration: "TIME", parse_size: "SIZE"}.get(parser),
        show_default=str(setting.metadata["default"] or "") or False,
    )


def create_app(name: str, help_text: str) -> App:
    """Return a parser without --empty-* and --none-* flags, which does not split environment variables."""
    default_parameter = Parameter(
        negative_iterable=(),
        negative_none=(),
        env_var_split=lambda _, value, **__: [value],
        show_default=lambda default: str(default) if default else None,
    )
    return App(
        name=name,
        help=help_text,
        version=VERSION,
        default_parameter=default_parameter,
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )


def run_app(app: App) -> NoReturn:
    """Run the command in `sys.argv`, and exit. An expected error becomes a message and an exit status."""
    try:
        app.config = [config.Env("ZMR_", command=False, show=False), *load_config_sources(app, sys.argv[1:])]
        exit_status = app(exit_on_error=False, print_error=False) or 0
        sys.stdout.flush()
    except MasterUnreachable as error:
        print_error(str(error))
        exit_status = EXIT_CONNECTION_LOST
    except (CycloptsError, ZmrError) as error:
        print_error(_describe_error(error))
        exit_status = EXIT_USAGE_ERROR if isinstance(error, CycloptsError | UsageError) else EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            print_to_stderr(escape_unprintable(note))
        exit_status = EXIT_INTERRUPTED
    except BrokenPipeError:  # As in `zmr cat out | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = 128 + signal.SIGPIPE
    sys.exit(exit_status)


def get_exit_status(report: Report) -> int:
    """Return the exit status of a command that submitted or followed the job in `report`."""
    if report.state in ("done", "running"):
        return 0
    return EXIT_USAGE_ERROR if report.failure and report.failure.wrong_call else EXIT_FAILURE


def print_error(message: str) -> None:
    """Print `message` to stderr, with control characters escaped."""
    print_to_stderr(f"error: {escape_unprintable(message)}")


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        return f"unexpected argument {error.unused_tokens[0]}. A flag takes one value: repeat it, or quote a glob"
    if isinstance(error, MissingArgumentError) and error.argument and not error.keyword:
        return f"{error.argument.name} is required"
    return str(error)
