"""Verifies a task's input files against the checksums that the job that wrote them recorded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from zmr.errors import FatalError
from zmr.executor.attempt_context import AttemptContext
from zmr.model.stages import FileRange
from zmr.storage import get_store
from zmr.storage.job_output import compute_checksum


class InputVerifier:
    """Verifies the input files of one process's tasks, each at most once."""

    def __init__(self, report_progress: Callable[[], None], record_corrupt_input: Callable[[str], None]) -> None:
        """`record_corrupt_input` receives the path of a corrupt file that other tasks may have read unverified."""
        self._record_corrupt_input = record_corrupt_input
        self._report_progress = report_progress
        self._verified_files: set[tuple[str, str]] = set()

    @contextmanager
    def verify_split(self, ranges: Sequence[FileRange], context: AttemptContext, *, is_resumed: bool) -> Iterator[None]:
        """Wrap a map task over `ranges`. The task that reads the first byte of a file verifies the entire file.

        Other tasks verify it too if that task may belong to an earlier run, or if one of their records fails, since
        corruption must not be reported as a bad record.
        """
        should_verify_all = is_resumed or context.track_records
        self.verify_files(file_range for file_range in ranges if should_verify_all or file_range.start == 0)
        with self.verify_on_error(ranges):
            yield
        if context.skipped_records:
            self.verify_files(ranges)

    @contextmanager
    def verify_on_error(self, ranges: Iterable[FileRange]) -> Iterator[None]:
        """Replace an exception from the block with a checksum error, if a file of `ranges` is corrupt."""
        try:
            yield
        except Exception:
            self.verify_files(ranges)
            raise

    def verify_files(self, ranges: Iterable[FileRange]) -> None:
        """Raise `FatalError` if the file of one of `ranges` has a recorded checksum and does not match it."""
        for file_range in ranges:
            path, version = file_range.path, file_range.version
            if not file_range.checksum or (path, version) in self._verified_files:
                continue
            checksum = compute_checksum(get_store(path).open_file(path, version), self._report_progress)
            if checksum != file_range.checksum:
                if (file_range.start, file_range.end) != (0, file_range.file_size):
                    self._record_corrupt_input(path)
                raise FatalError(
                    f"{path} has changed since a job wrote it: its checksum is {checksum}, expected "
                    f"{file_range.checksum}. Restore the file, or rerun that job with --overwrite"
                )
            self._verified_files.add((path, version))
