"""The methods of `Dataset` that run a job: its actions and its outputs."""

import builtins
import dataclasses
import functools
import inspect
import os
import reprlib
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, Self, Unpack, cast, overload

from zmr.api import pipeline_runner
from zmr.api.action_context import open_action_context
from zmr.api.explanation import Explanation, describe_stages
from zmr.api.keywords import ActionKeywords, ExecutionKeywords, expose_keywords
from zmr.api.origins import check_count, check_option_names, create_origin, prepare_function, resolve_path
from zmr.api.persistence import Persistence, StoredRecords, find_persistence
from zmr.api.pipeline_runner import ActionContext
from zmr.errors import FatalError, UsageError
from zmr.formats import get_writer
from zmr.formats.csv.format import Csv
from zmr.formats.jsonl.reader import Jsonl
from zmr.formats.lines import Lines
from zmr.formats.parquet.format import Parquet
from zmr.graph import functions
from zmr.graph.operators import Aggregation, Limit, Origin, PerSplit
from zmr.graph.pipeline import Node, Sink
from zmr.graph.stage import OutputFormat
from zmr.report import Report
from zmr.task_context import is_inside_task
from zmr.units import format_size, parse_size

if TYPE_CHECKING:
    import pyarrow as pa

type PathName = str | os.PathLike[str]

DEFAULT_MAX_COLLECT_SIZE = "2GB"
_OBJECT_BYTES_PER_RECORD, _OBJECT_BYTES_PER_STORED_BYTE = 100, 2
_OBJECT_BYTES_PER_FIELD = 50
_MAX_REPR_OPERATORS = 8
_VERIFIED_RESULT_COUNT = 4
_SUGGESTION_FOR_CAPTURE = "Use join, or call collect() first and capture its result"


class _OutputMethod(Protocol):
    @overload
    def __call__(self, path: PathName, *, lazy: Literal[True], **options: Any) -> Sink: ...
    @overload
    def __call__(self, path: PathName, *, lazy: Literal[False] = False, **options: Any) -> Report: ...


def _add_output_options(format_class: type) -> Callable[[Callable[..., Any]], _OutputMethod]:
    """Show the fields of `format_class` and the options of `zmr.run` in the signature of a `write_*` method."""

    def decorate_method(method: Callable[..., Any]) -> _OutputMethod:
        method = expose_keywords(method)
        signature = inspect.signature(method)
        options = inspect.signature(format_class, annotation_format=Format.FORWARDREF).parameters.values()
        parameters = list(signature.parameters.values())
        method.__dict__["__signature__"] = signature.replace(parameters=[*parameters[:3], *options, *parameters[3:]])
        return cast(_OutputMethod, method)

    return decorate_method


