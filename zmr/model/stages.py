"""A stage as the master sees it: its position in the job's graph, its splits and its task counts."""

from msgspec import Struct

from zmr.model.limits import Fingerprint, MapCount, Offset, ReducerCount


class FileRange(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The records of one file that start in `[start, end)`."""

    path: str
    start: Offset
    end: Offset
    file_size: Offset
    version: str = ""
    """The store's version identifier for the file. An empty one matches any version."""
    input_root: str = ""
    """The input directory that contains the file. Its subdirectories may be named `column=value`."""
    checksum: str = ""
    """The checksum of the entire file, if the zmr job that wrote it recorded one."""
    table_metadata: bytes = b""
    """What the log of a table records about the file. Only the table's reader interprets it."""

    def to_record_range(self, record_count: int) -> range:
        """Return the indexes of the records in this range of a `StoredFile` that has `record_count` records."""
        first_index, end_index = (
            (offset * record_count + self.file_size - 1) // self.file_size for offset in (self.start, self.end)
        )
        return range(first_index, end_index)


class FileContents(Struct, frozen=True, array_like=True):
    """What the writer of an intermediate file knows about its records."""

    record_count: int
    first_hash: int = 0
    last_hash: int = 0
    """For pairs, the hash prefixes of the first and the last key."""
    key_types: tuple[str, ...] = ()


class StoredFile(Struct, frozen=True, array_like=True):
    """An intermediate file. Its records are addressed as if all had the same size, of at least one byte."""

    path: str
    size_bytes: int
    contents: FileContents

    def make_range(self, first_index: int, end_index: int) -> FileRange:
        """Return the range of the records `first_index:end_index`."""
        start, end = (
            index * self.size_bytes // max(1, self.contents.record_count) for index in (first_index, end_index)
        )
        return FileRange(self.path, start, end, self.size_bytes)


class Split(Struct, frozen=True, array_like=True, gc=False):
    """The input of one map task, and its preferred locations."""

    ranges: tuple[FileRange, ...]
    input_index: int = 0
    """The index of the stage input that the ranges belong to."""
    hosts: tuple[str, ...] = ()
    """A name or an address for each host that has a replica."""
    racks: tuple[str, ...] = ()
    first_record_index: int = 0
    """The index of the first record in its input, if the record counts are known."""
    cache_key: str = ""
    """Set if the task's output can be cached."""

    @property
    def size_bytes(self) -> int:
        """The total length of `ranges` in bytes."""
        return sum(file_range.end - file_range.start for file_range in self.ranges)


class StageNode(Struct, frozen=True, array_like=True):
    """One stage in the graph of a job."""

    upstream_stages: tuple[int, ...] = ()
    """The index of every stage whose output this one may read. Each is lower than its own index."""
    name: str = ""
    cache_status: str = ""
    """The value of `StageReport.cache`."""


class StageInfo(Struct, frozen=True, array_like=True):
    """The part of a stage's plan that every task needs."""

    fingerprint: Fingerprint
    """A hex digest of the run and the stage's code, parameters, inputs and splits. It is unchanged on resume."""
    map_count: MapCount
    reducer_count: ReducerCount
    broadcast_joins: tuple[int, ...] = ()
    """The ids of the joins that load their entire right side in each task."""

    @property
    def region_count(self) -> int:
        """The number of regions, which is also the size of the region table in bytes."""
        return self.map_count * self.reducer_count


class StagePlan(Struct, frozen=True):
    """The splits and task counts of one stage, as the planner sends them to the master."""

    stage: StageInfo
    splits: list[Split]
    input_names: tuple[str, ...] = ()
    """The name of each input, if there are several or the stage is a join."""
    needs_sampling: bool = False
    warnings: list[str] = []
    record_limit: int | None = None
    """In a map-only stage, the number of leading output records that suffices."""
    side_files: dict[int, list[StoredFile]] = {}
    """By stage index, the intermediates that tasks read apart from their splits."""
    cache_key: str = ""
    """Set if the stage's output can be cached."""
