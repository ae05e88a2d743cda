"""Build an inverted index: for each word, its number of occurrences in each file.

zmr submit zmr.examples.inverted_index --input books/ --output index/
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import zmr

WORD_PATTERN = re.compile(r"\w+")


def extract_words(line: str) -> Iterator[tuple[str, str]]:
    """Yield each word of `line` with the path of the input file."""
    path = zmr.position().path
    for word in WORD_PATTERN.findall(line.casefold()):
        yield word, path


def build_postings(word: str, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the index entry of `word`."""
    yield {"word": word, "files": Counter(paths)}


job = zmr.Job(read="lines", map=extract_words, reduce=build_postings)
