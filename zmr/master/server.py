"""The master's I/O: a ROUTER socket for workers and clients, and a PUB socket for region updates."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

import msgspec
import zmq

from zmr import logs
from zmr.config import MasterSettings
from zmr.errors import UsageError, format_error
from zmr.master.event_log import EventLogBuffer
from zmr.master.outbox import InternalError, JobFinished, PublishUpdate, SendMessage
from zmr.master.progress_sampler import ProgressSampler
from zmr.master.state_machine import MAX_LISTED_JOBS, Master, MasterEvent, Subscribed, Tick
from zmr.master.stored_jobs import PersistJobState
from zmr.model.limits import DECODE_ERRORS
from zmr.protocol import client_messages, worker_messages
from zmr.protocol.addresses import join_address, split_address
from zmr.protocol.client_messages import ReportList, RequestRejected, TextResponse
from zmr.protocol.sockets import Frames, SocketFactory
from zmr.report import Report

if TYPE_CHECKING:  # An embedded cluster stores nothing, and does not import sqlite3.
    from zmr.master.state_writer import StateWriter

_MAX_QUEUED_UPDATES = 32
_TASK_LOG_TIMEOUT_SECONDS = 5.0
_REPORT_RETENTION_SECONDS = 5.0
"""A client that was interrupted while it received a final report requests it again."""
_RESERVED_DESCRIPTORS = 100
"""For the master's files and its clients."""
_encode_message = msgspec.msgpack.Encoder().encode
_decode_worker_message = msgspec.msgpack.Decoder(worker_messages.ToMaster).decode
_decode_request = msgspec.msgpack.Decoder(client_messages.RequestEnvelope).decode

EventCallback = Callable[[logs.LogEvent], None]
ResponseCallback = Callable[[client_messages.Response], None]


