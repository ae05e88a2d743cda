"""The task process: runs one job's assignments sequentially, as its daemon sends them."""

import ctypes
import faulthandler
import importlib
import io
import multiprocessing  # noqa: F401  Loaded once, in the fork server, for `enter_task_scope`.
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from zmr.commit.checkpoints import Manifest
from zmr.commit.lease import Lease
from zmr.executor.lease_renewal import LeaseRenewerRegistry
from zmr.executor.task_runner import TaskRunner
from zmr.fingerprint.recorder import index_preloaded_modules
from zmr.formats import get_reader, get_writer
from zmr.formats.text.binary_signatures import describe_binary_file
from zmr.managed_functions import close_runners, has_open_instances
from zmr.model.jobs import CodePackage
from zmr.progress import ProgressTracker
from zmr.protocol import process_messages as messages
from zmr.shuffle import configure_allocator, warm_up_libraries
from zmr.task_context import enter_task_scope

_PROGRESS_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_DECODED_TYPES = (messages.ProcessSetup | messages.LeaseHolderSetup, messages.RunTask, CodePackage, Lease, Manifest)


def preload_engine() -> None:
    """Load the libraries and the common formats in the fork server, so that task processes start quickly."""
    warm_up_libraries()
    for name in ("lines", "jsonl", "zmr"):
        get_reader(name)
        get_writer(name)
    # Each of these costs milliseconds on first use, which every task process of every job would otherwise spend.
    importlib.import_module("zmr.graph.functions")
    importlib.invalidate_caches()
    for stored_type in _DECODED_TYPES:
        msgspec.msgpack.Decoder(stored_type)
    describe_binary_file("", b"")
    index_preloaded_modules()


def serve_tasks(pipe: socket.socket, progress_descriptor: int) -> None:
    """Serve requests from `pipe` until it closes. The first message selects the role: tasks or leases."""
    pipe.set_inheritable(False)
    progress = ProgressTracker(progress_descriptor)
    os.close(progress_descriptor)
    _configure_process()
    threading.Thread(target=_poll_progress, args=(progress,), daemon=True).start()
    with enter_task_scope(), pipe.makefile("rb") as reader:
        setup = _receive_message(reader, messages.ProcessSetup | messages.LeaseHolderSetup)
        if isinstance(setup, messages.LeaseHolderSetup):
            leases = LeaseRenewerRegistry()
            while request := _receive_message(reader, messages.StartLeaseRenewal | messages.StopLeaseRenewal):
                pipe.sendall(messages.encode_frame(leases.handle_request(request)))
        elif setup:
            os.environ.update(ZMR_HOST=setup.host, ZMR_ADDRESS=setup.address, ZMR_RACK=setup.rack)
            # Temporary files of formats and user code are then on the scratch disk, and are deleted with the job.
            tempfile.tempdir = os.environ["TMPDIR"] = setup.spec.env.get("TMPDIR", setup.job_directory)
            configure_allocator(setup.spec.memory)
            runner = TaskRunner(setup, progress)
            while request := _receive_message(reader, messages.RunTask):
                result = runner.run_attempt(request)
                for stream in (sys.stdout, sys.stderr):
                    with suppress(Exception):  # User code may have replaced the stream with any object.
                        stream.flush()
                progress.needs_close = has_open_instances()
                pipe.sendall(messages.encode_frame(result))
            close_runners()


def _configure_process() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The OOM killer should choose a task process rather than the worker daemon.
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("500")
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    faulthandler.enable(all_threads=False, c_stack=False)
    # Forked processes would all draw the same numbers. The standard `random` module reseeds itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = lambda *_, **__: _warn_about_breakpoint()


def _receive_message(reader: io.BufferedReader, message_type: Any) -> Any:
    """Return the next message, or None at end of file."""
    if not (header := reader.read(messages.LENGTH_PREFIX.size)):
        return None
    return msgspec.msgpack.decode(reader.read(*messages.LENGTH_PREFIX.unpack(header)), type=message_type)


def _poll_progress(progress: ProgressTracker) -> None:
    while True:
        time.sleep(_PROGRESS_POLL_SECONDS)
        progress.poll_callback()


@cache
def _warn_about_breakpoint() -> None:
    """Replace the debugger, which would raise without a terminal and so mark a valid record as bad."""
    print("breakpoint() stops only under --sequential", file=sys.stderr)
