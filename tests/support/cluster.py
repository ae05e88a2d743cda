"""Runs real `zmr-master` and `zmr-worker` processes on loopback, and the `zmr` command, for tests."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from zmr.client.session import Session
from zmr.config import ClusterOptions
from zmr.protocol import client_messages
from zmr.protocol.keys import write_keys

BIN_DIRECTORY = Path(sys.executable).parent
TIMEOUT_SECONDS = 90
_PYTEST_PROCESS_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PYTEST_PROCESS_COUNT = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_PORT_RANGE = range(11_000 + _PYTEST_PROCESS_INDEX, 21_000, _PYTEST_PROCESS_COUNT)
_PORTS = itertools.cycle(random.SystemRandom().sample(_PORT_RANGE, len(_PORT_RANGE)))


def wait_until(condition, description="the condition", timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.02)
    return result


def find_free_port():
    """Return a port that stays free: it is below the ephemeral range, and no other pytest process uses it."""
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as main_socket, socket.socket() as grpc_socket:
            main_socket.bind(("127.0.0.1", port))
            grpc_socket.bind(("127.0.0.1", port + 10_000))  # SeaweedFS also listens on this port.
            return port
    raise AssertionError("no free port after 100 attempts")


def build_flags(**options):
    """Convert `options` such as `split_size="1B", resume=True, input=[a, b]` to command-line arguments."""
    arguments = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            arguments += [flag] if value is True else [flag, str(value)]
    return arguments


def start_zmr(*arguments, cwd=None, environment=None, prefix=(), **options):
    """Start the `zmr` command with `arguments` and the flags of `options`, wrapped in the command `prefix`."""
    command = [*prefix, BIN_DIRECTORY / "zmr", *map(str, arguments), *build_flags(**options)]
    environment = os.environ | (environment or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes)


def wait_for_command(process, exit_status=0):
    """Wait for a `zmr` command and assert its `exit_status`. The result's `report` is the JSON that it printed."""
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    assert exit_status in (None, result.returncode), (
        f"exit status {result.returncode}, expected {exit_status}\n{stderr}"
    )
    result.report = json.loads(stdout) if "--json" in process.args and stdout.startswith(("{\n", "[")) else None
    return result


def run_zmr(*arguments, exit_status=0, **options):
    """Run the `zmr` command to completion, and assert its `exit_status`."""
    return wait_for_command(start_zmr(*arguments, **options), exit_status)


def write_file(path, text):
    """Write the dedented `text` to `path`, creating its parent directories. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def read_part_files(directory):
    """Return the contents of each part file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in sorted(Path(directory).rglob("part-*"))}


