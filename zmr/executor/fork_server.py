"""The fork server: loads the engine once, then forks a task process for each request from its daemon.

It never creates a ZeroMQ context or a thread, so forking it is safe. When the daemon exits, it kills its children.
"""

import gc
import os
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from zmr.protocol.process_messages import PROCESS_STATUS
from zmr.version import VERSION

_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM)


class _ForkServerLoop:
    """Forks and reaps children. Each has a status socket, which carries its pid and then its exit code."""

    def __init__(self, control_socket: socket.socket) -> None:
        self._control_socket = control_socket
        self._status_sockets: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        self._selector.register(control_socket, selectors.EVENT_READ)
        self._selector.register(self._signal_reader, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for signal_number in _HANDLED_SIGNALS:
            signal.signal(signal_number, lambda *_: None)

    def serve_requests(self) -> NoReturn:
        """Serve until SIGTERM or until the daemon closes the control socket, then kill all children and exit."""
        while self._handle_event():
            pass
        for pid in self._status_sockets:
            _kill_process_group(pid)
        for pid in self._status_sockets:
            os.waitpid(pid, 0)
        os._exit(0)

    def _handle_event(self) -> bool:
        """Wait for one event and handle it. Return whether to continue."""
        key, _ = self._selector.select()[0]
        if key.fileobj is self._control_socket:
            request, descriptors, _, _ = socket.recv_fds(self._control_socket, 1, 4)
            if request:
                self._fork_child(*descriptors)
            return bool(request)
        if key.fileobj is self._signal_reader:
            signal_numbers = self._signal_reader.recv(4096)
            self._reap_children()
            return signal.SIGTERM not in signal_numbers
        self._selector.unregister(key.fileobj)
        _kill_process_group(key.data)
        return True

    def _fork_child(self, status_descriptor: int, *descriptors: int) -> None:
        pid = os.fork()
        if not pid:
            os.close(status_descriptor)
            self._run_child(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self._status_sockets[pid] = socket.socket(fileno=status_descriptor)
        self._selector.register(self._status_sockets[pid], selectors.EVENT_READ, pid)
        self._send_status(pid, pid)

    def _run_child(self, pipe_descriptor: int, log_descriptor: int, progress_descriptor: int) -> NoReturn:
        from zmr.executor.task_process import serve_tasks

        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for signal_number in _HANDLED_SIGNALS:
                signal.signal(signal_number, signal.SIG_DFL)
            server_sockets = self._control_socket, self._signal_reader, self._signal_writer
            for inherited_socket in (*server_sockets, *self._status_sockets.values()):
                inherited_socket.close()
            for stream_descriptor in (1, 2):
                os.dup2(log_descriptor, stream_descriptor)
            os.close(log_descriptor)
            serve_tasks(socket.socket(fileno=pipe_descriptor), progress_descriptor)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap_children(self) -> None:
        while self._status_sockets:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # Processes that user code started.
            self._send_status(pid, os.waitstatus_to_exitcode(wait_status))
            with suppress(KeyError):
                self._selector.unregister(self._status_sockets[pid])
            self._status_sockets.pop(pid).close()

    def _send_status(self, pid: int, value: int) -> None:
        with suppress(OSError):
            self._status_sockets[pid].sendall(PROCESS_STATUS.pack(value))


def _kill_process_group(pid: int) -> None:
    for send_signal in (os.killpg, os.kill):  # The child may not have created its process group yet.
        with suppress(OSError):
            send_signal(pid, signal.SIGKILL)


def run_fork_server(control_descriptor: str, worker_version: str) -> NoReturn:
    """Check that this interpreter has the worker's version of zmr, preload the engine, and serve fork requests."""
    if worker_version != VERSION:
        sys.exit(f"it has zmr {VERSION}, but the worker runs zmr {worker_version}")
    gc.disable()
    from zmr.executor.task_process import preload_engine

    preload_engine()
    # The collector never visits frozen objects, so their pages stay shared and collections stay short.
    gc.freeze()
    gc.enable()
    _ForkServerLoop(socket.socket(fileno=int(control_descriptor))).serve_requests()


if __name__ == "__main__":
    run_fork_server(*sys.argv[1:])
