"""Splits a stream into records that end at one fixed separator."""

from zmr.formats.text.splitter import RecordSplitter


def is_self_overlapping(separator: str) -> bool:
    """Return whether occurrences of `separator` can overlap, so that only a scan from offset 0 finds its records."""
    return any(separator.endswith(separator[:length]) for length in range(1, len(separator)))


class SeparatorSplitter(RecordSplitter):
    """Finds records that end at `separator`. CR and LF are otherwise data."""

    ends_at_newline = False

    def __init__(self, separator: bytes) -> None:
        self.separator = separator
        self.lookback_bytes = len(separator)
        self._is_self_overlapping = is_self_overlapping(separator.decode("latin-1"))

    def find_last_record_end(self, data: bytes, stop: int) -> int:
        """Return the end offset of the last complete record in `data[:stop]`, or 0."""
        if self._is_self_overlapping:
            return stop - len(data[:stop].split(self.separator)[-1])
        index = data.rfind(self.separator, 0, stop)
        return index + len(self.separator) if index >= 0 else 0

    def find_next_record_end(self, data: bytes, start: int) -> int:
        """Return the end offset of the record at `start`, or `len(data)` if it is incomplete."""
        index = data.find(self.separator, start)
        return index + len(self.separator) if index >= 0 else len(data)

    def split_records(self, data: bytes) -> list[bytes]:
        """Return the records in `data`, with their separators."""
        *records, remainder = data.split(self.separator)
        return [record + self.separator for record in records] + ([remainder] if remainder else [])

    def strip_terminator(self, record: bytes) -> bytes:
        """Return `record` without its separator."""
        return record.removesuffix(self.separator)

    def count_terminators(self, data: bytes) -> int:
        """Return the number of separators in `data`."""
        return data.count(self.separator)
