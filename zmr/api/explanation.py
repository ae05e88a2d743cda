"""Describes the stages of a pipeline, for `Dataset.explain`."""

from collections.abc import Iterator, Sequence

from zmr.graph import operators
from zmr.graph.operators import Join, Operator, Probe, Source
from zmr.graph.optimizer import CompiledPipeline
from zmr.graph.stage import KeyOrder, StageInput, StageSpec, choose_broadcast, get_broadcast_limit, resolve_stage
from zmr.report import Report, StageReport
from zmr.units import format_size

_SHUFFLES = {
    KeyOrder.HASHED: "shuffle by key",
    KeyOrder.ASCENDING: "shuffle by sampled key range",
    KeyOrder.DESCENDING: "shuffle by sampled key range, descending",
    KeyOrder.POSITION: "shuffle to restore the order of the left side",
}


class Explanation(str):
    """Text that a REPL or a notebook shows without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def describe_stages(
    compiled: CompiledPipeline, memory_bytes: int, report: Report | None, cache_report: Report | None = None
) -> Explanation:
    """Describe each stage of `compiled`, as it ran if there is a `report`. `cache_report` may be that of a dry run."""
    return Explanation("\n".join(_Explainer(compiled, memory_bytes, report).iter_lines(cache_report)))


class _Explainer:
    def __init__(self, compiled: CompiledPipeline, memory_bytes: int, report: Report | None) -> None:
        self._compiled, self._memory_bytes, self._report = compiled, memory_bytes, report

    def iter_lines(self, cache_report: Report | None) -> Iterator[str]:
        for index in range(len(self._compiled.stages)):
            stage = resolve_stage(self._compiled.stages, index, lambda join: bool(self._is_broadcast(join)))
            if not stage.inputs:
                continue
            yield f"stage {index}{_describe_run(self._report.steps[index]) if self._report else ''}"
            if cache_report and cache_report.steps[index].cache:
                yield f"  {cache_report.steps[index].describe_cache_use()}"
            if stage.broadcast_plan and self._is_broadcast(stage.broadcast_plan.join) is None:
                yield f"  only if {stage.broadcast_plan.join.origin} does not broadcast:"
            for stage_input in stage.inputs:
                yield f"  read {_describe_input(stage_input)}"
                yield from self._describe_operators(stage_input.operators, "    ")
            if stage.reducer_count != 0:
                yield f"  {stage.origin}: {_describe_shuffle(stage)}"
                yield from self._describe_operators(stage.operators, "    ")
            yield "  store columns" + (" in the work directory" if stage.output_index is not None else "")

    def _is_broadcast(self, join: Join) -> bool | None:
        """Return None if the size of the right side is not known yet."""
        if isinstance(join.right, operators.PersistedSource):
            size_bytes = sum(file.size_bytes for file in join.right.files)
            record_count = sum(file.contents.record_count for file in join.right.files)
        elif self._report:
            step = self._report.steps[join.right.stage_index]
            size_bytes, record_count = step.output_bytes, step.output_records
        else:
            return join.should_broadcast
        return choose_broadcast(join, size_bytes, record_count, self._memory_bytes)

    def _describe_operators(self, chained: Sequence[Operator], indent: str) -> Iterator[str]:
        descriptions = []
        for operator in chained:
            if isinstance(operator, Probe):
                descriptions.append(f"{operator.origin}: {self._describe_join(operator)}")
            elif not isinstance(operator, operators.EncodePairs | operators.TagPositions):
                descriptions.append(str(getattr(operator, "origin")))  # noqa: B009
        for index, description in enumerate(descriptions):
            yield f"{indent}{'fused with ' if index else ''}{description}"

    def _describe_join(self, probe: Probe) -> str:
        broadcast = f"broadcast {_describe_source(probe.join.right)}"
        merge = f"merge with {_describe_source(probe.ordered_right)}, both in hash order"
        if (is_broadcast := self._is_broadcast(probe.join)) is None:
            limit = format_size(get_broadcast_limit(self._memory_bytes))
            return f"{broadcast} if it fits in {limit}, else {merge}"
        return broadcast if is_broadcast else merge


def _describe_run(step: StageReport) -> str:
    tasks = f"{step.maps.total:,} maps, {step.reducers.total:,} reducers"
    return f": {tasks}, {step.output_records:,} records, {format_size(step.output_bytes)}"


def _describe_shuffle(stage: StageSpec) -> str:
    if all(stage_input.is_partitioned for stage_input in stage.inputs):
        return "no shuffle, since the input is already partitioned by key"
    details = [_SHUFFLES[stage.key_order]]
    if stage.combiner:
        details.append("combined in each map task")
    if stage.spreads_hot_keys:
        details.append("with skewed keys split between reducers")
    return ", ".join(details)


def _describe_input(stage_input: StageInput) -> str:
    details = [_describe_source(stage_input.source)]
    if stage_input.max_records is not None:
        details.append(f"the first {stage_input.max_records:,} records")
    if isinstance(stage_input.split_count, int):
        details.append(f"in {stage_input.split_count:,} partitions")
    if stage_input.is_partitioned:
        details.append("directly in reduce tasks")
    return ", ".join(details)


def _describe_source(source: Source) -> str:
    match source:
        case operators.FileSource(paths=paths):
            return str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more paths"
        case operators.ItemSource(chunks):
            return f"{sum(record_count for record_count, _ in chunks):,} items"
        case operators.StageSource(stage_index):
            return f"stage {stage_index}"
    return f"a persisted dataset of {sum(file.contents.record_count for file in source.files):,} records"
