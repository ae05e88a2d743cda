"""Digests of module attributes, in this process and in a new one that has only imported the modules."""

import contextlib
import copyreg
import dis
import hashlib
import importlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from zmr.serialization.function_references import get_closure_variables, is_singledispatch

type AttributePath = tuple[str, ...]
"""A module's name, followed by attribute names."""

_SUBPROCESS_SOURCE = """
import json, sys
sys.path[:], sys.argv[:], paths = json.load(sys.stdin)
from zmr.code_package.state_digests import print_digests
print_digests(paths)
"""


def get_attribute(path: Sequence[str]) -> Any:
    """Return the value at `path` without invoking descriptors. Import its module if necessary."""
    value: Any = importlib.import_module(path[0])
    for name in path[1:]:
        value = getattr(value, name) if isinstance(value, FunctionType) else vars(value)[name]
    return value


def find_original_name(path: Sequence[str]) -> str:
    """Return the first global that holds the same sentinel as `path`, as `FAST` after `MODE = FAST`, or ""."""
    value = get_attribute(path)
    if value is None or callable(value) or any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]):
        return ""
    return next((name for name, item in vars(sys.modules[path[0]]).items() if item is value), "")


def compute_attribute_digest(path: Sequence[str]) -> str:
    """Return a digest of the value at `path`, and of its identity if that is how it is compared."""
    return compute_digest(get_attribute(path)) + find_original_name(path)


def compute_digest(value: object) -> str:
    """Return a digest of `value` that is the same in every process, also if `value` cannot be pickled."""
    hasher = hashlib.sha256()
    try:
        _StatePickler(SimpleNamespace(write=hasher.update)).dump(value)
    except Exception:
        return type(value).__qualname__
    return hasher.hexdigest()


@lru_cache(maxsize=64)
def compute_import_digests(paths: tuple[AttributePath, ...], cache_key: object) -> dict[AttributePath, str]:
    """Return the digest that each of `paths` has directly after import, or "" if it does not exist then.

    The result omits the modules that fail to import. A subprocess keeps import side effects out of this process.
    """
    if not paths:
        return {}
    request = json.dumps([[os.fspath(entry) for entry in sys.path], sys.argv, paths])
    command = [sys.executable, "-P", "-B", "-c", _SUBPROCESS_SOURCE]
    result = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace")
    return {tuple(path): digest for path, digest in json.loads(result.stdout or "[]")}


def print_digests(paths: list[Sequence[str]]) -> None:
    """Print the digest of each of `paths` as JSON. This runs in the subprocess of `compute_import_digests`."""
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Modules may print.
    for module_name in dict.fromkeys(path[0] for path in paths):
        with contextlib.suppress(Exception, SystemExit):  # A task reports the error.
            importlib.import_module(module_name)
    digests = {tuple(path): "" for path in paths if path[0] in sys.modules}
    for path in digests:
        with contextlib.suppress(KeyError, TypeError):
            digests[path] = compute_attribute_digest(path)
    json.dump(list(digests.items()), output)
    output.flush()
    os._exit(0)  # A module may have started a thread that never ends.


class _StatePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is str:  # Whether equal strings are one object differs between processes.
            return value.encode(errors="surrogatepass")
        if value_type is set or value_type is frozenset:
            return sorted(repr(item) if type(item) in (str, int, float) else compute_digest(item) for item in value)
        if value_type is FunctionType:
            code = value.__code__
            name = f"{value.__globals__.get('__name__')} {code.co_qualname} {code.co_firstlineno}"
            # One factory function may have made both the original and its replacement.
            assigned_names = {item.argval for item in dis.get_instructions(code) if item.opname == "STORE_DEREF"}
            variables = [item for key, item in get_closure_variables(value).items() if key not in assigned_names]
            constants = [item for item in variables if type(item) in (str, bytes, int, float, bool)]
            return f"{name} {constants} {compute_digest(dict(value.registry)) if is_singledispatch(value) else ''}"
        if issubclass(value_type, type):
            return f"{value.__module__} {value.__qualname__}"
        if issubclass(value_type, ModuleType):
            return value.__name__
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, staticmethod | classmethod):
            return tuple, ([value.__func__],)
        if isinstance(value, property):
            return tuple, ([value.fget, value.fset],)
        if type(value).__name__ == "_lru_cache_wrapper":
            return tuple, ([value.__wrapped__],)
        try:
            if type(value) not in copyreg.dispatch_table:
                return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # A lock or a connection must not hide a change in the object that holds it.
            return tuple, ([type(value)],)
        return NotImplemented
