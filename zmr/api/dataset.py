"""`zmr.Dataset`: the operators that derive one dataset from another."""

import operator
import os
import reprlib
import shlex
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, overload

from zmr.api.dataset_actions import DatasetActions
from zmr.api.origins import check_count, create_origin, prepare_function
from zmr.errors import UsageError
from zmr.graph import functions, operators, pipeline
from zmr.graph.operators import Aggregation, Origin, RecordOperator, RecordOperatorType
from zmr.graph.pipeline import Node, Operation, Shuffle
from zmr.graph.stage import GroupOutput, KeyOrder, ValueOrder
from zmr.model.limits import MAX_REDUCERS

if TYPE_CHECKING:
    import pyarrow as pa

type _Class[Argument, Result] = Callable[[], Callable[[Argument], Result]]
type _AsyncOutputs[U] = AsyncIterable[U] | Awaitable[Iterable[U] | None]
type _Outputs[U] = Iterable[U] | _AsyncOutputs[U] | None

_JOIN_TYPES = ("inner", "left", "right", "outer", "semi", "anti")


class Dataset[T](DatasetActions[T]):
    """An immutable, lazy sequence of records. `zmr.read_*`, `zmr.from_items` and `zmr.from_arrow` create one.

    A keyed operator takes `(key, value)` records. Operators keep the order of their input, except `sort_by` and those
    that group by key. These yield keys in *hash order*, which is arbitrary but depends on nothing except the keys.
    """

    @overload
    def map[U](
        self, function: Callable[[T], Awaitable[U]], *, max_concurrent_calls: int | None = None
    ) -> Dataset[U]: ...
    @overload
    def map[U](self, function: Callable[[T], U]) -> Dataset[U]: ...
    @overload
    def map[U](
        self, function: _Class[T, Awaitable[U] | U], *, max_concurrent_calls: int | None = None
    ) -> Dataset[U]: ...
    def map(self, function: Any, *, max_concurrent_calls: int | None = None) -> Dataset[Any]:
        """Replace each record with `function(record)`.

        Like every function of a dataset, it may be a class with `__call__`, which each process constructs once. If it
        is defined with `async def`, each task runs up to `max_concurrent_calls` calls at once, by default 16.

        >>> zmr.from_items([1, 2]).map(str).collect()
        ['1', '2']
        """
        return self._apply_function("map", RecordOperatorType.MAP, function, max_concurrent_calls)

    @overload
    def flat_map[U](
        self, function: Callable[[T], _AsyncOutputs[U]], *, max_concurrent_calls: int | None = None
    ) -> Dataset[U]: ...
    @overload
    def flat_map[U](self, function: Callable[[T], Iterable[U] | None]) -> Dataset[U]: ...
    @overload
    def flat_map[U](
        self, function: _Class[T, _Outputs[U]], *, max_concurrent_calls: int | None = None
    ) -> Dataset[U]: ...
    def flat_map(self, function: Any, *, max_concurrent_calls: int | None = None) -> Dataset[Any]:
        """Replace each record with the records that `function` yields or returns for it.

        >>> zmr.from_items(["a b", "c"]).flat_map(str.split).collect()
        ['a', 'b', 'c']
        """
        return self._apply_function("flat_map", RecordOperatorType.FLAT_MAP, function, max_concurrent_calls)

    def filter(
        self, function: Callable[[T], object] | _Class[T, object], *, max_concurrent_calls: int | None = None
    ) -> Dataset[T]:
        """Retain the records for which `function` returns a true value.

        >>> zmr.from_items(range(5)).filter(lambda number: number % 2).collect()
        [1, 3]
        """
        return self._apply_function("filter", RecordOperatorType.FILTER, function, max_concurrent_calls)

    @overload
    def map_values[K, V, U](
        self: Dataset[tuple[K, V]], function: Callable[[V], Awaitable[U]], *, max_concurrent_calls: int | None = None
    ) -> Dataset[tuple[K, U]]: ...
    @overload
    def map_values[K, V, U](self: Dataset[tuple[K, V]], function: Callable[[V], U]) -> Dataset[tuple[K, U]]: ...
    @overload
    def map_values[K, V, U](
        self: Dataset[tuple[K, V]], function: _Class[V, Awaitable[U] | U], *, max_concurrent_calls: int | None = None
    ) -> Dataset[tuple[K, U]]: ...
    def map_values(self, function: Any, *, max_concurrent_calls: int | None = None) -> Dataset[Any]:
        """Replace the value of each pair with `function(value)`.

        >>> zmr.from_items([("a", "xyz")]).map_values(len).collect()
        [('a', 3)]
        """
        return self._apply_function("map_values", RecordOperatorType.MAP_VALUES, function, max_concurrent_calls)

    def key_by[K](self, function: Callable[[T], K]) -> Dataset[tuple[K, T]]:
        """Replace each record with `(function(record), record)`.

        >>> zmr.from_items(["xyz"]).key_by(len).collect()
        [(3, 'xyz')]
        """
        return self._apply_function("key_by", RecordOperatorType.KEY_BY, function)

    def keys[K](self: Dataset[tuple[K, Any]]) -> Dataset[K]:
        """Replace each pair with its key."""
        return self._derive_dataset(RecordOperator(create_origin("keys"), RecordOperatorType.KEYS))

    def values[V](self: Dataset[tuple[Any, V]]) -> Dataset[V]:
        """Replace each pair with its value."""
        return self._derive_dataset(RecordOperator(create_origin("values"), RecordOperatorType.VALUES))

    def map_partitions[U](self, function: Callable[[Iterator[T]], Iterable[U] | None]) -> Dataset[U]:
        """Call `function` with an iterator of the records of each task, and output what it yields or returns.

        Where a partition ends is defined only after `repartition`.

        >>> zmr.from_items(range(4)).repartition(2).map_partitions(lambda records: [sum(records)]).collect()
        [1, 5]
        """
        origin = create_origin("map_partitions", function)
        function = prepare_function(origin, function, "records")
        return self._derive_dataset(operators.PerSplit(function, origin))

    @overload
    def map_batches(
        self,
        function: Callable[[pa.RecordBatch], Any] | _Class[pa.RecordBatch, Any],
        *,
        batch_size: int | None = None,
        max_concurrent_calls: int | None = None,
        batch_format: Literal["arrow"] = "arrow",
    ) -> Dataset[dict[str, Any]]: ...
    @overload
    def map_batches[U](
        self,
        function: Callable[[list[T]], _Outputs[U]] | _Class[list[T], _Outputs[U]],
        *,
        batch_size: int | None = None,
        max_concurrent_calls: int | None = None,
        batch_format: Literal["list"],
    ) -> Dataset[U]: ...
    def map_batches(
        self,
        function: Any,
        *,
        batch_size: int | None = None,
        max_concurrent_calls: int | None = None,
        batch_format: operators.BatchFormat = "arrow",
    ) -> Dataset[Any]:
        """Call `function` with batches of `batch_size` records. Only the last batch of a task may be smaller.

        By default, a batch has up to 1,024 records and about 16 MB, or is a batch of the reader.
        With `"arrow"`, it takes a `RecordBatch` and returns a batch, a table or a dict of columns, whose rows become
        dicts. With `"list"`, it takes a list and returns the output records.

        >>> zmr.from_items([{"x": 1}]).map_batches(lambda batch: {"y": batch["x"]}).collect()
        [{'y': 1}]
        """
        origin = create_origin("map_batches", function)
        function = prepare_function(origin, function, "batch", max_concurrent_calls=max_concurrent_calls)
        if batch_format not in ("arrow", "list"):
            raise UsageError(f"in {origin}, batch_format must be 'arrow' or 'list', not {batch_format!r}")
        if batch_size is not None:
            batch_size = check_count(origin, "batch_size", batch_size, 1)
        return self._derive_dataset(operators.PerBatch(function, origin, batch_size, batch_format))

    def pipe(self: Dataset[str], command: str | Sequence[str | os.PathLike[str]]) -> Dataset[str]:
        """Write each task's records as lines to a process that runs `command`, and output the lines that it prints.

        A string is split into arguments as a shell would split it, but no shell runs.

        >>> zmr.from_items(["abc"]).pipe("tr a-z A-Z").collect()
        ['ABC']
        """
        origin = create_origin("pipe")
        try:
            arguments = shlex.split(command) if isinstance(command, str) else [os.fspath(item) for item in command]
        except (TypeError, ValueError) as error:
            raise UsageError(f"{origin} cannot parse the command {reprlib.repr(command)}: {error}") from None
        if not arguments:
            raise UsageError(f"{origin} got an empty command")
        return self._derive_dataset(operators.Pipe(origin, tuple(arguments)))

    def sample(self, fraction: float, seed: int = 0) -> Dataset[T]:
        """Retain each record with the probability `fraction`. The choice depends only on `seed` and its index."""
        origin = create_origin("sample")
        if not (isinstance(fraction, Real) and 0 <= float(fraction) <= 1):
            raise UsageError(f"in {origin}, fraction must be from 0 to 1, not {reprlib.repr(fraction)}")
        return self._derive_dataset(operators.Sample(origin, float(fraction), check_count(origin, "seed", seed)))

    def union[U](self, *others: Dataset[U]) -> Dataset[T | U]:
        """Append the records of each of `others`, including duplicates.

        >>> zmr.from_items([1]).union(zmr.from_items([2, 1])).collect()
        [1, 2, 1]
        """
        return self._derive_dataset(pipeline.Union(create_origin("union")), *others)

    def limit(self, n: int) -> Dataset[T]:
        """Retain the first `n` records. Unless a shuffle precedes, only the input that yields them is read."""
        origin = create_origin("limit")
        return self._derive_dataset(operators.Limit(origin, check_count(origin, "n", n)))

    def zip_with_index(self) -> Dataset[tuple[T, int]]:
        """Replace each record with `(record, index)`.

        >>> zmr.from_items(["a", "b"]).zip_with_index().collect()
        [('a', 0), ('b', 1)]
        """
        return self._derive_dataset(operators.Enumerate(create_origin("zip_with_index")))

    def repartition(self, n: int) -> Dataset[T]:
        """Divide the records into `n` consecutive partitions of equal length, which the next operators process."""
        origin = create_origin("repartition")
        return self._derive_dataset(pipeline.Repartition(origin, check_count(origin, "n", n, 1, MAX_REDUCERS)))

    def reduce_by_key[K, V](self: Dataset[tuple[K, V]], function: Callable[[V, V], V]) -> Dataset[tuple[K, V]]:
        """Merge each key's values, in input order, with the associative `function`.

        >>> zmr.from_items([("a", 1), ("a", 2)]).reduce_by_key(max).collect()
        [('a', 2)]
        """
        origin = create_origin("reduce_by_key", function)
        function = prepare_function(origin, function, "left", "right")
        return self._derive_dataset(Shuffle(origin, GroupOutput.PAIRS, Aggregation(origin, function)))

    def aggregate_by_key[K, V, A](
        self: Dataset[tuple[K, V]], initial: A, add: Callable[[A, V], A], merge: Callable[[A, A], A]
    ) -> Dataset[tuple[K, A]]:
        """Aggregate each key's values: `add` adds one to a copy of `initial`, and `merge` merges two partial results.

        >>> pairs = zmr.from_items([("a", 1), ("a", 2)])
        >>> pairs.aggregate_by_key(set(), lambda seen, value: seen | {value}, set.union).collect()
        [('a', {1, 2})]
        """
        origin = create_origin("aggregate_by_key", add)
        add = prepare_function(origin, add, "result", "value")
        merge = prepare_function(origin, merge, "left", "right")
        aggregation = Aggregation(origin, merge, partial(functions.fold_values, initial, add, merge))
        return self._derive_dataset(Shuffle(origin, GroupOutput.PAIRS, aggregation))

    def group_by_key[K, V](
        self: Dataset[tuple[K, V]], sort_values: bool | Callable[[V], Any] = False
    ) -> Dataset[tuple[K, Sequence[V]]]:
        """Output each key with a tuple of its values: in input order, or sorted if `sort_values` is True or a key.

        A group that exceeds memory is a sequence that reads its values from disk.

        >>> zmr.from_items([("a", 2), ("a", 1)]).group_by_key().collect()
        [('a', (2, 1))]
        """
        origin, value_order = create_origin("group_by_key"), None
        if not isinstance(sort_values, bool):
            sort_values = prepare_function(origin, sort_values, "value")
            value_order = ValueOrder(sort_values)
        elif sort_values:
            value_order = ValueOrder(None)
        return self._derive_dataset(Shuffle(origin, GroupOutput.GROUPS, value_order=value_order))

    def count_by_value(self) -> Dataset[tuple[T, int]]:
        """Output each distinct record with its number of occurrences. Records must be valid keys.

        >>> sorted(zmr.from_items(["a", "b", "a"]).count_by_value().collect())
        [('a', 2), ('b', 1)]
        """
        return self._count_records(create_origin("count_by_value"), GroupOutput.PAIRS)

    def top_by_key[K, V](
        self: Dataset[tuple[K, V]], n: int, key: Callable[[V], Any] | None = None
    ) -> Dataset[tuple[K, list[V]]]:
        """Output each key with its `n` largest values, as `sorted(values, key=key, reverse=True)[:n]` does.

        >>> zmr.from_items([("a", 1), ("a", 3), ("a", 2)]).top_by_key(2).collect()
        [('a', [3, 2])]
        """
        origin = create_origin("top_by_key", key)
        if key is not None:
            key = prepare_function(origin, key, "value")
        n = check_count(origin, "n", n)
        aggregation = Aggregation(origin, partial(functions.merge_top, n, key), partial(functions.select_top, n, key))
        return self._derive_dataset(Shuffle(origin, GroupOutput.PAIRS, aggregation))

    def distinct(self, key: Callable[[T], Any] | None = None) -> Dataset[T]:
        """Retain the first of the records that are equal, or that have an equal `key`. The output is in hash order.

        >>> sorted(zmr.from_items(["a", "B", "A"]).distinct(key=str.lower).collect())
        ['B', 'a']
        """
        origin = create_origin("distinct", key)
        if key is None:
            return self._count_records(origin, GroupOutput.KEYS)
        shuffle = Shuffle(origin, GroupOutput.VALUES, Aggregation(origin, operators.select_first))
        return self._add_keys(origin, key)._derive_dataset(shuffle)

    def sort_by(self, key: Callable[[T], Any] | None = None, reverse: bool = False) -> Dataset[T]:
        """Sort the records, as `sorted` does. `key` must return valid keys.

        >>> zmr.from_items(["bb", "a", "ccc"]).sort_by(len, reverse=True).collect()
        ['ccc', 'bb', 'a']
        """
        origin = create_origin("sort_by", key)
        shuffle = Shuffle(origin, GroupOutput.VALUES, key_order=KeyOrder.DESCENDING if reverse else KeyOrder.ASCENDING)
        return self._add_keys(origin, functions.get_record if key is None else key)._derive_dataset(shuffle)

    @overload
    def cogroup[K, V, W](
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, W]], /
    ) -> Dataset[tuple[K, tuple[Sequence[V], Sequence[W]]]]: ...
    @overload
    def cogroup[K](
        self: Dataset[tuple[K, Any]], *others: Dataset[tuple[K, Any]]
    ) -> Dataset[tuple[K, tuple[Sequence[Any], ...]]]: ...
    def cogroup(self, *others: Dataset[Any]) -> Dataset[Any]:
        """Output each key with a tuple that has its values in this dataset and in each of `others`.

        >>> zmr.from_items([("a", 1)]).cogroup(zmr.from_items([("a", 2), ("a", 3)])).collect()
        [('a', ((1,), (2, 3)))]
        """
        return self._derive_dataset(Shuffle(create_origin("cogroup"), GroupOutput.GROUPS, is_cogroup=True), *others)

    @overload
    def join[K, V, W](
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        how: Literal["inner"] = "inner",
        *,
        broadcast: bool | None = None,
    ) -> Dataset[tuple[K, tuple[V, W]]]: ...
    @overload
    def join[K, V, W](
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, W]], how: Literal["left"], *, broadcast: bool | None = None
    ) -> Dataset[tuple[K, tuple[V, W | None]]]: ...
    @overload
    def join[K, V, W](
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, W]], how: Literal["right"], *, broadcast: bool | None = None
    ) -> Dataset[tuple[K, tuple[V | None, W]]]: ...
    @overload
    def join[K, V, W](
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, W]], how: Literal["outer"], *, broadcast: bool | None = None
    ) -> Dataset[tuple[K, tuple[V | None, W | None]]]: ...
    @overload
    def join[K, V](
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, Any]],
        how: Literal["semi", "anti"],
        *,
        broadcast: bool | None = None,
    ) -> Dataset[tuple[K, V]]: ...
    def join(self, other: Dataset[Any], how: str = "inner", *, broadcast: bool | None = None) -> Dataset[Any]:
        """Output `(key, (left, right))` for each pair of records with equal keys, with None for a missing side.

        `"semi"` and `"anti"` output the left records that have, or lack, a match. The output is in the order of the
        left records, or for `"right"` of the right ones. `"outer"` puts unmatched right records last. `broadcast`
        overrides the choice of whether every task loads the entire other side.

        >>> zmr.from_items([("a", 1), ("b", 2)]).join(zmr.from_items([("a", "x")]), how="left").collect()
        [('a', (1, 'x')), ('b', (2, None))]
        """
        origin = create_origin("join")
        if how not in _JOIN_TYPES:
            raise UsageError(f"in {origin}, how must be one of {', '.join(_JOIN_TYPES)}, not {how!r}")
        if not isinstance(broadcast, bool | None):
            raise UsageError(f"in {origin}, broadcast must be True, False or None, not {reprlib.repr(broadcast)}")
        _check_datasets(origin, [other])
        if how == "right":
            joined = other._derive_dataset(pipeline.JoinPairs(origin, "left", broadcast, is_swapped=True), self)
            return joined._derive_dataset(RecordOperator(origin, RecordOperatorType.MAP_VALUES, functions.swap_sides))
        joined = self._derive_dataset(pipeline.JoinPairs(origin, "left" if how == "outer" else how, broadcast), other)  # type: ignore[arg-type]
        if how != "outer":
            return joined
        anti_origin = Origin("join(unmatched right records)", origin.location)
        unmatched = other._derive_dataset(pipeline.JoinPairs(anti_origin, "anti", broadcast, is_swapped=True), self)
        padding = RecordOperator(anti_origin, RecordOperatorType.MAP_VALUES, functions.add_missing_left)
        return joined._derive_dataset(pipeline.Union(origin), unmatched._derive_dataset(padding))

    def _derive_dataset(self, operation: Operation, *others: Dataset[Any]) -> Dataset[Any]:
        if others:
            _check_datasets(getattr(operation, "origin"), others)  # noqa: B009
        parents = self, *others
        persistences = {persistence for parent in parents for persistence in parent._persistences}
        return Dataset(Node(operation, tuple(parent._node for parent in parents)), persistences)

    def _apply_function(
        self,
        name: str,
        operator_type: RecordOperatorType,
        function: Any,
        max_concurrent_calls: int | None = None,
    ) -> Dataset[Any]:
        origin = create_origin(name, function)
        parameter_name = "value" if operator_type is RecordOperatorType.MAP_VALUES else "record"
        function = prepare_function(origin, function, parameter_name, max_concurrent_calls=max_concurrent_calls)
        return self._derive_dataset(RecordOperator(origin, operator_type, function))

    def _add_keys(self, origin: Origin, key: Callable[[T], Any]) -> Dataset[Any]:
        key = prepare_function(origin, key, "record")
        return self._derive_dataset(RecordOperator(origin, RecordOperatorType.KEY_BY, key))

    def _count_records(self, origin: Origin, output: GroupOutput) -> Dataset[Any]:
        pairs = self._derive_dataset(RecordOperator(origin, RecordOperatorType.COUNT_ONCE))
        return pairs._derive_dataset(Shuffle(origin, output, Aggregation(origin, operator.add)))


def _check_datasets(origin: Origin, others: Iterable[object]) -> None:
    for other in others:
        if not isinstance(other, Dataset):
            raise UsageError(f"{origin} needs a Dataset, not a {type(other).__name__}. zmr.from_items makes one")
