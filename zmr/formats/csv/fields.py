"""The conversion of fields to the types in `types`."""

import datetime
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from zmr.formats.csv.dates import DateSyntax, detect_day_first, parse_time
from zmr.formats.csv.numbers import NumberSyntax, detect_decimal_mark
from zmr.formats.csv.options import CsvOptions
from zmr.formats.scalars import PARSERS

_BOOLEANS = dict.fromkeys(("yes", "y", "t", "1.0"), True) | dict.fromkeys(("no", "n", "f", "0.0"), False)
_COMMON_NULL_TEXTS = frozenset({"\\n", "null", "na", "n/a", "#n/a", "none", "nan", "nil", "-"})


class FieldParser(NamedTuple):
    """Converts the fields of one column."""

    column: Any
    column_type: Any
    parse_standard: Callable[[str], Any]
    """Parses the usual syntax quickly, and raises any exception for other text."""
    parse_other: Callable[[str], Any] | None = None

    def convert_field(self, text: str | None) -> Any:
        """Return the value of `text`, or raise ValueError."""
        if text is None or (not text and self.column_type is not str):
            return None
        with suppress(Exception):
            return self.parse_standard(text)
        cause = ""
        if self.parse_other:
            if text.isspace():
                return None
            try:
                return self.parse_other(text)
            except (ValueError, ArithmeticError) as error:
                cause = str(error)
        if text.strip().lower() in _COMMON_NULL_TEXTS:
            cause = f"set null={text!r} if it is a missing value"
        type_name = getattr(self.column_type, "__name__", "its type")
        message = f"column {self.column!r} has {text!r:.200}, which types= cannot parse as {type_name}"
        raise ValueError(f"{message}: {cause}" if cause else message)


def create_standard_parser(column: Any, column_type: Any) -> FieldParser:
    """Return a parser that accepts only Python's syntax for `column_type`."""
    return FieldParser(column, column_type, PARSERS.get(column_type, column_type))


def create_field_parsers(
    columns: dict[int, Any], options: CsvOptions, separator: str, rows: list[list[str]]
) -> dict[int, FieldParser]:
    """Return a parser for each field index and key of `types` in `columns`.

    `rows` are the data rows of the sample, which determine the decimal mark and the order of day and month.
    """
    number_indexes = [index for index, column in columns.items() if options.types[column] in (int, float, Decimal)]
    number_texts = [text for index in number_indexes for text in _list_values(rows, index)]
    has_semicolons = separator == ";"
    expects_comma = has_semicolons and options.separator is None
    mark = options.decimal or detect_decimal_mark(number_texts, expects_comma)
    numbers = NumberSyntax(mark, expects_comma, has_semicolons)
    parsers = {}
    for index, column in columns.items():
        column_type: Any = options.types[column]
        parser = create_standard_parser(column, column_type)
        if index in number_indexes:
            parse_other = {int: numbers.parse_int, float: numbers.parse_float}.get(column_type, numbers.parse_decimal)
            parser = parser._replace(parse_other=parse_other)
            if column_type is not int and not numbers.is_python_compatible:
                parser = parser._replace(parse_standard=parse_other)
        elif column_type in (datetime.date, datetime.datetime):
            dates = DateSyntax(options.date_format, detect_day_first(_list_values(rows, index)))
            parse_date = dates.parse_date if column_type is datetime.date else dates.parse_datetime
            parser = parser._replace(parse_other=parse_date)
            if options.date_format:
                parser = parser._replace(parse_standard=parse_date)
        elif column_type is datetime.time:
            parser = parser._replace(parse_other=parse_time)
        elif column_type is bool:
            parser = parser._replace(parse_other=_parse_boolean)
        parsers[index] = parser
    return parsers


def _list_values(rows: list[list[str]], index: int) -> list[str]:
    return [row[index].strip() for row in rows if len(row) > index]


def _parse_boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise ValueError
    return value
