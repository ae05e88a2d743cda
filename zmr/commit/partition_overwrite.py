"""`--overwrite-partitions`: which files of the previous output a commit retains, and whether the new ones match them.

The commit itself is the usual one, and its report also lists the retained files. Before it deletes `_SUCCESS`, it saves
a copy in `_temporary`, so that its retry or any later job still knows the other partitions.
"""

from collections.abc import Callable, Sequence
from typing import Any

from zmr.commit.lease import LeaseManager
from zmr.commit.part_files import list_output_stages
from zmr.errors import UsageError
from zmr.formats import get_output_reader, get_writer
from zmr.formats.hive_partitioning import HivePartitionedWriter, get_partition_id, parse_column_names
from zmr.graph.stage import StageSpec
from zmr.model.jobs import JobSpec
from zmr.model.stages import FileRange
from zmr.report import OutputFile, Report
from zmr.storage.job_output import compute_checksum, find_files

_REPLACE_ALL_SUGGESTION = "To replace the entire output, use --overwrite without --overwrite-partitions"


def list_partitioned_writers(spec: JobSpec, stages: list[StageSpec]) -> dict[int, HivePartitionedWriter]:
    """Return the writer of each output in which the job replaces only some partitions, by output index."""
    if not spec.overwrite_partitions:
        return {}
    writers = enumerate(get_writer(stages[index].sink) for index in list_output_stages(stages))
    partitioned_writers = {index: writer for index, writer in writers if isinstance(writer, HivePartitionedWriter)}
    if not partitioned_writers:
        raise UsageError("--overwrite-partitions needs an output with by=, such as zmr.Parquet(by='day')")
    return partitioned_writers


class PartitionMerger:
    """Merges the partitions that `writer` writes with the output of `leases`, whose `_SUCCESS` has `report`."""

    def __init__(
        self,
        leases: LeaseManager,
        writer: HivePartitionedWriter,
        report: Report | None,
        report_progress: Callable[[], None],
    ) -> None:
        self._leases, self._writer, self._report_progress = leases, writer, report_progress
        self._directory = leases.output_directory
        self._unverified_names = set() if report else leases.read_written_names()
        self._previous_report = report or leases.find_replaced_report()
        self._previous_files = self._previous_report.files if self._previous_report else []
        self.retained_files: list[OutputFile] = []
        self.warnings: list[str] = []

    @property
    def has_interrupted_commit(self) -> bool:
        """Whether a commit has started to change the directory, and has not written `_SUCCESS`."""
        return bool(self._unverified_names)

    def validate_format(self) -> None:
        """Raise `UsageError` if the previous output has another format or other partition columns."""
        if not (self._previous_report and self._previous_files):
            return
        name, columns = self._previous_report.format, parse_column_names(self._previous_files[0].name)
        if name != self._writer.name:
            raise self._make_mismatch_error(f"its format is {name or 'custom'}, and the job writes {self._writer.name}")
        if columns != self._writer.by_columns:
            raise self._make_mismatch_error(f"it has by={list(columns)}, not {list(self._writer.by_columns)}")

    def select_retained_files(self, new_names: Sequence[str]) -> None:
        """Set `retained_files` to the previous files of the partitions that have none of `new_names`."""
        self._new_partitions = set(map(get_partition_id, new_names))
        files = [file for file in self._previous_files if get_partition_id(file.name) not in self._new_partitions]
        entries = find_files(self._directory, [file.name for file in files])
        # Users delete the directories of expired partitions.
        existing_partitions = set(map(get_partition_id, entries))
        self.retained_files = [file for file in files if get_partition_id(file.name) in existing_partitions]
        self.warnings = []
        if deleted_count := len({get_partition_id(file.name) for file in files} - existing_partitions):
            self.warnings.append(f"_SUCCESS no longer lists {deleted_count:,} deleted partitions of {self._directory}")
        for file in self.retained_files:
            if file.name not in entries or entries[file.name].size != file.size:
                raise self._make_corruption_error(file.name)

    def verify_retained_files(self) -> None:
        """Raise `UsageError` if another job's interrupted commit has changed a partition that this job retains."""
        if not self.has_interrupted_commit:
            return
        store, retained_names = self._leases.store, {file.name for file in self.retained_files}
        for name in find_files(self._directory, sorted(self._unverified_names - retained_names)):
            if name.rpartition("/")[2].startswith("part-") and get_partition_id(name) not in self._new_partitions:
                raise self._make_corruption_error(name)

        def verify_file(file: OutputFile) -> None:
            stream = store.open_file(f"{self._directory}/{file.name}")
            if compute_checksum(stream, self._report_progress) != file.checksum:
                raise self._make_corruption_error(file.name)

        list(store.map_concurrently(verify_file, self.retained_files))

    def merge_metadata(self, file_metadata: list[bytes]) -> bytes | None:
        """Return the metadata that the new files need in order to match each other and the retained files."""
        if not (self._previous_report and self.retained_files and self._new_partitions):
            return self._writer.merge_metadata(file_metadata)
        self.merge_format_options(self._writer.get_format_options(file_metadata))
        file, reader = self.retained_files[0], get_output_reader(self._previous_report)
        file_range = FileRange(f"{self._directory}/{file.name}", 0, file.size, file.size)
        try:
            return self._writer.match_existing_file(file_metadata, reader, file_range)
        except UsageError as error:
            raise self._make_mismatch_error(str(error)) from None

    def merge_format_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the format options of all files, given the `options` of the new ones."""
        if not (self._previous_report and self.retained_files):
            return options
        previous_options = self._previous_report.format_options
        if not self._new_partitions:
            return previous_options
        previous_types, types = previous_options.get("by", {}), options["by"]
        for column in sorted(previous_types.keys() & types.keys()):
            if previous_types[column] != types[column]:
                raise self._make_mismatch_error(f"{column!r} has type {previous_types[column]}, not {types[column]}")
        for name in sorted((previous_options.keys() | options.keys()) - {"by"}):
            previous_value, value = previous_options.get(name), options.get(name)
            if previous_value != (list(value) if isinstance(value, tuple) else value):
                raise self._make_mismatch_error(f"it was written with {name}={previous_value!r}, not {value!r}")
        return options | {"by": previous_types | types}

    def extend_report(self, report: Report) -> None:
        """Add the retained files to `report`, in the order of a job that wrote them all: by part, and then by name."""
        report.format_options = self.merge_format_options(report.format_options)
        report.files = sorted([*self.retained_files, *report.files], key=_get_sort_key)
        report.hints += self.warnings

    def _make_mismatch_error(self, reason: str) -> UsageError:
        return UsageError(f"cannot replace partitions of {self._directory}: {reason}. {_REPLACE_ALL_SUGGESTION}")

    def _make_corruption_error(self, name: str) -> UsageError:
        cause = "an interrupted commit has changed" if self.has_interrupted_commit else "_SUCCESS does not match"
        return UsageError(
            f"cannot replace partitions of {self._directory}: {cause} {name}, whose partition this job does not write. "
            "Write that partition again, or delete its directory"
        )


def _get_sort_key(file: OutputFile) -> tuple[int, str]:
    stem = file.name.rpartition("/")[2].partition(".")[0]
    return int(stem.removeprefix("part-")), file.name
