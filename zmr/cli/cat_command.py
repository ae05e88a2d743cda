"""`zmr cat`, which prints a job's output records as lines of text."""

import csv
import io
import sys
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from zmr.logs import escape_unprintable


def print_records(directory: str, /) -> None:
    """Print the output records of a completed job, one per line. Records of a binary format are printed as JSON.

    Args:
        directory: The job's output directory.
    """
    from zmr.api.outputs import open_output

    report, records = open_output(directory)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    # A terminal would interpret control characters in the records. A pipe receives them unchanged.
    write = (lambda text: sys.stdout.write(escape_unprintable(text))) if sys.stdout.isatty() else sys.stdout.write
    delimiter = {"csv": ",", "tsv": "\t"}.get(report.format)
    if not delimiter:
        for record in records:
            write((record if report.format == "lines" and isinstance(record, str) else _format_json(record)) + "\n")
        return
    writer = csv.writer(SimpleNamespace(write=write), delimiter=delimiter, lineterminator="\n")
    header = None
    for row in records:
        if isinstance(row, dict) and header != list(row):
            header = list(row)
            writer.writerow(header)
        writer.writerow(row.values() if isinstance(row, dict) else row)


def _format_json(record: Any) -> str:
    try:
        return msgspec.json.encode(record, enc_hook=repr).decode()
    except TypeError, ValueError:
        return escape_unprintable(repr(record))
