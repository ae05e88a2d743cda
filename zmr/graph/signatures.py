"""Checks that each function of a `Job` accepts the arguments that tasks pass to it."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zmr.errors import UsageError
from zmr.managed_functions import is_function_class

_PARAMETER_NAMES = {
    "map": ("record",),
    "map_split": ("records",),
    "map_batch": ("batch",),
    "combine": ("values",),
    "reduce": ("key", "values"),
    "reduce_batch": ("table",),
    "sort_values": ("value",),
    "partition": ("key",),
}
_SUGGESTIONS = {
    "map": "There is no key argument: a (key, value) record arrives as one tuple",
    "combine": "It takes a list of one key's values and returns one value, as sum does",
}


def _check_signature(field_name: str, function: Callable[..., Any], input_names: Sequence[str] = ()) -> None:
    """Raise `UsageError` if `function` cannot be called as `field_name`. `input_names` are the inputs of a join."""
    positional = _PARAMETER_NAMES[field_name]
    keywords = input_names if field_name in ("reduce", "reduce_batch") else ()
    if keywords:
        positional = positional[:-1]
    if function is sum and len(positional) == 1 and not keywords:  # Parsing a builtin's signature slows start-up.
        return
    try:
        # A decorator may supply arguments, so only the wrapper's signature counts.
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    except Exception:  # Many builtins and extension types have no signature.
        return
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        suggestion = f". {_SUGGESTIONS[field_name]}" if field_name in _SUGGESTIONS else ""
        raise UsageError(
            f"{field_name} is called as {field_name}({', '.join([*positional, *keywords])}), but its signature is "
            f"{name}({', '.join(signature.parameters)}): {error}{suggestion}"
        ) from None


def check_constructor(user: object, function_class: Any) -> None:
    """Raise `UsageError` if the class that `user` takes as a function cannot be constructed without arguments."""
    signature = inspect.signature(function_class, annotation_format=Format.STRING)
    try:
        signature.bind()
    except TypeError as error:
        name = function_class.__name__
        message = f"{user} constructs {name} once in each process, without arguments: {error}"
        raise UsageError(f"{message}. Give them defaults, or define {name} where its values are known") from None


def check_signatures(job: Any, input_names: Sequence[str]) -> None:
    """Check the signature of every function field of `job`. `input_names` are the inputs of a join."""
    for field_name in _PARAMETER_NAMES:
        field = getattr(job, field_name)
        for function in field.values() if isinstance(field, Mapping) else [field]:
            if is_function_class(function):
                check_constructor(field_name, function)
            elif callable(function):
                _check_signature(field_name, function, input_names)
