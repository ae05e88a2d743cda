"""Lists the files of each input of a stage."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zmr.errors import UsageError
from zmr.formats.base import Reader, TableReader
from zmr.model.jobs import Input
from zmr.model.stages import FileRange
from zmr.planner.file_lister import FileLister
from zmr.planner.glob_matching import WILDCARD
from zmr.storage import get_store
from zmr.storage.base import FileInfo, describe_user_and_host
from zmr.storage.input_list import describe_input
from zmr.storage.paths import is_url


class InputFile(NamedTuple):
    """One file that a stage reads."""

    info: FileInfo
    input_root: str = ""
    """The input directory that contains it."""
    input_index: int = 0
    """The index of its input in a join."""
    checksum: str = ""
    """Recorded by the zmr job that wrote the file, if any."""
    table_metadata: bytes = b""

    def make_range(self, start: int, end: int) -> FileRange:
        """Return the range `[start, end)` of the file."""
        info = self.info
        return FileRange(
            info.path, start, end, info.size, info.version, self.input_root, self.checksum, self.table_metadata
        )

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that the job's fingerprint includes."""
        info = self.info
        fields = self.input_index, self.input_root, info.path, info.size, info.version, info.change_time
        return (*fields, self.table_metadata) if self.table_metadata else fields


class InputListing(NamedTuple):
    """The files that a stage reads, and warnings about those that it skips."""

    files: list[InputFile]
    warnings: list[str]


def list_inputs(
    inputs: Sequence[Input],
    join_names: Sequence[str],
    outputs: Sequence[str],
    report_progress: Callable[[], None] = lambda: None,
    readers: Sequence[Reader] = (),
) -> InputListing:
    """Return the files of each input in name order. `join_names` are the input names of a join, if the job is one."""
    listing = InputListing([], [])
    for input_index, paths in enumerate(_group_paths(inputs, join_names)):
        lister, reader = FileLister(outputs, report_progress), readers[input_index] if readers else None
        for path in paths:
            try:
                if isinstance(reader, TableReader):
                    lister.add_table(path, reader)
                else:
                    lister.add_path(path)
            except PermissionError as error:
                message = f"{describe_user_and_host()} may not read {error.filename or describe_input(path)}"
                raise UsageError(f"{message}: {error.strerror}" if is_url(error.filename or "") else message) from None
            except OSError as error:
                message = f"{describe_user_and_host()} cannot read {describe_input(path)}"
                raise UsageError(f"{message}: {error.strerror or error}") from None
        files = [
            InputFile(
                file.info, file.input_root, input_index, file.checksum, lister.table_metadata.get(file.info.path, b"")
            )
            for file in sorted(lister.files_by_real_path.values())
        ]
        if reader:
            reader.validate_files(_iter_ranges(files, report_progress))
        listing.files.extend(files)
        listing.warnings.extend(lister.iter_warnings(paths))
    return listing


def _iter_ranges(files: list[InputFile], report_progress: Callable[[], None]) -> Iterator[FileRange]:
    """Yield the first file and then the others in reverse, since the newest files have the most columns."""
    for file in files[:1] + files[:0:-1]:
        report_progress()
        yield file.make_range(0, file.info.size)


def _group_paths(inputs: Sequence[Input], join_names: Sequence[str]) -> list[list[str]]:
    """Return the paths of each of `join_names`, or all paths as one input if there are no names."""
    if not join_names:
        for job_input in inputs:
            name, path = job_input.name, job_input.path
            if name and path == job_input.named_path:
                raise UsageError(f"only a join takes --input {name}=PATH, and this job is not one")
            is_pattern = WILDCARD.search(path) or "{" in path  # The URL of an input list is one too.
            if name and not is_pattern and not get_store(path).get_file_info(path):
                raise UsageError(f"{path} does not exist, and only a join takes --input {name}=PATH")
        return [[job_input.path for job_input in inputs]]
    usage = "this job joins " + " and ".join(f"--input {name}=PATH" for name in join_names)
    for job_input in inputs:
        if not job_input.name:
            raise UsageError(f"{usage}, but {describe_input(job_input.path)} has no name")
        if job_input.name not in join_names:
            raise UsageError(f"{usage}, and has no input named {job_input.name}")
    if missing_names := set(join_names) - {job_input.name for job_input in inputs}:
        raise UsageError(f"{usage}, but {min(missing_names)} is missing")
    return [[job_input.named_path for job_input in inputs if job_input.name == name] for name in join_names]
