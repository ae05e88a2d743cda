"""Reads the output of a completed job, for `zmr.read` and `zmr cat`."""

import os
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from zmr.errors import UsageError
from zmr.model.stages import FileRange
from zmr.report import Report
from zmr.storage import list_verified_parts, make_absolute, read_report
from zmr.storage.job_output import find_report, verify_part


def read(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield the records of a completed job's output directory or of one partition of it, in part file order."""
    return open_output(path)[1]


def open_output(path: str | os.PathLike[str]) -> tuple[Report, Iterator[Any]]:
    """Return the report in the output directory `path`, and an iterator over the output records."""
    directory = make_absolute(os.fspath(path)).rstrip("/")
    output_directory = _find_output_directory(directory)
    report = read_report(output_directory)
    files = [file for file in report.files if f"{output_directory}/{file.name}".startswith(f"{directory}/")]
    if not files and directory != output_directory:
        raise UsageError(f"{directory} does not exist, or is not a partition of the output {output_directory}")
    return report, _iter_records(output_directory, replace(report, files=files), directory)


def _find_output_directory(directory: str) -> str:
    """Return the output that has `directory` as a `column=value` partition, or else `directory` itself."""
    ancestor = directory
    while "=" in ancestor.rpartition("/")[2] and not find_report(ancestor):
        ancestor = ancestor.rpartition("/")[0]
    return ancestor if ancestor == directory or find_report(ancestor) else directory


def _iter_records(output_directory: str, report: Report, input_root: str) -> Iterator[Any]:
    from zmr.formats import get_output_reader

    reader = get_output_reader(report)
    for part, file in zip(list_verified_parts(output_directory, report), report.files, strict=True):
        verify_part(output_directory, part, file)
        for block in reader.read_blocks(FileRange(part.path, 0, part.size, part.size, part.version, input_root)):
            for index, error in block.decode_errors.items():
                raise UsageError(f"{block.describe_location(index)}: {error}") from error
            yield from block.to_records()
