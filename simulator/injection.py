"""Injects exceptions into the master's handling of one job."""

from collections.abc import Callable
from inspect import getmembers, isfunction
from random import Random
from typing import Any

from zmr.master.job_run import JobRun


class InjectedError(Exception):
    """The only exception in the master that does not fail a simulation."""

    def __init__(self, job_id: str, method_name: str) -> None:
        super().__init__(f"injected into {method_name} of {job_id}")
        self.job_id = job_id


def inject_errors(job: JobRun, random: Random, is_enabled: Callable[[], bool]) -> None:
    """Make a random subset of the methods of `job` and its components raise while `is_enabled()` is true."""

    def wrap_method(method: Callable[..., Any], *, run_first: bool) -> Callable[..., Any]:
        """With `run_first`, the method updates its state before the error, so its caller is left partially done."""

        def call_method(*arguments: Any, **keywords: Any) -> Any:
            if not is_enabled():
                return method(*arguments, **keywords)
            if run_first:
                method(*arguments, **keywords)
            raise InjectedError(job.spec.id, method.__qualname__)

        return call_method

    components: list[object] = [job, job.failure_tracker, job.attempts]
    if job.stage_graph:
        components.append(job.stage_graph)
    for stage_run in job.stage_runs.values():
        components += [stage_run, stage_run.maps, stage_run.reduces, stage_run.metrics, stage_run.recovery]
        components += [stage_run.placement, stage_run.publisher, stage_run.region_table, stage_run.locality_queue]
    probability = random.choice([0.03, 0.1, 0.3])
    for component in components:
        for name, _ in getmembers(type(component), isfunction):
            # `get_report` is itself the handler for exceptions in the methods that it calls.
            if name not in ("__init__", "get_report") and random.random() < probability:
                setattr(component, name, wrap_method(getattr(component, name), run_first=random.random() < 0.5))
