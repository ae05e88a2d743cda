"""The sample files in `configs/`, and the daemons' errors for an invalid configuration file."""

import dataclasses
import re
import subprocess
import tomllib

import pytest

from tests.support import CONFIG_DIRECTORY, PROJECT_DIRECTORY
from tests.support.cluster import BIN_DIRECTORY, Daemon, build_flags, find_free_port, write_file
from zmr.config import MasterSettings, WorkerSettings, get_public_name
from zmr.protocol.keys import write_keys

SETTINGS_BY_ROLE = {"master": MasterSettings, "worker": WorkerSettings}


def get_defaults(role):
    fields = dataclasses.fields(SETTINGS_BY_ROLE[role])
    defaults = {get_public_name(field): field.metadata.get("default", field.default) for field in fields}
    return defaults | {"log-level": "info"}


def read_uncommented_sample(role):
    return re.sub(r"^# (?=[a-z-]+ = )", "", (CONFIG_DIRECTORY / f"{role}.toml").read_text(), flags=re.MULTILINE)


def build_daemon_command(role, key_directory, config_path):
    return [BIN_DIRECTORY / f"zmr-{role}", *build_flags(key=key_directory / f"{role}.key", config=config_path)]


@pytest.mark.parametrize("role", SETTINGS_BY_ROLE)
def test_sample_file_and_docs_list_every_setting_with_its_default(role):
    explicit_settings = tomllib.loads((CONFIG_DIRECTORY / f"{role}.toml").read_text())
    all_settings = tomllib.loads(read_uncommented_sample(role))
    section = (PROJECT_DIRECTORY / "docs/cluster.md").read_text().partition(f"### zmr-{role}\n")[2].partition("\n#")[0]
    documented_defaults = dict(re.findall(r"^\| `([a-z-]+)` \| ([^|]*) \|", section, re.MULTILINE))

    assert all_settings.keys() == documented_defaults.keys() == get_defaults(role).keys()
    for name, default in get_defaults(role).items():
        if default not in ("", None, dataclasses.MISSING):
            assert name in explicit_settings or all_settings[name] == default
            assert documented_defaults[name] == f"`{default}`".replace("True", "true")


def test_daemons_start_with_sample_files(tmp_path):
    write_keys(tmp_path)
    address = f"127.0.0.1:{find_free_port()}"
    state_flags = ["--state-directory", tmp_path / "state"]
    loopback_flags = {
        "master": ["--listen", address, "--updates-port=0", "--page-listen=127.0.0.1:0", *state_flags],
        "worker": ["--master", address, "--listen=127.0.0.1:0", "--advertise=127.0.0.1", "--scratch", tmp_path],
    }
    daemons = {}
    try:
        for role, flags in loopback_flags.items():
            config_path = write_file(tmp_path / f"{role}.toml", read_uncommented_sample(role))
            daemons[role] = Daemon(build_daemon_command(role, tmp_path, config_path) + flags, tmp_path / f"{role}.log")
        daemons["worker"].wait_for_event("worker.connected")
        event = daemons["master"].wait_for_event("worker.joined")
    finally:
        for daemon in daemons.values():
            daemon.process.terminate()
            daemon.process.wait()

    assert (event["slots"], event["rack"]) == (8, "/rack2")


@pytest.mark.parametrize(
    ("role", "line", "expected_name"),
    [
        ("master", 'hartbeat = "1s"', "hartbeat"),
        ("master", 'max-tries = "many"', "max-tries"),
        ("master", 'worker-wait = "soon"', "worker-wait"),
        ("master", "listen = ", "bad.toml"),
        ("worker", "slots = 2.5", "slots"),
        ("worker", "drain = [1, 2]", "drain"),
    ],
)
def test_error_names_unknown_or_invalid_setting(tmp_path, role, line, expected_name):
    write_keys(tmp_path)
    command = build_daemon_command(role, tmp_path, write_file(tmp_path / "bad.toml", line))
    command += ["--master" if role == "worker" else "--listen", f"127.0.0.1:{find_free_port()}"]

    result = subprocess.run(command, capture_output=True, text=True, timeout=30)

    assert result.returncode == 2
    assert expected_name in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.services
def test_kubernetes_manifests_match_schema_and_use_existing_flags():
    import kubernetes_validate
    import yaml

    paths = sorted((CONFIG_DIRECTORY / "kubernetes").glob("*.yaml"))
    documents = [document for path in paths for document in yaml.safe_load_all(path.read_text())]
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    pods = [document["spec"]["template"]["spec"] for document in documents if document["kind"] == "Deployment"]

    for role, pod in zip(SETTINGS_BY_ROLE, pods, strict=True):
        (container,) = pod["containers"]
        assert container["command"] == [f"zmr-{role}"]
        assert {flag[2:].partition("=")[0] for flag in container["args"]} <= {"key", *get_defaults(role)}
    pods[0]["containerz"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents[2], "1.32", strict=True)
