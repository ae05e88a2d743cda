"""The local store, on a simulation of an NFS client's cache of missing names."""

import builtins
import errno
import os

import pytest

from tests.support.commit_driver import JobDriver
from zmr.commit.lease import LeaseManager
from zmr.storage import get_store


@pytest.fixture
def cached_missing_paths(monkeypatch):
    """Return a set of paths that seem to be missing, with all below them, until their directory is opened."""
    paths = set()

    def patch_function(module, name):
        function = getattr(module, name)

        def look_up_path(path, *arguments, **options):
            if isinstance(path, str) and any(f"{path}/".startswith(f"{missing}/") for missing in paths):
                raise FileNotFoundError(errno.ENOENT, "cached as missing", path)
            if function is open_descriptor:
                paths.difference_update([missing for missing in paths if os.path.dirname(missing) == path])
            return function(path, *arguments, **options)

        monkeypatch.setattr(module, name, look_up_path)

    open_descriptor = os.open
    for name in ("stat", "lstat", "listdir", "open"):
        patch_function(os, name)
    patch_function(builtins, "open")
    monkeypatch.setattr(os.path, "isdir", _is_directory)
    return paths


def _is_directory(path):
    try:
        os.stat(f"{path}/.")
    except OSError:
        return False
    return True


@pytest.mark.parametrize("cached_name", ["a", "a/b", "a/b/file"])
def test_new_file_is_visible_despite_cached_missing_name(tmp_path, cached_missing_paths, cached_name):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/file").write_bytes(b"x")
    store, path = get_store(str(tmp_path)), f"{tmp_path}/a/b/file"

    for operation in (
        store.stat_file,
        store.read_file,
        lambda path: store.has_staging_directory(os.path.dirname(path)),
    ):
        cached_missing_paths.add(f"{tmp_path}/{cached_name}")
        assert operation(path)


@pytest.mark.parametrize("cached_name", ["out", "out/_temporary", "out/_temporary/lease"])
def test_worker_finds_lease_that_another_host_just_created(tmp_path, cached_missing_paths, cached_name):
    (tmp_path / "in").write_text("x")
    driver = JobDriver(f"{tmp_path}/in", f"{tmp_path}/out")
    driver.plan_stage()
    cached_missing_paths.add(f"{tmp_path}/{cached_name}")
    leases = LeaseManager(driver.spec)

    assert leases.lease.spec.id == driver.spec.id
    leases.close()
