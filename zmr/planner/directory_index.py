"""A cache of the metadata entries in and above the directories of a job's input."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from zmr.report import Report
from zmr.storage import get_store
from zmr.storage.base import FileInfo
from zmr.storage.job_output import SUCCESS_FILE, find_report


class CommittedOutput(NamedTuple):
    """The output directory of a committed zmr job."""

    directory: str
    report: Report
    checksums: dict[str, str]
    """By the absolute path of each part."""


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield `path` and each directory above it, up to the top-level directory or the bucket."""
    while path and not path.endswith(":/"):
        yield path
        path = path.rpartition("/")[0]


def iter_partition_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory`, and then the parent of each directory that is named `column=value`."""
    for path in iter_ancestors(directory):
        yield path
        if "=" not in path.rpartition("/")[2]:
            return


class DirectoryIndex:
    """Caches directory listings, and looks up single names in the directories that were not listed.

    A directory above the input is never listed: it may be very large, and the user may lack access to it.
    """

    def __init__(self) -> None:
        self._listings: dict[str, set[str]] = {}
        self._lookups: dict[str, bool] = {}
        self._outputs: dict[str, CommittedOutput | None] = {}
        self._enclosing_outputs: dict[tuple[str, bool], CommittedOutput | None] = {}

    def add_listing(self, directory: str, children: list[FileInfo]) -> None:
        """Record the entries of `directory`."""
        self._listings[directory] = {child.name for child in children}

    def is_listed(self, directory: str) -> bool:
        """Return whether `add_listing` was called for `directory`."""
        return directory in self._listings

    def list_names(self, directory: str) -> set[str]:
        """Return the names in `directory`, which is listed on first use."""
        if directory not in self._listings:
            self._listings[directory] = set()
            with suppress(PermissionError):
                self.add_listing(directory, get_store(directory).list_directory(directory))
        return self._listings[directory]

    def has_entry(self, directory: str, name: str) -> bool:
        """Return whether `directory` has an accessible entry `name`."""
        if directory in self._listings:
            return name in self._listings[directory]
        path = f"{directory}/{name}"
        if path not in self._lookups:
            try:
                self._lookups[path] = bool(get_store(path).get_file_info(path))
            except PermissionError:
                self._lookups[path] = False
        return self._lookups[path]

    def find_output_at(self, directory: str) -> CommittedOutput | None:
        """Return the output whose `_SUCCESS` is directly in `directory`."""
        if directory not in self._outputs:
            output = None
            if self.has_entry(directory, SUCCESS_FILE) and (report := find_report(directory)):
                checksums = {f"{directory}/{file.name}": file.checksum for file in report.files}
                output = CommittedOutput(directory, report, checksums)
            self._outputs[directory] = output
        return self._outputs[directory]

    def find_partitioned_output(self, directory: str) -> CommittedOutput | None:
        """Return the output that is `directory`, or that has it as a partition."""
        return self._find_first_output(iter_partition_ancestors(directory))

    def find_output(self, file_path: str) -> CommittedOutput | None:
        """Return the innermost output that contains `file_path`, whether or not its `_SUCCESS` lists the file."""
        directory, _, name = file_path.rpartition("/")
        key = directory, name.startswith("part-")
        if key not in self._enclosing_outputs:
            output = self.find_partitioned_output(directory) if name.startswith("part-") else None
            listed_ancestors = filter(self.is_listed, iter_ancestors(directory))
            self._enclosing_outputs[key] = output or self._find_first_output(listed_ancestors)
        return self._enclosing_outputs[key]

    def _find_first_output(self, directories: Iterable[str]) -> CommittedOutput | None:
        return next(filter(None, map(self.find_output_at, directories)), None)
