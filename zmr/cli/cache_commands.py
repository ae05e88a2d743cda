"""`zmr cache list` and `zmr cache prune`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from zmr.cli.app import BooleanFlag, ConfigFile
from zmr.cli.formatting import format_table
from zmr.errors import UsageError, ZmrError
from zmr.storage import get_store, make_absolute
from zmr.units import format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from zmr.cache.pruning import CacheInventory, EntryStatus


class _EntryGroup(msgspec.Struct, frozen=True):
    """The entries that have the same code."""

    job: str
    stage: int
    type: str
    entry_count: int
    size_bytes: int
    used_at: float
    is_in_use: bool


def list_entries(*, cache_directory: str = "", json: BooleanFlag = False, config: ConfigFile = None) -> None:
    """List the entries of a cache, with one row for each version of a stage's code.

    Args:
        cache_directory: The cache's directory or URL.
        json: Print the rows as JSON.
    """
    with _open_inventory(cache_directory) as inventory:
        statuses_by_code: dict[str, list[EntryStatus]] = {}
        for status in inventory.entries:
            if status.entry:
                statuses_by_code.setdefault(status.path.rpartition("/")[0], []).append(status)
    groups = sorted(map(_summarize_entries, statuses_by_code.values()), key=lambda group: -group.used_at)
    if json:
        print(msgspec.json.encode(groups).decode())
        return
    rows: list[tuple[object, ...]] = [("JOB", "STAGE", "OUTPUT OF", "ENTRIES", "SIZE", "LAST USED")]
    for group in groups:
        used_at = "in use" if group.is_in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(group.used_at))
        rows.append((group.job, group.stage, group.type, group.entry_count, format_size(group.size_bytes), used_at))
    print(format_table(rows))
    print(f"Total: {format_size(inventory.size_bytes)}")


def prune_entries(
    *, cache_directory: str = "", max_size: str = "", max_age: str = "", config: ConfigFile = None
) -> None:
    """Delete the least recently used entries of a cache, except those that a running job uses.

    Args:
        cache_directory: The cache's directory or URL.
        max_size: The size to reduce the cache to, such as 100GB.
        max_age: Delete the entries that were not used for this long, such as 30d.
    """
    if not (max_size or max_age):
        raise UsageError("--max-size or --max-age is required. --max-size 0 deletes every entry that is not in use")
    limits = parse_size(max_size) if max_size else math.inf, parse_duration(max_age) if max_age else math.inf
    with _open_inventory(cache_directory) as inventory:
        result = inventory.prune_entries(*limits)
    in_use = f", of which running jobs use {result.in_use_count:,}" if result.in_use_count else ""
    print(f"Entries deleted: {result.deleted_count:,} ({format_size(result.deleted_bytes)})")
    print(f"Entries kept: {result.kept_count:,} ({format_size(result.kept_bytes)}){in_use}")


@contextmanager
def _open_inventory(cache_directory: str) -> Iterator[CacheInventory]:
    from zmr.cache.directory import CacheDirectory
    from zmr.cache.pruning import CacheInventory

    if not cache_directory:
        raise UsageError("--cache-directory or ZMR_CACHE_DIRECTORY is required")
    path = make_absolute(cache_directory)
    try:
        if not get_store(path).get_file_info(path):
            raise UsageError(f"the cache directory {path} does not exist")
        yield CacheInventory(CacheDirectory(path))
    except OSError as error:
        raise ZmrError(f"cannot use the cache in {path}: {error.strerror or error}") from error


def _summarize_entries(statuses: list[EntryStatus]) -> _EntryGroup:
    latest_entry = statuses[-1].entry
    assert latest_entry
    sizes = {path: size_bytes for status in statuses for path, size_bytes in status.data_sizes.items()}
    return _EntryGroup(
        job=latest_entry.job_name,
        stage=latest_entry.stage_index,
        type="stage" if latest_entry.summary else "map tasks",
        entry_count=len(statuses),
        size_bytes=sum(sizes.values()),
        used_at=latest_entry.used_at,
        is_in_use=statuses[-1].is_in_use,
    )
