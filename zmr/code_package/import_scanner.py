"""Finds the modules that a job imports from its own directory, by static analysis of its source."""

import ast
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from zmr.errors import UsageError
from zmr.storage.base import TEMPORARY_DIRECTORY
from zmr.storage.job_output import SUCCESS_FILE

_IDENTIFIER = re.compile(rb"[\w\x80-\xff]+")


class ImportScanner:
    """Collects the local files that a job imports transitively, including imports inside functions."""

    def __init__(self) -> None:
        self.module_paths: dict[str, Path] = {}
        self.data_paths: dict[str, Path] = {}
        """The files that a module outside any package names in its source, and may open relative to `__file__`."""
        self._sibling_names: dict[Path, set[bytes]] = {}
        """For each scanned package, the names of the other entries in the import roots."""
        self._extra_roots: list[Path] = []

    def search_sys_path(self) -> None:
        """Also find modules in the directories on `sys.path`, except those of installed packages."""
        directories = [Path(os.path.abspath(entry)) for entry in sys.path]
        self._extra_roots = [path for path in directories if path.is_dir() and not _is_installed(str(path))]

    def add_module(self, root: Path, module_name: str) -> None:
        """Add the module `module_name` and its imports, if it is in `root` or another local import root."""
        parts = module_name.split(".")
        if parts[0] == "zmr":
            return
        path = root = self._find_root(root, parts[0])
        for part in parts:
            path /= part
            if (path / "__init__.py").is_file():
                self._add_package(root, path)
                return
            if path.with_suffix(".py").is_file():
                _reject_standard_name(root, path.with_suffix(".py"))
                self.add_file(root, path.with_suffix(".py"))
                return

    def _find_root(self, root: Path, name: str) -> Path:
        if not self._extra_roots or name in sys.stdlib_module_names or _has_module(root, name):
            return root
        spec = PathFinder.find_spec(name)
        if spec is None or (spec.origin and _is_installed(spec.origin)):
            return root
        return next((extra_root for extra_root in self._extra_roots if _has_module(extra_root, name)), root)

    def _add_package(self, root: Path, package: Path) -> None:
        """Add every file, since a package can load submodules and data in ways that static analysis misses."""
        _reject_standard_name(root, package)
        if package in self._sibling_names:
            return
        siblings = [path for path in root.iterdir() if path != package and path not in self._sibling_names]
        siblings += [path for extra_root in self._extra_roots if extra_root != root for path in extra_root.glob("*")]
        self._sibling_names[package] = {os.fsencode(path.name.removesuffix(".py")) for path in siblings} - {b"zmr"}
        for file in _iter_package_files(package):
            self.add_file(root, file)

    def add_file(self, root: Path, path: Path, *, is_source: bool = False) -> None:
        """Add the file `path` under `root`, and its imports if `is_source` or its suffix is .py."""
        relative_path = path.relative_to(root)
        if relative_path.as_posix() in self.module_paths:
            return
        self.module_paths[relative_path.as_posix()] = path
        if is_source or path.suffix == ".py":
            source, sibling_names = read_file(path), self._sibling_names.get(root / relative_path.parts[0])
            # Parsing is slow, so skip the files of a package that mention none of its siblings.
            if sibling_names is None or not sibling_names.isdisjoint(_IDENTIFIER.findall(source)):
                for module_name in _list_imports(source, relative_path.parts[:-1]):
                    self.add_module(root, module_name)
            if sibling_names is None and b"__file__" in source:
                for file in _iter_referenced_files(path.parent, source):
                    self.data_paths[file.relative_to(root).as_posix()] = file


def _has_module(root: Path, name: str) -> bool:
    return (root / name).is_dir() or (root / f"{name}.py").is_file()


def _reject_standard_name(root: Path, path: Path) -> None:
    """Reject a module that shadows a standard one, since the import would depend on what was imported earlier."""
    if path.parent == root and path.stem in sys.stdlib_module_names:
        raise UsageError(f"the job imports {path.stem}, which is both a standard module and {path}. Rename your module")


def _iter_referenced_files(directory: Path, source: bytes) -> Iterator[Path]:
    """Yield the data files under `directory` that match a string constant in `source`."""
    constants = (node.value for node in list_syntax_nodes(source) if isinstance(node, ast.Constant))
    names = {text.removeprefix("./").lstrip("/").partition("/")[0] for text in constants if isinstance(text, str)}
    suffixes = tuple(name[1:] for name in names if name.startswith("*."))
    for path in sorted(directory.iterdir()):
        if path.name in names or path.name.endswith(suffixes):
            files = _iter_package_files(path) if path.is_dir() else [path]
            yield from (file for file in files if file.is_file() and file.suffix != ".py")


def _iter_package_files(package: Path) -> Iterator[Path]:
    """Yield the files under `package`, except hidden files, bytecode caches, job outputs and symlink cycles."""
    for directory, subdirectories, file_names in package.walk(follow_symlinks=True):
        is_job_output = SUCCESS_FILE in file_names or TEMPORARY_DIRECTORY in subdirectories
        if is_job_output or any(map(directory.samefile, directory.parents)):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__pycache__")))
        yield from filter(Path.is_file, (directory / name for name in sorted(file_names) if not name.startswith(".")))


def is_user_module(name: str) -> bool:
    """Return whether the module `name` is the script, or is loaded from source that is sent to workers."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (isinstance(file, str) and name.partition(".")[0] != "zmr" and not _is_installed(file))


def find_import_root(module_name: str) -> Path | None:
    """Return the directory from which this process imported `module_name`, or None if that module is installed."""
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    if not file or not os.path.isfile(file):
        return Path.cwd() if module_name == "__main__" else None
    if _is_installed(file):
        return None
    path, spec_name = Path(os.path.abspath(file)), getattr(getattr(module, "__spec__", None), "name", module_name)
    depth = spec_name.count(".") + 1 if path.name == "__init__.py" else spec_name.count(".")
    return path.parents[min(depth, len(path.parents) - 1)]


def list_syntax_nodes(source: str | bytes) -> list[ast.AST]:
    """Return all AST nodes of `source`, or none if it has a syntax error, which a task reports on import."""
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        return []


@lru_cache(maxsize=1024)  # Otherwise, parsing would dominate each round of an iterative job.
def _list_imports(source: bytes, package_parts: tuple[str, ...]) -> list[str]:
    module_names: list[str] = []
    for node in list_syntax_nodes(source):
        match node:
            case ast.Import(aliases):
                module_names += (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                parent_parts = package_parts[: len(package_parts) + 1 - level] if level else ()
                module_names += (".".join(filter(None, (*parent_parts, module, alias.name))) for alias in aliases)
            case ast.Call(ast.Attribute(attr="import_module") | ast.Name("import_module"), [ast.Constant(str(name))]):
                if all(part.isidentifier() for part in name.split(".")):
                    module_names.append(name)
    return module_names


@lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(file).is_relative_to, directories))


def read_file(path: Path) -> bytes:
    """Return the contents of `path`, or raise `UsageError`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
