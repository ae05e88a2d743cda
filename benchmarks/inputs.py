"""Seeded benchmark inputs, generated once and cached on disk. Each generator yields chunks of lines indefinitely."""

import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
from isal import igzip
from numpy.random import Generator

from zmr.units import MB

_FILE_COUNT = 8
_SMALL_FILE_BYTES = 20_000
_USER_COUNT = 1_000_000
_LATIN_TO_CYRILLIC = {code: code - ord("a") + 0x430 for code in range(ord("a"), ord("z") + 1)}


def _make_vocabulary(rng: Generator, word_count: int) -> np.ndarray:
    letters = rng.integers(97, 123, (word_count, 12), dtype=np.uint8)
    lengths = rng.integers(3, 12, word_count)
    return np.array([bytes(row[:length]).decode() for row, length in zip(letters, lengths, strict=True)], dtype=object)


def _sample_zipf(rng: Generator, rank_count: int, sample_count: int) -> np.ndarray:
    """Return ranks in [0, rank_count), with probability roughly proportional to 1/rank."""
    return (rank_count ** rng.random(sample_count)).astype(np.int64) - 1


def _generate_text(rng: Generator) -> Iterator[str]:
    words = _make_vocabulary(rng, 500_000)
    while True:
        rows = words[_sample_zipf(rng, len(words), 120_000)].reshape(-1, 12)
        yield "".join(" ".join(row) + "\n" for row in rows)


def _generate_links(rng: Generator) -> Iterator[str]:
    """Yield one line per page: its URL, a tab, and the URLs that it links to."""
    words = _make_vocabulary(rng, 50_000)
    hosts, paths = words[rng.integers(0, len(words), (2, 3_000_000))]
    urls = np.array([f"www.{host}.org/{path}" for host, path in zip(hosts, paths, strict=True)], dtype=object)
    while True:
        sources = urls[rng.integers(0, len(urls), 5_000)]
        is_skewed = rng.random(100_000) < 0.5
        ranks = np.where(is_skewed, _sample_zipf(rng, len(urls), 100_000), rng.integers(0, len(urls), 100_000))
        pages = zip(sources, urls[ranks].reshape(-1, 20), strict=True)
        yield "".join(f"{source}\t{' '.join(targets)}\n" for source, targets in pages)


def _generate_sort_records(rng: Generator) -> Iterator[str]:
    """Yield 100-byte lines: a 10-character key, a tab and a payload."""
    while True:
        block = rng.integers(48, 123, (50_000, 100), dtype=np.uint8)
        block[:, 10], block[:, 99] = ord("\t"), ord("\n")
        yield block.tobytes().decode()


def _sample_page_views(rng: Generator, pages: np.ndarray) -> Iterator[tuple[int, int, str, int]]:
    row_count = 20_000
    user_ids, timestamps = rng.integers(0, 400_000, row_count), rng.integers(0, 86_400 * 7, row_count)
    viewed_pages, sizes = pages[_sample_zipf(rng, len(pages), row_count)], rng.integers(1, 90_000, row_count)
    return zip(user_ids.tolist(), timestamps.tolist(), viewed_pages, sizes.tolist(), strict=True)


def _generate_events(rng: Generator) -> Iterator[str]:
    pages = _make_vocabulary(rng, 20_000)
    constant_fields = {"status": 200, "agent": "Mozilla/5.0"}
    while True:
        events = (
            {"user": f"u{user_id:07}", "ts": timestamp, "page": f"/p/{page}", "bytes": size_bytes}
            for user_id, timestamp, page, size_bytes in _sample_page_views(rng, pages)
        )
        yield "".join(json.dumps(event | constant_fields) + "\n" for event in events)


def _generate_table(rng: Generator) -> Iterator[str]:
    """Yield comma-separated lines: user id, timestamp, page, price and a Cyrillic title."""
    pages = _make_vocabulary(rng, 20_000)
    titles = {page: page.translate(_LATIN_TO_CYRILLIC) for page in pages}
    while True:
        yield "".join(
            f"{user_id},{timestamp},{page},{cents / 100},{titles[page]}\n"
            for user_id, timestamp, page, cents in _sample_page_views(rng, pages)
        )


def _generate_blobs(rng: Generator) -> Iterator[str]:
    """Yield lines of a key, a tab and a 1 MB value."""
    while True:
        yield f"{rng.integers(20)}\t{rng.bytes(MB // 2).hex()}\n"


