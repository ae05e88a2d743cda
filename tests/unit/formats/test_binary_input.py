"""Compressed and binary files are decoded or rejected. Their framing bytes never become records."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
import zlib
from compression import zstd

import brotli
import lz4.frame
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, save_file
from zmr.errors import FatalError

LINES = [f"line {index}" for index in range(40)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
HADOOP_CODECS = [("snappy", "part-00000.snappy"), ("lz4_raw", "part-00000.lz4")]


def create_hadoop_block(codec, *chunks):
    compressed_chunks = [pa.compress(chunk, codec, asbytes=True) for chunk in chunks]
    framed_chunks = [len(chunk).to_bytes(4) + chunk for chunk in compressed_chunks]
    return sum(map(len, chunks)).to_bytes(4) + b"".join(framed_chunks)


def serialize_table(write_table):
    write_table(pa.table({"a": ["b"]}), buffer := io.BytesIO())
    return buffer.getvalue()


def test_job_reads_the_lines_of_a_hadoop_snappy_file(embedded_cluster, tmp_path):
    path = save_file(tmp_path, create_hadoop_block("snappy", b"a\t1\nb\t2\n"), "part-00000.snappy")
    embedded_cluster.run(zmr.Job(reducers=0), input=path, output=tmp_path / "output")
    assert list(zmr.read(tmp_path / "output")) == ["a\t1", "b\t2"]


@pytest.mark.parametrize(("codec", "name"), HADOOP_CODECS)
def test_hadoop_blocks_with_several_chunks_are_read(tmp_path, codec, name):
    blocks = [[TEXT[:3], TEXT[3:200]], [], [TEXT[200:]], [TEXT * 1000]]
    path = save_file(tmp_path, b"".join(create_hadoop_block(codec, *chunks) for chunks in blocks), name)

    assert read_records("lines", path, split_size=10) == LINES * 1001
    assert [row["line"] for row in read_batches("lines", path)] == LINES * 1001


@pytest.mark.parametrize(("codec", "name"), HADOOP_CODECS)
def test_empty_hadoop_file_has_no_records(tmp_path, codec, name):
    for content in (bytes(4), bytes(4) + b"\0\0\0\1\0"):
        assert read_records("lines", save_file(tmp_path, content, name)) == []


@pytest.mark.parametrize(("codec", "name"), HADOOP_CODECS)
def test_truncated_or_corrupt_hadoop_block_is_an_error(tmp_path, codec, name):
    block = create_hadoop_block(codec, TEXT[:30], TEXT[30:60])
    truncated = [block + block[:length] for length in range(1, len(block))]
    for content in [*truncated, (59).to_bytes(4) + block[4:], block[:9] + b"\xff" * (len(block) - 9), TEXT]:
        with pytest.raises(FatalError, match=name):
            read_records("lines", save_file(tmp_path, content, name))


@pytest.mark.parametrize(("name", "compress"), [("a.deflate", zlib.compress), ("a.bgz", gzip.compress)])
def test_each_member_is_read_and_truncation_is_an_error(tmp_path, name, compress):
    member = compress(TEXT)
    path = save_file(tmp_path, member + compress(b"") + compress(TEXT * 1000) + member, name)
    assert read_records("lines", path) == LINES * 1002
    for length in range(1, len(member)):
        with pytest.raises(FatalError, match=name):
            read_records("lines", save_file(tmp_path, member + member[:length], name))


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a", bz2.compress(TEXT), "bzip2"),
        ("a", lzma.compress(TEXT), "xz"),
        ("a", lz4.frame.compress(TEXT), "LZ4"),
        ("a", zlib.compress(TEXT), "zlib"),
        ("a", create_hadoop_block("snappy", b"a\n"), "Hadoop"),
        ("a.lzo_deflate", b"\0\0\0\2\0\0\0\6\x13a\n\x11\0\0", "Hadoop"),
        ("a.lzo", b"\x89LZO\0\r\n\x1a\n\x10\x40", "LZO"),
        ("a.sz", b"\xff\x06\0\0sNaPpY\x01\x06\0\0abcda\n", "Snappy"),
        ("a.br", brotli.compress(TEXT), "Brotli"),
        ("a.br", brotli.compress(b"a\n"), "Brotli"),
        ("a.Z", b"\x1f\x9d\x90a\x14\0", "compress"),
        ("a", b"SEQ\x06\x19org.apache.hadoop.io.Text", "SequenceFile"),
        ("a", b'Obj\x01\x02\x16avro.schema\x10"string"\0', "Avro"),
        ("a", serialize_table(pa.orc.write_table), "ORC"),
        ("a", serialize_table(pa.feather.write_feather), "Arrow"),
        ("a", pickle.dumps(LINES), "pickle"),
        ("a", "a\nb\n".encode("utf-32-be"), "UTF-32"),
        ("a", "a\nb\n".encode("utf-32-le"), "UTF-32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_file_is_rejected_with_the_name_of_its_format(tmp_path, name, content, format_name):
    for reader in ("lines", zmr.Lines(encoding="latin-1"), "jsonl", "csv"):
        with pytest.raises(FatalError, match=f"but .*{format_name}"):
            read_records(reader, save_file(tmp_path, content, name))


@pytest.mark.parametrize("line", ["ORCID,name", "ORC", "SEQ\x01a\x02b", "Obj\x01a", "x\x01a\x02b", "x^2", "BZh9"])
def test_text_that_resembles_a_signature_is_read(tmp_path, line):
    assert read_records("lines", save_file(tmp_path, f"{line}\n", "example.com.br")) == [line]


@pytest.mark.parametrize("extension", ["gz", "zst", "bz2", "xz", "lz4", "snappy", "deflate", "bgz"])
@pytest.mark.parametrize("reader", ["lines", "jsonl", "csv", "files", "warc"])
def test_compressed_file_of_zero_bytes_is_an_error(tmp_path, reader, extension):
    with pytest.raises(FatalError, match=rf"a\.{extension} has 0 bytes"):
        read_records(reader, save_file(tmp_path, b"", f"a.{extension}"))


@pytest.mark.parametrize(
    ("reader", "name"), [("lines", "a.gz"), ("warc", "a.warc"), ("parquet", "a.parquet"), ("zmr", "a.zmr")]
)
def test_job_fails_on_a_file_of_zero_bytes(embedded_cluster, tmp_path, reader, name):
    with pytest.raises(zmr.JobFailed, match=name):
        embedded_cluster.run(
            zmr.Job(read=reader, reducers=0), input=save_file(tmp_path, b"", name), output=tmp_path / "output"
        )


def create_tar_archive(tar_format):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tar_format) as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


def create_zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
    return buffer.getvalue()


def create_parquet_file():
    pq.write_table(pa.table({"a": [1]}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "create_content", "message"),
    [
        ("a.gz", lambda: create_tar_archive(tarfile.GNU_FORMAT), "an archive"),
        ("a.gz", lambda: create_tar_archive(tarfile.PAX_FORMAT), "an archive"),
        ("a.xlsx", create_zip_archive, "a workbook"),
        ("a", lambda: gzip.compress(b"a"), "compressed"),
        ("a", lambda: zstd.compress(b"a"), "compressed"),
        ("a.parquet", create_parquet_file, "read='parquet'"),
    ],
)
def test_archive_or_mislabelled_file_is_rejected_with_its_format(tmp_path, name, create_content, message):
    for reader in ("lines", "jsonl", "csv"):
        with pytest.raises(FatalError, match=message):
            read_records(reader, save_file(tmp_path, create_content(), name))
