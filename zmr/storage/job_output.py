"""Reads and verifies the output directory of a finished job."""

from collections.abc import Callable
from typing import BinaryIO

import msgspec
from isal.isal_zlib import crc32

from zmr.errors import UsageError
from zmr.report import OutputFile, Report
from zmr.storage.base import TEMPORARY_DIRECTORY, FileInfo, describe_user_and_host, get_parent
from zmr.storage.paths import get_store

SUCCESS_FILE = "_SUCCESS"
SKIPPED_FILE = "_skipped.jsonl"
_READ_BYTES = 1 << 20


def find_report(directory: str, name: str = SUCCESS_FILE) -> Report | None:
    """Return the report in `_SUCCESS`, or None if that file is missing or was not written by zmr."""
    try:
        report = msgspec.json.decode(get_store(directory).read_file(f"{directory}/{name}") or b"", type=Report)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None
    return report if all(is_safe_relative_name(file.name) for file in report.files) else None


def is_safe_relative_name(name: str) -> bool:
    """Return whether `name` is a path below an output directory and outside `_temporary`."""
    components = name.split("/")
    return not ("\0" in name or components[0] == TEMPORARY_DIRECTORY or {"", ".", ".."} & set(components))


def read_report(directory: str) -> Report:
    """Return the report of the finished output in `directory`, or raise a `UsageError` that says why there is none."""
    directory = directory.rstrip("/")
    store = get_store(directory)
    try:
        if report := find_report(directory):
            return report
        if store.get_file_info(f"{directory}/{TEMPORARY_DIRECTORY}"):
            raise make_incomplete_output_error(directory)
        if not store.get_file_info(directory):
            raise UsageError(f"{directory} does not exist")
    except PermissionError:
        raise UsageError(f"{describe_user_and_host()} has no permission to read {directory}") from None
    raise UsageError(f"{directory} is not a job's output directory: it has no {SUCCESS_FILE} written by zmr")


def make_incomplete_output_error(directory: str) -> UsageError:
    """Return the error for reading an output that has not been committed."""
    return UsageError(f"{directory} is the output of a job that has not finished: it has no {SUCCESS_FILE}")


def find_files(directory: str, names: list[str]) -> dict[str, FileInfo]:
    """Return the status of each existing file among the relative `names`, with one listing for each parent."""
    store = get_store(directory)
    listings = store.map_concurrently(store.list_directory, {get_parent(f"{directory}/{name}") for name in names})
    entries_by_path = {entry.path: entry for listing in listings for entry in listing}
    return {name: entry for name in names if (entry := entries_by_path.get(f"{directory}/{name}"))}


def list_verified_parts(directory: str, report: Report) -> list[FileInfo]:
    """Return the part files that `report` lists. Raise `UsageError` if one is missing or has another size."""
    parts_by_name = find_files(directory, [file.name for file in report.files])
    for file in report.files:
        part = parts_by_name.get(file.name)
        if not part or part.size != file.size:
            problem = f"has {part.size:,} bytes, not {file.size:,}" if part else "is missing"
            raise UsageError(f"the output in {directory} is corrupt: {file.name} {problem}")
    return list(parts_by_name.values())


def format_checksum(crc: int) -> str:
    """Return `crc` in the notation of `_SUCCESS`."""
    return f"crc32:{crc:08x}"


def compute_checksum(stream: BinaryIO, report_progress: Callable[[], None] = lambda: None) -> str:
    """Read `stream` to its end, close it, and return its checksum in the notation of `_SUCCESS`."""
    crc = 0
    with stream:
        while data := stream.read(_READ_BYTES):
            crc = crc32(data, crc)
            report_progress()
    return format_checksum(crc)


def verify_part(
    directory: str, part: FileInfo, file: OutputFile, report_progress: Callable[[], None] = lambda: None
) -> None:
    """Raise `UsageError` unless `part` has the checksum that `_SUCCESS` records in `file`."""
    checksum = compute_checksum(get_store(part.path).open_file(part.path, part.version), report_progress)
    if checksum != file.checksum:
        raise UsageError(
            f"the output in {directory} is corrupt: {file.name} has changed since the job wrote it "
            f"(its checksum is {checksum}, expected {file.checksum})"
        )
