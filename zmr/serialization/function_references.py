"""Finds the variables and objects that a job's functions refer to, without calling them."""

import contextlib
import dis
import gc
import logging
import sys
from annotationlib import ForwardRef
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

GLOBAL_OPCODES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# Larger collections hold data rather than functions, and traversing them would delay every job.
_MAX_REFERENT_COUNT = 1000
_MAX_OBJECT_COUNT = 50_000
_MAX_CACHED_CODE_COUNT = 1024


def iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function and class that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_nested_code(constant)


def get_names(function: FunctionType) -> set[str]:
    """Return the global names, attribute names and string constants in the code of `function`."""
    code_objects = iter_nested_code(function.__code__)
    return {name for code in code_objects for name in (*code.co_names, *code.co_consts) if type(name) is str}


def get_global_variables(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that `function` uses, by name."""
    names = _list_global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


@lru_cache(_MAX_CACHED_CODE_COUNT)
def _list_global_names(function_code: CodeType) -> tuple[str, ...]:
    """Cached, since every action inspects its functions several times, and disassembly is slow."""
    instructions = (item for code in iter_nested_code(function_code) for item in dis.get_instructions(code))
    return tuple(instruction.argval for instruction in instructions if instruction.opname in GLOBAL_OPCODES)


def get_closure_variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables of enclosing functions that `function` uses, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    return variables


def get_variables(function: FunctionType) -> dict[str, Any]:
    """Return the global and closure variables that `function` uses, by name."""
    return get_global_variables(function) | get_closure_variables(function)


def iter_imports(function: FunctionType) -> Iterator[str]:
    """Yield the absolute name of everything that an `import` statement in `function` imports."""
    package = function.__globals__.get("__package__")
    for code in iter_nested_code(function.__code__):
        instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
        for level, names, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME" and (package or not level.argval):
                module = resolve_name("." * level.argval + instruction.argval, package)
                if isinstance(names.argval, tuple):
                    yield from (f"{module}.{name}" for name in names.argval)
                else:
                    yield module


def is_lazy_import(value: object) -> bool:
    """Return whether `value` is the proxy that `lazy import` binds until the name's first use."""
    return type(value).__name__ == "lazy_import" and type(value).__module__ == "builtins"


def is_singledispatch(value: object) -> bool:
    """Return whether `functools.singledispatch` created `value`."""
    return type(value) is FunctionType and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"


class ReferenceGraph:
    """The objects that are reachable from `root` through the code of the modules that `is_user_module` accepts."""

    def __init__(self, root: object, is_user_module: Callable[[str], bool], *, all_methods: bool = True) -> None:
        """Without `all_methods`, a method is reachable only if it is special, or reachable code has its name."""
        self._all_methods = all_methods
        self._classes: list[type] = []
        self._is_user_module = is_user_module
        self._queue = deque([root])
        self.objects: dict[int, Any] = {}
        self.functions: list[FunctionType] = []
        """The reachable functions of user modules."""
        self.modules: list[ModuleType] = []
        """The reachable user modules."""
        self.names: set[str] = set()
        """Every name in the code of `functions`."""
        while self._queue and len(self.objects) < _MAX_OBJECT_COUNT:
            self._visit_object(self._queue.popleft())
            if not self._queue:
                attributes = (value for module in self.modules for value in self.get_used_globals(module).values())
                attributes_and_methods = (*attributes, *self._iter_used_class_attributes())
                self._queue.extend(value for value in attributes_and_methods if id(value) not in self.objects)

    def get_used_globals(self, module: ModuleType) -> dict[str, Any]:
        """Return the globals of `module` that a reachable function may read."""
        return {name: value for name, value in list(vars(module).items()) if name in self.names}

    def _iter_used_class_attributes(self) -> Iterator[Any]:
        for cls in self._classes:
            # An installed base class may call any method, and so may `getattr`.
            has_installed_base = not all(self._is_user_module(str(base.__module__)) for base in cls.__mro__[:-1])
            uses_all = self._all_methods or has_installed_base or "getattr" in self.names
            for name, value in list(vars(cls).items()):
                if uses_all or name in self.names or name.startswith("__"):
                    yield value

    def _visit_object(self, value: Any) -> None:
        if id(value) in self.objects:
            return
        self.objects[id(value)] = value
        value_type = type(value)  # `isinstance` would run the `__class__` property of a proxy.
        if value_type is FunctionType:
            self._visit_function(value)
        elif issubclass(value_type, ModuleType):
            if self._is_user_module(value.__name__):
                self.modules.append(value)
        elif issubclass(value_type, type):
            if self._is_user_module(str(value.__module__)):
                self._classes.append(value)
                self._queue.extend(value.__bases__)
        elif is_lazy_import(value):
            with contextlib.suppress(ImportError):  # The job may never use the name.
                self._queue.append(value.resolve())
        elif not issubclass(value_type, logging.Logger | FrameType | ForwardRef):  # They reference unrelated state.
            referents = gc.get_referents(value)
            if len(referents) <= _MAX_REFERENT_COUNT:
                self._queue.extend(referent for referent in referents if gc.is_tracked(referent))

    def _visit_function(self, function: FunctionType) -> None:
        self._queue.extend([*get_closure_variables(function).values(), *vars(function).values()])
        module_name = str(function.__globals__.get("__name__"))
        if not self._is_user_module(module_name):
            return
        self.functions.append(function)
        variables = get_global_variables(function)
        names = get_names(function)
        self.names |= names
        self._queue.extend([*variables.values(), function.__defaults__, function.__kwdefaults__])
        # A script's function is pickled with only its own `variables`, so no other global of the script is reachable.
        own_module = () if module_name == "__main__" else (module_name,)
        for name in (*own_module, *iter_imports(function)):
            self._queue.extend(map(sys.modules.get, (name, name.rpartition(".")[0])))
        if not names.isdisjoint(("getattr", "vars", "__dict__")):  # The attribute's name may be computed.
            for value in variables.values():
                if type(value) is ModuleType and self._is_user_module(value.__name__):
                    self.names.update(name for name in vars(value) if not name.startswith("__"))
