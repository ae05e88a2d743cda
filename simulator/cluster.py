"""A simulated cluster: the real `Master`, the hosts, the network between them, and one client for each job."""

from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any

from msgspec.structs import replace

from simulator import invariants
from simulator.clock import Clock, Process
from simulator.host import Host
from simulator.injection import InjectedError
from simulator.network import MASTER, PUB, Network
from simulator.tasks import OutputDirectory, TaskRunner
from simulator.workload import Workload
from zmr import logs
from zmr.config import MasterSettings
from zmr.master.outbox import InternalError, JobFinished, PublishUpdate, SendMessage
from zmr.master.state_machine import Master, MasterEvent, Tick
from zmr.master.stored_jobs import PersistJobState, RestoreJobs, StoredJob
from zmr.model.ids import TaskType
from zmr.model.jobs import JobSpec
from zmr.model.tasks import Assignment
from zmr.protocol.client_messages import CancelJob, SubmitJob
from zmr.protocol.worker_messages import AssignTask, CloseStage, RegionUpdate, ToWorker
from zmr.report import Report
from zmr.worker.fetch_scheduler import FetchPolicy

TIMEOUT_SECONDS = 600.0


class Client:
    """Submits `workload`, and receives the report of each run."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self._cluster = cluster
        self.workload = workload
        self.directory = OutputDirectory()
        self.task_runner = TaskRunner(workload, self.directory)
        self.report: Report | None = None
        """The report of the latest run, once that has ended."""
        self.on_report: Callable[[Report], None] = lambda _: None
        self.draw_resume_options: Callable[[], dict[str, Any]] = dict
        """Returns the `JobSpec` fields that a resumed run changes."""
        self.completed_tasks: set[str] = set()
        """The map and reduce tasks of the latest submission whose results a master has accepted."""

    def submit_job(self) -> None:
        """Submit the workload under a new job id. Every submission after the first has `resume=True`."""
        workload, job_ids = self.workload, self.directory.job_ids
        job_ids.append(f"{workload.name}.{len(job_ids)}")
        options = {name: getattr(workload, name) for name in ("name", "skip_bad_records", "backups", "memory")}
        if len(job_ids) > 1:
            options |= {"resume": True, **self.draw_resume_options()}
        self.spec = JobSpec(id=job_ids[-1], inputs=(), output=workload.name, **options)
        self.report, self.completed_tasks = None, set()
        self.resend_submission()

    def resend_submission(self) -> None:
        """Send the latest submission, as a client does after it reconnects. The master ignores a duplicate."""
        self._send_request(SubmitJob(self.spec, b""))

    def cancel_job(self) -> None:
        """Cancel the latest run."""
        self._send_request(CancelJob(self.spec.id))

    def handle_report(self, report: Report) -> None:
        """Store the final `report` of a run, and check the output if the run succeeded."""
        if report.state == "done":
            invariants.check_output(self.workload, self.directory)
        self.report = report
        self.on_report(report)

    def _send_request(self, request: SubmitJob | CancelJob) -> None:
        master_process = self._cluster.master_process
        self._cluster.clock.call_later(0, master_process, master_process.handle_event, request)


class MasterProcess(Process):
    """Drives a `Master`, and checks the invariants after every event."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.master = Master(f"master-{cluster.clock.now}", cluster.settings)
        self.is_handling = False
        """True while the master's code runs for an event or a client, and false while invariants are checked."""
        cluster.clock.call_later(0, self, self._handle_tick)

    def restore_jobs(self) -> None:
        """Load the stored jobs, as `JobStore` does."""
        cluster = self._cluster
        for job_id, job in cluster.stored_jobs.items():
            cluster.stored_jobs[job_id] = replace(job, spec=replace(job.spec, run_number=job.spec.run_number + 1))
            is_stopped = job.state.final_report is not None
            phase = "during its cleanup" if is_stopped else "during its commit" if job.state.is_committing else "early"
            cluster.coverage[f"job restored {phase}"] += 1
        self.handle_event(RestoreJobs(dict(cluster.stored_reports), list(cluster.stored_jobs.values())))

    def poll_reports(self) -> None:
        """Build every job's report, as a client or the dashboard does."""
        self.is_handling = True
        self.master.list_job_summaries()
        self.is_handling = False

    def handle_event(self, event: MasterEvent) -> None:
        """Pass `event` to the master, and execute its commands."""
        cluster = self._cluster
        if isinstance(event, SubmitJob) and not self.master.get_job(event.spec.id):
            cluster.stored_jobs[event.spec.id] = StoredJob(replace(event.spec, submitted_at=cluster.clock.now), b"")
        self.is_handling = True
        commands = self.master.handle_event(event, cluster.clock.now)
        self.is_handling = False
        for command in commands:
            if isinstance(command, SendMessage | PublishUpdate):
                self._send_message(MASTER if isinstance(command, SendMessage) else PUB, command.message)
            elif isinstance(command, JobFinished):
                stop_report = cluster.stored_jobs.pop(command.job_id).state.final_report
                assert not stop_report or stop_report.state == command.report.state, "a stopped job ran"
                cluster.stored_reports[command.job_id] = command.report
                self._get_client(command.job_id).handle_report(command.report)
            elif isinstance(command, PersistJobState):
                cluster.stored_jobs[command.job_id] = replace(cluster.stored_jobs[command.job_id], state=command.state)
            elif isinstance(command, InternalError):
                if not isinstance(command.error, InjectedError):
                    raise command.error
                assert command.error.job_id == command.job_id, f"another job's exception aborted {command.job_id}"
                cluster.aborted_job_ids.add(command.job_id)
            else:
                cluster.record_event(command)
                if command.name == "task.succeeded":
                    self._record_completed_task(str(command.fields["job"]), str(command.fields["task"]))
        invariants.check_tables(self.master)

    def _get_client(self, job_id: str) -> Client:
        return self._cluster.clients[job_id.rpartition(".")[0]]

    def _record_completed_task(self, job_id: str, task_name: str) -> None:
        task_type, stage_index, _ = task_name.split("-")
        directory = self._get_client(job_id).directory
        if task_type in (TaskType.MAP, TaskType.REDUCE):
            directory.fingerprints_with_completed_tasks.add(directory.fingerprints[int(stage_index)])
            self._get_client(job_id).completed_tasks.add(task_name)

    def _check_assignment(self, assignment: Assignment) -> None:
        job_id = assignment.attempt_id.task_id.job_id
        client = self._get_client(job_id)
        if not self._cluster.may_rerun_tasks:
            task_name = str(assignment.attempt_id.task_id)
            assert task_name not in client.completed_tasks, f"{task_name} of {job_id} ran again after it completed"
        if client.directory.lease_holder == job_id and not client.directory.final_report:
            invariants.check_assignment(client.workload, client.directory, assignment)

    def _send_message(self, socket: str, message: ToWorker) -> None:
        cluster, host = self._cluster, self._cluster.hosts_by_worker_id[message.worker_id]
        if socket == MASTER and isinstance(message.body, RegionUpdate):
            cluster.coverage["missed updates resent"] += 1
        if isinstance(message.body, CloseStage) and not message.body.keep_map_output:
            for client in cluster.clients.values():
                invariants.check_map_output_deletion(client.workload, client.directory, message.body.stage_fingerprint)
        if isinstance(message.body, AssignTask):
            self._check_assignment(message.body.assignment)
        handle_message = host.worker.state_machine.handle_message
        cluster.network.send_message((socket, host.name), host.worker, handle_message, message)

    def _handle_tick(self) -> None:
        self.handle_event(Tick())
        # The longest interval that the master does not treat as a pause.
        self._cluster.clock.call_later(2 * self.master.tick_interval_seconds, self, self._handle_tick)


