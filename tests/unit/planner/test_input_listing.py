"""Resolution of input paths, directories and globs to files."""

import os

import pytest

from tests.support.commit_driver import JobDriver, list_input_names
from tests.support.store_fixtures import write_files
from zmr.errors import UsageError
from zmr.model.jobs import Input
from zmr.planner.input_listing import list_inputs
from zmr.storage import read_report

VISIBLE_NAMES = ["[1].txt", "a/10.log", "a/2.txt", "a/deep/x.txt", "b.txt"]
HIDDEN_NAMES = [".hidden", "_SUCCESS", "a/_logs/y.txt", ".git/z.txt"]


def test_each_file_is_listed_once_in_name_order(root):
    write_files(root, dict.fromkeys([*reversed(VISIBLE_NAMES), *HIDDEN_NAMES], b"x"))

    assert list_input_names(root, "") == VISIBLE_NAMES
    assert list_input_names(root, "b.txt", "a/", "a/2.txt", "a/deep") == VISIBLE_NAMES[1:]
    assert list_input_names(root, "*/*.txt") == ["a/2.txt"]
    assert list_input_names(root, "**/?.txt") == ["a/2.txt", "a/deep/x.txt", "b.txt"]
    assert list_input_names(root, "a/d*") == list_input_names(root, "a/deep/**") == ["a/deep/x.txt"]
    assert list_input_names(root, "[1].txt", ".hidden", "a/_l*") == [".hidden", "[1].txt", "a/_logs/y.txt"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("none", "does not exist"),
        ("*.csv", "matches no files"),
        ("none/*", "matches no files"),
        ("a", "contains no files"),
    ],
)
def test_input_without_files_is_rejected(root, path, message):
    write_files(root, {"a/.hidden": b"x", "b.txt": b"x"})

    with pytest.raises(UsageError, match=message):
        list_input_names(root, "b.txt", path)


def test_links_are_followed_without_cycles_or_duplicates(tmp_path):
    write_files(str(tmp_path), {"in/z/file": b"x", "elsewhere/file": b"x"})
    for link, target in {"loop": ".", "latest": "z", "outside": "../elsewhere", "alias": "z/file"}.items():
        (tmp_path / "in" / link).symlink_to(target)

    for path in ("in", "in/**/file"):
        assert list_input_names(tmp_path, path) == ["in/outside/file", "in/z/file"]
    assert "are one file" in list_inputs((Input(f"{tmp_path}/in"),), (), ()).warnings[0]


@pytest.mark.parametrize(
    ("create_entry", "message"),
    [
        (os.mkfifo, "is a pipe or device"),
        (lambda path: path.symlink_to("missing"), "is a broken link"),
        (lambda path: path.with_name("caf\udce9").touch(), "is not UTF-8"),
    ],
)
def test_special_file_or_invalid_name_is_rejected(tmp_path, create_entry, message):
    create_entry(tmp_path / "special")

    with pytest.raises(UsageError, match=message):
        list_input_names(tmp_path, "")


@pytest.mark.parametrize(
    ("path", "output_name"),
    [
        ("in", "in"),
        ("in", "in/new/out"),
        ("in/file", "in"),
        ("in/sub", "in"),
        ("in", "link/out"),
        ("link", "in"),
        ("links", "in"),
        ("in/*", "in/out"),
        ("in/**", "in/new/out"),
    ],
)
def test_output_that_overlaps_input_is_rejected(tmp_path, path, output_name):
    write_files(str(tmp_path), {"in/file": b"x", "in/sub/file": b"x", "links/other": b"x"})
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "links/file").symlink_to("../in/file")

    with pytest.raises(UsageError, match="overlaps"):
        list_input_names(tmp_path, path, output_directory=tmp_path / output_name)


def test_output_adjacent_to_input_is_accepted(tmp_path):
    write_files(str(tmp_path), {"in/a.txt": b"x"})

    for path, output_name in [("in", "in2"), ("in/*.txt", "in/out"), ("in/**/*.txt", "in/out"), ("in/a.txt", "in/out")]:
        assert list_input_names(tmp_path, path, output_directory=tmp_path / output_name) == ["in/a.txt"]


def test_committed_output_lists_exactly_its_parts(root):
    write_files(root, {"in": b"x"})
    JobDriver(f"{root}/in", f"{root}/runs/1", reducers=2).run_job(directory="_day=1")
    write_files(root, {"runs/1/notes.txt": b"x"})

    expected_parts = ["runs/1/_day=1/part-00000.jsonl", "runs/1/_day=1/part-00001.jsonl"]
    assert list_input_names(root, "runs") == expected_parts

    write_files(root, {"runs/1/_day=1/part-00001.jsonl": b"x"})
    with pytest.raises(UsageError, match=r"_day=1/part-00001.jsonl has 1 bytes"):
        list_input_names(root, "runs")


def test_unfinished_output_is_rejected(root):
    write_files(root, {"in": b"x"})
    JobDriver(f"{root}/in", f"{root}/runs/1").run_stage().close()
    write_files(root, {"runs/1/part-00000.jsonl": b"x"})

    for path in ("runs", "runs/1", "runs/1/part-*"):
        with pytest.raises(UsageError, match="has not finished"):
            list_input_names(root, path)
    for path, message in {"runs/1": "has not finished", "runs": "not a job's output", "no": "does not exist"}.items():
        with pytest.raises(UsageError, match=message):
            read_report(f"{root}/{path}")


def test_only_join_parses_input_name_prefix(tmp_path):
    write_files(str(tmp_path), {"a=x": b"1", "x": b"1", "y": b"1"})
    input_a, input_b = Input(f"{tmp_path}/a=x", "a", f"{tmp_path}/x"), Input(f"{tmp_path}/b=y", "b", f"{tmp_path}/y")

    def list_join_files(inputs, join_names):
        return [(file.info.name, file.input_index) for file in list_inputs(inputs, join_names, ()).files]

    assert list_join_files((input_a,), ()) == [("a=x", 0)]
    assert list_join_files((input_b, input_a), ("a", "b")) == [("x", 0), ("y", 1)]
    for inputs, join_names, message in [
        ((input_b,), (), "only a join takes"),
        ((input_a,), ("a", "b"), "b is missing"),
        ((input_a, input_b), ("a", "c"), "no input named b"),
        ((input_a, Input("/x")), ("a",), "/x has no name"),
    ]:
        with pytest.raises(UsageError, match=message):
            list_join_files(inputs, join_names)
