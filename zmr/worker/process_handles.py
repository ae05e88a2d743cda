"""The daemon's handles on a fork server, and on each task process that the server has forked."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from zmr import logs, progress, version
from zmr.errors import WorkerEnvironmentError
from zmr.model.ids import TaskId
from zmr.model.limits import DECODE_ERRORS, HASH_SEED, SINGLE_THREAD_VARIABLES
from zmr.model.tasks import AttemptResult, BadRecord
from zmr.protocol import process_messages as messages

_DAEMON_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")
_JEMALLOC_VARIABLE = "JE_ARROW_MALLOC_CONF"
_EXIT_TIMEOUT_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 30.0
_decode_result = msgspec.msgpack.Decoder(AttemptResult).decode


class ForkServer:
    """A process that has imported the engine and forks task processes on request. They exit when it does."""

    def __init__(self, directory: Path | None, python: str = "", variables: Mapping[str, str] | None = None) -> None:
        self.python = python or sys.executable
        inherited = {name: value for name, value in os.environ.items() if name not in _DAEMON_VARIABLES}
        environment = SINGLE_THREAD_VARIABLES | inherited | dict(variables or {}) | {"PYTHONHASHSEED": HASH_SEED}
        # Importing pyarrow would start a jemalloc thread, and the server must be single-threaded when it forks.
        allocator_options = environment.get(_JEMALLOC_VARIABLE, "")
        environment[_JEMALLOC_VARIABLE] = f"{allocator_options},background_thread:false".removeprefix(",")
        self._error_log = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._control, server_socket = socket.socketpair()
        try:
            # -P prevents modules in the working directory from shadowing those of the engine.
            self._process = subprocess.Popen(
                [self.python, "-P", "-m", "zmr.executor.fork_server", str(server_socket.fileno()), version.VERSION],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._error_log,
                stderr=self._error_log,
                pass_fds=[server_socket.fileno()],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._error_log.close()
            self._control.close()
            raise WorkerEnvironmentError(f"cannot start {self.python}: {getattr(error, 'strerror', error)}") from error
        finally:
            server_socket.close()

    @property
    def is_alive(self) -> bool:
        """Whether the server process is running."""
        return self._process.poll() is None

    def fork_process(self, descriptors: list[int]) -> None:
        """Request a task process that inherits `descriptors`."""
        with contextlib.suppress(OSError):  # If the server has exited, the caller sees a process that never starts.
            socket.send_fds(self._control, [b"f"], descriptors)

    def read_last_error_line(self) -> str:
        """Return the last line that the server printed."""
        output = b"" if self._error_log.closed else os.pread(self._error_log.fileno(), 100_000, 0)
        return logs.escape_unprintable(output.decode(errors="replace").strip().rpartition("\n")[2])

    def close(self) -> None:
        """Stop the server, and block until it and its task processes have exited."""
        self._control.close()
        self._process.terminate()
        try:
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._error_log.close()


@dataclass
class ForkServerSupervisor:
    """Starts a fork server on first use, and restarts it after it has exited."""

    directory: Path
    python: str = ""
    variables: Mapping[str, str] | None = None
    server: ForkServer | None = None

    def get_server(self) -> ForkServer:
        """Return a running fork server."""
        if not (self.server and self.server.is_alive):
            self.close()
            self.server = ForkServer(self.directory, self.python, self.variables)
        return self.server

    def close(self) -> None:
        """Stop the current fork server, if there is one."""
        server, self.server = self.server, None
        if server:
            server.close()


class ProcessExitedError(Exception):
    """A task process exited or became unusable. The message gives the cause."""


class TaskProcess:
    """A process that `server` forks, which is initialized with `setup` and then runs one request at a time."""

    def __init__(self, server: ForkServer, setup: messages.ProcessSetup | messages.LeaseHolderSetup) -> None:
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._unsent_setup = messages.encode_frame(setup)
        self._reader = asyncio.StreamReader()
        self._transport: asyncio.WriteTransport | None = None
        self._kill_reason = ""
        self._stop_task: asyncio.Task[None] | None = None
        self.pid = 0
        """0 until the process has started."""
        self.generation = 0
        """The job's `Assignment.process_generation` when the process was started."""
        self.idle_since = 0.0
        self.task_id: TaskId | None = None
        """The task of the latest request."""
        self.last_record: BadRecord | None = None
        """The record that was being processed, which is set when the process is stopped."""
        self.on_output: Callable[[bytes], None] | None = None
        with contextlib.ExitStack() as child_resources:
            page_file = child_resources.enter_context(tempfile.TemporaryFile(dir=setup.job_directory))
            # The file must not be sparse: on a full disk, a write to a mapped hole raises SIGBUS.
            page_file.write(bytes(progress.SHARED_PAGE_BYTES))
            page_file.flush()
            self.progress = progress.ProgressTracker(page_file.fileno())
            self._pipe, child_pipe = socket.socketpair()
            self._status_socket, child_status = socket.socketpair()
            self._output_descriptor, child_output = os.pipe()
            child_resources.enter_context(child_pipe)
            child_resources.enter_context(child_status)
            child_resources.callback(os.close, child_output)
            server.fork_process([child_status.fileno(), child_pipe.fileno(), child_output, page_file.fileno()])
        self._status_socket.setblocking(False)
        os.set_blocking(self._output_descriptor, False)
        self._loop.add_reader(self._output_descriptor, self._read_output)
        self._exit_task = self._loop.create_task(self._wait_for_exit())
        self._exit_task.add_done_callback(lambda _: self._shut_down_pipe())

    @property
    def is_alive(self) -> bool:
        """Whether the process is starting or running."""
        return not self._exit_task.done()

    async def run_request(self, request: messages.ProcessRequest) -> AttemptResult:
        """Send `request` and return its result. Raise `ProcessExitedError` if the process exits first."""
        self.task_id = request.assignment.attempt_id.task_id if isinstance(request, messages.RunTask) else None
        try:
            if not self._transport:
                protocol = asyncio.StreamReaderProtocol(self._reader)
                self._transport, _ = await self._loop.create_unix_connection(lambda: protocol, sock=self._pipe)
            if not self._transport.is_closing():
                self._transport.write(self._unsent_setup + messages.encode_frame(request))
                self._unsent_setup = b""
            (size_bytes,) = messages.LENGTH_PREFIX.unpack(await self._reader.readexactly(messages.LENGTH_PREFIX.size))
            return _decode_result(await self._reader.readexactly(size_bytes))
        except DECODE_ERRORS:
            raise ProcessExitedError("wrote invalid data to its pipe to the worker") from None
        except EOFError, OSError:
            raise ProcessExitedError(await asyncio.shield(self._exit_task)) from None
        finally:
            self._read_output()

    async def kill_process_tree(self, reason: str = "") -> None:
        """Kill the process and its children. A running attempt fails with `reason` as the cause."""
        self._kill_reason = self._kill_reason or reason
        with contextlib.suppress(OSError):
            self._status_socket.shutdown(socket.SHUT_WR)
        await asyncio.wait([self._exit_task], timeout=_EXIT_TIMEOUT_SECONDS)

    async def retire_process(self) -> None:
        """Stop the idle process, after it has had time to close its instances of the user's classes."""
        if self._transport and not self._stop_task and self.is_alive and self.progress.needs_close:
            self._transport.write_eof()
            await asyncio.wait([self._exit_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        await self.stop_process()

    async def stop_process(self) -> None:
        """Kill the process and release its resources, even if the caller is cancelled meanwhile."""
        self._stop_task = self._stop_task or self._loop.create_task(self._release_resources())
        await asyncio.shield(self._stop_task)

    async def _release_resources(self) -> None:
        await self.kill_process_tree()
        if not self._exit_task.cancel() and not self._exit_task.cancelled():
            self._exit_task.exception()
        if self._transport:
            self._transport.abort()
        await asyncio.sleep(0)  # The cancelled reads must unregister the sockets before these are closed.
        self._read_output()
        self._loop.remove_reader(self._output_descriptor)
        os.close(self._output_descriptor)
        self._output_descriptor = -1
        self.last_record = self.progress.get_current_record()
        self.progress.close()
        self._pipe.close()
        self._status_socket.close()

    def _shut_down_pipe(self) -> None:
        """Force an end of file, because a child of the exited process may still have the pipe open."""
        with contextlib.suppress(OSError):
            self._pipe.shutdown(socket.SHUT_RDWR)

    async def _wait_for_exit(self) -> str:
        """Return the cause of the exit, as a phrase that follows "the task process"."""
        try:
            self.pid = await self._read_status()
        except EOFError, OSError:
            cause = self._server.read_last_error_line() or "it exited immediately"
            raise WorkerEnvironmentError(f"{self._server.python} cannot run zmr's tasks: {cause}") from None
        try:
            exit_code = await self._read_status()
        except EOFError, OSError:
            return "lost its parent process"
        if self._kill_reason or exit_code >= 0:
            return self._kill_reason or f"exited with status {exit_code}"
        signal_name = signal.Signals(-exit_code).name if -exit_code in signal.Signals else f"signal {-exit_code}"
        return f"was killed by {signal_name}" + (" (out of memory?)" if -exit_code == signal.SIGKILL else "")

    async def _read_status(self) -> int:
        data = b""
        while len(data) < messages.PROCESS_STATUS.size:
            chunk = await self._loop.sock_recv(self._status_socket, messages.PROCESS_STATUS.size - len(data))
            if not chunk:
                raise EOFError
            data += chunk
        return int(messages.PROCESS_STATUS.unpack(data)[0])

    def _read_output(self) -> None:
        if self._output_descriptor >= 0:
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(self._output_descriptor, 1 << 20)):
                    self._loop.remove_reader(self._output_descriptor)
                elif self.on_output:
                    self.on_output(data)