class Cluster:
    """All simulated processes. `seed` determines every random choice."""

    def __init__(self, seed: int, settings: MasterSettings, fetch_policy: FetchPolicy) -> None:
        self.random = Random(seed)
        self.settings = settings
        self.fetch_policy = fetch_policy
        self.clock = Clock()
        self.network = Network(self.clock, self.random)
        self.hosts: dict[str, Host] = {}
        self.hosts_by_worker_id: dict[str, Host] = {}
        self.clients: dict[str, Client] = {}
        """By output directory."""
        self.aborted_job_ids: set[str] = set()
        """The runs in which an injected exception was raised."""
        self.trace: list[logs.LogEvent] = []
        """All log events, with simulated times."""
        self.coverage: Counter[str] = Counter()
        """How often each rare branch that logs no event was reached."""
        self.stored_jobs: dict[str, StoredJob] = {}
        self.stored_reports: dict[str, Report] = {}
        """With `stored_jobs`, the master's state directory."""
        self.may_rerun_tasks = True
        """If False, no task may be assigned again once it has completed."""
        self.master_process = MasterProcess(self)

    @property
    def master(self) -> Master:
        """The state machine of the current master process."""
        return self.master_process.master

    def add_host(self, slot_count: int = 1, rack: str = "") -> None:
        """Add a host with a running worker. Hosts are named h0, h1, and so on."""
        name = f"h{len(self.hosts)}"
        self.hosts[name] = Host(self, name, slot_count, rack)

    def create_worker_id(self, host: Host) -> str:
        """Return a new worker id that starts with the name of `host`."""
        worker_id = f"{host.name}-{len(self.hosts_by_worker_id)}"
        self.hosts_by_worker_id[worker_id] = host
        return worker_id

    def submit_workload(self, workload: Workload) -> Client:
        """Submit `workload` from a new client, and return the client."""
        client = self.clients[workload.name] = Client(self, workload)
        client.submit_job()
        return client

    def pause_process(self, process: Process, seconds: float) -> None:
        """Defer the callbacks of `process` for at least `seconds`."""
        process.paused_until = max(process.paused_until, self.clock.now + seconds)

    def kill_master(self) -> None:
        """Kill the master process, which disconnects the workers."""
        self.master_process.is_alive = False
        self._notify_connection_change()

    def restart_master(self) -> None:
        """Start a new master process, if the last one is dead. It continues the stored jobs."""
        if not self.master_process.is_alive:
            self.master_process = MasterProcess(self)
            self.master_process.restore_jobs()
            self._notify_connection_change()
            for client in self.clients.values():
                client.resend_submission()

    def record_event(self, event: logs.LogEvent) -> None:
        """Add `event` to the trace, at the current simulated time."""
        self.trace.append(logs.LogEvent(self.clock.now, event.level, event.name, event.fields))

    def run_until(self, condition: Callable[[], object], description: str = "a condition") -> None:
        """Run the simulation until `condition()` is true. Raise `TimeoutError` after `TIMEOUT_SECONDS`."""
        if not self.clock.run_until(condition, TIMEOUT_SECONDS):
            raise TimeoutError(f"waited {TIMEOUT_SECONDS:.0f} s of simulated time for {description}")

    def list_held_resources(self, ignored_host: Host | None = None) -> list[tuple[str, object]]:
        """Return the resources that live workers hold, each with its host name."""
        hosts = [host for host in self.hosts.values() if host is not ignored_host]
        return [(host.name, resource) for host in hosts for resource in host.list_held_resources()]

    def _notify_connection_change(self) -> None:
        for host in self.hosts.values():
            self.clock.call_later(0, host.worker, host.worker.handle_connection_change)
