"""Where actions run, and the lifetime of their work directories."""

import gc
import os
import stat
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import zmr
from tests.support.cluster import wait_until
from zmr.api import action_context
from zmr.api.action_context import open_action_context
from zmr.client import shared_directory
from zmr.client.work_directory import WorkDirectory
from zmr.config import ClusterOptions
from zmr.master import server
from zmr.protocol.client_messages import ListJobs, ReportList

CREATE_PATH_AND_WAIT = """
import os, sys, zmr
work_path = zmr.Cluster(scratch=sys.argv[1], work_directory=sys.argv[2]).work_directory.create_path()
os.mkdir(work_path.path)
print(work_path.path, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def default_clusters(monkeypatch):
    """An empty cache of default clusters, which are closed after the test."""
    clusters = action_context._DefaultClusters()
    monkeypatch.setattr(action_context, "_default_clusters", clusters)
    yield clusters
    for cluster in clusters._clusters.values():
        cluster.close()


def get_cluster(**keywords):
    with open_action_context(keywords) as context:
        return context.cluster


def read_variable_in_action(**keywords):
    (value,) = zmr.from_items(["ACTION_VARIABLE"]).map(lambda name: os.environ.get(name)).collect(**keywords)
    return value


def start_client(scratch, work_directory):
    command = [sys.executable, "-c", CREATE_PATH_AND_WAIT, str(scratch), str(work_directory)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return process, Path(process.stdout.readline().strip())


def test_default_cluster_is_shared_by_threads_and_follows_the_environment(default_clusters, monkeypatch, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: read_variable_in_action(), range(4))) == [None] * 4
    cluster = get_cluster()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACTION_VARIABLE", "changed")

    assert read_variable_in_action() == "changed"
    assert list(default_clusters._clusters.values()) == [cluster]

    cluster.close()
    assert read_variable_in_action() == "changed"
    assert get_cluster() is not cluster


def test_idle_default_clusters_are_closed_unless_they_hold_data(default_clusters, healthy_cluster, tmp_path):
    def get_remote_cluster(index):
        return get_cluster(**healthy_cluster.connection_options, work_directory=tmp_path / str(index))

    work_path = get_remote_cluster(0).work_directory.create_path()
    clusters = [get_remote_cluster(index) for index in range(5)]

    assert [cluster.is_open for cluster in clusters] == [True, False, False, True, True]
    assert not work_path.is_deleted


def test_innermost_with_block_of_the_thread_is_used(healthy_cluster, monkeypatch):
    options = healthy_cluster.connection_options
    entered, checked = threading.Event(), threading.Event()

    def enter_cluster():
        with zmr.Cluster(**options) as cluster:
            entered.set()
            checked.wait(60)
            return get_cluster() is cluster

    monkeypatch.setenv("ZMR_MASTER", "127.0.0.1:1")
    with zmr.Cluster(**options) as outer_cluster, ThreadPoolExecutor(2) as pool:
        with zmr.Cluster(**options) as inner_cluster:
            assert get_cluster() is inner_cluster
        uses_own_cluster = pool.submit(enter_cluster)
        entered.wait(60)
        clusters = get_cluster(**options), pool.submit(get_cluster).result()
        checked.set()

        assert clusters == (outer_cluster, outer_cluster)
        assert uses_own_cluster.result()
        with pytest.raises(zmr.UsageError, match="slots=3 differs from the enclosing `with` block"):
            get_cluster(slots=3)


def test_remote_cluster_needs_a_work_directory(default_clusters, healthy_cluster, monkeypatch, tmp_path):
    for name, value in healthy_cluster.connection_options.items():
        monkeypatch.setenv(f"ZMR_{name.upper()}", str(value))
    with pytest.raises(zmr.UsageError, match="set work_directory= or ZMR_WORK_DIRECTORY"):
        read_variable_in_action()

    monkeypatch.setenv("ZMR_WORK_DIRECTORY", str(tmp_path))
    assert read_variable_in_action() is None
    get_cluster().close()
    assert not list(tmp_path.iterdir())


def test_sequential_action_starts_no_cluster(default_clusters):
    assert read_variable_in_action(sequential=True) is None
    assert not default_clusters._clusters


@pytest.mark.parametrize("setting", ["scratch", "work_directory"])
def test_path_is_deleted_explicitly_by_collection_and_by_close(tmp_path, setting):
    directory = WorkDirectory(ClusterOptions(**{setting: str(tmp_path)}))
    deleted, collected, retained = (directory.create_path() for _ in range(3))
    paths = [Path(work_path.path) for work_path in (deleted, collected, retained)]
    for path in paths:
        path.mkdir()
    assert not paths[0].parent.stat().st_mode & stat.S_IRWXO

    deleted.delete()
    assert deleted.is_deleted and not paths[0].exists()
    del collected
    gc.collect()
    wait_until(lambda: not paths[1].exists())
    assert paths[2].exists() and not retained.is_deleted

    directory.close()
    assert retained.is_deleted and not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_directory_of_a_killed_client_is_removed(tmp_path, is_shared):
    roots = tmp_path / "scratch", tmp_path / "work" if is_shared else ""
    live_client, live_path = start_client(*roots)
    killed_client, killed_path = start_client(*roots)
    with live_client, killed_client:
        killed_client.kill()
        killed_client.wait()
        assert killed_path.exists()

        with zmr.Cluster(scratch=roots[0], work_directory=roots[1]) as cluster:
            cluster.work_directory.create_path()
            wait_until(lambda: not killed_path.parent.exists())
        assert live_path.exists()
    assert not live_path.parent.exists()


def test_directory_of_another_host_expires_without_renewals(tmp_path):
    now, expired = int(time.time()), int(time.time() - shared_directory.EXPIRY_SECONDS - 1)
    recent, renewed, abandoned = (
        tmp_path / f"zmr-work-v1-{'0' * 16}-{created}-{index:016}"
        for index, created in enumerate([now, expired, expired])
    )
    for path in recent, renewed / f"renewal-{now}", abandoned / f"renewal-{expired}", tmp_path / "other":
        path.mkdir(parents=True)

    shared_directory.SharedDirectory(str(tmp_path)).close()

    assert set(tmp_path.iterdir()) == {recent, renewed, tmp_path / "other"}


def test_forked_process_gets_its_own_cluster_and_deletes_nothing():
    script = """
        import os, sys, zmr
        from tests.integration.test_action_context import get_cluster, read_variable_in_action
        with zmr.Cluster(slots=1) as cluster:
            work_path = cluster.work_directory.create_path()
            os.mkdir(work_path.path)
            if not os.fork():
                work_path.delete()
                print(read_variable_in_action(), get_cluster(), cluster.is_open, flush=True)
                sys.exit()
            print(os.wait()[1], os.path.exists(work_path.path), read_variable_in_action())
    """
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=root, capture_output=True, text=True)

    assert result.stdout == "None <zmr.Cluster embedded, slots=1, open> False\n0 True None\n", result.stderr


def test_failed_action_keeps_no_work_and_suggests_no_resume(default_clusters, tmp_path):
    with pytest.raises(zmr.JobFailed) as raised:
        zmr.from_items([1, 2]).count_by_value().map(lambda pair: 1 / 0).collect(scratch=tmp_path)

    assert str(raised.value).endswith("pass skip_bad_records=1. To use a debugger, pass sequential=True")
    assert not raised.value.report.failure.replay and not os.path.exists(raised.value.report.output)
    wait_until(lambda: not list(tmp_path.glob("maps-*")))


def test_embedded_master_discards_finished_jobs(embedded_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(server, "_REPORT_RETENTION_SECONDS", 0)

    def list_job_ids():
        return [report.id for report in embedded_cluster._session.send_request(ListJobs(), ReportList).reports]

    report = embedded_cluster.run([zmr.from_items(["a"]).write_text(tmp_path / "out", lazy=True)])

    assert report.state == "done"
    wait_until(lambda: report.id not in list_job_ids())


@pytest.mark.parametrize("name", ["input", "input_list", "input_prefix", "output", "param"])
def test_action_rejects_options_that_its_dataset_defines(name):
    with pytest.raises(zmr.UsageError, match=f"no option '{name}'"):
        zmr.from_items([1]).collect(sequential=True, **{name: "a=b"})
