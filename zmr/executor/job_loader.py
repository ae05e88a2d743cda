"""Loads a job from its code package and parameters, and compiles it to stages."""

import gc
import hashlib
import importlib.machinery
import importlib.util
import io
import linecache
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from zmr.errors import UsageError
from zmr.graph.compiler import compile_job
from zmr.graph.parameters import make_job
from zmr.graph.stage import StageSpec
from zmr.model.jobs import CodePackage
from zmr.serialization.definitions import register_job_classes
from zmr.serialization.value_pickler import set_default_class_id
from zmr.version import PYTHON_VERSION


def load_stages(code: CodePackage, import_roots: list[str], params: Mapping[str, str]) -> list[StageSpec]:
    """Import or unpickle the job, with `import_roots` first on the module search path, and compile it."""
    sys.path[:0] = import_roots
    importlib.invalidate_caches()
    name = code.file or code.module
    if not name:
        job = _unpickle_value(code)
        register_job_classes({"__main__", *list_top_level_modules(code)})
        return compile_job(job)
    module = _import_file(Path(import_roots[0], code.file)) if code.file else importlib.import_module(code.module)
    if not hasattr(module, "job"):
        raise UsageError(f"{name} defines no `job`. Add one, as in job = zmr.Job(map=..., reduce=...)")
    job = make_job(module.job, {**params, **(_unpickle_value(code) if code.pickled else {})}, name)
    package_names = {module.__name__, *list_top_level_modules(code)}
    _assign_class_ids(package_names)
    register_job_classes(package_names)
    return compile_job(job)


def list_top_level_modules(code: CodePackage) -> set[str]:
    """Return the names of the top-level modules and packages in `code`."""
    return {name.partition("/")[0].removesuffix(".py") for name in code.module_origins if name not in code.linked_files}


def _import_file(path: Path) -> ModuleType:
    """Import `path` under its file name if that name is available, so that its classes pickle by reference."""
    name = path.stem
    if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
        name = "zmr_job"
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _assign_class_ids(package_names: set[str]) -> None:
    """Give each class of `package_names` a deterministic cloudpickle id.

    A class that cannot be imported, such as one defined in the job function, is pickled by value with a random id. With
    the same id in every process, an instance from one process unpickles to the same class in another.
    """
    for cls in [value for value in gc.get_objects() if issubclass(type(value), type)]:
        name = cls.__module__, cls.__qualname__
        if str(cls.__module__).partition(".")[0] in package_names:
            siblings: list[type] = type.__subclasses__(cls.__base__)
            index = [sibling for sibling in siblings if (sibling.__module__, sibling.__qualname__) == name].index(cls)
            set_default_class_id(cls, hashlib.sha256(repr((name, index)).encode()).hexdigest()[:32])


def _unpickle_value(code: CodePackage) -> Any:
    """Return the pickled job or parameters, and register the submitting script's classes and source lines."""
    if code.python_version != PYTHON_VERSION:
        actual = f"{sys.executable} is Python {PYTHON_VERSION}"
        raise UsageError(f"the job was pickled by Python {code.python_version}, but {actual}")
    unpickler = pickle.Unpickler(io.BytesIO(code.pickled))
    value, (classes, sources) = unpickler.load(), unpickler.load()
    # Once the classes are importable from `__main__`, their instances pickle by reference, which is faster.
    vars(sys.modules["__main__"]).update(classes)
    for path, lines in sources.items():
        if lines:
            linecache.cache[path] = 0, None, [lines.get(line, "\n") for line in range(1, max(lines) + 1)], path
    return value
