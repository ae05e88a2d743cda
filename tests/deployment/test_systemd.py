"""The daemons' sd_notify messages, and the systemd units in `configs/`."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from tests.support import CONFIG_DIRECTORY
from tests.support.cluster import BIN_DIRECTORY, Daemon, build_flags, find_free_port
from zmr.protocol.keys import write_keys


@pytest.mark.parametrize(("role", "is_abstract"), [("master", False), ("worker", True)])
def test_daemon_sends_ready_watchdog_and_stopping_notifications(tmp_path, monkeypatch, role, is_abstract):
    write_keys(tmp_path)
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    socket_name = f"@zmr-test-{os.getpid()}" if is_abstract else "notify"
    address = f"127.0.0.1:{find_free_port()}"
    flags = build_flags(listen=address) if role == "master" else build_flags(master=address, scratch=tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, contextlib.ExitStack() as stack:
        systemd.bind(socket_name.replace("@", "\0"))
        systemd.settimeout(60)
        environment = {"NOTIFY_SOCKET": socket_name, "WATCHDOG_USEC": "150000"}
        daemon = Daemon([BIN_DIRECTORY / f"zmr-{role}", "--key", f"{role}.key", *flags], tmp_path / "log", environment)
        stack.callback(daemon.signal_process_tree, signal.SIGKILL)

        assert systemd.recv(99) == b"READY=1"
        assert role == "worker" or daemon.read_events("master.started"), "the master must listen before READY"
        assert [systemd.recv(99) for _ in range(4)] == [b"WATCHDOG=1"] * 4
        daemon.process.terminate()
        assert next(state for state in iter(lambda: systemd.recv(99), None) if state != b"WATCHDOG=1") == b"STOPPING=1"
        assert daemon.process.wait(60) == 0
    assert daemon.read_events()[-1]["event"] == f"{role}.stopped"


@pytest.mark.services
@pytest.mark.parametrize("unit_name", ["zmr-master.service", "zmr-worker.service"])
def test_unit_passes_systemd_analyze_verify(tmp_path, unit_name):
    def verify_unit(text):
        (tmp_path / unit_name).write_text(text.replace("/opt/zmr/bin", str(BIN_DIRECTORY)))
        command = ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / unit_name]
        return subprocess.run(command, capture_output=True, text=True)

    unit = (CONFIG_DIRECTORY / "systemd" / unit_name).read_text()

    assert (verify_unit(unit).returncode, verify_unit(unit).stderr) == (0, "")
    assert verify_unit(unit.replace("WatchdogSec", "WatchcatSec")).returncode, (
        "the verifier must detect a misspelled directive"
    )


@pytest.mark.services
def test_sysusers_file_creates_service_users_and_group(tmp_path):
    (tmp_path / "etc").mkdir()

    subprocess.run(["systemd-sysusers", f"--root={tmp_path}", CONFIG_DIRECTORY / "systemd/zmr.sysusers"], check=True)

    assert {"zmr-master", "zmr-worker"} <= {line.split(":")[0] for line in (tmp_path / "etc/passwd").open()}
    assert any(line.startswith("zmr:") and line.endswith(":zmr-worker\n") for line in (tmp_path / "etc/group").open())
