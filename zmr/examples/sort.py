"""Sort lines. Range partitioning makes the concatenation of the output files sorted too.

zmr submit zmr.examples.sort --input records/ --output sorted/
"""

from collections.abc import Iterator, Sequence
from itertools import repeat

import zmr


def key_by_line(line: str) -> Iterator[tuple[str, int]]:
    """Yield `line` as a key, because the shuffle sorts by key."""
    yield line, 1


def repeat_line(line: str, counts: Sequence[int]) -> Iterator[str]:
    """Yield `line` once for each occurrence in the input."""
    return repeat(line, len(counts))


job = zmr.Job(read="lines", map=key_by_line, reduce=repeat_line, partition="range", write="lines")
