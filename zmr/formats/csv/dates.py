"""Dates and times as people and spreadsheets write them. Text that has two possible values raises ValueError."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass

_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTHS = {name: index for index, full in enumerate(_MONTH_NAMES, 1) for name in (full, full[:3])} | {"sept": 9}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME_SUFFIX = r"(?:(?:T|,? +(?:at +)?)(?P<time>\d\d?[: ]?.*))?"
_DATE_PATTERNS = [
    re.compile(_WEEKDAY + pattern + _TIME_SUFFIX, re.IGNORECASE)
    for pattern in (
        r"(?P<first>\d\d?)(?P<delimiter>[-/.])(?P<second>\d\d?)(?P=delimiter)" + _YEAR,
        r"(?P<year>\d{4})(?P<delimiter>[-/.])(?P<month>\d\d?)(?P=delimiter)(?P<day>\d\d?)",
        _DAY + r"\.?[-/ ]?" + _MONTH + r",?[-/ ]?" + _YEAR,
        _MONTH + r"[-/ ]" + _DAY + r"(?:, ?|[-/ ])" + _YEAR,
    )
]
_TIME = re.compile(
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)?\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?:(?P<utc>Z|UTC|GMT)|(?P<offset>[-+]\d\d(?::?\d\d)?))?",
    re.IGNORECASE,
)
_FORMAT_SUGGESTION = "set date_format=, as in '%d/%m/%Y' or '%m/%d/%y'"


def detect_day_first(texts: list[str]) -> bool | None:
    """Return whether the day precedes the month in dates such as `31/01/2024`, or None if `texts` do not decide it."""
    matches = [match for text in texts if (match := _DATE_PATTERNS[0].fullmatch(text))]
    orders = {int(match["first"]) > 12 for match in matches if max(int(match["first"]), int(match["second"])) > 12}
    return orders.pop() if len(orders) == 1 else None


def parse_time(text: str) -> datetime.time:
    """Parse a time of the 24-hour or the 12-hour clock."""
    if not (match := _TIME.fullmatch(text.strip())) or not (match["rest"] or match["half"]):
        raise ValueError
    hour = int(match["hour"])
    if half := match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (half in "pP")
    zone = "Z" if match["utc"] else match["offset"] or ""
    return datetime.time.fromisoformat(f"{hour:02}{match['rest'] or ':00'}{zone}")


@dataclass(frozen=True)
class DateSyntax:
    """Parses the dates of one column."""

    date_format: str | None
    """A `strptime` format, which takes precedence."""
    is_day_first: bool | None

    def parse_date(self, text: str) -> datetime.date:
        """Parse a date, which may be followed by midnight."""
        value = self.parse_datetime(text)
        if value.time() != datetime.time():
            raise ValueError("it has a time of day: use datetime.datetime")
        return value.date()

    def parse_datetime(self, text: str) -> datetime.datetime:
        """Parse a date, and its time if it has one."""
        text = text.strip()
        if self.date_format:
            with suppress(ValueError):
                return datetime.datetime.strptime(text, self.date_format)
            with suppress(ValueError):
                return datetime.datetime.fromisoformat(text)
            raise ValueError(f"it does not match date_format={self.date_format!r}")
        match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)
        if not match:
            is_serial = re.fullmatch(r"\d{5}([.,]\d+)?", text)
            raise ValueError(
                "it may be a spreadsheet's serial number: export it as a date" if is_serial else _FORMAT_SUGGESTION
            )
        if len(match["year"]) == 2:
            raise ValueError(f"its year has no century: {_FORMAT_SUGGESTION}")
        date = datetime.date(int(match["year"]), *self._get_month_and_day(match))
        return datetime.datetime.combine(date, parse_time(match["time"]) if match["time"] else datetime.time())

    def _get_month_and_day(self, match: re.Match[str]) -> tuple[int, int]:
        if match.re is not _DATE_PATTERNS[0]:
            month = int(match["month"]) if match["month"].isdecimal() else _MONTHS.get(match["month"].lower())
            if month is None:
                raise ValueError(f"{match['month']!r} is not the English name of a month")
            return month, int(match["day"])
        first, second, is_day_first = int(match["first"]), int(match["second"]), self.is_day_first
        if is_day_first is None:
            # Locales that put the month first do not use dots.
            if max(first, second) <= 12 and first != second and match["delimiter"] != ".":
                raise ValueError(f"the order of its day and month is ambiguous: {_FORMAT_SUGGESTION}")
            is_day_first = second <= 12
        elif (second if is_day_first else first) > 12:
            raise ValueError(f"the column's first dates have the {'day' if is_day_first else 'month'} first")
        return (second, first) if is_day_first else (first, second)
