"""What `--resume` counts as a change, and what it does not."""

import json
import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

import zmr
from tests.support.cluster import run_zmr, write_file


@pytest.fixture
def options(tmp_path):
    input_directory = write_file(tmp_path / "in/a.txt", "a\n").parent
    write_file(tmp_path / "in/b.txt", "b\n")
    return {"input": input_directory, "output": tmp_path / "out", "split_size": "2B", "resume": True}


def write_job(tmp_path, expression, prelude="", arguments=""):
    """Write a map-only job that yields `expression` for each line."""
    source = f"import glob, os, pathlib, sqlite3, subprocess, sys, zmr\nROOT = {str(tmp_path)!r}\n"
    source += f"{textwrap.dedent(prelude)}\njob = zmr.Job(map=lambda line: [{expression}], reducers=0, {arguments})\n"
    return write_file(tmp_path / "code/job.py", source)


def assert_resume_is_rejected(run_job, job, options, changed_name):
    with pytest.raises(zmr.JobFailed) as error_info:
        run_job(job, **options)
    assert error_info.value.report.failure.wrong_call
    assert str(changed_name) in str(error_info.value)


def run_sequentially(job, **options):
    return zmr.run(job, sequential=True, **options)


@pytest.fixture(params=["cluster", "sequential"])
def run_job(request):
    return request.getfixturevalue("embedded_cluster").run if request.param == "cluster" else run_sequentially


@pytest.mark.parametrize("changed_name", ["helper", "lookup", "SUFFIX"])
def test_partial_output_is_not_mixed_with_output_of_a_changed_dependency(tmp_path, options, changed_name):
    helper = write_file(tmp_path / "library/helper.py", "TEXT = 'old'")
    lookup = write_file(tmp_path / "lookup", "old")
    prelude = """
        import helper
        def convert_line(line):
            parts = [helper.TEXT, open(f"{ROOT}/lookup").read(), os.environ["SUFFIX"]]
            assert line == "a" or not os.path.exists(f"{ROOT}/fail")
            return parts
    """
    job = write_job(tmp_path, "convert_line(line)", prelude)
    environment = {"PYTHONPATH": str(helper.parent), "SUFFIX": "old", "PYTHONDONTWRITEBYTECODE": "1"}
    options |= {"slots": 1, "environment": environment}
    failure_flag = write_file(tmp_path / "fail", "")
    run_zmr("submit", job, exit_status=1, **options)
    failure_flag.unlink()
    if changed_name == "SUFFIX":
        environment["SUFFIX"] = "new"
    else:
        path = helper if changed_name == "helper" else lookup
        path.write_text(path.read_text().replace("old", "new"))

    assert changed_name in run_zmr("submit", job, exit_status=2, **options).stderr

    run_zmr("submit", job, overwrite=True, **options)
    expected = ["new" if name == changed_name else "old" for name in ("helper", "lookup", "SUFFIX")]
    assert list(zmr.read(options["output"])) == [expected, expected]


@pytest.mark.parametrize(
    "expression",
    [
        "open(f'{ROOT}/data/table.txt').read()",
        "pathlib.Path(ROOT, 'data/table.txt').read_text()",
        "open(f'{ROOT}/data/table.txt', 'r+').read()",
        "int(__import__('numpy').loadtxt(f'{ROOT}/data/table.txt'))",
        "__import__('runpy').run_path(f'{ROOT}/data/table.txt').get('x', 0)",
    ],
)
def test_finished_job_depends_on_the_content_of_a_file(tmp_path, options, run_job, expression):
    table = write_file(tmp_path / "data/table.txt", "1")
    job = write_job(tmp_path, expression)
    first_report = run_job(job, **options)

    table.unlink()
    table.write_text("1")
    assert run_job(job, **options).id == first_report.id

    table.write_text("2")
    assert_resume_is_rejected(run_job, job, options, table)


