"""The settings of the master, a worker and a job.

Each field is a flag, a `ZMR_*` variable and a TOML key, and its docstring is the flag's help text. A field that is
declared with `_declare_setting` has a different public name, and may be parsed from text such as "15s".
"""

import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from zmr.errors import UsageError
from zmr.model.limits import DEFAULT_MEMORY_BYTES, DEFAULT_TASK_TIMEOUT_SECONDS, MAX_REDUCERS, MAX_SLOTS
from zmr.units import MB, parse_duration, parse_size

LogLevel = Literal["debug", "info", "warning", "error"]

if TYPE_CHECKING:
    PathName = str | os.PathLike[str]
    Paths = PathName | Sequence[PathName]
    Inputs = Paths | Mapping[str, Paths]
    Assignments = Sequence[str] | Mapping[str, Any]
else:  # The command-line parser reads these types at run time, and produces only strings.
    PathName = str
    Paths = Inputs = Assignments = tuple[str, ...]


_MAX_SKIPS_BY_PERCENTAGE = 100_000
"""The master holds every skipped record, and the size of the input is known only at the end."""


def _declare_setting(public_name: str, default: Any, parser: Callable[[str], float] | None = None) -> Any:
    """Return a dataclass field. `default` is written as a user would write it, since the help text shows it."""
    metadata = {"public_name": public_name, "default": default, "parser": parser}
    if parser:
        default = parser(default) if default else None
    return field(default=default, metadata=metadata)


def get_public_name(setting: Field[Any]) -> str:
    """Return the TOML key of `setting`, which is also its flag without the leading dashes."""
    return str(setting.metadata.get("public_name", setting.name.replace("_", "-")))


def parse_setting(setting: Field[Any], value: Any) -> Any:
    """Convert a user's `value` for `setting`, such as "15s", to the type of the field."""
    if not setting.metadata.get("parser"):
        return value
    if value == setting.metadata["default"]:
        return setting.default
    try:
        return setting.metadata["parser"](value)
    except UsageError as error:
        raise UsageError(f"{get_public_name(setting)}: {error}") from None


def _check_condition(is_valid: bool, message: str) -> None:
    if not is_valid:
        raise UsageError(message)


def parse_record_limit(limit: int | str) -> tuple[int, float | None]:
    """Return the option `skip_bad_records` as a number of records, and as a percentage if it is one."""
    text = str(limit).strip()
    _check_condition(not text.startswith("-"), "--skip-bad-records cannot be negative")
    if text.isdecimal():
        return int(text), None
    is_valid = bool(re.fullmatch(r"\d*\.?\d+ ?%", text)) and float(text[:-1]) <= 100
    _check_condition(is_valid, f"--skip-bad-records must be a whole number or a percentage such as 0.1%, not {limit!r}")
    percent = float(text[:-1])
    return (_MAX_SKIPS_BY_PERCENTAGE, percent) if percent else (0, None)


def _check_slots(slots: int | None) -> None:
    _check_condition(slots is None or 1 <= slots <= MAX_SLOTS, f"--slots must be from 1 to {MAX_SLOTS}")


