"""Builds the request that submits a job, from the job and its options."""

import hashlib
import operator
import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from zmr.code_package.builder import package_code
from zmr.config import Assignments, Inputs, JobOptions, Paths, RunOptions, parse_record_limit
from zmr.errors import UsageError
from zmr.graph.job import Job, list_stage_jobs
from zmr.graph.pipeline import Pipeline
from zmr.logs import escape_unprintable
from zmr.model.jobs import CodePackage, Input, JobSpec
from zmr.protocol.client_messages import SubmitJob
from zmr.storage import make_absolute
from zmr.storage.base import get_user_name
from zmr.storage.input_list import InputList, decode_input_list
from zmr.storage.paths import is_url, is_web_url

PIPELINE_HINT = "If the job file defines a list of sinks, omit both --input and --output"


def build_submission(
    job: str | Job | Pipeline, options: JobOptions, *, dry_run: bool = False, code: CodePackage | None = None
) -> SubmitJob:
    """Return the request for `job`, which is a `Job`, a file path or a module name. `code` overrides the packaging."""
    is_pipeline_file = isinstance(job, str) and not (options.input or options.input_list or options.output)
    if not (os.fspath(options.output) or dry_run or is_pipeline_file):
        message = "--output is required: the directory for the job's part files"
        raise UsageError(f"{message}. {PIPELINE_HINT}" if isinstance(job, str) else message)
    params = {} if not isinstance(job, str) else parse_assignments(options.param, "--param")
    typed_params = {name: params.pop(name) for name in list(params) if not isinstance(params[name], str)}
    env = _parse_environment(options)
    code = code or package_code(job, normalize_paths(options.file), typed_params)
    code = msgspec.structs.replace(code, env_names=tuple(env))
    python = os.path.expanduser(options.python)
    encode_input_list = partial(_encode_input_list, options.input_prefix)
    max_bad_record_count, max_bad_record_percent = parse_record_limit(options.skip_bad_records)
    spec = JobSpec(
        id=f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(3)}",
        name=escape_unprintable(_get_job_name(job)),
        user=get_user_name(),
        params=params,
        parameter_paths=_list_parameter_paths(options),
        depends_on=tuple(map(make_absolute, normalize_paths(options.depends_on))),
        inputs=_parse_inputs(options.input, make_absolute) + _parse_inputs(options.input_list, encode_input_list),
        output=make_absolute(os.fspath(options.output)) if options.output else "",
        is_pipeline_file=is_pipeline_file,
        working_directory=_get_working_directory(),
        env=env,
        python=os.path.abspath(python) if os.sep in python else python,
        reducers=options.reducers,
        split_size=options.split_size_bytes,
        memory=options.memory_bytes,
        task_timeout_seconds=options.task_timeout_seconds,
        overwrite=options.overwrite,
        overwrite_partitions=options.overwrite_partitions,
        resume=options.resume,
        skip_bad_records=max_bad_record_count,
        max_bad_record_percent=max_bad_record_percent,
        skip_bad_files=options.skip_bad_files,
        cache_directory=_get_cache_directory(options),
        backups=options.backups,
        dry_run=dry_run,
    )
    try:
        spec = msgspec.structs.replace(spec, code_digest=_digest_code_package(code))
        # Validate by a round trip, since the master would drop a request that it cannot decode.
        encoded_spec = msgspec.msgpack.encode(spec, enc_hook=operator.index)
        return SubmitJob(msgspec.msgpack.decode(encoded_spec, type=JobSpec), msgspec.msgpack.encode(code))
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"an option has the wrong type: {error}") from error
    except UnicodeError as error:
        raise UsageError(f"paths and options must be UTF-8, and {getattr(error, 'object', '')!r} is not") from error


def _get_cache_directory(options: JobOptions) -> str:
    """A sequential run uses no cache: its process may have read files earlier, unobserved, and kept their content."""
    if not os.fspath(options.cache_directory) or (isinstance(options, RunOptions) and options.sequential):
        return ""
    return make_absolute(os.fspath(options.cache_directory))


def _get_working_directory() -> str:
    """Return "" if the directory was deleted or its path is not UTF-8, since only relative paths need it."""
    try:
        return os.fsencode(os.getcwd()).decode()
    except OSError, UnicodeError:
        return ""


