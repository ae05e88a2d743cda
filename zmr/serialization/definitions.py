"""Pickle reductions for the classes and functions in a value that cannot be imported, such as a lambda.

Pickling a definition costs a hundred times as much as an instance does. So a class that every task has is referred to
by its id, and any other definition is pickled once and embedded in each value. Stored `zmr` files refer to
`load_definition` by name.
"""

import io
import pickle
import zlib
from collections.abc import Collection
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from zmr.serialization.function_references import get_global_variables
from zmr.serialization.shared_references import get_identity, is_immutable_type
from zmr.serialization.value_pickler import Reduction, ValuePickler, get_tracked_classes

_MAX_CACHED_DEFINITIONS = 256

_job_class_ids: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_function_reductions: dict[tuple[int, ...], tuple[Reduction, list[Any]]] = {}
"""By the identities of a function's code and variables. The list keeps those objects alive."""


def register_job_classes(package_names: Collection[str]) -> None:
    """Record the classes of `package_names` that loading the job has defined, and that every task therefore has."""
    _job_class_ids.clear()
    for class_id, cls in list(get_tracked_classes().items()):
        if str(cls.__module__).partition(".")[0] in package_names:
            _job_class_ids[cls] = class_id
    _reduce_class.cache_clear()
    load_definition.cache_clear()


def reduce_definition(definition: Any, *, is_portable: bool) -> Any:
    """Return the reduction of a class or function. With `is_portable`, its reader needs none of the job's code."""
    if type(definition) is FunctionType:
        return _reduce_function(definition) if "<" in definition.__qualname__ else NotImplemented
    return _reduce_class(definition, is_portable)


@lru_cache(maxsize=_MAX_CACHED_DEFINITIONS)
def _reduce_class(cls: type, is_portable: bool) -> Any:
    try:
        pickle.dumps(cls)
    except pickle.PicklingError:
        if not is_portable and cls in _job_class_ids:
            return get_job_class, (_job_class_ids[cls], cls.__qualname__)
        return _embed_definition(cls)
    return NotImplemented


def _reduce_function(function: FunctionType) -> Reduction:
    code = function.__code__
    variables: list[Any] = [code, function.__qualname__]
    if code.co_names or function.__defaults__ or function.__closure__ or CodeType in map(type, code.co_consts):
        variables += [*get_global_variables(function).values(), *(function.__defaults__ or ())]
        variables += [cell.cell_contents for cell in function.__closure__ or ()]
    if function.__kwdefaults__ or vars(function) or not all(map(is_immutable_type, map(type, variables[2:]))):
        raise pickle.PicklingError("the function has mutable state, which the value that contains it may share")
    key = tuple(map(get_identity, variables))
    if key not in _function_reductions:
        if len(_function_reductions) == _MAX_CACHED_DEFINITIONS:
            _function_reductions.clear()
        _function_reductions[key] = _embed_definition(function), variables
    return _function_reductions[key][0]


def _embed_definition(definition: Any) -> Reduction:
    file = io.BytesIO()
    ValuePickler(file).dump(definition)
    return load_definition, (zlib.compress(file.getvalue()),)


@lru_cache(maxsize=_MAX_CACHED_DEFINITIONS)
def load_definition(data: bytes) -> Any:
    """Return the class or function that `data` embeds."""
    return pickle.loads(zlib.decompress(data))


def get_job_class(class_id: str, qualified_name: str) -> type:
    """Return the job's class with `class_id`. In a resumed job, the class has another id, but the same name."""
    if (tracked_class := get_tracked_classes().get(class_id)) is not None:
        return tracked_class
    candidates = [cls for cls in get_tracked_classes().values() if cls.__qualname__ == qualified_name]
    if len(candidates) != 1:
        raise pickle.UnpicklingError(f"a stored value needs the class {qualified_name}, which cannot be identified")
    return candidates[0]
