"""The logical plan that `Dataset` methods build: a graph of operations, and the outputs to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from zmr.errors import UsageError
from zmr.graph.operators import Aggregation, JoinType, Operator, Origin, Source
from zmr.graph.stage import INTERMEDIATE_FORMAT, GroupOutput, KeyOrder, OutputFormat, ValueOrder


@dataclass(frozen=True, slots=True)
class Read:
    """The records of `source`."""

    origin: Origin
    source: Source
    is_key_ordered: bool = False
    has_fixed_partitions: bool = False


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Groups pairs by key. The groups of each parent stay separate if `is_cogroup`."""

    origin: Origin
    output: GroupOutput
    combiner: Aggregation | None = None
    key_order: KeyOrder = KeyOrder.HASHED
    value_order: ValueOrder | None = None
    is_cogroup: bool = False


@dataclass(frozen=True, slots=True)
class JoinPairs:
    """Joins the first parent with the second, in the order of the first."""

    origin: Origin
    type: JoinType
    should_broadcast: bool | None
    is_swapped: bool = False
    """Whether the first parent is the user's right side."""


@dataclass(frozen=True, slots=True)
class Union:
    """The records of each parent in turn."""

    origin: Origin


@dataclass(frozen=True, slots=True)
class Repartition:
    """Divides the records into `partition_count` consecutive partitions of equal length."""

    origin: Origin
    partition_count: int


Operation = Read | Shuffle | JoinPairs | Union | Repartition | Operator


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation on the records of `parents`. Nodes are compared by identity."""

    operation: Operation
    parents: tuple[Node, ...] = ()


@dataclass(frozen=True, slots=True)
class Output:
    """Writes the records of one operation. Without `path`, the submission names the directory."""

    operation_index: int
    writer: OutputFormat = INTERMEDIATE_FORMAT
    path: str = ""
    take: Operator | None = None
    """A `Limit`, if the client reads only the leading records."""


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A logical plan in topological order. It is flat, so that a long chain pickles without recursion."""

    operations: tuple[tuple[Operation, tuple[int, ...]], ...]
    """Each operation, with the indexes of its parents."""
    outputs: tuple[Output, ...]


class Sink:
    """An output that `write_*(lazy=True)` has defined. `zmr.run` runs a list of them as one job."""

    def __init__(self, node: Node, writer: OutputFormat, path: str, dataset: object) -> None:
        self._node, self._writer, self.path = node, writer, path
        self._dataset = dataset
        """Keeps the persisted datasets that it reads from being deleted."""

    def __repr__(self) -> str:
        return f"<zmr.Sink {self.path}>"


def parse_sinks(job: object) -> list[Sink] | None:
    """Return `job` as a list of sinks, or None if it is not a sink or a list."""
    if isinstance(job, Sink):
        return [job]
    if not isinstance(job, list | tuple):
        return None
    if not job:
        raise UsageError("the list of sinks is empty")
    for item in job:
        if not isinstance(item, Sink):
            raise UsageError(f"a list to run must hold the results of write_*(…, lazy=True), not {type(item).__name__}")
    return list(job)


def sort_nodes(roots: Sequence[Node], substitute: Callable[[Node], Node | None] = lambda _: None) -> dict[Node, Node]:
    """Return each node that `roots` need, after its parents, mapped to itself or to the result of `substitute`."""
    nodes: dict[Node, Node] = {}
    pending = list(reversed(roots))
    while pending:
        node = substitute(pending[-1]) or pending[-1]
        if missing_parents := [parent for parent in node.parents if parent not in nodes]:
            pending += reversed(missing_parents)
        else:
            nodes.setdefault(pending.pop(), node)
    return nodes


def build_pipeline(nodes: dict[Node, Node], outputs: Sequence[tuple[Node, dict[str, Any]]]) -> Pipeline:
    """Flatten the result of `sort_nodes`. Each of `outputs` is a node with the other fields of its `Output`."""
    indexes = {node: index for index, node in enumerate(nodes)}
    operations = tuple((node.operation, tuple(map(indexes.__getitem__, node.parents))) for node in nodes.values())
    return Pipeline(operations, tuple(Output(indexes[node], **fields) for node, fields in outputs))


def describe_sinks(sinks: Sequence[Sink]) -> list[tuple[Node, dict[str, Any]]]:
    """Return the `outputs` of `build_pipeline` for `sinks`."""
    return [(sink._node, {"writer": sink._writer, "path": sink.path}) for sink in sinks]
