"""Writes a job's `CodePackage` to a worker's disk, and reads it back."""

import os
from pathlib import Path, PurePosixPath

import msgspec

from zmr.errors import UsageError
from zmr.model.jobs import CodePackage
from zmr.model.limits import DECODE_ERRORS


def extract_package(encoded_package: bytes, directory: Path) -> None:
    """Create `modules/` and `files/` in `directory`, and the file `code` with the package's other fields."""
    try:
        code = msgspec.msgpack.decode(encoded_package, type=CodePackage)
    except DECODE_ERRORS as error:
        raise UsageError(f"the job's code package is corrupt: {error}") from error
    if not all(code.module_origins.get(name) and "\0" not in code.module_origins[name] for name in code.linked_files):
        raise UsageError("the job's code package is corrupt: a linked file has no valid target")
    for subdirectory, contents in (("modules", code.modules), ("files", code.files)):
        (directory / subdirectory).mkdir(parents=True)
        for name, content in contents.items():
            path = _prepare_path(directory / subdirectory, name)
            path.write_bytes(content)
            path.chmod(0o700 if name in code.executables else 0o600)
    # All directories are created before any link, so that none is created through a link.
    for path, name in [(_prepare_path(directory / "modules", name), name) for name in code.linked_files]:
        path.symlink_to(code.module_origins[name])
    (directory / "code").write_bytes(msgspec.msgpack.encode(msgspec.structs.replace(code, modules={}, files={})))


def _prepare_path(directory: Path, name: str) -> Path:
    """Return `directory / name`, and create its parents. Reject a `name` that escapes `directory`."""
    parts = PurePosixPath(name).parts
    if not parts or os.path.isabs(name) or ".." in parts or "\0" in name:
        raise UsageError(f"the job's code package has a file named {name!r}, which is outside its directory")
    path = directory.joinpath(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def load_extracted_package(directory: Path) -> CodePackage:
    """Return the package that was extracted to `directory`, without the contents of its modules and files."""
    return msgspec.msgpack.decode((directory / "code").read_bytes(), type=CodePackage)


def list_import_roots(code: CodePackage) -> list[str]:
    """Return the directories from which the submitting machine imported the modules of `code`."""
    return list(dict.fromkeys(path.removesuffix(f"/{name}") or "/" for name, path in code.module_origins.items()))
