"""Recognition of a JSON array on one line, which is also valid JSON Lines of one record."""

import re
from itertools import islice

from zmr.errors import FatalError
from zmr.formats.output_metadata import read_output_metadata
from zmr.formats.text.reader import TextRangeReader

_ARRAY_START = re.compile(rb"(?:\s|\xef\xbb\xbf)*\[")
_OBJECT_ARRAY_START = re.compile(rb"\s*\[\s*\{")
_PAIR_START = re.compile(rb'\["(?:[^"\\]|\\.)*+",\s*+[^"]')
_SECOND_LINE = re.compile(rb"[\r\n]\s*+\S")
_PART_NAME = re.compile(r"/part-\d{5,}\.jsonl(\.\w+)?$")
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson|jsonlines)(\.\w+)?$", re.IGNORECASE)


def reject_array_document(source: TextRangeReader, chunk: bytes) -> None:
    """Raise FatalError if `chunk`, the first non-blank chunk of its file range, is a JSON array that fills the file."""
    array_start = _ARRAY_START.match(chunk)
    if not array_start or _SECOND_LINE.search(chunk, array_start.end()):
        return
    path = source.path
    if read_output_metadata(path).format == "jsonl" or _is_record(path, chunk) or _has_multiple_lines(source):
        return
    raise FatalError(
        f"{path} is one JSON array, but read='jsonl' needs one value on each line: set read='json'. "
        "If the array is a single record, set read='lines' and parse it with json.loads"
    )


def _is_record(path: str, line: bytes) -> bool:
    """Return whether the only `line` of the file at `path` is a record rather than an array of records."""
    # A copied part has no manifest, so only its name identifies it.
    if _PART_NAME.search(path) or _PAIR_START.match(line):
        return True
    return bool(_JSON_LINES_NAME.search(path)) and not _OBJECT_ARRAY_START.match(line)


def _has_multiple_lines(source: TextRangeReader) -> bool:
    """Return whether the file of `source` has at least two lines that are not blank."""
    chunks = (chunk for _, chunk in source.read_entire_file() if not chunk.isspace())
    line_counts = (2 if _SECOND_LINE.search(chunk.lstrip()) else 1 for chunk in chunks)
    return sum(islice(line_counts, 2)) > 1
