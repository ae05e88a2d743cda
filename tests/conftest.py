"""Fixtures and settings that all tests share."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import zmr
from tests.support.cluster import Cluster
from tests.support.gated_job import GatedJob

settings.register_profile(
    "zmr", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("zmr")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """An environment without the user's `ZMR_*` variables, and with separate temporary and state directories."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ZMR_")]:
            patch.delenv(name)
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setattr(tempfile, "tempdir", None)
        yield


@pytest.fixture(scope="session")
def samples():
    """Public sample files, which are not part of the project."""
    directory = Path(__file__).parents[2] / "shared" / "samples"
    if not directory.is_dir():
        pytest.skip("the public sample files are not available")
    return directory


@pytest.fixture(scope="session")
def embedded_cluster(_isolated_environment):
    """An embedded cluster with two slots. It is not entered, which would apply it to the actions of later tests."""
    with contextlib.closing(zmr.Cluster(slots=2)) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def healthy_cluster(tmp_path_factory, _isolated_environment):
    """A TCP cluster with three workers, for tests that inject no faults."""
    with Cluster(tmp_path_factory.mktemp("cluster"), worker_count=3) as cluster:
        yield cluster


@pytest.fixture
def start_cluster(tmp_path):
    """A factory of clusters that detect a lost worker within a few seconds."""
    clusters = []

    def create_cluster(worker_count, **settings):
        timeouts = {"heartbeat": "500ms", "dead_after": "3s"}
        clusters.append(Cluster(tmp_path / f"cluster-{len(clusters)}", worker_count, **timeouts | settings))
        return clusters[-1]

    yield create_cluster
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def gated_job(tmp_path):
    """The controller of a gated job."""
    return GatedJob(tmp_path)


def pytest_configure():
    """Restore the SIGINT handler: a script's background commands ignore it, and child processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
