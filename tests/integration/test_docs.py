"""The manual's examples run, its links resolve, and its reference is complete.

A page's blocks run in order in an empty directory. A `python` block whose first line is `# NAME.py` is saved under that
name instead. An `sh` block runs if `<!-- run -->` precedes it, and must print a `text` block that follows.
"""

import dataclasses
import os
import re
import subprocess
import sys

import pytest

import zmr
from tests.support import PROJECT_DIRECTORY
from tests.support.cluster import BIN_DIRECTORY
from zmr.config import RunOptions, get_public_name

PAGES = [*PROJECT_DIRECTORY.glob("*.md"), *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^(<!-- run -->\n)?```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def iter_statements(page):
    for run_marker, language, code, output in CODE_BLOCK.findall(page.read_text()):
        if language == "python" and (file_comment := re.match(r"# (\w+\.py)\n", code)):
            yield f"__import__('pathlib').Path({file_comment[1]!r}).write_text({code!r})"
        elif language == "python":
            yield code
        elif run_marker:
            yield f"_stdout = __import__('subprocess').check_output(['bash', '-ec', {code!r}], text=True)"
            yield f"assert _stdout.endswith({output!r}), _stdout"


@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_statements(page))], ids=lambda page: page.name)
def test_code_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(iter_statements(page)))
    env = os.environ | {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}

    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def test_reference_lists_every_option_and_field():
    reference = (PROJECT_DIRECTORY / "docs/reference.md").read_text()
    flags = ["--" + get_public_name(field) for field in dataclasses.fields(RunOptions)]
    flags[flags.index("--work-directory")] = "work_directory="
    fields = [field.name for field in dataclasses.fields(zmr.Job) if field.repr]

    assert [name for name in [*flags, *fields, *zmr.Report.__struct_fields__] if f"`{name}" not in reference] == []


def test_reference_lists_every_dataset_source_and_method():
    reference = (PROJECT_DIRECTORY / "docs/reference.md").read_text()
    sources = [f"zmr.{name}" for name in dir(zmr) if name.startswith(("read_", "from_"))]
    methods = [name for name in dir(zmr.Dataset) if not name.startswith("_")]

    assert "zmr.read_text" in sources
    assert [name for name in [*sources, *methods] if not re.search(rf"`{name}[(`]", reference)] == []


def test_architecture_references_existing_code():
    code_references = re.findall(r"`([\w/]+\.py):?(\w*)`", (PROJECT_DIRECTORY / "docs/architecture.md").read_text())

    assert len(code_references) > 30
    for file, name in code_references:
        assert re.search(rf"(def|class) {name}\b", (PROJECT_DIRECTORY / "zmr" / file).read_text()), (file, name)
