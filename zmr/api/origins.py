"""Records where the user's code creates a `Dataset` operator, and validates the arguments of that call."""

import inspect
import linecache
import os
import reprlib
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from types import FrameType
from typing import Any

from zmr.errors import UsageError
from zmr.graph.operators import Origin
from zmr.graph.signatures import check_constructor
from zmr.logs import escape_unprintable
from zmr.managed_functions import is_async_function, is_function_class, manage_function
from zmr.storage import make_absolute
from zmr.task_context import current_task

_LIBRARY_PREFIXES = ("zmr.api.", "zmr.spark.")


def create_origin(name: str, function: object = None) -> Origin:
    """Return the origin of the operator `name`, which applies `function`, at the caller's line."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARY_PREFIXES):
        frame = frame.f_back
    path, line_number = frame.f_code.co_filename, frame.f_lineno
    location = f"{os.path.basename(path)}:{line_number}"
    if "__file__" not in frame.f_globals and (line := linecache.getline(path, line_number).strip()):
        location = f"line {line_number} `{line[:120]}`"  # The file name of a notebook's cell means nothing to users.
    function_name = getattr(function, "__name__", "")
    if isinstance(function_name, str) and function_name.isidentifier():
        name = f"{name}({function_name})"
    return Origin(name, escape_unprintable(location))


def prepare_function(
    origin: Origin, function: Any, *parameter_names: str, max_concurrent_calls: int | None = None
) -> Callable[..., Any]:
    """Return `function` as the engine calls it, with one argument for each of `parameter_names`."""
    _check_function(origin, function, parameter_names)
    if parameter_names == ("records",) and is_async_function(function):
        raise UsageError(f"{origin} cannot run an async function. Use map, flat_map or map_batches")
    if max_concurrent_calls is not None:
        max_concurrent_calls = check_count(origin, "max_concurrent_calls", max_concurrent_calls, 1)
        if not is_async_function(function):
            raise UsageError(f"in {origin}, max_concurrent_calls applies to a function that is defined with async def")
    prepared: Callable[..., Any] = manage_function(
        function, max_concurrent_calls, takes_batches=parameter_names == ("batch",)
    )
    return prepared


def _check_function(origin: Origin, function: object, parameter_names: tuple[str, ...]) -> None:
    if not callable(function):
        raise UsageError(f"{origin} needs a function, not {reprlib.repr(function)}")
    if is_function_class(function):
        check_constructor(origin, function)
    if not inspect.isfunction(function):
        return
    # A decorator may supply arguments, so only the wrapper's signature counts.
    signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    try:
        signature.bind(*parameter_names)
    except TypeError:
        expected, actual = ", ".join(parameter_names), ", ".join(signature.parameters)
        suggestion = ". A (key, value) record arrives as one tuple" if parameter_names == ("record",) else ""
        raise UsageError(
            f"{origin} calls its function with ({expected}), but it takes ({actual}){suggestion}"
        ) from None


def check_count(origin: Origin, name: str, value: object, minimum: int = 0, maximum: int = sys.maxsize) -> int:
    """Return the argument `name` as an int, or raise `UsageError` if it is not one from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == sys.maxsize else f"from {minimum} to {maximum:,}"
        raise UsageError(f"in {origin}, {name} must be an integer {bounds}, not {reprlib.repr(value)}")
    return int(value)


def check_option_names(origin: Origin, names: Iterable[str], valid_names: Sequence[str]) -> None:
    """Raise `UsageError` if one of the keyword arguments `names` is not in `valid_names`."""
    if unknown_names := set(names).difference(valid_names):
        raise UsageError(f"{origin} has no option {min(unknown_names)!r}. Its options are {', '.join(valid_names)}")


def resolve_path(origin: Origin, path: object) -> str:
    """Return `path` as an absolute path or a URL. In a job file, it is relative to the submitter's directory."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (isinstance(text, str) and text):
        raise UsageError(f"{origin} needs a path, not {reprlib.repr(path)}")
    if "://" not in text:
        text = os.path.join(current_task.submitter_directory, os.path.expanduser(text))
    return make_absolute(text)
