"""Finds pairs by the hash of their key, in intermediate files that are in `KeyOrder.HASHED`."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from zmr.formats.intermediate.blocks import PairBlock
from zmr.formats.intermediate.format import Frame, open_stored_file, read_frame, read_index
from zmr.model.stages import FileContents, StoredFile
from zmr.shuffle.arrow_buffers import NumpyArray
from zmr.shuffle.pair_batch import PairBatch

type FileFrame = tuple[StoredFile, Frame]

_CACHED_INDEX_COUNT = 16
_CACHED_FRAME_COUNT = 2


class KeyIndex:
    """Random access to the frames of `files`, which hold pairs."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._files = [file for file in files if file.contents.record_count]
        self._file_bounds = get_hash_bounds([file.contents for file in self._files])
        self._load_frames = lru_cache(_CACHED_INDEX_COUNT)(_read_frames)
        self.load_pairs = lru_cache(_CACHED_FRAME_COUNT)(_read_pairs)
        """Returns the pairs of a `FileFrame`. Consecutive lookups usually share one."""

    def iter_all_frames(self) -> Iterator[FileFrame]:
        """Yield every frame. The files may be in any order."""
        return ((file, frame) for file in self._files for frame in self._load_frames(file))

    def iter_frames_in_range(self, start_hash: int, end_hash: int) -> Iterator[FileFrame]:
        """Yield the frames that may have a hash prefix in `[start_hash, end_hash)`."""
        for file in self._files:
            if file.contents.first_hash < end_hash and file.contents.last_hash >= start_hash:
                frames = self._load_frames(file)
                yield from (
                    (file, item) for item in frames if item.first_hash < end_hash and item.last_hash >= start_hash
                )

    def find_frames(self, sorted_hashes: NumpyArray) -> list[FileFrame]:
        """Return the frames that may have one of the hash prefixes `sorted_hashes`."""
        file_frames = []
        for file_index in _find_overlaps(self._file_bounds, sorted_hashes):
            file = self._files[file_index]
            frames = self._load_frames(file)
            file_frames += [(file, frames[index]) for index in _find_overlaps(get_hash_bounds(frames), sorted_hashes)]
        return file_frames


def get_hash_bounds(items: Sequence[Frame | FileContents]) -> NumpyArray:
    """Return a row with the first hash of each of `items`, and a row with the last."""
    return np.array([[item.first_hash for item in items], [item.last_hash for item in items]], np.uint64)


def _find_overlaps(bounds: NumpyArray, sorted_hashes: NumpyArray) -> list[int]:
    has_hash = sorted_hashes.searchsorted(bounds[0]) < sorted_hashes.searchsorted(bounds[1], "right")
    return list(np.flatnonzero(has_hash).tolist())


def _read_frames(file: StoredFile) -> list[Frame]:
    with open_stored_file(file) as stream:
        return read_index(stream, file.size_bytes)


def _read_pairs(file_frame: FileFrame) -> PairBatch:
    with open_stored_file(file_frame[0]) as stream:
        block = read_frame(stream, file_frame[1])
    assert isinstance(block, PairBlock)
    return block.batch
