"""Compiles a `Pipeline` to stages.

Operators are appended to an open stage, on its reduce side once it has a shuffle. The stage is closed, and its output
stored, only if a second shuffle follows, the dataset has several consumers, an operator needs exact record counts, or
the chain of operators is too long.
A join adds the stages of its slowest strategy. `resolve_stage` removes them if the right side proves to be small.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from zmr.graph import operators, pipeline
from zmr.graph.operators import EncodePairs, FileSource, Join, Operator, Origin, Probe, RecordOperator, StageSource
from zmr.graph.operators import RecordOperatorType as OperatorType
from zmr.graph.stage import BroadcastPlan, GroupOutput, KeyOrder, StageInput, StageSpec, find_inlined_producer
from zmr.managed_functions import ManagedFunction

_MAX_NAME_PARTS = 5
_MAX_NESTED_OPERATORS, _MAX_CHAINED_OPERATORS = 32, 2048
"""A task's operators are nested generators, so their number is bounded by the recursion limit."""
_MAX_INLINED_JOINS = 4
"""Each broadcast join of a task may take a quarter of its memory."""


@dataclass(frozen=True)
class _OpenStage:
    """A stage that can take more operators, with what is known about its records."""

    spec: StageSpec
    origins: tuple[Origin, ...]
    """The user's operators that the stage runs so far."""
    is_key_ordered: bool = False
    """Whether the records are pairs in `KeyOrder.HASHED`."""

    @property
    def has_shuffle(self) -> bool:
        return self.spec.reducer_count != 0

    @property
    def has_operators(self) -> bool:
        return self.has_shuffle or any(self.spec.iter_operators())

    @property
    def has_fixed_partitions(self) -> bool:
        return not self.has_shuffle and all(stage_input.split_count for stage_input in self.spec.inputs)

    @property
    def is_full(self) -> bool:
        """Whether a task's chain of operators must not grow."""
        chains = [self.spec.operators] if self.has_shuffle else [item.operators for item in self.spec.inputs]
        return any(
            len(chain) >= _MAX_CHAINED_OPERATORS
            or len(chain) - list(map(type, chain)).count(RecordOperator) >= _MAX_NESTED_OPERATORS
            for chain in chains
        )

    @property
    def counted_input(self) -> StageInput | None:
        """The only input, if it has no operators and the planner knows its record count."""
        stage_input, *other_inputs = self.spec.inputs
        return None if other_inputs or self.has_operators or isinstance(stage_input.source, FileSource) else stage_input

    def append_operator(self, operator: Operator) -> _OpenStage:
        if self.has_shuffle:
            spec = replace(self.spec, operators=(*self.spec.operators, operator))
        else:
            spec = replace(self.spec, inputs=tuple(item.append_operators(operator) for item in self.spec.inputs))
        origins = _merge_origins(self.origins, [getattr(operator, "origin")])  # noqa: B009
        return _OpenStage(spec, origins, self.is_key_ordered and _preserves_keys(operator))

    def replace_input(self, stage_input: StageInput) -> _OpenStage:
        return replace(self, spec=replace(self.spec, inputs=(stage_input,)))


def _preserves_keys(operator: Operator) -> bool:
    if isinstance(operator, RecordOperator):
        return operator.type in (OperatorType.FILTER, OperatorType.MAP_VALUES)
    return isinstance(operator, EncodePairs | Probe | operators.Limit | operators.Sample)


def _merge_origins(*origin_lists: Sequence[Origin]) -> tuple[Origin, ...]:
    """One `Dataset` method may add several operators, which share an `Origin` object."""
    return tuple({id(origin): origin for origins in origin_lists for origin in origins}.values())


@dataclass(frozen=True)
class CompiledPipeline:
    """The stages of a pipeline, with the details that `persist` needs."""

    stages: list[StageSpec]
    outputs: list[pipeline.Read]
    """For each output, the properties of its records. The source is the stage that writes it."""


