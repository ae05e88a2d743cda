"""Records the dependencies of the tasks that one process runs.

A process may cache what one task read for the next, so each task depends on all that its process has observed.
"""

import glob
import importlib.util
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from zmr.errors import UsageError, ZmrError
from zmr.fingerprint import exclusions, hooks
from zmr.fingerprint.dependencies import Dependency, DependencyType
from zmr.fingerprint.digests import ABSENT, STATUS_PREFIX, DependencyDigester, FileStatus, get_file_status
from zmr.fingerprint.hooks import CodeOrigin, classify_code, get_module_name
from zmr.graph.stage import StageSpec
from zmr.model.jobs import CodePackage, JobSpec
from zmr.storage import get_store, make_absolute
from zmr.units import MB

_FILE_CLOCK_TICK_NS = 10_000_000
_SUBPROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_HASH_BUDGET_BYTES = 1000 * MB
"""For each process. A job that reads the header of each of many large files must not have to hash them all."""
_NOT_OBSERVED = object()
_redundant_module_names: set[str] = set()


class DependencyRecorder:
    """Observes one job's code in this process."""

    def __init__(
        self, spec: JobSpec, code: CodePackage, job_directory: str, host: str, report_progress: Callable[[], None]
    ) -> None:
        self.digester = DependencyDigester(job_directory, spec.outputs, report_progress)
        self._spec, self._code, self._host = spec, code, host
        # Neither `zmr.evaluate` nor an action, whose first output is in the work directory, can be resumed.
        self._is_enabled = bool(code.file or code.module or code.pickled) and 0 not in spec.work_outputs
        self._is_enabled |= bool(spec.cache_directory)
        self._job_prefixes = (f"{job_directory}/", f"{os.path.realpath(job_directory)}/")
        self._packaged_names = {origin: name for name, origin in code.module_origins.items()}
        for prefix in self._job_prefixes:
            self._packaged_names |= {f"{prefix}modules/{name}": name for name in code.module_origins}
        self._job_packages = {code.module.partition(".")[0]}

        self._dependencies: list[Dependency] = []
        self._saved_counts: dict[int, int] = {}
        self._statuses: dict[tuple[DependencyType, str], FileStatus | None] = {}
        self._remaining_hash_bytes = _HASH_BUDGET_BYTES
        self._written_paths: set[str] = set()
        self._databases: dict[str, object] = {}
        self._variables: set[str | bytes] = set()
        self._has_listed_variables = False
        self._source_digests: dict[str, str] = {}
        self._unnamed_sources: set[str] = set()
        self._module_names = set(_redundant_module_names)
        self._packages: dict[str, str] = {}
        self._missing_modules: set[str] = set()
        self._subprocess_started_ns: int | None = None
        self._last_command = ""
        self._is_user_module: Callable[[str], bool] | None = None
        self._definitions: set[str] = set()

    def record_events(self) -> AbstractContextManager[None]:
        """Return a context in which the job's file accesses and environment reads are recorded."""
        if not self._is_enabled:
            return nullcontext()
        handlers: dict[str, hooks.Handler] = {
            "open": self._handle_open,
            "import": self._handle_import,
            **dict.fromkeys(("os.listdir", "os.scandir"), self._handle_listing),
            "glob.glob/2": self._handle_glob,
            "pathlib.Path.glob": self._handle_path_glob,
            "sqlite3.connect": self._handle_sqlite_connect,
            "os.mkdir": self._handle_mkdir,
            "os.remove": self._handle_remove,
            **dict.fromkeys(("os.rename", "os.link", "os.symlink"), self._handle_link),
            hooks.READ_VARIABLE: self._handle_variable,
            hooks.LIST_VARIABLES: self._handle_variable_listing,
        }
        if self._spec.cache_directory:
            handlers["pickle.find_class"] = self._handle_find_class
        return hooks.intercept_events(handlers | dict.fromkeys(_SUBPROCESS_EVENTS, self._handle_subprocess))

    def add_job_packages(self, stages: list[StageSpec]) -> None:
        """Count the packages that define the functions of `stages` as job code, even if they are installed."""
        modules = (getattr(value, "__module__", "") for stage in stages for value in stage.list_user_objects())
        self._job_packages.update(str(module).partition(".")[0] for module in modules)

    def observe_definitions(self, is_user_module: Callable[[str], bool]) -> None:
        """From now on, record the uses of the job's code that no function's references show. The cache needs them."""
        self._is_user_module = is_user_module

    def add_declared_dependencies(self, stages: list[StageSpec]) -> list[Dependency]:
        """Record and return the dependencies that apply without an observed access, since C code may read them."""
        first_index = len(self._dependencies)
        for name in self._code.module_origins:
            if not (name.endswith(".py") or name == self._code.file or name in self._code.linked_files):
                self._add_dependency(DependencyType.PACKAGED_FILE, f"modules/{name}")
        for origin in self._code.file_origins:
            self._add_dependency(DependencyType.PACKAGED_FILE, f"files/{os.path.basename(origin)}")
        for name in sorted({"TZ", *self._spec.env} - {"TMPDIR"}):
            if not exclusions.is_credential_variable(name):
                self._add_dependency(DependencyType.VARIABLE, name)
        for path in self._spec.parameter_paths:
            with suppress(ZmrError, OSError):  # The value may only look like a path.
                if not exclusions.is_excluded_path(path) and get_store(path).stat_file(path):
                    self._add_dependency(DependencyType.FILE, path)
        job_paths = (make_absolute(path) for stage in stages for path in stage.declared_paths)
        for path in (*self._spec.depends_on, *job_paths):
            if not get_store(path).get_file_info(path):
                message = f"depends_on names {path}, which does not exist on {self._host}"
                raise UsageError(f"{message}. In a job file, use an absolute path")
            if not path.startswith(self._job_prefixes):
                self._add_dependency(DependencyType.DECLARED, path)
        return self._dependencies[first_index:]

    def list_dependencies(self) -> list[Dependency]:
        """Return all that this process has observed. The list is this recorder's own, and only grows."""
        self._add_loaded_modules()
        for path, status in list(self._databases.items()):
            if status != _get_database_status(path):
                self._add_written_path(path)
        return self._dependencies

    def save_new_dependencies(self, stage_index: int, save: Callable[[int, list[Dependency]], None]) -> None:
        """Call `save` with the dependencies that this process has not yet saved for `stage_index`, if any."""
        if not self._is_enabled:
            return
        saved_count = self._saved_counts.get(stage_index, 0)
        if new_dependencies := self.list_dependencies()[saved_count:]:
            save(stage_index, sorted(set(new_dependencies)))
            self._saved_counts[stage_index] = saved_count + len(new_dependencies)

    def _is_job_access(self, frame: FrameType | None) -> bool:
        return hooks.is_job_file_access(frame, self._job_packages)

    def _handle_open(self, frame: FrameType | None, path: Any, _mode: object, flags: int) -> None:
        caller, access_mode = get_module_name(frame) if frame else "", flags & os.O_ACCMODE
        # `tokenize` reads the source lines of a traceback or a warning.
        if isinstance(path, int) or (caller == "tokenize" and os.fsdecode(path).endswith(".py")):
            return
        if caller.endswith(("importlib._bootstrap_external", "_frozen_importlib_external")):
            if access_mode == os.O_RDONLY:
                self._handle_loader_read(os.path.abspath(os.fsdecode(path)))
        elif caller == "zipimport" or self._is_job_access(frame):
            if access_mode == os.O_RDONLY:
                self._add_read_path(DependencyType.FILE, _to_absolute_path(path))
            elif access_mode == os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL):
                self._add_database(_to_absolute_path(path), may_create=bool(flags & os.O_CREAT))
            else:
                self._add_written_path(_to_absolute_path(path))

    def _handle_loader_read(self, path: str) -> None:
        if classify_code(path) is not CodeOrigin.JOB:
            return
        if not path.endswith((".py", ".pyc")) and self._packaged_names.get(path) != self._code.file:
            self._add_read_path(DependencyType.FILE, path)  # From pkgutil.get_data.
            return
        with suppress(ValueError):
            path = importlib.util.source_from_cache(path)
        self._add_source(path)

    def _handle_import(self, frame: FrameType | None, name: str, *_: object) -> None:
        # An optional import that fails is a dependency on the absence of the module.
        while frame and get_module_name(frame).startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        is_known = name in sys.stdlib_module_names or name in sys.modules or name in self._module_names
        if frame and "." not in name and not is_known and classify_code(frame.f_code.co_filename) is CodeOrigin.JOB:
            self._missing_modules.add(name)

    def _handle_find_class(self, _frame: FrameType | None, module: str, name: str) -> None:
        if self._is_user_module and module in sys.modules and self._is_user_module(module):
            self._add_definition(f"{module}:{name}")

    def _add_definition(self, name: str = "") -> None:
        if self._is_user_module and name not in self._definitions:
            self._definitions.add(name)
            self._dependencies.append(Dependency(DependencyType.DEFINITION, os.fsencode(name)))

    def _handle_listing(self, frame: FrameType | None, path: Any) -> None:
        # A glob is recorded as its pattern, so that other files in the directory do not count.
        if not isinstance(path, int) and frame and get_module_name(frame) != "glob" and self._is_job_access(frame):
            self._add_read_path(DependencyType.DIRECTORY, _to_absolute_path(path or "."))

    def _handle_glob(self, frame: FrameType | None, pattern: Any, _recursive: bool, root: Any, *_: object) -> None:
        self._handle_path_glob(frame, root or ".", pattern)

    def _handle_path_glob(self, frame: FrameType | None, root: Any, pattern: Any) -> None:
        if self._is_job_access(frame):
            pattern = os.path.join(glob.escape(_to_absolute_path(root)), os.fsdecode(pattern))
            self._add_read_path(DependencyType.GLOB, pattern)

    def _handle_sqlite_connect(self, frame: FrameType | None, database: Any) -> None:
        path, query = os.fsdecode(database), ""
        if path.startswith("file:"):
            path, query = unquote(urlsplit(path).path), urlsplit(path).query
        if path in ("", ":memory:") or not self._is_job_access(frame):
            return
        if "mode=ro" in query:
            self._add_read_path(DependencyType.DATABASE, _to_absolute_path(path))
        else:
            self._add_database(_to_absolute_path(path), may_create=True)

    def _handle_mkdir(self, frame: FrameType | None, path: Any, *_: object) -> None:
        if self._is_job_access(frame) and not os.path.lexists(path):
            self._add_written_path(_to_absolute_path(path))

    def _handle_remove(self, frame: FrameType | None, path: Any, *_: object) -> None:
        if self._is_job_access(frame) and os.path.isfile(path):
            self._add_written_path(_to_absolute_path(path))

    def _handle_link(self, frame: FrameType | None, _source: Any, target: Any, *_: object) -> None:
        if self._is_job_access(frame):
            self._add_written_path(_to_absolute_path(target))

    def _handle_subprocess(self, frame: FrameType | None, *arguments: object) -> None:
        if not self._is_job_access(frame):
            return
        self._add_definition()
        if self._subprocess_started_ns is None:
            for path, name in self._packaged_names.items():  # The imports of a subprocess are not observed.
                if name.endswith(".py") and path.startswith(self._job_prefixes[0]):
                    self._add_source(path)
        self._subprocess_started_ns = time.time_ns() - _FILE_CLOCK_TICK_NS
        self._last_command = str(arguments[:2])

    def _handle_variable(self, name: str | bytes) -> None:
        if name not in self._variables and hooks.is_job_variable_access(sys._getframe(2), self._job_packages):
            self._variables.add(name)
            if not exclusions.is_excluded_variable(os.fsdecode(name)):
                self._add_dependency(DependencyType.VARIABLE, os.fsdecode(name))

    def _handle_variable_listing(self) -> None:
        if not self._has_listed_variables and hooks.is_job_variable_access(sys._getframe(2), self._job_packages):
            self._has_listed_variables = True
            self._add_dependency(DependencyType.VARIABLE_NAMES, "")

    def _add_read_path(self, dependency_type: DependencyType, path: str) -> None:
        if path in self._written_paths:
            return
        if path.startswith(self._job_prefixes):
            name = self._packaged_names.get(os.path.normpath(path), "")
            if name not in self._code.linked_files:
                if name.endswith(".py"):
                    self._add_source(os.path.normpath(path))
                    self._add_definition()
                return
            path = self._code.module_origins[name]
        # One stat for each access detects a file that changes between two accesses.
        status = get_file_status(path)
        if self._statuses.get((dependency_type, path), _NOT_OBSERVED) == status:
            return
        self._statuses[dependency_type, path] = status
        if exclusions.is_excluded_path(path) or self.digester.is_output_path(path):
            return
        if status and dependency_type is DependencyType.FILE:
            size_bytes, _, changed_ns, mode = status
            if not stat.S_ISREG(mode):
                return
            if self._is_subprocess_output(path, changed_ns):
                self._add_written_path(path)
                return
            if size_bytes > self._remaining_hash_bytes:
                self._add_dependency(dependency_type, path, by_status=True)
                return
            self._remaining_hash_bytes -= size_bytes
        self._add_dependency(dependency_type, path)

    def _is_subprocess_output(self, path: str, changed_ns: int) -> bool:
        """The writes of a subprocess are not observed, so use its command line and the file's change time."""
        started_ns = self._subprocess_started_ns
        return started_ns is not None and changed_ns >= started_ns and os.path.basename(path) in self._last_command

    def _add_database(self, path: str, *, may_create: bool) -> None:
        """Record a file that is open for update. It counts as written if it then changes while a task runs."""
        if path in self._databases:
            return
        if may_create and not os.path.exists(path):
            self._add_written_path(path)
        else:
            self._databases[path] = _get_database_status(path)
            self._add_read_path(DependencyType.DATABASE, path)

    def _add_written_path(self, path: str) -> None:
        if path not in self._written_paths and not path.startswith(self._job_prefixes):
            self._written_paths.add(path)
            self._dependencies.append(Dependency(DependencyType.WRITTEN, os.fsencode(os.path.normpath(path))))

    def _add_source(self, path: str) -> None:
        """Digest a module when it is loaded: by the end of the task, the file may have been edited."""
        if path not in self._source_digests:
            self._source_digests[path] = self.digester.digest_source(path)
            self._unnamed_sources.add(path)

    def _add_loaded_modules(self) -> None:
        for name in sys.modules.keys() - self._module_names:
            self._module_names.add(name)
            if (path := _find_module_path(name)) and name not in ("__main__", "__mp_main__"):
                self._add_module(name, path)
        for path in list(self._unnamed_sources):  # Run without an entry in sys.modules.
            self._add_module_source(self._packaged_names.get(path, path), path)
        for name in self._missing_modules - self._module_names:
            location = os.fsencode(f"{os.devnull}/{name}")
            dependency = Dependency(DependencyType.MODULE, os.fsencode(name), ABSENT, location)
            if self.digester.compute_digest(dependency) == ABSENT:
                self._dependencies.append(dependency)
        self._missing_modules.clear()

    def _add_module(self, name: str, path: str) -> None:
        if site_directory := exclusions.find_site_directory(path):
            package = path.removeprefix(site_directory).partition("/")[0].partition(".")[0]
            # Names with an underscore are the start-up hooks of installers, and the extensions of other packages.
            if package.startswith("_") or (package == "zmr" and classify_code(path) is not CodeOrigin.JOB):
                return
            if package not in self._packages:
                self._packages[package] = version = self.digester.find_package_version(package, path)
                if version:
                    self._dependencies.append(Dependency(DependencyType.PACKAGE, os.fsencode(package), version))
            if self._packages[package]:
                return
        elif classify_code(path) is not CodeOrigin.JOB:
            return
        self._add_module_source(name, os.path.abspath(path))

    def _add_module_source(self, name: str, path: str) -> None:
        self._add_source(path)
        self._unnamed_sources.discard(path)
        digest, location = self._source_digests[path], os.fsencode(self._packaged_names.get(path, path))
        self._dependencies.append(Dependency(DependencyType.MODULE, os.fsencode(name), digest, location))

    def _add_dependency(self, dependency_type: DependencyType, name: str, *, by_status: bool = False) -> None:
        request = Dependency(dependency_type, os.fsencode(name), STATUS_PREFIX if by_status else "")
        digest = self.digester.compute_digest(request)
        host = self._host if digest.startswith(STATUS_PREFIX) else ""
        self._dependencies.append(Dependency(dependency_type, os.fsencode(name), digest, host=host))


