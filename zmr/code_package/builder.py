"""Builds a job's `CodePackage`. A job file is parsed but never run, since its imports may exist only on workers."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from zmr.code_package.import_scanner import ImportScanner, find_import_root, read_file
from zmr.errors import UsageError
from zmr.graph.job import Job
from zmr.graph.pipeline import Pipeline
from zmr.model.jobs import CodePackage
from zmr.storage.local import format_version
from zmr.units import MB, format_size
from zmr.version import PYTHON_VERSION

MAX_CODE_BYTES = 500 * MB
MAX_PACKAGE_DATA_BYTES = 10 * MB


def package_code(job: str | Job | Pipeline, files: Iterable[str], typed_params: Mapping[str, Any]) -> CodePackage:
    """Package `job` (a `Job`, file path or module name), its imports, `files`, and the parameters that aren't text."""
    scanner = ImportScanner()
    entry_point = _scan_entry_point(job, scanner) if isinstance(job, str) else _pickle_value(job, scanner)
    if isinstance(job, str) and typed_params:
        entry_point |= _pickle_value(dict(typed_params), scanner)
    file_paths = _resolve_files(files)
    all_paths = scanner.module_paths | scanner.data_paths
    copied_paths = {name: path for name, path in scanner.module_paths.items() if not _is_large_data(path)}
    size_bytes = sum(path.stat().st_size for path in (*copied_paths.values(), *file_paths.values()))
    size_bytes += len(entry_point.get("pickled", b""))
    if size_bytes > MAX_CODE_BYTES:
        raise UsageError(
            f"the job's code and files total {format_size(size_bytes)}, which exceeds the limit of "
            f"{format_size(MAX_CODE_BYTES)}. Put large files on storage that the workers share"
        )
    return CodePackage(
        **entry_point,
        modules={name: read_file(path) for name, path in copied_paths.items()},
        linked_files={name: format_version(all_paths[name].stat()) for name in all_paths if name not in copied_paths},
        files={name: read_file(path) for name, path in file_paths.items()},
        executables=tuple(name for name, path in file_paths.items() if os.access(path, os.X_OK)),
        module_origins={name: str(path) for name, path in all_paths.items()},
        file_origins=tuple(map(str, file_paths.values())),
    )


def _is_large_data(path: Path) -> bool:
    return path.suffix not in (".py", ".so") and path.stat().st_size > MAX_PACKAGE_DATA_BYTES


def _scan_entry_point(job: str, scanner: ImportScanner) -> dict[str, Any]:
    """Add the file or module `job` to `scanner`, and return the `CodePackage` field that names it."""
    if os.path.isfile(job):
        path = Path(job).resolve()
        scanner.add_file(path.parent, path, is_source=True)
        return {"file": path.name}
    if all(part.isidentifier() for part in job.split(".")) and not job.endswith(".py"):
        scanner.add_module(Path.cwd(), job)
        return {"module": job}
    raise UsageError(f"the job file {job} does not exist")


def _pickle_value(value: object, scanner: ImportScanner) -> dict[str, Any]:
    """Add the modules that `value` imports to `scanner`, and return the `CodePackage` fields that hold its pickle."""
    from zmr.code_package import captured_variables, digests, module_state, pickling, process_state

    settings: list[pickling.DeferredCall] = []
    caches: list[pickling.DeferredCall] = []
    if isinstance(value, Job | Pipeline):
        settings, caches = module_state.collect_module_changes(value)
        settings += process_state.iter_process_settings()
        scanner.search_sys_path()
    pickler = pickling.JobPickler()
    try:
        pickled = pickler.pickle_value(pickling.prepend_calls(settings + caches, value))
    except Exception as error:
        raise UsageError(captured_variables.describe_pickling_error(value, error)) from error
    for importer, module_name in sorted(pickler.imports):
        if root := find_import_root(importer):
            scanner.add_module(root, module_name)
    digest = digests.compute_job_digest(pickling.prepend_calls(settings, value))
    return {"pickled": pickled, "pickled_digest": digest, "python_version": PYTHON_VERSION}


def _resolve_files(files: Iterable[str]) -> dict[str, Path]:
    """Return the absolute path of each --file, by base name."""
    paths: dict[str, Path] = {}
    for file in files:
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"--file {file} is not a file")
        if paths.setdefault(path.name, path) != path:
            raise UsageError(f"--file {paths[path.name]} and {path} would both be named {path.name}")
    return paths
