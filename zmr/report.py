"""The report of a job: the data behind progress output, `zmr status`, `--json` and `_SUCCESS`."""

import heapq
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from zmr.errors import ZmrError

FORMAT_VERSION = 1
MAX_REPORTED_SKIPS = 100
LARGEST_KEY_COUNT = 5
REUSED_STAGE = "reused"
_MAX_SUMMARY_HINTS = 3
_MAX_SUMMARY_LINE_CHARS = 300
RESUME_SUGGESTION = (
    "Completed work is kept. To continue the job, submit it again with --resume (resume=True in Python). "
    "To start from the beginning, use --overwrite"
)
UNSTORED_STATE_WARNING = "This result is not stored yet, so the job may run again if the master restarts"

JobState = Literal["running", "done", "failed", "cancelled"]
Counters = dict[str, int | float]


class OutputFile(Struct, frozen=True):
    """One part file of a job's output."""

    name: str
    """Relative to the output directory."""
    size: int
    checksum: str
    """`crc32:` and eight hex digits."""


class OutputReport(Struct, frozen=True):
    """One committed output directory of a job."""

    path: str
    record_count: int
    files: list[OutputFile]
    format: str
    format_options: dict[str, Any]


class SkippedRecord(Struct, frozen=True):
    """A record that --skip-bad-records skipped, with its location and its error."""

    where: str
    record: str
    """Empty for an entire file, which --skip-bad-files skipped."""
    cause: str

    @property
    def is_file(self) -> bool:
        """Whether an entire file was skipped."""
        return not self.record


class KeySize(Struct, frozen=True):
    """The value count and the size in bytes of one key in the shuffle."""

    key: str
    values: int
    bytes: int
    partition: int


class Progress(Struct):
    """The task counts of the map or reduce phase of one stage."""

    total: int = 0
    running: int = 0
    completed: int = 0
    attempts: int = 0
    backups: int = 0
    reused: int = 0
    """The tasks that an earlier run completed, and `--resume` or the cache reused."""
    seconds: float = 0.0


class Locality(Struct):
    """Input bytes and shuffle bytes, by locality level."""

    input_on_host: int = 0
    input_on_rack: int = 0
    input_off_rack: int = 0
    input_unplaced: int = 0
    """Read from storage without block locations, such as a shared file system."""
    shuffle_on_worker: int = 0
    shuffle_on_rack: int = 0
    shuffle_off_rack: int = 0


class StageReport(Struct):
    """The progress and metrics of one stage."""

    maps: Progress
    reducers: Progress
    input_bytes: int = 0
    output_records: int = 0
    output_bytes: int = 0
    fetches: int = 0
    fetched_maps: int = 0
    partition_bytes: list[int] = []
    heaviest_keys: list[KeySize] = []
    name: str = ""
    state: Literal["waiting", "running", "done"] = "done"
    """A stage is waiting until its map tasks can start. In a job that was stopped, it keeps its last state."""
    cache: str = ""
    """With a cache directory: `REUSED_STAGE`, or why the stage is not reused as a whole."""

    @property
    def phases(self) -> tuple[tuple[str, Progress], ...]:
        """The name and the progress of each phase."""
        return ("map", self.maps), ("reduce", self.reducers)

    def describe_cache_use(self) -> str:
        """Return what the cache supplied, and why the rest was computed."""
        if self.cache == REUSED_STAGE:
            return "reused from the cache"
        reused_maps = f"; {self.maps.reused:,} of {self.maps.total:,} map tasks are reused" if self.maps.reused else ""
        return f"not reused, because {self.cache}{reused_maps}"


class Failure(Struct, frozen=True):
    """The cause of a job's failure."""

    message: str
    detail: str = ""
    """The user's traceback, or the last output of a crashed task."""
    wrong_call: bool = False
    """Whether the cause is a usage error."""
    replay: str = ""
    """A command that runs the failed record again."""
    advice: str = ""

    def __str__(self) -> str:
        replay = self.replay and f"To run just this record here (add --pdb to debug it):\n  {self.replay}"
        return "\n\n".join(filter(None, (self.message, self.detail.rstrip(), replay, self.advice)))


