"""Dependencies as plain data: merging, comparison, and the encrypted form that `_SUCCESS` stores."""

import base64
import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum
from pathlib import PurePosixPath

import msgspec

from zmr.logs import escape_unprintable

_MAX_LISTED_CHANGES = 5


class DependencyType(StrEnum):
    """How the digest of a dependency is computed. Each value is the text that error messages use."""

    MODULE = "the module"
    PACKAGE = "the installed package"
    FILE = "the file"
    PACKAGED_FILE = "the shipped file"
    DATABASE = "the database"
    DIRECTORY = "the listing of directory"
    GLOB = "the list of files that match"
    VARIABLE = "the environment variable"
    VARIABLE_NAMES = "the set of environment variables"
    DECLARED = "the depends_on path"
    DEFINITION = "the job's code"
    """Only for the cache: a class that a task unpickled, or without a name, any of the job's code."""
    WRITTEN = "the written path"
    """Not a dependency: it cancels those on a path that the job wrote, and on the paths below it."""


class Dependency(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """One observation of something that a task used. Names are bytes, since paths need not be UTF-8."""

    type: DependencyType
    name: bytes
    digest: str = ""
    location: bytes = b""
    """A module's file. It is relative to the job's code directory if the module is in the code package."""
    host: str = ""
    """Set if `digest` is valid only on this host."""

    def __str__(self) -> str:
        return escape_unprintable(f"{self.type} {os.fsdecode(self.name)}".rstrip())


_PATH_TYPES = (DependencyType.FILE, DependencyType.DATABASE, DependencyType.DIRECTORY, DependencyType.GLOB)
_WORKER_TYPES = (DependencyType.VARIABLE, DependencyType.VARIABLE_NAMES, DependencyType.PACKAGE)
"""These are part of a worker's configuration, so they may differ between workers without having changed."""


def merge_dependencies(observations: Iterable[Dependency]) -> list[Dependency]:
    """Return the distinct observations in sorted order, without those of paths that the job itself wrote."""
    distinct_entries = set(observations)
    written_paths = {_parse_path(entry.name) for entry in distinct_entries if entry.type is DependencyType.WRITTEN}
    modified_directories = {path.parent for path in written_paths}

    def is_written(dependency: Dependency) -> bool:
        if dependency.type is DependencyType.MODULE:
            return _parse_path(dependency.location) in written_paths
        if dependency.type not in _PATH_TYPES:
            return dependency.type is DependencyType.WRITTEN
        path = _parse_path(dependency.name)
        if dependency.type is DependencyType.DIRECTORY and path in modified_directories:
            return True
        if dependency.type is DependencyType.GLOB and any(candidate.full_match(path) for candidate in written_paths):
            return True
        return path in written_paths or not written_paths.isdisjoint(path.parents)

    return sorted(entry for entry in distinct_entries if not (written_paths and is_written(entry)))


def find_conflicts(dependencies: Iterable[Dependency]) -> list[Dependency]:
    """Return the files and modules that tasks saw with more than one content."""
    return [conflict for conflict in _iter_conflicts(dependencies) if conflict.type not in _WORKER_TYPES]


def find_worker_differences(dependencies: Iterable[Dependency]) -> list[Dependency]:
    """Return the variables and installed packages that were not the same for all tasks."""
    return [conflict for conflict in _iter_conflicts(dependencies) if conflict.type in _WORKER_TYPES]


def find_changes(dependencies: Collection[Dependency], compute_digest: Callable[[Dependency], str]) -> list[Dependency]:
    """Return the dependencies that changed during their run, or that no task saw as they are now."""
    changes = find_conflicts(dependencies)
    groups = _group_observations(dependencies)
    changes += [group[0] for group in groups if compute_digest(group[0]) not in {entry.digest for entry in group}]
    return list({(change.type, change.name): change for change in changes}.values())


def find_unverified(dependencies: Collection[Dependency]) -> list[Dependency]:
    """Return the observations that `find_conflicts` cannot check, and that must be compared with the present state.

    No task observes a `depends_on` path, and a digest of a file's status cannot be compared with one of its content.
    """
    names_with_status = {entry.name for entry in dependencies if entry.host}
    mixed_names = names_with_status.intersection(entry.name for entry in dependencies if not entry.host)
    return [entry for entry in dependencies if entry.type is DependencyType.DECLARED or entry.name in mixed_names]


def format_dependencies(dependencies: list[Dependency]) -> str:
    """Name up to `_MAX_LISTED_CHANGES` of `dependencies`, for a message."""
    text = ", ".join(map(str, dependencies[:_MAX_LISTED_CHANGES]))
    omitted_count = len(dependencies) - _MAX_LISTED_CHANGES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def encrypt_dependencies(dependencies: list[Dependency], key: bytes, job_id: str) -> str:
    """Encode `dependencies` for `_SUCCESS`.

    A path may contain a record's key, and a plain digest would confirm a guess at a variable's value.
    """
    compressed = zlib.compress(msgspec.msgpack.encode(dependencies))
    return base64.b64encode(_apply_keystream(compressed, key, job_id)).decode()


def decrypt_dependencies(text: str, key: bytes, job_id: str) -> list[Dependency] | None:
    """Invert `encrypt_dependencies`. Return None if `text` is corrupt."""
    try:
        encoded = zlib.decompress(_apply_keystream(base64.b64decode(text), key, job_id))
        return msgspec.msgpack.decode(encoded, type=list[Dependency])
    except ValueError, zlib.error, msgspec.DecodeError:
        return None


def _apply_keystream(data: bytes, key: bytes, job_id: str) -> bytes:
    # The standard library has no cipher. SHAKE-256 of a key and a nonce, the job's id, is a stream cipher.
    keystream = hashlib.shake_256(key + job_id.encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(keystream)).to_bytes(len(data))


def _group_observations(dependencies: Iterable[Dependency]) -> Iterable[list[Dependency]]:
    groups: defaultdict[tuple[DependencyType, bytes, bool], list[Dependency]] = defaultdict(list)
    for dependency in dependencies:
        groups[dependency.type, dependency.name, bool(dependency.host)].append(dependency)
    return groups.values()


def _iter_conflicts(dependencies: Iterable[Dependency]) -> Iterator[Dependency]:
    """Yield one observation of each dependency that has several digests on one host."""
    for group in _group_observations(dependencies):
        if len({(member.host, member.digest) for member in group}) > len({member.host for member in group}):
            yield group[0]


def _parse_path(name: bytes) -> PurePosixPath:
    return PurePosixPath(os.fsdecode(name))
