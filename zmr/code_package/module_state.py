"""Finds what a script has changed in the modules that its job uses, so that tasks can apply the same changes.

A task imports each module again, and would not see `lib.MIN = 2`. The attributes that the job can reach are compared
with the values that an import gives: by the module's source where that is conclusive, else in a subprocess.
"""

import ast
import contextlib
import dis
import enum
import linecache
import logging
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from zmr.code_package import state_digests
from zmr.code_package.captured_variables import find_updated_names
from zmr.code_package.import_scanner import is_user_module, list_syntax_nodes, read_file
from zmr.code_package.pickling import DeferredCall, JobPickler, prepend_calls
from zmr.code_package.state_digests import AttributePath, compute_attribute_digest, compute_import_digests
from zmr.errors import UsageError
from zmr.serialization import value_pickler
from zmr.serialization.function_references import ReferenceGraph, is_lazy_import, is_singledispatch

# A value that one of these functions returns differs in every import, so a difference does not show a change.
_PER_PROCESS_FUNCTION = re.compile(
    r"(time|monotonic|perf_counter)(_ns)?|now|utcnow|today|strftime|getpid|uuid\d|token_\w+|urandom|mk[ds]temp"
    r"|TemporaryDirectory|NamedTemporaryFile|Random|RandomState|default_rng"
)
_CONSTANT_TYPES = {str, bytes, int, float, bool, type(None)}

applied_paths: list[AttributePath] = []
"""In a task process, the attributes that `set_attribute` has assigned."""


def collect_module_changes(job: object) -> tuple[list[DeferredCall], list[DeferredCall]]:
    """Return the calls that reproduce the script's changes, in two lists.

    The first has the settings, which belong in the job's fingerprint. The second has caches and timestamps.
    """
    graph = ReferenceGraph(job, is_user_module)
    functions = [function for function in graph.functions if _get_module_name(function) != "__main__"]
    cache_paths = {(_get_module_name(item), name) for item in functions for name in find_updated_names(item)}
    assigned_paths = set(_iter_assigned_paths())
    changed_paths, volatile_paths = _find_changed_paths(graph, assigned_paths)
    # Installed modules are too large to compare, so only explicit assignments to them are found.
    changed_paths += sorted(path for path in assigned_paths if not is_user_module(path[0]))
    lazy_names = _find_lazy_attributes(functions) - {target[-1] for target in _iter_script_targets()}
    settings: list[DeferredCall] = []
    caches: list[DeferredCall] = []
    for path in changed_paths:
        is_cache = path[:2] in cache_paths
        calls = caches if is_cache or path in volatile_paths else settings
        try:
            calls += _create_assignments(path, changed_paths, lazy_names)
        except UsageError:
            # A task can refill a cache, such as a connection, and needs no attribute that the job never names.
            if not is_cache and (is_user_module(path[0]) or path[-1] in graph.names):
                raise
    return settings, caches


def _find_lazy_attributes(functions: list[FunctionType]) -> set[str]:
    """Return the attribute names that one of `functions` both reads and assigns, as lazy initialization does."""
    names = set()
    for function in functions:
        if function.__name__ != "__init__":
            instructions = list(dis.get_instructions(function))
            loaded_names = {item.argval for item in instructions if item.opname == "LOAD_ATTR"}
            names |= loaded_names & {item.argval for item in instructions if item.opname == "STORE_ATTR"}
    return names


def _get_module_name(function: FunctionType) -> str:
    """Return the module that defines `function`. Its `__module__` may be that of a function that it wraps."""
    return str(function.__globals__.get("__name__"))


def set_attribute(path: AttributePath, value: object) -> None:
    """Assign `value` to the attribute at `path`. Tasks call this while they unpickle the job."""
    applied_paths.append(path)
    parent = state_digests.get_attribute(path[:-1])
    if isinstance(parent, type | FunctionType):
        setattr(parent, path[-1], value)
    else:
        vars(parent)[path[-1]] = value


def _find_changed_paths(
    graph: ReferenceGraph, assigned_paths: set[AttributePath]
) -> tuple[list[AttributePath], set[AttributePath]]:
    """Return the attributes that differ from a new import, and those of them that differ between any two imports."""
    paths: list[AttributePath] = []
    cache_key = []
    for module in sorted(graph.modules, key=lambda module: module.__name__):
        file = getattr(module, "__file__", None) or ""
        # A module that submits a job while it is being imported would do so again in the subprocess.
        is_initializing = getattr(module.__spec__, "_initializing", False)
        if module.__name__ == "__main__" or not file.endswith(".py") or is_initializing:
            continue
        source = read_file(Path(file))
        cache_key.append((source, *(item for item in os.environ.items() if os.fsencode(item[0]) in source)))
        definitions = _parse_definitions(source)
        for path, value in _iter_attributes(module, graph):
            if path in assigned_paths or not _is_unchanged(path, value, definitions.get(path[1:])):
                paths.append(path)
    original_digests = compute_import_digests(tuple(paths), tuple(cache_key))
    paths = [path for path, digest in original_digests.items() if compute_attribute_digest(path) != digest]
    changed_paths = [path for path in paths if path[:-1] not in paths]
    unassigned_paths = tuple(path for path in changed_paths if path not in assigned_paths)
    second_digests = compute_import_digests(unassigned_paths, ("second import", *cache_key))
    return changed_paths, {path for path, digest in second_digests.items() if digest != original_digests[path]}


