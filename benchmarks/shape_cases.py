"""The cases of the `shapes` benchmark. Each runs one job sequentially."""

import dataclasses
import enum
import operator
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import zmr

_RECORDS_PER_KEY = 10
_KEY_STRIDE = 7919
"""A prime, which scatters the records of each key."""
_WINDOW_LENGTH = 100_000
_SMALL_MEMORY = "32MB"
"""With this limit, a group of 25,000 integers is on disk."""
_START_TIME = datetime(2024, 1, 1)
_START_DATE = _START_TIME.date()


class Point(NamedTuple):
    """A named tuple, as a key or a value."""

    x: int
    y: str


@dataclasses.dataclass(frozen=True)
class Account:
    """A frozen dataclass, as a key or a value."""

    id: int
    region: str


class Color(enum.Enum):
    """An enum, as a key or a value."""

    RED = 0
    GREEN = 1


_COLORS = list(Color)


class Inputs:
    """The same `record_count` integers, in a text file and as a column of an Arrow table and a Parquet file."""

    def __init__(self, directory: Path, record_count: int) -> None:
        directory.mkdir()
        self.record_count = record_count
        numbers = np.arange(record_count) * _KEY_STRIDE % max(1, record_count // _RECORDS_PER_KEY)
        self.text_path, self.parquet_path = directory / "numbers.txt", directory / "numbers.parquet"
        self.text_path.write_text("".join(f"{number}\n" for number in numbers.tolist()))
        columns = {"id": numbers.astype(np.int32), "price": numbers / 4, "name": numbers.astype(str)}
        self.table = pa.table(columns | {"time": numbers.astype("datetime64[ms]")})
        pq.write_table(self.table, self.parquet_path)
        self.output: dict[str, Any] = {"path": directory / "output", "overwrite": True, "sequential": True}

    def read_numbers(self) -> zmr.Dataset[int]:
        """Return the integers of the text file."""
        return zmr.read_text(self.text_path).map(int)

    def read_pairs(self) -> zmr.Dataset[tuple[int, int]]:
        """Return a pair for each integer."""
        return zmr.read_text(self.text_path).map(lambda line: (int(line), len(line)))

    def read_rows(self) -> zmr.Dataset[Any]:
        """Return the rows of the Parquet file."""
        return zmr.read_parquet(self.parquet_path)


type Case = Callable[[Inputs], object]


def _count_values(_key: Any, values: Sequence[Any]) -> Iterator[int]:
    yield len(values)


def _make_job_case(make_output: Callable[[int], Any], memory: str = "512MB", **fields: Any) -> Case:
    def map_line(line: str) -> Iterator[Any]:
        yield make_output(int(line))

    job = zmr.Job(map=map_line, **{"reduce": _count_values} | fields)
    return lambda inputs: zmr.run(
        job, input=inputs.text_path, output=inputs.output["path"], overwrite=True, sequential=True, memory=memory
    )


def _make_key_case(make_key: Callable[[int], Any]) -> Case:
    return _make_job_case(lambda number: (make_key(number), 1))


def _make_value_case(make_value: Callable[[int], Any], **fields: Any) -> Case:
    return _make_job_case(lambda number: (number, make_value(number)), **fields)


def _make_writer_case(make_record: Callable[[int], Any], writer: str = "jsonl") -> Case:
    return _make_job_case(make_record, reduce=None, reducers=0, write=writer)


def _make_large_group_case(reduce_values: Callable[[Sequence[int]], int]) -> Case:
    def reduce_group(_key: int, values: Sequence[int]) -> Iterator[int]:
        yield reduce_values(values)

    return _make_job_case(lambda number: (0, number), _SMALL_MEMORY, reduce=reduce_group)


def _make_local_class() -> type:
    class Visit:
        def __init__(self, number: int) -> None:
            self.number = number

    return Visit


def _sum_windows(values: Sequence[int]) -> int:
    return sum(values[index] - values[max(0, index - _WINDOW_LENGTH)] for index in range(len(values)))


def _merge_sets(sets: Iterable[set[int]]) -> set[int]:
    return set().union(*sets)


def _make_unique_set() -> Callable[[int], tuple[int, set[int]]]:
    return lambda _: (0, {time.monotonic_ns()})


def _count_persisted(dataset: zmr.Dataset[Any]) -> int:
    return dataset.persist().count(sequential=True)


CASES: dict[str, Case] = {
    "integer keys": _make_key_case(lambda number: number),
    "20-tuple keys": _make_key_case(lambda number: (number,) * 20),
    "named tuple keys": _make_key_case(lambda number: Point(number, "a")),
    "tuple keys with None": _make_key_case(lambda number: (number, "a" if number % 2 else None)),
    "(date, str) keys": _make_key_case(lambda number: (date.fromordinal(number + 1), "a")),
    "(float, int) keys": _make_key_case(lambda number: (number / 4, 1)),
    "nested tuple keys": _make_key_case(lambda number: ((number, "a"), 1)),
    "variable-length keys": _make_key_case(lambda number: (number, "a", "b")[: 1 + number % 3]),
    "optional str keys": _make_key_case(lambda number: str(number) if number % 100 else None),
    "mixed keys": _make_key_case(lambda number: str(number) if number % 2 else number),
    "datetime keys": _make_key_case(lambda number: _START_TIME + timedelta(0, number)),
    "aware datetime keys": _make_key_case(lambda number: datetime.fromtimestamp(number, UTC)),
    "Decimal keys": _make_key_case(lambda number: Decimal(number) / 100),
    "UUID keys": _make_key_case(lambda number: uuid.UUID(int=number)),
    "128-bit keys": _make_key_case(lambda number: number * 3**70),
    "(enum, int) keys": _make_key_case(lambda number: (_COLORS[number % 2], number)),
    "dataclass keys": _make_key_case(lambda number: Account(number, "a")),
    "frozenset keys": _make_key_case(lambda number: frozenset((number, -1))),
    "NumPy keys": _make_key_case(np.int64),
    "local class values": _make_value_case(_make_local_class()),
    "defaultdict values": _make_value_case(lambda number: defaultdict(lambda: 0, a=number)),
    "dataclass values": _make_value_case(lambda number: Account(number, "a")),
    "named tuple values": _make_value_case(lambda number: Point(number, "a")),
    "enum values": _make_value_case(lambda number: _COLORS[number % 2]),
    "datetime values": _make_value_case(lambda number: _START_TIME + timedelta(0, number)),
    "Decimal values": _make_value_case(Decimal),
    "dict values": _make_value_case(lambda number: {"id": number, "name": "a"}),
    "list values": _make_value_case(lambda number: [number, 1, 2]),
    "Counter values": _make_value_case(lambda number: Counter(a=number)),
    "NumPy array values": _make_value_case(lambda _: np.zeros(8)),
    "int and float values": _make_value_case(lambda number: number if number % 3 else 0.5),
    "NumPy scalar sum": _make_value_case(np.float64, combine=sum),
    "float sum": _make_value_case(lambda number: number / 3, combine=sum),
    "sliding window": _make_large_group_case(_sum_windows),
    "adjacent values": _make_large_group_case(lambda values: sum(map(operator.sub, values[1:], values, strict=False))),
    "reversed values": _make_large_group_case(lambda values: sum(reversed(values))),
    "set union of a hot key": _make_job_case(_make_unique_set(), _SMALL_MEMORY, combine=_merge_sets),
    "flat dicts to JSONL": _make_writer_case(lambda number: {"id": number, "name": "a", "price": 0.5}),
    "dicts with None to JSONL": _make_writer_case(lambda number: {"id": number, "name": None, "price": 0.5}),
    "dicts with dates to JSONL": _make_writer_case(lambda number: {"id": number, "day": _START_DATE}),
    "dataclasses to JSONL": _make_writer_case(lambda number: Account(number, "a")),
    "named tuples to JSONL": _make_writer_case(lambda number: Point(number, "a")),
    "dicts to CSV": _make_writer_case(lambda number: {"id": number, "name": "a"}, "csv"),
    "dicts to Parquet": _make_writer_case(lambda number: {"id": number, "name": "a"}, "parquet"),
    "Parquet count": lambda inputs: inputs.read_rows().count(sequential=True),
    "Parquet to_arrow": lambda inputs: inputs.read_rows().to_arrow(sequential=True),
    "Parquet persist": lambda inputs: _count_persisted(inputs.read_rows()),
    "Parquet copy": lambda inputs: inputs.read_rows().write_parquet(**inputs.output),
    "Parquet sample": lambda inputs: inputs.read_rows().sample(0.01).count(sequential=True),
    "from_arrow batches": lambda inputs: zmr.from_arrow(inputs.table).map_batches(pa.table).to_arrow(sequential=True),
    "sample": lambda inputs: inputs.read_numbers().sample(0.01).count(sequential=True),
    "small left join": lambda inputs: zmr.from_items([(1, 1)]).join(inputs.read_pairs()).count(sequential=True),
    "aggregate_by_key": lambda inputs: (
        inputs.read_pairs().aggregate_by_key(0, operator.add, operator.add).count(sequential=True)
    ),
    "top_by_key": lambda inputs: inputs.read_pairs().top_by_key(3).count(sequential=True),
    "distinct tuples": lambda inputs: inputs.read_pairs().distinct().count(sequential=True),
    "sort rows": lambda inputs: inputs.read_rows().sort_by(operator.itemgetter("id")).count(sequential=True),
}
