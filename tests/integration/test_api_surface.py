"""What Python users see of the API: names, signatures, and errors that name keyword arguments."""

import ast
import inspect
import pickle
import pydoc
import re
from pathlib import Path

import pytest

import zmr
from zmr.api import error_messages
from zmr.api.error_messages import replace_flags
from zmr.report import Failure

SUBMIT_FLAG = re.compile(rf"--({error_messages._FLAG_NAMES})\b(?!-)")
NEVER_RAISED_BY_THE_API = {"cli", "examples", "replay.py", "task_state.py", "task_process.py", "error_messages.py"}
WORKER_FLAGS = {"memory_monitor.py": ". --scratch "}


def iter_source_strings(path):
    """Yield each string literal of `path` that is not a docstring, with 1 for each value of an f-string."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    excluded_nodes = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            excluded_nodes.update(node.values)
            yield "".join(part.value if isinstance(part, ast.Constant) else "1" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in excluded_nodes:
            yield node.value


def test_every_flag_in_a_message_is_rewritten():
    root = Path(zmr.__file__).parent
    messages = [
        replace_flags(f"{text} ").replace(WORKER_FLAGS.get(path.name, "\0"), "")
        for path in root.rglob("*.py")
        if NEVER_RAISED_BY_THE_API.isdisjoint(path.relative_to(root).parts)
        for text in iter_source_strings(path)
        if SUBMIT_FLAG.search(text)
    ]

    assert len(messages) > 40
    assert [message for message in messages if SUBMIT_FLAG.search(message)] == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"skip_bad_records": -1}, "skip_bad_records cannot be negative"),
        ({"split_size": "large"}, "split_size: "),
        ({"sequential": True, "page": True}, "sequential has no dashboard for page=True"),
        ({"key": "client.key"}, "key requires master"),
        ({"file": "--output is"}, "file --output is is not a file"),
    ],
)
def test_usage_error_names_the_keyword(tmp_path, keywords, message):
    with pytest.raises(zmr.UsageError) as raised:
        zmr.run(zmr.Job(), input=__file__, output=tmp_path, **keywords)

    assert str(raised.value).startswith(message)


def test_job_failure_names_keywords_and_preserves_user_text(embedded_cluster, tmp_path):
    def reject_line(line):
        raise ValueError(line)

    input_path, output_path = tmp_path / "use --resume here", tmp_path / "add --overwrite now"
    input_path.write_text("try --memory 1GB and --overwrite\n")
    with pytest.raises(zmr.JobFailed) as raised:
        embedded_cluster.run(zmr.Job(map=reject_line), input=input_path, output=output_path)

    assert f"{input_path}, line 1: ValueError: try --memory 1GB and --overwrite" in str(raised.value)
    assert str(raised.value).endswith("add: resume=True, skip_bad_records=1")
    assert not any("zmr/client" in str(entry.path) for entry in raised.traceback)

    (output_path / "notes.txt").touch()
    with pytest.raises(zmr.JobFailed) as raised:
        embedded_cluster.run(zmr.Job(), input=input_path, output=output_path)
    assert str(raised.value) == f"{output_path} is not empty: add overwrite=True to replace the output in it"


def test_names_and_keywords_are_discoverable():
    assert [name for name in dir(zmr) if not name.startswith("__")] == sorted(set(zmr.__all__) - {"__version__"})
    assert inspect.signature(zmr.run).parameters["memory"].default == "512MB"
    assert {"slots", "master", "work_directory"} <= inspect.signature(zmr.Cluster).parameters.keys()
    assert {"overwrite", "slots"} & inspect.signature(zmr.Cluster.run).parameters.keys() == {"overwrite"}
    for name in set(zmr.__all__) - {"__version__"}:
        assert "**keywords" not in pydoc.render_doc(getattr(zmr, name), renderer=pydoc.plaintext)


def test_report_and_cluster_have_short_reprs(embedded_cluster, tmp_path):
    job = zmr.Job(map=lambda line: zmr.count("lines") or [line], reducers=0)
    (tmp_path / "in").write_text("a\nb\n")
    report = embedded_cluster.run(job, input=tmp_path / "in", output=tmp_path / "out")

    assert repr(report).splitlines() == [
        f"<zmr.Report {report.id} 'job': done, {report.seconds:.2f} s, steps=1",
        f"  output '{tmp_path}/out': records=2, files=1, bytes=8",
        "  counters: lines=2>",
    ]
    assert repr(embedded_cluster) == "<zmr.Cluster embedded, slots=2, open>"

    report.failure = Failure("\x1b[2J\n" + "x" * 1000)
    assert re.fullmatch(r"  failure: \\x1b\[2J\\nx{,300}…>", repr(report).splitlines()[-1])
    assert pickle.loads(pickle.dumps(zmr.JobFailed(report))).report == report
