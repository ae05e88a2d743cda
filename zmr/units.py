"""Parses and formats sizes and durations with units."""

import re

from zmr.errors import UsageError

KB, MB, GB, TB = 10**3, 10**6, 10**9, 10**12

_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*")


def parse_size(size: int | str) -> int:
    """Return `size`, such as "64MB" or "2GiB", in bytes."""
    match = _QUANTITY.fullmatch(str(size).lower())
    if not match or match[2] not in _BYTES_PER_UNIT:
        raise UsageError(f"{size!r} is not a size: write it as in 500B, 64MB or 2GB")
    return round(float(match[1]) * _BYTES_PER_UNIT[match[2]])


def parse_duration(duration: float | str) -> float:
    """Return `duration`, such as "500ms" or "10m", in seconds."""
    match = _QUANTITY.fullmatch(str(duration).lower())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        raise UsageError(f"{duration!r} is not a time: write it as in 500ms, 30s, 10m or 2h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def format_size(size_bytes: float) -> str:
    """Return `size_bytes` in the largest decimal unit that it reaches, such as "1.5 MB"."""
    for unit_bytes, unit in ((TB, "TB"), (GB, "GB"), (MB, "MB"), (KB, "KB")):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    """Return `seconds` in at most two units, such as "2 min 5 s"."""
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