def _generate_graph(rng: Generator) -> Iterator[str]:
    """Yield lines of a page and its ten link targets, which are in the same chunk or an earlier one."""
    for first_id in itertools.count(0, 1000):
        targets = rng.integers(0, first_id + 1000, (1000, 10)).tolist()
        yield "".join(f"p{page_id} p{' p'.join(map(str, row))}\n" for page_id, row in enumerate(targets, first_id))


def _generate_users(rng: Generator) -> Iterator[str]:
    names = _make_vocabulary(rng, 200)
    for first_id in itertools.count(0, 5000):
        yield "".join(f"{user_id},{name}\n" for user_id, name in enumerate(rng.choice(names, 5000), first_id))


def _generate_orders(rng: Generator) -> Iterator[str]:
    """Yield 12-byte lines of a user id and an amount."""
    while True:
        user_ids, amounts = rng.integers(0, _USER_COUNT, 25_000).tolist(), rng.integers(1000, 10_000, 25_000).tolist()
        yield "".join(f"{user_id:06},{cents}\n" for user_id, cents in zip(user_ids, amounts, strict=True))


def _generate_hot_key_orders(rng: Generator) -> Iterator[str]:
    """Yield orders that all have the same user id."""
    return itertools.repeat("".join(f"{42:06},{cents}\n" for cents in rng.integers(1000, 10_000, 25_000)))


def _write_text(path: Path, data: bytes) -> None:
    path.with_suffix(".txt").write_bytes(data)


def _write_gzip(path: Path, data: bytes) -> None:
    path.with_suffix(".txt.gz").write_bytes(igzip.compress(data))


def _write_csv(path: Path, data: bytes) -> None:
    path.with_suffix(".csv").write_bytes(b"user,ts,page,price,title\n" + data)


def _write_parquet(path: Path, data: bytes) -> None:
    options = pyarrow.csv.ReadOptions(column_names=["user", "ts", "page", "price", "title"])
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.BufferReader(data), options), path.with_suffix(".parquet"))


def _write_small_files(path: Path, data: bytes) -> None:
    lines = data.splitlines(keepends=True)
    lines_per_file = math.ceil(len(lines) * _SMALL_FILE_BYTES / len(data))
    for start in range(0, len(lines), lines_per_file):
        _write_text(path.with_name(f"{path.name}-{start:09}"), b"".join(lines[start : start + lines_per_file]))


@dataclass(frozen=True)
class _InputSpec:
    generate_chunks: Callable[[Generator], Iterator[str]]
    write_file: Callable[[Path, bytes], None] = _write_text
    exact_size: bool = False
    """Whether to round the file size up to a line boundary rather than a chunk boundary."""


_INPUT_SPECS = {
    "text": _InputSpec(_generate_text),
    "links": _InputSpec(_generate_links),
    "records": _InputSpec(_generate_sort_records),
    "events": _InputSpec(_generate_events),
    "table": _InputSpec(_generate_table),
    "blobs": _InputSpec(_generate_blobs),
    "graph": _InputSpec(_generate_graph),
    "users": _InputSpec(_generate_users),
    "orders": _InputSpec(_generate_orders),
    "hot-orders": _InputSpec(_generate_hot_key_orders),
    "exact-records": _InputSpec(_generate_sort_records, exact_size=True),
    "gzip": _InputSpec(_generate_text, _write_gzip),
    "small-files": _InputSpec(_generate_text, _write_small_files),
    "csv": _InputSpec(_generate_table, _write_csv),
    "parquet": _InputSpec(_generate_table, _write_parquet),
}


def prepare_input(data_directory: Path, input_name: str, size_bytes: float) -> Path:
    """Return the input's directory, generating it if needed: `size_bytes` of text, plus up to one chunk per file."""
    directory = data_directory / f"{input_name}-{size_bytes / MB:g}MB"
    if not directory.exists():
        staging_directory = directory.with_name(directory.name + ".unfinished")
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        spec = _INPUT_SPECS[input_name]
        chunks = spec.generate_chunks(np.random.default_rng(1))
        for index in range(_FILE_COUNT):
            data = _concatenate_chunks(chunks, size_bytes / _FILE_COUNT, spec.exact_size)
            spec.write_file(staging_directory / f"in-{index}", data)
        staging_directory.rename(directory)
    return directory


def _concatenate_chunks(chunks: Iterator[str], size_bytes: float, exact_size: bool) -> bytes:
    data = bytearray(next(chunks).encode())
    should_truncate = exact_size or len(data) > size_bytes
    while len(data) < size_bytes:
        data += next(chunks).encode()
    if should_truncate:
        del data[data.index(b"\n", max(0, int(size_bytes) - 1)) + 1 :]
    return bytes(data)
