"""Distribution of a job's code, modules and data files to tasks."""

import asyncio
import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmr
from tests.support.cluster import run_zmr, wait_for_command, write_file
from zmr.code_package import builder


def run_script(path, *arguments):
    """Run the script `path` in the parent of its directory, and return its stdout."""
    result = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, cwd=path.parent.parent)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_script_without_main_guard_sends_closures_classes_and_modules(tmp_path):
    write_file(tmp_path / "code/eager_import.py", "def double_value(value): return 2 * value")
    write_file(tmp_path / "code/deferred_import.py", "OFFSET = 100")
    write_file(tmp_path / "in", "1\n2\n1\n")
    script = write_file(
        tmp_path / "code/script.py",
        """
        import dataclasses, eager_import, zmr

        @dataclasses.dataclass
        class Box:
            value: int

        def create_job(factor):
            def sum_boxes(key, boxes):
                import deferred_import
                yield Box(sum(box.value for box in boxes) * factor + deferred_import.OFFSET)
            def create_box(line):
                yield line, Box(eager_import.double_value(int(line)))
            return zmr.Job(map=create_box, reduce=sum_boxes, write="zmr")

        report = zmr.run(create_job, param={"factor": 10}, input="in", output="out", resume=True)
        print(report.id, list(zmr.read("out")) == [Box(140), Box(140)])
        """,
    )

    first_stdout, second_stdout = run_script(script), run_script(script)

    assert first_stdout.endswith(" True\n")
    assert second_stdout == first_stdout, "the second run must reuse the completed job"


def test_script_traceback_shows_source_and_set_order_does_not_prevent_resume(tmp_path):
    write_file(tmp_path / "in", "a\nthe\n")
    write_file(tmp_path / "code/namespace/part.py", "SUFFIX = '!'")
    script = write_file(
        tmp_path / "code/script.py",
        """
        import zmr

        STOP_WORDS = {"the", "an", "of", "and", "or", "to"}

        def filter_line(line):
            from namespace import part
            return [] if line in STOP_WORDS else [line + part.SUFFIX]

        print(zmr.run(zmr.Job(map=filter_line, reducers=0), input="in", output="out", resume=True).id, *zmr.read("out"))
        try:
            zmr.run(zmr.Job(map=lambda line: 1 / 0), input="in", output="failed")
        except zmr.JobFailed as failure:
            print(failure.report.failure.detail)
        """,
    )

    first_stdout, second_stdout = run_script(script), run_script(script)

    assert first_stdout == second_stdout and first_stdout.splitlines()[0].endswith(" a!")
    assert f'{script}", line 11' in first_stdout and "lambda line: 1 / 0" in first_stdout


def test_unimportable_classes_are_identical_in_every_process(tmp_path, healthy_cluster):
    job = write_file(
        tmp_path / "job.py",
        """
        import collections, dataclasses, enum, zmr

        Pair = collections.namedtuple("Misnamed", "x")

        def job():
            Color = enum.Enum("Color", "A B")

            @dataclasses.dataclass(frozen=True)
            class Point:
                x: int

            def check_values(key, values):
                are_equal = all(color is Color.A and point == Point(1) for color, point, _ in values)
                yield are_equal and all(type(pair) is Pair for _, _, pair in values), len(set(values))

            return zmr.Job(map=lambda line: [(1, (Color.A, Point(1), Pair(1)))], reduce=check_values)
        """,
    )

    healthy_cluster.submit_job(job, input=write_file(tmp_path / "in", "a\n" * 6), output=tmp_path / "out", split_size=2)

    assert list(zmr.read(tmp_path / "out")) == [[True, 1]]


