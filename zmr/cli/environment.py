"""Runs a command in the environment of a task. A process reads some of these variables only at startup."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping

from zmr.logs import print_to_stderr
from zmr.model.limits import HASH_SEED, SINGLE_THREAD_VARIABLES

RESTART_COMMAND = "_restarted"
"""The hidden subcommand that runs `continue_after_restart`."""
_DEBUGGER_MODULES = {"bdb", "pydevd"}


def set_single_thread_defaults() -> None:
    """Limit numeric libraries to one thread. Call this before NumPy loads, which starts a busy thread per core."""
    os.environ.update(SINGLE_THREAD_VARIABLES | os.environ)


def call_in_task_environment(command: Callable[[], int], env: Mapping[str, str]) -> int:
    """Call `command` with the variables `env` and the tasks' hash seed, restarting Python if necessary."""
    set_single_thread_defaults()
    variables = {**env, "PYTHONHASHSEED": HASH_SEED}
    if not variables.items() <= os.environ.items():
        if _DEBUGGER_MODULES.isdisjoint(sys.modules):  # A restart would lose the breakpoints.
            _restart_process(command, variables)
        print_to_stderr(f"hint: to reproduce a task, start the debugger with PYTHONHASHSEED={HASH_SEED} and any --env")
        os.environ.update(env)
    return command()


def _restart_process(command: Callable[[], int], variables: dict[str, str]) -> None:
    """Pickle `command`. Parsing the arguments again could fail: --config may be a pipe, and the locale may change."""
    with tempfile.TemporaryFile() as command_file:
        pickle.dump(command, command_file)
        command_file.seek(0)
        os.set_inheritable(command_file.fileno(), True)
        program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [*program, RESTART_COMMAND, str(command_file.fileno())], os.environ | variables)


def continue_after_restart(file_descriptor: int, /) -> int:
    """Call the command that was pickled to `file_descriptor` before the restart, and return its exit status."""
    with open(file_descriptor, "rb") as command_file:
        command: Callable[[], int] = pickle.load(command_file)
    return command()