def index_preloaded_modules() -> None:
    """Find the loaded modules that add no dependency, so that the processes forked from this one need not visit them.

    They are the standard library, the engine, and each submodule of a package whose version is recorded.
    """
    digester = DependencyDigester(os.devnull, (), lambda: None)

    @cache
    def has_version(package: str) -> bool:
        return bool(digester.find_package_version(package, _find_module_path(package)))

    for name in list(sys.modules):
        path, package = _find_module_path(name), name.partition(".")[0]
        origin = classify_code(path) if path else CodeOrigin.STANDARD_LIBRARY
        if origin is not CodeOrigin.JOB and (
            origin is not CodeOrigin.LIBRARY or (name != package and has_version(package))
        ):
            _redundant_module_names.add(name)


def _find_module_path(name: str) -> str:
    """Return the file of the loaded module `name`, or "" if it has none."""
    module = sys.modules.get(name)
    # Attribute access would load a lazy module.
    attributes = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
    path = attributes.get("__file__")
    return path if isinstance(path, str) else ""


def _to_absolute_path(path: Any) -> str:
    decoded_path = os.fsdecode(path)
    try:
        return decoded_path if decoded_path.startswith("/") else os.path.abspath(decoded_path)
    except OSError:  # The working directory was removed.
        return os.devnull


def _get_database_status(path: str) -> object:
    status, log_status = get_file_status(path), get_file_status(f"{path}-wal")
    return status and status[:2], log_status[0] if log_status else 0
