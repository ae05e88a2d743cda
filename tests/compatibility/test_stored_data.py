"""Outputs, key files and settings that a release stored still open."""

import json
import shutil
import tomllib

import pytest
import zmq

import zmr
from tests.compatibility import GOLDEN_DIRECTORY
from tests.compatibility.golden_records import OUTPUTS, write_shuffled_keys
from tests.support.cluster import BIN_DIRECTORY, Daemon, build_flags, find_free_port, read_part_files, run_zmr

ROLES = ("master", "worker", "client")


@pytest.mark.parametrize("name", OUTPUTS)
def test_read_returns_the_stored_records(name):
    _, expected = OUTPUTS[name]

    records = list(zmr.read(GOLDEN_DIRECTORY / "outputs" / name))

    assert records == expected
    assert list(map(type, records)) == list(map(type, expected))


@pytest.mark.parametrize("name", OUTPUTS)
def test_job_reads_the_stored_records(name, embedded_cluster, tmp_path):
    writer, expected = OUTPUTS[name]
    job = zmr.Job(read=writer.name, reducers=0, write="zmr")

    embedded_cluster.run(job, input=GOLDEN_DIRECTORY / "outputs" / name, output=tmp_path / "output")

    assert list(zmr.read(tmp_path / "output")) == expected


def test_stored_position_is_loaded():
    (position,) = zmr.read(GOLDEN_DIRECTORY / "positions")

    assert (position.path, position.offset) == ("/data/golden/seed.txt", 0)


def test_overwrite_replaces_a_stored_output(embedded_cluster, tmp_path):
    output_directory = shutil.copytree(GOLDEN_DIRECTORY / "outputs/jsonl-partitioned", tmp_path / "output")
    job = zmr.Job(reducers=0, write="lines")

    embedded_cluster.run(job, input=GOLDEN_DIRECTORY / "outputs/lines", output=output_directory, overwrite=True)

    assert sorted(path.name for path in output_directory.iterdir()) == ["_SUCCESS", "part-00000.txt"]


def test_keys_stay_in_the_same_part_files(embedded_cluster, tmp_path):
    (tmp_path / "seed.txt").write_text("seed\n")

    write_shuffled_keys(embedded_cluster, tmp_path / "seed.txt", tmp_path / "output")

    assert read_part_files(tmp_path / "output") == read_part_files(GOLDEN_DIRECTORY / "shuffled")


def write_key_files(directory):
    key_pairs = {role: [key.decode() for key in zmq.curve_keypair()] for role in ROLES}
    public_keys = {role: public for role, (public, _) in key_pairs.items()}
    for role, (_, secret) in key_pairs.items():
        template = (GOLDEN_DIRECTORY / f"{role}.key.template").read_text()
        (directory / f"{role}.key").write_text(template.format(secret=secret, **public_keys))


def test_cluster_runs_with_stored_keys_and_settings(tmp_path):
    write_key_files(tmp_path)
    address = f"127.0.0.1:{find_free_port()}"
    loopback_options = {
        "master": {"listen": address, "updates_port": 0, "page_listen": "127.0.0.1:0"},
        "worker": {"master": address, "listen": "127.0.0.1:0", "advertise": "127.0.0.1", "scratch": tmp_path},
    }
    daemons = []
    try:
        for role, options in loopback_options.items():
            arguments = build_flags(config=GOLDEN_DIRECTORY / f"{role}.toml", key=tmp_path / f"{role}.key", **options)
            daemons.append(Daemon([BIN_DIRECTORY / f"zmr-{role}", *arguments], tmp_path / f"{role}.log"))
        daemons[-1].wait_for_event("worker.connected")
        (worker,) = json.loads(run_zmr("workers", json=True, master=address, key=tmp_path / "client.key").stdout)
    finally:
        for daemon in daemons:
            daemon.kill_process()

    settings = tomllib.loads((GOLDEN_DIRECTORY / "worker.toml").read_text())
    assert (worker["host"], worker["rack"], worker["slots"]) == (settings["host"], settings["rack"], settings["slots"])
    assert worker.keys() >= {"id", "address", "state", "maps", "reduces", "silent_s"}
