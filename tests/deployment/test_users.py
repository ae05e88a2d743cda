"""The master, a worker and a client as separate Unix users, configured as the documentation describes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support import PROJECT_DIRECTORY
from tests.support.cluster import Daemon, build_flags, find_free_port, write_file
from zmr.protocol.keys import write_keys

pytestmark = pytest.mark.services

USER_IDS = {"master": 64101, "worker": 64102, "client": 64103, "other": 64104}
SHARED_GROUP_ID = 64100
# Python and the project may be under root's home directory, so each process bind-mounts them in a mount namespace.
BIND_MOUNTS = {
    "python": sys.base_prefix,
    "packages": sysconfig.get_path("purelib"),
    "source/zmr": PROJECT_DIRECTORY / "zmr",
}
MOUNT_SCRIPT = 'while [ "$1" != -- ]; do mount --bind -o ro "$1" "$2" || exit; shift 2; done; shift; exec "$@"'


class MultiUserHost:
    """Builds commands that run as the users in `USER_IDS`, with mount points and key files under `directory`."""

    def __init__(self, directory):
        self.directory = directory
        for mount_point in BIND_MOUNTS:
            (directory / mount_point).mkdir(parents=True)
        for path in write_keys(directory / "keys"):
            os.chown(path, USER_IDS[path.stem], 0)

    def build_command(self, user, *arguments):
        """Return a command that runs `arguments` as `user`, with a umask of 077."""
        directory, user_id = self.directory, USER_IDS[user]
        group_flag = f"--groups={SHARED_GROUP_ID}" if user in ("worker", "client") else "--clear-groups"
        return [
            *["unshare", "--mount", "sh", "-c", f"umask 077; cd {directory}; {MOUNT_SCRIPT}", "sh"],
            *[path for mount_point, source in BIND_MOUNTS.items() for path in (source, directory / mount_point)],
            *["--", "setpriv", f"--reuid={user_id}", f"--regid={user_id}", group_flag],
            *["env", "-i", "PATH=/usr/bin:/bin", f"PYTHONHOME={directory}/python"],
            *[f"LD_LIBRARY_PATH={directory}/python/lib", f"PYTHONPATH={directory}/source:{directory}/packages"],
            *arguments,
        ]

    def build_python_command(self, user, code, *arguments):
        """Return a command that runs Python `code` as `user`, with `arguments` and the user's `--key`."""
        interpreter = self.directory / "python/bin/python{}.{}".format(*sys.version_info)
        key_path = self.directory / f"keys/{user}.key"
        return self.build_command(user, interpreter, "-c", code, *arguments, "--key", key_path)


def run_command(command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=90)


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(prefix="zmr-users-", dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        yield MultiUserHost(Path(directory))


@pytest.fixture
def master_address(host):
    """The address of a cluster whose master and worker run as their own users."""
    address, scratch_directory = f"127.0.0.1:{find_free_port()}", host.directory / "scratch"
    state_directory = host.directory / "state"
    for directory, user in ((state_directory, "master"), (scratch_directory, "worker")):
        directory.mkdir(mode=0o700)
        shutil.chown(directory, USER_IDS[user])
    flags_by_role = {
        "master": build_flags(listen=address, state_directory=state_directory),
        "worker": build_flags(master=address, slots=1, scratch=scratch_directory),
    }
    daemons = {}
    try:
        for role, flags in flags_by_role.items():
            command = host.build_python_command(role, f"from zmr.cli.daemons import run_{role}; run_{role}()", *flags)
            daemons[role] = Daemon(command, host.directory / role)
        daemons["worker"].wait_for_event("worker.connected")
        yield address
    finally:
        for daemon in daemons.values():
            daemon.process.terminate()
            daemon.process.wait()


@pytest.fixture
def job_submitter(host, master_address):
    """A function that submits a word count as the client user."""
    arguments = ["import zmr.__main__", "submit", "zmr.examples.word_count", "--json", "--master", master_address]
    return lambda **options: run_command(host.build_python_command("client", *arguments, *build_flags(**options)))


def test_client_user_can_read_and_delete_work_directory_of_worker_user(host, master_address):
    work_directory = host.directory / "work"
    subprocess.run(["install", "-d", "-g", str(SHARED_GROUP_ID), "-m", "2775", work_directory], check=True)
    input_path = write_file(work_directory / "in.txt", "a b a\n")
    code = f"""if True:
        import os, sys, zmr
        os.environ["ZMR_WORK_DIRECTORY"] = {str(work_directory)!r}
        with zmr.Cluster(master={master_address!r}, key=sys.argv[-1]) as cluster:
            work_path = cluster.work_directory.create_path()
            cluster.run("zmr.examples.word_count", input={str(input_path)!r}, output=work_path.path)
            print(len(list(zmr.read(work_path.path))), oct(os.stat(os.path.dirname(work_path.path)).st_mode & 0o777))
    """

    result = run_command(host.build_python_command("client", code))

    assert result.stdout == "2 0o770\n", result.stderr
    assert list(work_directory.iterdir()) == [input_path]


def test_client_user_can_read_and_delete_output_of_worker_user(host, job_submitter):
    shared_directory = host.directory / "data"
    subprocess.run(["install", "-d", "-g", str(SHARED_GROUP_ID), "-m", "2770", shared_directory], check=True)
    input_path = write_file(shared_directory / "in.txt", "to be or not to be\n")
    output_directory = shared_directory / "runs/out"

    result = job_submitter(input=input_path, output=output_directory, reducers=1)

    assert result.returncode == 0, result.stderr
    assert (output_directory / "_SUCCESS").stat().st_uid == USER_IDS["worker"]
    (part_path,) = output_directory.glob("part-*")
    assert run_command(host.build_command("client", "cat", part_path)).stdout == part_path.read_text() != ""
    for user, path in (("other", part_path), ("worker", host.directory / "keys/master.key")):
        assert "Permission denied" in run_command(host.build_command(user, "cat", path)).stderr
    assert run_command(host.build_command("client", "rm", "-rf", shared_directory / "runs")).returncode == 0
    assert list(shared_directory.iterdir()) == [input_path]

    private_directory = host.directory / "private"
    private_directory.mkdir(mode=0o700)
    shutil.chown(private_directory, USER_IDS["client"])
    result = job_submitter(input=input_path, output=private_directory / "out")
    assert result.returncode == 2
    assert str(USER_IDS["worker"]) in result.stderr
    assert str(private_directory) in result.stderr
