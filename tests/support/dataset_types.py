"""The types that mypy must infer for datasets. A `type: ignore` marks a line that it must reject."""

from collections.abc import Iterator, Sequence
from typing import Any, assert_type

import zmr
from zmr import Dataset

lines = assert_type(zmr.read_text("in.txt"), Dataset[str])
words = assert_type(lines.flat_map(lambda line: line.split()).filter(lambda word: word.isalpha()), Dataset[str])
counts = assert_type(words.count_by_value(), Dataset[tuple[str, int]])
ratios = assert_type(counts.map_values(lambda count: count / 2), Dataset[tuple[str, float]])

assert_type(zmr.from_items([1]).map(lambda number: [number]).collect(), list[list[int]])
assert_type(zmr.read_warc("crawl").take(1), list[zmr.Response])
assert_type(words.key_by(len).group_by_key(), Dataset[tuple[int, Sequence[str]]])
assert_type(words.zip_with_index().sort_by(lambda pair: pair[1]).limit(1).keys().iter_records(), Iterator[str])
assert_type(words.map_batches(lambda batch: [len(batch)], batch_format="list"), Dataset[int])
assert_type(words.map_batches(lambda batch: batch), Dataset[dict[str, Any]])
assert_type(counts.reduce_by_key(lambda left, right: left + right).persist().values().sum(), int)
assert_type(counts.top_by_key(2), Dataset[tuple[str, list[int]]])
assert_type(counts.aggregate_by_key("", lambda text, count: f"{text}{count}", str.__add__), Dataset[tuple[str, str]])
assert_type(counts.join(ratios), Dataset[tuple[str, tuple[int, float]]])
assert_type(counts.join(ratios, how="left"), Dataset[tuple[str, tuple[int, float | None]]])
assert_type(counts.join(ratios, how="outer"), Dataset[tuple[str, tuple[int | None, float | None]]])
assert_type(counts.join(ratios, how="anti"), Dataset[tuple[str, int]])
assert_type(counts.cogroup(ratios), Dataset[tuple[str, tuple[Sequence[int], Sequence[float]]]])
assert_type(words.write_text("out"), zmr.Report)
assert_type(words.write_text("out", lazy=True), zmr.Sink)

words.map(lambda word: word + 1)  # type: ignore[operator]
words.group_by_key()  # type: ignore[misc]
zmr.read_text("in.txt", encodng="latin-1")  # type: ignore[call-arg]


async def fetch_size(url: str) -> int:
    return len(url)


class Scorer:
    def __call__(self, text: str) -> float:
        return len(text) / 2


assert_type(zmr.read_text("urls").map(fetch_size, max_concurrent_calls=4), zmr.Dataset[int])
assert_type(zmr.read_text("texts").map(Scorer), zmr.Dataset[float])
