"""Reads each member of an archive with another reader."""

import re
import tempfile
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import IO, Any

from zmr.errors import FatalError
from zmr.formats.archives.entries import ArchiveLimits, Entry, EntryStream, iter_entries
from zmr.formats.archives.paths import MEMBER_SEPARATOR, is_archive_path
from zmr.formats.base import Block, Reader
from zmr.formats.streams import BATCH_BYTES, BLOCK_BYTES, MemberRange
from zmr.model.stages import FileRange
from zmr.storage.paths import MARKER_NAME
from zmr.task_context import current_task

MAX_NESTING_DEPTH = 4
MAX_BUFFERED_MEMBER_BYTES = BATCH_BYTES
_HIDDEN_NAME = re.compile(r"/(?:_|\.(?!\.?/))")
_TABLE_LOG_NAME = re.compile(r"/(?:(_delta_log|\.hoodie|_spark_metadata)/|(metadata)/.*\.metadata\.json$)")


def read_members(reader: Reader, archive: FileRange, arrow: bool) -> Iterator[Block]:
    """Yield the blocks that `reader` reads from each member of `archive`."""
    for member in _iter_members(archive, ArchiveLimits(archive), 1):
        yield from reader.read_blocks(member, arrow=arrow)


def _iter_members(archive: FileRange, limits: ArchiveLimits, depth: int) -> Iterator[MemberRange]:
    if depth > MAX_NESTING_DEPTH:
        raise FatalError(f"{archive.path} exceeds the limit of {MAX_NESTING_DEPTH} nested archives: unpack it")
    prefix, cursors = archive.path + MEMBER_SEPARATOR, _CursorPool(archive)
    input_root = archive.input_root or prefix
    hidden_name, has_visible_member = "", False
    with closing(iter_entries(archive, limits)) as entries:
        for index, entry in enumerate(entries):
            name, size = entry.name.removeprefix("./"), entry.size
            if _is_hidden(archive, name):
                hidden_name = name
                if _may_be_data(name):
                    current_task.engine_counters["zmr.skipped_members"] += 1
                continue
            path, has_visible_member = prefix + name, True
            stream = EntryStream(entry, path)
            if size <= MAX_BUFFERED_MEMBER_BYTES:
                content, open_file = stream.read(size + 1), None
            else:
                content, open_file = b"", _LargeMember(stream, partial(cursors.open_entry, index, path)).open_file
            member = MemberRange(path, 0, size, size, "", input_root, "", b"", content, open_file, limits.add_content)
            if is_archive_path(name):
                yield from _iter_members(member, limits, depth + 1)
            else:
                yield member
    if hidden_name and not has_visible_member:
        raise FatalError(f"{archive.path} has only hidden members, such as {hidden_name!r}: unpack and rename them")


def _is_hidden(archive: FileRange, name: str) -> bool:
    """Return whether the member `name` is hidden. Raise FatalError if it is the transaction log of a table."""
    if match := _TABLE_LOG_NAME.search("/" + name):
        message = f"{archive.path} contains a table with the transaction log {match[1] or match[2]}"
        raise FatalError(f"{message}, so some of its files may have been replaced: unpack it")
    return _HIDDEN_NAME.search("/" + name) is not None


def _may_be_data(hidden_name: str) -> bool:
    """Return whether only an underscore hides the member, and it is not a known marker such as `__MACOSX`."""
    components = [component for component in hidden_name.split("/") if component not in (".", "..")]
    return not any(component.startswith(".") or MARKER_NAME.match(component) for component in components)


class _CursorPool:
    """Opens an entry again. Iterators are reused, so that reopening every entry costs one more pass."""

    def __init__(self, archive: FileRange) -> None:
        self._archive = archive
        self._idle_cursors: deque[tuple[int, Generator[Entry]]] = deque(maxlen=2)
        """The index of each iterator's next entry, and the iterator."""

    @contextmanager
    def open_entry(self, index: int, path: str) -> Iterator[EntryStream]:
        if cursor := next((cursor for cursor in self._idle_cursors if cursor[0] <= index), None):
            self._idle_cursors.remove(cursor)
        next_index, entries = cursor or (0, iter_entries(self._archive, ArchiveLimits(self._archive)))
        entry = next(islice(entries, index - next_index, None))
        try:
            yield EntryStream(entry, path)
        finally:
            self._idle_cursors.append((index + 1, entries))


class _LargeMember:
    """A member that is streamed. If a reader seeks, as Parquet's does, it is copied to an unnamed temporary file."""

    def __init__(self, stream: EntryStream, reopen_entry: Any) -> None:
        self._unread_stream: EntryStream | None = stream
        self.reopen_entry = reopen_entry

    @contextmanager
    def open_file(self) -> Iterator[_MemberFile]:
        stream, self._unread_stream = self._unread_stream, None
        with ExitStack() as stack:
            yield _MemberFile(stream or stack.enter_context(self.reopen_entry()), self, stack)


class _MemberFile:
    def __init__(self, stream: EntryStream, member: _LargeMember, stack: ExitStack) -> None:
        self._stream, self._member, self._stack = stream, member, stack
        self._streamed_bytes = 0
        self._copy: IO[bytes] | None = None

    def readinto(self, buffer: Any) -> int:
        data = (self._copy or self._stream).read(min(len(buffer), BLOCK_BYTES))
        buffer[: len(data)] = data
        self._streamed_bytes += len(data)
        return len(data)

    def seek(self, offset: int) -> None:
        if self._copy is None and offset != self._streamed_bytes:
            self._copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with self._member.reopen_entry() if self._streamed_bytes else nullcontext(self._stream) as stream:
                while data := stream.read(BLOCK_BYTES):
                    self._copy.write(data)
        if self._copy:
            self._copy.seek(offset)
