"""Fuzz target for the control messages: the master and two worker state machines run a job with mutated messages."""

import itertools
import math
from collections import deque
from functools import partial

import msgspec
from msgspec.msgpack import decode, encode

from tests.fuzz.mutation import DataProvider, mutate_message
from zmr.config import MasterSettings
from zmr.mapoutput.segments import SEGMENT_LOCATION
from zmr.master.outbox import InternalError, PublishUpdate, SendMessage
from zmr.master.state_machine import Master, Subscribed, Tick
from zmr.model import tasks
from zmr.model.jobs import JobSpec
from zmr.model.stages import FileRange, Split, StageInfo, StageNode, StagePlan
from zmr.model.tasks import AttemptResult, AttemptStatus
from zmr.protocol import client_messages, worker_messages
from zmr.report import KeySize, SkippedRecord
from zmr.worker.state_machine import WorkerStateMachine

SETTINGS = MasterSettings(
    heartbeat_seconds=1,
    worker_timeout_seconds=3,
    no_worker_timeout_seconds=3,
    locality_wait_seconds=0,
    resume_wait_seconds=0,
)
MAP_COUNT = 3
REDUCER_COUNT = 2
MAX_TICKS = 40


def fuzz_input(data):
    """Check that no handler raises on any message that the decoders accept."""
    InMemoryCluster(DataProvider(data)).run_job()


def make_submission(job_id="job", output_directory="/out"):
    """Return a `SubmitJob` request with no inputs and no code."""
    spec = JobSpec(id=job_id, name="fuzz", inputs=(), output=output_directory, skip_bad_records=9)
    return client_messages.SubmitJob(spec, b"")


class InMemoryCluster:
    """A master and two workers with no I/O. `transcript` records the type and payload of each message sent."""

    def __init__(self, provider, *, inject_message_faults=True, shuffle_address="127.0.0.1:1"):
        self.provider = provider
        self.shuffle_address = shuffle_address
        self.is_resumed = provider.consume_int(2) == 1
        self.master = Master("master", SETTINGS)
        self.callbacks = deque()
        self.transcript = []
        self._now = 0.0
        self._messages_until_fault = provider.consume_int(64) if inject_message_faults else math.inf
        self._workers = [_FakeWorkerIO(self, f"host{index}").state_machine for index in range(2)]

    def run_job(self):
        """Submit a job, and tick until all jobs finish or `MAX_TICKS` is reached."""
        self.send_message(client_messages.RequestEnvelope(1, make_submission()))
        for _ in range(MAX_TICKS):
            self._now += 0.25
            for worker in self._workers:
                worker.handle_tick(self._now)
            self.dispatch_master_event(Tick())
            for _ in range(len(self.callbacks) + 20):
                if self.callbacks:
                    self.callbacks.popleft()()
            if self.master.finished_jobs and not self.master.jobs:
                break
        jobs = [*self.master.jobs.values(), *self.master.finished_jobs.values()]
        encode(client_messages.ReportList([job.get_report() for job in jobs]))

    def schedule_call(self, function, *args):
        """Queue `function(*args)` behind the pending callbacks."""
        self.callbacks.append(partial(function, *args))

    def send_message(self, message):
        """Encode `message`, record it and schedule its transmission."""
        self.transcript.append((type(message), encode(message)))
        self.schedule_call(self._transmit_message, *self.transcript[-1])

    def dispatch_master_event(self, event):
        """Pass `event` to the master and execute the commands that it returns."""
        for command in self.master.handle_event(event, self._now):
            if isinstance(command, SendMessage | PublishUpdate):
                self.send_message(command.message)
            elif isinstance(command, InternalError):
                raise command.error
            elif hasattr(command, "fields"):
                encode(command)  # A log event must be serializable.

    def _transmit_message(self, message_type, payload):
        self._messages_until_fault -= 1
        if self._messages_until_fault < 0:
            self._messages_until_fault = self.provider.consume_int(32)
            self._inject_fault(message_type, payload)
        self._deliver_message(message_type, payload)

    def _inject_fault(self, message_type, payload):
        """Replay an earlier message, send a client request, deliver a mutated copy of `payload`, or do nothing."""
        provider = self.provider
        match provider.consume_int(8):
            case 0:
                pass
            case 1:
                self._deliver_message(*provider.choose_item(self.transcript))
            case 2:
                request = provider.choose_item([client_messages.CancelJob("job"), make_submission("other", "/other")])
                self.send_message(client_messages.RequestEnvelope(2, request))
            case _:
                corpus = [earlier_payload for _, earlier_payload in self.transcript]
                self._deliver_message(message_type, mutate_message(payload, provider, corpus))

    def _deliver_message(self, message_type, payload):
        try:
            message = decode(payload, type=message_type)
        except msgspec.DecodeError:
            return
        if message_type is worker_messages.ToWorker:
            for worker in self._workers:
                worker.handle_message(message)
        elif message_type is worker_messages.ToMaster:
            self.dispatch_master_event(message)
        elif isinstance(message.body, client_messages.SubmitJob | client_messages.CancelJob):
            self.dispatch_master_event(message.body)


