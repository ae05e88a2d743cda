"""Detects the separator of a CSV file, and the row that is its header. An ambiguous file raises ValueError."""

import re
from itertools import pairwise

from zmr.formats.csv.dialect import get_dialect
from zmr.formats.csv.options import CsvOptions
from zmr.formats.csv.sample import Row, Sample, Table

_COMMON_SEPARATORS = ",;\t|"
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d{1,4}[/.]\d\d?[/.]\d{2,4})([T ].*)?")
_NUMBER_OR_DATE = re.compile(rf"[-+]?\d+([.,]\d+)*|{_DATE.pattern}")
_YEAR = re.compile(r"(1[789]|2[01])\d\d")
_YEAR_INTERVALS = (1, 2, 4, 5, 10)
_MISSING_VALUE = re.compile(r"n/?a|nan|null|none|\\N|-+|\?|#.*[!?]|#N/A", re.IGNORECASE)
_NON_DECIMAL_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_IDENTIFIER = re.compile(r"[a-z_][a-z0-9_]*")
_ADDRESS_OR_ASSIGNMENT = re.compile(r"^/|://|\\|\w@\w|\w=")


def find_table(sample: Sample, options: CsvOptions, encoding: str) -> tuple[Table, int]:
    """Return the sample as its separator parses it, and the index of the header or, without one, of the first row."""
    declared = options.separator or sample.declared_separator
    separators = [declared] if declared else dict.fromkeys(options.delimiter + _COMMON_SEPARATORS)
    quote, data = options.quote_character, sample.join_first_lines()
    default, *others = [
        Table(sample, get_dialect(separator, quote, options.escape, _may_be_padded(data, separator, options)), encoding)
        for index, separator in enumerate(separators)
        if index == 0 or (separator.encode() in data and separator not in (quote, options.escape))
    ]
    if not default.rows:
        return default, 0
    if options.names and not options.header:
        return _find_named_table([default, *others], options)
    table = _choose_table(default, others, sample, options)
    if options.header is False:
        # Without a header, a TSV file of one column looks like CSV whenever its values have commas.
        is_detected = options.delimiter != "\t" and all(map(table.is_aligned, table.rows))
        return table if is_detected else default, 0
    try:
        header_index = 0 if options.skip_lines else _find_header(table, table is default, sample, options)
    except ValueError:
        if not options.header:
            raise
        header_index = 0
    return (default, 0) if len(table.rows[header_index].fields) == 1 else (table, header_index)


def _may_be_padded(data: bytes, separator: str, options: CsvOptions) -> bool:
    """Return whether padding could change how the quotes in `data` are parsed."""
    quote = (options.quote_character or "").encode()
    if options.separator or not quote or separator == " ":
        return False
    return separator.encode() + b" " + quote in data or b"  " + quote in data or quote + b" " in data


def _find_named_table(tables: list[Table], options: CsvOptions) -> tuple[Table, int]:
    """Use the count of `names` to choose the separator. A row that equals them is the header."""
    names = [name.strip().casefold() for name in options.names or ()]
    for table in tables:
        if options.header is None:
            for index, row in enumerate(table.rows):
                if [field.casefold() for field in row.fields[: row.used_count]] == names:
                    return table, index
                if row.filled_count > 1 or len(names) == 1 or (table.is_aligned(row) and table.width == 1):
                    break
        if table.rows and table.rows[0].used_count <= len(names) <= len(table.rows[0].fields):
            return table, 0
    return tables[0], 0


