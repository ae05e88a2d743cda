"""Runs `flat_map(str.split)` before `count_by_value` or `distinct` in Arrow, with no Python object for each word."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow.compute as pc

from zmr.graph.operators import RecordOperator, RecordOperatorType
from zmr.shuffle import arrow_buffers
from zmr.shuffle.key_codec import MAX_KEY_BYTES
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.pair_encoder import iter_pair_batches

_TEXT_CHARS = 256_000
_ASCII_SEPARATORS = "\x1c\x1d\x1e\x1f"
"""Whitespace to `str.split` and to Arrow's Unicode kernel, but not to its faster ASCII kernel."""


def is_word_split(operator: RecordOperator) -> bool:
    """Return whether `operator` is `flat_map(str.split)`."""
    return operator.type is RecordOperatorType.FLAT_MAP and operator.function is str.split


def iter_word_pairs(lines: Iterable[Any], split_line: Callable[[Any], Iterable[str]]) -> Iterator[PairBatch]:
    """Yield `(word, 1)` for each word of `lines`. `split_line` raises the operator's error for any other record."""
    pending_lines: list[str] = []
    char_count = 0
    for line in lines:
        if not isinstance(line, str):
            line = " ".join(split_line(line))
        pending_lines.append(line)
        char_count += len(line) + 1
        if char_count > _TEXT_CHARS:
            yield from _split_text(" ".join(pending_lines))
            pending_lines, char_count = [], 0
    yield from _split_text(" ".join(pending_lines))


def _split_text(text: str) -> Iterable[PairBatch]:
    # The general encoder handles a lone surrogate, and rejects a word that is too long for a key.
    with suppress(UnicodeEncodeError):
        if 4 * len(text) <= MAX_KEY_BYTES:
            return _split_in_arrow(text.strip())
    return iter_pair_batches(zip(text.split(), repeat(1)))


def _split_in_arrow(text: str) -> list[PairBatch]:
    """`text` must be stripped, since Arrow finds an empty word before leading and after trailing whitespace."""
    if not text:
        return []
    is_plain = text.isascii() and not any(separator in text for separator in _ASCII_SEPARATORS)
    split_column = pc.ascii_split_whitespace if is_plain else pc.utf8_split_whitespace
    words = split_column(arrow_buffers.from_bytes([text.encode()]).view(arrow_buffers.STRING)).values
    counts = arrow_buffers.from_numpy(np.ones(len(words), np.int64))
    return [PairBatch(KeyColumn(words.view(arrow_buffers.BINARY)), counts)]
