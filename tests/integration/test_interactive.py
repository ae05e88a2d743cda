"""Actions in a Python REPL on a terminal and in a Jupyter kernel: definitions, progress, errors and interrupts."""

import os
import re
import sys
import textwrap

import pexpect
import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.support.cluster import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*forkpty:DeprecationWarning")  # pexpect calls exec at once.

TIMEOUT_SECONDS = 60
PROMPT = ">>> "
DEFINITIONS = """
import os, sys, time, zmr
from dataclasses import dataclass

@dataclass
class Item:
    value: int

def convert_number(number):
    return Item(number * 2)

def wait_at_middle(line):
    while line == "0050" and os.path.exists(gate_path):
        time.sleep(0.01)
    return line

gate_path = os.path.abspath("gate")
lines = zmr.read_text("lines.txt")
"""
REDEFINITIONS = """
@dataclass
class Item:
    value: int
    unit: str = "m"

def convert_number(number):
    return Item(number * 3)
"""
COLLECT = "zmr.from_items([1, 2]).map(convert_number).collect()"
BLOCKED_COUNT = "lines.map(wait_at_middle).count(split_size='500B')"
HALF_DONE = r"(49|50)%.*map 0/2, 2 running"


@pytest.fixture
def gate_path(tmp_path):
    """While this file exists, each of two map tasks blocks in the middle of its split."""
    (tmp_path / "lines.txt").write_text("".join(f"{index % 100:04}\n" for index in range(200)))
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


def list_child_pids(pid):
    return [child.pid for child in psutil.Process(pid).children()]


class Repl:
    """The interactive interpreter on a pseudoterminal."""

    def __init__(self, directory):
        environment = os.environ | {"TERM": "xterm", "PYTHON_BASIC_REPL": "1", "PYTHON_HISTORY": os.devnull}
        options = {"cwd": directory, "env": environment, "encoding": "utf-8", "timeout": TIMEOUT_SECONDS}
        self.process = pexpect.spawn(sys.executable, ["-q"], dimensions=(40, 160), **options)
        self.process.delaybeforesend = None
        self.wait_for_prompt()

    def wait_for_prompt(self):
        self.process.expect_exact([PROMPT, "\n... "])
        return self.process.before

    def run_code(self, code):
        """Type `code` line by line, and return the output of the last line."""
        for line in code.split("\n"):
            self.process.sendline(line)
            output = self.wait_for_prompt()
        return output


