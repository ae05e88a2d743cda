"""Count the requests for each URL in Apache or nginx access logs, and sort the URLs by descending count.

zmr submit zmr.examples.url_counts --input 'logs/access.log*' --output urls/
"""

import re
from collections.abc import Iterator, Sequence

import zmr

REQUEST_PATTERN = re.compile(r'\] "[A-Z]+ ([^ ?"]+)')


def extract_url(line: str) -> Iterator[tuple[str, int]]:
    """Yield the requested path, without its query string, and a count of 1."""
    if request := REQUEST_PATTERN.search(line):
        yield request[1], 1
    else:
        zmr.count("lines without a request")


def key_by_count(url_count: tuple[str, int]) -> Iterator[tuple[int, str]]:
    """Key the URL by its negated count, because keys are sorted in ascending order."""
    url, count = url_count
    yield -count, url


def restore_counts(negated_count: int, urls: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield each of `urls` with its original count."""
    for url in urls:
        yield url, -negated_count


job = zmr.Job(read="lines", map=extract_url, combine=sum).then(
    map=key_by_count, reduce=restore_counts, sort_values=True, partition="range", write="tsv"
)
