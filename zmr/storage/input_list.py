"""`zmr.InputList`: an input whose paths are the lines of a file."""

import codecs
import gzip
import io
import os
import zlib
from dataclasses import dataclass
from typing import BinaryIO
from urllib.parse import parse_qsl, urlencode

from zmr.errors import UsageError
from zmr.storage.paths import INPUT_LIST_SCHEME, is_url, is_web_url, make_absolute, split_query
from zmr.task_context import current_task
from zmr.units import MB, format_size

MAX_ENTRY_COUNT = 2_000_000
MAX_LIST_BYTES = 500 * MB
_URL_PREFIX = f"{INPUT_LIST_SCHEME}://?"
_GZIP_MAGIC_NUMBER = b"\x1f\x8b"


@dataclass(frozen=True)
class InputList:
    """The files that the plain or gzipped text file `path` names, one on each line. Accepted wherever an input path is.

    `prefix` is the directory or URL of the entries that are not URLs.
    """

    path: str | os.PathLike[str]
    prefix: str | os.PathLike[str] = ""

    def __fspath__(self) -> str:
        """Return the list as one URL, so that it passes through every option and message that holds a path."""
        directory = current_task.submitter_directory or os.getcwd()  # A job file is also loaded on workers.
        fields = {"path": _resolve_path(os.fspath(self.path), directory)}
        if prefix := os.fspath(self.prefix):
            fields["prefix"] = _resolve_path(prefix, directory)
        elif not is_url(fields["path"]):
            fields["cwd"] = directory
        return _URL_PREFIX + urlencode(fields)

    def __repr__(self) -> str:
        path, prefix = (split_query(os.fspath(value))[0] for value in (self.path, self.prefix))
        return f"InputList({path!r}, prefix={prefix!r})"


@dataclass(frozen=True)
class ResolvedInputList:
    """An `InputList` with absolute paths, and the client's working directory."""

    path: str
    prefix: str
    cwd: str

    @property
    def name(self) -> str:
        """`path`, as it may be shown."""
        return split_query(self.path)[0]

    def parse_paths(self, stream: BinaryIO) -> list[str]:
        """Return the absolute path or URL of each entry in the list's seekable `stream`."""
        paths: list[str] = []
        for line_number, line in enumerate(io.StringIO(self._read_text(stream), newline=None), 1):
            entry = line.strip().removeprefix("\ufeff")
            if not entry or entry.startswith("# ") or entry == "#":
                continue
            if len(paths) == MAX_ENTRY_COUNT:
                raise UsageError(f"the input list {self.name} has more than {MAX_ENTRY_COUNT:,} entries")
            try:
                paths.append(self._resolve_entry(entry))
            except UsageError as error:
                raise UsageError(f"line {line_number:,} of the input list {self.name}: {error}") from None
        if not paths:
            raise UsageError(f"the input list {self.name} has no entries")
        return paths

    def _read_text(self, stream: BinaryIO) -> str:
        is_compressed = stream.read(len(_GZIP_MAGIC_NUMBER)) == _GZIP_MAGIC_NUMBER
        stream.seek(0)
        source = gzip.GzipFile(fileobj=stream) if is_compressed else stream
        data = bytearray()
        try:
            while chunk := source.read(MB):
                data += chunk
                if len(data) > MAX_LIST_BYTES:
                    raise UsageError(f"the input list {self.name} is larger than {format_size(MAX_LIST_BYTES)}")
        except EOFError, gzip.BadGzipFile, zlib.error:
            raise UsageError(f"the input list {self.name} is a truncated or corrupt gzip file") from None
        try:
            text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
            if "\0" not in text:
                return text
        except UnicodeDecodeError:
            pass
        raise UsageError(f"the input list {self.name} must be UTF-8 text, plain or gzipped, with one path on each line")

    def _resolve_entry(self, entry: str) -> str:
        if is_url(entry):
            path = make_absolute(entry)
            if path.startswith(_URL_PREFIX):
                raise UsageError("a list cannot contain another list")
            if is_url(self.path) and not is_url(path):
                raise UsageError("a remote list cannot name a local file")
            return path
        if not self.prefix and not is_url(self.path):
            return _resolve_path(entry, self.cwd)
        if ".." in entry.split("/"):
            raise UsageError("an entry below a prefix cannot contain `..`")
        if not self.prefix and entry.startswith("/"):
            raise UsageError("an absolute path in a remote list needs --input-prefix")
        directory, query = split_query(self.prefix) if self.prefix else (self.name.rpartition("/")[0], "")
        if query and "?" in entry:
            query = f"&{query[1:]}"
        if is_web_url(directory):
            entry = entry.replace("#", "%23")
        return f"{directory.rstrip('/')}/{entry.removeprefix('./').lstrip('/')}{query}"


def _resolve_path(path: str, directory: str) -> str:
    return make_absolute(path if is_url(path) or not path else os.path.join(directory, os.path.expanduser(path)))


def decode_input_list(path: str) -> ResolvedInputList | None:
    """Return the list that `os.fspath` encoded as `path`, or None for any other path."""
    if not path.startswith(_URL_PREFIX):
        return None
    fields = dict(parse_qsl(path.removeprefix(_URL_PREFIX)))
    return ResolvedInputList(fields.get("path", ""), fields.get("prefix", ""), fields.get("cwd", "/"))


def describe_input(path: str) -> str:
    """Return the input `path` as it may be shown, without the query of any URL."""
    input_list = decode_input_list(path)
    return input_list.name if input_list else split_query(path)[0]
