"""Each member of a zip or tar archive is read as a file."""

import gzip
import io
import os
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_records, read_records_and_errors, save_file
from zmr.errors import FatalError
from zmr.formats import streams
from zmr.formats.archives import entries, members

TAR_MODES = {"tar": "w", "tar.gz": "w:gz", "TGZ": "w:gz", "tar.bz2": "w:bz2", "txz": "w:xz", "tar.zst": "w:zst"}


def create_archive(extension, contents, compression=zipfile.ZIP_DEFLATED):
    """Return an archive of `contents`, which maps a name to bytes or to the attributes of a `TarInfo`."""
    buffer = io.BytesIO()
    if extension == "zip":
        with zipfile.ZipFile(buffer, "w", compression) as archive:
            for name, data in contents.items():
                archive.writestr(name, data)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode=TAR_MODES[extension]) as archive:
        for name, data in contents.items():
            info = tarfile.TarInfo(name)
            for attribute, value in (data if isinstance(data, dict) else {"size": len(data)}).items():
                setattr(info, attribute, value)
            archive.addfile(info, None if isinstance(data, dict) else io.BytesIO(data))
    return buffer.getvalue()


def save_archive(tmp_path, extension, contents):
    return save_file(tmp_path, create_archive(extension, contents), f"input.{extension}")