def _choose_table(default: Table, others: list[Table], sample: Sample, options: CsvOptions) -> Table:
    """Return the table in which the most rows have the same columns."""
    others = [table for table in others if table.width > 1]
    if not others:
        return default
    tables = [default, *others] if default.width > 1 or len(default.rows[0].fields) > 1 else others
    scores = list(map(_score_table, tables))
    best, *tied_tables = (table for table, score in zip(tables, scores, strict=True) if score == max(scores))
    # A pipe is common inside values, and a tab is not.
    tied_tables = [table for table in tied_tables if table.dialect.separator != "|"]
    if not tied_tables or best.dialect.separator == "\t" or len(best.rows) == 1:
        return best
    alternative, has_header = tied_tables[0], options.header is not False
    if best.dialect.separator == ",":
        values = (field for row in alternative.rows[has_header:] for field in row.fields)
        has_decimal_commas = not any(map(_NON_DECIMAL_COMMA.search, values))
        if has_decimal_commas and has_header and b", " in sample.lines[alternative.rows[0].first_line]:
            return alternative
        if not (has_decimal_commas or has_header):
            return best
    choices = " or ".join(f"separator={table.dialect.separator!r}" for table in (best, alternative))
    raise ValueError(f"two separators divide every row equally: set {choices}")


def _score_table(table: Table) -> tuple[int, int, int]:
    if table.width == 1:
        return 1, -len(table.rows), 0
    is_aligned = list(map(table.is_aligned, table.rows))
    first_index = is_aligned.index(True)
    return is_aligned.count(True), -is_aligned[first_index:].count(False), -first_index


def _find_header(table: Table, has_default_separator: bool, sample: Sample, options: CsvOptions) -> int:
    """Return the index of the header. Rows before it are skipped only on evidence that they are not data."""
    first = table.rows[0]
    # A data frame's index column has no name.
    is_complete = table.is_aligned(first) and "" not in first.fields[1 : table.used_width]
    if table.width == 1 or is_complete or _has_typed_name(first, options):
        return 0
    index = _find_header_candidate(table)
    if not index:
        return 0
    header, preamble = table.rows[index], table.rows[:index]
    aligned_rows = [row for row in preamble if table.is_aligned(row) and row.filled_count > 1]
    # Some programs start their header with `#`, as in `#id,name`.
    may_be_header = first in aligned_rows or not has_default_separator
    is_commented = all(row.fields[0].startswith("#") for row in preamble) and not (
        may_be_header and _IDENTIFIER.fullmatch(first.fields[0][1:].lower())
    )
    if _has_typed_name(header, options) or is_commented:
        return index
    typed_columns = [column for column in range(table.width) if _is_typed_column(table, column, index + 1)]
    is_separated = header.follows_blank_row and not all(row.follows_blank_row for row in table.rows[index + 1 :])
    if any(row.filled_count > 1 for row in preamble):
        if is_separated and all(row.used_count < table.used_width for row in aligned_rows):
            return index
        is_sparse = all(2 * row.filled_count <= table.used_width + 1 and not _has_data(row) for row in aligned_rows)
        if not (typed_columns and is_sparse):
            return 0
        return index if is_separated else _resolve_partial_header(table, index, typed_columns)
    # With the default separator, the file is one valid column, whose values may contain the other separator.
    may_be_one_column = not has_default_separator and len(first.fields) == 1 and not is_separated
    if may_be_one_column and (options.delimiter == "\t" or _is_column_of_lists(table, index, bool(typed_columns))):
        return 0
    if typed_columns or is_separated:
        return index
    return _resolve_text_only_title(table, index, has_default_separator, sample)


def _is_column_of_lists(table: Table, index: int, has_typed_columns: bool) -> bool:
    """Return whether the first row names one column, whose values contain the separator, as tags and paths do."""
    rows = table.rows[index:]
    is_identifier = _IDENTIFIER.fullmatch(table.rows[0].fields[0].removeprefix("#"))
    if is_identifier or len(rows) == 1 or not all(map(table.is_aligned, rows)):
        return True
    if any(map(_ADDRESS_OR_ASSIGNMENT.search, rows[0].fields)):
        return not has_typed_columns
    names = set(rows[0].fields) - {""}
    return not has_typed_columns and any(names.intersection(row.fields) for row in rows[1:])


