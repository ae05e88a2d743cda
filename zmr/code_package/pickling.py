"""Pickles what a script or a notebook sends to tasks, and records the modules and source lines that it needs."""

import io
import linecache
import marshal
import operator
import sys
from collections import defaultdict
from collections.abc import Callable
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any

from zmr.serialization import function_references as references
from zmr.serialization.value_pickler import CACHE_WRAPPER_TYPE, ValuePickler, get_annotations, reduce_enum


class DeferredCall:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def prepend_calls(calls: list[DeferredCall], value: object) -> object:
    """Return an object that makes `calls` when it is unpickled, and then unpickles as `value`."""
    return DeferredCall(operator.getitem, (*calls, value), -1) if calls else value


class JobPickler(ValuePickler):
    """Pickles a job, including the functions and classes of the script by value."""

    def __init__(self, file: Any = None) -> None:
        self._buffer = io.BytesIO()
        super().__init__(file or self._buffer)
        self.imports: set[tuple[str, str]] = set()
        """The (importer, imported) module names that the job needs. The importer's root is searched for the import."""
        self._script_classes: dict[str, type] = {}
        self._source_lines: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def pickle_value(self, value: object) -> bytes:
        """Return two consecutive pickles: `value`, and the script's classes and source lines that it uses."""
        self.dump(value)
        self.dump((dict(self._script_classes), dict(self._source_lines)))
        return self._buffer.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        """Reduce `obj`, and record the imports, script classes and source lines that it needs."""
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
            for code in references.iter_nested_code(obj):
                lines = {line: linecache.getline(code.co_filename, line) for _, _, line in code.co_lines() if line}
                self._source_lines[code.co_filename] |= lines
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, type) and obj.__module__ == "__main__" and obj.__name__ == obj.__qualname__:
            self._script_classes[obj.__name__] = obj
        reduction = super().reducer_override(obj)
        if isinstance(obj, type) and reduction is not NotImplemented and len(reduction) > 2:
            _restore_class_state(obj, reduction)
            return reduce_enum(obj, reduction) if isinstance(obj, EnumType) else reduction
        if isinstance(obj, ModuleType):
            self.imports.add((obj.__name__, obj.__name__))
        elif isinstance(obj, type | FunctionType | CACHE_WRAPPER_TYPE) and reduction is NotImplemented:
            self.imports.add((str(obj.__module__), str(obj.__module__)))
        elif isinstance(obj, FunctionType):
            self.imports.update((str(obj.__globals__.get("__name__")), name) for name in references.iter_imports(obj))
        return reduction

    def list_function_dependencies(self, function: FunctionType) -> tuple[dict[str, Any], list[ModuleType]]:
        """Return the globals and submodules of `function`. cloudpickle omits those of nested classes, and lazy ones."""
        return references.get_global_variables(function), _import_lazy_submodules(function)


def _import_lazy_submodules(function: FunctionType) -> list[ModuleType]:
    """Return the modules that `function` uses. `lazy import a.b` binds only `a`, so a task would have no `a.b`."""
    if not hasattr(sys, "lazy_modules"):
        return []
    names = sorted(references.get_names(function))
    variables = references.get_global_variables(function)
    values = [value.resolve() if references.is_lazy_import(value) else value for value in variables.values()]
    modules = [value for value in values if type(value) is ModuleType]
    for module in modules:  # The list grows, so that nested packages are visited too.
        for name in names:
            submodule = getattr(module, name, None) if hasattr(module, "__path__") else None
            if type(submodule) is ModuleType and submodule.__name__ == f"{module.__name__}.{name}":
                modules.append(submodule)
    return modules


def _restore_class_state(cls: type, reduction: Any) -> None:
    """Add what cloudpickle omits from a class that is pickled by value."""
    attributes, _ = reduction[2]
    for name in ("__annotate__", "__annotations_cache__", "__annotations__"):
        attributes.pop(name, None)
    if annotations := get_annotations(cls):
        attributes["__annotations__"] = annotations