@pytest.fixture(params=["buffered", "streamed"])
def member_mode(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(members, "MAX_BUFFERED_MEMBER_BYTES", 0)


@pytest.mark.parametrize("extension", ["zip", *TAR_MODES])
def test_each_visible_member_is_read_as_a_file(tmp_path, member_mode, extension):
    contents = {"./a.csv": b"n,m\n1,x", "__MACOSX/._a.csv": b"\0\5", "d/.DS_Store": b"\0", "d/_SUCCESS": b"{}"}
    contents |= {"d/b.csv.gz": gzip.compress(b"m;n\ny;2\n"), "empty.csv": b""}
    contents["inner.zip"] = create_archive("zip", {"c.tar": create_archive("tar", {"c.csv": b"n,m\n3,z\n"})})
    expected = [{"n": "1", "m": "x"}, {"n": "2", "m": "y"}, {"n": "3", "m": "z"}]
    assert read_records("csv", save_archive(tmp_path, extension, contents), 10) == expected


@pytest.mark.parametrize("extension", ["zip", "tar.gz"])
def test_parquet_members_are_read_with_their_partition_columns(tmp_path, member_mode, extension):
    values = [os.urandom(20) for _ in range(5000)]
    pq.write_table(pa.table({"a": values}), buffer := io.BytesIO(), row_group_size=1000)
    path = save_archive(tmp_path, extension, {f"day={day}/part-0.parquet": buffer.getvalue() for day in "12"})
    assert read_records("parquet", path, 100) == [{"a": value, "day": day} for day in "12" for value in values]


@pytest.mark.parametrize("extension", ["zip", "tar.gz"])
def test_errors_name_the_member_and_line(tmp_path, member_mode, extension):
    path = save_archive(tmp_path, extension, {f"{index}.jsonl": b"1\n" * index + b"x\n" for index in range(4)})
    _, messages = read_records_and_errors("jsonl", path)
    assert [text.split(": ")[0] for text in messages] == [
        f"{path}!/{index}.jsonl, line {index + 1}" for index in range(4)
    ]


def test_job_gets_the_position_of_a_member(embedded_cluster, tmp_path):
    path = save_archive(tmp_path, "zip", {"d/a.txt": b"x\ny\n"})
    job = zmr.Job(map=lambda line: [[*zmr.position(), line]], reducers=0, write="jsonl")
    embedded_cluster.run(job, input=path, output=tmp_path / "output")
    assert list(zmr.read(tmp_path / "output")) == [[f"{path}!/d/a.txt", 0, "x"], [f"{path}!/d/a.txt", 2, "y"]]


def test_report_warns_about_members_that_an_underscore_hides(embedded_cluster, tmp_path):
    names = ["a.txt", "_b.txt", "d/_c/d.txt", "__MACOSX/._a.txt", "d/_SUCCESS", ".git/_x"]
    path = save_archive(tmp_path, "zip", dict.fromkeys(names, b"x\n"))
    report = embedded_cluster.run(zmr.Job(map=lambda line: [line], reducers=0), input=path, output=tmp_path / "output")
    assert (report.counters["zmr.input_records"], report.counters["zmr.skipped_members"]) == (1, 2)
    assert any("archive members" in hint for hint in report.hints)


def test_member_names_are_never_passed_to_a_store(tmp_path, monkeypatch):
    link = {"type": tarfile.SYMTYPE, "linkname": str(save_file(tmp_path, "outside\n"))}
    contents = {"../part-00000": "\ufeffa\n".encode(), "/part-00001": "\ufeffb\n".encode(), "link": link}
    path = save_archive(tmp_path, "tar", contents)
    monkeypatch.setattr("zmr.formats.output_metadata.get_store", None)
    assert read_records("lines", path) == ["a", "b"]
    assert sorted(child.name for child in tmp_path.iterdir()) == ["input", "input.tar"]


def test_reader_can_get_the_archive_itself(tmp_path, member_mode):
    class NameReader:
        def read(self, stream):
            yield stream.name

    path, reader = save_archive(tmp_path, "zip", {"a": b"x"}), NameReader()
    assert read_records("files", path) == [zmr.File(f"{path}!/a", b"x")]
    assert read_records(zmr.Files(decompress=False), path) == [zmr.File(str(path), path.read_bytes())]
    assert read_records(reader, path) == [f"{path}!/a"]
    reader.unpacks_archives = False
    assert read_records(reader, path) == [str(path)]


def test_concatenated_tar_archives_are_read(tmp_path):
    content = create_archive("tar", {"a": b"1\n"}) + create_archive("tar", {"b": b"2\n"})
    assert read_records("lines", save_file(tmp_path, content, "input.tar")) == ["1", "2"]


@pytest.mark.parametrize("extension", ["zip", "tar", "tar.gz"])
def test_truncated_archive_is_refused(tmp_path, member_mode, extension):
    content = create_archive(extension, {"a": b"1\n" * 300, "b": b"2\n"})
    lengths = range(0, 3072, 128) if extension == "tar" else range(0, len(content), 7)
    for length in lengths:
        with pytest.raises(FatalError, match="truncated"):
            read_records("lines", save_file(tmp_path, content[:length], f"input.{extension}"))


def test_corrupt_member_or_header_is_refused(tmp_path, member_mode):
    content = create_archive("zip", {"a.txt": b"hello\n"}, zipfile.ZIP_STORED).replace(b"hello", b"jello")
    with pytest.raises(FatalError, match=r"zip!/a\.txt is truncated, corrupt"):
        read_records("lines", save_file(tmp_path, content, "input.zip"))
    content = create_archive("tar", {"first": b"1\n", "second": b"2\n"}).replace(b"second", b"sekond")
    with pytest.raises(FatalError, match="at byte 1,024"):
        read_records("lines", save_file(tmp_path, content, "input.tar"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": b"1", "b": {"type": tarfile.LNKTYPE, "linkname": "a"}}, "hard link"),
        ({"_a.txt": b"1"}, "only hidden members"),
        ({"t/_delta_log/0.json": b"{}"}, "transaction log _delta_log"),
    ],
)
def test_archive_that_would_lose_or_repeat_records_is_refused(tmp_path, contents, message):
    with pytest.raises(FatalError, match=message):
        read_records("lines", save_archive(tmp_path, "tar", contents))


def test_encrypted_member_is_refused(tmp_path):
    content = bytearray(create_archive("zip", {"a": b"1"}))
    content[content.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(FatalError, match="encrypted"):
        read_records("lines", save_file(tmp_path, bytes(content), "input.zip"))


@pytest.mark.parametrize("extension", ["zip", "tar.gz"])
def test_limits_include_nested_content(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(entries, "MAX_MEMBER_COUNT", 5)
    monkeypatch.setattr(entries, "MIN_EXPANSION_LIMIT_BYTES", 100_000)
    monkeypatch.setattr(entries, "MAX_EXPANSION_RATIO", 2)
    nested_content = b""
    for depth in range(members.MAX_NESTING_DEPTH):
        nested_content = create_archive("zip", {"a.zip": nested_content} if depth else {})
    for contents, message in [
        (dict.fromkeys("abcdef", b""), "limit of 5 members"),
        ({"a.zip": create_archive("zip", dict.fromkeys("abcde", b""))}, "limit of 5 members"),
        ({"a": b"\n" * 100_001}, "expands beyond"),
        ({"a.gz": gzip.compress(b"\n" * 100_001)}, "expands beyond"),
        ({"a.zip": nested_content}, "nested archives"),
    ]:
        with pytest.raises(FatalError, match=message):
            read_records("lines", save_archive(tmp_path, extension, contents))


@pytest.mark.parametrize("extension", ["zip", "tar.gz"])
def test_storage_error_stays_retryable(tmp_path, monkeypatch, extension):
    class FailingFile(io.BytesIO):
        def readinto(self, buffer):
            raise ConnectionResetError

    path = save_archive(tmp_path, extension, {"a": b"1"})
    monkeypatch.setattr(streams, "_open_file", lambda _: FailingFile())
    with pytest.raises(ConnectionResetError):
        read_records("lines", path)
