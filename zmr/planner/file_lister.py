"""Resolves paths, directories, patterns, input lists and tables to files."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from zmr.commit.lease import LeaseStore
from zmr.errors import UsageError
from zmr.formats.base import TableReader
from zmr.logs import escape_unprintable
from zmr.planner.brace_expansion import expand_braces
from zmr.planner.bulk_status import stat_paths
from zmr.planner.directory_index import DirectoryIndex, iter_partition_ancestors
from zmr.planner.glob_matching import (
    HIDDEN_PREFIXES,
    WILDCARD,
    Entry,
    Patterns,
    can_match_path,
    is_name_match,
    list_children,
    match_globs,
)
from zmr.planner.path_overlap import is_within, make_overlap_error, resolve_output
from zmr.planner.table_formats import reject_uncommitted_files
from zmr.storage import get_store, list_verified_parts
from zmr.storage.base import TEMPORARY_DIRECTORY, FileInfo, describe_user_and_host, get_parent
from zmr.storage.input_list import ResolvedInputList, decode_input_list, describe_input
from zmr.storage.job_output import SUCCESS_FILE, make_incomplete_output_error
from zmr.storage.paths import MARKER_NAME, is_web_url, split_query, validate_path_encoding

_PART_NAME = re.compile(r"part-\d{5,}\.[\w.]+")
_SCRATCH_NAME = re.compile(r"(worker|maps)-[0-9a-f]{8,}")
"""A worker's directories, which are skipped if its scratch directory is inside the input."""