def compile_pipeline(plan: pipeline.Pipeline) -> CompiledPipeline:
    """Return the stages of `plan` in topological order."""
    return _Compiler().compile_pipeline(plan)


class _Compiler:
    def __init__(self) -> None:
        self._result = CompiledPipeline([], [])

    def compile_pipeline(self, plan: pipeline.Pipeline) -> CompiledPipeline:
        consumer_counts = Counter(index for _, parent_indexes in plan.operations for index in parent_indexes)
        consumer_counts.update(output.operation_index for output in plan.outputs)
        stages: list[_OpenStage] = []
        for index, (operation, parent_indexes) in enumerate(plan.operations):
            stage = self._apply_operation(index, operation, [stages[index] for index in parent_indexes])
            is_shared = consumer_counts[index] > 1 and (stage.has_operators or self._reads_inlined_stage(stage))
            if is_shared or stage.is_full:
                stage = self._store_output(stage)
            stages.append(stage)
        for output_index, output in enumerate(plan.outputs):
            stage = stages[output.operation_index]
            if isinstance(output.take, operators.Limit):
                stage = _append_limit(stage, output.take)
            spec = replace(stage.spec, sink=output.writer, output_index=output_index, output_path=output.path)
            stage = replace(stage, spec=spec)
            source = self._close_stage(stage if output.path else _encode_if_key_ordered(stage))
            read = pipeline.Read(Origin("persisted", ""), source, stage.is_key_ordered, stage.has_fixed_partitions)
            self._result.outputs.append(read)
        return self._result

    def _apply_operation(self, index: int, operation: pipeline.Operation, parents: list[_OpenStage]) -> _OpenStage:
        match operation:
            case pipeline.Read(origin, source, is_key_ordered, has_fixed_partitions):
                source = replace(source, id=index) if isinstance(source, FileSource) else source
                stage_input = StageInput(source, split_count="files" if has_fixed_partitions else None)
                return _OpenStage(StageSpec(inputs=(stage_input,)), (origin,), is_key_ordered)
            case pipeline.Union(origin):
                parents = list(map(self._end_shuffle, parents))
                inputs = tuple(stage_input for parent in parents for stage_input in parent.spec.inputs)
                origins = _merge_origins(*(parent.origins for parent in parents), [origin])
                return _OpenStage(StageSpec(inputs=inputs), origins)
            case pipeline.Repartition(origin, partition_count):
                stage = self._count_records(parents[0])
                stage = stage.replace_input(replace(stage.spec.inputs[0], split_count=partition_count))
                return replace(stage, origins=(*stage.origins, origin))
            case pipeline.Shuffle():
                return self._add_shuffle(operation, parents)
            case pipeline.JoinPairs():
                return self._add_join(index, operation, *parents)
            case operators.Limit(origin, record_count):
                stage = (
                    parents[0] if parents[0].counted_input else self._store_output(_append_limit(parents[0], operation))
                )
                stage_input = stage.spec.inputs[0]
                if stage_input.max_records is not None:
                    record_count = min(record_count, stage_input.max_records)
                stage = stage.replace_input(replace(stage_input, max_records=record_count, split_count=None))
                return replace(stage, origins=(*stage.origins, origin))
            case operators.Enumerate() | operators.Sample():
                return self._count_records(parents[0]).append_operator(operation)
        return parents[0].append_operator(operation)

    def _add_shuffle(self, shuffle: pipeline.Shuffle, parents: list[_OpenStage]) -> _OpenStage:
        inputs: list[StageInput] = []
        is_hashed = shuffle.key_order is KeyOrder.HASHED
        for index, parent in enumerate(parents):
            name = str(index) if shuffle.is_cogroup else ""
            if is_hashed and parent.is_key_ordered:
                parent = self._store_pairs(parent, shuffle.origin)
                inputs.append(replace(parent.spec.inputs[0], name=name, is_partitioned=True))
            else:
                parent = self._end_shuffle(parent) if is_hashed else self._prepare_sampling(parent)
                parent = parent.append_operator(EncodePairs(shuffle.origin))
                inputs += [replace(stage_input, name=name) for stage_input in parent.spec.inputs]
            parents[index] = parent
        spec = StageSpec(
            inputs=tuple(inputs),
            reducer_count=None,
            combiner=shuffle.combiner,
            partitioner="hash" if is_hashed else "range",
            key_order=shuffle.key_order,
            value_order=shuffle.value_order,
            reduce_operator=shuffle.output,
            origin=shuffle.origin,
        )
        origins = _merge_origins(*(parent.origins for parent in parents), [shuffle.origin])
        return _OpenStage(spec, origins, is_hashed and shuffle.output in (GroupOutput.PAIRS, GroupOutput.GROUPS))

    def _add_join(self, join_id: int, operation: pipeline.JoinPairs, left: _OpenStage, right: _OpenStage) -> _OpenStage:
        origin, right = operation.origin, self._store_pairs(right, operation.origin)
        right_source = ordered_right = right.spec.inputs[0].source
        assert isinstance(right_source, operators.StoredSource) and isinstance(ordered_right, operators.StoredSource)
        # If both sides are in key order, a merge is as fast as a broadcast, and needs less memory.
        should_broadcast = False if left.is_key_ordered and right.is_key_ordered else operation.should_broadcast
        join = Join(join_id, origin, operation.type, right_source, should_broadcast, operation.is_swapped)
        left = left if left.is_key_ordered else self._end_shuffle(left)
        left = left.append_operator(EncodePairs(origin, preserves_keys=True))
        encoded_right = right.append_operator(EncodePairs(origin))
        if left.is_key_ordered:
            ordered_right = right_source if right.is_key_ordered else self._sort_by_hash(encoded_right, join)
            return left.append_operator(Probe(join, ordered_right))
        ordered_left = self._sort_by_hash(left.append_operator(operators.TagPositions(origin)), join, is_left=True)
        small_left_plan = None
        if not right.is_key_ordered:
            if join.type == "inner" and should_broadcast is None:
                reversed_join = replace(join, id=~join_id, right=ordered_left, is_swapped=not join.is_swapped)
                probed_right = encoded_right.append_operator(Probe(reversed_join, ordered_left, is_reversed=True))
                small_left_plan = BroadcastPlan(reversed_join, probed_right.spec.inputs)
                encoded_right = replace(
                    encoded_right, spec=replace(encoded_right.spec, small_left_plan=BroadcastPlan(reversed_join))
                )
            ordered_right = self._sort_by_hash(encoded_right, join)
        probed_left = left.append_operator(Probe(join, ordered_right))
        spec = StageSpec(
            inputs=(StageInput(ordered_left, (Probe(join, ordered_right, has_positions=True),)),),
            reducer_count=None,
            key_order=KeyOrder.POSITION,
            reduce_operator=GroupOutput.VALUES,
            broadcast_plan=BroadcastPlan(join, probed_left.spec.inputs),
            small_left_plan=small_left_plan,
            origin=origin,
        )
        return _OpenStage(spec, (origin,))

    def _sort_by_hash(self, stage: _OpenStage, join: Join, *, is_left: bool = False) -> StageSource:
        spec = replace(stage.spec, reducer_count=None, key_order=KeyOrder.HASHED, reduce_operator=GroupOutput.PAIRS)
        spec = replace(spec, spreads_hot_keys=is_left, broadcast_plan=BroadcastPlan(join), origin=join.origin)
        return self._close_stage(replace(stage, spec=spec))

    def _prepare_sampling(self, stage: _OpenStage) -> _OpenStage:
        """Store the records, unless a sample of the input can be mapped cheaply to a sample of the keys.

        The last operator computes the keys. Only input files are likely to be large before the other operators.
        """
        can_sample = not (stage.has_shuffle or self._reads_inlined_stage(stage)) and all(
            all(map(_is_cheap_to_sample, stage_input.operators))
            and (len(stage_input.operators) == 1 or not isinstance(stage_input.source, operators.ItemSource))
            and stage_input.max_records is None
            for stage_input in stage.spec.inputs
        )
        return stage if can_sample else self._store_output(stage)

    def _end_shuffle(self, stage: _OpenStage) -> _OpenStage:
        """Return an open stage with the records of `stage` and no shuffle, for one consumer that ignores splits."""
        if not stage.has_shuffle:
            return stage
        if (plan := stage.spec.broadcast_plan) and self._count_inlined_joins(plan) < _MAX_INLINED_JOINS:
            stage = replace(stage, spec=replace(stage.spec, broadcast_plan=replace(plan, is_inlined=True)))
        return self._store_output(stage)

    def _count_inlined_joins(self, plan: BroadcastPlan) -> int:
        """Return the number of joins that one task runs for `plan`, if all of them broadcast."""
        producers = (find_inlined_producer(self._result.stages, stage_input) for stage_input in plan.inputs)
        plans = [producer.broadcast_plan for producer in producers if producer and producer.broadcast_plan]
        return 1 + max(map(self._count_inlined_joins, plans), default=0)

    def _count_records(self, stage: _OpenStage) -> _OpenStage:
        return stage if stage.counted_input else self._store_output(stage)

    def _store_pairs(self, stage: _OpenStage, origin: Origin) -> _OpenStage:
        """Return an open stage whose only input is a complete intermediate with a key column."""
        if stage.is_key_ordered and stage.counted_input and stage.counted_input.max_records is None:
            return stage
        return self._store_output(stage.append_operator(EncodePairs(origin)))

    def _store_output(self, stage: _OpenStage) -> _OpenStage:
        source = self._close_stage(_encode_if_key_ordered(stage))
        stage_input = StageInput(source, split_count="files" if stage.has_fixed_partitions else None)
        return _OpenStage(StageSpec(inputs=(stage_input,)), (), stage.is_key_ordered)

    def _close_stage(self, stage: _OpenStage) -> StageSource:
        stages = self._result.stages
        upstream_stages = {
            source.stage_index for source in self._iter_sources(stage.spec) if isinstance(source, StageSource)
        }
        names = [origin.name.partition("(")[0] for origin in stage.origins] or ["copy"]
        if len(names) > _MAX_NAME_PARTS:
            names[2:-2] = ["…"]
        stages.append(replace(stage.spec, name=" → ".join(names), upstream_stages=tuple(sorted(upstream_stages))))
        return StageSource(len(stages) - 1)

    def _iter_sources(self, spec: StageSpec) -> Iterator[operators.Source]:
        """Yield every source that `spec` reads with any choice of join strategies."""
        inputs = spec.inputs
        for plan in filter(None, (spec.broadcast_plan, spec.small_left_plan)):
            yield plan.join.right
            inputs += plan.inputs
        for operator in replace(spec, inputs=inputs).iter_operators():
            if isinstance(operator, Probe):
                yield from (operator.join.right, operator.ordered_right)
        for stage_input in inputs:
            yield stage_input.source
            if producer := find_inlined_producer(self._result.stages, stage_input):
                yield from map(StageSource, producer.upstream_stages)

    def _reads_inlined_stage(self, stage: _OpenStage) -> bool:
        return any(find_inlined_producer(self._result.stages, stage_input) for stage_input in stage.spec.inputs)


def _append_limit(stage: _OpenStage, limit: operators.Limit) -> _OpenStage:
    stage = stage.append_operator(limit)
    return replace(stage, spec=replace(stage.spec, record_limit=limit.record_count))


def _encode_if_key_ordered(stage: _OpenStage) -> _OpenStage:
    """Only a file with a key column can be searched by hash."""
    if not stage.is_key_ordered:
        return stage
    encoded_stage = stage.append_operator(EncodePairs(Origin("persist", "")))
    return replace(encoded_stage, origins=stage.origins)


def _is_cheap_to_sample(operator: Operator) -> bool:
    """A sample would load a model once more, or call a service twice for a record."""
    return isinstance(operator, RecordOperator) and not isinstance(operator.function, ManagedFunction)
