"""Select the lines that match a regular expression. There is no shuffle.

zmr submit zmr.examples.grep --param pattern='ERROR|FATAL' --input logs/ --output errors/
"""

import re
from collections.abc import Iterator

import zmr


def job(pattern: str, ignore_case: bool = False) -> zmr.Job:
    """Return a map-only job that outputs the lines that contain a match of `pattern`."""
    search = re.compile(pattern, re.IGNORECASE if ignore_case else 0).search

    def filter_line(line: str) -> Iterator[str]:
        if search(line):
            yield line

    return zmr.Job(read="lines", map=filter_line, reducers=0, write="lines")
