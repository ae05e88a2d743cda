"""The `zmr-master` and `zmr-worker` commands."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from zmr import logs
from zmr.cli import systemd
from zmr.cli.app import FLATTENED, ConfigFile, create_app, declare_flags, run_app
from zmr.cli.environment import set_single_thread_defaults
from zmr.config import LogLevel, MasterSettings, WorkerSettings
from zmr.protocol.event_loop import run_event_loop
from zmr.protocol.keys import read_key
from zmr.protocol.sockets import SocketFactory

_LogLevelFlag = Annotated[LogLevel, Parameter(help="The minimum level of the events that are written to stderr.")]


@declare_flags
class _MasterFlags(MasterSettings):
    """`MasterSettings` as flags."""


@declare_flags
class _WorkerFlags(WorkerSettings):
    """`WorkerSettings` as flags."""


def run_master() -> None:
    """Run the `zmr-master` command."""
    _run_daemon("zmr-master", "Schedule the jobs of a zmr cluster.", _serve_master)


def run_worker() -> None:
    """Run the `zmr-worker` command."""
    _run_daemon("zmr-worker", "Run the tasks of a zmr cluster.", _serve_worker)


def _run_daemon(name: str, help_text: str, command: Callable[..., None]) -> None:
    set_single_thread_defaults()
    app = create_app(name, help_text)
    app.default(command)
    run_app(app)


def _create_logger(level: LogLevel) -> Callable[[logs.LogEvent], None]:
    printer = logs.EventPrinter(level)

    def log_event(event: logs.LogEvent) -> None:
        with contextlib.suppress(OSError):  # A full log disk or a closed terminal must not fail the jobs.
            printer(event)

    return log_event


def _serve_master(
    *,
    key: Annotated[Path, Parameter(help="The cluster's master.key.")],
    settings: Annotated[_MasterFlags, FLATTENED] = _MasterFlags(),  # noqa: B008
    log_level: _LogLevelFlag = "info",
    config: ConfigFile = None,
) -> None:
    role_key = read_key(key, "master")
    log_event = _create_logger(log_level)

    async def serve_until_signal() -> None:
        from zmr.dashboard import start_dashboard
        from zmr.master.server import MasterServer
        from zmr.master.state_writer import open_state_directory

        stop_requested = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
        with SocketFactory(role_key) as socket_factory, contextlib.ExitStack() as stack:
            server = MasterServer(socket_factory, settings, log_event)
            if state_writer := stack.enter_context(open_state_directory(settings, server.record_event)):
                server.restore_jobs(state_writer)
            async with start_dashboard(server, settings, role_key), asyncio.TaskGroup() as task_group:
                server_task = task_group.create_task(server.run_tick_loop())
                systemd.notify_ready()
                await stop_requested.wait()
                systemd.notify_systemd("STOPPING=1")
                server_task.cancel()
        log_event(logs.make_event("info", "master.stopped"))

    run_event_loop(serve_until_signal())


def _serve_worker(
    *,
    key: Annotated[Path, Parameter(help="The cluster's worker.key.")],
    settings: Annotated[_WorkerFlags, FLATTENED],
    log_level: _LogLevelFlag = "info",
    config: ConfigFile = None,
) -> None:
    role_key = read_key(key, "worker")
    log_event = _create_logger(log_level)

    async def serve_until_signal() -> None:
        from zmr.worker.daemon import WorkerDaemon

        def start_draining() -> None:
            systemd.notify_systemd("STOPPING=1")
            daemon.start_draining()

        with SocketFactory(role_key) as socket_factory:
            daemon = WorkerDaemon(socket_factory, settings, log_event)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, start_draining)
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, daemon.request_stop)
            systemd.notify_ready()  # This must not wait for registration: machines may boot in any order.
            await daemon.run_worker()
        log_event(logs.make_event("info", "worker.stopped", worker=daemon.state_machine.worker_id))

    run_event_loop(serve_until_signal())
