"""Digests of a loaded job's functions and values. User code counts by value, and installed code by name.

The digest of a function covers only what it can reach, so an edit elsewhere in its file leaves it unchanged.
"""

import dataclasses
import dis
import hashlib
import os
import pickle
import secrets
import struct
import sys
from collections.abc import Collection
from itertools import accumulate, pairwise
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from zmr.code_package.bytecode import digest_code
from zmr.fingerprint.hooks import CodeOrigin, classify_code
from zmr.serialization import function_references as references
from zmr.serialization import value_pickler

_IMMUTABLE_TYPE_FLAG = 1 << 8
_REFLECTION_BUILTINS = {"globals", "eval", "exec", "__import__"}
_REFLECTION_ATTRIBUTES = {"import_module", "resolve_name", "__subclasses__", "__globals__", "_getframe", "currentframe"}
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")
_ANNOTATION_ATTRIBUTES = {"__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__"}
_IGNORED_ATTRIBUTES = _ANNOTATION_ATTRIBUTES | {"__conditional_annotations__", "__firstlineno__", "__slotnames__"}
_IGNORED_ATTRIBUTES |= {"__dict__", "__weakref__", "_abc_impl", "__classdictcell__"}
_IGNORED_ATTRIBUTES |= {"__builtins__", "__cached__", "__loader__", "__spec__", "__warningregistry__"}


class ValueDigest(NamedTuple):
    """The digest of one value."""

    digest: str
    opaque_cause: str
    """If not empty, why the digest may miss a change. All of the job's code and parameters must then count too."""


@dataclasses.dataclass(frozen=True)
class UserCode:
    """Distinguishes the modules of a job from installed ones."""

    job_directory: str
    package_names: Collection[str]
    """Top-level packages that count as user code even if they are installed."""

    def has_module(self, name: object) -> bool:
        """Return whether the module `name` is user code. Generated code has no module, and counts as such."""
        module = sys.modules.get(str(name))
        if module is None or name == "__main__" or str(name).partition(".")[0] in self.package_names:
            return True
        attributes = object.__getattribute__(module, "__dict__")  # Attribute access would load a lazy module.
        paths = [attributes["__file__"]] if attributes.get("__file__") else attributes.get("__path__") or ()
        return any(classify_code(str(path)) is CodeOrigin.JOB for path in paths)

    def digest_value(self, value: object) -> ValueDigest:
        """Return a digest of `value` that is the same in each run with the same code and state."""
        hasher = hashlib.sha256()
        pickler = _DigestPickler(SimpleNamespace(write=hasher.update), self)
        try:
            pickler.dump(value)
        except Exception as error:
            return ValueDigest(secrets.token_hex(16), f"a value cannot be inspected ({type(error).__name__})")
        return ValueDigest(hasher.hexdigest(), pickler.opaque_cause)


def _describe_as(*state: object) -> value_pickler.Reduction:
    """Return a reduction with `state`. Unlike arguments, a state may refer to the object itself."""
    return tuple, (), state


