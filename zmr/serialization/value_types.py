"""Describes immutable value types, such as UUID or a frozen dataclass, in terms of built-in values.

Most jobs use none of these types, so this module is imported on first use.
"""

import dataclasses
import enum
import ipaddress
import pathlib
import posixpath
import uuid
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec


class ValueType(NamedTuple):
    """Two values are equal exactly if they have the same `name` and equal components."""

    name: str
    list_components: Callable[[Any], tuple[Any, ...]]
    """Returns the components of a value, in the order in which Python compares them."""
    is_unordered: bool = False
    """Whether the order of the components is irrelevant, as in a set."""
    is_enum: bool = False


def _list_path_components(path: pathlib.PurePath) -> tuple[Any, ...]:
    is_posix = path.parser is posixpath
    return is_posix, *(str(path) if is_posix else str(path).lower()).split(path.parser.sep)


def _list_address_components(address: Any) -> tuple[Any, ...]:
    return address.version, int(address), getattr(address, "scope_id", None)


def _list_range_components(items: range) -> tuple[Any, ...]:
    return (*items[:2], items[-1]) if items else ()


_VALUE_TYPES: dict[type, ValueType] = {
    uuid.UUID: ValueType("UUID", lambda value: (value.bytes,)),
    frozenset: ValueType("frozenset", tuple, is_unordered=True),
    complex: ValueType("complex", lambda value: (value.real, value.imag)),
    range: ValueType("range", _list_range_components),
    pathlib.PurePath: ValueType("path", _list_path_components),
}
for _address_class in (ipaddress.IPv4Address, ipaddress.IPv6Address):
    _VALUE_TYPES[_address_class] = ValueType("IP address", _list_address_components)
for _network_class in (ipaddress.IPv4Network, ipaddress.IPv6Network):
    _VALUE_TYPES[_network_class] = ValueType("IP network", lambda value: (value.network_address, value.prefixlen))
for _interface_class in (ipaddress.IPv4Interface, ipaddress.IPv6Interface):
    _VALUE_TYPES[_interface_class] = ValueType("IP interface", lambda value: (value.network, value.ip))
_MAPPING_TYPE = ValueType("frozendict", lambda value: tuple(value.items()), is_unordered=True)
_TEXT_CLASSES = tuple(cls for cls in _VALUE_TYPES if cls not in (frozenset, complex, range))


@lru_cache(maxsize=256)
def get_value_type(cls: Any) -> ValueType | None:
    """Return the description of `cls`, or None if it is mutable or its equality is unknown."""
    if cls.__hash__ is None:
        return None
    qualified_name = f"{cls.__module__}.{cls.__qualname__}"
    for base, value_type in _VALUE_TYPES.items():
        if issubclass(cls, base) and cls.__eq__ is base.__eq__:
            return value_type
    if issubclass(cls, enum.Enum) and cls.__eq__ is object.__eq__:
        return ValueType(qualified_name, _list_member_components, is_enum=True)
    defining_class = next(base for base in cls.__mro__ if "__eq__" in vars(base))
    if issubclass(cls, Mapping) and (defining_class.__module__, defining_class.__name__) == ("builtins", "frozendict"):
        return _MAPPING_TYPE
    field_names = _list_compared_fields(cls, defining_class)
    return None if field_names is None else ValueType(qualified_name, partial(_get_fields, field_names))


def _get_fields(names: list[str], value: Any) -> tuple[Any, ...]:
    return tuple([getattr(value, name) for name in names])


def _list_member_components(member: enum.Enum) -> tuple[Any, ...]:
    """Members sort by value if that is a simple scalar, and otherwise by name."""
    value = member._value_
    return (0, value) if type(value) in (int, str, bytes, float) and value == value else (1, member._name_)


def _list_compared_fields(cls: Any, defining_class: Any) -> list[str] | None:
    """Return the fields of a frozen record class, if the `__eq__` of `defining_class` is the generated one."""
    code = getattr(cls.__eq__, "__code__", None)
    if code and code.co_qualname.startswith("__create_fn__.") and defining_class.__dataclass_params__.frozen:
        return [field.name for field in dataclasses.fields(defining_class) if field.compare]
    if (properties := vars(defining_class).get("__attrs_props__")) and properties.added_eq and properties.is_frozen:
        fields = [field for field in defining_class.__attrs_attrs__ if field.eq]
        return None if any(field.eq_key for field in fields) else [field.name for field in fields]
    if issubclass(cls, msgspec.Struct) and not code and cls.__struct_config__.frozen and cls.__struct_config__.eq:
        return list(cls.__struct_fields__)
    return None


def simplify_value(value: Any) -> Any:
    """Return the str, list, dict or enum value that an output format stores for `value`, or else `value` itself."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, _TEXT_CLASSES):
        return str(value)
    if isinstance(value, frozenset):
        return _sort_items(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _sort_items(items: frozenset[Any]) -> list[Any]:
    """Return an order that does not depend on hashes or on the order of insertion."""
    by_text = sorted(map(simplify_value, items), key=repr)
    try:
        return sorted(by_text)
    except TypeError:
        return by_text
