"""The format and options of a part file, as recorded in `_SUCCESS` by the job that wrote it."""

from functools import lru_cache
from typing import Any

import msgspec

from zmr.formats.archives.paths import is_member_path
from zmr.storage import get_store
from zmr.storage.job_output import SUCCESS_FILE


class OutputMetadata(msgspec.Struct, frozen=True):
    """The fields of `_SUCCESS` that readers use."""

    format: str = ""
    format_options: dict[str, Any] = {}


def read_output_metadata(path: str) -> OutputMetadata:
    """Return the metadata of the file at `path`, which is empty unless the file is a part of a zmr job's output."""
    directory, _, file_name = path.rpartition("/")
    while file_name.startswith("part-") and not is_member_path(path):
        try:
            file_info = get_store(path).stat_file(f"{directory}/{SUCCESS_FILE}")
        except PermissionError:  # Also the response to a missing name, if the user may not list the directory.
            break
        if file_info:
            return _read_success_file(file_info.path, file_info.version) if file_info.size else OutputMetadata()
        directory, _, directory_name = directory.rpartition("/")
        if "=" not in directory_name:
            break
    return OutputMetadata()


@lru_cache(maxsize=16)
def _read_success_file(path: str, version: str) -> OutputMetadata:
    with get_store(path).open_file(path, version) as stream:
        try:
            return msgspec.json.decode(stream.read(), type=OutputMetadata)
        except msgspec.DecodeError:  # Another engine wrote the file.
            return OutputMetadata()
