"""Partitions the output of a map task and writes its region file. The reduce tasks do the sorting."""

from collections.abc import Iterator

import numpy as np
from cityhash import CityHash64, CityHash64WithSeed

from zmr.mapoutput import region_file
from zmr.shuffle import arrow_buffers, block_codec
from zmr.shuffle.arrow_buffers import NumpyArray
from zmr.shuffle.block_compression import compress_payload, is_worth_compressing
from zmr.shuffle.pair_batch import PairBatch, PairBuffer, iter_row_ranges
from zmr.shuffle.partitioner import Partitioner
from zmr.spill import SpillBuffer, TaskScratch, compute_memory_budget

# A flush that fits in the CPU cache is fastest, but with many partitions its blocks would be too small.
_MIN_FLUSH_BYTES = 12_000_000
_FLUSH_BYTES_PER_PARTITION = 128_000
_FLUSH_MEMORY_FRACTION = 0.25
_SPILL_MEMORY_FRACTION = 0.65
_WRITE_BUFFER_BYTES = 1 << 16


class MapOutputWriter:
    """Buffers pairs, flushes them as one block per partition, and finally writes the blocks in partition order."""

    def __init__(self, partitioner: Partitioner, reducer_count: int, memory_bytes: int, scratch: TaskScratch) -> None:
        self._partitioner, self._reducer_count, self._scratch = partitioner, reducer_count, scratch
        target_bytes = max(_MIN_FLUSH_BYTES, reducer_count * _FLUSH_BYTES_PER_PARTITION)
        self._max_flush_bytes = min(target_bytes, compute_memory_budget(memory_bytes, _FLUSH_MEMORY_FRACTION))
        self._pair_buffer = PairBuffer()
        self._spill_buffer = SpillBuffer(scratch, compute_memory_budget(memory_bytes, _SPILL_MEMORY_FRACTION))
        self._block_offsets: list[NumpyArray] = []
        """For each flush, the offset of each partition's block in that item of the spill buffer."""
        self.region_lengths = np.zeros(reducer_count, np.int64)
        self.uncompressed_lengths = np.zeros(reducer_count, np.int64)
        """The region lengths before compression, which measure each reducer's work."""
        self.digest = 0

    def add_batch(self, batch: PairBatch) -> None:
        """Append the pairs of `batch`."""
        if batch.estimated_memory_bytes <= self._max_flush_bytes:
            self._buffer_batch(batch)
            return
        for start, end, _ in iter_row_ranges(batch.estimate_row_sizes(), self._max_flush_bytes):
            self._buffer_batch(batch[start:end])

    def _buffer_batch(self, batch: PairBatch) -> None:
        if batch.estimated_memory_bytes > self._max_flush_bytes:
            self.flush_partitions()  # An oversized row is flushed separately, which avoids copying it.
        self._pair_buffer.add_batches(batch)
        if self._pair_buffer.estimated_memory_bytes >= self._max_flush_bytes // 2:
            self.flush_partitions()

    def flush_partitions(self) -> None:
        """Encode the buffered pairs as one block per non-empty partition, and update the lengths and `digest`."""
        if not self._pair_buffer:
            return
        batch = self._pair_buffer.pop_all()
        row_partitions = self._partitioner(batch.keys).astype(np.min_scalar_type(self._reducer_count))
        row_counts = np.bincount(row_partitions, minlength=self._reducer_count)
        partitions = np.flatnonzero(row_counts)
        if len(partitions) > 1:
            batch = batch.take_rows(row_partitions.argsort(kind="stable"))
        payloads = list(block_codec.encode_blocks(batch.columns, arrow_buffers.compute_offsets(row_counts[partitions])))
        del batch
        lengths = self._compute_block_lengths(payloads, partitions)
        self.uncompressed_lengths += lengths
        if is_worth_compressing(payloads):
            payloads = list(map(compress_payload, payloads))
            lengths = self._compute_block_lengths(payloads, partitions)
        buffers = region_file.frame_blocks(payloads, partitions.tolist())
        if len(payloads) == 1 and len(payloads[0]) > max(self._max_flush_bytes, arrow_buffers.LARGE_ROW_BYTES):
            self._spill_buffer.append_to_file(buffers)
        else:
            buffers = [b"".join(buffers)]
            self._spill_buffer.append(buffers[0])
        self._block_offsets.append(arrow_buffers.compute_offsets(lengths, np.uint32))
        self.region_lengths += lengths
        self.digest ^= CityHash64(partitions.tobytes())
        for data in buffers:
            self.digest = CityHash64WithSeed(data, self.digest)

    def _compute_block_lengths(self, payloads: list[bytes], partitions: NumpyArray) -> NumpyArray:
        lengths = np.zeros(self._reducer_count, np.int64)
        lengths[partitions] = np.fromiter(map(len, payloads), np.int64, len(payloads)) + region_file.BLOCK_HEADER.size
        return lengths

    def write_file(self, path: str, trailer: bytes) -> None:
        """Write the index, the flushed blocks and `trailer` to a region file at `path`."""
        with self._scratch.track_disk_errors(), open(path, "wb", buffering=_WRITE_BUFFER_BYTES) as file:
            file.write(region_file.pack_index(self.region_lengths))
            file.writelines(self._spill_buffer if len(self._spill_buffer) <= 1 else self._iter_blocks_by_partition())
            file.write(trailer)

    def _iter_blocks_by_partition(self) -> Iterator[bytes | memoryview]:
        offsets = np.stack(self._block_offsets, axis=1)
        for partition in np.flatnonzero(self.region_lengths).tolist():
            for flush_index, (start, end) in enumerate(offsets[partition : partition + 2].T.tolist()):
                if start < end:
                    self._scratch.progress_count += 1
                    yield self._spill_buffer.read_slice(flush_index, start, end)
