"""Path normalisation and store selection."""

import os
import subprocess
import sys

import pytest

from zmr.errors import UsageError
from zmr.storage import get_store, make_absolute


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("logs/./a.txt", "{cwd}/logs/a.txt"),
        ("logs/", "{cwd}/logs"),
        ("logs/*.gz", "{cwd}/logs/*.gz"),
        ("~/logs", "/home/someone/logs"),
        ("//data//logs", "/data/logs"),
        ("/nowhere/else/../logs", "/nowhere/logs"),
        ("file:///data/a%20b", "/data/a b"),
        ("s3://bucket/a//b/../c?/", "s3://bucket/a//b/../c?/"),
        ("s3a://bucket/a", "s3://bucket/a"),
        ("S3N://Bucket/a", "s3://Bucket/a"),
        ("hdfs://[::1]:9870/a", "hdfs://[::1]:9870/a"),
    ],
)
def test_make_absolute_normalises_path_without_opening_it(path, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")

    assert make_absolute(path) == expected.format(cwd=os.getcwd())


def test_parent_reference_after_symlink_follows_link_target(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")

    assert make_absolute(tmp_path / "link/../c") == str(tmp_path / "a/c")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "empty"),
        ("ftp://host/a", "no store for ftp://"),
        ("https://user:hunter2@host/a", "credentials"),
        ("https://user:hunter2?x@host/a", "credentials"),
        ("https://?token=hunter2", "has no host"),
        ("s3:///a", "has no bucket"),
        ("file://host/a", "cannot have a host"),
        ("s3://key:hunter2@bucket/a", "credentials"),
        ("s3://key:hunter2/more@bucket/a", "credentials"),
        ("/data/caf\udce9", r"caf\\xe9 is not UTF-8"),
    ],
)
def test_invalid_path_is_rejected(path, message):
    with pytest.raises(UsageError, match=message) as error_info:
        make_absolute(path)
    assert "hunter2" not in str(error_info.value)


def test_error_names_missing_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "zmr.storage.s3", raising=False)
    monkeypatch.setitem(sys.modules, "botocore.exceptions", None)

    with pytest.raises(UsageError, match="'s3' extra"):
        get_store("s3://unused/a")


def test_local_store_imports_no_large_library():
    code = "import sys, zmr.storage; print({'boto3', 'urllib3', 'pyarrow'} & {*sys.modules})"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
