"""Pickle reductions for the objects that cloudpickle rejects, or copies incorrectly.

This is the only module that uses cloudpickle's private names.
"""

import annotationlib
import functools
import operator
import pkgutil
import random
import sys
import typing
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from zmr.serialization.function_references import is_lazy_import, is_singledispatch

type Reduction = tuple[Any, ...]

CACHE_WRAPPER_TYPE: Any = type(functools.cache(len))
_UNPICKLED_WRAPPER_ATTRIBUTES = ("cache_parameters", "__annotate__", "__wrapped__")
_GLOBAL_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Extends cloudpickle with the reductions of this module."""

    def reducer_override(self, obj: Any) -> Any:
        """Return this module's reduction of `obj`, or else cloudpickle's."""
        return _reduce_object(obj) or super().reducer_override(obj)

    def list_function_dependencies(self, function: FunctionType) -> tuple[dict[str, Any], list[ModuleType]]:
        """Return the globals and submodules to pickle with `function`, in addition to those that cloudpickle finds."""
        return {}, []

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        # cloudpickle would evaluate the annotations, which may name a `TYPE_CHECKING` import.
        reduction = super()._dynamic_function_reduce(copy_function(function))
        _, slots = reduction[2]
        global_variables, submodules = self.list_function_dependencies(function)
        slots["__globals__"] = global_variables | slots["__globals__"]
        slots["_cloudpickle_submodules"] += submodules
        return reduction


def is_class_id(text: str) -> bool:
    """Return whether `text` is the id under which cloudpickle tracks a class that it pickles by value."""
    return text in get_tracked_classes()


def get_tracked_classes() -> Mapping[str, type]:
    """Return the classes that cloudpickle has pickled or unpickled by value, by id."""
    return typing.cast(Mapping[str, type], cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID)


def find_class_id(cls: type) -> str | None:
    """Return the id under which cloudpickle tracks `cls`, if it has one."""
    return cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)  # type: ignore[no-any-return]


def set_default_class_id(cls: type, class_id: str) -> None:
    """Make cloudpickle track `cls` as `class_id` instead of a random id, unless it already has an id."""
    if cls not in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS:
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = class_id
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[class_id] = cls


def _reduce_object(value: Any) -> Reduction | None:
    """Return the reduction of `value`, or None if cloudpickle's is correct."""
    value_type = type(value)
    if is_lazy_import(value):
        return operator.getitem, ((value.resolve(),), 0)
    if value_type is random.Random or value_type.__name__ == "RandomState":
        # A copy of a global generator, as `from random import random` binds it, would repeat its output in each task.
        for module_name, name in _GLOBAL_GENERATORS.items():
            if value is getattr(sys.modules.get(module_name), name, None):
                return pkgutil.resolve_name, (f"{module_name}:{name}",)
    if value_type is CACHE_WRAPPER_TYPE and not is_importable(value):
        attributes = {name: item for name, item in vars(value).items() if name not in _UNPICKLED_WRAPPER_ATTRIBUTES}
        return create_cache, (value.__wrapped__, value.cache_parameters()), attributes
    if is_singledispatch(value) and not is_importable(value):
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, register_overloads
    if value_type is annotationlib.ForwardRef:
        return annotationlib.ForwardRef, (value.__forward_arg__,)
    if value_type in (typing.ParamSpec, typing.TypeVarTuple) and not is_importable(value):
        return value_type, (value.__name__,)
    if value_type is typing.TypeVar and not _can_evaluate(value, "__bound__", "__constraints__"):
        return typing.TypeVar, (value.__name__,)
    if value_type is typing.NewType and not is_importable(value):
        return typing.NewType, (value.__name__, value.__supertype__)
    if value_type is typing.TypeAliasType and not is_importable(value):
        # The value is the state, since it may refer to the alias.
        target: list[Any] = []
        state = (target, value.__value__ if _can_evaluate(value, "__value__") else Any)
        return _create_alias, (value.__name__, value.__type_params__, target), state, None, None, _set_alias_value
    return None


def reduce_enum(cls: Any, reduction: Reduction) -> Reduction:
    """Extend cloudpickle's `reduction` of an enum, which loses aliases and the attributes that `__init__` sets."""
    create, (bases, name, qualified_name, _, *identity), state, _, _, set_state = reduction
    values = {key: member._value_ for key, member in cls.__members__.items()}
    for key in values:
        state[0].pop(key, None)
    member_attributes = {
        key: {attribute: item for attribute, item in vars(member).items() if attribute != "_inverted_"}
        for key, member in cls.__members__.items()
    }
    arguments = (bases, name, qualified_name, values, *identity)
    return create, arguments, (set_state, state, member_attributes), None, None, _set_enum_state


def is_importable(value: Any) -> bool:
    """Return whether a task can import `value` by its module and qualified name."""
    module_name = getattr(value, "__module__", None)
    if module_name == "__main__" or module_name not in sys.modules:
        return False
    try:
        return operator.attrgetter(getattr(value, "__qualname__", value.__name__))(sys.modules[module_name]) is value
    except AttributeError:
        return False


def get_annotations(definition: Any) -> dict[str, Any]:
    """Return the annotations of a function or class, with a forward reference for each undefined name."""
    try:
        return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
    except Exception:
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)


def copy_function(function: FunctionType) -> FunctionType:
    """Return a copy of `function` whose annotations are evaluated, and which therefore pickles by value."""
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    copy.__annotations__ = get_annotations(function)
    return copy


def _can_evaluate(value: object, *attribute_names: str) -> bool:
    try:
        operator.attrgetter(*attribute_names)(value)
    except NameError:
        return False
    return True


def _set_enum_state(cls: Any, state: tuple[Any, ...]) -> None:
    set_class_state, class_state, member_attributes = state
    set_class_state(cls, class_state)
    for name, attributes in member_attributes.items():
        vars(cls[name]).update(attributes)


def create_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Return `function` with an empty cache."""
    return functools.lru_cache(**parameters)(function)


def register_overloads(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    """Register each function of `registry` with the singledispatch function `dispatcher`."""
    for argument_type, function in registry.items():
        dispatcher.register(argument_type, function)


def _create_alias(name: str, type_parameters: tuple[Any, ...], target: list[Any]) -> Any:
    """Only the `type` statement creates an alias whose value is evaluated lazily."""
    prefixes = {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
    declarations = ", ".join(prefixes.get(type(parameter), "") + parameter.__name__ for parameter in type_parameters)
    namespace = {"__name__": "__main__", "_zmr_target": target}
    signature = f"{name}[{declarations}]" if declarations else name
    exec(f"type {signature} = _zmr_target[0]", namespace)
    return namespace[name]


def _set_alias_value(_alias: object, state: tuple[list[Any], Any]) -> None:
    target, value = state
    target.append(value)
