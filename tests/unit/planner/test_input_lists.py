"""Input lists, brace patterns and web URLs as input."""

import gzip
import os
import subprocess
import threading

import pytest

import zmr
from tests.support.cluster import run_zmr
from tests.support.commit_driver import list_input_names
from tests.support.store_fixtures import write_files
from tests.support.web_servers import serve_files
from zmr.errors import UsageError
from zmr.model.jobs import Input
from zmr.planner import bulk_status
from zmr.planner.brace_expansion import expand_braces
from zmr.planner.input_listing import list_inputs
from zmr.storage import get_store, input_list

COPY_JOB = zmr.Job(reducers=0)


@pytest.fixture
def server():
    with serve_files() as server:
        yield server


def list_files(path):
    return list_inputs([Input(os.fspath(path))], (), ()).files


def list_paths(path):
    return [file.info.path for file in list_files(path)]


@pytest.mark.parametrize(
    "pattern",
    [
        "a{b,c}d",
        "{01..12}",
        "{8..11}",
        "{3..1}",
        "{0..10..5}",
        "{a..c}",
        "x{,.gz}",
        "{a,b{1..2}}{c,d}",
        "{a/b,c}/d",
        "{a}",
        "{a",
        "{x}{a,b}",
        "{{a,b}}",
        "{1..}",
    ],
)
def test_braces_expand_as_in_bash(pattern):
    assert expand_braces(pattern) == subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()


@pytest.mark.parametrize("pattern", ["{1..999999999999}", "{1..2000}{1..2000}", "{a,b}" * 40])
def test_oversized_brace_pattern_is_rejected(pattern):
    with pytest.raises(UsageError, match="more than"):
        expand_braces(pattern)


def test_brace_patterns_select_files_and_directories(root):
    names = ["day-01.txt", "day-02.txt", "day-03.txt", "k=1/a.csv", "k=2/b.tsv", "k=3/c.csv", "{x,y}/d.txt"]
    write_files(root, dict.fromkeys(names, b"x"))

    assert list_input_names(root, "day-{01,03}.txt") == ["day-01.txt", "day-03.txt"]
    assert list_input_names(root, "day-{01..02}.txt") == ["day-01.txt", "day-02.txt"]
    assert list_input_names(root, "k={1,2}/*.{csv,tsv}") == ["k=1/a.csv", "k=2/b.tsv"]
    assert list_input_names(root, "{x,y}/*.txt") == ["{x,y}/d.txt"]
    assert [file.input_root for file in list_files(f"{root}/k={{1,3}}")] == [root, root]
    with pytest.raises(UsageError, match=r"day-04\.txt does not exist"):
        list_input_names(root, "day-{03..04}.txt")
    assert "k=9/*" in list_inputs([Input(f"{root}/k={{1,9}}/*")], (), ()).warnings[0]


def test_directory_markers_of_emr_are_not_input(root):
    write_files(root, {"day=1_$folder$": b"", "day=1/a.gz": b"x", "day=2_$folder$": b""})

    for path in ("", "*", "day=*"):
        assert list_input_names(root, path) == ["day=1/a.gz"]


def test_glob_lists_remote_directories_concurrently(hdfs_root, monkeypatch):
    write_files(hdfs_root, {f"{index}/a.txt": b"x" for index in range(8)})
    store, barrier = get_store(hdfs_root), threading.Barrier(8, timeout=20)
    list_directory = store.list_directory

    def list_after_barrier(directory):
        if directory != hdfs_root:
            barrier.wait()
        return list_directory(directory)

    monkeypatch.setattr(store, "list_directory", list_after_barrier)
    assert len(list_input_names(hdfs_root, "*/*.txt")) == 8


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text[:3].encode()) + gzip.compress(text[3:].encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: f"# Crawl\n\n{text.replace('\n', ' \n')}".rstrip().encode(),
    ],
)
def test_list_is_read_however_it_was_saved(tmp_path, encode):
    write_files(str(tmp_path), {"data/#1 é.txt": b"x", "data/[a]*.txt": b"x", "data/dir/b": b"x", "data/other": b"x"})
    (tmp_path / "list").write_bytes(encode("#1 é.txt\n./[a]*.txt\n/dir\n"))

    paths = list_paths(zmr.InputList(tmp_path / "list", prefix=tmp_path / "data"))

    assert paths == [f"{tmp_path}/data/{name}" for name in ("#1 é.txt", "[a]*.txt", "dir/b")]


def test_entries_without_prefix_are_relative_to_working_directory_or_remote_list(tmp_path, hdfs_root, monkeypatch):
    write_files(hdfs_root, {"a": b"x", "list": b"a\n"})
    write_files(str(tmp_path), {"a": b"x", "lists/list": f"a\n{hdfs_root}/a\na\n".encode()})
    monkeypatch.chdir(tmp_path)

    assert list_paths(zmr.InputList("lists/list")) == [f"{tmp_path}/a", f"{hdfs_root}/a"]
    assert list_paths(zmr.InputList(f"{hdfs_root}/list")) == [f"{hdfs_root}/a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "input list .*/list does not exist"),
        (b"\n", "has no entries"),
        (b"missing\n", "/missing, which .*/list lists, does not exist"),
        (gzip.compress(b"a\n" * 10)[:-5], "truncated"),
        (b"\x00\x01", "must be UTF-8 text"),
        (b"a\nfile:///data/a\n", "line 2 .* cannot name a local file"),
        (b"../a\n", "cannot contain `..`"),
        (b"https://user:sesame@127.0.0.1/a\n", "cannot contain credentials"),
        (b"a\n" * 101, "more than 100 entries"),
    ],
    ids=range(9),
)
def test_invalid_list_is_rejected(server, content, message, monkeypatch):
    monkeypatch.setattr(input_list, "MAX_ENTRY_COUNT", 100)
    server.files["/list?signature=sesame"] = content

    with pytest.raises(UsageError, match=message) as error_info:
        list_paths(zmr.InputList(f"{server.url}/list?signature=sesame"))

    assert "sesame" not in str(error_info.value)


