"""Task specifications, assignments and results."""

from enum import StrEnum

from msgspec import Struct

from zmr.model.ids import AttemptId
from zmr.model.limits import Fingerprint
from zmr.model.stages import Split, StageInfo, StageNode, StagePlan
from zmr.report import Counters, KeySize, Locality, OutputFile, Report, SkippedRecord, StageReport


class BadRecord(Struct, frozen=True):
    """A record or key on which user code raised, crashed or timed out."""

    record_id: tuple[int, int]
    """In a map task, the file range index and the record index within it. In a reduce task, 0 and the key index."""
    location: str
    """The file and line, or the key."""
    cause: str = ""


class StagedFile(Struct, frozen=True):
    """A part file that has been written but not yet committed."""

    file: OutputFile
    token: str
    """Allows any process to commit or abort the file."""
    file_metadata: bytes = b""
    """Writer-specific metadata, such as a Parquet schema."""
    cache_path: str = ""
    """The copy of the file in the job's cache, if it has one."""


class TaskMetrics(Struct, kw_only=True, omit_defaults=True):
    """The counters, skipped records and join key types of a task that ran user code."""

    counters: Counters = {}
    skipped: tuple[SkippedRecord, ...] = ()
    join_key_types: tuple[tuple[str, str, str], ...] = ()
    """The label of a join, the name of one of its sides, and the name of a key type on that side."""
    is_cached: bool = False
    """Whether the task restored its output from the cache."""


class MapResult(TaskMetrics, kw_only=True, tag=True):
    """The result of a map task that wrote regions for the shuffle."""

    digest: int = 0
    """A 64-bit digest of the regions."""
    region_sizes: bytes = b""
    """The uncompressed size of each region: one byte each, on a log scale."""


class WriteResult(TaskMetrics, kw_only=True, tag=True):
    """The result of a task that wrote part files: a reduce task, or a map task of a map-only stage."""

    digest: int = 0
    """A 64-bit digest of the map outputs that a reduce task read."""
    files: tuple[StagedFile, ...] = ()
    largest_keys: tuple[KeySize, ...] = ()


class EmptyResult(Struct, tag=True):
    """The result of a sample, checkpoint or cleanup task."""


TaskOutput = MapResult | WriteResult


class StageSummary(Struct, frozen=True):
    """The state that is retained of a completed stage."""

    report: StageReport
    files: list[StagedFile]
    """In part order."""
    counters: Counters
    skipped: list[SkippedRecord]
    locality: Locality
    warnings: list[str] = []
    stage_fingerprint: str = ""


class PlanTaskSpec(Struct, frozen=True, tag=True):
    """Plans one stage."""

    upstream_summaries: dict[int, StageSummary]
    """By stage index."""
    slot_count: int
    max_region_count: int
    """The upper limit on map count times reducer count."""


class SampleTaskSpec(Struct, frozen=True, tag=True):
    """Samples the input, and stores the bounds for range partitioning."""

    stage: StageInfo


class MapTaskSpec(Struct, frozen=True, tag=True):
    """Maps one split."""

    stage: StageInfo
    split: Split


class ReduceTaskSpec(Struct, frozen=True, tag=True):
    """Reduces one partition."""

    stage: StageInfo
    digest: int
    """The digest of the map outputs that the task must read."""


class CheckpointTaskSpec(Struct, frozen=True, tag=True):
    """Stores the summary of a completed stage, and then deletes the intermediates that no other stage needs."""

    summary: StageSummary
    obsolete_stages: list[int]


class CommitTaskSpec(Struct, frozen=True, tag=True):
    """Commits the job's output."""

    completed_stages: list[StageSummary]
    """Every stage, by index."""
    report: Report


class CleanupTaskSpec(Struct, frozen=True, tag=True):
    """Releases the output directory of a job that did not complete."""

    keep: bool
    """Whether to retain the files that `--resume` and `zmr replay` can use."""


_ControlTaskSpec = PlanTaskSpec | SampleTaskSpec | CheckpointTaskSpec | CommitTaskSpec | CleanupTaskSpec
TaskSpec = MapTaskSpec | ReduceTaskSpec | _ControlTaskSpec


