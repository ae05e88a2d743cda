"""Reads the records of `from_items` and `from_arrow`, which are part of the job's code."""

from collections.abc import Iterator

from zmr.formats.base import Block, Reader
from zmr.formats.blocks import ArrowBlock, ListBlock, RecordLocator
from zmr.graph.operators import ItemSource
from zmr.model.stages import FileContents, FileRange, StoredFile
from zmr.serialization.item_chunks import load_chunk
from zmr.task_context import current_task


class ItemReader(Reader):
    """Presents `source` as one `file` that is addressed like an intermediate."""

    def __init__(self, source: ItemSource) -> None:
        self._chunks, self._definitions = source.chunks, source.definitions
        record_count = sum(record_count for record_count, _ in source.chunks)
        size_bytes = max(1, record_count, sum(len(data) for _, data in source.chunks))
        self.file = StoredFile("the items", size_bytes, FileContents(record_count))

    def is_splittable(self, path: str) -> bool:
        """Return True."""
        return True

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield new copies of the records that `file_range` addresses."""
        records, first_index = file_range.to_record_range(self.file.contents.record_count), 0
        for record_count, data in self._chunks:
            start, end = max(0, records.start - first_index), min(record_count, records.stop - first_index)
            if start < end:
                current_task.read_fraction = (first_index + end - records.start) / len(records)
                chunk, locator = (
                    load_chunk(data, self._definitions)[start:end],
                    RecordLocator(self.file.path, first_index + start),
                )
                yield ListBlock(chunk, locator) if isinstance(chunk, list) else ArrowBlock(chunk, locator)
            first_index += record_count
