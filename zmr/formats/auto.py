"""The default reader, which selects a format for each file."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from zmr.formats.base import Block, Reader
from zmr.formats.output_metadata import read_output_metadata
from zmr.model.stages import FileRange


class AutoReader(Reader):
    """Reads a part of a zmr job's output in the format that `_SUCCESS` names, and any other file with `default`."""

    def __init__(self, default: Reader, find_output_reader: Callable[[str, dict[str, Any]], Reader | None]) -> None:
        self._default, self._find_output_reader = default, find_output_reader

    @property
    def unpacks_archives(self) -> bool:
        """False, since the selected reader does that."""
        return False

    def is_splittable(self, path: str) -> bool:
        """Judge by the name alone, since finding `_SUCCESS` would cost the planner a request for each file."""
        return self._default.is_splittable(path)

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records that start in `file_range`."""
        if not file_range.checksum:  # No `_SUCCESS` lists the file.
            return self._default.read_blocks(file_range, arrow=arrow)
        metadata = read_output_metadata(file_range.path)
        reader = self._find_output_reader(metadata.format, metadata.format_options) or self._default
        if not reader.is_splittable(file_range.path):  # The first range stands for the entire file.
            if file_range.start:
                return iter(())
            file_range = replace(file_range, end=file_range.file_size)
        return reader.read_blocks(file_range, arrow=arrow)
