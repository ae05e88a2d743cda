"""Finds the boundaries between the records of a JSON document, without parsing them."""

import numpy as np

_QUOTE, _DELIMITER, _OPENER, _CLOSER = 1, 2, 3, 4
_DEPTH_CHANGES = np.array([0, 0, 0, 1, -1], np.int8)


def _make_token_table(delimiter: bytes) -> bytes:
    tokens = dict(zip(b'"[{]}' + delimiter, (_QUOTE, _OPENER, _OPENER, _CLOSER, _CLOSER, _DELIMITER), strict=True))
    return bytes(tokens.get(byte, 0) for byte in range(256))


_ARRAY_TOKENS, _SEQUENCE_TOKENS = _make_token_table(b","), _make_token_table(b"\n")


class BoundaryScanner:
    """Tracks strings and nesting through consecutive chunks, the first of which starts at a record.

    With `is_array`, the records are the elements of an array. Otherwise they are consecutive top-level values.
    """

    def __init__(self, is_array: bool) -> None:
        self._is_array = is_array
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def find_last_boundary(self, chunk: bytes) -> int:
        """Return the offset after the last byte that ends a record in `chunk`, or 0.

        In an array that byte is a comma, or the closing bracket, after which the scan stops.
        """
        if self._is_escaped:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_escaped = chunk.endswith(b"\\")
        translated = np.frombuffer(chunk.translate(_ARRAY_TOKENS if self._is_array else _SEQUENCE_TOKENS), np.uint8)
        offsets = np.flatnonzero(translated != 0)
        if not len(offsets):
            return 0
        tokens = translated[offsets]
        is_quote = tokens == _QUOTE
        is_in_string = np.logical_xor.accumulate(is_quote) ^ self._is_in_string
        self._is_in_string = bool(is_in_string[-1])
        indexes = np.flatnonzero(~(is_in_string | is_quote))
        if not len(indexes):
            return 0
        tokens = tokens[indexes]
        depths = np.cumsum(_DEPTH_CHANGES.take(tokens), dtype=np.int32) + self._depth
        self._depth = int(depths[-1])
        if self._is_array and depths.min() < 0:
            return int(offsets[indexes[np.argmax(depths < 0)]]) + 1
        boundaries = indexes[(depths == 0) & (tokens == _DELIMITER) if self._is_array else depths <= 0]
        return int(offsets[boundaries[-1]]) + 1 if len(boundaries) else 0
