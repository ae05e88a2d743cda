"""Subclasses of datetime, time and timedelta for Arrow values that have digits below a microsecond.

They have the attribute that pandas uses. Comparison, text and pickling include it. Arithmetic and `replace` do not.
"""

import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from typing import Any

_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND_DIGITS = re.compile(r"\.\d{6}")


def get_nanosecond(value: Any) -> int:
    """Return the nanoseconds, from 0 to 999, after the last microsecond of a datetime, time or timedelta."""
    return getattr(value, "nanoseconds" if isinstance(value, timedelta) else "nanosecond", 0)


def _make_comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def compare_values(self: Any, other: Any) -> Any:
        if self._base_type.__eq__(self, other) is True:
            return compare(self.nanosecond, get_nanosecond(other))
        return getattr(self._base_type, f"__{compare.__name__}__")(self, other)

    return compare_values


class NanosecondValue:
    """The behaviour that the three subclasses share."""

    _base_type: Any
    nanosecond = 0

    __eq__, __ne__ = _make_comparison(operator.eq), _make_comparison(operator.ne)
    __lt__, __le__ = _make_comparison(operator.lt), _make_comparison(operator.le)
    __gt__, __ge__ = _make_comparison(operator.gt), _make_comparison(operator.ge)

    def __hash__(self) -> int:
        return int(self._base_type.__hash__(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Earlier protocols drop `fold`.
        return *self._base_type.__reduce_ex__(self, 4)[:2], {"nanosecond": self.nanosecond}

    def _append_digits(self, text: str) -> str:
        return _MICROSECOND_DIGITS.sub(rf"\g<0>{self.nanosecond:03}", text, count=1)


class NanosecondDatetime(NanosecondValue, datetime):
    """A datetime with the attribute `nanosecond`."""

    _base_type = datetime

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        """Return ISO 8601 text, by default with nine fractional digits."""
        if timespec != "auto":
            return super().isoformat(sep, timespec)
        return self._append_digits(super().isoformat(sep, "microseconds"))


class NanosecondTime(NanosecondValue, time):
    """A time with the attribute `nanosecond`."""

    _base_type = time

    def isoformat(self, timespec: str = "auto") -> str:
        """Return ISO 8601 text, by default with nine fractional digits."""
        if timespec != "auto":
            return super().isoformat(timespec)
        return self._append_digits(super().isoformat("microseconds"))


class NanosecondTimedelta(NanosecondValue, timedelta):
    """A timedelta with the attribute `nanoseconds`."""

    _base_type = timedelta

    @property
    def nanoseconds(self) -> int:
        """The nanoseconds after `microseconds`."""
        return self.nanosecond

    def __str__(self) -> str:
        return self._append_digits(timedelta.__str__(self) + ("" if self.microseconds else ".000000"))


def add_nanosecond(value: datetime | time | timedelta, nanosecond: int) -> Any:
    """Return `value` plus `nanosecond`, which is from 1 to 999."""
    result: Any
    if isinstance(value, datetime):
        result = NanosecondDatetime.combine(value, value.timetz())
    elif isinstance(value, time):
        result = NanosecondTime(value.hour, value.minute, value.second, value.microsecond)
    else:
        result = NanosecondTimedelta(value.days, value.seconds, value.microseconds)
    result.nanosecond = nanosecond
    return result


def count_nanoseconds(value: Any) -> int:
    """Return the integer that Arrow stores for `value` in a column whose unit is nanoseconds."""
    instant = datetime.combine(_EPOCH, value) if isinstance(value, time) else value
    if isinstance(instant, datetime):
        instant = instant - _EPOCH.replace(tzinfo=instant.tzinfo and UTC)
    return instant // _MICROSECOND * 1000 + get_nanosecond(value)
