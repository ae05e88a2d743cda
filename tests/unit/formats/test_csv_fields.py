"""The numbers, dates and booleans that `types` accepts, and those that it refuses as ambiguous."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, read_records_and_errors, save_file

MAY_1 = date(2024, 5, 1)


def save_column(tmp_path, texts, separator):
    return save_file(tmp_path, f"ID{separator}Value\n" + "".join(f'x{separator}"{text}"\n' for text in texts))


@pytest.mark.parametrize(
    ("column_type", "separator", "values"),
    [
        (int, ",", {"1.0": 1, "-2.00": -2, "1.2E+03": 1200, "\u22125": -5, "\uff11\uff12": 12, " ": None}),
        (int, ",", {"1,200": 1200, "1 234 567": 1234567, "12,34,567": 1234567, "9007199254740993.0": 2**53 + 1}),
        (int, ";", {"1.200": 1200, "3,0": 3}),
        (float, ",", {"1,234.5": 1234.5, "1,234": 1234.0, "1.234": 1.234, "inf": float("inf")}),
        (float, ",", {"1.234": 1.234}),
        (float, ",", {"12,5": 12.5, "1,234": 1.234}),
        (float, ";", {"1.234": 1234.0, "12,5": 12.5, "1.234,5": 1234.5, "1\u00a0234,5": 1234.5, "1,5E3": 1500.0}),
        (float, ";", {"1.234": 1.234, "0.5": 0.5, "1'234.5": 1234.5}),
        (Decimal, ";", {"1.234,50": Decimal("1234.50")}),
        (bool, ",", {"Yes": True, "f": False, "TRUE": True}),
        (date, ",", dict.fromkeys(["1 May 2024", "May 1st, 2024", "01-MAY-2024", "Wed, 1 May 2024"], MAY_1)),
        (date, ",", dict.fromkeys(["2024/05/01", "2024-5-1", "01.05.2024", "2024-05-01 00:00:00"], MAY_1)),
        (date, ",", {"01/05/2024": MAY_1, "31/01/2024": date(2024, 1, 31)}),
        (date, ",", {"5/1/2024": MAY_1, "1/31/2024": date(2024, 1, 31)}),
        (datetime, ",", {"1/31/2024 3:04 PM": datetime(2024, 1, 31, 15, 4), "1 May 2024": datetime(2024, 5, 1)}),
        (datetime, ",", {"2024-05-01 09:00:00 UTC": datetime(2024, 5, 1, 9, tzinfo=UTC)}),
        (time, ",", {"9:05": time(9, 5), "12:30:15 am": time(0, 30, 15)}),
    ],
)
def test_field_is_converted(tmp_path, column_type, separator, values):
    path, reader = save_column(tmp_path, values, separator), zmr.Csv(types={"value": column_type})
    expected = [{"ID": "x", "value": value} for value in values.values()]
    assert read_records(reader, path) == read_records(reader, path, 9) == read_batches(reader, path) == expected


@pytest.mark.parametrize(
    ("column_type", "separator", "texts", "message"),
    [
        (int, ",", ["1.5"], "not an integer"),
        (int, ",", ["1.000"], "decimal="),
        (int, ",", ["1.23457E+11"], "rounded"),
        (float, ",", ["1,234"], "decimal="),
        (float, ";", ["1.234"], "decimal="),
        (float, ",", ["0.5", "1,5"], "decimal mark is '.'"),
        (float, ",", ["1.234", "2.345", "1,5"], "decimal="),
        (float, ",", ["12 kg"], "cannot parse as float"),
        (float, ",", ["n/a"], "null='n/a'"),
        (date, ",", ["01/05/2024"], "date_format="),
        (date, ",", ["31/01/2024", "01/31/2024", "01/05/2024"], "ambiguous"),
        (date, ",", ["1-May-24"], "no century"),
        (date, ",", ["45413"], "serial number"),
        (date, ",", ["2024-05-01 09:30"], "time of day"),
    ],
)
def test_ambiguous_or_invalid_field_is_a_bad_record(tmp_path, column_type, separator, texts, message):
    path = save_column(tmp_path, texts, separator)
    for split_size in (None, 9):
        _, [error] = read_records_and_errors(zmr.Csv(types={"value": column_type}), path, split_size)
        assert f"line {len(texts) + 1}: column 'value' has {texts[-1]!r}" in error and message in error


def test_options_resolve_ambiguous_fields(tmp_path):
    reader = zmr.Csv(types={"day": date, "cost": float}, date_format="%d/%m/%y", decimal=",")
    path = save_file(tmp_path, "day,cost\n01/05/24,1.234\n")
    assert read_records(reader, path) == read_batches(reader, path) == [{"day": MAY_1, "cost": 1234.0}]


@pytest.mark.parametrize(
    ("reader", "content", "expected"),
    [
        (zmr.Csv(types={"n": float}), 'a,n\nx,1.234\ny,"1,5"\n', [{"a": "x", "n": 1.234}]),
        (zmr.Csv(types={"n": int}, separator=";"), "a;n\nx;7\ny;2,000\n", [{"a": "x", "n": 7}]),
    ],
)
def test_one_comma_does_not_decide_the_decimal_mark(tmp_path, reader, content, expected):
    records, [message] = read_records_and_errors(reader, save_file(tmp_path, content))
    assert records == expected and "set decimal=" in message
