"""The settings and the metrics of one attempt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from zmr.errors import FatalError
from zmr.graph.operators import PersistedSource, Source, StageSource
from zmr.graph.stage import StageSpec
from zmr.logs import escape_unprintable
from zmr.model.stages import StoredFile
from zmr.model.tasks import BadRecord, TaskMetrics
from zmr.progress import ProgressTracker
from zmr.report import Counters, SkippedRecord
from zmr.task_context import current_task

_MAX_COUNTER_COUNT = 10_000
_ENGINE_PREFIX = "zmr."


@dataclass(kw_only=True)
class AttemptContext:
    """What the map, reduce and sample code needs to run one attempt, and the records that the attempt skipped."""

    stage: StageSpec
    reducer_count: int
    memory_bytes: int
    scratch_directory: str
    """A local directory. Spills are unnamed files in it."""
    task_index: int = 0
    map_count: int = 1
    broadcast_joins: tuple[int, ...] = ()
    load_side_files: Callable[[], Mapping[int, Sequence[StoredFile]]] = dict
    """Returns `StagePlan.side_files`."""
    has_input_positions: bool = False
    """Whether `zmr.position` works, as it does in a map task."""
    progress: ProgressTracker = field(default_factory=ProgressTracker)
    track_records: bool = False
    """Whether to store each record's id in `progress` before the user function is called."""
    records_to_skip: tuple[BadRecord, ...] = ()
    """Records that crashed or timed out twice. They are added to `skipped_records` without a call."""
    max_skipped_records: int = 0
    """The job's skip limit. Within it, a record that raises twice in a row is skipped immediately."""
    max_skipped_files: int = 0
    skipped_files: list[SkippedRecord] = field(default_factory=list)
    replay_record_id: tuple[int, int] | None = None
    """In a replay, the only record to process."""
    has_read_replay_record: bool = False
    skipped_records: list[SkippedRecord] = field(default_factory=list)
    join_key_types: set[tuple[str, str, str]] = field(default_factory=set)
    """The label of a join, the name of one of its sides, and the name of a key type on that side."""
    is_cached: bool = False

    @property
    def handles_bad_records(self) -> bool:
        """Whether functions must be called for one record at a time."""
        return bool(self.track_records or self.max_skipped_records or self.records_to_skip)

    def list_stored_files(self, source: Source) -> Sequence[StoredFile]:
        """Return the files of the intermediate or the persisted dataset `source`."""
        if isinstance(source, StageSource):
            return self.load_side_files()[source.stage_index]
        assert isinstance(source, PersistedSource)
        return source.files

    def mark_range_read(self, range_index: int, first_record_index: int, record_count: int) -> None:
        """Set `has_read_replay_record` if these records include `replay_record_id`."""
        first_id, end_id = (range_index, first_record_index), (range_index, first_record_index + record_count)
        if self.replay_record_id and first_id <= self.replay_record_id < end_id:
            self.has_read_replay_record = True

    def attach_task_metrics[Result: TaskMetrics](self, result: Result) -> Result:
        """Store the attempt's counters, skipped records and join key types in `result`, and return it."""
        result.counters, result.skipped = _collect_counters(), (*self.skipped_files, *self.skipped_records)
        result.join_key_types = tuple(sorted(self.join_key_types))
        result.is_cached = self.is_cached
        return result

    def restore_task_metrics(self, metrics: TaskMetrics) -> None:
        """Continue from the counters and join key types of a cached task."""
        self.is_cached = True
        self.join_key_types.update(metrics.join_key_types)
        for name, value in metrics.counters.items():
            if name.startswith(_ENGINE_PREFIX):
                current_task.engine_counters[name] += int(value)
            else:
                current_task.counters[name] += value


def add_engine_counters(**increments: int) -> None:
    """Add each nonzero increment to the counter `zmr.NAME` of the current task."""
    for name, increment in increments.items():
        if increment:
            current_task.engine_counters[_ENGINE_PREFIX + name] += increment


def _collect_counters() -> Counters:
    """Return the engine's counters and the validated user counters of the current task."""
    if len(current_task.counters) > _MAX_COUNTER_COUNT:
        raise FatalError(f"a task created more than {_MAX_COUNTER_COUNT:,} counters. Yield such counts as pairs")
    counters: Counters = dict(current_task.engine_counters)
    for name, value in current_task.counters.copy().items():
        scalar = value.item() if hasattr(value, "item") else value
        if not (isinstance(name, str) and isinstance(scalar, int | float) and abs(scalar) < 2**62):
            raise FatalError(f"zmr.count takes a str and a finite number below 2**62, but {name!r} totals {value!r}")
        if name.startswith(_ENGINE_PREFIX):
            raise FatalError(f"zmr.count got the name {name!r}, but the prefix {_ENGINE_PREFIX!r} is reserved")
        escaped_name = escape_unprintable(name)
        counters[escaped_name] = counters.get(escaped_name, 0) + scalar
    return counters