class Assignment(Struct, frozen=True, tag=True):
    """An attempt for a worker to run."""

    attempt_id: AttemptId
    task_spec: TaskSpec
    track_records: bool = False
    """Whether to store each record's id before it is processed, so that a crash can be attributed to it."""
    records_to_skip: tuple[BadRecord, ...] = ()
    process_generation: int = 0
    """Increases when the master discards an attempt of this job on this worker. Older task processes are not reused."""


class JobGraph(Struct, frozen=True):
    """The stages of a job in topological order, and what an earlier run has left of them."""

    stages: list[StageNode]
    is_resumed: bool = False
    completed_stages: dict[int, StageSummary] = {}
    """By index, the stages that need not run again."""
    resumable_fingerprints: dict[int, Fingerprint] = {}
    """By index, the other stages whose stored plan may be reused."""

    @property
    def is_consistent(self) -> bool:
        """Whether the graph is acyclic, and each completed stage exists and has only completed upstream stages."""
        completed, stages = self.completed_stages, self.stages
        return (
            bool(stages)
            and all(0 <= other < index for index, node in enumerate(stages) for other in node.upstream_stages)
            and all(0 <= index < len(stages) for index in completed)
            and all(other in completed for index in completed for other in stages[index].upstream_stages)
        )


class PlanResult(Struct, kw_only=True, tag=True):
    """The result of a plan task, unless the output is already complete."""

    graph: JobGraph | None = None
    """Only from the job's first plan task."""
    plan: StagePlan | None = None
    """None if this is the first plan task, and stage 0 is complete."""
    is_resumed: bool = False
    """Whether an earlier run may have started the stage."""
    recovered_outputs: dict[int, list[WriteResult]] = {}
    """The results of an earlier run by task index. Results of one task may derive from different map outputs."""

    @property
    def is_consistent(self) -> bool:
        """Whether the graph is valid, and the split count and all input and task indices agree with the plan."""
        if self.graph and not self.graph.is_consistent:
            return False
        is_stage_complete = self.graph is not None and 0 in self.graph.completed_stages
        if is_stage_complete or not (plan := self.plan):
            return is_stage_complete and not self.plan
        part_count, input_count = plan.stage.reducer_count or plan.stage.map_count, max(1, len(plan.input_names))
        return (
            len(plan.splits) == plan.stage.map_count
            and (plan.record_limit is None or not plan.stage.reducer_count)
            and all(0 <= split.input_index < input_count for split in plan.splits)
            and all(0 <= index < part_count for index in self.recovered_outputs)
        )


class CommitResult(Struct, tag=True):
    """The result of a commit task, or of a plan task if `--resume` finds the output complete."""

    report: Report


TaskResult = MapResult | WriteResult | EmptyResult | PlanResult | CommitResult


class AttemptStatus(StrEnum):
    """How an attempt finished. The values appear in log events and metrics."""

    SUCCEEDED = "succeeded"
    # These count as task failures.
    RAISED = "raised"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    # These end the job.
    FATAL = "fatal"
    USAGE_ERROR = "wrong call"
    # These do not count as task failures.
    ENVIRONMENT_ERROR = "unfit worker"
    INVALID_SHUFFLE_INPUT = "bad shuffle input"
    WORKER_LOST = "worker lost"
    KILLED = "killed"


class AttemptResult(Struct, frozen=True, omit_defaults=True):
    """An attempt's status, with its task result or the details of its failure."""

    status: AttemptStatus
    task_result: TaskResult | None = None
    message: str = ""
    detail: str = ""
    record: BadRecord | None = None
    corrupt_map_index: int | None = None


class RegionLocation(Struct, frozen=True, array_like=True, gc=False):
    """The location of one partition's regions in a local file: entry `entry_index` of each segment's index."""

    input_index: int
    path: str
    segment_locations: bytes
    """A packed `segments.SEGMENT_LOCATION` for each map task."""
    entry_index: int