def _make_task_result(task_spec, task_index, *, is_resumed=False):
    """Return a valid result for a task of the synthetic job."""
    match task_spec:
        case tasks.PlanTaskSpec():
            file_ranges = (FileRange("in", 0, 9, 9),)
            splits = [Split(file_ranges, index % 2, ("host0",), ("rack",)) for index in range(MAP_COUNT)]
            stage = StageInfo("abcdef12", MAP_COUNT, REDUCER_COUNT)
            plan = StagePlan(stage, splits, ("left", "right"), needs_sampling=True)
            outputs = {0: [tasks.WriteResult(digest=1)]} if is_resumed else {}
            graph = tasks.JobGraph([StageNode()], is_resumed)
            return tasks.PlanResult(graph=graph, plan=plan, is_resumed=is_resumed, recovered_outputs=outputs)
        case tasks.MapTaskSpec():
            sizes = b"\x3c" * REDUCER_COUNT
            return tasks.MapResult(
                digest=task_index, region_sizes=sizes, join_key_types=(("", "left", "str"),), counters={"lines": 2}
            )
        case tasks.ReduceTaskSpec():
            return tasks.WriteResult(
                digest=task_spec.digest,
                counters={"lines": 0.5},
                largest_keys=(KeySize("key", 3, 2**30, task_index),),
                skipped=(SkippedRecord("location", "record", "reason"),),
            )
        case tasks.CommitTaskSpec():
            return tasks.CommitResult(msgspec.structs.replace(task_spec.report, state="done"))
    return tasks.EmptyResult()


class _FakeWorkerIO:
    """A `WorkerIO` whose attempts and fetches finish immediately, and fail when the fuzzer's input selects it."""

    def __init__(self, cluster, host):
        self._cluster = cluster
        self._provider = cluster.provider
        self._fetch_group_tokens = {}
        incarnations = itertools.count()
        registration = worker_messages.RegisterWorker(host, cluster.shuffle_address, "rack", 1)
        self.state_machine = WorkerStateMachine(self, registration, lambda: f"{host}-{next(incarnations)}")
        self.send_to_master = cluster.send_message

    def start_attempt(self, assignment, locations):
        attempt_id = assignment.attempt_id
        if self._provider.consume_int(8) == 7:
            status = self._provider.choose_item(list(AttemptStatus)[1:])
            corrupt_map_index = SEGMENT_LOCATION.unpack_from(locations[0].segment_locations)[0] if locations else None
            bad_record = tasks.BadRecord((0, 1), "location")
            result = AttemptResult(status, None, "reason", "traceback", bad_record, corrupt_map_index)
        else:
            task_index, is_resumed = attempt_id.task_id.index, self._cluster.is_resumed
            task_result = _make_task_result(assignment.task_spec, task_index, is_resumed=is_resumed)
            result = AttemptResult(AttemptStatus.SUCCEEDED, task_result)
        self._cluster.schedule_call(self.state_machine.handle_attempt_result, attempt_id, result)

    def open_fetch_group(self, group_id):
        self._fetch_group_tokens[group_id] = object()
        self._cluster.schedule_call(self._cluster.dispatch_master_event, Subscribed(group_id))

    def close_fetch_group(self, group_id):
        del self._fetch_group_tokens[group_id]

    def start_fetch(self, group_spec, fetch):
        group_id = group_spec.fetch_group_id
        self._cluster.schedule_call(self._finish_fetch, group_id, self._fetch_group_tokens[group_id], fetch)

    def _finish_fetch(self, group_id, token, fetch):
        if self._fetch_group_tokens.get(group_id) is not token:  # The group was closed or reopened.
            return
        match self._provider.consume_int(8):
            case 7:
                error_type = self._provider.choose_item(list(worker_messages.FetchErrorType))
                self.state_machine.handle_fetch_failure(group_id, fetch, error_type, "reason")
            case 6:
                self.state_machine.handle_fetch_response(group_id, fetch, [0], 0, 0, "corrupt")
            case _:
                segment_sizes = [99] * len(fetch.map_indexes)
                self.state_machine.handle_fetch_response(group_id, fetch, segment_sizes, sum(segment_sizes), 0)

    def list_map_outputs(self, stage):
        outputs = {0: _make_task_result(tasks.MapTaskSpec(stage, Split(())), 0)}
        self._cluster.schedule_call(self.state_machine.handle_map_output_list, stage.fingerprint, outputs)

    def get_map_output_path(self, stage_fingerprint, map_index, digest):
        assert "/" not in stage_fingerprint, "a stage fingerprint could escape the scratch directory"
        return ""

    def close_stage(self, stage_fingerprint, **_):
        self.get_map_output_path(stage_fingerprint, 0, 0)

    def _ignore_call(self, *_):
        pass

    log_event = handle_registration = handle_rejection = open_job = close_job = _ignore_call
    kill_attempt = get_fetched_data_path = discard_retained_stages = _ignore_call
