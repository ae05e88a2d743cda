"""Count the occurrences of each word.

zmr submit zmr.examples.word_count --input books/ --output counts/
"""

from collections.abc import Iterator

import zmr


def split_words(line: str) -> Iterator[tuple[str, int]]:
    """Yield each word of `line` with a count of 1."""
    for word in line.split():
        yield word, 1


job = zmr.Job(read="lines", map=split_words, combine=sum, write="tsv")