@dataclass(frozen=True, kw_only=True)
class MasterSettings:
    """The settings of `zmr-master`."""

    listen: str = "127.0.0.1:7070"
    """HOST:PORT for workers and clients. Port 0 selects a free port."""
    updates_port: int = 0
    """The port on which region updates are published. 0 selects a free port."""
    heartbeat_seconds: float = _declare_setting("heartbeat", "5s", parse_duration)
    """The interval between a worker's heartbeats."""
    worker_timeout_seconds: float = _declare_setting("dead-after", "15s", parse_duration)
    """A worker that sends no heartbeat for this long is declared dead."""
    no_worker_timeout_seconds: float = _declare_setting("worker-wait", "2m", parse_duration)
    """A job fails if no worker is schedulable for this long."""
    locality_wait_seconds: float = _declare_setting("locality-wait", "3s", parse_duration)
    """How long a map task waits for a host with a replica of its input, and again for that host's rack."""
    resume_wait_seconds: float = _declare_setting("resume-wait", "2s", parse_duration)
    """A resumed job searches for reusable map output until no worker has registered for this long."""
    max_task_failures: int = _declare_setting("max-tries", 4)
    """The maximum number of failed attempts of one task, not counting infrastructure failures."""
    max_infrastructure_retries: int = _declare_setting("max-setbacks", 16)
    """The maximum number of retries of one task after infrastructure failures, such as a lost worker."""
    state_directory: PathName = ""
    """Stores submissions and final reports, so that jobs survive a restart. Default: in ~/.local/state/zmr."""
    max_restarts: int = 10
    """A job fails once the master has crashed more often than this while the job was unfinished."""
    client_timeout_seconds: float = _declare_setting("client-wait", "10m", parse_duration)
    """How long a client waits for this master to restart."""
    region_table_bytes: int = _declare_setting("region-memory", "1GB", parse_size)
    """The maximum size of one job's region table, which uses one byte per map/reduce pair."""
    max_jobs: int = 1000
    """The maximum number of unfinished jobs. Further submissions are rejected."""
    code_memory_bytes: int = _declare_setting("code-memory", "2GB", parse_size)
    """The maximum total size of the code and files of unfinished jobs. Further submissions are rejected."""
    dashboard_enabled: bool = _declare_setting("page", True)
    """Serve the dashboard, metrics and health check. `zmr page` prints the URL."""
    dashboard_address: str = _declare_setting("page-listen", "127.0.0.1:0")
    """HOST:PORT for the dashboard, metrics and health check. Port 0 selects a free port."""

    def __post_init__(self) -> None:
        _check_condition(self.max_jobs >= 1, f"max-jobs must be at least 1, not {self.max_jobs}")
        _check_condition(self.max_restarts >= 0, f"max-restarts must be at least 0, not {self.max_restarts}")
        _check_condition(self.client_timeout_seconds > 0, "client-wait must be more than 0")
        _check_condition(0 <= self.updates_port < 65536, f"updates-port must be 0 to 65535, not {self.updates_port}")
        timeout, interval = self.worker_timeout_seconds, self.heartbeat_seconds
        if not 0 < 2 * interval <= timeout:
            raise UsageError(f"dead-after ({timeout:g} s) must be at least twice heartbeat ({interval:g} s)")
        for name, limit in ("max-tries", self.max_task_failures), ("max-setbacks", self.max_infrastructure_retries):
            _check_condition(limit >= 1, f"{name} must be at least 1, not {limit}")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """The settings of `zmr-worker`."""

    master: str
    """The master's HOST:PORT."""
    slots: int | None = None
    """The number of concurrent map tasks, and of concurrent reduce tasks. Default: one per available core and GB."""
    memory_limit_bytes: int | None = _declare_setting("memory-limit", "", parse_size)
    """Tasks are killed, largest first, to keep memory usage below this. Default: the cgroup or Slurm limit."""
    scratch: PathName = ""
    """A directory on a local disk, for map output and spills. Default: in the system's temporary directory."""
    host: str = ""
    """This machine's name in the storage system's block locations. Default: its host name."""
    rack: str = ""
    """This machine's rack in the storage system's topology."""
    listen: str = ""
    """HOST:PORT of the shuffle server. Default: the local address that routes to the master, and a free port."""
    advertise: str = ""
    """The HOST that other workers connect to, if it differs from the listening address."""
    drain_timeout_seconds: float = _declare_setting("drain", "30s", parse_duration)
    """The maximum time after SIGTERM for finishing tasks and serving map output."""
    map_retention_seconds: float = _declare_setting("keep-maps-for", "24h", parse_duration)
    """How long the map output of an interrupted job is retained for --resume."""
    map_retention_bytes: int = _declare_setting("keep-maps-size", "100GB", parse_size)
    """The maximum total size of retained map output."""

    def __post_init__(self) -> None:
        _check_slots(self.slots)
        if re.search(r"^[^:]*:[^:]*$|\]:", self.advertise):
            raise UsageError(f"advertise takes a host, not {self.advertise!r}. Set the port with listen")

    @property
    def host_name(self) -> str:
        """The configured `host`, or else this machine's host name."""
        return self.host or socket.gethostname()


