"""Rejects the variables of a script that tasks cannot copy, or whose copies would give a wrong result."""

import dis
import io
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from zmr.code_package.import_scanner import is_user_module
from zmr.code_package.pickling import JobPickler
from zmr.errors import UsageError
from zmr.serialization.function_references import ReferenceGraph, get_names, get_variables, iter_nested_code
from zmr.serialization.value_pickler import is_importable

_LOAD_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_STORE_OPCODES = ("STORE_GLOBAL", "STORE_NAME", "STORE_DEREF")
_ITEM_STORE_OPCODES = ("STORE_SUBSCR", "STORE_ATTR", "DELETE_SUBSCR")
_MUTATING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "setdefault", "subtract", "update")
_CONTAINER_TYPES = (list, dict, set, deque, bytearray)


def describe_pickling_error(job: object, error: Exception) -> str:
    """Return a message for `error`, which pickling `job` raised, that names the unpicklable variable."""
    for description, value in _iter_copied_values(job):
        try:
            _ShallowPickler().dump(value)
        except UsageError as cause:  # A dataset, whose message has its own suggestion.
            return f"{description} cannot be sent to workers: {cause}"
        except Exception as cause:
            suggestion = "Create it inside the function, or in a module that the script imports"
            return f"{description} cannot be pickled, so it cannot be sent to workers: {cause}. {suggestion}"
    return f"the job cannot be pickled, so it cannot be sent to workers: {error}"


def check_captured_variables(job: object) -> None:
    """Raise `UsageError` if `job` depends on sharing a variable between tasks, or between a task and its caller."""
    functions = ReferenceGraph(job, is_user_module, all_methods=False).functions
    for function in functions:
        if function.__globals__.get("__name__") == "__main__":
            for name, value in get_variables(function).items():
                _check_iterator(function, name, value)
        for name in find_updated_names(function):
            if _is_read_by_caller(function, name, functions):
                raise _make_lost_update_error(function.__qualname__, name)
    _check_module_variables(functions)


def find_updated_names(function: FunctionType) -> set[str]:
    """Return the global and closure variables that `function` assigns, or modifies in place."""
    variables = get_variables(function)
    accesses = _collect_accesses(function)
    return {name for name, access in accesses if name in variables and _is_update(access, variables[name])}


def _is_update(access: str, value: object) -> bool:
    if isinstance(value, ModuleType | type | FunctionType):  # As in `os.environ[name] = value`.
        return False
    return access == "store" or (access == "mutate" and isinstance(value, _CONTAINER_TYPES))


def _collect_accesses(function: FunctionType) -> set[tuple[str, str]]:
    return {(name, access) for code in iter_nested_code(function.__code__) for name, access, _ in _iter_accesses(code)}


def _iter_accesses(code: CodeType) -> Iterator[tuple[str, str, int]]:
    """Yield the name, the access type and the bytecode offset of each use of a variable in `code`.

    The access type is "read", "store" (also of an item or attribute) or "mutate" (a call such as `append`).
    A use of an attribute is also yielded under its dotted name, such as "lib.RESULTS".
    """
    instructions = list(dis.get_instructions(code))
    # The expressions `totals[key]` and `totals.append` start at the same source position as `totals`.
    updates = {}
    for instruction in instructions:
        if instruction.opname in _ITEM_STORE_OPCODES + _STORE_OPCODES:  # `total += 1` loads and stores at one position.
            updates[_get_position(instruction)] = "store"
        elif instruction.opname == "LOAD_ATTR" and instruction.argval in _MUTATING_METHODS:
            updates[_get_position(instruction)] = "mutate"
    for instruction, successor in pairwise(item for item in instructions if item.opname != "EXTENDED_ARG"):
        if instruction.opname in _STORE_OPCODES:
            yield instruction.argval, "store", instruction.offset
        elif instruction.opname in _LOAD_OPCODES:
            access = updates.get(_get_position(instruction), "read")
            yield instruction.argval, access, instruction.offset
            if successor.opname in ("LOAD_ATTR", "STORE_ATTR"):
                yield f"{instruction.argval}.{successor.argval}", access, instruction.offset


