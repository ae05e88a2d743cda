"""The work directory: storage for the results of actions and for persisted datasets, which have no output directory."""

import atexit
import contextlib
import itertools
import os
import queue
import threading
import weakref

from zmr.client.shared_directory import RENEWAL_INTERVAL_SECONDS, SharedDirectory
from zmr.config import ClusterOptions
from zmr.errors import UsageError, ZmrError
from zmr.storage import get_store
from zmr.storage.base import FileInfo
from zmr.worker.scratch import ScratchDirectory


class WorkPath:
    """A unique `path` in a work directory. Its content is deleted in the background when this object is collected."""

    def __init__(self, directory: WorkDirectory, path: str) -> None:
        self.directory, self.path = directory, path
        self._finalizer = weakref.finalize(self, directory.schedule_deletion, path)
        self._finalizer.atexit = False

    def __repr__(self) -> str:
        return f"<WorkPath {self.path}>"

    @property
    def is_deleted(self) -> bool:
        """Whether `delete` was called or the work directory was closed."""
        return not self._finalizer.alive or self.directory.is_closed

    def delete(self) -> None:
        """Delete the content of `path` now."""
        if self._finalizer.detach():
            self.directory.delete_path(self.path)


class WorkDirectory:
    """One client's directory, which is created on first use and deleted by `close` or at exit.

    It is in `options.work_directory`, or else in the scratch directory. Only the process that created it deletes files.
    """

    def __init__(self, options: ClusterOptions) -> None:
        self._options = options
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._path_numbers = itertools.count()
        self._work_paths: weakref.WeakSet[WorkPath] = weakref.WeakSet()
        # `SimpleQueue.put` is reentrant, so a finalizer may call it while this thread holds any lock.
        self._pending_deletions: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._maintain_directory, name="zmr-work-directory", daemon=True)
        self._storage: SharedDirectory | ScratchDirectory | None = None
        self._path = ""
        self.is_closed = False
        self.is_shared = bool(options.work_directory)
        """Whether the user chose the location, which workers on other machines may then be able to read."""

    @property
    def is_in_use(self) -> bool:
        """Whether any of its paths is still referenced and not deleted."""
        with self._lock:
            return any(not work_path.is_deleted for work_path in self._work_paths)

    def create_path(self) -> WorkPath:
        """Return a path that does not exist yet, for the output of a job."""
        if os.getpid() != self._pid:
            raise UsageError("a Cluster cannot be used in a forked process. Create a new one in that process")
        with self._lock:
            if self.is_closed:
                raise ZmrError("this cluster is closed")
            if not self._storage:
                self._create_directory()
            work_path = WorkPath(self, f"{self._path}/result-{next(self._path_numbers)}")
            self._work_paths.add(work_path)
        return work_path

    def schedule_deletion(self, path: str) -> None:
        """Delete `path` in the background. This never blocks."""
        self._pending_deletions.put(path)

    def delete_path(self, path: str) -> None:
        """Delete `path`. If the store fails, `close` deletes it later."""
        if os.getpid() == self._pid and not self.is_closed:
            with contextlib.suppress(OSError, ZmrError):
                get_store(path).delete_entry(FileInfo(path, file_type="directory"))

    def close(self) -> None:
        """Delete the directory with all its paths."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.is_closed = True
            storage, self._storage = self._storage, None
        if storage:
            atexit.unregister(self.close)
            self._pending_deletions.put(None)
            self._thread.join()
            storage.close()

    def _create_directory(self) -> None:
        if self.is_shared:
            self._storage = SharedDirectory(os.fspath(self._options.work_directory))
            self._path = self._storage.path
        elif self._options.master:
            raise UsageError(
                f"an action on the cluster at {self._options.master} needs a directory for its result: set "
                "work_directory= or ZMR_WORK_DIRECTORY to a directory or URL that you and all workers can write to"
            )
        else:
            # Like a worker's directory, it is private, and the next worker in this scratch removes it after a crash.
            self._storage = ScratchDirectory(self._options.scratch)
            self._path = str(self._storage.worker_directory)
        self._thread.start()
        atexit.register(self.close)

    def _maintain_directory(self) -> None:
        storage = self._storage
        while not self.is_closed:
            if isinstance(storage, SharedDirectory):
                storage.run_maintenance()
            with contextlib.suppress(queue.Empty):
                if path := self._pending_deletions.get(timeout=RENEWAL_INTERVAL_SECONDS):
                    self.delete_path(path)