def test_listed_objects_are_found_by_listing_their_directory(gcs, gcs_root, tmp_path, monkeypatch):
    gcs.objects.update({f"data/{index:03}": b"x" for index in range(200)})
    (tmp_path / "list").write_text("\n".join(f"{index:03}" for index in range(0, 200, 2)))
    monkeypatch.setattr(get_store(gcs_root), "stat_file", None)

    assert len(list_paths(zmr.InputList(tmp_path / "list", gcs_root))) == 100


def test_long_list_of_urls_is_planned_from_sample(server, tmp_path):
    server.default_content = b"0123456789"
    (tmp_path / "list").write_text("\n".join(map(str, range(5000))))

    files = list_files(zmr.InputList(tmp_path / "list", server.url))

    assert (len(files), {file.info.size for file in files}, len(server.requests)) == (5000, {10}, 64)


@pytest.mark.parametrize("partition", ["hash", "range"])
def test_files_outside_sample_are_read_entirely(server, tmp_path, monkeypatch, partition):
    monkeypatch.setattr(bulk_status, "MAX_REQUESTED_URL_COUNT", 2)
    monkeypatch.setattr(bulk_status, "_SAMPLED_URL_COUNT", 2)
    server.files = {f"/{index}.txt": b"%d\n" % index * index**5 for index in range(8)}
    job = zmr.Job(map=lambda line: [(line, 1)], combine=sum, partition=partition, reducers=2)
    options = {"input": f"{server.url}/{{0..7}}.txt", "output": tmp_path / "out", "split_size": "1KB"}

    zmr.run(job, sequential=True, **options)

    assert dict(zmr.read(tmp_path / "out")) == {str(index): index**5 for index in range(1, 8)}


@pytest.mark.parametrize(("has_ranges", "map_count"), [(True, 5), (False, 1)])
def test_file_is_split_only_if_server_has_ranges(server, tmp_path, embedded_cluster, has_ranges, map_count):
    server.files["/a.txt"], server.has_ranges = b"line\n" * 1000, has_ranges

    report = embedded_cluster.run(COPY_JOB, input=f"{server.url}/a.txt", output=tmp_path / "out", split_size=1000)

    assert (report.maps, list(zmr.read(tmp_path / "out"))) == (map_count, ["line"] * 1000)


def test_join_takes_input_lists(server, tmp_path, embedded_cluster):
    server.files = {"/get?id=1": b"a\n", "/get?id=2": b"b\n", "/left": b"get?id=1\nget?id=2\n", "/right": b"get?id=2"}
    functions = dict.fromkeys(["left", "right"], lambda line: [(line, 1)])
    job = zmr.Job(map=functions, reduce=lambda key, left, right: [(key, len(left) + len(right))])
    inputs = {"input": {"left": zmr.InputList(f"{server.url}/left")}, "input_list": {"right": f"{server.url}/right"}}

    embedded_cluster.run(job, output=tmp_path / "out", **inputs)

    assert dict(zmr.read(tmp_path / "out")) == {"a": 1, "b": 2}


def test_signature_reaches_no_log_report_or_output(server, tmp_path):
    server.files = {"/a.gz?key=sesame": gzip.compress(b"1\nx\n"), "/b?key=sesame": b"2\n", "/list?key=sesame": b"b"}
    (tmp_path / "job.py").write_text("import zmr\njob = zmr.Job(map=lambda line: [int(line)], reducers=0)\n")
    arguments = "submit", tmp_path / "job.py", f"--input={server.url}/a.gz?key=sesame"
    options = {"input_list": f"{server.url}/list?key=sesame", "input_prefix": f"{server.url}?key=sesame", "slots": 1}

    failure = run_zmr(*arguments, output=tmp_path / "out", json=True, exit_status=1, **options)
    success = run_zmr(*arguments, output=tmp_path / "out", json=True, resume=True, skip_bad_records=1, **options)

    assert list(zmr.read(tmp_path / "out")) == [1, 2]
    output_text = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert f"{server.url}/a.gz" in output_text and f"{server.url}/a.gz" in failure.stdout
    assert "sesame" not in output_text + failure.stdout + failure.stderr + success.stdout + success.stderr


def test_url_is_rejected_as_output_and_ignored_as_parameter(server, tmp_path, embedded_cluster):
    (tmp_path / "in").write_text("x\n")

    with pytest.raises(zmr.ZmrError, match="only reads over HTTP"):
        embedded_cluster.run(COPY_JOB, input=tmp_path / "in", output=f"{server.url}/out")
    server.requests.clear()
    embedded_cluster.run(
        lambda api: COPY_JOB, input=tmp_path / "in", output=tmp_path / "out", param={"api": server.url}
    )

    assert server.requests == []


def test_dataset_in_job_file_reads_list_relative_to_submitter(server, tmp_path):
    server.files = {"/a?key=sesame": b"1\n", "/b%231?key=sesame": b"2\n"}
    (tmp_path / "paths").write_text("a\nb#1\n")
    source = f"zmr.read_text(zmr.InputList('paths', prefix='{server.url}?key=sesame'))"
    (tmp_path / "job.py").write_text(f"import zmr\njob = [{source}.write_text('out', lazy=True)]\n")

    result = run_zmr("submit", "job.py", cwd=tmp_path, slots=1, json=True)

    assert list(zmr.read(tmp_path / "out")) == ["1", "2"]
    assert "sesame" not in result.stdout + result.stderr + (tmp_path / "out/_SUCCESS").read_text()
