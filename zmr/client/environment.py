"""The environment variables that a script has changed, which its tasks would not inherit."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from zmr.protocol.client_messages import SubmitJob

_ENVIRONMENT_AT_IMPORT = dict(os.environb)
_RESERVED_NAMES = (b"PYTHONHASHSEED", b"TMPDIR")


def add_environment_changes(submission: SubmitJob, cluster_environment: Mapping[bytes, bytes] | None) -> SubmitJob:
    """Return `submission` with the variables that this process has set or deleted.

    `cluster_environment` is the environment that an embedded cluster started with. It is None for a remote cluster,
    which receives only the variables that the job's code names, so that unrelated credentials are not sent.
    """
    baseline = _read_initial_environment() if cluster_environment is None else cluster_environment
    names = {name for name in (*baseline, *os.environb) if baseline.get(name) != os.environb.get(name)}
    names -= {*_RESERVED_NAMES, *map(os.fsencode, submission.spec.env)}
    if cluster_environment is None:
        names = {name for name in names if name == b"TZ" or name in submission.code}
    changes = {name: os.environb.get(name) for name in sorted(names)}
    return msgspec.structs.replace(submission, spec=msgspec.structs.replace(submission.spec, env_changes=changes))


def _read_initial_environment() -> dict[bytes, bytes]:
    try:
        entries = [entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")]
    except OSError:  # Only Linux has this file.
        return _ENVIRONMENT_AT_IMPORT
    return {name: value for name, _, value in entries if name}
