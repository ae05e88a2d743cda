"""The data path between map and reduce: pairs as Arrow columns, which are partitioned, sorted, spilled and merged."""

import ctypes
import gc
import sys

import pyarrow as pa

from zmr.shuffle import block_codec
from zmr.shuffle.pair_encoder import iter_pair_batches
from zmr.shuffle.sort import sort_pairs

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIN_MMAP_THRESHOLD_BYTES, _MAX_MMAP_THRESHOLD_BYTES = 3 << 20, 32 << 20


def warm_up_libraries() -> None:
    """Run the lazy initialization of Arrow and NumPy in a process that is about to fork. Starts no thread."""
    pa.set_cpu_count(1)
    configure_allocator(sys.maxsize)
    for batch in iter_pair_batches((str(index % 300), (index, "")) for index in range(1000)):
        sort_pairs(batch)
        batch.keys.to_python()
        block_codec.decode_block(next(block_codec.encode_blocks(batch.columns)))
    # Otherwise each full collection in a task would trigger copy-on-write for every page of the modules.
    gc.freeze()


def configure_allocator(memory_bytes: int) -> None:
    """Make Arrow and NumPy share one heap that retains freed memory, because page faults cost more than the kernels.

    Fragmented heap pages stay resident, so an allocation that is a large fraction of `memory_bytes` uses `mmap`.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        threshold_bytes = min(max(_MIN_MMAP_THRESHOLD_BYTES, memory_bytes // 15), _MAX_MMAP_THRESHOLD_BYTES)
        pa.set_memory_pool(pa.system_memory_pool())
        mallopt(_M_MMAP_THRESHOLD, threshold_bytes)
        mallopt(_M_TRIM_THRESHOLD, 4 * threshold_bytes)