def _iter_attributes(module: ModuleType, graph: ReferenceGraph) -> Iterator[tuple[AttributePath, Any]]:
    """Yield the globals of `module` that the job may use, with their class attributes and mutable default arguments."""
    for name, value in sorted(vars(module).items()):
        is_defined_here = isinstance(value, type | FunctionType) and value.__module__ == module.__name__
        if name.startswith("__") or not (name in graph.names or (callable(value) and id(value) in graph.objects)):
            continue
        path = (module.__name__, name)
        yield path, value
        if is_defined_here and isinstance(value, FunctionType):
            if not _CONSTANT_TYPES.issuperset(map(type, value.__defaults__ or ())):
                yield (*path, "__defaults__"), value.__defaults__
            if not _CONSTANT_TYPES.issuperset(map(type, (value.__kwdefaults__ or {}).values())):
                yield (*path, "__kwdefaults__"), value.__kwdefaults__
        elif is_defined_here and not isinstance(value, enum.EnumType):
            for attribute, item in vars(value).items():
                is_patched = isinstance(item, FunctionType) and _get_module_name(item) == "__main__"
                if is_patched or (attribute in graph.names and not attribute.startswith("__")):
                    yield (*path, attribute), item


def _is_named_by(path: AttributePath, value: object) -> bool:
    """Return whether the module and qualified name of `value` are `path`."""
    return (getattr(value, "__module__", None), getattr(value, "__qualname__", None)) == (path[0], ".".join(path[1:]))


def _is_unchanged(path: AttributePath, value: Any, definition: ast.AST | None) -> bool:
    """Return whether the source alone shows that a task needs no copy of `value`."""
    if is_lazy_import(value) or isinstance(value, logging.Logger | MemberDescriptorType):
        return True
    match definition:
        case ast.FunctionDef() | ast.AsyncFunctionDef() if isinstance(value, FunctionType):
            return (_get_module_name(value), value.__code__.co_qualname) == (path[0], ".".join(path[1:]))
        case ast.ClassDef() if isinstance(value, type):
            return _is_named_by(path, value)
        case ast.Import():
            return isinstance(value, ModuleType)
        case ast.ImportFrom(module=str(module_name), level=0) if callable(value) or isinstance(value, ModuleType):
            is_imported_value = getattr(sys.modules.get(module_name), path[-1], None) is value
            return is_imported_value and (isinstance(value, ModuleType) or value_pickler.is_importable(value))
        case ast.Call(args=[ast.Constant(pattern)], keywords=[]) if isinstance(value, re.Pattern):
            return isinstance(pattern, str | bytes) and value == re.compile(pattern)
        case ast.Dict() | ast.List() | ast.Set() | ast.Constant():
            with contextlib.suppress(ValueError, TypeError):
                return state_digests.compute_digest(ast.literal_eval(definition)) == state_digests.compute_digest(value)
        case ast.expr():
            calls = (node.func for node in ast.walk(definition) if isinstance(node, ast.Call))
            return any(_PER_PROCESS_FUNCTION.fullmatch(ast.unparse(call).rpartition(".")[2]) for call in calls)
    return False


@lru_cache(maxsize=256)
def _parse_definitions(source: bytes) -> dict[tuple[str, ...], ast.AST]:
    """Return the statement or expression that defines each global and class attribute that is defined only once."""
    definitions: list[tuple[tuple[str, ...], ast.AST]] = []

    def visit_node(node: ast.AST, prefix: tuple[str, ...]) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(name)], value=value) | ast.AnnAssign(target=ast.Name(name), value=value):
                definitions.append(((*prefix, name), value or node))
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                definitions.append(((*prefix, name), node))
            case ast.ClassDef(name=name):
                definitions.append(((*prefix, name), node))
                for statement in node.body:
                    visit_node(statement, (*prefix, name))
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                definitions.extend(((*prefix, alias.asname or alias.name.partition(".")[0]), node) for alias in aliases)
            case ast.Name(id=name, ctx=ast.Store()):
                definitions.append(((*prefix, name), ast.Pass()))
            case _:
                for child in ast.iter_child_nodes(node):
                    visit_node(child, prefix)

    with contextlib.suppress(SyntaxError, ValueError):  # A task reports it.
        tree = ast.parse(source)
        visit_node(tree, ())
        # A function may replace even a timestamp, so the source is conclusive only for a literal.
        names = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
        definitions = [(path, node) for path, node in definitions if path[0] not in names or type(node) is ast.Constant]
    counts = Counter(path for path, _ in definitions)
    return {path: node for path, node in definitions if counts[path] == 1}