def _digest_code_package(code: CodePackage) -> str:
    """Include only the names of files. Tasks record the contents as dependencies, so an error can name the file."""
    modules, files = dict.fromkeys(code.modules, b""), dict.fromkeys(code.files, b"")
    names_only = msgspec.structs.replace(
        code, pickled=b"", modules=modules, files=files, env_names=(), module_origins={}, file_origins=()
    )
    return hashlib.sha256(msgspec.msgpack.encode(names_only, order="sorted")).hexdigest()


def _list_parameter_paths(options: JobOptions) -> tuple[str, ...]:
    """Return the parameter values that may name a file. The plan task checks them, since only workers may see it."""
    candidates = []
    for value in parse_assignments(options.param, "--param").values():
        for item in value if isinstance(value, list | tuple) else [value]:
            text = os.fspath(item) if isinstance(item, os.PathLike) else item
            if isinstance(text, str) and (text.startswith(("/", "~")) or "://" in text or os.path.isfile(text)):
                with suppress(UsageError, ValueError):
                    candidates.append(make_absolute(text))
    # A web URL is usually that of an API, to which zmr must send no request.
    return tuple(path for path in candidates if not is_web_url(path))


def _parse_environment(options: JobOptions) -> dict[str, str]:
    env = {name: str(value) for name, value in parse_assignments(options.env, "--env", os.environ).items()}
    if "PYTHONHASHSEED" in env:
        raise UsageError("--env cannot set PYTHONHASHSEED: all tasks share one seed, so that results are deterministic")
    for name, value in env.items():
        if not (type(name) is str and name) or "=" in name or "\0" in name + value:
            raise UsageError(f"--env cannot set {name!r}: a name must be a string without =, and NUL is not allowed")
    return env


def normalize_paths(paths: Paths) -> list[str]:
    """Return one path or a sequence of paths as a list of strings."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def parse_assignments(assignments: Assignments, flag: str, defaults: Mapping[str, str] = {}) -> dict[str, Any]:
    """Return the NAME=VALUE `assignments` of `flag` as a dict. A NAME alone takes its value from `defaults`."""
    if isinstance(assignments, Mapping):
        return dict(assignments)
    parts = [text.partition("=") for text in ([assignments] if isinstance(assignments, str) else assignments)]
    for name, separator, _ in parts:
        if not (name and (separator or name in defaults)):
            expected = "NAME=VALUE, or the name of a set variable" if defaults else "NAME=VALUE"
            raise UsageError(f"{flag} takes {expected}, not {name + separator!r}")
    return {name: value if separator else defaults[name] for name, separator, value in parts}


def _encode_input_list(prefix: str | os.PathLike[str], path: str) -> str:
    return path if decode_input_list(path) else os.fspath(InputList(path, prefix))


def _parse_inputs(inputs: Inputs, resolve_path: Callable[[str], str]) -> tuple[Input, ...]:
    if isinstance(inputs, Mapping):
        inputs = [f"{name}={path}" for name, paths in inputs.items() for path in normalize_paths(paths)]
    return tuple(_parse_input(text, resolve_path) for text in normalize_paths(inputs))


def _parse_input(text: str, resolve_path: Callable[[str], str]) -> Input:
    if not text:
        raise UsageError("an --input is empty")
    name, _, path = text.partition("=")
    if name.isidentifier() and path:
        # A URL cannot be the rest of a directory's name, and its query must not become part of a local path.
        return Input(resolve_path(path if is_url(path) else text), name, resolve_path(path))
    return Input(resolve_path(text))


def _get_job_name(job: str | Job | Pipeline) -> str:
    if isinstance(job, str):
        return Path(job).name
    if isinstance(job, Pipeline):
        origin = getattr(job.operations[job.outputs[0].operation_index][0], "origin")  # noqa: B009
        return os.path.basename(job.outputs[0].path) or str(origin)
    field_names = "map", "map_split", "map_batch", "reduce"
    functions = (getattr(stage, name) for stage in list_stage_jobs(job) for name in field_names)
    names = (getattr(function, "__name__", "") for function in functions)
    return next((name for name in names if name.isidentifier()), "job")
