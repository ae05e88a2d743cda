"""Runs one job from Python: `zmr.run` and `zmr.evaluate`."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from zmr.api import job_submission
from zmr.api.job_submission import JobLike, require_success
from zmr.api.keywords import RunKeywords, expose_keywords, parse_keywords
from zmr.api.outputs import read
from zmr.client.session import Session
from zmr.client.submission import build_submission
from zmr.config import JobOptions, RunOptions
from zmr.errors import UsageError
from zmr.graph.job import Job
from zmr.model.jobs import CodePackage
from zmr.report import Report


@expose_keywords
def run(job: JobLike, **keywords: Unpack[RunKeywords]) -> Report:
    """Run `job` to completion, with the options of `zmr submit`. Return its report, or raise `JobFailed`."""
    options = parse_keywords(RunOptions, keywords)
    job = job_submission.resolve_job(job, options)
    if isinstance(job, list):
        from zmr.api.action_context import open_action_context
        from zmr.api.pipeline_runner import PipelineRun

        with open_action_context(keywords) as context:
            return PipelineRun(context, job).run_job()
    if options.sequential:
        from zmr.graph.compiler import compile_job

        stages = compile_job(job) if isinstance(job, Job) else None
        return job_submission.run_sequentially(build_submission(job, options), options, stages)
    with Session(options) as session:
        session.print_dashboard_url()
        submission = job_submission.build_cluster_submission(job, options)
        return job_submission.run_on_cluster(session, submission, options, os.environb)


def evaluate(job: Job | Callable[[], Job], records: Iterable[Any] | Mapping[str, Iterable[Any]]) -> list[Any]:
    """Run `job` on `records` in this process, and return the output records. A join takes a dict by input name.

    The job's `read` and `write` are not used. Exceptions from the job's functions propagate unchanged.
    """
    from zmr.graph.parameters import make_job
    from zmr.local.evaluation import run_on_stored_records, store_inputs

    resolved_job = make_job(job, {}, "zmr.evaluate")
    if not isinstance(resolved_job, Job):
        raise UsageError("zmr.evaluate takes a Job. To test a dataset, use zmr.from_items and collect(sequential=True)")
    job = resolved_job
    with tempfile.TemporaryDirectory(prefix="zmr-evaluate-") as directory:
        options = JobOptions(input=store_inputs(job, records, directory), output=f"{directory}/output")
        require_success(run_on_stored_records(job, build_submission(job, options, code=CodePackage()), directory))
        return list(read(options.output))