def is_running(process):
    """Return whether the psutil `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Daemon:
    """A background process that runs `command` and writes its stderr to `log_path`."""

    def __init__(self, command, log_path, environment=None):
        self.log_path = log_path
        arguments, environment = list(map(str, command)), os.environ | (environment or {})
        with open(log_path, "wb") as log_file:
            self.process = subprocess.Popen(arguments, stderr=log_file, env=environment, start_new_session=True)
        self._known_processes = {psutil.Process(self.process.pid)}

    def read_events(self, name=None):
        """Return the logged events, or only those with `name`."""
        lines = self.log_path.read_text().rpartition("\n")[0].splitlines()
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    def wait_for_event(self, name, count=1):
        """Wait until `count` events with `name` are logged, and return the last of them. Fail if the daemon exits."""

        def read_matching_events():
            has_exited = self.process.poll() is not None
            events = self.read_events(name)
            assert len(events) >= count or not has_exited, self.log_path.read_text()
            return events[count - 1 :]

        return wait_until(read_matching_events, f"{name} in {self.log_path}")[0]

    def list_process_tree(self):
        """Return the running processes among the daemon and every descendant that any call has observed."""
        for process in list(self._known_processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._known_processes.update(process.children(recursive=True))
        return [process for process in self._known_processes if is_running(process)]

    def signal_process_tree(self, signal_number):
        """Send a signal to the daemon and its descendants."""
        for process in self.list_process_tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def kill_process(self):
        """Kill only the daemon. Its descendants must detect that and exit."""
        self.list_process_tree()
        self.process.kill()
        self.process.wait()

    def pause_process_tree(self):
        """Suspend the daemon and its descendants."""
        self.signal_process_tree(signal.SIGSTOP)

    def resume_process_tree(self):
        """Revert `pause_process_tree`."""
        self.signal_process_tree(signal.SIGCONT)


class Worker(Daemon):
    """A `zmr-worker` process."""

    scratch: Path

    @property
    def id(self):
        """The worker id of the latest registration."""
        return self.read_events("worker.connected")[-1]["worker"]

    @property
    def address(self):
        """The advertised address of the shuffle server."""
        return self.read_events("worker.connected")[-1]["address"]

    def list_map_outputs(self):
        """Return the paths of the map output files in the scratch directory."""
        return sorted(self.scratch.glob("maps-*/[0-9]*"))

    def list_leaked_resources(self, *, allow_map_output=False):
        """Return the scratch files and task processes that remain from jobs."""
        paths = [*([] if allow_map_output else self.scratch.glob("maps-*")), *self.scratch.glob("worker-*/*")]
        leaked_paths = [path for path in paths if not path.name.startswith((".lock", "printed-"))]
        return leaked_paths + self.list_task_processes()

    def list_task_processes(self):
        """Return the task processes, including orphaned ones."""
        daemon = psutil.Process(self.process.pid)
        return list(set(self.list_process_tree()) - {daemon, *daemon.children()})


class Cluster:
    """A master with the flags of `master_settings`, and workers with separate scratch directories."""

    def __init__(self, directory, worker_count=0, *, slots=1, prefix=(), **master_settings):
        self.directory = Path(directory)
        self.key_directory = self.directory / "keys"
        self.workers = []
        self._daemons = []
        self._session = None
        self._command_prefix = prefix
        self.state_directory = self.directory / "state"
        defaults = {"listen": "127.0.0.1:0", "log_level": "debug", "client_wait": "60s"}
        self._master_settings = defaults | {"state_directory": self.state_directory} | master_settings
        write_keys(self.key_directory)
        try:
            self.start_master()
            for worker in [self.add_worker(slots=slots, wait=False) for _ in range(worker_count)]:
                worker.wait_for_event("worker.connected")
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start_master(self):
        """Start a master, on the address of the previous one if there was any."""
        flags = build_flags(key=self.key_directory / "master.key", **self._master_settings)
        command = [*self._command_prefix, BIN_DIRECTORY / "zmr-master", *flags]
        self.master = Daemon(command, self.directory / f"master-{len(self._daemons)}.log")
        self._daemons.append(self.master)
        self.address = self._master_settings["listen"] = self.master.wait_for_event("master.started")["address"]

    def restart_master(self):
        """Kill the master with SIGKILL, and start another on its address and state directory."""
        self.master.kill_process()
        self.start_master()

    def add_worker(self, *, wait=True, environment=None, prefix=(), **settings):
        """Start and return a worker. Its tasks see its index in the environment variable WORKER."""
        index = len(self.workers)
        settings = {"master": self.address, "slots": 1, "scratch": self.directory / f"scratch-{index}"} | settings
        flags = build_flags(key=self.key_directory / "worker.key", **settings)
        command = [*prefix, BIN_DIRECTORY / "zmr-worker", *flags]
        worker = Worker(command, self.directory / f"worker-{index}.log", {"WORKER": str(index)} | (environment or {}))
        worker.scratch = Path(settings["scratch"])
        self.workers.append(worker)
        self._daemons.append(worker)
        if wait:
            worker.wait_for_event("worker.connected")
        return worker

    @property
    def connection_options(self):
        """The options with which a client connects to this cluster."""
        return {"master": self.address, "key": self.key_directory / "client.key"}

    def start_job(self, job, **options):
        """Start `zmr submit` for `job`, and return the process."""
        return start_zmr("submit", job, json=True, prefix=self._command_prefix, **self.connection_options, **options)

    def submit_job(self, job, exit_status=0, **options):
        """Run `zmr submit` for `job` to completion, and assert its `exit_status`."""
        return wait_for_command(self.start_job(job, **options), exit_status)

    def send_request(self, request, response_type):
        """Send `request` to the master, and return its response."""
        self._session = self._session or Session(ClusterOptions(**self.connection_options))
        return self._session.send_request(request, response_type)

    def list_reports(self):
        """Return the report of each job."""
        return self.send_request(client_messages.ListJobs(), client_messages.ReportList).reports

    def list_completed_tasks(self, prefix):
        """Return the master's `task.succeeded` events for the task names with `prefix`, such as `map-0-`."""
        return [event for event in self.master.read_events("task.succeeded") if event["task"].startswith(prefix)]

    def wait_until_clean(self, *, allow_map_output=False):
        """Wait until no job's files or processes remain. `allow_map_output` ignores retained map output."""
        for worker in self.workers:
            if worker.process.poll() is None:
                wait_until(
                    lambda: not worker.list_leaked_resources(allow_map_output=allow_map_output),
                    f"{worker.scratch} to be clean",
                )
            else:
                wait_until(lambda: not worker.list_process_tree(), "a dead worker's processes to exit")

    def close(self):
        """Kill all daemons, and assert that none of them logged a traceback."""
        if self._session:
            self._session.close()
        for daemon in self._daemons:
            daemon.signal_process_tree(signal.SIGKILL)
            daemon.process.wait()
        for daemon in self._daemons:
            assert "Traceback" not in daemon.log_path.read_text(), daemon.log_path.read_text()[-4000:]
