"""A blocking interface to a cluster. Its event loop runs in a separate thread, so it also works in a notebook.

Callers wait only on `SimpleQueue`, which is implemented in C. A `KeyboardInterrupt` inside the Python code of a future
or a condition can leave its lock held, and the session must stay usable after Ctrl-C.
"""

import asyncio
import atexit
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from zmr.client.connection import ClientConnection
from zmr.config import ClusterOptions
from zmr.errors import UsageError, ZmrError
from zmr.logs import escape_unprintable, print_to_stderr
from zmr.protocol import client_messages
from zmr.protocol.event_loop import run_event_loop
from zmr.protocol.keys import read_key
from zmr.protocol.sockets import SocketFactory
from zmr.report import Report

_POLL_SECONDS = 0.05
_MAX_SEND_DELAY_SECONDS = 0.5
_MAX_FORK_DELAY_SECONDS = 30.0

_starting_sessions: set[Session] = set()
"""The sessions whose threads may be importing the modules of an embedded cluster."""

_ResultQueue = SimpleQueue[client_messages.Response | Exception]


class Session(contextlib.AbstractContextManager["Session", None]):
    """Connects to `options.master`, or starts an embedded cluster if that is empty."""

    def __init__(self, options: ClusterOptions) -> None:
        self._options = options
        self._pid = os.getpid()
        self.is_embedded = not options.master
        if options.key and self.is_embedded:
            raise UsageError("--key requires --master. Omit both to run on this machine")
        self._key = None if self.is_embedded else read_key(options.key, "client")
        # Only the session's thread may create the loop. Closing a uvloop loop closes its io_uring, and the kernel then
        # interrupts a blocking system call in the thread that created it, which truncates an unbuffered write.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wakeup = asyncio.Event()
        self._unsent_requests: deque[tuple[client_messages.Request, _ResultQueue]] = deque()
        self.log_cursor = 0
        """A position in the master's log that precedes the events of the jobs that are submitted from now on."""
        self._is_closing = False
        self._exit_reason: BaseException | None = None
        self._thread = threading.Thread(target=self._run_thread, name="zmr", daemon=True)
        if self.is_embedded:
            _starting_sessions.add(self)
        self._thread.start()
        atexit.register(self.close)

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that created the session, and so lacks its thread."""
        return os.getpid() != self._pid

    @property
    def is_open(self) -> bool:
        """Whether the session's event loop is running in this process."""
        return not (self.is_inherited or self._is_closing or self._exit_reason)

    def send_request[T: client_messages.Response](self, request: client_messages.Request, response_type: type[T]) -> T:
        """Send `request` and return the response. Raise `UsageError` if that is not a `response_type`."""
        if self.is_inherited:
            raise UsageError("a Cluster cannot be used in a forked process. Create a new one in that process")
        result_queue = _ResultQueue()
        self._unsent_requests.append((request, result_queue))
        self._wake_event_loop()
        result = self._wait_for_result(result_queue)
        if isinstance(result, Exception):
            raise result
        if not isinstance(result, response_type):
            raise UsageError(str(getattr(result, "reason", result)))
        return result

    def prepare_request(self, request: client_messages.Request) -> Callable[[], None]:
        """Return a function that queues `request` and ignores the response. It runs in C, so Ctrl-C cannot stop it."""
        return partial(self._unsent_requests.append, (request, _ResultQueue()))

    def request_report(self, request: client_messages.Request) -> Report:
        """Send a `request` that concerns one job, and return that job's report."""
        return self.send_request(request, client_messages.ReportList).reports[0]

    def list_workers(self) -> list[client_messages.WorkerReport]:
        """Return the status of each worker."""
        return self.send_request(client_messages.ListWorkers(), client_messages.WorkerList).workers

    def get_dashboard_url(self) -> str:
        """Return the dashboard's URL, including its access token."""
        return str(self.send_request(client_messages.GetDashboardUrl(), client_messages.TextResponse).text)

    def print_dashboard_url(self) -> None:
        """Print the dashboard's URL to stderr, if the options request that."""
        if self._options.dashboard_enabled:
            print_to_stderr(f"status page: {escape_unprintable(self.get_dashboard_url())}")

    def close(self) -> None:
        """Disconnect, stop an embedded cluster, and wait for the event loop's thread to exit."""
        self._is_closing = True
        if not self.is_inherited:
            self._wake_event_loop()
            self._thread.join()
        atexit.unregister(self.close)

    def _wake_event_loop(self) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The loop has already closed.
                self._loop.call_soon_threadsafe(self._wakeup.set)

    def _wait_for_result(self, result_queue: _ResultQueue) -> client_messages.Response | Exception:
        while not (self._exit_reason and result_queue.empty()):
            with contextlib.suppress(Empty):
                return result_queue.get(timeout=_POLL_SECONDS)
        error = self._exit_reason
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error

    def _run_thread(self) -> None:
        try:
            run_event_loop(self._maintain_connection())
            self._exit_reason = ZmrError("this cluster is closed")
        except BaseException as error:
            self._exit_reason = error
        _starting_sessions.discard(self)

    async def _maintain_connection(self) -> None:
        self._loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            address, key = self._options.master, self._key
            if key is None:
                from zmr.client.embedded_cluster import start_embedded_cluster

                address, key = await stack.enter_async_context(start_embedded_cluster(self._options))
            connection = ClientConnection(stack.enter_context(SocketFactory(key)), address)
            await connection.perform_handshake()
            _starting_sessions.discard(self)
            await self._forward_requests(connection)

    async def _forward_requests(self, connection: ClientConnection) -> None:
        """Send each request until `close`, even if its caller was interrupted: it may be a cancellation."""
        tasks: set[asyncio.Task[None]] = set()
        while True:
            is_closing = self._is_closing
            self._wakeup.clear()
            while self._unsent_requests:
                task = asyncio.Task(
                    _forward_request(connection, *self._unsent_requests.popleft()), loop=self._loop, eager_start=True
                )
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            if is_closing:
                break
            with contextlib.suppress(TimeoutError):  # The function of `prepare_request` sets no event.
                await asyncio.wait_for(self._wakeup.wait(), _MAX_SEND_DELAY_SECONDS)
        for task in tasks:
            task.cancel()


async def _forward_request(connection: ClientConnection, request: client_messages.Request, queue: _ResultQueue) -> None:
    try:
        queue.put(await connection.send_request(request))
    except Exception as error:
        queue.put(error)


def _wait_for_starting_sessions() -> None:
    """Delay a fork. In the child, a module that another thread was importing would stay locked forever."""
    deadline = time.monotonic() + _MAX_FORK_DELAY_SECONDS
    while _starting_sessions and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


os.register_at_fork(before=_wait_for_starting_sessions, after_in_child=_starting_sessions.clear)
