"""Inspects and prunes cache directories."""

from zmr.cache.directory import CacheDirectory
from zmr.cache.pruning import CacheInventory

_PHYSICAL_COUNTERS = ("zmr.shuffle_bytes", "zmr.map_spills", "zmr.reduce_spills")
"""These depend on the splits, also without a cache."""


def list_logical_counters(report):
    """Return the counters that depend only on the job and its input."""
    return {name: value for name, value in report.counters.items() if name not in _PHYSICAL_COUNTERS}


def list_cache_files(cache_directory, pattern="*/*"):
    """Return the files of a local cache, in `entries` and `data` unless `pattern` selects one of them."""
    return sorted(path for path in cache_directory.glob(f"_cache-v1/{pattern}/*") if path.is_file())


def prune_cache(cache_directory, max_bytes=0, **limits):
    """Prune the cache, by default of all entries that are not in use."""
    return CacheInventory(CacheDirectory(str(cache_directory))).prune_entries(max_bytes, **limits)
