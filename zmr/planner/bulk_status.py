"""Finds the status of many named paths with few requests."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, cast

from zmr.errors import UsageError
from zmr.storage import get_store
from zmr.storage.base import FileInfo, Store
from zmr.storage.paths import is_url, is_web_url, split_query

if TYPE_CHECKING:
    from zmr.storage.web import WebStore

MAX_REQUESTED_URL_COUNT = 1000
"""With more web URLs, planning requests only a sample. Map tasks find the size and version of the other files."""
_SAMPLED_URL_COUNT = 64
_MIN_PATHS_PER_LISTING = 32


def stat_paths(paths: list[str], report_progress: Callable[[], None]) -> dict[str, FileInfo | None]:
    """Return the status of each of `paths`, or None for one that does not exist."""
    paths_by_store: dict[Store, list[str]] = defaultdict(list)
    urls: list[str] = []
    for path in dict.fromkeys(paths):
        (urls if is_web_url(path) else paths_by_store[get_store(path)]).append(path)
    statuses = _stat_urls(urls, report_progress) if urls else {}
    for store, store_paths in paths_by_store.items():
        listed_files = _list_common_directories(store, store_paths, report_progress)
        other_paths = [path for path in store_paths if path not in listed_files]
        statuses |= {path: listed_files[path] for path in store_paths if path in listed_files}
        for path, status in zip(other_paths, store.map_concurrently(store.get_file_info, other_paths), strict=True):
            statuses[path] = status
            report_progress()
    return statuses


def _list_common_directories(
    store: Store, paths: list[str], report_progress: Callable[[], None]
) -> dict[str, FileInfo]:
    """Return the files in each remote directory that has many of `paths`, since one request lists 1,000 names."""

    def list_files(directory: str) -> list[FileInfo]:
        with suppress(PermissionError):
            return [entry for entry in store.list_directory(directory) if entry.file_type == "file"]
        return []

    counts = Counter(path.rpartition("/")[0] for path in paths if is_url(path))
    directories = [directory for directory, count in counts.items() if count >= _MIN_PATHS_PER_LISTING]
    files = {}
    for listing in store.map_concurrently(list_files, directories):
        files.update({file.path: file for file in listing})
        report_progress()
    return files


def _stat_urls(urls: list[str], report_progress: Callable[[], None]) -> dict[str, FileInfo | None]:
    for url in urls:
        if (path := split_query(url)[0]).endswith("/") or path.count("/") == 2:
            raise UsageError(f"{path} is a directory, and HTTP has no listings. Name its files with --input-list")
    sample = urls
    if len(urls) > MAX_REQUESTED_URL_COUNT:
        sample = random.Random(0).sample(sorted(urls), _SAMPLED_URL_COUNT)
    statuses: dict[str, FileInfo | None] = {}
    results = get_store(urls[0]).map_concurrently(lambda url: _get_web_store(url).stat_url(url), sample)
    for url, status in zip(sample, results, strict=True):
        statuses[url] = status
        report_progress()
    estimated_bytes = round(fmean(status.size if status else 0 for status in statuses.values()))
    for url in urls:
        if url not in statuses:
            statuses[url] = _get_web_store(url).make_unresolved_file(url, estimated_bytes)
    return statuses


def _get_web_store(url: str) -> WebStore:
    return cast("WebStore", get_store(url))