class DatasetActions[T]:
    """The actions and outputs of the records of `node`. Each takes the options of `zmr.run`."""

    def __init__(self, node: Node, upstream: Collection[Persistence] = ()) -> None:
        self._node = node
        self._persistences = upstream
        """The nearest persisted datasets, which may include this one."""

    def __repr__(self) -> str:
        origins, node = [self._origin], self._node
        while node.parents and len(origins) <= _MAX_REPR_OPERATORS:
            node = node.parents[0]
            if (origin := _get_origin(node)) is not origins[-1]:
                origins.append(origin)
        names = ["…"] * bool(node.parents) + [origin.name for origin in reversed(origins)]
        return f"<zmr.Dataset {' → '.join(names)}{', persisted' if find_persistence(self._node) else ''}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"it is the dataset of {self._origin}, and a task cannot use a dataset. {_SUGGESTION_FOR_CAPTURE}"
        )

    @property
    def _origin(self) -> Origin:
        return _get_origin(self._node)

    def persist(self) -> Self:
        """Keep the records in the work directory once an action has computed them, and return this dataset.

        They are deleted by `unpersist`, or when this dataset and those derived from it are no longer referenced.
        """
        if not find_persistence(self._node):
            self._persistences = [Persistence(self._node, self._persistences)]
        return self

    def unpersist(self) -> Self:
        """Delete the records that `persist` has kept, and return this dataset. A later action computes them again."""
        if persistence := find_persistence(self._node):
            self._persistences = persistence.upstream
            persistence.discard_records()
        return self

    @expose_keywords
    def count(self, **keywords: Unpack[ActionKeywords]) -> int:
        """Return the number of records.

        >>> zmr.from_items("a b c".split()).count()
        3
        """
        if find_persistence(self._node):
            return self._compute_records(keywords).record_count
        return builtins.sum(self._summarize_partitions(create_origin("count"), functions.count_partition, keywords))

    @expose_keywords
    def take(self, n: int, **keywords: Unpack[ActionKeywords]) -> list[T]:
        """Return the first `n` records. Unless a shuffle precedes, only the input that yields them is read.

        >>> zmr.from_items(range(1000)).take(2)
        [0, 1]
        """
        origin = create_origin("take")
        limit = Limit(origin, check_count(origin, "n", n))
        stored = self._compute_records(keywords, limit)
        _check_size(origin, stored, DEFAULT_MAX_COLLECT_SIZE, limit.record_count)
        return list(islice(pipeline_runner.iter_stored_records(stored), limit.record_count))

    @expose_keywords
    def collect(self, *, max_size: str | int = DEFAULT_MAX_COLLECT_SIZE, **keywords: Unpack[ActionKeywords]) -> list[T]:
        """Return all records, or raise `UsageError` if they would take more than about `max_size` of memory."""
        origin, max_bytes = create_origin("collect"), parse_size(max_size)
        stored = self._compute_records(keywords)
        _check_size(origin, stored, max_bytes, stored.record_count)
        return list(pipeline_runner.iter_stored_records(stored))

    @expose_keywords
    def iter_records(self, **keywords: Unpack[ActionKeywords]) -> Iterator[T]:
        """Compute all records, and return an iterator that reads them in bounded memory."""
        return pipeline_runner.iter_stored_records(self._compute_records(keywords))

    @expose_keywords
    def to_arrow(
        self, *, max_size: str | int = DEFAULT_MAX_COLLECT_SIZE, **keywords: Unpack[ActionKeywords]
    ) -> pa.Table:
        """Return an Arrow table with a column for each field of dicts or tuples. Other records are the column `value`.

        >>> zmr.from_items([{"id": 1}, {"id": 2}]).to_arrow().to_pydict()
        {'id': [1, 2]}
        """
        import pyarrow as pa

        from zmr.formats.arrow.conversion import make_record_batch

        origin, max_bytes = create_origin("to_arrow"), parse_size(max_size)
        stored = self._compute_records(keywords)
        _check_size(origin, stored, max_bytes, stored.record_count, counts_fields=False)
        if (table := pipeline_runner.read_stored_table(stored)) is not None:
            return table
        _check_size(origin, stored, max_bytes, stored.record_count)
        try:
            records = list(pipeline_runner.iter_stored_records(stored))
            return pa.Table.from_batches([make_record_batch(records, "value", {})])
        except FatalError as error:
            raise UsageError(f"{origin} cannot convert the records: {error}") from None

    @expose_keywords
    def reduce(self, function: Callable[[T, T], T], **keywords: Unpack[ActionKeywords]) -> T:
        """Merge all records from left to right with the associative `function`. There must be at least one.

        >>> zmr.from_items(["a", "b", "c"]).reduce(lambda left, right: left + right)
        'abc'
        """
        origin = create_origin("reduce", function)
        function = prepare_function(origin, function, "left", "right")
        reduce_records = functools.partial(functions.reduce_partition, function)
        for result in self._aggregate_records(origin, reduce_records, keywords, Aggregation(origin, function)):
            return cast(T, result)
        raise UsageError(f"{origin} needs at least one record, but the dataset is empty")

    @expose_keywords
    def sum(self, **keywords: Unpack[ActionKeywords]) -> T:
        """Return the sum of the records, or 0 if there are none.

        >>> zmr.from_items(range(5)).sum()
        10
        """
        return cast(T, self._aggregate_records(create_origin("sum"), functions.sum_partition, keywords)[0])

    @expose_keywords
    def top(self, n: int, key: Callable[[T], Any] | None = None, **keywords: Unpack[ExecutionKeywords]) -> list[T]:
        """Return the `n` largest records, as `sorted(records, key=key, reverse=True)[:n]` does.

        >>> zmr.from_items(["bb", "a", "ccc"]).top(2, key=len)
        ['ccc', 'bb']
        """
        origin = create_origin("top", key)
        if key is not None:
            key = prepare_function(origin, key, "record")
        select_top = functools.partial(functions.select_top, check_count(origin, "n", n), key)
        return self._aggregate_records(origin, select_top, keywords)

    @expose_keywords
    def explain(self, *, analyze: bool = False, **keywords: Unpack[ActionKeywords]) -> Explanation:
        """Return a description of the stages that compute this dataset.

        Reducer counts and join strategies depend on the size of each stage's input. With `analyze`, the job runs, and
        the description has the choices that were made. With `cache_directory`, it says which stages are reused.
        """
        with self._open_context(keywords) as context:
            run = pipeline_runner.PipelineRun(context, result=self._node)
            report = run.run_job() if analyze else None
            has_cache = context.options.cache_directory and context.cluster
            cache_report = report or (run.run_job(dry_run=True) if has_cache else None)
            return describe_stages(run.compiled, context.options.memory_bytes, report, cache_report)

    @_add_output_options(Lines)
    def write_text(self, path: PathName, *, lazy: bool = False, **options: Unpack[ActionKeywords]) -> Report | Sink:
        """Write each `str` record as a line, to part files in the directory `path`, with the options of `zmr.Lines`.

        Like each `write_*` method, it returns the job's report, or with `lazy` a `zmr.Sink` for `zmr.run`.
        """
        return self._write_format("write_text", path, Lines, lazy, options)

    @_add_output_options(Jsonl)
    def write_jsonl(self, path: PathName, *, lazy: bool = False, **options: Unpack[ActionKeywords]) -> Report | Sink:
        """Write each record as a line of JSON. It takes the options of `zmr.Jsonl`."""
        return self._write_format("write_jsonl", path, Jsonl, lazy, options)

    @_add_output_options(Csv)
    def write_csv(self, path: PathName, *, lazy: bool = False, **options: Unpack[ActionKeywords]) -> Report | Sink:
        """Write each dict or tuple as a CSV row. It takes the options of `zmr.Csv`."""
        return self._write_format("write_csv", path, Csv, lazy, options)

    @_add_output_options(Parquet)
    def write_parquet(self, path: PathName, *, lazy: bool = False, **options: Unpack[ActionKeywords]) -> Report | Sink:
        """Write each dict or tuple as a Parquet row. It takes the options of `zmr.Parquet`."""
        return self._write_format("write_parquet", path, Parquet, lazy, options)

    @overload
    def write_records(self, path: PathName, writer: OutputFormat, *, lazy: Literal[True]) -> Sink: ...
    @overload
    def write_records(
        self, path: PathName, writer: OutputFormat, *, lazy: Literal[False] = False, **keywords: Unpack[ActionKeywords]
    ) -> Report: ...
    @expose_keywords
    def write_records(
        self, path: PathName, writer: OutputFormat, *, lazy: bool = False, **keywords: Unpack[ActionKeywords]
    ) -> Report | Sink:
        """Write the records with `writer`: a format's name, a format or a `zmr.RecordWriter`."""
        return self._write_output(create_origin("write_records"), path, writer, lazy, keywords)

    def _write_format(
        self, name: str, path: PathName, format_class: Any, lazy: bool, options: Mapping[str, Any]
    ) -> Report | Sink:
        keywords = dict(options)
        origin, field_names = create_origin(name), [field.name for field in dataclasses.fields(format_class)]
        check_option_names(origin, options, [*field_names, *ActionKeywords.__annotations__])
        writer = format_class(**{option: keywords.pop(option) for option in field_names if option in keywords})
        return self._write_output(origin, path, writer, lazy, keywords)

    def _write_output(
        self, origin: Origin, path: PathName, writer: OutputFormat, lazy: bool, keywords: Mapping[str, Any]
    ) -> Report | Sink:
        get_writer(writer)
        sink = Sink(self._node, writer, resolve_path(origin, path), self)
        if not lazy:
            with self._open_context(keywords) as context:
                return pipeline_runner.PipelineRun(context, [sink]).run_job()
        if keywords:
            raise UsageError(
                f"with lazy=True, {origin} takes only its format's options. Pass {min(keywords)} to zmr.run"
            )
        return sink

    def _open_context(self, keywords: Mapping[str, Any]) -> AbstractContextManager[ActionContext]:
        if is_inside_task():
            raise UsageError(
                f"the dataset of {self._origin} cannot run an action inside a task. {_SUGGESTION_FOR_CAPTURE}. "
                "In a job file, assign job a list of write_*(…, lazy=True)"
            )
        if names := keywords.keys() & {"input", "input_list", "input_prefix", "output", "param"}:
            raise UsageError(f"an action has no option {min(names)!r}, since its dataset defines what it reads")
        return open_action_context(keywords)

    def _compute_records(self, keywords: Mapping[str, Any], take: Limit | None = None) -> StoredRecords:
        with self._open_context(keywords) as context:
            return pipeline_runner.compute_records(context, self._node, take)

    def _aggregate_records(
        self,
        origin: Origin,
        function: Callable[[Iterator[Any]], Any],
        keywords: Mapping[str, Any],
        aggregation: Aggregation | None = None,
    ) -> list[Any]:
        """Apply `function` to each partition, and then in this process to the outputs of all partitions."""
        results = self._summarize_partitions(origin, function, keywords)
        if aggregation:
            from zmr.shuffle.combiner_verifier import CombinerVerifier

            first_results = list(islice(results, _VERIFIED_RESULT_COUNT))
            CombinerVerifier(aggregation, is_trusted=False).verify_values(first_results)
            results = chain(first_results, results)
        last_result = None
        try:
            return list(function((last_result := result) for result in results))
        except Exception as error:
            error.add_note(f"in {origin}, while merging partial results up to {reprlib.repr(last_result)}")
            raise

    def _summarize_partitions(
        self, origin: Origin, function: Callable[[Iterator[Any]], Any], keywords: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Return the outputs of `function` for each partition."""
        operator = PerSplit(function, origin, retains_records=function is not functions.count_partition)
        with self._open_context(keywords) as context:
            stored = pipeline_runner.compute_records(context, Node(operator, (self._node,)))
        return pipeline_runner.iter_stored_records(stored)


def _get_origin(node: Node) -> Origin:
    return cast(Origin, getattr(node.operation, "origin"))  # noqa: B009


def _check_size(
    origin: Origin, stored: StoredRecords, max_size: str | int, record_count: int, *, counts_fields: bool = True
) -> None:
    """Raise `UsageError` if the first `record_count` records of `stored` would exceed `max_size` as Python objects."""
    record_count = min(record_count, stored.record_count)
    stored_bytes = stored.size_bytes * record_count // max(1, stored.record_count)
    size_bytes = stored_bytes * _OBJECT_BYTES_PER_STORED_BYTE + record_count * _OBJECT_BYTES_PER_RECORD
    if counts_fields:
        size_bytes += record_count * pipeline_runner.count_row_fields(stored) * _OBJECT_BYTES_PER_FIELD
    if size_bytes > (max_bytes := parse_size(max_size)):
        raise UsageError(
            f"the {record_count:,} records of {origin} would take about {format_size(size_bytes)} of memory, which "
            f"exceeds the limit of {format_size(max_bytes)}. Use iter_records, write them, or use collect(max_size=…)"
        )
