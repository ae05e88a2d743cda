"""Finds the statements with which loading a job may have configured a library, such as `library.set_mode("fast")`.

No digest of the job's values contains the state of a library, so these statements count for every stage.
"""

import ast
import builtins
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from zmr.cache.value_digests import UserCode

_MONITORING_TOOL_ID = 4
_HARMLESS_PREFIXES = ("print(", "zmr.", "logging.", "warnings.", "sys.path", "os.environ")
"""These change no result, or their effect is observed in another way."""
_CONTAINER_MODULES = ("builtins", "collections")
_NAMED_TYPES = (ModuleType, type, FunctionType, BuiltinFunctionType, MethodType)
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


@contextmanager
def record_calls(called_functions: set[tuple[str, str]]) -> Iterator[None]:
    """Add the file name and the name of each function that is called within the block to `called_functions`."""

    def record_call(code: CodeType, _offset: int) -> object:
        called_functions.add((code.co_filename, code.co_name))
        return sys.monitoring.DISABLE

    sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "zmr")
    sys.monitoring.register_callback(_MONITORING_TOOL_ID, sys.monitoring.events.PY_START, record_call)
    sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.PY_START)
    try:
        yield
    finally:
        sys.monitoring.free_tool_id(_MONITORING_TOOL_ID)


def iter_load_effects(
    module: ModuleType, called_functions: Collection[tuple[str, str]], user_code: UserCode
) -> Iterator[tuple[str, bool]]:
    """Yield the text of each such statement of `module`, and whether that text alone determines its effect."""
    path = str(module.__file__)
    tree = ast.parse(Path(path).read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported_names = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}

    def is_library_name(name: str) -> bool:
        if name not in vars(module):
            return name in imported_names or hasattr(builtins, name)
        value = vars(module)[name]
        if isinstance(value, ModuleType):
            return not user_code.has_module(value.__name__)
        if isinstance(value, _NAMED_TYPES):
            return not user_code.has_module(value.__module__)
        # An object such as `settings = library.settings` may be the library's own state.
        type_module = type(value).__module__
        return name in imported_names or not (type_module in _CONTAINER_MODULES or user_code.has_module(type_module))

    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTION_NODES)]
    for scope in (tree, *(node for node in functions if (path, node.name) in called_functions)):
        for statement in _iter_statements(scope):
            modified_names = _list_modified_names(statement)
            if any(map(is_library_name, modified_names)):
                names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                arguments = [vars(module).get(name, builtins) for name in names - set(modified_names)]
                is_constant = all(map(is_library_name, names)) and all(
                    isinstance(item, _NAMED_TYPES) for item in arguments
                )
                if not (text := ast.unparse(statement)).startswith(_HARMLESS_PREFIXES):
                    yield text, is_constant and statement in tree.body


def _iter_statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that may run when `scope` does, in a module that is not the main one."""
    for node in ast.iter_child_nodes(scope):
        is_main_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if not isinstance(node, (*_FUNCTION_NODES, ast.expr)) and not (is_main_guard and not node.orelse):  # type: ignore[attr-defined]
            yield node
            yield from _iter_statements(node)


def _list_modified_names(statement: ast.AST) -> list[str]:
    """Return the first name of a call whose result is unused, or of each attribute or item that is assigned."""
    match statement:
        case ast.Expr(value=ast.Call() as call):
            targets: list[ast.expr] = [call]
        case ast.Assign(targets=assigned) | ast.Delete(targets=assigned):
            targets = assigned
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            targets = [target]
        case _:
            return []
    names = []
    for node in (item for item in targets if not isinstance(item, ast.Name)):
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Name):
            names.append(node.id)
    return names
