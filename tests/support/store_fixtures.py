"""Fixtures for a new directory on each store, and functions that write and read its files."""

import secrets

import pytest

from tests.support import gcs_server, storage_servers, webhdfs
from zmr.storage import get_store
from zmr.storage.base import FileInfo

REMOTE_STORES = [
    "hdfs",
    "gcs",
    *(pytest.param(name, marks=pytest.mark.services) for name in ("s3", "seaweed", "azure")),
]
STORES = ["local", *REMOTE_STORES]


@pytest.fixture
def local_root(tmp_path):
    return str(tmp_path)


@pytest.fixture
def hdfs():
    with webhdfs.serve_webhdfs() as (url, state):
        state.url = url
        yield state


@pytest.fixture
def hdfs_root(hdfs):
    return f"{hdfs.url}/data"


@pytest.fixture(scope="package")
def s3_client(tmp_path_factory):
    import boto3

    with (
        storage_servers.run_minio(tmp_path_factory.mktemp("minio")) as endpoint,
        storage_servers.build_s3_environment(endpoint),
    ):
        yield boto3.Session().client("s3")


@pytest.fixture
def s3_root(s3_client):
    bucket = f"bucket-{secrets.token_hex(4)}"
    s3_client.create_bucket(Bucket=bucket)
    return f"s3://{bucket}/data"


@pytest.fixture(scope="package")
def seaweed(tmp_path_factory):
    with storage_servers.run_seaweed(tmp_path_factory.mktemp("seaweed")) as cluster:
        yield cluster


@pytest.fixture
def seaweed_root(seaweed):
    return f"{seaweed.url}/data-{secrets.token_hex(4)}"


@pytest.fixture
def gcs():
    with gcs_server.serve_gcs() as server:
        yield server


@pytest.fixture
def gcs_root(gcs):
    return f"gs://bucket-{secrets.token_hex(4)}/data"


@pytest.fixture(scope="package")
def create_azure_container(tmp_path_factory):
    with storage_servers.run_azurite(tmp_path_factory.mktemp("azurite")) as create_container:
        yield create_container


@pytest.fixture
def azure_root(create_azure_container):
    container = f"container-{secrets.token_hex(4)}"
    assert create_azure_container(container)
    return f"az://{container}/data"


@pytest.fixture(params=STORES)
def root(request):
    return request.getfixturevalue(f"{request.param}_root")


def write_files(directory, files):
    """Create or replace files in `directory`. `files` maps relative names to content."""
    store, staging_directory = get_store(directory), f"{directory}/.staging"
    store.make_staging_directory(staging_directory, parents=True)
    list(
        store.map_concurrently(
            lambda name: store.write_file(f"{directory}/{name}", files[name], staging_directory), files
        )
    )
    store.delete_entry(FileInfo(staging_directory, file_type="directory"))


def read_files(directory):
    """Return the content of each file by relative name. An empty subdirectory maps to None."""
    store, files = get_store(directory), {}
    for entry in store.list_directory(directory):
        if entry.file_type == "directory":
            nested_files = read_files(entry.path) or {"": None}
            files |= {f"{entry.name}/{name}": data for name, data in nested_files.items()}
        else:
            files[entry.name] = store.read_file(entry.path)
    return files
