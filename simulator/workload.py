"""A synthetic job: its stages, its injected failures, and the output of each map task."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from random import Random

from zmr.fingerprint.job_fingerprint import digest_value
from zmr.model.ids import TaskId, TaskType
from zmr.model.limits import DEFAULT_MEMORY_BYTES
from zmr.model.stages import FileRange, Split, StageInfo, StageNode, StagePlan
from zmr.model.tasks import AttemptStatus

DEFAULT_SPLIT_BYTES = 1000

TaskKey = tuple[int, TaskType, int]
"""A task's stage index, type and index, which identify it in every run of its job."""


@dataclass(frozen=True)
class StageShape:
    """The task counts, data sizes and upstream stages of one stage."""

    map_count: int
    reducer_count: int
    needs_sampling: bool = False
    size_codes: tuple[int, ...] = (60,)
    """Each region has one of these sizes, encoded as in the region table."""
    replicas: dict[int, tuple[tuple[str, str], ...]] = field(default_factory=dict)
    """The host and the rack of each replica, by map index."""
    size_factors: dict[int, int] = field(default_factory=dict)
    """Multipliers of the input size and the duration, by map index."""
    upstream_stages: tuple[int, ...] = ()
    """A stage that no other lists here writes an output."""
    record_limit: int | None = None
    record_counts: tuple[int, ...] = (1,)
    """The number of output records of each map task of a map-only stage, repeated as needed."""
    join_key_types: dict[tuple[TaskType, int], tuple[tuple[str, str, str], ...]] = field(default_factory=dict)
    """By task type and index."""

    @property
    def needed_map_count(self) -> int:
        """The length of the shortest prefix of the map tasks that reaches `record_limit`."""
        if self.record_limit is not None:
            totals = accumulate(map(self.get_record_count, range(self.map_count)), initial=0)
            return next((length for length, total in enumerate(totals) if total >= self.record_limit), self.map_count)
        return self.map_count

    def get_record_count(self, map_index: int) -> int:
        """Return the number of output records of a map task."""
        return self.record_counts[map_index % len(self.record_counts)]


@dataclass
class Workload:
    """The definition of a simulated job. `name` is also its output directory."""

    stages: list[StageShape]
    name: str = "job"
    task_seconds: float = 1.0
    backups: bool = True
    skip_bad_records: int = 0
    memory: int = DEFAULT_MEMORY_BYTES
    bad_records: dict[TaskKey, list[AttemptStatus]] = field(default_factory=dict)
    """The status with which each bad record of a task ends the attempt."""
    transient_crashes: Counter[TaskKey] = field(default_factory=Counter)
    """The number of remaining crashes of each task. Each occurs at a different, valid record."""
    nondeterministic_maps: frozenset[int] = frozenset()
    """Maps whose output differs on every attempt."""
    memory_sensitive_maps: frozenset[int] = frozenset()
    """Maps whose output depends on the job's `memory`, as it does with a combiner."""
    out_of_memory_tasks: tuple[TaskKey, ...] = ()
    """Tasks with one more bad record, which crashes them only if `memory` is below the default."""

    @property
    def max_bad_record_count(self) -> int:
        """The number of records that a run with too little memory must skip."""
        bad_record_count = sum(len(records) for key, records in self.bad_records.items() if self.is_task_needed(key))
        return bad_record_count + sum(map(self.is_task_needed, self.out_of_memory_tasks))

    def is_task_needed(self, key: TaskKey) -> bool:
        """Return whether the output of a task counts, which it does not beyond the `record_limit` of its stage."""
        stage_index, task_type, index = key
        return task_type is not TaskType.MAP or index < self.stages[stage_index].needed_map_count

    def build_nodes(self) -> list[StageNode]:
        """Return the stage graph."""
        return [StageNode(shape.upstream_stages, f"stage {index}") for index, shape in enumerate(self.stages)]

    def list_consumers(self, stage_index: int) -> list[int]:
        """Return the indexes of the stages that read a stage."""
        return [index for index, shape in enumerate(self.stages) if stage_index in shape.upstream_stages]

    def build_plan(self, stage_index: int, upstream_digest: str) -> StagePlan:
        """Return the plan of a stage for the upstream output that has `upstream_digest`."""
        shape, splits = self.stages[stage_index], []
        for index in range(shape.map_count):
            size_bytes, replicas = DEFAULT_SPLIT_BYTES * shape.size_factors.get(index, 1), shape.replicas.get(index, ())
            hosts, racks = tuple(host for host, _ in replicas), tuple(rack for _, rack in replicas)
            splits.append(Split((FileRange(f"input-{index}", 0, size_bytes, size_bytes),), 0, hosts, racks))
        # Like a real fingerprint, it starts with a digest of the output directory.
        fingerprint = f"{digest_value(self.name)}{stage_index:04x}{upstream_digest}"
        stage = StageInfo(fingerprint, shape.map_count, shape.reducer_count)
        return StagePlan(stage, splits, needs_sampling=shape.needs_sampling, record_limit=shape.record_limit)

    def get_map_output(self, stage_index: int, map_index: int, variant: int) -> tuple[int, bytes]:
        """Return the digest and the region sizes of a map output. A deterministic map has only `variant` 0."""
        shape, seed = self.stages[stage_index], f"{self.name}/{stage_index}/{map_index}/{variant}"
        return _generate_map_output(seed, shape.size_codes, shape.reducer_count)


def format_task_name(key: TaskKey) -> str:
    """Return the name of the task with `key`, as in `map-0-17`."""
    return str(TaskId("", *key))


@lru_cache(4096)
def _generate_map_output(seed: str, size_codes: tuple[int, ...], reducer_count: int) -> tuple[int, bytes]:
    random = Random(seed)
    return random.getrandbits(64), bytes(random.choices(size_codes, k=reducer_count))
