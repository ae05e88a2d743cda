"""A submitted job: its options, its inputs and its code."""

from typing import Annotated

from msgspec import Meta, Struct

from zmr.model.limits import DEFAULT_MEMORY_BYTES, DEFAULT_TASK_TIMEOUT_SECONDS


class Input(Struct, frozen=True):
    """One `--input`, made absolute. Only the job determines whether `day=1` is a named input or a directory."""

    path: str
    name: str = ""
    named_path: str = ""


class CodePackage(Struct, frozen=True):
    """The code and files that are sent to workers. The master stores it as bytes and never decodes it."""

    file: str = ""
    module: str = ""
    pickled: bytes = b""
    """The pickled job, or if `file` or `module` names the job, its pickled non-string parameters."""
    pickled_digest: str = ""
    python_version: str = ""
    """The Python version that created `pickled`."""
    modules: dict[str, bytes] = {}
    """Source files by relative path."""
    linked_files: dict[str, str] = {}
    """The version of each data file that is next to a module or too large to send. Tasks get a link to it."""
    files: dict[str, bytes] = {}
    """Each `--file` by base name."""
    env_names: tuple[str, ...] = ()
    """The names of the `--env` variables, for a replay. Their values may be secrets, and are never stored."""
    executables: tuple[str, ...] = ()
    module_origins: dict[str, str] = {}
    file_origins: tuple[str, ...] = ()
    """The paths of `modules` and `files` on the submitting machine, for tracebacks and replays."""


class JobSpec(Struct, frozen=True, kw_only=True):
    """The options of a submitted job."""

    id: str
    name: str
    user: str = ""
    code_digest: str = ""
    params: dict[str, str] = {}
    parameter_paths: tuple[str, ...] = ()
    """The parameter values that may name a file, as absolute paths or URLs."""
    depends_on: tuple[str, ...] = ()
    inputs: tuple[Input, ...]
    output: str
    """The first output directory. It also holds the job's checkpoints and intermediates."""
    extra_outputs: tuple[str, ...] = ()
    work_outputs: tuple[int, ...] = ()
    """The indexes in `outputs` of the directories in a cluster's work directory. Their paths are new in each run."""
    is_single_host: bool = False
    """Whether all tasks run on the client's machine, in an embedded cluster or a sequential run."""
    is_pipeline_file: bool = False
    """Whether the job file names the inputs and outputs. Without `output`, this is a dry run that reports those."""
    working_directory: str = ""
    """The submitter's, for the relative paths in a job file. It is not part of the fingerprint."""
    env: dict[str, str] = {}
    env_changes: dict[bytes, bytes | None] = {}
    """The variables that the submitting script set, or with None deleted. Each task process applies them."""
    python: str = ""
    reducers: int | None = None
    split_size: int | None = None
    memory: int = DEFAULT_MEMORY_BYTES
    task_timeout_seconds: Annotated[float, Meta(gt=0)] = DEFAULT_TASK_TIMEOUT_SECONDS
    overwrite: bool = False
    overwrite_partitions: bool = False
    resume: bool = False
    skip_bad_records: Annotated[int, Meta(ge=0)] = 0
    max_bad_record_percent: float | None = None
    """A further limit on skipped records, relative to the input records. It is checked before the commit."""
    skip_bad_files: Annotated[int, Meta(ge=0)] = 0
    cache_directory: str = ""
    backups: bool = True
    dry_run: bool = False
    """Plan the first stage without modifying the output directory."""
    run_number: int = 0
    """How often the master has restarted since the submission. A higher number takes over the job's lease."""
    submitted_at: float = 0.0
    """When the master stored the submission, as a Unix timestamp."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """Every output directory, indexed by `StageSpec.output_index`."""
        return (self.output, *self.extra_outputs)

    @property
    def has_remote_output(self) -> bool:
        """Whether any output directory is a URL."""
        return any("://" in output for output in self.outputs)


def format_file_limit_error(limit: int) -> str:
    """Return the error message for a job with more than `limit` bad files."""
    return f"the number of bad files exceeds --skip-bad-files {limit}. Increase the limit and rerun with --resume"
