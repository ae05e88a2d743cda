"""Calls a job function with each `--param`, converted to its parameter's type."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from zmr.errors import UsageError
from zmr.graph.job import Job
from zmr.graph.pipeline import Sink, parse_sinks

_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def make_job(job: object, params: Mapping[str, Any], name: str) -> Job | list[Sink]:
    """Return `job`, or the result of calling it with `params` if it is a function. `name` is used in errors."""
    if callable(job) and not isinstance(job, type):
        job = job(**_bind_arguments(job, params))
    elif params:
        raise UsageError(f"{name} takes no --param. To accept parameters, make `job` a function that returns a Job")
    if isinstance(job, Job):
        return job
    if sinks := parse_sinks(job):
        return sinks
    expected = "a zmr.Job, a list of write_*(…, lazy=True), or a function that returns one of these"
    raise UsageError(f"`job` in {name} must be {expected}, not {type(job).__name__}")


def _bind_arguments(function: Callable[..., object], params: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    declared = {name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in _VARIADIC}
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for name in params:
        if name not in declared and not accepts_any_keyword:
            raise UsageError(f"the job has no parameter {name!r}; it takes: {', '.join(declared) or 'none'}")
    for name, parameter in declared.items():
        if name not in params and parameter.default is parameter.empty:
            raise UsageError(f"the job needs --param {name}=VALUE")
    return {
        name: _convert_argument(function, declared[name], value)
        if name in declared and isinstance(value, str)
        else value
        for name, value in params.items()
    }


def _convert_argument(function: Callable[..., object], parameter: inspect.Parameter, text: str) -> Any:
    target_type = _evaluate_annotation(function, parameter)
    if target_type is parameter.empty:
        target_type = str if parameter.default in (None, parameter.empty) else type(parameter.default)
    if target_type in (bytes, bytes | None):
        return text.encode()
    try:
        try:
            return msgspec.convert(text, target_type, strict=False, dec_hook=lambda cls, value: cls(value))
        except msgspec.ValidationError:
            return msgspec.json.decode(text, type=target_type)  # A list or a dict.
    except msgspec.MsgspecError, TypeError:
        type_name = target_type.__name__ if isinstance(target_type, type) else target_type
        raise UsageError(f"--param {parameter.name} must be of type {type_name}, not {text!r}") from None


def _evaluate_annotation(function: Callable[..., object], parameter: inspect.Parameter) -> Any:
    """Return the type of `parameter`. An annotation that names a `TYPE_CHECKING` import is treated as absent."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:
        return parameter.empty