@pytest.mark.parametrize(
    "expression",
    ["os.listdir(f'{ROOT}/data')", "glob.glob(f'{ROOT}/data/*.txt')", "len(list(pathlib.Path(ROOT).glob('data/*')))"],
)
def test_new_file_in_a_listed_directory_is_a_change(tmp_path, options, embedded_cluster, expression):
    write_file(tmp_path / "data/a.txt", "")
    job = write_job(tmp_path, expression)
    first_report = embedded_cluster.run(job, **options)
    write_file(tmp_path / "unrelated.log", "")
    assert embedded_cluster.run(job, **options).id == first_report.id

    write_file(tmp_path / "data/b.txt", "")
    assert_resume_is_rejected(embedded_cluster.run, job, options, tmp_path / "data")


def test_file_or_module_that_was_absent_is_a_dependency(tmp_path, options, embedded_cluster):
    prelude = """
        sys.path.append(f"{ROOT}/library")
        try:
            import optional_plugin
        except ImportError:
            pass
        try:
            open(f"{ROOT}/overrides")
        except FileNotFoundError:
            pass
    """
    job = write_job(tmp_path, "line", prelude)
    first_report = embedded_cluster.run(job, **options)

    for name, path in [("overrides", "overrides"), ("optional_plugin", "library/optional_plugin.py")]:
        assert embedded_cluster.run(job, **options).id == first_report.id
        created_path = write_file(tmp_path / path, "")
        assert_resume_is_rejected(embedded_cluster.run, job, options, name)
        created_path.unlink()


def test_file_that_is_too_large_to_hash_is_a_dependency(tmp_path, options, embedded_cluster):
    model = write_file(tmp_path / "model.bin", "1")
    os.truncate(model, 10**10)
    job = write_job(tmp_path, "open(f'{ROOT}/model.bin').read(1)")
    first_report = embedded_cluster.run(job, **options)
    assert embedded_cluster.run(job, **options).id == first_report.id

    with model.open("r+") as file:
        file.write("2")
    assert_resume_is_rejected(embedded_cluster.run, job, options, model)


def test_files_that_a_reader_and_a_writer_open_are_dependencies(tmp_path, options, embedded_cluster):
    prelude = """
        class Reader:
            def read(self, stream):
                yield open(f"{ROOT}/reader-table").read()

        class Writer:
            extension = ".txt"
            def write(self, stream, records):
                stream.write(repr([*records, open(f"{ROOT}/writer-table").read()]).encode())
    """
    tables = [write_file(tmp_path / name, "old") for name in ("reader-table", "writer-table")]
    job = write_job(tmp_path, "line", prelude, "read=Reader(), write=Writer()")
    embedded_cluster.run(job, **options)

    for table in tables:
        table.write_text("new")
        assert_resume_is_rejected(embedded_cluster.run, job, options, table)


def test_sqlite_database_is_a_dependency(tmp_path, options, embedded_cluster):
    def execute_statement(statement):
        with closing(sqlite3.connect(tmp_path / "lookup.db", autocommit=True)) as connection:
            connection.execute(statement)

    execute_statement("create table numbers as select 1 as number")
    job = write_job(tmp_path, "sqlite3.connect(f'{ROOT}/lookup.db').execute('select * from numbers').fetchone()")
    first_report = embedded_cluster.run(job, **options)
    assert embedded_cluster.run(job, **options).id == first_report.id

    execute_statement("update numbers set number = 2")
    assert_resume_is_rejected(embedded_cluster.run, job, options, "lookup.db")


def test_output_of_another_job_is_a_dependency(tmp_path, options, embedded_cluster):
    table_input = write_file(tmp_path / "table.txt", "1\n")
    table_options = {"input": table_input, "output": tmp_path / "table", "overwrite": True}
    embedded_cluster.run(zmr.Job(reducers=0), **table_options)
    job = write_job(tmp_path, "list(zmr.read(f'{ROOT}/table'))")
    embedded_cluster.run(job, **options)

    write_file(tmp_path / "table.txt", "2\n")
    embedded_cluster.run(zmr.Job(reducers=0), **table_options)
    assert_resume_is_rejected(embedded_cluster.run, job, options, tmp_path / "table")