class FileLister:
    """Lists the files of one input. A file that has several names is listed once."""

    def __init__(self, outputs: Sequence[str], report_progress: Callable[[], None]) -> None:
        self.files_by_real_path: dict[str, Entry] = {}
        self.table_metadata: dict[str, bytes] = {}
        self._report_progress = report_progress
        self._real_output_paths = {output: resolve_output(output) for output in outputs if output}
        self._duplicate_warning = ""
        self._unmatched_globs: list[str] = []
        self._underscore_paths: list[str] = []
        self._unlisted_files: list[Entry] = []
        self._visited_directories: set[str] = set()
        self._validated_directories: set[str] = set()
        self._index = DirectoryIndex()

    def add_path(self, path: str) -> None:
        """Add the files of the file, directory, pattern or input list `path`."""
        if input_list := decode_input_list(path):
            self._add_named_paths(self._read_input_list(input_list), f", which {input_list.name} lists,")
        elif is_web_url(path):
            url, query = split_query(path)
            self._add_named_paths([expansion + query for expansion in expand_braces(url)])
        else:
            self._add_tree(path)

    def add_table(self, path: str, reader: TableReader) -> None:
        """Add the files that the log of the table in the directory `path` lists."""
        path = path.rstrip("/")
        if decode_input_list(path) or is_web_url(path):
            raise UsageError(f"a table must be a directory that can be listed, not {describe_input(path)}")
        if not (info := get_store(path).get_file_info(path)):
            raise _make_missing_error(path)
        self._visited_directories = set()
        self._visit_entry(Entry(info, get_store(path).resolve_links(path), ""))
        metadata_by_path = reader.list_table_files(path, self._report_progress)
        for file_path, file_info in stat_paths(list(metadata_by_path), self._report_progress).items():
            if not file_info or file_info.file_type != "file":
                raise _make_missing_error(f"{file_path}, which the table's log lists,", ". VACUUM may have deleted it")
            self._add_files([Entry(file_info, get_store(file_path).resolve_links(file_path), "")])
        self.table_metadata |= metadata_by_path

    def _read_input_list(self, input_list: ResolvedInputList) -> list[str]:
        info = stat_paths([input_list.path], self._report_progress)[input_list.path]
        if not info:
            raise _make_missing_error(f"list {input_list.name}")
        if info.file_type != "file":
            raise UsageError(f"the input list {input_list.name} is a {info.file_type}, not a file")
        with get_store(info.path).open_file(info.path, info.version) as stream:
            return input_list.parse_paths(stream)

    def _add_named_paths(self, paths: list[str], origin: str = "") -> None:
        """Add `paths`, which are not patterns. `origin` follows a path in an error message."""
        statuses = stat_paths(paths, self._report_progress)
        if missing_paths := [path for path in paths if not statuses[path]]:
            path = split_query(missing_paths[0])[0]
            suffix = ". HTTP has no listings: use braces or --input-list" if is_web_url(path) and "*" in path else ""
            raise _make_missing_error(path + origin, suffix)
        if len(statuses) < len(paths):
            path = Counter(paths).most_common(1)[0][0]
            self._duplicate_warning = f"{split_query(path)[0]} is named more than once"
        self._visited_directories = set()
        for path, info in statuses.items():
            if info and is_web_url(path):
                self.files_by_real_path[path] = Entry(info, path, "")
            elif info and info.file_type == "file":
                entry = Entry(info, get_store(path).resolve_links(path), "")
                self._visit_entry(entry)
                self._add_files(self._apply_manifests([entry]))
            else:
                self._add_tree(path)

    def _add_tree(self, path: str) -> None:
        self._visited_directories = set()
        self._validated_directories = set()
        has_trailing_slash = path.endswith("/")
        path = path.rstrip("/") or path
        store = get_store(path)
        info = _find_literal_path(path)
        if info and info.file_type == "file" and has_trailing_slash and store.list_directory(path):
            info = FileInfo(path, file_type="directory")  # On S3, an object and a prefix can have the same name.
        if info:
            matches = [Entry(info, store.resolve_links(path), path if info.file_type == "directory" else "")]
        elif WILDCARD.search(path) or "{" in path:
            matches = self._expand_pattern(path)
        else:
            raise _make_missing_error(path)
        files = self._list_files_recursively(matches)
        # A committed output may have no parts.
        if not files and not any(map(self._index.find_output_at, self._visited_directories)):
            verb = "contains" if info else "matches"
            raise UsageError(f"the input {path} {verb} no files (names that start with . or _ are ignored)")
        files = self._apply_manifests(files)
        if not info or info.file_type == "directory":
            reject_uncommitted_files([file.real_path for file in files if not file.checksum], path, self._index)
        self._add_files(files)

    def _add_files(self, files: list[Entry]) -> None:
        for file in files:
            duplicate = self.files_by_real_path.setdefault(file.real_path, file)
            if duplicate.info.path != file.info.path:
                self.files_by_real_path[file.real_path] = min(duplicate, file, key=Entry.get_sort_key)
                self._duplicate_warning = f"{file.info.path} and {duplicate.info.path} are one file"

    def iter_warnings(self, input_paths: list[str]) -> Iterator[str]:
        """Yield warnings about the files under `input_paths` that are not read."""
        if paths := [file.info.path for file in self._unlisted_files if file.real_path not in self.files_by_real_path]:
            yield f"files that {SUCCESS_FILE} does not list are not read: {_summarize_paths(paths)}"
        if self._unmatched_globs:
            yield f"these expansions of braces match no files: {_summarize_paths(self._unmatched_globs)}"
        if self._duplicate_warning:
            yield f"{self._duplicate_warning}. Each file is read once."
        if paths := [path for path in self._underscore_paths if path not in input_paths]:
            yield f"names that start with _ are not read unless --input gives them: {_summarize_paths(paths)}"

    def _apply_manifests(self, files: list[Entry]) -> list[Entry]:
        """Attach checksums to the parts of zmr outputs, and drop the unlisted files that were matched with them."""
        selected_files, unlisted_files = [], []
        selected_outputs = set(self._visited_directories)
        for file in files:
            output = self._index.find_output(file.location) or self._index.find_output(file.real_path)
            if not output:
                selected_files.append(file)
            elif checksum := output.checksums.get(file.location) or output.checksums.get(file.real_path):
                selected_files.append(file._replace(checksum=checksum))
                selected_outputs.add(output.directory)
            else:
                unlisted_files.append((file, output.directory))
        self._unlisted_files += [file for file, directory in unlisted_files if directory in selected_outputs]
        return selected_files + [file for file, directory in unlisted_files if directory not in selected_outputs]

    def _list_files_recursively(self, entries: list[Entry]) -> list[Entry]:
        files = []
        while entries:
            directories = [entry for entry in sorted(entries, key=Entry.get_sort_key) if self._visit_entry(entry)]
            files += [entry for entry in entries if entry.info.file_type == "file"]
            store, entries = get_store(entries[0].real_path), []
            for children in store.map_concurrently(self._list_children, directories):
                entries += children
                self._report_progress()
        return files

    def _visit_entry(self, entry: Entry) -> bool:
        """Validate `entry`. Return True for a directory that has not been visited yet."""
        path, kind, real_path = entry.info.path, entry.info.file_type, entry.real_path
        validate_path_encoding(path)
        for output, real_output_path in self._real_output_paths.items():
            if is_within(real_path, real_output_path) or is_within(real_output_path, real_path):
                raise make_overlap_error(output, path)
        if kind not in ("file", "directory"):
            suffix = "" if kind == "broken link" else ". Tasks read their input more than once: save it to a file"
            raise UsageError(f"the input {path} is a {kind}{suffix}")
        if kind == "file" or real_path in self._visited_directories:
            return False
        self._visited_directories.add(real_path)
        return True

    def _list_children(self, directory: Entry) -> list[Entry]:
        path = directory.info.path
        children = list_children(path)
        self._index.add_listing(directory.real_path, children)
        self._reject_unfinished_output(directory)
        names = {child.name for child in children}
        children = [child for child in children if not child.name.startswith(HIDDEN_PREFIXES)]
        # An interrupted copy leaves parts without `_SUCCESS`. That of a `column=value` directory is in an ancestor.
        has_only_parts = children and all(_PART_NAME.fullmatch(child.name) for child in children)
        if has_only_parts and SUCCESS_FILE not in names and "=" not in directory.info.name:
            message = f"{path} looks like a job's output, but has no {SUCCESS_FILE}, so parts may be missing"
            raise UsageError(f"{message}. To read the existing parts, pass --input '{path}/part-*'")
        if ".lock" in names and _SCRATCH_NAME.fullmatch(directory.info.name):
            return []
        underscore_names = [name for name in names if name.startswith("_") and not MARKER_NAME.match(name)]
        self._underscore_paths += [f"{path}/{name}" for name in underscore_names]
        return [directory.resolve_child(child) for child in children + self._list_parts(directory)]

    def _list_parts(self, directory: Entry, patterns: Sequence[str] = ()) -> list[FileInfo]:
        """Return the parts below `directory` that match the glob `patterns`. Reject a missing or resized part."""
        self._validated_directories.add(directory.real_path)
        output = self._index.find_output_at(directory.real_path)
        # The parts of a partition are validated with the entire output, if that was listed.
        if not output and get_parent(directory.real_path) not in self._validated_directories:
            output = self._index.find_partitioned_output(directory.real_path)
        if not output:
            return []
        prefix = f"{directory.real_path}/".removeprefix(f"{output.directory}/")
        files = [file for file in output.report.files if file.name.startswith(prefix)]
        files = [replace(file, name=file.name.removeprefix(prefix)) for file in files]
        files = [file for file in files if not patterns or can_match_path(patterns, file.name.split("/"))]
        return list_verified_parts(directory.info.path, replace(output.report, files=files))

    def _reject_unfinished_output(self, directory: Entry) -> None:
        for path in iter_partition_ancestors(directory.real_path):
            if self._index.has_entry(path, SUCCESS_FILE):
                return
            if not self._index.has_entry(path, TEMPORARY_DIRECTORY):
                continue
            if path == directory.real_path:
                raise make_incomplete_output_error(directory.info.path)
            # Another engine may be appending other partitions, which leaves this one complete.
            if LeaseStore(path).read_written_names():
                raise make_incomplete_output_error(path)

    def _expand_pattern(self, pattern: str) -> list[Entry]:
        """Return the entries that `pattern` selects. Each expansion of its braces that has no wildcard must exist."""
        store, root = get_store(pattern), pattern
        while (WILDCARD.search(root) or "{" in root) and not _find_literal_path(root):
            root = root.rpartition("/")[0]
        suffixes = expand_braces(pattern.removeprefix(root))
        paths = [root + suffix.rstrip("/") for suffix in suffixes if not WILDCARD.search(suffix)]
        matches = []
        for path, info in stat_paths(paths, self._report_progress).items():
            if not info:
                raise _make_missing_error(path)
            matches.append(Entry(info, store.resolve_links(path), root or "/"))
        glob_paths = [root + suffix.rstrip("/") for suffix in suffixes if WILDCARD.search(suffix)]
        globs = [self._parse_glob(glob_path, root) for glob_path in glob_paths]
        glob_matches = match_globs(globs, self._check_matched_directory)
        matched_paths = sorted(match.info.path for match in glob_matches)
        for glob_path, (directory, _) in zip(glob_paths, globs, strict=True):
            index = bisect_left(matched_paths, f"{directory.info.path.rstrip('/')}/")
            has_match = index < len(matched_paths) and is_within(matched_paths[index], directory.info.path)
            if not has_match and directory not in glob_matches:
                self._unmatched_globs.append(glob_path)
        return matches + glob_matches

    def _parse_glob(self, glob: str, input_root: str) -> tuple[Entry, Patterns]:
        """Return the directory above the first wildcard in `glob`, and the components below it."""
        root, patterns = glob, list[str]()
        while WILDCARD.search(root.removeprefix(input_root)):
            root, _, pattern = root.rpartition("/")
            patterns.insert(0, pattern)
        root = root or "/"
        real_root = get_store(root).resolve_links(root)
        for output, real_output_path in self._real_output_paths.items():
            output_components = real_output_path.removeprefix(real_root).strip("/").split("/")
            if is_within(real_output_path, real_root) and can_match_path(patterns, output_components):
                raise make_overlap_error(output, glob)
        return Entry(FileInfo(root, file_type="directory"), real_root, input_root or "/"), tuple(patterns)

    def _check_matched_directory(self, directory: Entry, children: list[FileInfo], patterns: Patterns) -> None:
        self._report_progress()
        self._index.add_listing(directory.real_path, children)
        self._list_parts(directory, patterns)
        files = (child for child in children if child.file_type == "file")
        if len(patterns) == 1 and any(is_name_match(file.name, patterns[0]) for file in files):
            self._reject_unfinished_output(directory)


def _make_missing_error(description: str, suffix: str = "") -> UsageError:
    problem = f"does not exist, or is not visible to {describe_user_and_host()}"
    return UsageError(f"the input {escape_unprintable(description)} {problem}{suffix}")


def _find_literal_path(path: str) -> FileInfo | None:
    """Return the status of `path`. If it has braces, its expansions may be valid although `path` itself is not."""
    try:
        return get_store(path).get_file_info(path)
    except OSError:
        if "{" not in path:
            raise
        return None


def _summarize_paths(paths: list[str]) -> str:
    first_path = escape_unprintable(min(paths))
    return f"{first_path} and {len(paths) - 1:,} more" if len(paths) > 1 else first_path
