"""The sources and the operators of which a stage consists. Each describes work, and the executor performs it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal

from zmr.graph.functions import merge_values
from zmr.model.stages import StoredFile

if TYPE_CHECKING:
    from zmr.formats.base import Reader
    from zmr.formats.custom import RecordReader

# A lazy alias, so that `inspect.signature(Job)` works although the format classes are not imported.
type InputFormat = str | Reader | RecordReader

BatchFormat = Literal["arrow", "list"]
JoinType = Literal["inner", "left", "semi", "anti"]


@dataclass(frozen=True, slots=True)
class Origin:
    """The name of a `Dataset` operator, and the line of user code that created it. It is not in the fingerprint."""

    name: str
    location: str

    def __str__(self) -> str:
        return f"{self.name} at {self.location}"


@dataclass(frozen=True, slots=True)
class FileSource:
    """Input files. Without `paths`, they are the submission's `--input`."""

    id: int
    """The `InputFile.input_index` of its files in the job's listing."""
    reader: InputFormat
    paths: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class ItemSource:
    """Records that are sent to workers with the job's code."""

    chunks: tuple[tuple[int, bytes], ...]
    """The record count and the pickled list or Arrow batch of each chunk."""
    definitions: tuple[Any, ...] = ()
    """The classes and functions that the pickles refer to, so that they are sent too."""
    is_arrow: bool = False


@dataclass(frozen=True, slots=True)
class StageSource:
    """The intermediate that an earlier stage of the job writes."""

    stage_index: int


@dataclass(frozen=True, slots=True)
class PersistedSource:
    """The intermediate that an earlier job wrote for a persisted dataset."""

    files: tuple[StoredFile, ...]
    definitions: tuple[Any, ...] = ()
    """The classes that its records may refer to."""


StoredSource = StageSource | PersistedSource
Source = FileSource | ItemSource | StoredSource


class RecordOperatorType(Enum):
    """What a `RecordOperator` does with each record."""

    MAP = auto()
    FLAT_MAP = auto()
    FILTER = auto()
    MAP_VALUES = auto()
    KEY_BY = auto()
    KEYS = auto()
    VALUES = auto()
    COUNT_ONCE = auto()
    """Pairs the record with 1. A combiner must add these up."""


@dataclass(frozen=True, slots=True)
class RecordOperator:
    """An operator on single records. Consecutive ones are fused into one loop."""

    origin: Origin
    type: RecordOperatorType
    function: Callable[[Any], Any] | None = None


@dataclass(frozen=True, slots=True)
class PerRecord:
    """A `Job`'s `map`."""

    function: Callable[[Any], Iterable[Any] | None]


@dataclass(frozen=True, slots=True)
class PerSplit:
    """Calls `function` once, with an iterator of the task's records. A `Job`'s has no `origin`."""

    function: Callable[[Iterator[Any]], Iterable[Any] | None]
    origin: Origin | None = None
    retains_records: bool = False
    """Whether `function` is zmr's own, and keeps a record while it reads the next."""


@dataclass(frozen=True, slots=True)
class PerBatch:
    """Calls `function` with each batch of records, or each table of complete groups. A `Job`'s has no `origin`."""

    function: Callable[..., Any]
    origin: Origin | None = None
    batch_size: int | None = None
    batch_format: BatchFormat = "arrow"


@dataclass(frozen=True, slots=True)
class PerKey:
    """A `Job`'s `reduce`. In a join, `function` takes the values of each input by name."""

    function: Callable[..., Iterable[Any] | None]


@dataclass(frozen=True, slots=True)
class Pipe:
    """Writes the task's records as lines to a subprocess, and outputs the lines that it prints."""

    origin: Origin
    command: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Limit:
    """Ends the task after `record_count` records."""

    origin: Origin
    record_count: int


@dataclass(frozen=True, slots=True)
class Enumerate:
    """Pairs each record with its index in the dataset. It must directly follow a source with known record counts."""

    origin: Origin


@dataclass(frozen=True, slots=True)
class Sample:
    """Retains the records that a hash of `seed` and their index selects. It has the constraint of `Enumerate`."""

    origin: Origin
    fraction: float
    seed: int


@dataclass(frozen=True, slots=True)
class EncodePairs:
    """Converts records to a key and a value column, for the keyed operator `origin`."""

    origin: Origin
    preserves_keys: bool = False
    """Whether equal keys, such as 1 and 1.0, must stay distinguishable. Otherwise each may become the first."""


@dataclass(frozen=True, slots=True)
class TagPositions:
    """Attaches its position to the value of each pair, so that a shuffle can restore the order."""

    origin: Origin


@dataclass(frozen=True, slots=True)
class Join:
    """One join of a job, whose strategy is chosen when the size of `right` is known."""

    id: int
    origin: Origin
    type: JoinType
    right: StoredSource
    should_broadcast: bool | None
    """With None, the size decides."""
    is_swapped: bool = False
    """Whether `right` is the user's left side."""


@dataclass(frozen=True, slots=True)
class Probe:
    """Joins pairs with the right side of `join`: all of it if it is broadcast, else ranges of `ordered_right`."""

    join: Join
    ordered_right: StoredSource
    has_positions: bool = False
    """Whether the pairs come from `TagPositions`. The outputs are then keyed by position."""
    is_reversed: bool = False
    """Whether the pairs are the user's right side. The pairs of `join.right` then come from `TagPositions`."""

    @property
    def origin(self) -> Origin:
        """The origin of the join."""
        return self.join.origin


Operator = (
    RecordOperator
    | PerRecord
    | PerSplit
    | PerBatch
    | Pipe
    | Limit
    | Enumerate
    | Sample
    | EncodePairs
    | TagPositions
    | Probe
)


def select_first[Value](first: Value, _second: Value) -> Value:
    """Return `first`. As the `merge` of an `Aggregation`, it needs no Python call."""
    return first


def _add_values(first: Any, second: Any) -> Any:
    return first + second


@dataclass(frozen=True, slots=True)
class Aggregation:
    """A combiner that merges two values at a time. With `fold`, that first turns a list of values into one."""

    origin: Origin
    merge: Callable[[Any, Any], Any]
    fold: Callable[[Sequence[Any]], Any] | None = None

    def __call__(self, values: Sequence[Any]) -> Any:
        """Return the merge of `values`, in their order."""
        return merge_values(self.merge, values)

    @property
    def builtin_merge(self) -> Callable[[Any, Any], Any]:
        """`merge`, with a function such as `lambda a, b: a + b` replaced by `operator.add`."""
        code = self.merge.__code__ if type(self.merge) is FunctionType else None
        is_addition = code and code.co_argcount == 2 and code.co_code == _add_values.__code__.co_code
        return operator.add if is_addition else self.merge
