"""Compression codecs, selected by file extension. Each reads every member of a file, and rejects a truncated one."""

import bz2
import lzma
from collections.abc import Callable
from compression import zstd
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple

import lz4.frame
from isal import igzip, igzip_lib, isal_zlib

from zmr.formats.hadoop_blocks import HadoopBlockReader, decompress_lz4_chunk, decompress_snappy_chunk

Compression = Literal["gzip", "zstd", "bz2", "xz", "lz4"]

DECOMPRESSION_ERRORS: Any = (EOFError, OSError, RuntimeError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
"""The errors that a codec's reader raises for invalid data."""
_MAX_WINDOW_LOG = 31
MAX_WINDOW_BYTES = 1 << _MAX_WINDOW_LOG
"""The largest window that `zstd --long` writes. A window takes memory only as data fills it."""
_READ_BYTES = 1 << 15
"""The end of each member copies the remainder of one read."""
_XZ_MEMORY_LIMIT_BYTES = MAX_WINDOW_BYTES + (1 << 20)
_GZIP_WINDOW_BITS = 31
_ZSTD_FRAME_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_DICTIONARY_FRAME_MAGIC = b"\x5d\x2a\x4d\x18"
_MAX_ZSTD_DICTIONARY_BYTES = 1 << 25
_ZSTD_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Codec(NamedTuple):
    """A compression format."""

    extensions: tuple[str, ...]
    open_reader: Callable[[BinaryIO], Any]
    """Returns an object with `read(size)`."""
    create_compressor: Callable[[], Any] | None = None
    """Returns an object with `compress(data)` and `flush()`. None for a read-only codec."""


class _MultiMemberReader:
    """Reads concatenated members. `bz2.open` and `lzma.open` treat a corrupt later member as the end of the file."""

    def __init__(self, create_decompressor: Callable[[], Any], stream: BinaryIO, padding: bytes = b"\0") -> None:
        self._create_decompressor = create_decompressor
        self._padding = padding
        self._stream = stream
        self._decompressor = create_decompressor()

    def read(self, size: int) -> bytes:
        """Return the data of as many members as fit in `size`, since a `.warc.zst` file has one for each record."""
        chunks, decompressor = [], self._decompressor
        while size:
            compressed = b""
            if decompressor.eof:
                # xz allows zero padding between members.
                if not (compressed := decompressor.unused_data.lstrip(self._padding) or self._read_member_start()):
                    break
                self._decompressor = decompressor = self._create_decompressor()
            elif decompressor.needs_input and not (compressed := self._stream.read(_READ_BYTES)):
                raise EOFError("it ends before its end-of-stream marker")
            chunks.append(decompressor.decompress(compressed, size))
            size -= len(chunks[-1])
        return b"".join(chunks)

    def _read_member_start(self) -> bytes:
        while compressed := self._stream.read(_READ_BYTES):
            if compressed := compressed.lstrip(self._padding):
                break
        return compressed


class _Lz4Compressor:
    def __init__(self) -> None:
        self._frame = lz4.frame.LZ4FrameCompressor(content_checksum=True)
        self._header: bytes = self._frame.begin()

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._frame.compress(data))

    def flush(self) -> bytes:
        return self._header + bytes(self._frame.flush())


def _open_lz4(stream: Any) -> Any:
    """Open an LZ4 frame or Hadoop's block framing, which share an extension."""
    # A frame's magic number starts with 0x04 or 0x50 to 0x5F. A Hadoop block size under 64 MiB starts with less.
    return HadoopBlockReader(decompress_lz4_chunk, stream) if stream.peek(1)[0] < 0x04 else lz4.frame.open(stream)


def _open_zstd(stream: Any) -> Any:
    """Open Zstandard frames. A `.warc.zst` file may start with their dictionary, in a skippable frame."""
    dictionary = None
    if stream.peek(4).startswith(_ZSTD_DICTIONARY_FRAME_MAGIC):
        frame_bytes = int.from_bytes(stream.read(8)[4:], "little")
        content = stream.read(min(frame_bytes, _MAX_ZSTD_DICTIONARY_BYTES))
        if len(content) < frame_bytes:
            raise EOFError(f"its dictionary is incomplete, or longer than {_MAX_ZSTD_DICTIONARY_BYTES:,} bytes")
        if content.startswith(_ZSTD_FRAME_MAGIC):
            content = zstd.ZstdDecompressor().decompress(content, _MAX_ZSTD_DICTIONARY_BYTES)
        dictionary = zstd.ZstdDict(content.rjust(8, b"\0"), is_raw=True)  # 8 bytes is the minimum size.
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
    # `zstd.open` would copy the data twice more.
    return _MultiMemberReader(partial(zstd.ZstdDecompressor, dictionary, options), stream, padding=b"")


_open_xz = partial(_MultiMemberReader, partial(lzma.LZMADecompressor, memlimit=_XZ_MEMORY_LIMIT_BYTES))

CODECS: dict[str, Codec] = {
    "gzip": Codec((".gz", ".gzip"), igzip.open, partial(isal_zlib.compressobj, wbits=_GZIP_WINDOW_BITS)),
    "zstd": Codec((".zst", ".zstd"), _open_zstd, partial(zstd.ZstdCompressor, options=_ZSTD_OPTIONS)),
    "bz2": Codec((".bz2",), partial(_MultiMemberReader, bz2.BZ2Decompressor), bz2.BZ2Compressor),
    "xz": Codec((".xz",), _open_xz, lzma.LZMACompressor),
    "lz4": Codec((".lz4",), _open_lz4, _Lz4Compressor),
}
_READ_ONLY_CODECS = (
    Codec((".bgz", ".bgzf", ".tgz"), igzip.open),
    Codec((".tzst",), _open_zstd),
    Codec((".tbz", ".tbz2"), CODECS["bz2"].open_reader),
    Codec((".txz", ".lzma"), _open_xz),
    Codec((".deflate",), partial(_MultiMemberReader, partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB))),
    Codec((".snappy",), partial(HadoopBlockReader, decompress_snappy_chunk)),
)
_BY_EXTENSION = {extension: codec for codec in (*CODECS.values(), *_READ_ONLY_CODECS) for extension in codec.extensions}


def is_window_error(error: Exception) -> bool:
    """Return whether zstd or xz raised `error` because the file's window exceeds `MAX_WINDOW_BYTES`."""
    return "too much memory" in str(error) or "Memory usage limit" in str(error)


def get_codec(path: str) -> Codec | None:
    """Return the codec for the extension of `path`, or None if it is not a compression extension."""
    return _BY_EXTENSION.get(path[path.rfind(".") :].lower())
