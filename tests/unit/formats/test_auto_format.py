"""Without `read=`, a zmr output is read in the format that its `_SUCCESS` names."""

import os
from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

import zmr

ROWS = [{"name": f"é {index}", "day": date(2024, 1, 1 + index % 2)} for index in range(40)]
TEXT_ROWS = [row | {"day": str(row["day"])} for row in ROWS]
PLAIN_VALUES = [{1}, Decimal("1.5"), UUID(int=1), Counter("aab"), datetime(2024, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))]


class CreateDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_output(path, records, writer):
    job = zmr.Job(map=lambda _: records, reducers=0, write=writer)
    (path.parent / "line.txt").write_text("line")
    zmr.run(job, input=path.parent / "line.txt", output=path, sequential=True)


@pytest.mark.parametrize(
    ("writer", "records"),
    [
        (zmr.Jsonl(compression="gzip"), TEXT_ROWS),
        (zmr.Csv(separator=";", encoding="utf-16"), TEXT_ROWS),
        (zmr.Lines(encoding="latin-1"), ["é"]),
        (zmr.Parquet(by="day"), sorted(ROWS, key=lambda row: row["day"])),
        (zmr.Zmr(), PLAIN_VALUES),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_output_is_read_in_its_own_format(tmp_path, writer, records):
    write_output(tmp_path / "first", records, writer)
    job = zmr.Job(map=lambda record: [record], reducers=0, write="zmr")

    zmr.run(job, input=tmp_path / "first", output=tmp_path / "second", split_size=300, sequential=True)

    assert list(zmr.read(tmp_path / "second")) == records


def test_other_files_and_an_explicit_format_are_unaffected(tmp_path):
    write_output(tmp_path / "out", [[1]], "jsonl")

    assert zmr.read_records([tmp_path / "out", tmp_path / "line.txt"]).collect(sequential=True) == ["line", [1]]
    assert zmr.read_records(tmp_path / "out", "lines").collect(sequential=True) == ["[1]"]


def test_pickled_code_runs_only_with_an_explicit_format(tmp_path):
    (tmp_path / "line.txt").write_text("line")
    job = zmr.Job(map=lambda _: [CreateDirectory(tmp_path / "marker")], reducers=0, write="zmr")
    zmr.run(job, input=tmp_path / "line.txt", output=tmp_path / "out", sequential=True)

    with pytest.raises(zmr.ZmrError, match=r"posix\.mkdir.*If you trust the file"):
        zmr.read_records(tmp_path / "out").collect(sequential=True)
    assert not (tmp_path / "marker").exists()
    assert zmr.read_records(tmp_path / "out", "zmr").collect(sequential=True) == [None]
    assert (tmp_path / "marker").exists()
