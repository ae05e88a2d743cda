"""Verifies the files that an earlier job, run or stage wrote against their recorded checksums."""

from collections.abc import Callable
from contextlib import suppress

from zmr.errors import FatalError
from zmr.model.tasks import StagedFile
from zmr.report import Report
from zmr.storage import get_store, list_verified_parts
from zmr.storage.base import Store
from zmr.storage.job_output import compute_checksum, verify_part


def verify_output(directory: str, report: Report, report_progress: Callable[[], None]) -> None:
    """Raise `UsageError` if a part that `report` lists is missing from `directory` or has changed."""
    parts = zip(list_verified_parts(directory, report), report.files, strict=True)
    list(get_store(directory).map_concurrently(lambda part: verify_part(directory, *part, report_progress), parts))


def is_staged_file_intact(
    store: Store, staged: StagedFile, report_progress: Callable[[], None], *, is_output: bool = True
) -> bool:
    """Return whether `staged` exists and has its checksum. Unless `is_output`, its token is a path."""
    if not (store.is_staged(staged.token) if is_output else store.stat_file(staged.token)):
        return False
    # A multipart upload on S3 cannot be read until it is completed. It cannot be modified in place either.
    with suppress(FileNotFoundError):
        stream = store.open_staged_file(staged.token) if is_output else store.open_file(staged.token)
        return compute_checksum(stream, report_progress) == staged.file.checksum
    return True


def verify_resumed_commit(directory: str, files: list[StagedFile], report_progress: Callable[[], None]) -> None:
    """Raise `FatalError` if one of `files`, which an interrupted commit may have renamed already, is corrupt."""
    store = get_store(directory)

    def verify_file(staged: StagedFile) -> None:
        if is_staged_file_intact(store, staged, report_progress):
            return
        path, expected_checksum = f"{directory}/{staged.file.name}", staged.file.checksum
        is_renamed = not store.is_staged(staged.token) and store.stat_file(path)
        if not is_renamed or compute_checksum(store.open_file(path), report_progress) != expected_checksum:
            reason = f"the file is missing or does not have the checksum {expected_checksum}"
            raise FatalError(f"cannot commit {path}: {reason}. Rerun with --overwrite and without --resume")

    list(store.map_concurrently(verify_file, files))
