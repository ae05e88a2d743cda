"""`configs/zmr.sbatch` on a real two-node Slurm cluster on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import CONFIG_DIRECTORY
from tests.support.cluster import BIN_DIRECTORY, Daemon, build_flags, find_free_port, wait_until, write_file
from tests.support.gated_job import GATED_JOB

pytestmark = pytest.mark.services


class SlurmCluster:
    """A Slurm controller and two nodes, with all their state in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.environment = {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "PATH": f"{BIN_DIRECTORY}:/usr/sbin:{os.environ['PATH']}",
            "ZMR_DRAIN": "2s",
            "ZMR_SCRATCH": str(directory / "scratch"),
        }
        self.daemons = []

    def start_daemons(self):
        """Start munged, slurmctld and two slurmd processes, and wait until both nodes are idle."""
        directory, host = self.directory, socket.gethostname().partition(".")[0]
        node_lines = "".join(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={find_free_port()} CPUs=4 RealMemory=8000\n"
            for name in ("n1", "n2")
        )
        write_file(
            directory / "slurm.conf",
            f"""
            ClusterName=zmr
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={find_free_port()}
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthInfo=socket={directory}/munge.socket
            SlurmUser=root
            StateSaveLocation={directory}
            SlurmdSpoolDir={directory}/spool-%n
            SlurmctldPidFile={directory}/slurmctld.pid
            SlurmdPidFile={directory}/slurmd-%n.pid
            SlurmdParameters=config_overrides
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU_Memory
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            MpiDefault=none
            MailProg=/bin/true
            PartitionName=all Nodes=ALL Default=YES State=UP
            """,
        )
        with open(directory / "slurm.conf", "a") as config:
            config.write(node_lines)
        self.run_command("mungekey", f"--keyfile={directory}/munge.key")
        munge_paths = {f"{name}_file": directory / f"munge.{name}" for name in ("key", "pid", "seed", "log")}
        self._start_daemon("munged", "--foreground", *build_flags(socket=directory / "munge.socket", **munge_paths))
        wait_until((directory / "munge.socket").exists, "munged")
        self._start_daemon("slurmctld", "-D")
        for name in ("n1", "n2"):
            self._start_daemon("slurmd", "-D", "-N", name)
        sinfo_command = ["sinfo", "-hN", "-o", "%t"]
        wait_until(lambda: self.run_command(*sinfo_command, check=False).split() == ["idle"] * 2, "two idle nodes")

    def run_command(self, *command, check=True, cwd=None):
        """Run `command` against this cluster and return its stdout."""
        arguments, environment = list(map(str, command)), os.environ | self.environment
        result = subprocess.run(arguments, env=environment, cwd=cwd, check=check, stdout=subprocess.PIPE, text=True)
        return result.stdout

    def submit_job(self, gated_job):
        """Submit `gated_job` with `zmr.sbatch`, and return the Slurm job id."""
        allocation = ["--cpus-per-task=1", "--mem-per-cpu=1200M"]
        script = [CONFIG_DIRECTORY / "zmr.sbatch", GATED_JOB, *build_flags(**gated_job.build_options())]
        return self.run_command("sbatch", "--parsable", *allocation, *script, cwd=gated_job.directory).strip()

    def wait_for_final_state(self, job_id):
        """Wait until the queue is empty, and return the Slurm state of `job_id`."""
        wait_until(lambda: not self.run_command("squeue", "--noheader"), "the allocation to end")
        return self.run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T").strip()

    def stop_daemons(self):
        """Cancel this cluster's jobs and kill its daemons."""
        self.run_command("scancel", "--full", "--signal=KILL", "--user=root", check=False)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.run_command("squeue", "--noheader", check=False), timeout_seconds=20)
        for daemon in reversed(self.daemons):
            daemon.signal_process_tree(signal.SIGKILL)
            daemon.process.wait()

    def _start_daemon(self, *command):
        self.daemons.append(Daemon(command, self.directory / f"daemon-{len(self.daemons)}.log", self.environment))


@pytest.fixture(scope="module")
def slurm():
    # munged requires a short, world-accessible path, so pytest's temporary directories are unsuitable.
    with tempfile.TemporaryDirectory(prefix="zmr-slurm-", dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        slurm = SlurmCluster(Path(directory))
        try:
            slurm.start_daemons()
            yield slurm
        finally:
            slurm.stop_daemons()


def list_processes_with_cwd(directory):
    return [process.info for process in psutil.process_iter(["cwd", "name"]) if process.info["cwd"] == str(directory)]


def test_same_command_resumes_job_after_cancelled_allocation_and_cleans_up(slurm, gated_job):
    gated_job.close_gates("map7")
    first_job_id = slurm.submit_job(gated_job)
    gated_job.wait_at_gate("map7")
    wait_until(lambda: len(list(slurm.directory.glob("scratch/maps-*/[0-9]*"))) == 7, "the other maps")
    slurm.run_command("scancel", first_job_id)
    assert slurm.wait_for_final_state(first_job_id) == "CANCELLED"

    gated_job.open_gates()
    second_job_id = slurm.submit_job(gated_job)

    assert slurm.wait_for_final_state(second_job_id) == "COMPLETED", (
        gated_job.directory / f"slurm-{second_job_id}.out"
    ).read_text()
    report = json.loads((gated_job.output / "_SUCCESS").read_text())
    gated_job.check_output(report)
    assert report["steps"][0]["maps"]["reused"] > 0
    events = map(json.loads, (gated_job.directory / f"zmr-{second_job_id}.log").read_text().splitlines())
    assert [event["slots"] for event in events if event["event"] == "worker.joined"] == [1, 1]
    assert not list(gated_job.directory.glob(".zmr-*")), "the keys must be removed"
    assert not list(slurm.directory.glob("scratch/*"))
    assert not list_processes_with_cwd(gated_job.directory)
