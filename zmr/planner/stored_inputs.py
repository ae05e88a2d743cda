"""Measures and splits the inputs whose record counts are known: intermediates and items."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from zmr.formats.base import Reader
from zmr.model.stages import FileContents, FileRange, Split, StoredFile
from zmr.model.tasks import StageSummary
from zmr.serialization.pickles import make_serializer

_SAMPLED_RECORD_COUNT = 16


def list_stage_files(summary: StageSummary) -> list[StoredFile]:
    """Return the intermediate files that the stage of `summary` wrote."""
    return [
        StoredFile(staged.token, staged.file.size, msgspec.msgpack.decode(staged.file_metadata, type=FileContents))
        for staged in summary.files
    ]


class StoredInput:
    """The first `max_records` records of `files`, or all of them."""

    def __init__(self, files: Sequence[StoredFile], max_records: int | None = None) -> None:
        self.files = files
        self._first_indexes = [0, *accumulate(file.contents.record_count for file in files)]
        total_count = self._first_indexes[-1]
        self.record_count = total_count if max_records is None else min(max_records, total_count)
        self.size_bytes = sum(file.size_bytes for file in files) * self.record_count // max(1, total_count)

    def split_equally(self, split_count: int, input_index: int) -> list[Split]:
        """Return `split_count` splits whose record counts differ by at most one."""
        boundaries = [self.record_count * index // max(1, split_count) for index in range(split_count + 1)]
        return [self._make_split(start, end, input_index) for start, end in pairwise(boundaries)]

    def split_by_file(self, input_index: int) -> list[Split]:
        """Return one split for each file."""
        return [self._make_split(start, end, input_index) for start, end in pairwise(self._first_indexes)]

    def set_first_indexes(self, splits: Sequence[Split]) -> list[Split]:
        """Return the consecutive byte ranges `splits`, each with the index of its first record."""
        counts_by_path = {file.path: file.contents.record_count for file in self.files}
        indexed_splits, first_index = [], 0
        for split in splits:
            indexed_splits.append(msgspec.structs.replace(split, first_record_index=first_index))
            first_index += sum(len(item.to_record_range(counts_by_path[item.path])) for item in split.ranges)
        return indexed_splits

    def estimate_size(self, reader: Reader) -> int:
        """Return a size in bytes that depends only on the records. That of the files also depends on the splits."""
        sample_count = min(_SAMPLED_RECORD_COUNT, self.record_count)
        serialize, sample_bytes = make_serializer(), 0
        for sample_index in range(sample_count):
            index = self.record_count * (2 * sample_index + 1) // (2 * sample_count)
            (file_range,) = self._list_ranges(index, index + 1)
            sample_bytes += sum(len(serialize(block.to_records()[0])) for block in reader.read_blocks(file_range))
        return math.ceil(sample_bytes * self.record_count / max(1, sample_count))

    def _make_split(self, start: int, end: int, input_index: int) -> Split:
        return Split(self._list_ranges(start, end), input_index, first_record_index=start)

    def _list_ranges(self, start: int, end: int) -> tuple[FileRange, ...]:
        ranges = []
        while start < end:
            file_index = bisect_right(self._first_indexes, start) - 1
            first_index, end_index = self._first_indexes[file_index : file_index + 2]
            ranges.append(self.files[file_index].make_range(start - first_index, min(end, end_index) - first_index))
            start = end_index
        return tuple(ranges)
