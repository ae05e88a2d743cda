"""The keyword arguments of `zmr.run` and `zmr.Cluster`: their static types, validation and parsing."""

import dataclasses
import functools
import inspect
import numbers
import os
import reprlib
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict, get_args

from zmr import config
from zmr.api.error_messages import rewrite_error
from zmr.errors import UsageError, ZmrError
from zmr.report import JobFailed


class ClusterKeywords(TypedDict, total=False):
    """The keyword arguments that correspond to `ClusterOptions`."""

    master: str
    key: config.PathName
    slots: int | None
    scratch: config.PathName
    page: bool
    work_directory: config.PathName


class ExecutionKeywords(TypedDict, total=False):
    """The keyword arguments of `JobOptions` that also apply to datasets."""

    file: config.Paths
    depends_on: config.Paths
    env: config.Assignments
    python: config.PathName
    reducers: int | None
    split_size: str | int | None
    memory: str | int
    task_timeout: str | float
    overwrite: bool
    overwrite_partitions: bool
    resume: bool
    skip_bad_records: int | str
    skip_bad_files: int
    cache_directory: config.PathName
    backups: bool
    progress: bool


class JobKeywords(ExecutionKeywords, total=False):
    """The keyword arguments that correspond to `JobOptions`."""

    input: config.Inputs
    input_list: config.Inputs
    input_prefix: config.PathName
    output: config.PathName
    param: config.Assignments


class ActionKeywords(ClusterKeywords, ExecutionKeywords, total=False):
    """The keyword arguments of the actions and outputs of a dataset."""

    sequential: bool


class RunKeywords(ClusterKeywords, JobKeywords, total=False):
    """The keyword arguments that correspond to `RunOptions`."""

    sequential: bool


def expose_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an API function that takes `**keywords: Unpack[...]`.

    Its signature then lists those keywords, for `help` and completion, and its errors name them instead of flags.
    """

    @functools.wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        __tracebackhide__ = True  # For IPython and pytest.
        try:
            return function(*arguments, **keywords)
        except (ZmrError, KeyboardInterrupt) as error:
            rewrite_error(error)
            if isinstance(error, JobFailed):  # The message has the task's traceback. The client's frames add nothing.
                error.__traceback__ = None
            raise

    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    *parameters, variadic_parameter = signature.parameters.values()
    settings = _list_settings(config.RunOptions)
    for name in get_args(variadic_parameter.annotation)[0].__annotations__:
        default = settings[name].metadata.get("default", settings[name].default)
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    call_function.__dict__["__signature__"] = signature.replace(parameters=parameters)
    return call_function


def _list_settings(options_class: type[Any]) -> dict[str, dataclasses.Field[Any]]:
    return {config.get_public_name(field).replace("-", "_"): field for field in dataclasses.fields(options_class)}


def parse_keywords[T: config.ClusterOptions | config.JobOptions](
    options_class: type[T], keywords: Mapping[str, Any]
) -> T:
    """Validate `keywords` and convert them to an `options_class`. `ZMR_*` variables supply connection defaults."""
    settings = _list_settings(options_class)
    if unknown_names := keywords.keys() - settings.keys():
        raise UsageError(f"there is no option {min(unknown_names)!r}. The options are {', '.join(settings)}")
    values = {name: _materialize_iterators(value) for name, value in keywords.items()}
    for name in settings.keys() & {"master", "key", "scratch", "work_directory"}:
        values[name] = values.get(name) or os.environ.get(f"ZMR_{name.upper()}", "")
    if "cache_directory" in settings:
        values.setdefault("cache_directory", os.environ.get("ZMR_CACHE_DIRECTORY", ""))
    _check_types(values)
    arguments = {settings[name].name: config.parse_setting(settings[name], value) for name, value in values.items()}
    return options_class(**arguments)


def _materialize_iterators(value: Any) -> Any:
    """Replace iterators with lists, since validation would exhaust one, such as the result of `Path.glob`."""
    if isinstance(value, Mapping) and any(isinstance(item, Iterator) for item in value.values()):
        return {name: _materialize_iterators(item) for name, item in value.items()}
    return list(value) if isinstance(value, Iterator) else value


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _is_optional_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral | None) and not isinstance(value, bool)


def _is_quantity(value: object) -> bool:
    return isinstance(value, str | numbers.Real) and not isinstance(value, bool)


def _is_iterable_of(values: object, predicate: Callable[[object], bool]) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, Mapping) and all(map(predicate, values))


def _is_path_list(value: object) -> bool:
    return _is_path(value) or _is_iterable_of(value, _is_path)


def _is_input_list(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(name, str) and _is_path_list(paths) for name, paths in value.items())
    return _is_path_list(value)


def _is_assignment_list(value: object) -> bool:
    return isinstance(value, Mapping) or _is_iterable_of(value, lambda item: isinstance(item, str))


INPUT_TYPES = "a path, a list of paths, or a dict of paths by input name"
_TYPE_CHECKS: list[tuple[str, Callable[[Any], bool], str]] = [
    ("input input_list", _is_input_list, INPUT_TYPES),
    ("file depends_on", _is_path_list, "a path or a list of paths"),
    ("output input_prefix python key scratch work_directory cache_directory", _is_path, "a path"),
    ("param env", _is_assignment_list, "a dict, or a list of NAME=VALUE strings"),
    ("master", lambda value: isinstance(value, str), "a HOST:PORT string"),
    ("reducers slots", _is_optional_integer, "an int"),
    ("split_size", lambda value: value is None or _is_quantity(value), "a number of bytes, or a size such as '64MB'"),
    ("memory", _is_quantity, "a number of bytes, or a size such as '512MB'"),
    ("task_timeout", _is_quantity, "a number of seconds, or a duration such as '10m'"),
    ("skip_bad_records", _is_quantity, "a number of records, or a percentage such as '0.1%'"),
    ("skip_bad_files", lambda value: value is not None and _is_optional_integer(value), "an int"),
    (
        "overwrite overwrite_partitions resume backups page progress sequential",
        lambda value: isinstance(value, bool),
        "True or False",
    ),
]


def _check_types(keywords: Mapping[str, Any]) -> None:
    for names, is_valid, expected in _TYPE_CHECKS:
        for name in names.split():
            if name in keywords and not is_valid(keywords[name]):
                suggestion = ". To run a job on records in memory, use zmr.evaluate" if name == "input" else ""
                raise UsageError(f"{name} must be {expected}, not {reprlib.repr(keywords[name])}{suggestion}")
