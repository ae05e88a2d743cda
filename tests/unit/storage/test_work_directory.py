"""A work directory on each store."""

from tests.support.store_fixtures import read_files, write_files
from zmr.client.shared_directory import SharedDirectory
from zmr.client.work_directory import WorkDirectory
from zmr.config import ClusterOptions
from zmr.storage import get_store


def test_paths_and_abandoned_directories_are_deleted(root):
    crashed_client = SharedDirectory(root)
    crashed_client._liveness_marker.close()
    directory = WorkDirectory(ClusterOptions(work_directory=root))
    work_paths = [directory.create_path() for _ in range(11)]
    for work_path in work_paths[1], work_paths[10]:  # The first name is a prefix of the second.
        write_files(work_path.path, {"day=1/part": b"data"})

    work_paths[1].delete()
    assert not get_store(root).get_file_info(work_paths[1].path)
    assert read_files(work_paths[10].path) == {"day=1/part": b"data"}

    directory.close()
    assert get_store(root).list_directory(root) == []
