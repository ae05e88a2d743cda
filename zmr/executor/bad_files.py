"""`--skip-bad-files`: a file is read to its end before any of its records is mapped, so none of a bad one is kept."""

from collections.abc import Iterator

from zmr.errors import FatalError, InputChangedError, ZmrError
from zmr.executor.attempt_context import AttemptContext, add_engine_counters
from zmr.formats.base import Block, Reader
from zmr.logs import escape_unprintable
from zmr.model.jobs import format_file_limit_error
from zmr.model.stages import FileRange
from zmr.report import SkippedRecord
from zmr.storage.paths import split_query

_MAX_CAUSE_CHARS = 1000


def skip_bad_file(context: AttemptContext, reader: Reader, file_range: FileRange) -> bool:
    """Return True, and record the file of `file_range` as skipped, if `reader` rejects its content."""
    try:
        for _ in reader.read_blocks(file_range):
            context.progress.report_progress()
    except Exception as error:
        if not _is_content_error(error):
            raise
        cause = str(error) if isinstance(error, ZmrError) else f"{type(error).__name__}: {error}"
        if (file_range.start, file_range.end) != (0, file_range.file_size):
            reason = "The resumed run may already have records of this file, so it cannot skip it"
            raise FatalError(f"{cause}. {reason}. Rerun with --overwrite and without --resume") from error
        if len(context.skipped_files) >= context.max_skipped_files:
            raise FatalError(f"{format_file_limit_error(context.max_skipped_files)}. The next is {cause}") from error
        path = escape_unprintable(split_query(file_range.path)[0])
        context.skipped_files.append(SkippedRecord(path, "", escape_unprintable(cause[:_MAX_CAUSE_CHARS])))
        add_engine_counters(skipped_files=1)
        return True
    return False


def _is_content_error(error: Exception) -> bool:
    """A custom reader may raise anything. A failure of the store or the worker says nothing about the file."""
    if isinstance(error, ZmrError):
        return isinstance(error, FatalError) and not isinstance(error, InputChangedError)
    return not isinstance(error, OSError | MemoryError)


class TolerantReader(Reader):
    """Ends a file at the first error in its content. It is for sampling, after which map tasks report the error."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.is_columnar = reader, reader.is_columnar

    def is_splittable(self, path: str) -> bool:
        """Return whether the underlying reader can split `path`."""
        return self._reader.is_splittable(path)

    def read_blocks(self, file_range: FileRange, /, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the blocks before the first error."""
        try:
            yield from self._reader.read_blocks(file_range, arrow=arrow)
        except Exception as error:
            if not _is_content_error(error):
                raise
