"""Rows of Parquet files and Arrow tables stay in Arrow, with their types, unless a record function needs them."""

from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from zmr.formats.blocks import ArrowBlock

ROW_COUNT = 60
TABLE = pa.table(
    {
        "id": pa.array(range(ROW_COUNT), pa.int16()),
        "time": pa.array([datetime(2024, 1, 1)] * ROW_COUNT, pa.timestamp("ms")),
        "price": pa.array([Decimal("1.50")] * ROW_COUNT, pa.decimal128(12, 2)),
        "missing": pa.nulls(ROW_COUNT, pa.float32()),
        "name": pa.array(["a", "b"] * (ROW_COUNT // 2)).dictionary_encode(),
    }
)
OPTIONS = {"sequential": True}


@pytest.fixture(params=["parquet", "table"])
def rows(request, tmp_path):
    if request.param == "table":
        return zmr.from_arrow(TABLE)
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=25)
    return zmr.read_parquet(tmp_path / "rows.parquet")


def test_rows_keep_their_types_and_never_become_dicts(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(ArrowBlock, "to_records", None)
    sampled_ids = zmr.from_items(range(ROW_COUNT)).sample(0.5).collect(**OPTIONS)

    assert rows.count(**OPTIONS) == ROW_COUNT
    assert rows.limit(30).to_arrow(**OPTIONS) == TABLE[:30]
    assert rows.sample(0.5).to_arrow(**OPTIONS) == TABLE.take(sampled_ids)
    rows.write_parquet(tmp_path / "copy", **OPTIONS)
    assert pq.read_table(tmp_path / "copy").drop_columns("name") == TABLE.drop_columns("name")
    assert rows.persist().to_arrow(**OPTIONS) == TABLE
    assert rows.map_batches(pa.table, batch_size=7).repartition(2).to_arrow(**OPTIONS) == TABLE


def test_stored_rows_mix_with_other_records(rows):
    mixed = rows.union(zmr.from_items([5])).persist()

    assert mixed.collect(**OPTIONS) == [*TABLE.to_pylist(), 5]
    assert mixed.limit(ROW_COUNT + 1).collect(**OPTIONS)[-1] == 5


def test_tables_with_different_types_get_common_ones():
    tables = [pa.table({"x": pa.array([1], arrow_type)}) for arrow_type in (pa.int8(), pa.int32())]

    assert zmr.from_arrow(tables[0]).union(zmr.from_arrow(tables[1])).to_arrow(**OPTIONS)["x"].to_pylist() == [1, 1]


def test_string_views_can_be_sampled():
    table = pa.table({"text": pa.array(["a" * 20, "b"], pa.string_view())})

    assert zmr.from_arrow(table).sample(1).collect(**OPTIONS) == table.to_pylist()


def test_size_limit_of_collect_counts_the_fields_of_compact_rows():
    flags = zmr.from_arrow(pa.table({str(index): [True] * 1000 for index in range(100)})).persist()

    assert len(flags.to_arrow(max_size="1MB", **OPTIONS)) == 1000
    with pytest.raises(zmr.UsageError, match="exceeds the limit"):
        flags.collect(max_size="1MB", **OPTIONS)
