"""Completes the file ranges that were planned from an estimated size."""

from msgspec.structs import replace

from zmr.model.stages import FileRange
from zmr.storage.base import FileInfo
from zmr.storage.paths import get_store


def resolve_file_range(file_range: FileRange) -> FileRange:
    """Return `file_range` with the file's actual size and version. A range that ends the file still does."""
    planned_file = FileInfo(file_range.path, file_range.file_size, file_range.version)
    file = get_store(file_range.path).resolve_file(planned_file)
    if file == planned_file:
        return file_range
    end = file.size if file_range.end == file_range.file_size else min(file_range.end, file.size)
    return replace(file_range, start=min(file_range.start, end), end=end, file_size=file.size, version=file.version)
