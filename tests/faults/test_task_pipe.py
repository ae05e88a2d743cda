"""The daemon's end of a task process's pipe, with a test double as the fork server and the task process."""

import asyncio
import os
import signal
import socket

import pytest
import uvloop

from zmr.model.ids import AttemptId, TaskId, TaskType
from zmr.model.jobs import JobSpec
from zmr.model.tasks import Assignment, AttemptResult, AttemptStatus, CleanupTaskSpec
from zmr.protocol.process_messages import LENGTH_PREFIX, PROCESS_STATUS, ProcessSetup, RunTask, encode_frame
from zmr.worker.process_handles import ProcessExitedError, TaskProcess

REQUEST = RunTask(Assignment(AttemptId(TaskId("job", 0, TaskType.CLEANUP, 0), 1), CleanupTaskSpec(keep=False)), [], "")
RESULT = AttemptResult(AttemptStatus.RAISED, message="x" * 500)
DEEPLY_NESTED_PAYLOAD = b"\x81\xa1z" + b"\x91" * 100_000 + b"\x01"


class FakeProcess:
    """A fork server and its task process. The pipe stays open after the exit, as if a child had inherited it."""

    def fork_process(self, descriptors):
        """Duplicate the status socket and the pipe from `descriptors`, and report a process id."""
        self.status_socket, self.pipe = (socket.socket(fileno=os.dup(descriptor)) for descriptor in descriptors[:2])
        self.status_socket.send(PROCESS_STATUS.pack(1))


def run_with_exit(directory, data_before_exit, data_after_exit=b"", delay_count=0):
    """Send `data_before_exit`, a SIGKILL exit and, `delay_count` loop iterations later, `data_after_exit`."""

    async def run_attempt():
        loop, child = asyncio.get_running_loop(), FakeProcess()
        setup = ProcessSetup(JobSpec(id="job", name="", inputs=(), output=""), str(directory), "")
        process = TaskProcess(child, setup)
        attempt_task = asyncio.create_task(process.run_request(REQUEST))
        with child.status_socket, child.pipe:
            child.pipe.setblocking(False)
            await loop.sock_recv(child.pipe, 1)
            await loop.sock_sendall(child.pipe, data_before_exit)
            child.status_socket.send(PROCESS_STATUS.pack(-signal.SIGKILL))
            for _ in range(delay_count):
                await asyncio.sleep(0)
            await asyncio.gather(loop.sock_sendall(child.pipe, data_after_exit), return_exceptions=True)
            await asyncio.wait([attempt_task])
            await process.stop_process()
        return attempt_task.result()

    return uvloop.run(run_attempt())


def test_result_is_accepted_when_process_exits_immediately_after_sending_it(tmp_path):
    assert run_with_exit(tmp_path, encode_frame(RESULT)) == RESULT


@pytest.mark.parametrize("delay_count", range(5))
def test_exit_during_partial_result_reports_signal(tmp_path, delay_count):
    with pytest.raises(ProcessExitedError, match="killed by SIGKILL"):
        run_with_exit(tmp_path, encode_frame(RESULT)[:100], encode_frame(RESULT)[100:200], delay_count)


@pytest.mark.parametrize("payload", [b"\xc1", DEEPLY_NESTED_PAYLOAD], ids=["invalid", "nested"])
def test_invalid_data_on_pipe_fails_only_the_attempt(tmp_path, payload):
    with pytest.raises(ProcessExitedError, match="invalid data"):
        run_with_exit(tmp_path, LENGTH_PREFIX.pack(len(payload)) + payload)
