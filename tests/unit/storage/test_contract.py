"""The contract that every store implements."""

import io
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.store_fixtures import read_files, write_files
from zmr.errors import FatalError, ZmrError
from zmr.storage import get_store
from zmr.storage.base import FileInfo

RANDOM_BYTES = random.Random(0).randbytes(9_000_000)


@pytest.fixture
def store(root):
    return get_store(root)


@pytest.fixture
def staging_directory(store, root):
    store.make_staging_directory(f"{root}/_temporary", parents=True)
    store.make_staging_directory(f"{root}/_temporary/work")
    return f"{root}/_temporary/work"


def stage_data(store, path, staging_directory, data, **options):
    upload = store.stage_file(path, staging_directory, **options)
    upload.write(data)
    return upload.finish_upload()


def test_files_and_directories_are_distinguished(store, root):
    write_files(root, {"a": b"12345", "ab/c": b"", "ab/d/e": b"1"})

    assert sorted((entry.name, entry.file_type, entry.size) for entry in store.list_directory(root)) == [
        ("a", "file", 5),
        ("ab", "directory", 0),
    ]
    assert store.stat_file(f"{root}/a") in store.list_directory(root)
    assert store.get_file_info(f"{root}/ab").file_type == "directory"
    assert store.stat_file(f"{root}/ab") is store.read_file(f"{root}/ab") is None
    assert (
        store.get_file_info(f"{root}/none")
        is store.get_file_info(f"{root}/a/b")
        is store.read_file(f"{root}/none")
        is None
    )
    assert store.list_directory(f"{root}/none") == store.list_directory(f"{root}/a") == []


def test_names_with_special_characters_are_preserved(root):
    files = {name: name.encode() for name in ["a b", "a+b", "100%", "a%2Fb", "day=é/x", "why?", "#1", "a&b=c", "[1]"]}
    write_files(root, files)

    assert read_files(root) == files


@pytest.mark.parametrize("size", [0, 1, len(RANDOM_BYTES)])
def test_staged_file_is_invisible_until_committed(store, root, staging_directory, size):
    path = f"{root}/new/directory/file"
    token = stage_data(store, path, staging_directory, RANDOM_BYTES[:size])
    assert store.is_staged(token)
    assert not store.get_file_info(path)

    store.commit_file(token)
    store.commit_file(token)

    assert not store.is_staged(token)
    assert store.read_file(path) == RANDOM_BYTES[:size]


def test_only_committed_upload_replaces_existing_file(store, root, staging_directory):
    write_files(root, {"file": b"old"})
    committed_token, uncommitted_token = (
        stage_data(store, f"{root}/file", staging_directory, data) for data in (b"winner", b"loser")
    )
    assert store.read_file(f"{root}/file") == b"old"

    store.commit_file(committed_token)
    store.delete_entry(FileInfo(f"{root}/_temporary", file_type="directory"))
    assert not store.is_staged(uncommitted_token)
    store.commit_file(uncommitted_token)

    assert read_files(root) == {"file": b"winner"}


def test_readable_staged_file_can_be_read(store, root, staging_directory):
    token = stage_data(store, f"{root}/file", staging_directory, b"bytes", readable=True)

    with store.open_staged_file(token) as file:
        assert file.read() == b"bytes"


def test_aborted_upload_leaves_no_files(store, root, staging_directory):
    unfinished, finished = (store.stage_file(f"{root}/file", staging_directory, readable=True) for _ in range(2))
    unfinished.write(b"x")
    finished.write(b"x")
    token = finished.finish_upload()

    unfinished.abort_upload()
    finished.abort_upload()

    assert not store.is_staged(token)
    assert read_files(root) == {"_temporary/work/": None}


def test_operations_fail_after_staging_directory_is_deleted(store, root, staging_directory):
    write_files(root, {"file": b"original"})
    store.delete_entry(FileInfo(f"{root}/_temporary", file_type="directory"))

    for operation in [
        lambda: store.write_file(f"{root}/file", b"new", staging_directory),
        lambda: store.delete_if_fenced(f"{root}/file", staging_directory),
        lambda: store.create_exclusive(f"{staging_directory}/file", b""),
        lambda: store.make_staging_directory(f"{staging_directory}/inner"),
    ]:
        with pytest.raises(FileNotFoundError):
            operation()
    assert read_files(root) == {"file": b"original"}