class Kernel:
    """A Jupyter kernel on Unix sockets."""

    def __init__(self, directory):
        self.manager = KernelManager(transport="ipc", connection_file=str(directory / "kernel.json"))
        self.manager.ip = f"@zmr-test-kernel-{os.getpid()}"
        self.manager.start_kernel(cwd=directory, env=os.environ | {"IPYTHONDIR": str(directory / "ipython")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_SECONDS)

    def run_cell(self, code, on_display=lambda text: None):
        """Run `code`, and return the content of its output messages by message type."""
        contents = {}

        def handle_message(message):
            contents.setdefault(message["msg_type"], []).append(message["content"])
            if message["msg_type"].endswith("display_data"):
                on_display(message["content"]["data"].get("text/plain", ""))

        self.client.execute_interactive(code, output_hook=handle_message, timeout=TIMEOUT_SECONDS)
        return contents

    def evaluate_cell(self, code):
        contents = self.run_cell(code)
        assert "error" not in contents, "\n".join(contents["error"][0]["traceback"])
        return contents["execute_result"][0]["data"]["text/plain"]


@pytest.fixture
def repl(tmp_path, gate_path):
    session = Repl(tmp_path)
    with session.process:
        session.run_code(DEFINITIONS + "cluster = zmr.Cluster(slots=2).__enter__()")
        yield session


@pytest.fixture
def kernel(tmp_path, gate_path):
    session = Kernel(tmp_path)
    try:
        session.run_cell(DEFINITIONS + "cluster = zmr.Cluster(slots=2).__enter__()")
        yield session
    finally:
        session.client.stop_channels()
        session.manager.shutdown_kernel(now=True)


def test_repl_runs_redefined_code_shows_progress_and_survives_interrupts(repl, gate_path):
    assert "[Item(value=2), Item(value=4)]" in repl.run_code(COLLECT)
    repl.run_code(REDEFINITIONS)
    assert "[Item(value=3, unit='m'), Item(value=6, unit='m')]" in repl.run_code(COLLECT)
    child_pids = list_child_pids(repl.process.pid)

    for interrupt_count in 1, 2:
        repl.process.sendline(BLOCKED_COUNT)
        repl.process.expect(HALF_DONE)
        for _ in range(interrupt_count):
            repl.process.sendintr()
        repl.process.expect_exact("KeyboardInterrupt")
        assert interrupt_count > 1 or "\x1b[?25h" in repl.process.before  # The cursor is visible again.
        wait_until(lambda: not psutil.Process(child_pids[0]).children(), "the cancelled tasks to exit")
        repl.process.sendline("6 * 7")
        repl.process.expect(rf"\b42\s+.*{PROMPT}")

    gate_path.unlink()
    assert re.search(r"\b200\r\n", repl.run_code(BLOCKED_COUNT))
    assert list_child_pids(repl.process.pid) == child_pids
    repl.process.sendeof()
    assert "Traceback" not in repl.process.read()
    assert not psutil.pid_exists(child_pids[0])


def test_task_output_is_printed_verbatim_above_the_progress(repl, gate_path):
    text = "[bold]" + "x" * 300
    repl.process.sendline(f"zmr.from_items(['0050']).map(wait_at_middle).map(lambda _: print({text!r})).count()")
    repl.process.expect("map 0/1")
    gate_path.unlink()

    assert f"\x1b[2K{text}\r\n" in repl.wait_for_prompt()


def test_progress_can_be_disabled_and_rich_is_not_imported(repl):
    output = repl.run_code(
        "zmr.from_items([1]).map(lambda _: time.sleep(1)).count(progress=False), 'rich' in sys.modules"
    )

    assert "(1, False)" in output and "running" not in output


def test_kernel_runs_redefined_code_shows_progress_and_survives_interrupts(kernel, gate_path):
    assert kernel.evaluate_cell(COLLECT) == "[Item(value=2), Item(value=4)]"
    kernel.run_cell(REDEFINITIONS)
    assert kernel.evaluate_cell(COLLECT) == "[Item(value=3, unit='m'), Item(value=6, unit='m')]"
    child_pids = list_child_pids(kernel.manager.provisioner.pid)

    for interrupt_count in 1, 2:
        remaining_interrupts = list(range(interrupt_count))

        def interrupt_when_half_done(text):
            while re.search(HALF_DONE, text) and remaining_interrupts:
                remaining_interrupts.pop()
                kernel.manager.interrupt_kernel()

        contents = kernel.run_cell(BLOCKED_COUNT, interrupt_when_half_done)
        assert contents["error"][0]["ename"] == "KeyboardInterrupt"
        assert len(contents["display_data"]) == 1
        wait_until(lambda: not psutil.Process(child_pids[0]).children(), "the cancelled tasks to exit")

    contents = kernel.run_cell(BLOCKED_COUNT, lambda _: gate_path.unlink(missing_ok=True))
    assert contents["execute_result"][0]["data"]["text/plain"] == "200"
    assert contents["update_display_data"][-1]["data"] == {}
    assert list_child_pids(kernel.manager.provisioner.pid) == child_pids

    failing_cell = """
        def invert_number(number):
            return 1 / number

        zmr.from_items([1, 0]).map(invert_number).collect()
    """
    (error,) = kernel.run_cell(textwrap.dedent(failing_cell))["error"]
    assert error["ename"] == "JobFailed"
    assert "return 1 / number" in error["evalue"] and "skip_bad_records=1" in error["evalue"]
    assert "resume" not in error["evalue"] and "zmr replay" not in error["evalue"]
    assert "job_submission" not in "".join(error["traceback"])