class Report(Struct, kw_only=True):
    """The state, metrics and output files of a job. Its fields are public. `steps` holds its stages."""

    version: int = FORMAT_VERSION
    id: str
    name: str
    user: str = ""
    state: JobState
    phase: str = ""
    waiting: str = ""
    """Why a running job makes no progress."""
    output: str
    """The directory that `files` and `format` describe: the first output, or in `_SUCCESS` that file's directory."""
    outputs: list[OutputReport] = []
    """Every output of a job that is done. Empty in `_SUCCESS`."""
    output_step: int = -1
    """The index in `steps` of the stage that wrote `output`."""
    format: str = ""
    """The name of the part files' format, or empty for a custom writer."""
    format_options: dict[str, Any] = {}
    """The options needed to read the part files, such as a separator."""
    fingerprint: str = ""
    """A digest of the code, parameters and inputs."""
    dependencies: str = ""
    """Only in `_SUCCESS`: the encrypted list of the modules, files and variables that the tasks used."""
    maps: int = 0
    """The number of map tasks in the first stage."""
    reducers: int = 0
    """The number of reduce tasks in the stage that wrote `output`."""
    step_count: int = 0
    steps: list[StageReport] = []
    counters: Counters = {}
    files: list[OutputFile] = []
    skipped: list[SkippedRecord] = []
    started: float = 0.0
    """The start time, as a Unix timestamp."""
    seconds: float = 0.0
    locality: Locality = msgspec.field(default_factory=Locality)
    heaviest_keys: list[KeySize] = []
    hints: list[str] = []
    failure: Failure | None = None

    def __repr__(self) -> str:
        """Return a summary of a few lines. `to_json` has all fields."""
        lines = [f"<zmr.Report {self.id} {self.name!r}: {self.state}, {self.seconds:.2f} s, steps={self.step_count}"]
        for output in self.outputs:
            sizes = f"records={output.record_count:,}, files={len(output.files):,}"
            lines.append(f"output {output.path!r}: {sizes}, bytes={sum(file.size for file in output.files):,}")
        if not self.outputs:
            lines.append(f"output {self.output!r}")
        counters = [f"{name}={value:,}" for name, value in self.counters.items() if _is_summary_counter(name)]
        if counters:
            lines.append(f"counters: {', '.join(counters)}")
        lines += [f"hint: {warning}" for warning in self.hints[:_MAX_SUMMARY_HINTS]]
        if self.failure:
            lines.append(f"failure: {self.failure.message}")
        return "\n  ".join(map(_format_summary_line, lines)) + ">"

    def make_summary(self) -> Report:
        """Return a copy without the lists that grow with the size of the job."""
        stages = [msgspec.structs.replace(stage, partition_bytes=[]) for stage in self.steps]
        outputs = [msgspec.structs.replace(output, files=[]) for output in self.outputs]
        return msgspec.structs.replace(self, steps=stages, outputs=outputs, files=[], skipped=[])

    def omit_keys(self) -> Report:
        """Return a copy without the largest keys and the hints that name them, for the output directory."""
        stages = [msgspec.structs.replace(stage, heaviest_keys=[]) for stage in self.steps]
        warnings = omit_key_warnings(self.hints, self.steps)
        return msgspec.structs.replace(self, steps=stages, heaviest_keys=[], hints=warnings)

    def to_json(self) -> bytes:
        """Return this report as indented JSON."""
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


class JobFailed(ZmrError):
    """A job ended without output. `report` has its state, its counters and the cause."""

    def __init__(self, report: Report) -> None:
        super().__init__(describe_failure(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, with which a process pool returns an exception."""
        return JobFailed, (self.report,), self.__dict__


def _is_summary_counter(name: str) -> bool:
    return not name.startswith("zmr.") or name in ("zmr.skipped_records", "zmr.skipped_files")


def _format_summary_line(line: str) -> str:
    """Escape control characters, which may come from a record, and truncate `line`."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line[:_MAX_SUMMARY_LINE_CHARS])
    return f"{text}…" if len(line) > _MAX_SUMMARY_LINE_CHARS else text


def merge_output_reports(reports: dict[str, Report]) -> Report:
    """Return the report of a job that is done, from the report in the `_SUCCESS` of each of its output directories."""
    outputs = []
    for path, report in reports.items():
        record_count = report.steps[report.output_step].output_records
        outputs.append(OutputReport(path, record_count, report.files, report.format, report.format_options))
    return msgspec.structs.replace(reports[outputs[0].path], outputs=outputs, dependencies="")


def describe_failure(report: Report) -> str:
    """Return the message for a job that failed or was cancelled."""
    return str(report.failure or describe_cancellation(report))


def describe_cancellation(report: Report) -> str:
    """Return the message for a cancelled job, which says how to resume it if it has completed work."""
    notes = [hint for hint in report.hints if hint.startswith((RESUME_SUGGESTION, UNSTORED_STATE_WARNING))]
    return ". ".join([f"job {report.id} was cancelled", *notes])


def omit_key_warnings(warnings: list[str], stages: list[StageReport]) -> list[str]:
    """Return the `warnings` that name none of the largest keys of `stages`."""
    mentions = [f"key {entry.key}" for stage in stages for entry in stage.heaviest_keys]
    return [warning for warning in warnings if not any(mention in warning for mention in mentions)]


def add_counters(totals: Counters, increments: Counters, sign: int = 1) -> None:
    """Add `increments` to `totals` in place, or subtract them if `sign` is -1."""
    for name, increment in increments.items():
        total = totals.get(name, 0) + sign * increment
        totals[name] = total if -(2**63) <= total < 2**64 else float(total)  # msgpack integers have 64 bits.


def select_largest_keys(keys: Iterable[KeySize]) -> list[KeySize]:
    """Return the `LARGEST_KEY_COUNT` largest of `keys` by size in bytes."""
    return heapq.nlargest(LARGEST_KEY_COUNT, keys, key=lambda key: key.bytes)
