"""`StageSpec`: the intermediate representation that the user API compiles to, and that the engine executes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal

from zmr.graph.operators import Aggregation, FileSource, Join, Operator, Origin, PerBatch, PerKey, Source, StageSource
from zmr.managed_functions import ManagedFunction

if TYPE_CHECKING:
    from zmr.formats.base import Writer
    from zmr.formats.custom import RecordWriter

# A lazy alias, so that `inspect.signature(Job)` works although the format classes are not imported.
type OutputFormat = str | Writer | RecordWriter

Partition = Literal["hash", "range"] | Callable[[Any], Any]

AUTO_FORMAT = "auto"
"""The default input format, which `_SUCCESS` determines."""
INTERMEDIATE_FORMAT = "intermediate"
"""The columnar format between stages. It restores each record exactly as it was yielded."""
_MAX_BROADCAST_BYTES = 256_000_000
_BROADCAST_BYTES_PER_RECORD = 150


class KeyOrder(Enum):
    """The order of the keys in a partition."""

    ASCENDING = auto()
    DESCENDING = auto()
    HASHED = auto()
    """By hash. Each partition is a range of hashes, so the order across partitions does not depend on their count."""
    POSITION = auto()
    """The keys are the positions of `TagPositions`."""


class GroupOutput(Enum):
    """The records that a reduce task makes of its groups, without calling a function."""

    PAIRS = auto()
    KEYS = auto()
    VALUES = auto()
    GROUPS = auto()
    """`(key, values)`. With named inputs, `values` is a tuple with the values of each."""


@dataclass(frozen=True, slots=True)
class ValueOrder:
    """The secondary sort of each key's values: by `sort_key`, or by the values themselves if it is None."""

    sort_key: Callable[[Any], Any] | None


@dataclass(frozen=True, slots=True)
class StageInput:
    """One input of a stage: a source, and the operators that map tasks apply to its records."""

    source: Source
    operators: tuple[Operator, ...] = ()
    name: str = ""
    """Reduce tasks group the inputs with each name separately."""
    max_records: int | None = None
    """Only this many leading records of `source` are read."""
    split_count: int | Literal["files"] | None = None
    """A number of splits with equal record counts, or one split for each file. With None, the planner chooses."""
    is_partitioned: bool = False
    """Whether `source` is in `KeyOrder.HASHED`, so that reduce tasks read it directly and it has no map tasks."""

    @property
    def reads_arrow(self) -> bool:
        """Whether the first operator takes Arrow batches."""
        return any(
            isinstance(operator, PerBatch) and operator.batch_format == "arrow" for operator in self.operators[:1]
        )

    def append_operators(self, *operators: Operator) -> StageInput:
        """Return this input with `operators` after its own."""
        return replace(self, operators=self.operators + operators)


