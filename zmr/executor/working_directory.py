"""The working directory of user code. Each process has a separate one, so that the files of tasks cannot collide."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from zmr.logs import escape_unprintable, print_to_stderr


class WorkingDirectory:
    """A new subdirectory of the job directory, with a link to each `--file`. Constructing it changes into it."""

    def __init__(self, job_directory: str) -> None:
        self._path = Path(tempfile.mkdtemp(prefix="work-", dir=job_directory))
        for source_path in Path(job_directory, "files").iterdir():
            (self._path / source_path.name).symlink_to(source_path)
        self._initial_names = set(os.listdir(self._path))
        self._has_warned = False
        os.chdir(self._path)

    def warn_about_new_files(self) -> None:
        """Warn once if a task created a file, since the user may expect a relative path to outlive the job."""
        with suppress(OSError, ValueError):  # User code may have removed the directory, or closed stderr.
            if not self._has_warned and (new_names := set(os.listdir(self._path)) - self._initial_names):
                self._has_warned = True
                name = escape_unprintable(min(new_names))
                print_to_stderr(f"zmr: a task wrote {name} to its working directory, which is deleted with the job")