class MasterServer:
    """Passes messages and ticks to a `Master`, and executes its commands. `on_event` receives its log events."""

    def __init__(self, sockets: SocketFactory, settings: MasterSettings, on_event: EventCallback) -> None:
        self._sockets = sockets
        self._on_event = on_event
        self._router = sockets.bind_socket(zmq.ROUTER, settings.listen, ("worker", "client"), self._receive_message)
        host, _ = split_address(settings.listen)
        pub_address = join_address(host, settings.updates_port)
        self._publisher = sockets.bind_socket(
            zmq.XPUB,
            pub_address,
            ("worker",),
            self._receive_subscription,
            max_bytes=1000,
            max_queued_messages=_MAX_QUEUED_UPDATES,
        )
        self.address, updates_port = join_address(host, self._router.port), self._publisher.port
        # A worker uses two descriptors. If they run out, ZeroMQ busy-loops and silently accepts no connection.
        max_workers = max(1, (sockets.max_descriptors - _RESERVED_DESCRIPTORS) // 2)
        self.master = Master(secrets.token_hex(8), settings, updates_port, max_workers)
        self.event_log = EventLogBuffer()
        self.event_counts: Counter[str] = Counter()
        """The number of log events of the master, by name."""
        self.dashboard_url = ""
        self.keeps_job_history = True
        """If False, debug events are not buffered, and a job is discarded soon after a client has its final report."""
        self._clock_offset = time.time() - time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._report_waiters: dict[ResponseCallback, tuple[str, asyncio.TimerHandle]] = {}
        """The job id and the timeout of each pending `GetReport` request."""
        self._task_log_callbacks: dict[int, ResponseCallback] = {}
        self._task_log_request_ids = count(1)
        self._progress_sampler = ProgressSampler(self._send_request)
        self._routing_ids: dict[str, bytes] = {}
        self._state_writer: StateWriter | None = None
        self.record_event(logs.make_event("info", "master.started", address=self.address, updates_port=updates_port))

    def restore_jobs(self, state_writer: StateWriter) -> None:
        """Continue the stored jobs, and store all later ones. This must precede the first message."""
        self._state_writer = state_writer
        self.record_event(logs.make_event("info", "state.opened", directory=str(state_writer.store.directory)))
        self._handle_event(state_writer.store.load_jobs(MAX_LISTED_JOBS))

    async def run_tick_loop(self) -> None:
        """Generate ticks until cancelled. Messages arrive through socket callbacks."""
        workers = self.master.registry.workers
        while True:
            self._handle_event(Tick())
            if len(self._routing_ids) > 2 * len(workers) + 1000:
                self._routing_ids = {worker_id: self._routing_ids[worker_id] for worker_id in workers}
            await asyncio.sleep(self.master.tick_interval_seconds)

    def record_event(self, event: logs.LogEvent) -> None:
        """Buffer and count a log event of the master, and pass it to `on_event`."""
        if self.keeps_job_history or event.level != "debug":
            self.event_log.append(event)
        self.event_counts[event.name] += 1
        self._on_event(event)

    def fetch_task_log(self, worker_id: str, attempt_name: str, send_response: ResponseCallback) -> None:
        """Request the captured output of an attempt from its worker, and pass the result to `send_response`."""
        request_id = next(self._task_log_request_ids)
        self._task_log_callbacks[request_id] = send_response
        self._send_request(worker_id, worker_messages.TaskLogRequest(request_id, attempt_name))
        timeout_seconds = _TASK_LOG_TIMEOUT_SECONDS if worker_id in self.master.registry.workers else 0
        self._loop.call_later(timeout_seconds, self._forward_task_log, request_id, None)

    def _handle_event(self, event: MasterEvent) -> None:
        send_errors: list[InternalError] = []
        for command in self.master.handle_event(event, self._clock_offset + time.monotonic()):
            match command:
                case SendMessage(worker_messages.ToWorker(body=worker_messages.AssignTask(assignment)) as message):
                    try:
                        self._send_to_worker(message)
                    except Exception as error:  # The payload has totals that the master computed from task results.
                        send_errors.append(InternalError(assignment.attempt_id.task_id.job_id, error))
                case SendMessage(message):
                    self._send_to_worker(message)
                case PublishUpdate(fetch_group_id, message):
                    self._publisher.send_frames(worker_messages.encode_topic(fetch_group_id), _encode_message(message))
                case PersistJobState(job_id, state) if self._state_writer:
                    self._state_writer.write_value(job_id, state)
                case JobFinished(job_id):
                    if self._state_writer:
                        self._state_writer.write_value(job_id, command.report)
                    for waiter in [waiter for waiter, entry in self._report_waiters.items() if entry[0] == job_id]:
                        self._notify_waiter(waiter)
                case logs.LogEvent():
                    self.record_event(command)
        for send_error in send_errors:
            self._handle_event(send_error)

    def _send_request(self, worker_id: str, request: worker_messages.MasterMessage) -> None:
        self._send_to_worker(worker_messages.ToWorker(self.master.context.outbox.incarnation, worker_id, request))

    def _send_to_worker(self, message: worker_messages.ToWorker) -> None:
        # The message is dropped if the peer is disconnected or its queue is full. The next heartbeat repairs that.
        if routing_id := self._routing_ids.get(message.worker_id):
            self._router.send_frames(routing_id, _encode_message(message))

    def _receive_message(self, frames: Frames) -> None:
        routing_id, role = frames[0].bytes, self._sockets.get_sender_role(frames[-1])
        try:
            if len(frames) != 2 or role is None:
                raise msgspec.DecodeError("expected one frame from a known key")
            message = (_decode_worker_message if role == "worker" else _decode_request)(frames[1].buffer)
        except DECODE_ERRORS as error:
            self.record_event(logs.make_event("warning", "message.refused", role=role, reason=str(error)))
            return
        if isinstance(message, worker_messages.ToMaster):
            self._routing_ids[message.worker_id] = routing_id
            self._handle_worker_message(message)
            return

        def send_response(response: client_messages.Response) -> None:
            envelope = client_messages.ResponseEnvelope(message.id, response)
            self._router.send_frames(routing_id, _encode_message(envelope))

        try:
            self._handle_request(message.body, send_response)
        except UsageError as error:
            self.record_event(logs.make_event("error", "call.failed", reason=str(error)))
            send_response(RequestRejected(str(error)))
        except Exception as error:
            reason = f"internal error in the master in a {type(message.body).__name__} call: {format_error(error)}"
            self.record_event(logs.make_event("error", "call.failed", reason=reason))
            send_response(RequestRejected(reason))

    def _receive_subscription(self, frames: Frames) -> None:
        subscription = frames[0].bytes
        if subscription[:1] == b"\x01" and len(subscription) == 1 + len(worker_messages.encode_topic(0)):
            self._handle_event(Subscribed(int.from_bytes(subscription[1:])))

    def _handle_worker_message(self, envelope: worker_messages.ToMaster) -> None:
        match envelope.body:
            case worker_messages.LogEventBatch(events):
                for event in events:
                    self.event_log.append(event)
            case worker_messages.TaskLogResponse(request_id, text):
                self._forward_task_log(request_id, text)
            case worker_messages.TaskProgressResponse() as response:
                self._progress_sampler.handle_response(envelope.worker_id, response)
            case _:
                self._handle_event(envelope)

    def _handle_request(self, request: client_messages.Request, send_response: ResponseCallback) -> None:
        master = self.master
        match request:
            case client_messages.HelloRequest(build) if reason := build.describe_mismatch("client"):
                send_response(RequestRejected(reason))
            case client_messages.HelloRequest():
                settings = master.context.settings
                timeout = settings.client_timeout_seconds if self._state_writer else settings.worker_timeout_seconds
                send_response(client_messages.HelloResponse(settings.worker_timeout_seconds, timeout))
            case client_messages.SubmitJob():
                self._submit_job(request, send_response)
            case client_messages.CancelJob(job_id):
                self._handle_event(request)
                self._send_report(job_id, send_response)
            case client_messages.GetReport(job_id, wait_seconds) if wait_seconds and job_id in master.jobs:
                timer = self._loop.call_later(wait_seconds, self._notify_waiter, send_response)
                self._report_waiters[send_response] = job_id, timer
            case client_messages.GetReport(job_id):
                self._send_report(job_id, send_response)
            case client_messages.GetTaskFractions(job_id):
                attempts = list(master.jobs[job_id].attempts.running) if job_id in master.jobs else []
                self._progress_sampler.start_sample(job_id, attempts, send_response)
            case client_messages.ListJobs():
                send_response(ReportList(master.list_job_summaries()))
            case client_messages.ListWorkers():
                send_response(client_messages.WorkerList(master.list_workers()))
            case client_messages.ReadLog():
                send_response(self.event_log.read_page(request))
            case client_messages.GetTaskLog(worker_id, attempt_name):
                self.fetch_task_log(worker_id, attempt_name, send_response)
            case client_messages.GetDashboardUrl():
                url = self.dashboard_url
                send_response(TextResponse(url) if url else RequestRejected("the dashboard is disabled"))

    def _submit_job(self, request: client_messages.SubmitJob, send_response: ResponseCallback) -> None:
        """Store a new job before it starts, so that a job which cannot be stored is rejected."""
        if not self._find_report(request.spec.id):
            reason = self.master.get_refusal_reason(request)
            if self._state_writer and not reason:
                spec = msgspec.structs.replace(request.spec, submitted_at=self._clock_offset + time.monotonic())
                self._state_writer.store.save_submission(spec, request.code)
            self._handle_event(request)
            if reason:
                send_response(RequestRejected(reason))
                return
        self._send_report(request.spec.id, send_response)

    def _find_report(self, job_id: str) -> Report | None:
        if job := self.master.get_job(job_id):
            return job.get_report()
        return self._state_writer.store.find_final_report(job_id) if self._state_writer else None

    def _forward_task_log(self, request_id: int, text: str | None) -> None:
        if send_response := self._task_log_callbacks.pop(request_id, None):
            send_response(TextResponse(text))

    def _notify_waiter(self, send_response: ResponseCallback) -> None:
        job_id, timer = self._report_waiters.pop(send_response)
        timer.cancel()
        self._send_report(job_id, send_response)

    def _send_report(self, job_id: str, send_response: ResponseCallback) -> None:
        report = self._find_report(job_id)
        send_response(ReportList([report]) if report else RequestRejected(f"unknown job id {job_id}"))
        if not self.keeps_job_history and job_id in self.master.finished_jobs:
            self._loop.call_later(_REPORT_RETENTION_SECONDS, self.master.finished_jobs.pop, job_id, None)