@dataclass(frozen=True, slots=True)
class BroadcastPlan:
    """What becomes of a stage whose shuffle serves `join`, if that join broadcasts its right side."""

    join: Join
    inputs: tuple[StageInput, ...] = ()
    """The inputs that yield the same records without the shuffle. Without any, the stage's output is not needed."""
    is_inlined: bool = False
    """Whether the stage's only consumer reads `inputs` itself."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StageSpec:
    """One stage: inputs with their map operators, an optional shuffle with reduce operators, and a sink."""

    inputs: tuple[StageInput, ...]
    """Indexed by `Split.input_index`."""
    reducer_count: int | None = 0
    """0 for a map-only stage. With None, the submission or the planner chooses."""
    combiner: Callable[[list[Any]], Any] | None = None
    partitioner: Partition = "hash"
    key_order: KeyOrder = KeyOrder.ASCENDING
    spreads_hot_keys: bool = False
    """Whether the pairs of a frequent key may be divided between partitions."""
    value_order: ValueOrder | None = None
    reduce_operator: PerKey | PerBatch | GroupOutput | None = None
    operators: tuple[Operator, ...] = ()
    """Reduce tasks apply these to the outputs of `reduce_operator`."""
    broadcast_plan: BroadcastPlan | None = None
    small_left_plan: BroadcastPlan | None = None
    """Applies instead if only the left side of the join is small. The stage keeps its shuffle if it keeps an input."""
    sink: OutputFormat = INTERMEDIATE_FORMAT
    declared_paths: tuple[str, ...] = ()
    """The absolute paths and URLs of the dependencies that the user declared."""
    name: str = ""
    """A label for reports."""
    origin: Origin | None = None
    """The `Dataset` operator that needs the shuffle."""
    upstream_stages: tuple[int, ...] = ()
    """The index of every stage whose output this one may read."""
    output_index: int | None = None
    """The index in `JobSpec.outputs` of the directory that `sink` writes, or None for an intermediate."""
    output_path: str = ""
    """That directory, if the job's code names it."""
    record_limit: int | None = None
    """Only this many leading output records are needed."""

    @property
    def input_names(self) -> tuple[str, ...]:
        """The distinct input names of a join or a cogroup. Empty for any other stage."""
        return tuple(dict.fromkeys(stage_input.name for stage_input in self.inputs if stage_input.name))

    @property
    def needs_shuffle(self) -> bool:
        """Whether the stage cannot be map-only."""
        return bool(self.combiner or self.reduce_operator or self.value_order or self.partitioner != "hash")

    @property
    def has_dataset_operators(self) -> bool:
        """Whether any of the operators belongs to a `Dataset`."""
        return any(getattr(operator, "origin", None) for operator in self.iter_operators())

    def should_sample(self, reducer_count: int) -> bool:
        """Return whether partitioning into `reducer_count` partitions requires sampled range bounds."""
        return self.partitioner == "range" and reducer_count > 1

    def iter_operators(self) -> Iterator[Operator]:
        """Yield the map operators of each input, and then `operators`."""
        for stage_input in self.inputs:
            yield from stage_input.operators
        yield from self.operators

    def list_user_objects(self) -> list[object]:
        """Return the stage's functions and formats. Unset ones are None, and built-in ones may be strings."""
        functions = [getattr(operator, "function", None) for operator in (self.reduce_operator, *self.iter_operators())]
        readers = [item.source.reader for item in self.inputs if isinstance(item.source, FileSource)]
        combiner = self.combiner.merge if isinstance(self.combiner, Aggregation) else self.combiner
        sort_key = self.value_order and self.value_order.sort_key
        objects = [*functions, *readers, combiner, self.partitioner, sort_key, self.sink]
        return [item.target if isinstance(item, ManagedFunction) else item for item in objects]


def get_broadcast_limit(memory_bytes: int) -> int:
    """Return how much memory the right side of a broadcast join may take."""
    return min(memory_bytes // 4, _MAX_BROADCAST_BYTES)


def choose_broadcast(join: Join, size_bytes: int, record_count: int, memory_bytes: int) -> bool:
    """Return whether `join` broadcasts a right side with these files, in tasks with `memory_bytes`."""
    if join.should_broadcast is not None:
        return join.should_broadcast
    return 3 * size_bytes + _BROADCAST_BYTES_PER_RECORD * record_count <= get_broadcast_limit(memory_bytes)


def find_inlined_producer(stages: Sequence[StageSpec], stage_input: StageInput) -> StageSpec | None:
    """Return the stage that writes the source of `stage_input`, if a broadcast makes the reader do its work."""
    producer = stages[stage_input.source.stage_index] if isinstance(stage_input.source, StageSource) else None
    return producer if producer and producer.broadcast_plan and producer.broadcast_plan.is_inlined else None


def resolve_stage(stages: Sequence[StageSpec], stage_index: int, is_broadcast: Callable[[Join], bool]) -> StageSpec:
    """Return the stage as it runs with the join strategies of `is_broadcast`. A needless stage has no inputs."""
    stage = stages[stage_index]
    if (plan := stage.broadcast_plan) and is_broadcast(plan.join):
        inputs = () if plan.is_inlined else tuple(item.append_operators(*stage.operators) for item in plan.inputs)
        stage = replace(stage, inputs=inputs, reducer_count=0, reduce_operator=None, operators=())
    elif (plan := stage.small_left_plan) and is_broadcast(plan.join):
        stage = replace(stage, inputs=plan.inputs, reducer_count=None if plan.inputs else 0)
    resolved_inputs, pending_inputs = [], list(reversed(stage.inputs))
    while pending_inputs:
        stage_input = pending_inputs.pop()
        producer = find_inlined_producer(stages, stage_input)
        if producer and (plan := producer.broadcast_plan) and is_broadcast(plan.join):
            for item in reversed(plan.inputs):
                inlined_input = item.append_operators(*producer.operators, *stage_input.operators)
                pending_inputs.append(replace(inlined_input, name=stage_input.name))
        else:
            resolved_inputs.append(stage_input)
    return replace(stage, inputs=tuple(resolved_inputs))
