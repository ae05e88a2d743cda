"""Tracks which datasets are persisted, and where.

A dataset refers to the nearest `Persistence` on each path to its sources, and that refers to the next ones only until
its records are stored. In a loop, the files of earlier rounds are therefore deleted as soon as a round is stored.
"""

from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakValueDictionary

from zmr.client.work_directory import WorkPath
from zmr.graph.operators import PersistedSource
from zmr.graph.pipeline import Node, Read


@dataclass(frozen=True)
class StoredRecords:
    """The records that a job has written to the work directory. They are deleted with this object."""

    work_path: WorkPath
    read: Read

    @property
    def source(self) -> PersistedSource:
        """The files."""
        assert isinstance(self.read.source, PersistedSource)
        return self.read.source

    @property
    def record_count(self) -> int:
        """The number of records."""
        return sum(file.contents.record_count for file in self.source.files)

    @property
    def size_bytes(self) -> int:
        """The total size of the files."""
        return sum(file.size_bytes for file in self.source.files)


class Persistence:
    """The request to keep the records of `node`, which reads the persisted datasets `upstream`."""

    def __init__(self, node: Node, upstream: Collection[Persistence]) -> None:
        self.upstream = upstream
        self.stored: StoredRecords | None = None
        self._node = node
        _persistence_by_node[node] = self

    def store_records(self, stored: StoredRecords) -> None:
        """Make later actions read `stored`."""
        self.stored, self.upstream = stored, ()

    def discard_records(self) -> None:
        """Withdraw the request. The files are deleted unless an action or an iterator is reading them."""
        _persistence_by_node.pop(self._node, None)
        self.stored = None


_persistence_by_node: WeakValueDictionary[Node, Persistence] = WeakValueDictionary()


def find_persistence(node: Node) -> Persistence | None:
    """Return the request to keep the records of `node`, if there is one."""
    return _persistence_by_node.get(node)
