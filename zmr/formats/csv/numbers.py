"""Numbers as people and spreadsheets write them: with grouped digits, a decimal comma, or `12.0` for an integer."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?=\{mark}?\d)"
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{group} '\u2019])\d{{3}}(?:(?P=group)\d{{3}})*|{indian})"
        rf"(?:\{mark}(?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d{{1,3}})?"
    )
    for mark, group, indian in ((".", ",", r"[1-9]\d?(?:,\d\d)+,\d{3}"), (",", ".", "(?!)"))
}
_NON_DIGIT = re.compile(r"\D")
_MIN_ROUNDED_INTEGER = 10**11
"""From this value, a spreadsheet displays and exports an integer rounded, as in `1.23457E+11`."""


def _read_number(text: str, mark: str) -> str | None:
    """Return `text` in Python's syntax if it is a number with the decimal `mark`."""
    if not (match := _PATTERNS[mark].fullmatch(text)):
        return None
    whole = _NON_DIGIT.sub("", match["whole"]) if match["group"] or "," in match["whole"] else match["whole"]
    return f"{match['sign']}{whole}.{match['fraction'] or ''}{match['exponent'] or ''}"


def _normalize_text(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u2212", "-")).strip()


def detect_decimal_mark(texts: list[str], expects_comma: bool) -> str | None:
    """Return the only decimal mark with which the numbers in `texts` are valid, or None if they do not decide it."""
    if "," not in "".join(texts):
        return (
            "."
            if any("." in text and _read_number(text, ".") and not _read_number(text, ",") for text in texts)
            else None
        )
    counts = {".": 0, ",": 0, "": 0}
    for text in map(_normalize_text, texts):
        if "." in text or "," in text:
            marks = [mark for mark in ".," if _read_number(text, mark)]
            if len(marks) == 1:
                counts[marks[0]] += 1
            elif marks and "." in text:
                counts[""] += 1
    if counts["."]:
        return None if counts[","] and expects_comma else "."
    # One mistyped `1,5` must not turn every `1.234` into a thousand.
    return "," if counts[","] and (expects_comma or counts[","] > counts[""]) else None


@dataclass(frozen=True)
class NumberSyntax:
    """Parses the numbers of one file. Each method raises ValueError for text that is invalid or ambiguous."""

    mark: str | None
    """The decimal mark, if it is known."""
    expects_comma: bool
    """Whether a decimal comma is as likely as a point, as it is in a file whose semicolons were detected."""
    has_semicolons: bool
    """Whether the separator is a semicolon, so that `2,000` may be 2."""

    @property
    def is_python_compatible(self) -> bool:
        """Whether text that `float` accepts has the value that `float` returns."""
        return self.mark == "." or (self.mark is None and not self.expects_comma)

    def parse_float(self, text: str) -> float:
        """Parse `text` as a float."""
        return float(self._standardize_number(text))

    def parse_decimal(self, text: str) -> Decimal:
        """Parse `text` as a Decimal."""
        return Decimal(self._standardize_number(text))

    def parse_int(self, text: str) -> int:
        """Parse `text` as an integer, which may have a fraction of zeros or an exponent."""
        text = _normalize_text(text)
        is_grouped = self.mark is None and not self.has_semicolons and "." not in text
        value = Decimal((is_grouped and _read_number(text, ".")) or self._standardize_number(text))
        if not value.is_finite() or value.adjusted() > 400 or value != value.to_integral_value():
            raise ValueError("it is not an integer")
        if abs(int(value)) >= _MIN_ROUNDED_INTEGER and int(value.as_tuple().exponent) > 0:
            raise ValueError("a spreadsheet may have rounded its last digits")
        return int(value)

    def _standardize_number(self, text: str) -> str:
        text = _normalize_text(text)
        if self.mark:
            if number := _read_number(text, self.mark):
                return number
            if _read_number(text, "," if self.mark == "." else "."):
                raise ValueError(f"the file's decimal mark is {self.mark!r}")
        else:
            with_point, with_comma = _read_number(text, "."), _read_number(text, ",")
            if with_point and with_comma in (None, with_point):
                return with_point
            if with_comma and not with_point and self.expects_comma:
                return with_comma
            if with_comma:
                raise ValueError("its decimal mark is ambiguous: set decimal='.' or decimal=','")
        if text.lstrip("+-").lower() in ("nan", "inf", "infinity"):
            return text
        raise ValueError
