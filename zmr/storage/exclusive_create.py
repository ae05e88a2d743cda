"""Exclusive file creation for stores whose only atomic operation is a rename that overwrites."""

import secrets
from collections.abc import Callable
from contextlib import suppress

from zmr.errors import ZmrError
from zmr.storage.base import TEMPORARY_PREFIX, FileInfo, Store
from zmr.storage.retry import iter_backoff

_MAX_ATTEMPTS = 12
_INITIAL_DELAY_SECONDS = 0.005


def create_exclusive_by_rename(
    store: Store, path: str, write_file: Callable[[str], None], rename_file: Callable[[str, str], None]
) -> bool:
    """Create `path` with `write_file`, and return False if it exists.

    Each process writes a candidate file, deletes the other candidates, and renames its candidate if `path` is absent.
    The later of any two writers sees the other's candidate or its result, so both renames cannot succeed.
    """
    directory, _, name = path.rpartition("/")
    candidate_prefix = f"{directory}/{TEMPORARY_PREFIX}{name}."
    for _ in iter_backoff(_MAX_ATTEMPTS, _INITIAL_DELAY_SECONDS):
        candidate_path = candidate_prefix + secrets.token_hex(8)
        try:
            write_file(candidate_path)
        except FileNotFoundError:  # Another process deleted the candidate during the write: retry.
            if not store.get_file_info(directory):
                raise
        for entry in store.list_directory(directory):
            if entry.path.startswith(candidate_prefix) and entry.path != candidate_path:
                store.delete_entry(entry)
        if store.get_file_info(path):
            store.delete_entry(FileInfo(candidate_path))
            return False
        with suppress(FileNotFoundError):
            rename_file(candidate_path, path)
            return True
    raise ZmrError(f"cannot create {path}: too many processes are creating it concurrently")
