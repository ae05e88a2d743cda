"""The names of archives, and the paths that identify their members in errors and positions."""

import re

MEMBER_SEPARATOR = "!/"
"""Joins the path of an archive and the name of a member, as in a JAR URL."""
_EXTENSION = r"\.(?:zip|tar(?:\.(?:gz|gzip|bgz|zst|zstd|bz2|xz|lz4))?|tgz|tbz2?|txz|tzst)"
_ARCHIVE_SUFFIX = re.compile(_EXTENSION + r"\Z", re.IGNORECASE)
_MAX_EXTENSION_LENGTH = len(".tar.gzip")
_MEMBER_INFIX = re.compile(_EXTENSION + MEMBER_SEPARATOR, re.IGNORECASE)


def is_archive_path(path: str) -> bool:
    """Return whether the extension of `path` is that of a zip or tar archive."""
    return _ARCHIVE_SUFFIX.search(path[-_MAX_EXTENSION_LENGTH:]) is not None


def is_member_path(path: str) -> bool:
    """Return whether `path` identifies an archive member. Such a path must never be passed to a store."""
    return _MEMBER_INFIX.search(path) is not None