@pytest.mark.parametrize(
    "expression",
    [
        "os.environ.get('LEVEL', '')",
        "os.getenv('LEVEL', '')",
        "'LEVEL' in os.environ",
        "os.environ.copy().get('LEVEL', '')",
        "len(os.environb.get(b'LEVEL', b''))",
        "os.path.expandvars('$LEVEL')",
    ],
)
def test_variable_that_was_unset_is_a_dependency(tmp_path, options, monkeypatch, expression):
    job = write_job(tmp_path, expression)
    first_report = run_sequentially(job, **options)
    for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "AWS_SECRET_ACCESS_KEY", "WINDOWID", "TERM_SESSION_ID", "STY"):
        monkeypatch.setenv(name, "renewed")
    assert run_sequentially(job, **options).id == first_report.id

    monkeypatch.setenv("LEVEL", "2")
    assert_resume_is_rejected(run_sequentially, job, options, "variables" if "copy" in expression else "LEVEL")


def test_system_files_credentials_and_written_files_are_not_dependencies(tmp_path, options, run_job):
    prelude = """
        def touch_files(line):
            open("/proc/self/stat").read(), open(f"{ROOT}/.aws/credentials").read()
            with open(f"{ROOT}/log", "a") as log:
                log.write(line)
            subprocess.run(["cp", "/proc/self/stat", f"{ROOT}/copy-{line}"], check=True)
            return bool(open(f"{ROOT}/log").read() + open(f"{ROOT}/copy-{line}").read())
    """
    write_file(tmp_path / ".aws/credentials", "old")
    job = write_job(tmp_path, "touch_files(line)", prelude)
    first_report = run_job(job, **options)

    for name in (".aws/credentials", "log", "copy-a"):
        write_file(tmp_path / name, "new")
    assert run_job(job, **options).id == first_report.id


def test_file_that_only_failed_attempts_read_may_be_fixed(tmp_path, options, run_job):
    write_file(tmp_path / "a", "1")
    write_file(tmp_path / "b", "not a number")
    job = write_job(tmp_path, "int(open(f'{ROOT}/{line}').read())")
    with pytest.raises(zmr.JobFailed):
        run_job(job, **options)

    write_file(tmp_path / "b", "2")
    run_job(job, **options)
    assert list(zmr.read(options["output"])) == [1, 2]


def test_file_that_changes_during_a_run_fails_the_job(tmp_path, options):
    lookup = write_file(tmp_path / "lookup", "old")
    prelude = """
        def read_and_edit_lookup():
            text = open(f"{ROOT}/lookup").read()
            subprocess.run(["sh", f"{ROOT}/edit.sh"], check=True)
            return text
    """
    write_file(tmp_path / "edit.sh", f"echo new > {lookup}")
    job = write_job(tmp_path, "read_and_edit_lookup()", prelude)

    with pytest.raises(zmr.JobFailed, match=str(lookup)):
        run_sequentially(job, **options)
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert_resume_is_rejected(run_sequentially, job, options, lookup)


@pytest.mark.parametrize("declaration", ["job", "option", "parameter", "file"])
def test_declared_file_is_a_dependency_though_no_task_opens_it(tmp_path, options, embedded_cluster, declaration):
    model = write_file(tmp_path / "models/model.bin", "1")
    job = write_job(tmp_path, "line", arguments=f"depends_on=[{str(model.parent)!r}]" if declaration == "job" else "")
    if declaration == "parameter":
        job = write_file(job, "import zmr\ndef job(model):\n    return zmr.Job(reducers=0)")
    declarations = {"option": {"depends_on": model}, "parameter": {"param": {"model": model}}, "file": {"file": model}}
    options |= declarations.get(declaration, {})
    first_report = embedded_cluster.run(job, **options)
    os.utime(model)
    assert embedded_cluster.run(job, **options).id == first_report.id

    model.write_text("2")
    assert_resume_is_rejected(embedded_cluster.run, job, options, "model")


def test_missing_depends_on_path_is_rejected(tmp_path, options, embedded_cluster):
    options["depends_on"] = tmp_path / "missing"
    assert_resume_is_rejected(embedded_cluster.run, zmr.Job(), options, tmp_path / "missing")