def _resolve_partial_header(table: Table, index: int, typed_columns: list[int]) -> int:
    """Decide whether a first row that does not name every column is the header, or precedes the one at `index`."""
    first = table.rows[0]
    if index == 1 and len(first.fields) == table.width - 1:  # R writes no name for the column of row names.
        return 0
    is_prose = not table.is_aligned(first) and any(" " in field for field in first.fields)
    if len(typed_columns) > 1 or is_prose:
        return index
    # The only evidence is one text above numbers, which may also be a value such as `absent`.
    raise _make_title_error(table.dialect.separator.join(first.fields), table.rows[index])


def _make_title_error(title: str, header: Row) -> ValueError:
    return ValueError(
        f"{title!r:.100} may be a title or the header: set skip_lines= if the header is {header.fields!r:.200}, "
        "otherwise header=True"
    )


def _find_header_candidate(table: Table) -> int:
    """Return the index of the last row of names at or before the first of the fullest rows, or 0."""
    filled_counts = [row.filled_count if table.is_aligned(row) else 0 for row in table.rows]
    for index in range(filled_counts.index(max(filled_counts)), 0, -1):
        fields = table.rows[index].fields
        is_names = not looks_like_data(table, index) and not any(map(_MISSING_VALUE.fullmatch, fields))
        if filled_counts[index] > 1 and is_names:
            return index
    return 0


def _resolve_text_only_title(table: Table, index: int, has_default_separator: bool, sample: Sample) -> int:
    """Decide whether a first row with one value is a title, or the header, when no value tells them apart."""
    first, header = table.rows[0], table.rows[index]
    title, is_padded_title = max(first.fields, key=len), len(first.fields) > 1
    if _IDENTIFIER.fullmatch(title):
        return 0
    if is_padded_title:
        is_title = table.width > 2 or " " in title
    elif table.dialect.separator.encode() + b" " in sample.lines[header.first_line]:
        if not has_default_separator:
            return 0
        is_title = False  # `Doe, John` may be a value in a file of one column.
    else:
        is_title = has_default_separator or (table.width > 2 and " " in title)
    if not is_title:
        raise _make_title_error(title, header)
    return index


def _has_typed_name(row: Row, options: CsvOptions) -> bool:
    names = {name.casefold() for name in options.types if isinstance(name, str)}
    return any(field.casefold() in names for field in row.fields)


def _has_data(row: Row) -> bool:
    return any(map(_NUMBER_OR_DATE.fullmatch, row.fields))


def _is_typed_column(table: Table, column_index: int, first_row_index: int) -> bool:
    values = table.list_values(column_index, first_row_index)
    return 2 * sum(map(bool, map(_NUMBER_OR_DATE.fullmatch, values))) > len(values)


def looks_like_data(table: Table, index: int) -> bool:
    """Return whether the row at `index` has numbers or dates, other than a series of names such as `2019,2020`."""
    labels = {
        column: field for column, field in enumerate(table.rows[index].fields) if _NUMBER_OR_DATE.fullmatch(field)
    }
    if len(labels) < 2:
        return bool(labels)
    columns = [table.list_values(column, index + 1) for column in labels]
    values = [value for column in columns for value in column]
    if all(map(_DATE.fullmatch, labels.values())):
        return not values or any(map(_DATE.fullmatch, values))
    if not all(label.isdecimal() and len(label) <= 4 for label in labels.values()):
        return True
    numbers = list(map(int, labels.values()))
    intervals = {second - first for first, second in pairwise(numbers)}
    if all(map(_YEAR.fullmatch, labels.values())):
        is_series = all(interval > 0 for interval in intervals) or all(interval < 0 for interval in intervals)
        is_series = is_series and (len(numbers) > 2 or abs(intervals.pop()) in _YEAR_INTERVALS)
        return not is_series or 2 * sum(map(bool, map(_YEAR.fullmatch, values))) >= max(len(values), 1)
    # `0,1` are names as the whole header of a data frame, but two numbers beside other fields are likely data.
    is_series = intervals == {1} and numbers[0] in (0, 1) and len(numbers) >= min(3, table.rows[index].filled_count)
    return not (is_series and values) or any(map(str.isdecimal, values))