@dataclass(frozen=True, kw_only=True)
class ConnectionOptions:
    """How a client connects to a cluster."""

    master: str = ""
    """The master's HOST:PORT."""
    key: PathName = ""
    """The cluster's client.key."""


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(ConnectionOptions):
    """Where jobs run: on the cluster at `master`, or else on an embedded cluster."""

    slots: int | None = None
    """Without --master: the number of concurrent map tasks, and of reduce tasks. Default: one per core and GB."""
    scratch: PathName = ""
    """Without --master: the directory for map output and spills."""
    dashboard_enabled: bool = _declare_setting("page", False)
    """Print the dashboard's URL. Without --master, the dashboard stops when the job ends."""
    work_directory: PathName = field(default="", metadata={"is_python_only": True})
    """The directory for the results of actions and for persisted datasets. With `master`, on shared storage."""

    def __post_init__(self) -> None:
        _check_slots(self.slots)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options that can differ between the jobs of one cluster."""

    input: Inputs = ()
    """A file, directory, glob or URL. Can be repeated. A join takes NAME=PATH. A pipeline takes none."""
    input_list: Inputs = ()
    """A file or URL that has one input path on each line, plain or gzipped. Can be repeated. A join takes NAME=FILE."""
    input_prefix: PathName = ""
    """The directory or URL of the paths in each --input-list, such as https://data.commoncrawl.org/."""
    output: PathName = ""
    """The directory for the part files and _SUCCESS. Required, except by a pipeline and by `zmr plan`."""
    param: Assignments = ()
    """NAME=VALUE, for a parameter of the job function."""
    file: Paths = ()
    """A file to copy to each task's working directory."""
    depends_on: Paths = ()
    """A file, directory or URL whose reads zmr cannot observe, such as a C library's. --resume checks it."""
    env: Assignments = ()
    """NAME=VALUE, for the tasks' environment. NAME alone passes your value, and keeps it out of the process list."""
    python: PathName = ""
    """The Python interpreter for tasks, if not the worker's. It must have zmr installed."""
    reducers: int | None = None
    """The number of output files, for stages that don't set it. Default: computed from the input size."""
    split_size_bytes: int | None = _declare_setting("split-size", None, parse_size)
    """The input size of one map task, such as 64MB. Default: 64MB, or less if slots would be idle."""
    memory_bytes: int = _declare_setting("memory", f"{DEFAULT_MEMORY_BYTES // MB}MB", parse_size)
    """The memory budget of the engine's buffers in one task."""
    task_timeout_seconds: float = _declare_setting(
        "task-timeout", f"{DEFAULT_TASK_TIMEOUT_SECONDS // 60}m", parse_duration
    )
    """A task that makes no progress for this long is killed."""
    overwrite: bool = False
    """Replace an earlier job's output, once the new output is complete."""
    overwrite_partitions: bool = False
    """With by=, replace only the partitions that the job writes, and keep the others."""
    resume: bool = False
    """Start the job, continue an interrupted run, or do nothing if the job is complete."""
    skip_bad_records: int | str = 0
    """Skip up to this many records that fail twice, or a share such as 0.1%, and list them in _skipped.jsonl."""
    skip_bad_files: int = 0
    """Skip up to this many truncated or corrupt input files entirely, and list them in _skipped.jsonl."""
    cache_directory: PathName = ""
    """A directory or URL in which to keep the results of stages and input files, for later jobs to reuse."""
    backups: bool = True
    """Start a backup attempt of each straggler task on another worker."""
    progress: bool = True
    """Show the job's progress on stderr."""

    def __post_init__(self) -> None:
        _check_condition(0 <= (self.reducers or 0) <= MAX_REDUCERS, f"--reducers must be from 0 to {MAX_REDUCERS:,}")
        _check_condition(self.split_size_bytes is None or self.split_size_bytes > 0, "--split-size must be at least 1B")
        _check_condition(bool(self.input_list or not self.input_prefix), "--input-prefix needs --input-list")
        _check_condition(self.memory_bytes >= 1, "--memory must be more than 0")
        _check_condition(self.task_timeout_seconds > 0, "--task-timeout must be more than 0")
        parse_record_limit(self.skip_bad_records)
        _check_condition(self.skip_bad_files >= 0, "--skip-bad-files cannot be negative")


@dataclass(frozen=True, kw_only=True)
class RunOptions(ClusterOptions, JobOptions):
    """The options of `zmr submit` and `zmr.run`."""

    sequential: bool = False
    """Run every task in this process, for debugging."""

    def __post_init__(self) -> None:
        JobOptions.__post_init__(self)
        ClusterOptions.__post_init__(self)
        _check_condition(not (self.sequential and self.python), "--sequential runs in this Python: omit --python")
        _check_condition(not (self.sequential and self.dashboard_enabled), "--sequential has no dashboard for --page")
