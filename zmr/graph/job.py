"""`Job`, the MapReduce API: its fields and their validation."""

import dataclasses
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from zmr.errors import UsageError
from zmr.graph.operators import InputFormat
from zmr.graph.signatures import check_signatures
from zmr.graph.stage import AUTO_FORMAT, OutputFormat, Partition
from zmr.managed_functions import is_async_function
from zmr.model.limits import MAX_REDUCERS

Map = Callable[[Any], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any] | None] | None] | type
MapSplit = Callable[[Iterator[Any]], Iterable[Any]]
Batch = Callable[[Any], Any] | type
Reduce = Callable[..., Iterable[Any] | None]
DependencyPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MAP_FIELDS = ("map", "map_split", "map_batch")
_REDUCE_FIELDS = ("reduce", "reduce_batch")
_INVALID_COMBINERS = {
    "builtins": ("len", "list", "tuple", "set", "frozenset", "sorted"),
    "collections": ("Counter",),
    "statistics": ("mean", "fmean", "median", "mode", "stdev", "pstdev", "variance", "pvariance"),
    "numpy": ("mean", "average", "median", "std", "var"),
}


class StageFields(TypedDict, total=False):
    """The keyword arguments of `Job.then`."""

    map: Map
    map_split: MapSplit
    map_batch: Batch
    combine: Callable[[list[Any]], Any]
    reduce: Reduce
    reduce_batch: Batch
    sort_values: bool | Callable[[Any], Any]
    partition: Partition
    reducers: int | None
    write: OutputFormat
    depends_on: DependencyPaths
    batch_size: int | None
    max_concurrent_calls: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One MapReduce step, linked to the preceding steps if `then` created it."""

    read: InputFormat | Mapping[str, InputFormat] = AUTO_FORMAT
    """A format name or a reader. The default reads a zmr output in its own format, and any other file as lines.

    A join may specify one for each input."""
    map: Map | Mapping[str, Map | None] | None = None
    """Yields `(key, value)` pairs for one record. A dict of functions by input name makes the job a join."""
    map_split: MapSplit | Mapping[str, MapSplit] | None = None
    """Instead of `map`: called once for a split, with an iterator of its records."""
    map_batch: Batch | Mapping[str, Batch] | None = None
    """Instead of `map`: takes an Arrow batch, and returns `key` and `value` columns."""
    combine: Callable[[list[Any]], Any] | None = None
    """Folds a subset of one key's values into one. It may run any number of times, also on its own results."""
    reduce: Reduce | None = None
    """Yields output records for a key and its values. In a join, it takes each input's values by name."""
    reduce_batch: Batch | None = None
    """Instead of `reduce`: takes an Arrow table of complete groups, sorted by key."""
    sort_values: bool | Callable[[Any], Any] = False
    """`True` or a key function: reduce receives each key's values in that order."""
    partition: Partition = "hash"
    """`"range"` sorts the output across files. A function's result is hashed in place of the key."""
    reducers: int | None = None
    """The number of output files. With 0 there is no shuffle, and map yields the output records."""
    write: OutputFormat = "jsonl"
    """A format name or a writer."""
    depends_on: DependencyPaths = ()
    """Files, directories or URLs whose reads zmr cannot observe, such as a C library's. `--resume` checks them."""
    batch_size: int | None = None
    """The number of records in each batch of `map_batch`, except the last of a task."""
    max_concurrent_calls: int | None = None
    """How many calls of an async `map` or `map_batch` a task runs at once. The default is 16."""
    previous: Job | None = dataclasses.field(default=None, repr=False)
    """The preceding step. `then` sets it."""

    def __post_init__(self) -> None:
        input_names = list_input_names(self)
        _check_functions(self, input_names)
        _check_call_fields(self)
        _check_formats(self)
        # Relative paths are resolved now, since tasks run in another working directory.
        object.__setattr__(self, "depends_on", resolve_paths(self.depends_on))
        _check_shuffle_fields(self)
        if input_names and self.previous:
            raise UsageError("only a job's first stage can have named inputs")
        for name in input_names:
            if not (isinstance(name, str) and name.isidentifier()):
                raise UsageError(f"an input name must be a valid Python name, since reduce takes it, not {name!r}")
        check_signatures(self, input_names)

    def then(self, **fields: Unpack[StageFields]) -> Job:
        """Add a step that reads this step's output records as they were yielded. It inherits no fields."""
        if "read" in fields:
            raise UsageError("read is valid only in a job's first stage")
        if self.write != "jsonl":
            raise UsageError("write is valid only in a job's last stage")
        return Job(previous=self, **fields)