def test_fenced_delete_is_idempotent(store, root, staging_directory):
    write_files(root, {"file": b"x"})

    store.delete_if_fenced(f"{root}/file", staging_directory)
    store.delete_if_fenced(f"{root}/file", staging_directory)

    assert not store.get_file_info(f"{root}/file")


def test_delete_if_empty_keeps_nonempty_directory(store, root, staging_directory):
    store.delete_if_empty(f"{root}/_temporary")
    assert store.has_staging_directory(f"{root}/_temporary")

    store.delete_if_empty(staging_directory)
    store.delete_if_empty(f"{root}/_temporary")

    assert read_files(root) == {}


def test_exactly_one_concurrent_exclusive_create_succeeds(store, staging_directory):
    for round_index in range(3):
        path = f"{staging_directory}/file{round_index}"
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda thread_index: store.create_exclusive(path, bytes([thread_index])), range(6)))

        assert results.count(True) == 1
        assert store.read_file(path) == bytes([results.index(True)])


def test_reads_and_seeks_match_in_memory_stream(store, root):
    write_files(root, {"file": RANDOM_BYTES})
    generator, reference = random.Random(1), io.BytesIO(RANDOM_BYTES)

    with store.open_file(f"{root}/file", store.stat_file(f"{root}/file").version) as file:
        assert file.seek(-3, io.SEEK_END) == reference.seek(-3, io.SEEK_END)
        for _ in range(20):
            size = generator.choice([1, 100, 70_000, 2_500_000])
            assert file.read(size) == reference.read(size)
            assert file.tell() == reference.tell()
            if generator.random() < 0.6:
                offset = generator.randrange(len(RANDOM_BYTES))
                assert file.seek(offset) == reference.seek(offset)


def test_opening_changed_or_deleted_input_raises(store, root):
    write_files(root, {"changed": b"first", "deleted": b"first"})
    planned_files = store.list_directory(root)
    write_files(root, {"changed": b"second"})
    store.delete_entry(FileInfo(f"{root}/deleted"))

    for entry in planned_files:
        with pytest.raises(ZmrError, match=f"{entry.path} has (been )?{entry.name}") as error_info:
            store.open_file(entry.path, entry.version)
        may_be_on_another_host = entry.name == "deleted" and "://" not in root
        assert isinstance(error_info.value, FatalError) != may_be_on_another_host


def test_input_replaced_during_read_never_returns_mixed_versions(store, root):
    write_files(root, {"file": RANDOM_BYTES})
    with store.open_file(f"{root}/file", store.stat_file(f"{root}/file").version) as file:
        first_bytes = file.read(10)
        write_files(root, {"file": RANDOM_BYTES[::-1]})
        try:
            assert first_bytes + file.read() == RANDOM_BYTES
        except FatalError as error:
            assert "has changed" in str(error)


def test_input_truncated_during_read_raises(store, root):
    write_files(root, {"file": RANDOM_BYTES[:100_000]})
    with store.open_file(f"{root}/file", store.stat_file(f"{root}/file").version) as file:
        file.read(10)
        if "://" in root:
            write_files(root, {"file": RANDOM_BYTES[:50_000]})
        else:
            os.truncate(f"{root}/file", 50_000)

        try:
            data = file.read(90_000)
        except FatalError as error:
            assert f"{root}/file" in str(error)
        else:  # SeaweedFS serves the immutable chunks of the planned_files version until it deletes them.
            assert root.startswith("seaweed:") and data == RANDOM_BYTES[10:90_010]


@pytest.mark.parametrize("root", ["s3", "seaweed", "gcs"], indirect=True)
@pytest.mark.services
def test_listing_spans_multiple_pages(store, root):
    names = [f"{index:04}" for index in range(1010)]
    list(store.map_concurrently(lambda name: store._put_file(f"{root}/{name}", io.BytesIO()), names))

    assert sorted(entry.name for entry in store.list_directory(root)) == names
    store.delete_entry(FileInfo(root, file_type="directory"))
    assert store.list_directory(root) == []


def test_remote_upload_reports_sent_bytes(store, root, staging_directory):
    upload = store.stage_file(f"{root}/file", staging_directory)
    upload.write(RANDOM_BYTES)
    initial_sent_bytes = upload.sent_bytes

    upload.finish_upload()

    assert initial_sent_bytes == 0 and (upload.sent_bytes >= len(RANDOM_BYTES) or "://" not in root)
