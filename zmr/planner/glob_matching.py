"""Walks a directory tree along the components of a glob."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from zmr.storage import get_store
from zmr.storage.base import FileInfo, get_parent

WILDCARD = re.compile(r"[*?]|\[.+\]")
HIDDEN_PREFIXES = (".", "_")
_DIRECTORY_MARKER_SUFFIX = "_$folder$"
"""Hadoop and EMR represent a directory on S3 by an empty object with this suffix."""

type Patterns = tuple[str, ...]
"""The components of a glob that are not matched yet."""


class Entry(NamedTuple):
    """A file or directory of an input, with its path after links are resolved."""

    info: FileInfo
    real_path: str
    input_root: str
    checksum: str = ""

    @property
    def location(self) -> str:
        """The path with links resolved in its directory only. The parts of an output may be links into a cache."""
        if not self.info.is_link:
            return self.real_path
        return f"{get_store(self.real_path).resolve_links(get_parent(self.info.path))}/{self.info.name}"

    def resolve_child(self, child: FileInfo) -> Entry:
        """Return the entry for `child`, which is below this directory."""
        if child.is_link or get_parent(child.path) != self.info.path:
            return Entry(child, get_store(child.path).resolve_links(child.path), self.input_root)
        return Entry(child, f"{self.real_path}/{child.name}", self.input_root)

    def get_sort_key(self) -> tuple[bool, str]:
        """Return a key that orders a file's real name before a link to it."""
        return self.info.is_link, self.info.path


def list_children(directory: str) -> list[FileInfo]:
    """Return the entries of `directory`, without the files that only mark another directory."""
    children = get_store(directory).list_directory(directory)
    return [child for child in children if child.size or not child.path.endswith(_DIRECTORY_MARKER_SUFFIX)]


def match_globs(
    globs: list[tuple[Entry, Patterns]], check_directory: Callable[[Entry, list[FileInfo], Patterns], None]
) -> list[Entry]:
    """Return the entries that match each glob's patterns below its root, listing directories concurrently.

    `check_directory` is called, possibly in another thread, with each listed directory, its entries and its patterns.
    """

    def match_children(directory: Entry) -> list[tuple[Entry, Patterns]]:
        children, results = list_children(directory.info.path), []
        for patterns in patterns_by_directory[directory]:
            check_directory(directory, children, patterns)
            remaining_patterns = patterns if patterns[0] == "**" else patterns[1:]
            selected_children = [child for child in children if is_name_match(child.name, patterns[0])]
            results += [(directory.resolve_child(child), remaining_patterns) for child in selected_children]
        return results

    matches, visited = [], set[tuple[str, Patterns]]()
    while globs:
        store, patterns_by_directory = get_store(globs[0][0].real_path), dict[Entry, list[Patterns]]()
        for entry, patterns in sorted(globs, key=lambda glob: glob[0].get_sort_key()):
            # `**` also matches no directory at all.
            while patterns not in ((), ("**",)):
                if entry.info.file_type == "directory" and (entry.real_path, patterns) not in visited:
                    visited.add((entry.real_path, patterns))
                    patterns_by_directory.setdefault(entry, []).append(patterns)
                if patterns[0] != "**" or entry.info.file_type != "directory":
                    break
                patterns = patterns[1:]
            else:
                matches.append(entry)
        results = store.map_concurrently(match_children, patterns_by_directory)
        globs = [glob for child_globs in results for glob in child_globs]
    return matches


def is_name_match(name: str, pattern: str) -> bool:
    """Return whether `name` matches one glob component. A wildcard does not match a hidden prefix."""
    is_visible = pattern.startswith(HIDDEN_PREFIXES) or not name.startswith(HIDDEN_PREFIXES)
    return name == pattern or (is_visible and fnmatchcase(name, pattern))


def can_match_path(patterns: Sequence[str], components: list[str]) -> bool:
    """Return whether the glob `patterns` would select the relative path `components`, once that exists."""
    if not patterns or not components:
        return set(patterns) <= {"*", "**"}
    if patterns[0] == "**":
        return can_match_path(patterns[1:], components) or can_match_path(patterns, components[1:])
    return is_name_match(components[0], patterns[0]) and can_match_path(patterns[1:], components[1:])
