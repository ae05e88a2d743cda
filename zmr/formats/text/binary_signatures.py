"""Recognition of binary files, whose framing bytes a text format would otherwise yield as records."""

import re

SIGNATURE_BYTES = 512
"""The length of the prefix that `describe_binary_file` needs."""

_CONTROL_BYTE = rb"[\x00\x04-\x08\x0e-\x1a]"
"""Excludes 0x01 to 0x03, which are separators in Hive's text files."""
_HADOOP_SIZE = rb"(?!\0{4})\0[\0-\x10].."
_ARCHIVE = "an archive or a workbook: add the extension .zip or .tar, or export it as CSV"
_CONVERT = "convert it, or use a custom reader"
# A signature that text could also start with, such as `ORC` or Hive's `SEQ\x01`, requires binary data after it.
_SIGNATURES = [
    (rb"PK\x03\x04|PK\x05\x06|.{257}ustar(?:\x0000|  \0)", _ARCHIVE),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive: unpack it"),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an Office document or workbook: export it as CSV"),
    (rb"\x1f\x8b\x08", "compressed with gzip: add the extension .gz"),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "compressed with zstd: add the extension .zst"),
    (rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)", "compressed with bzip2: add the extension .bz2"),
    (rb"\xfd7zXZ\0|\x5d\0\0", "compressed with xz or LZMA: add the extension .xz"),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4: add the extension .lz4"),
    (rb"x[\x01\x5e\x9c\xda].*" + _CONTROL_BYTE, "compressed with zlib: add the extension .deflate"),
    (rb"\x02\x21\x4c\x18", "compressed in LZ4's legacy format: decompress it"),
    (rb"\x89LZO\0", "compressed with LZO: decompress it"),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0", "compressed as a framed Snappy stream: decompress it"),
    (rb"\x1f\x9d", "compressed with Unix compress (.Z): decompress it"),
    (rb"LZIP\x01[\x0c-\x1d\x80-\xff]\0", "compressed with lzip: decompress it"),
    (rb"PAR1\x15", "Parquet: set read='parquet'"),
    (rb"\x89zmr\r\n\x1a", "in the zmr format: set read='zmr'"),
    (rb"SEQ[\x02-\x06]", f"a Hadoop SequenceFile: {_CONVERT}"),
    (rb"RCF\x01[\0\x01]", f"a Hive RCFile: {_CONVERT}"),
    (rb"Obj\x01(?:[\x04-\x08]|.*avro\.(?:schema|codec))", f"Avro: {_CONVERT}"),
    (rb"ORC.{0,32}" + _CONTROL_BYTE, f"ORC: {_CONVERT}"),
    (rb"ARROW1\0\0|\xff{4}..\0\0", f"Arrow IPC (Feather): {_CONVERT}"),
    (rb"SQLite format 3\0", f"an SQLite database: {_CONVERT}"),
    (rb"\x93NUMPY|\x89HDF\r\n", f"a NumPy or HDF5 file: {_CONVERT}"),
    (rb"\x80[\x04\x05]\x95", f"a pickle: {_CONVERT}"),
    (rb"%PDF-\d\.\d[\r\n]|\x89PNG\r\n|\xff\xd8\xff", "a PDF document or an image: set read='files'"),
    (rb"\0\0\0[^\0]\0\0\0[^\0]\0\0\0|[^\0]\0\0\0[^\0]\0\0\0|\xff\xfe\0\0|\0\0\xfe\xff", "UTF-32: set encoding="),
    (2 * _HADOOP_SIZE + rb"|\0{4}\Z", "compressed in Hadoop's block framing: add the extension .snappy or .lz4"),
]
_ANY_SIGNATURE = b"|".join(b"(%s)" % pattern for pattern, _ in _SIGNATURES)
_UTF16_PREFIX = re.compile(rb"(\xff\xfe|\xfe\xff)|(?:[^\0]\0){2}|(?:\0[^\0]){2}")


def describe_binary_file(path: str, prefix: bytes) -> str | None:
    """Return the format of the file that starts with `prefix`, and how to read it. Return None if it may be text."""
    if match := re.match(_ANY_SIGNATURE, prefix, re.DOTALL):
        assert match.lastindex
        return _SIGNATURES[match.lastindex - 1][1]
    # Brotli has no signature, and the extension alone is also a country's domain.
    if path.lower().endswith(".br") and (re.search(_CONTROL_BYTE, prefix) or prefix.endswith(b"\x03")):
        return "compressed with Brotli: decompress it"
    return None


def describe_utf16_file(prefix: bytes) -> str | None:
    """Return how to read the file that starts with `prefix` if it is UTF-16, which is often also valid UTF-8."""
    if not (match := _UTF16_PREFIX.match(prefix)):
        return None
    encoding = "utf-16" if match[1] else "utf-16-le" if prefix[0] else "utf-16-be"
    return f"UTF-16: set encoding={encoding!r}"
