"""Compiles a `Job`, or the pipeline of a list of sinks, to a list of `StageSpec`."""

from collections.abc import Mapping
from typing import Any

from zmr.graph.job import Job, list_input_names, list_stage_jobs, resolve_paths
from zmr.graph.operators import FileSource, PerBatch, PerKey, PerRecord, PerSplit, Source, StageSource
from zmr.graph.optimizer import compile_pipeline
from zmr.graph.pipeline import Pipeline, Sink, build_pipeline, describe_sinks, sort_nodes
from zmr.graph.stage import AUTO_FORMAT, INTERMEDIATE_FORMAT, StageInput, StageSpec, ValueOrder
from zmr.managed_functions import manage_function

_MAP_OPERATOR_TYPES = {"map": PerRecord, "map_split": PerSplit, "map_batch": PerBatch}
_REDUCE_OPERATOR_TYPES = {"reduce": PerKey, "reduce_batch": PerBatch}


def compile_job(job: Job | Pipeline | list[Sink]) -> list[StageSpec]:
    """Return the stages of `job`, each after the stages whose output it reads."""
    if isinstance(job, list):
        outputs = describe_sinks(job)
        job = build_pipeline(sort_nodes([node for node, _ in outputs]), outputs)
    if isinstance(job, Pipeline):
        return compile_pipeline(job).stages
    stage_jobs = enumerate(list_stage_jobs(job))
    return [_compile_stage(stage_job, index, is_last=stage_job is job) for index, stage_job in stage_jobs]


def _compile_stage(job: Job, stage_index: int, *, is_last: bool) -> StageSpec:
    inputs = []
    for input_index, name in enumerate(list_input_names(job) or [""]):
        source: Source = StageSource(stage_index - 1)
        if not job.previous:
            source = FileSource(input_index, _select_for_input(job.read, name, default=AUTO_FORMAT))
        operator = _compile_operator(job, _MAP_OPERATOR_TYPES, name)
        inputs.append(StageInput(source, (operator,) if operator else (), name))
    sort_key = manage_function(job.sort_values) if callable(job.sort_values) else None
    return StageSpec(
        inputs=tuple(inputs),
        combiner=manage_function(job.combine),
        partitioner=manage_function(job.partition),
        value_order=ValueOrder(sort_key) if job.sort_values else None,
        reduce_operator=_compile_operator(job, _REDUCE_OPERATOR_TYPES),
        sink=job.write if is_last else INTERMEDIATE_FORMAT,
        reducer_count=job.reducers,
        declared_paths=resolve_paths(job.depends_on),
        upstream_stages=(stage_index - 1,) if job.previous else (),
        output_index=0 if is_last else None,
    )


def _compile_operator(job: Job, operator_types: Mapping[str, Any], input_name: str = "") -> Any:
    """Return the operator for the one field of `operator_types` that is set, or None."""
    for field_name, operator_type in operator_types.items():
        function = _select_for_input(getattr(job, field_name), input_name)
        if function is not None:
            function = manage_function(function, job.max_concurrent_calls, takes_batches=field_name == "map_batch")
            return (
                PerBatch(function, batch_size=job.batch_size) if field_name == "map_batch" else operator_type(function)
            )
    return None


def _select_for_input(field: Any, input_name: str, default: Any = None) -> Any:
    return field.get(input_name, default) if isinstance(field, Mapping) else field