def test_sequential_run_reloads_the_job_and_its_modules(tmp_path):
    job = write_file(
        tmp_path / "job.py",
        "import local_module, zmr\njob = zmr.Job(map=lambda line: [local_module.VERSION], reducers=0)",
    )
    for version in (1, 2):
        write_file(tmp_path / "local_module.py", f"VERSION = {version}")

        zmr.run(job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out", sequential=True, overwrite=True)

        assert list(zmr.read(tmp_path / "out")) == [version] and "local_module" not in sys.modules


def test_unpicklable_job_is_rejected_before_submission(tmp_path, embedded_cluster):
    event_loop = asyncio.new_event_loop()

    with pytest.raises(zmr.UsageError, match="cannot be pickled"):
        embedded_cluster.run(zmr.Job(map=lambda line: [(line, event_loop)]), input=tmp_path, output=tmp_path / "out")
    event_loop.close()


def test_concurrent_jobs_import_the_module_version_that_each_submitted(tmp_path, healthy_cluster):
    job = write_file(
        tmp_path / "job.py",
        """
        import pathlib, time, zmr

        def wait_for_other_job(line):
            import helper
            pathlib.Path(line, helper.VERSION).touch()
            while not all(pathlib.Path(line, version).exists() for version in "AB"):
                time.sleep(0.01)
            yield helper.VERSION

        job = zmr.Job(map=wait_for_other_job, reducers=0)
        """,
    )
    input_file = write_file(tmp_path / "in", f"{tmp_path}\n")
    job_ids = []
    for version in "AB":
        os.utime(write_file(tmp_path / "helper.py", f"VERSION = '{version}'"), (1, 1))
        result = healthy_cluster.submit_job(job, input=input_file, output=tmp_path / f"out-{version}", detach=True)
        job_ids.append(result.report["id"])

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda job_id: run_zmr("logs", job_id, follow=True, **healthy_cluster.connection_options), job_ids)
        )

    assert [list(zmr.read(tmp_path / f"out-{version}")) for version in "AB"] == [["A"], ["B"]]


def test_tasks_run_in_the_configured_interpreter(tmp_path, embedded_cluster):
    venv.create(tmp_path / "env")
    python, packages = tmp_path / "env/bin/python", next((tmp_path / "env/lib").glob("*/site-packages"))
    job = write_file(
        tmp_path / "job.py", "import venv_only_module, sys, zmr\njob = zmr.Job(map=lambda _: [sys.prefix], reducers=0)"
    )
    options = {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out", "python": python}

    with pytest.raises(zmr.JobFailed, match=f"{os.uname().nodename}.*{python} cannot run zmr's tasks.*'zmr'"):
        embedded_cluster.run(job, **options)
    write_file(packages / "outer.pth", "\n".join([*sys.path, os.path.dirname(os.path.dirname(zmr.__file__))]))
    with pytest.raises(
        zmr.JobFailed, match=f"on {os.uname().nodename} by {python}: No module named 'venv_only_module'"
    ):
        embedded_cluster.run(job, **options)
    write_file(packages / "venv_only_module.py", "")
    embedded_cluster.run(job, **options)

    assert list(zmr.read(tmp_path / "out")) == [str(tmp_path / "env")]


def test_tasks_can_read_data_files_next_to_modules_and_large_package_data(
    tmp_path, embedded_cluster, paths, monkeypatch
):
    monkeypatch.setattr(builder, "MAX_PACKAGE_DATA_BYTES", 10)
    reader_source = "from pathlib import Path\n"
    reader_source += "CONTENTS = [path.read_text() for path in sorted(Path(__file__).parent.glob('data/*.txt'))]"
    for name, text in {"data/a": "sibling", "package/data/a": "small", "package/data/b": "far too large"}.items():
        write_file(tmp_path / f"code/{name}.txt", text)
    write_file(tmp_path / "code/helper.py", reader_source)
    write_file(tmp_path / "code/package/__init__.py", reader_source)
    source = f"{reader_source}\nimport helper, package, zmr\n"
    source += "ALL_CONTENTS = CONTENTS + helper.CONTENTS + package.CONTENTS\n"
    source += "job = zmr.Job(map=lambda _: [ALL_CONTENTS], reducers=0)"
    job = write_file(tmp_path / "code/job.py", source)

    embedded_cluster.run(job, **paths)

    assert next(zmr.read(paths["output"])) == ["sibling", "sibling", "small", "far too large"]
    for name in ("data/a", "package/data/b"):
        write_file(tmp_path / f"code/{name}.txt", "changed, and far too large")
        with pytest.raises(zmr.JobFailed, match="code changed"):
            embedded_cluster.run(job, resume=True, **paths)
        embedded_cluster.run(job, overwrite=True, **paths)


def test_packaged_data_is_readable_after_the_source_directory_is_deleted(tmp_path, start_cluster, paths):
    source = """
        import os, sys, zmr
        sys.path.insert(0, directory := os.path.dirname(__file__))
        import package
        job = zmr.Job(map=lambda _: [open(os.path.join(directory, "package", "word.txt")).read()], reducers=0)
    """
    write_file(tmp_path / "code/package/__init__.py", "")
    write_file(tmp_path / "code/package/word.txt", "packaged")
    cluster = start_cluster(0)
    command = cluster.start_job(write_file(tmp_path / "code/job.py", source), **paths)
    cluster.master.wait_for_event("job.submitted")

    shutil.rmtree(tmp_path / "code")
    cluster.add_worker()

    wait_for_command(command)
    assert next(zmr.read(paths["output"])) == "packaged"
