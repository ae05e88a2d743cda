"""The faults that a seed draws from. Each takes the cluster, a host and, if it is reversible, its duration."""

from collections.abc import Callable

from simulator.clock import ENVIRONMENT
from simulator.cluster import Cluster
from simulator.host import Host
from simulator.injection import inject_errors
from simulator.network import MASTER, PUB

Fault = Callable[[Cluster, Host, float], None]


def kill_worker(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Kill the worker on `host`, and restart it after `duration_seconds`."""
    host.kill_worker()
    cluster.clock.call_later(duration_seconds, ENVIRONMENT, host.restart_worker)


def pause_worker(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Pause the worker on `host` for `duration_seconds`."""
    cluster.pause_process(host.worker, duration_seconds)


def drain_worker(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Drain the worker on `host`, and restart it after `duration_seconds` if it has exited."""
    cluster.clock.call_later(0, host.worker, host.worker.start_draining)
    cluster.clock.call_later(duration_seconds, ENVIRONMENT, host.restart_worker)


def add_worker(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Add a host with the slot count and the rack of `host`."""
    cluster.add_host(host.registration.slot_count, host.registration.rack)


def kill_master(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Kill the master, and restart it after a quarter of `duration_seconds`."""
    cluster.kill_master()
    cluster.clock.call_later(duration_seconds / 4, ENVIRONMENT, cluster.restart_master)


def pause_master(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Pause the master for `duration_seconds`."""
    cluster.pause_process(cluster.master_process, duration_seconds)


def isolate_host(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Cut all links from and to `host` for `duration_seconds`."""
    peers = [MASTER, PUB, *cluster.hosts]
    cluster.network.cut_links(
        [link for peer in peers for link in ((host.name, peer), (peer, host.name))], duration_seconds
    )


def cut_one_link(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Cut one random link of `host`, in one direction, for `duration_seconds`."""
    peer = cluster.random.choice([MASTER, MASTER, PUB, *cluster.hosts])
    cluster.network.cut_links([cluster.random.choice([(host.name, peer), (peer, host.name)])], duration_seconds)


def cut_shuffle_links(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Cut the links from all hosts to `host` for `duration_seconds`."""
    cluster.network.cut_links([(peer, host.name) for peer in cluster.hosts], duration_seconds)


def delete_map_output(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Delete all map outputs on `host`, or a random subset."""
    probability = cluster.random.choice([0.3, 1.0])
    for files in host.disk.map_outputs.values():
        for path in [path for path in files if cluster.random.random() < probability]:
            del files[path]


def corrupt_map_output(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Corrupt two random map outputs or fetched segments on `host`."""
    segments = [segment for files in host.disk.map_outputs.values() for segment in files.values()]
    segments += [segment for file in host.disk.fetched_files.values() for segment in file.segments.values()]
    for segment in cluster.random.sample(segments, min(2, len(segments))):
        segment.is_corrupt = True


def fill_disk(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Make writes to the disk of `host` fail for `duration_seconds`."""
    host.disk.is_full = True
    cluster.clock.call_later(duration_seconds, ENVIRONMENT, setattr, host.disk, "is_full", False)


def throttle_host(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Make the tasks that start on `host` within `duration_seconds` ten times slower."""
    host.slowdown_factor = 10.0
    cluster.clock.call_later(duration_seconds, ENVIRONMENT, setattr, host, "slowdown_factor", 1.0)


def fail_tasks(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Make every map and reduce task on `host` fail for `duration_seconds`."""
    host.is_faulty = True
    cluster.clock.call_later(duration_seconds, ENVIRONMENT, setattr, host, "is_faulty", False)


def cancel_job(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Cancel a random job."""
    cluster.random.choice(list(cluster.clients.values())).cancel_job()


def inject_exception(cluster: Cluster, host: Host, duration_seconds: float) -> None:
    """Make the master's handling of one running job raise, for the rest of that run."""
    master_process = cluster.master_process
    if jobs := list(cluster.master.jobs.values()):
        inject_errors(cluster.random.choice(jobs), cluster.random, lambda: master_process.is_handling)
        cluster.clock.call_later(0, master_process, master_process.poll_reports)


_PROCESS_FAULTS: list[Fault] = [kill_worker, pause_worker, drain_worker, add_worker, kill_master, pause_master]
_NETWORK_FAULTS: list[Fault] = [isolate_host, cut_one_link, cut_shuffle_links]
_HOST_FAULTS: list[Fault] = [delete_map_output, corrupt_map_output, fill_disk, throttle_host, fail_tasks]
FAULTS = [*_PROCESS_FAULTS, *_NETWORK_FAULTS, *_HOST_FAULTS, cancel_job, inject_exception]
PERMANENT_FAULTS = [pause_worker, *_NETWORK_FAULTS, fill_disk, throttle_host, fail_tasks]
"""A job must finish even if one of these never ends, provided that there is another host."""