def _iter_assigned_paths() -> Iterator[AttributePath]:
    """Yield each attribute of an imported module or class that the script's source assigns to."""
    namespace = vars(sys.modules["__main__"])
    for root_name, *attribute_names, name in _iter_script_targets():
        parent = namespace.get(root_name)
        for attribute_name in attribute_names:
            parent = vars(parent).get(attribute_name) if isinstance(parent, ModuleType | type) else None
        if isinstance(parent, ModuleType) and name in vars(parent):
            if parent.__name__.partition(".")[0] not in ("sys", "zmr", "__main__"):
                yield parent.__name__, name
        elif isinstance(parent, type) and value_pickler.is_importable(parent) and name in vars(parent):
            yield parent.__module__, *parent.__qualname__.split("."), name


def _iter_script_targets() -> Iterator[list[str]]:
    """Yield the components of each dotted name that the script's source assigns to."""
    namespace = vars(sys.modules["__main__"])
    sources = [cell for cell in namespace.get("_ih", ()) if isinstance(cell, str)]  # IPython's input history.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is namespace]
    sources += ["".join(linecache.getlines(frame.f_code.co_filename)) for frame in frames]
    for source in set(sources):
        yield from _parse_assignment_targets(source)


@lru_cache(maxsize=1024)
def _parse_assignment_targets(source: str) -> list[list[str]]:
    attributes = (node for node in list_syntax_nodes(source) if isinstance(node, ast.Attribute))
    return [ast.unparse(node).split(".") for node in attributes if isinstance(node.ctx, ast.Store)]


def _create_assignments(
    path: AttributePath, changed_paths: list[AttributePath], lazy_names: set[str]
) -> list[DeferredCall]:
    value = state_digests.get_attribute(path)
    try:
        call = DeferredCall(set_attribute, path, _prepare_value(path, value, changed_paths))
        JobPickler().dump(call)
    except Exception as error:
        if (calls := _create_attribute_assignments(path, value, lazy_names)) is not None:
            return calls
        if len(path) > 2 and (path[-1] in lazy_names or _is_library_internal(path)):
            return []  # A task creates its own connection or thread on first use.
        raise UsageError(
            f"{'.'.join(path)} was changed after its module was imported, and its new value cannot be pickled, so "
            f"tasks would not see the change: {error}. Set it in the module, or inside the job's functions"
        ) from error
    return [call]


def _is_library_internal(path: AttributePath) -> bool:
    """Return whether `path` is a private attribute of an instance of an installed class, such as a thread pool."""
    parent = state_digests.get_attribute(path[:-1])
    is_instance = not isinstance(parent, type | FunctionType)
    return is_instance and path[-1].startswith("_") and not is_user_module(type(parent).__module__)


def _prepare_value(path: AttributePath, value: Any, changed_paths: list[AttributePath]) -> Any:
    """Return what to pickle, so that it does not unpickle as a reference to the attribute that it replaces."""
    is_self_reference = _is_named_by(path, value)
    if isinstance(value, FunctionType) and is_self_reference and is_user_module(_get_module_name(value)):
        return value_pickler.copy_function(value)
    if is_singledispatch(value) and is_self_reference:
        overloads = {cls: function for cls, function in value.registry.items() if function.__module__ != path[0]}
        return prepend_calls([DeferredCall(value_pickler.register_overloads, value, overloads)], value)
    if type(value) is value_pickler.CACHE_WRAPPER_TYPE and is_self_reference:
        return DeferredCall(value_pickler.create_cache, value.__wrapped__, value.cache_parameters())
    original_path = (path[0], state_digests.find_original_name(path))
    if original_path[1] and original_path not in changed_paths:
        return DeferredCall(state_digests.get_attribute, original_path)
    return value


def _create_attribute_assignments(
    path: AttributePath, instance: object, lazy_names: set[str]
) -> list[DeferredCall] | None:
    """Return assignments for the changed attributes of an unpicklable `instance`, or None if it was replaced."""
    if len(path) != 2 or isinstance(instance, type | FunctionType) or not hasattr(instance, "__dict__"):
        return None
    paths: tuple[AttributePath, ...] = tuple((*path, name) for name in vars(instance))
    original_digests = compute_import_digests(paths, os.stat(sys.modules[path[0]].__file__ or "").st_mtime_ns)
    if not any(original_digests.values()):
        return None
    changed_paths = [child for child in paths if compute_attribute_digest(child) != original_digests.get(child)]
    return [call for child in changed_paths for call in _create_assignments(child, changed_paths, lazy_names)]