def test_installed_package_is_compared_by_version(tmp_path, options):
    site_directory = tmp_path / f"base/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    write_file(site_directory / "stemmer/__init__.py", "")
    metadata_directory = site_directory / "py_stemmer-1.0.dist-info"
    write_file(metadata_directory / "RECORD", "stemmer/__init__.py,,\n")
    options["environment"] = {"PYTHONUSERBASE": str(tmp_path / "base"), "PYTHONPATH": str(site_directory)}
    job = write_job(tmp_path, "__import__('stemmer').__name__")
    run_zmr("submit", job, **options)

    metadata_directory.rename(site_directory / "py_stemmer-2.0.dist-info")
    assert "stemmer" in run_zmr("submit", job, exit_status=2, **options).stderr


def test_comments_and_formatting_of_packaged_modules_are_not_changes(tmp_path, options, run_job):
    helper = write_file(tmp_path / "code/helper.py", "def convert_line(line): return line + 'x'")
    job = write_job(tmp_path, "helper.convert_line(line)", "import helper")
    first_report = run_job(job, **options)

    helper.write_text('# A comment.\n\ndef convert_line(line):\n    return (\n        line + "x"\n    )\n')
    job.write_text(f"# A comment.\n{job.read_text()}")
    assert run_job(job, **options).id == first_report.id

    helper.write_text("def convert_line(line): return line + 'y'")
    assert_resume_is_rejected(run_job, job, options, "helper")


def test_comments_and_formatting_of_a_script_are_not_changes(tmp_path, options):
    compact_source = """
        import enum, functools
        class Pair: pass
        class Color(enum.Enum): RED = 1
        @functools.singledispatch
        def convert_line(line):
            class Local: pass
            other_line = line
            try: yield max(line, other_line) in {"a", "b"}, Pair.__name__, Color.RED.name
            except ValueError: pass
    """
    expanded_source = """
        import enum, functools

        # A comment.
        class Pair:
            pass

        class Color(enum.Enum):
            RED = 1

        @functools.singledispatch
        def convert_line(line):
            class Local:
                pass
            other_line = line
            try:
                yield max(
                    line,
                    other_line,
                ) in {"a", "b"}, Pair.__name__, Color.RED.name
            except ValueError:
                pass
    """
    run_statement = "job = zmr.Job(map=convert_line, reducers=0)\n"
    run_statement += "print(zmr.run(job, input='in', output='out', resume=True, sequential=True).id)"

    def run_script(name, source):
        script = write_file(tmp_path / name, f"import zmr\n{textwrap.dedent(source)}\n{run_statement}")
        return subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=60)

    job_id = run_script("first.py", compact_source).stdout
    assert run_script("second.py", expanded_source).stdout == job_id != ""
    assert "code" in run_script("first.py", compact_source.replace("max", "min")).stderr


def test_input_rewritten_with_the_same_size_and_modification_time_is_a_change(options, embedded_cluster):
    path = options["input"] / "a.txt"
    os.utime(path, ns=(0, 1_500_000_000))
    embedded_cluster.run(zmr.Job(reducers=0), **options)

    path.write_text("c\n")
    os.utime(path, ns=(0, 1_500_000_000))
    assert_resume_is_rejected(embedded_cluster.run, zmr.Job(reducers=0), options, "input")


def test_output_of_another_version_is_rejected_or_overwritten(options, embedded_cluster):
    first_report = embedded_cluster.run(zmr.Job(reducers=0), **options)
    success_file = options["output"] / "_SUCCESS"
    report = json.loads(success_file.read_text())
    report.pop("dependencies", None)
    success_file.write_text(json.dumps(report | {"fingerprint": "-".join(["0123456789abcdef"] * 3)}))

    assert_resume_is_rejected(embedded_cluster.run, zmr.Job(reducers=0), options, "version")
    assert embedded_cluster.run(zmr.Job(reducers=0), overwrite=True, **options).id != first_report.id


def test_temporary_directory_of_version_0_1_is_rejected_or_overwritten(options, embedded_cluster):
    write_file(options["output"] / "_temporary/owner", json.dumps({"key": "ab", "run": "cd"}))
    write_file(options["output"] / "_temporary/ended-ab", "")

    assert_resume_is_rejected(embedded_cluster.run, zmr.Job(reducers=0), options, "version")
    embedded_cluster.run(zmr.Job(reducers=0), overwrite=True, **options)
    assert list(zmr.read(options["output"])) == ["a", "b"]
    assert not (options["output"] / "_temporary").exists()