def _get_position(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _is_read_by_caller(function: FunctionType, name: str, job_functions: list[FunctionType]) -> bool:
    """Return whether the code that submits the job reads the variable `name` of `function` after the job ends."""
    is_global = name not in function.__code__.co_freevars
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_global:
            shares_variable = frame.f_globals is function.__globals__ and name not in frame.f_code.co_cellvars
        else:
            shares_variable = name in frame.f_code.co_cellvars and function.__code__ in iter_nested_code(frame.f_code)
        if shares_variable:
            accesses = [(access, offset) for key, access, offset in _iter_accesses(frame.f_code) if key == name]
            if next((access for access, offset in accesses if offset > frame.f_lasti), None) == "read":
                return True
    # A notebook's later cells are unknown, but a variable that the job only writes can have no other purpose.
    is_interactive = is_global and "__file__" not in function.__globals__
    return is_interactive and not any((name, "read") in accesses for accesses in map(_collect_accesses, job_functions))


def _check_module_variables(job_functions: list[FunctionType]) -> None:
    """Raise `UsageError` if the caller reads a global of an imported module after `job_functions` update it."""
    updates = {}
    for function in job_functions:
        for name, access in sorted(_collect_accesses(function)):
            module_name, variable_name, value = _resolve_global(name, function.__globals__)
            if module_name != "__main__" and is_user_module(module_name) and _is_update(access, value):
                # The caller may have imported a container under another name.
                key = id(value) if isinstance(value, _CONTAINER_TYPES) else (module_name, variable_name)
                updates[key] = function.__qualname__, f"{module_name}.{variable_name}"
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not updates or not is_user_module(str(frame.f_globals.get("__name__"))):
            continue
        pending_updates = dict(updates)
        for name, access, offset in _iter_accesses(frame.f_code):
            module_name, variable_name, value = _resolve_global(name, frame.f_globals)
            key = id(value) if isinstance(value, _CONTAINER_TYPES) else (module_name, variable_name)
            if offset > frame.f_lasti and (update := pending_updates.pop(key, None)) and access == "read":
                raise _make_lost_update_error(*update)


def _resolve_global(dotted_name: str, namespace: dict[str, Any]) -> tuple[str, str, Any]:
    """Return the module, name and value of the global `dotted_name`. The value is None if there is no such global."""
    name, _, attribute = dotted_name.partition(".")
    if attribute and type(module := namespace.get(name)) is ModuleType:
        return module.__name__, attribute, vars(module).get(attribute)
    return str(namespace.get("__name__")), dotted_name, namespace.get(dotted_name)


def _make_lost_update_error(function_name: str, variable_name: str) -> UsageError:
    return UsageError(
        f"{function_name} updates the variable {variable_name}, but each task process has a separate copy, "
        "so the caller would not see the updates. Yield the data, or count it with zmr.count"
    )


def _check_iterator(function: FunctionType, name: str, value: object) -> None:
    if value is sys.stdout or value is sys.stderr or not isinstance(value, Iterator):
        return
    if isinstance(value, io.IOBase):
        # A read-only file that is rewound, or a buffer that is reused, has no state to share.
        is_file = isinstance(value, io.TextIOWrapper)
        if value.closed or ("seek" in get_names(function) and not (is_file and value.writable())):
            return
    raise UsageError(
        f"{function.__qualname__} uses the variable {name}, a {type(value).__name__}, but each task process would "
        "have a separate copy and position. Read it into a list first, or create it inside the function"
    )


class _ShallowPickler(JobPickler):
    """Omits functions and classes, so that only the variable that directly holds an unpicklable value fails."""

    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, FunctionType | type) else None


def _iter_copied_values(job: object) -> Iterator[tuple[str, Any]]:
    graph = ReferenceGraph(job, is_user_module)
    for function in graph.functions:
        if not is_importable(function):
            for name, value in get_variables(function).items():
                yield f"the variable {name}, which {function.__qualname__} uses,", value
            yield f"a default argument of {function.__qualname__}", (function.__defaults__, function.__kwdefaults__)
    for value in graph.objects.values():
        if isinstance(value, type) and not is_importable(value):
            for name, attribute in vars(value).items():
                if not name.startswith(("__", "_abc_")):
                    yield f"the class attribute {value.__qualname__}.{name}", attribute
    for stage in getattr(job, "steps", ()):
        yield from ((f"the job's {name}", value) for name, value in vars(stage).items() if name != "previous")
    if isinstance(job, dict):
        yield from ((f"the parameter {name}", value) for name, value in job.items())
