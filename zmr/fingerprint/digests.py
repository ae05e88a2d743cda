"""Computes the current digest of a dependency. Tasks record with these functions, and `--resume` compares with them."""

import ast
import glob
import hashlib
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from zmr.fingerprint.dependencies import Dependency, DependencyType
from zmr.fingerprint.exclusions import find_site_directory, is_excluded_variable
from zmr.storage import get_store
from zmr.units import MB

ABSENT = "absent"
STATUS_PREFIX = "status:"
"""Starts the digest of a file that was not hashed. Copies of that file on two hosts have different digests."""
MAX_HASHED_BYTES = 256 * MB
_MIN_CACHED_FILE_BYTES = 1 * MB
_MIN_CACHED_SOURCE_BYTES = 2000

type FileStatus = tuple[int, int, int, int]


def get_file_status(path: str) -> FileStatus | None:
    """Return the size, modification time, change time and mode of `path`, or None if it does not exist."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode


class DependencyDigester:
    """Computes digests for one job in one process."""

    def __init__(self, job_directory: str, outputs: Iterable[str], report_progress: Callable[[], None]) -> None:
        """Create it before the job is loaded: variables are digested as inherited, not as the job's code sets them."""
        self._job_directory = job_directory
        self._output_directories = {output.rstrip("/") for output in outputs if output}
        self._output_prefixes = tuple(f"{directory}/" for directory in self._output_directories)
        self._report_progress = report_progress
        self._environment = dict(os.environ)
        self._distributions: dict[str, list[str]] = {}

    def is_output_path(self, path: str) -> bool:
        """Return whether `path` is one of the job's output directories or inside one, and so not a dependency."""
        return f"{path}/".startswith(self._output_prefixes)

    def list_changed_variables(self) -> list[str]:
        """Return the names of the variables that the job's code has set or deleted."""
        return sorted({name for name, _ in self._environment.items() ^ os.environ.items()})

    def compute_digest(self, dependency: Dependency) -> str:
        """Return the digest that `dependency` has now."""
        name = os.fsdecode(dependency.name)
        match dependency.type:
            case DependencyType.MODULE:
                return self.digest_source(self._locate_module(name, os.fsdecode(dependency.location)))
            case DependencyType.PACKAGE:
                return self.find_package_version(name, _find_module_file(name) or "") or ABSENT
            case DependencyType.PACKAGED_FILE:
                return self._digest_file(f"{self._job_directory}/{name}", max_hashed_bytes=sys.maxsize)
            case DependencyType.DATABASE:
                log_status = get_file_status(f"{name}-wal")  # SQLite's readers create an empty write-ahead log.
                log_digest = self._digest_file(f"{name}-wal") if log_status and log_status[0] else ""
                return self._digest_file(name) + log_digest
            case DependencyType.DIRECTORY:
                return self._digest_listing(name)
            case DependencyType.GLOB:
                return self._digest_paths(glob.glob(name, recursive=True, include_hidden=True))
            case DependencyType.VARIABLE:
                return _digest_value(self._environment.get(name))
            case DependencyType.VARIABLE_NAMES:
                return _digest_value(sorted(key for key in self._environment if not is_excluded_variable(key)))
            case DependencyType.FILE if dependency.digest.startswith(STATUS_PREFIX):
                return self._digest_file(name, max_hashed_bytes=-1)
            case DependencyType.FILE if "://" not in name:
                return self._digest_file(name)
            case DependencyType.FILE | DependencyType.DECLARED:
                return self._digest_tree(name)
        return ""

    def digest_source(self, path: str) -> str:
        """Return a digest of the syntax tree of a module, which has no comments and no formatting."""
        try:
            source = Path(path).read_bytes()
        except OSError:
            return ABSENT
        content_digest = hashlib.sha256(source).hexdigest()

        def digest_syntax_tree() -> str:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return _digest_value(ast.dump(ast.parse(source)))
            except SyntaxError, ValueError, RecursionError:  # An extension module, for example.
                return content_digest

        if len(source) < _MIN_CACHED_SOURCE_BYTES:
            return digest_syntax_tree()
        return self._get_cached_digest(content_digest, digest_syntax_tree)

    def find_package_version(self, package: str, path: str) -> str:
        """Return the names and versions of the distributions that installed `package` at `path`, or "" if none did."""
        site_directory = find_site_directory(path)
        if not site_directory:
            return ""
        if site_directory not in self._distributions:
            names = sorted(os.listdir(site_directory))
            self._distributions[site_directory] = [name for name in names if name.endswith((".dist-info", ".egg-info"))]
        # Directory names contain the versions. importlib.metadata would add tens of milliseconds to each task process.
        distributions = self._distributions[site_directory]
        matches = [name for name in distributions if name.lower().startswith(f"{package.lower()}-")]
        return " ".join(matches or (name for name in distributions if _has_package(site_directory + name, package)))

    def _locate_module(self, name: str, location: str) -> str:
        if not os.path.isabs(location):
            return f"{self._job_directory}/modules/{location}"
        # By name first, since PYTHONPATH may now resolve to another file. A task may also have extended sys.path.
        return (name != location and _find_module_file(name)) or location

    def _digest_file(self, path: str, max_hashed_bytes: int = MAX_HASHED_BYTES) -> str:
        status = get_file_status(path)
        if not status:
            return ABSENT
        size_bytes, _, _, mode = status
        if not stat.S_ISREG(mode):
            return "not a regular file"
        if size_bytes > max_hashed_bytes:
            return STATUS_PREFIX + _digest_value(status)
        is_small = size_bytes < _MIN_CACHED_FILE_BYTES

        def digest_content() -> str:
            self._report_progress()
            with open(path, "rb", buffering=0) as file:
                return (hashlib.sha256(file.read()) if is_small else hashlib.file_digest(file, "sha256")).hexdigest()

        try:
            if is_small:
                return digest_content()
            return self._get_cached_digest(_digest_value((path, status)), digest_content)
        except OSError:
            return "unreadable"

    def _digest_listing(self, directory: str) -> str:
        try:
            return self._digest_paths(os.path.join(directory, name) for name in os.listdir(directory))
        except OSError:
            return ABSENT

    def _digest_paths(self, paths: Iterable[str]) -> str:
        return _digest_value(sorted(path for path in paths if not self.is_output_path(path)))

    def _digest_tree(self, path: str) -> str:
        store = get_store(path)
        root = store.get_file_info(path)
        if not root:
            return ABSENT
        digests, pending_entries, visited_paths = [], [root], set(self._output_directories)
        while pending_entries:
            entry = pending_entries.pop()
            self._report_progress()
            if entry.file_type != "directory":
                digest = entry.version if "://" in path else self._digest_file(entry.path)
                digests.append((entry.path.removeprefix(path), digest))
            elif entry.name != "__pycache__" and (real_path := store.resolve_links(entry.path)) not in visited_paths:
                visited_paths.add(real_path)
                pending_entries += sorted(store.list_directory(entry.path))
        return _digest_value(digests)

    def _get_cached_digest(self, cache_key: str, compute_digest: Callable[[], str]) -> str:
        """Share a costly digest between the job's processes on this worker. A symbolic link is written atomically."""
        cache_path = f"{self._job_directory}/digest-{cache_key}"
        with suppress(OSError):
            return os.readlink(cache_path)
        digest = compute_digest()
        with suppress(OSError):
            os.symlink(digest, cache_path)
        return digest


def _digest_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _has_package(metadata_directory: str, package: str) -> bool:
    try:
        installed_files = b"\n" + Path(metadata_directory, "RECORD").read_bytes()
    except OSError:
        return False
    return any(os.fsencode(f"\n{package}{separator}") in installed_files for separator in "/.")


def _find_module_file(name: str) -> str | None:
    """Return the file or namespace directory that `import name` would load, without running any module."""
    search_path = module_file = None
    parts = name.split(".")
    for part_count in range(1, len(parts) + 1):
        try:
            specs = (finder.find_spec(".".join(parts[:part_count]), search_path) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        except KeyError:  # A nested namespace package needs its parent in sys.modules.
            return None
        if not spec:
            return None
        search_path = list(spec.submodule_search_locations or ())
        module_file = spec.origin or next(iter(search_path), None)
    return module_file
