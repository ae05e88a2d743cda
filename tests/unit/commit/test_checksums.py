"""Files that a job wrote are verified before another job, run or stage uses them."""

import os
from pathlib import Path

import pytest

import zmr
from tests.support.commit_driver import JobDriver
from zmr.commit.checkpoints import Manifest
from zmr.errors import FatalError, ZmrError
from zmr.formats.jsonl.reader import Jsonl
from zmr.storage.local import LocalStore

COPY_JOB = zmr.Job(read="jsonl", reducers=0)
RECORDS = [{"day": 1, "amount": amount} for amount in range(2000)]


def corrupt_file(path, old_bytes, new_bytes):
    """Replace the last occurrence of `old_bytes`, and keep the file's size and modification time."""
    file_stat = path.stat()
    prefix, match, suffix = path.read_bytes().rpartition(old_bytes)
    assert match and len(old_bytes) == len(new_bytes)
    path.write_bytes(prefix + new_bytes + suffix)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


@pytest.fixture
def run_first_job(tmp_path, embedded_cluster):
    (tmp_path / "in").write_text("".join(f"{record['amount']}\n" for record in RECORDS))
    job = zmr.Job(map=lambda line: [{"day": 1, "amount": int(line)}], reducers=0, write=Jsonl(by="day"))
    return lambda **options: embedded_cluster.run(job, input=tmp_path / "in", output=tmp_path / "first", **options)


@pytest.fixture
def part_path(tmp_path, run_first_job):
    return tmp_path / "first" / run_first_job().files[0].name


@pytest.fixture
def constant_change_time(monkeypatch):
    """Patch `LocalStore` to report a constant `change_time`, as in silent corruption. Affects only sequential runs."""
    get_file_info = LocalStore.get_file_info

    def get_info_with_constant_time(store, path):
        info = get_file_info(store, path)
        return info and info._replace(change_time=1)

    monkeypatch.setattr(LocalStore, "get_file_info", get_info_with_constant_time)


def test_resume_rejects_committed_output_with_changed_byte(tmp_path, run_first_job, part_path):
    corrupt_file(part_path, b"1999", b"1990")

    with pytest.raises(ZmrError, match=r"part-00000.*checksum"):
        run_first_job(resume=True)
    run_first_job(resume=True, overwrite=True)
    assert list(zmr.read(tmp_path / "first")) == RECORDS


@pytest.mark.parametrize(
    "path", ["first", "fir*", "first/*/part-*", "first/day=1", "first/day=1/part-00000.jsonl", "link"]
)
def test_next_job_rejects_part_with_changed_byte(tmp_path, embedded_cluster, part_path, path):
    (tmp_path / "link").symlink_to(part_path)
    corrupt_file(part_path, b"1999", b"1990")

    with pytest.raises(ZmrError, match="checksum"):
        embedded_cluster.run(COPY_JOB, input=tmp_path / path, output=tmp_path / "second", split_size="10KB")


@pytest.mark.parametrize("options", [{}, {"skip_bad_records": 5}])
def test_corruption_is_not_reported_as_bad_record(tmp_path, embedded_cluster, part_path, options):
    corrupt_file(part_path, b"1999", b"19x9")

    with pytest.raises(ZmrError, match="checksum"):
        embedded_cluster.run(
            COPY_JOB, input=tmp_path / "first", output=tmp_path / "second", split_size="10KB", **options
        )


def test_resumed_job_verifies_part_whose_first_split_is_reused(tmp_path, part_path, constant_change_time):
    (tmp_path / "fail").touch()

    def copy_record(record):
        assert record["amount"] < 1900 or not (tmp_path / "fail").exists()
        yield record

    job = zmr.Job(read="jsonl", map=copy_record, reducers=0)
    options = {"input": tmp_path / "first", "output": tmp_path / "second", "split_size": "10KB", "sequential": True}
    with pytest.raises(ZmrError, match="AssertionError"):
        zmr.run(job, **options)
    (tmp_path / "fail").unlink()
    corrupt_file(part_path, b"1999", b"1990")

    with pytest.raises(ZmrError, match="checksum"):
        zmr.run(job, resume=True, **options)


def test_splits_of_corrupt_part_are_not_reused_after_it_is_restored(tmp_path, part_path, constant_change_time):
    options = {"input": tmp_path / "first", "output": tmp_path / "second", "split_size": "10KB", "sequential": True}
    corrupt_file(part_path, b"1999", b"1990")
    with pytest.raises(ZmrError, match="checksum"):
        zmr.run(COPY_JOB, **options)
    corrupt_file(part_path, b"1990", b"1999")

    with pytest.raises(ZmrError, match=r"part-00000.*overwrite=True"):
        zmr.run(COPY_JOB, resume=True, **options)
    zmr.run(COPY_JOB, resume=True, overwrite=True, **options)
    assert list(zmr.read(tmp_path / "second")) == RECORDS


def test_corrupt_staged_part_is_not_reused(local_paths):
    first_job = JobDriver(*local_paths, reducers=2).run_stage().abort_job(keep_checkpoints=True)
    corrupt_file(Path(first_job.get_first_staged_path()), b"job", b"jab")

    assert JobDriver(*local_paths, reducers=2, resume=True).plan_stage().recovered_outputs.keys() == {1}


@pytest.mark.parametrize("is_renamed", [False, True])
def test_interrupted_commit_is_not_completed_with_corrupt_part(local_paths, is_renamed):
    first_job = JobDriver(*local_paths).run_stage()
    (staged,) = first_job.completed_stages[0].files
    first_job.checkpoints.save_manifest(Manifest(first_job.completed_stages, [staged], {}))
    corrupt_file(Path(first_job.get_first_staged_path()), b"job", b"jab")
    if is_renamed:
        first_job.leases.record_written_names({staged.file.name}, first_job.checkpoints.get_staging_directory(0))
        first_job.checkpoints.store.commit_file(staged.token)
    first_job.abort_job(keep_checkpoints=True)
    resumed = JobDriver(*local_paths, resume=True)
    resumed.plan_stage()

    with pytest.raises(FatalError, match=r"part-00000.*checksum"):
        resumed.commit_job()


def test_corrupt_intermediate_file_is_not_skipped_as_bad_record_and_resume_rewrites_it(tmp_path, embedded_cluster):
    (tmp_path / "in").write_text("value\n")

    def copy_record(record):
        if not (tmp_path / "corrupted").exists():
            (tmp_path / "corrupted").touch()
            corrupt_file(next(tmp_path.glob("out/_temporary/run-*/stage-0/*part-*")), b"value", b"vague")
            os._exit(1)
        yield record

    job = zmr.Job(reducers=0).then(map=copy_record, reducers=0)
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "skip_bad_records": 5}
    with pytest.raises(ZmrError, match="checksum"):
        embedded_cluster.run(job, **options)

    embedded_cluster.run(job, resume=True, **options)

    assert list(zmr.read(tmp_path / "out")) == ["value"]