class _DigestPickler(value_pickler.ValuePickler):
    """Its output is only hashed, never unpickled."""

    def __init__(self, file: Any, user_code: UserCode) -> None:
        super().__init__(file)
        self._user_code, self.opaque_cause = user_code, ""

    def persistent_id(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is str:  # Whether equal strings are one object differs between processes.
            return b"s" + value.replace(self._user_code.job_directory, "\0").encode(errors="surrogatepass")
        if value_type in (set, frozenset) and all(type(item) in (str, bytes, int, float) for item in value):
            return ascii((value_type.__name__, sorted(map(ascii, value)))).encode()
        if value_type is CodeType:
            return b"c" + digest_code(value).encode()
        if value is os.environ or value is os.environb:  # Each variable that a task reads is a dependency.
            return b"environ"
        return None

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if value is tuple:
            return NotImplemented
        if value_type is FunctionType:
            return self._describe_function(value)
        if issubclass(value_type, type):
            return self._describe_class(value)
        if issubclass(value_type, ModuleType):
            is_user_module = self._user_code.has_module(value.__name__)
            return _describe_as(value.__name__, _list_attributes(value) if is_user_module else None)
        if value_type is struct.Struct:
            return _describe_as(value.format)
        if value_type is value_pickler.CACHE_WRAPPER_TYPE:
            return _describe_as(value.__wrapped__, value.cache_parameters(), value.__name__)
        try:
            if (reduction := super().reducer_override(value)) is not NotImplemented:
                return reduction
            reducer = self.dispatch_table.get(value_type)
            return reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            self._mark_opaque(f"a {value_type.__qualname__} cannot be pickled")
            return _describe_as(value_type, getattr(value, "__dict__", None))

    def _mark_opaque(self, cause: str) -> None:
        self.opaque_cause = self.opaque_cause or cause

    def _describe_function(self, function: FunctionType) -> value_pickler.Reduction:
        name = function.__module__, function.__qualname__
        is_user_function = self._user_code.has_module(function.__globals__.get("__name__"))
        if references.is_singledispatch(function):
            return _describe_as(name, dict(vars(function)["registry"]))
        if not (is_user_function or self._user_code.has_module(name[0])) and value_pickler.is_importable(function):
            return _describe_as(name)
        defaults = function.__defaults__, function.__kwdefaults__
        variables = references.get_closure_variables(function)
        state = name, function.__code__, defaults, variables, _list_attributes(function)
        if not is_user_function:
            return _describe_as(*state)
        annotations = value_pickler.get_annotations(function)
        return _describe_as(*state, annotations, self._list_globals(function), self._list_imports(function))

    def _list_globals(self, function: FunctionType) -> dict[str, Any]:
        variables, names = references.get_global_variables(function), references.get_names(function)
        accesses = _list_global_accesses(function.__code__)
        is_reflective = names & _REFLECTION_ATTRIBUTES or {"sys", "modules"} <= names
        if is_reflective or _REFLECTION_BUILTINS & accesses.keys():
            self._mark_opaque(f"{function.__qualname__} looks up names at run time")
            return {name: item for name, item in function.__globals__.items() if name not in _IGNORED_ATTRIBUTES}
        for name, value in variables.items():
            is_user_module = type(value) is ModuleType and self._user_code.has_module(value.__name__)
            if is_user_module and accesses.get(name, {""}) <= vars(value).keys():
                variables[name] = {attribute: vars(value)[attribute] for attribute in sorted(accesses[name])}
        return variables

    def _list_imports(self, function: FunctionType) -> list[ModuleType]:
        """Return the loaded modules that `function` imports. One that a task loads later becomes its dependency."""
        dotted_names = (name.split(".") for name in references.iter_imports(function))
        names = {name for parts in dotted_names for name in accumulate(parts, "{}.{}".format)}
        return [sys.modules[name] for name in sorted(names & sys.modules.keys()) if self._user_code.has_module(name)]

    def _describe_class(self, cls: type) -> Any:
        is_importable = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        is_installed = value_pickler.is_importable(cls) and not self._user_code.has_module(cls.__module__)
        if is_installed or cls.__flags__ & _IMMUTABLE_TYPE_FLAG:
            return _describe_as(cls.__module__, cls.__qualname__)
        attributes = _list_attributes(cls)
        if dataclasses.is_dataclass(cls):  # The generated docstring may contain the address of a default value.
            attributes.pop("__doc__", None)
        for method in map(attributes.get, _PICKLING_METHODS):
            if type(method) is FunctionType and self._user_code.has_module(method.__module__):
                self._mark_opaque(f"{method.__qualname__} may omit state")
        if type(cls).__basicsize__ > type.__basicsize__:  # As for the defaults of a `msgspec.Struct`.
            self._mark_opaque(f"the metaclass of {cls.__qualname__} has state that cannot be inspected")
        # Stored records refer to a local class by this id. With another id, they would get a copy of the class.
        class_id = None if is_importable else value_pickler.find_class_id(cls)
        annotations = value_pickler.get_annotations(cls)
        return _describe_as(cls.__qualname__, class_id, type(cls), cls.__bases__, attributes, annotations)


def _list_attributes(value: object) -> dict[str, Any]:
    return {name: item for name, item in list(vars(value).items()) if name not in _IGNORED_ATTRIBUTES}


def _list_global_accesses(function_code: CodeType) -> dict[str, set[str]]:
    """Return the attributes that `function_code` reads from each global. "" stands for any other use of the global."""
    accesses: dict[str, set[str]] = {}
    for code in references.iter_nested_code(function_code):
        instructions = (item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG")
        for instruction, successor in pairwise(instructions):
            if instruction.opname in references.GLOBAL_OPCODES:
                attribute = successor.argval if successor.opname == "LOAD_ATTR" else ""
                accesses.setdefault(instruction.argval, set()).add("" if attribute.startswith("__") else attribute)
    return accesses
