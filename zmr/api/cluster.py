"""`zmr.Cluster`, which runs several jobs on the same workers."""

import dataclasses
import os
import threading
from collections.abc import Mapping
from typing import Any, Self, Unpack

from zmr.api.job_handle import JobHandle, start_job
from zmr.api.job_submission import JobLike, build_cluster_submission, complete_submission, resolve_job, run_on_cluster
from zmr.api.keywords import ClusterKeywords, JobKeywords, expose_keywords, parse_keywords
from zmr.client.session import Session
from zmr.client.work_directory import WorkDirectory
from zmr.config import ClusterOptions, JobOptions, get_public_name
from zmr.errors import UsageError
from zmr.protocol.client_messages import GetReport, SubmitJob
from zmr.report import Report
from zmr.storage import make_absolute

_entered_clusters: list[tuple[threading.Thread, Cluster]] = []
"""The open `with` blocks, from outermost to innermost."""


class Cluster:
    """Workers that persist between jobs: an embedded cluster, or with `master` and `key` a remote one.

    Inside its `with` block, the actions of datasets run on it.
    """

    @expose_keywords
    def __init__(self, **keywords: Unpack[ClusterKeywords]) -> None:
        self.options = get_cluster_options(parse_keywords(ClusterOptions, keywords))
        self.work_directory = WorkDirectory(self.options)
        self._initial_environment = dict(os.environb)
        self._job_handles: dict[str, JobHandle] = {}
        self._session = Session(self.options)
        self._session.print_dashboard_url()

    def __enter__(self) -> Self:
        _entered_clusters.append((threading.current_thread(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered_clusters.remove(next(entry for entry in _entered_clusters[::-1] if entry[1] is self))
        self.close()

    def __repr__(self) -> str:
        keywords = list_cluster_keywords(self.options)
        location = f"at {keywords.pop('master')}" if self.options.master else "embedded"
        details = [f"{name}={value!r}" for name, value in keywords.items() if value and name != "key"]
        return f"<zmr.Cluster {', '.join([location, *details, 'open' if self.is_open else 'closed'])}>"

    @property
    def is_open(self) -> bool:
        """Whether this process can submit jobs. False after `close`, after a fork, and if the cluster has failed."""
        return self._session.is_open

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that created the cluster."""
        return self._session.is_inherited

    @expose_keywords
    def run(self, job: JobLike, **keywords: Unpack[JobKeywords]) -> Report:
        """Run `job` on this cluster, like `zmr.run`."""
        options = _parse_job_keywords(keywords)
        job = resolve_job(job, options)
        if isinstance(job, list):
            from zmr.api.pipeline_runner import ActionContext, PipelineRun

            return PipelineRun(ActionContext(options, self.work_directory, self), job).run_job()
        return self.run_submission(build_cluster_submission(job, options), options)

    @expose_keywords
    def submit(self, job: JobLike, **keywords: Unpack[JobKeywords]) -> JobHandle:
        """Start `job` like `run`, and return its handle without waiting. On a remote cluster, it outlives `close`."""
        options = _parse_job_keywords(keywords)
        job = resolve_job(job, options)
        pipeline_run = None
        if isinstance(job, list):
            from zmr.api.pipeline_runner import ActionContext, PipelineRun

            pipeline_run = PipelineRun(ActionContext(options, self.work_directory, self), job, is_detached=True)
            submission = pipeline_run.build_submission()
        else:
            submission = build_cluster_submission(job, options)
        submission = complete_submission(self._session, submission, self._initial_environment)
        handle = self._job_handles[submission.spec.id] = start_job(self._session, submission, pipeline_run)
        return handle

    def get_job(self, job_id: str) -> JobHandle:
        """Return the handle of a running or finished job of any client. Raise `UsageError` if `job_id` is unknown."""
        if not isinstance(job_id, str):
            raise UsageError(f"job_id must be a string, not {job_id!r}")
        if handle := self._job_handles.get(job_id):
            return handle
        self._session.request_report(GetReport(job_id))
        return JobHandle(self._session, job_id)

    def run_submission(self, submission: SubmitJob, options: JobOptions) -> Report:
        """Run a `submission` that was built from `options`. Return its report, or raise `JobFailed`."""
        return run_on_cluster(self._session, submission, options, self._initial_environment)

    def close(self) -> None:
        """Disconnect from the cluster, stop it if it is embedded, and delete the work directory."""
        self._session.close()
        self.work_directory.close()


def _parse_job_keywords(keywords: Mapping[str, Any]) -> JobOptions:
    job_keywords = dict(keywords)
    for name in (*ClusterKeywords.__annotations__, "sequential"):
        if job_keywords.pop(name, None):
            raise UsageError(f"{name} cannot change between the jobs of one Cluster")
    return parse_keywords(JobOptions, job_keywords)


def find_entered_cluster() -> Cluster | None:
    """Return the cluster of this thread's innermost `with` block.

    Another thread that has none, such as one of a pool, uses the main thread's, or else that of any thread.
    """
    entries, current_thread, main_thread = _entered_clusters[::-1], threading.current_thread(), threading.main_thread()
    for thread in current_thread, main_thread:
        for entering_thread, cluster in entries:
            if entering_thread is thread:
                return cluster
    return entries[0][1] if entries and current_thread is not main_thread else None


def get_cluster_options(options: ClusterOptions) -> ClusterOptions:
    """Return the cluster's part of `options` with absolute paths, which a later `os.chdir` does not affect."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(ClusterOptions)}
    values |= {name: os.path.abspath(os.path.expanduser(values[name])) for name in ("key", "scratch") if values[name]}
    if options.work_directory:
        values["work_directory"] = make_absolute(options.work_directory)
    return ClusterOptions(**values)


def list_cluster_keywords(options: ClusterOptions) -> dict[str, Any]:
    """Return the keyword arguments of the `Cluster` that has `options`."""
    fields = dataclasses.fields(ClusterOptions)
    return {get_public_name(field).replace("-", "_"): getattr(options, field.name) for field in fields}
