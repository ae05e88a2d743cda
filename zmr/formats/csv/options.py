"""The options of CSV and TSV, and their validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Literal

from zmr.errors import UsageError
from zmr.formats.streams import MAX_RECORD_BYTES
from zmr.formats.text.reader import TextFormat
from zmr.units import parse_size


@dataclass(frozen=True, kw_only=True)
class CsvOptions(TextFormat):
    """The fields of `Csv` and `Tsv`."""

    separator: str | None = None
    """By default it is detected when reading, and a comma, or a tab for TSV, when writing."""
    quote: str | EllipsisType | None = ...
    """By default a double quote. With None, quotes are literal text."""
    escape: str | None = None
    """The character that precedes a literal quote in a quoted field, as Spark's backslash does. By default, a quote."""
    null: str | Sequence[str] | None = None
    """The text of a field that is None, or a list of them. The first is written. An empty one applies only unquoted."""
    header: bool | None = None
    """Whether the first row names the columns. By default it does, unless `names` or `_SUCCESS` indicates otherwise."""
    names: Sequence[str] | None = None
    """The column names, for reading a file without a header or for writing tuples."""
    types: Mapping[Any, Callable[[str], Any]] = field(default_factory=dict)
    """By column: `int`, `float`, `bool`, a date or time class, or a function of the text. An empty field is None."""
    decimal: Literal[".", ","] | None = None
    """For reading: the decimal mark of the numbers in `types`. By default it is detected."""
    date_format: str | None = None
    """For reading: the `strptime` format of the dates in `types`. By default, any unambiguous date is accepted."""
    skip_lines: int = 0
    """The number of lines before the header. By default, a title is detected."""
    empty_rows: Literal["skip", "keep"] | None = None
    """By default, a spreadsheet's padding is skipped, and an empty line in a one-column file is a bad record."""
    max_row_size: int | str = "8MB"

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, value in (("separator", self.separator), ("quote", self.quote_character), ("escape", self.escape)):
            if value is not None and not (isinstance(value, str) and len(value) == 1 and value.isascii()):
                raise UsageError(f"{option} must be one ASCII character, not {value!r}")
        if len({self.delimiter, self.quote_character, "\r", "\n"}) < 4:
            raise UsageError("separator and quote must differ, and neither can be a line terminator")
        if self.escape and (not self.quote_character or self.escape in (self.delimiter, self.quote_character, *"\r\n")):
            raise UsageError("escape needs a quote, and must differ from it, the separator and the line terminators")
        if not all(
            isinstance(text, str) and not {self.delimiter, self.quote_character, *"\r\n"} & set(text)
            for text in self.null_texts
        ):
            raise UsageError(f"null must be a str or a list of them, without a separator or quote, not {self.null!r}")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.date_format is not None and not (isinstance(self.date_format, str) and "%" in self.date_format):
            raise UsageError(f"date_format must be a strptime format, such as '%d/%m/%Y', not {self.date_format!r}")
        if self.names is not None and (isinstance(self.names, str) or len(set(self.names)) < max(len(self.names), 1)):
            raise UsageError(f"names must be a list with a unique name for each column, not {self.names!r}")
        if not (isinstance(self.types, Mapping) and all(map(callable, self.types.values()))):
            raise UsageError(f"types must be a dict such as {{'age': int}}, not {self.types!r}")
        if not (isinstance(self.skip_lines, int) and self.skip_lines >= 0):
            raise UsageError(f"skip_lines must be a non-negative integer, not {self.skip_lines!r}")
        if self.empty_rows not in (None, "skip", "keep"):
            raise UsageError(f"empty_rows must be 'skip' or 'keep', not {self.empty_rows!r}")
        if not 0 < parse_size(self.max_row_size) <= MAX_RECORD_BYTES:
            raise UsageError(f"max_row_size must be from 1 to {MAX_RECORD_BYTES:,} bytes, not {self.max_row_size!r}")

    @property
    def delimiter(self) -> str:
        """`separator`, or its default."""
        return self.separator or ("\t" if self.name == "tsv" else ",")

    @property
    def quote_character(self) -> str | None:
        """`quote`, or its default."""
        return '"' if self.quote is ... else self.quote

    @property
    def stored_column_names(self) -> list[str] | None:
        """`names` without the partition columns, which are not stored in the files."""
        return None if self.names is None else [name for name in self.names if name not in self.by_columns]

    @property
    def null_texts(self) -> tuple[str, ...]:
        """The texts in `null`, as a tuple."""
        return () if self.null is None else tuple(self.null) if isinstance(self.null, list | tuple) else (self.null,)  # type: ignore[return-value]