def list_stage_jobs(job: Job) -> list[Job]:
    """Return the chain of stages that ends with `job`, in execution order."""
    stage_jobs = [job]
    while stage_jobs[-1].previous:
        stage_jobs.append(stage_jobs[-1].previous)
    return stage_jobs[::-1]


def list_input_names(job: Job) -> list[str]:
    """Return the sorted input names of `job`, or an empty list if it is not a join."""
    fields = (getattr(job, name) for name in ("read", *_MAP_FIELDS))
    return sorted({name for field in fields if isinstance(field, Mapping) for name in field}, key=str)


def resolve_paths(depends_on: DependencyPaths) -> tuple[str, ...]:
    """Return `depends_on` as absolute paths and URLs."""
    values = depends_on if isinstance(depends_on, list | tuple) else [depends_on]
    paths = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    if not all(isinstance(path, str) and path for path in paths):
        raise UsageError(f"depends_on must be a path or a list of paths, not {depends_on!r}")
    return tuple(path if "://" in path else os.path.abspath(os.path.expanduser(path)) for path in map(str, paths))


def _check_functions(job: Job, input_names: list[str]) -> None:
    """Check that each function field is callable, and that each input has at most one map and one reduce field."""
    for input_name in input_names or [""]:
        functions = {}
        for field_name in (*_MAP_FIELDS, "combine", *_REDUCE_FIELDS):
            function = getattr(job, field_name)
            if field_name in _MAP_FIELDS and isinstance(function, Mapping):
                function = function.get(input_name)
            if not (function is None or callable(function)):
                raise UsageError(f"{field_name} must be a function, not {function!r}")
            functions[field_name] = function
        for exclusive_fields in (_MAP_FIELDS, _REDUCE_FIELDS):
            set_fields = [name for name in exclusive_fields if functions[name] is not None]
            if len(set_fields) > 1:
                raise UsageError(f"specify either {set_fields[0]} or {set_fields[1]}, not both")


def _check_call_fields(job: Job) -> None:
    for name, value in ("batch_size", job.batch_size), ("max_concurrent_calls", job.max_concurrent_calls):
        if value is not None and not (type(value) is int and value >= 1):
            raise UsageError(f"{name} must be an integer of at least 1, not {value!r}")
    if job.batch_size and not job.map_batch:
        raise UsageError("batch_size applies to map_batch, which this step does not have")
    if _has_async_function(job.map_split):
        raise UsageError("map_split cannot be an async function. Use map or map_batch")
    if job.max_concurrent_calls and not (_has_async_function(job.map) or _has_async_function(job.map_batch)):
        raise UsageError("max_concurrent_calls applies to a map or map_batch that is defined with async def")


def _has_async_function(field: Any) -> bool:
    functions = field.values() if isinstance(field, Mapping) else [field]
    return any(function and is_async_function(function) for function in functions)


def _check_formats(job: Job) -> None:
    """Reject obviously invalid formats. The planner checks the rest, since the client does not import formats."""
    readers = job.read.values() if isinstance(job.read, Mapping) else [job.read]
    for name, value in [*(("read", reader) for reader in readers), ("write", job.write)]:
        if type(value).__module__ == "builtins" and not isinstance(value, str) and not callable(value):
            raise UsageError(f"{name} must be a format's name, such as 'jsonl', or a format object, not {value!r}")


def _check_shuffle_fields(job: Job) -> None:
    if not (callable(job.partition) or job.partition in ("hash", "range")):
        raise UsageError(f"partition must be 'hash', 'range' or a function of the key, not {job.partition!r}")
    if not (callable(job.sort_values) or isinstance(job.sort_values, bool)):
        raise UsageError(f"sort_values must be True or a key function, not {job.sort_values!r}")
    if job.reducers is not None and not (type(job.reducers) is int and 0 <= job.reducers <= MAX_REDUCERS):
        raise UsageError(f"reducers must be an integer from 0 to {MAX_REDUCERS:,}, not {job.reducers!r}")
    needs_shuffle = job.combine or job.reduce or job.reduce_batch or job.sort_values or job.partition != "hash"
    if job.reducers == 0 and needs_shuffle:
        raise UsageError("reducers=0 makes a map-only stage, which has no combine, reduce, sort_values or partition")
    name = getattr(job.combine, "__name__", None)
    if name in _INVALID_COMBINERS.get(getattr(job.combine, "__module__", ""), ()):
        raise UsageError(f"combine also runs on its own results, so {name} would be incorrect: use it in reduce")
