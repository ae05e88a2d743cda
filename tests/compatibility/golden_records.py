"""The records that the golden outputs hold."""

import datetime
import decimal
from zoneinfo import ZoneInfo

import zmr

LINES = ["plain", "", "naïve 東京", "tab\tand, comma"]
JSON_VALUES = [["pair", 1], {"nested": {"list": [1.5, None, True]}}, "text", 2**70]
TEXT_ROWS = [{"name": "Ada", "note": 'comma, "quote"\nnewline'}, {"name": "Bø", "note": ""}]
TYPED_ROWS = [
    {"id": 1, "day": datetime.date(2024, 5, 1), "tags": ["a", "b"], "score": 0.5, "blob": b"\x00\xff"},
    {"id": 2, "day": datetime.date(2024, 5, 2), "tags": [], "score": None, "blob": b""},
]
PARTITIONED_ROWS = [{"id": 1, "day": datetime.date(2024, 5, 1)}, {"id": 2, "day": datetime.date(2024, 5, 2)}]
PYTHON_VALUES = [
    ("tuple", 1, 1.0, True, None, b"bytes"),
    {"set": {1, 2}, "decimal": decimal.Decimal("1.50")},
    datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    zmr.File("/data/a.txt", b"content"),
    zmr.Response("http://example.com/", 200, {"content-type": "text/html"}, b"<p>"),
]
SHUFFLE_KEYS = [
    *(None, True, 0, -1, 2**63, 1.5, "", "a", "naïve", b"", b"\x00", ("a", 1), (("nested",), None)),
    *("x" * length for length in (3, 4, 8, 9, 16, 17, 32, 33, 64, 65, 200)),
    datetime.date(2024, 5, 1),
    datetime.datetime(2024, 5, 1, 12),
    datetime.datetime(2024, 5, 1, 12, tzinfo=datetime.UTC),
    datetime.time(12, 30),
    datetime.timedelta(seconds=90),
    *range(100, 140),
    *(f"word-{index}" for index in range(40)),
]

OUTPUTS = {
    "lines": (zmr.Lines(), LINES),
    **{f"lines-{codec}": (zmr.Lines(compression=codec), LINES) for codec in ("gzip", "zstd", "bz2", "xz", "lz4")},
    "empty-gzip": (zmr.Lines(compression="gzip"), []),
    "jsonl": (zmr.Jsonl(), JSON_VALUES),
    "jsonl-one-array": (zmr.Jsonl(), [[{"a": 1}, {"b": 2}]]),
    "jsonl-partitioned": (zmr.Jsonl(by="day"), PARTITIONED_ROWS),
    "csv": (zmr.Csv(), TEXT_ROWS),
    "csv-one-column": (zmr.Csv(), [{"name": "Ada"}, {"name": ""}, {"name": "Bo"}]),
    "csv-semicolon-tuples": (zmr.Csv(separator=";"), [("a", "1;2"), ("b", "3")]),
    "tsv": (zmr.Tsv(), TEXT_ROWS),
    "parquet": (zmr.Parquet(), TYPED_ROWS),
    "parquet-partitioned": (zmr.Parquet(by="day"), TYPED_ROWS),
    "zmr": (zmr.Zmr(), PYTHON_VALUES),
}
"""The writer and the records of each output, by directory name."""


def write_shuffled_keys(cluster, input_path, output_directory):
    """Write `SHUFFLE_KEYS` to seven hash partitions."""
    pairs = [(key, None) for key in SHUFFLE_KEYS]
    job = zmr.Job(map=lambda _: pairs, reduce=lambda key, _: [repr(key)], reducers=7, write="lines")
    cluster.run(job, input=input_path, output=output_directory)
