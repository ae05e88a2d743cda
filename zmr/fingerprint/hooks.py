"""Intercepts file access and environment reads in this process, and attributes each to the job or to the engine."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, cast

from zmr.fingerprint.exclusions import find_site_directory, is_installed_path

type Handler = Callable[..., None]

READ_VARIABLE = "zmr.read_variable"
LIST_VARIABLES = "zmr.list_variables"
"""Events for `os.environ`, which raises no audit event when it is read."""

_ENGINE_PREFIX = f"{Path(__file__).parents[1]}/"
_ENVIRONMENT_WRAPPERS = {"os", "collections.abc", "_collections_abc", "collections", "posixpath", "string", "copy"}
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata")

_handlers: dict[str, Handler] = {}


class CodeOrigin(Enum):
    """The component that a source file belongs to."""

    JOB = auto()
    LIBRARY = auto()
    STANDARD_LIBRARY = auto()
    ENGINE = auto()
    ENGINE_API = auto()
    ENGINE_TASK = auto()


_ORIGINS_BY_PACKAGE = {"examples": CodeOrigin.JOB, "api": CodeOrigin.ENGINE_API}
_ORIGINS_BY_PACKAGE |= dict.fromkeys(("executor", "planner", "commit", "fingerprint"), CodeOrigin.ENGINE_TASK)


@cache
def classify_code(filename: str) -> CodeOrigin:
    """Return the origin of the code in `filename`."""
    if filename.startswith(_ENGINE_PREFIX):
        package = filename.removeprefix(_ENGINE_PREFIX).partition("/")[0]
        return _ORIGINS_BY_PACKAGE.get(package, CodeOrigin.ENGINE)
    if find_site_directory(filename):
        return CodeOrigin.LIBRARY
    if filename.startswith("<frozen ") or is_installed_path(filename):
        return CodeOrigin.STANDARD_LIBRARY
    return CodeOrigin.JOB


def is_job_file_access(frame: FrameType | None, job_packages: Collection[str]) -> bool:
    """Return whether `frame` accesses a file for the job's code: directly, through a library, or by `zmr.read`."""
    has_engine_frame = has_library_frame = False
    while frame:
        origin = _classify_frame(frame, job_packages)
        if origin is CodeOrigin.JOB:
            return not has_engine_frame
        if origin is CodeOrigin.ENGINE_API:
            return True
        if origin is CodeOrigin.ENGINE_TASK:
            # A library's function may be the job's, as through `partial`.
            return has_library_frame and not has_engine_frame
        if origin is CodeOrigin.STANDARD_LIBRARY and get_module_name(frame).startswith(_IMPORT_SYSTEM):
            return False  # What a library reads while it is imported is its configuration, or a cache of this host.
        has_library_frame |= origin is CodeOrigin.LIBRARY
        has_engine_frame |= origin is CodeOrigin.ENGINE
        frame = frame.f_back
    return not has_engine_frame


def is_job_variable_access(frame: FrameType | None, job_packages: Collection[str]) -> bool:
    """Return whether `frame` reads the environment for the job's code, which includes `job_packages`."""
    while frame and get_module_name(frame) in _ENVIRONMENT_WRAPPERS:
        frame = frame.f_back
    return frame is not None and _classify_frame(frame, job_packages) is CodeOrigin.JOB


def _classify_frame(frame: FrameType, job_packages: Collection[str]) -> CodeOrigin:
    origin = classify_code(frame.f_code.co_filename)
    is_job_package = origin is CodeOrigin.LIBRARY and get_module_name(frame).partition(".")[0] in job_packages
    return CodeOrigin.JOB if is_job_package else origin


def get_module_name(frame: FrameType) -> str:
    """Return the name of the module that `frame` runs in."""
    return str(frame.f_globals.get("__name__"))


@contextmanager
def intercept_events(handlers: Mapping[str, Handler]) -> Iterator[None]:
    """Within the block, call `handlers[event]` with the arguments of each event, after the frame for an audit event."""
    _install_audit_hook()
    previous_handlers, previous_class = dict(_handlers), cast(Any, type(os.environ))
    _handlers.update(handlers)
    # The class changes in place, since modules hold references to these objects.
    os.environ.__class__ = os.environb.__class__ = _ObservedEnviron
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = previous_class
        _handlers.clear()
        _handlers.update(previous_handlers)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_dispatch_event)  # A hook cannot be removed, so one serves all jobs.


def _dispatch_event(event: str, arguments: tuple[Any, ...], handlers: Mapping[str, Handler] = _handlers) -> None:
    # `handlers` is bound as a default, because the hook still runs after shutdown has set module globals to None.
    if event in handlers and (handler := handlers.get(event)):
        handler(sys._getframe().f_back, *arguments)


class _ObservedEnviron(os._Environ):  # type: ignore[type-arg]
    """`get`, `in`, `copy`, `items` and `os.getenv` all call these two methods."""

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, str | bytes) and (handler := _handlers.get(READ_VARIABLE)):
            handler(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        if handler := _handlers.get(LIST_VARIABLES):
            handler()
        return super().__iter__()
