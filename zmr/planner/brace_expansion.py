"""Expands `{a,b}` and `{01..12}` in a path, as a shell does."""

import re
from collections.abc import Iterable, Iterator

from zmr.errors import UsageError

MAX_EXPANSION_COUNT = 1_000_000
MAX_BRACE_COUNT = 32
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?")
_LETTER_RANGE = re.compile(r"[a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]")


def expand_braces(pattern: str) -> list[str]:
    """Return the expansions of `pattern` in order. Braces with neither a comma nor a range are ordinary characters."""
    if pattern.count("{") > MAX_BRACE_COUNT:
        raise UsageError(f"the input {pattern} has more than {MAX_BRACE_COUNT} braces")
    try:
        return _expand_pattern(pattern)
    except OverflowError:
        raise UsageError(f"the input {pattern} expands to more than {MAX_EXPANSION_COUNT:,} paths") from None


def _expand_pattern(pattern: str) -> list[str]:
    for start in (index for index, character in enumerate(pattern) if character == "{"):
        items = _split_group(pattern, start)
        if items is None:
            continue
        end = start + len(",".join(items)) + 2
        if len(items) > 1:
            values = _collect_values(value for item in items for value in _expand_pattern(item))
        elif not (values := _expand_range(items[0])):
            continue
        suffixes = _expand_pattern(pattern[end:])
        _check_count(len(values) * len(suffixes))
        return [pattern[:start] + value + suffix for value in values for suffix in suffixes]
    return [pattern]


def _split_group(pattern: str, start: int) -> list[str] | None:
    """Return the comma-separated items of the group that opens at `start`, or None if it is not closed."""
    items, depth, item_start = [], 0, start + 1
    for index in range(start + 1, len(pattern)):
        character = pattern[index]
        if depth == 0 and character in ",}":
            items.append(pattern[item_start:index])
            item_start = index + 1
            if character == "}":
                return items
        elif character in "{}":
            depth += 1 if character == "{" else -1
    return None


def _expand_range(text: str) -> list[str]:
    if _LETTER_RANGE.fullmatch(text):
        return list(map(chr, _iter_inclusive(ord(text[0]), ord(text[-1]), 1)))
    if not (match := _RANGE.fullmatch(text)):
        return []
    first, last, step = match.groups("1")
    is_padded = any(len(bound) > 1 and bound[0] == "0" for bound in (first, last))
    width = max(len(first), len(last)) if is_padded else 1
    return [f"{number:0{width}}" for number in _iter_inclusive(int(first), int(last), int(step))]


def _iter_inclusive(first: int, last: int, step: int) -> Iterator[int]:
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    _check_count(len(numbers))
    return iter(numbers)


def _collect_values(values: Iterable[str]) -> list[str]:
    collected = []
    for value in values:
        collected.append(value)
        _check_count(len(collected))
    return collected


def _check_count(count: int) -> None:
    if count > MAX_EXPANSION_COUNT:
        raise OverflowError
