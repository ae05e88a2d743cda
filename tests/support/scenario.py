"""A simulated cluster with default settings and a reliable network, into which each test injects one fault."""

from simulator.cluster import Cluster
from simulator.workload import StageShape, Workload
from zmr.config import MasterSettings
from zmr.worker.fetch_scheduler import FetchPolicy

OUTAGE_SECONDS = 10_000


def has_body_type(message, body_type):
    """Return whether `message` is an envelope whose body is a `body_type`."""
    return isinstance(getattr(message, "body", None), body_type)


class Scenario(Cluster):
    """A cluster of hosts named h0, h1, and so on, indexed by name. Tasks take one second by default."""

    def __init__(self, worker_count, *, slot_count=1, racks=None, **settings):
        super().__init__(0, MasterSettings(**settings), FetchPolicy())
        for index in range(worker_count):
            self.add_host(slot_count, racks[index] if racks else "")
        self.run_for(0.01)

    def __getitem__(self, host_name):
        return self.hosts[host_name]

    def submit_job(self, map_count, reducer_count, *, replicas=None, size_factors=None, **workload_options):
        """Submit a job with one stage, and return its client."""
        shape = StageShape(map_count, reducer_count, replicas=replicas or {}, size_factors=size_factors or {})
        return self.submit_workload(Workload([shape], **workload_options))

    def submit_stages(self, *shapes, **workload_options):
        """Submit a job whose stages have `shapes`, and return its client."""
        return self.submit_workload(Workload(list(shapes), **workload_options))

    def run_job(self, map_count, reducer_count, **options):
        """Run a job with one stage to completion, and return its report."""
        return self.wait_for_job(self.submit_job(map_count, reducer_count, **options))

    def run_for(self, seconds):
        """Run the simulation for `seconds`."""
        self.clock.run_for(seconds)

    def list_events(self, name, /, **prefixes):
        """Return the events called `name` whose fields start with `prefixes`: `task="map"` matches any map task."""
        return [
            event
            for event in self.trace
            if event.name == name and all(str(event.fields[key]).startswith(prefix) for key, prefix in prefixes.items())
        ]

    def wait_for_event(self, name, count=1, /, **prefixes):
        """Run until `count` events match as in `list_events`, and return the last of those."""
        self.run_until(lambda: len(self.list_events(name, **prefixes)) >= count, f"{name} {prefixes}")
        return self.list_events(name, **prefixes)[count - 1]

    def list_attempt_hosts(self, task_name):
        """Return the host name of each attempt of a task."""
        launches = [event.fields for event in self.trace if event.name in ("task.started", "task.backed_up")]
        return [self.hosts_by_worker_id[fields["worker"]].name for fields in launches if fields["task"] == task_name]

    def wait_for_job(self, client, expected_state="done"):
        """Run until the job of `client` ends, and return its report. The simulator checks the output of a done job."""
        self.run_until(lambda: client.report, "the job to end")
        assert client.report.state == expected_state, client.report.failure
        return client.report

    def cut_links(self, *links):
        """Cut `links` for the rest of the test."""
        self.network.cut_links(list(links), OUTAGE_SECONDS)

    def drop_next_message(self, body_type):
        """Drop the next message with a `body_type`. Return a list to which that message is appended."""
        dropped_messages = []

        def should_drop(message):
            if dropped_messages or not has_body_type(message, body_type):
                return False
            dropped_messages.append(message)
            return True

        self.network.drop_filter = should_drop
        return dropped_messages

    def capture_messages(self, body_type):
        """Return a list to which every later message with a `body_type` is appended."""
        captured_messages, previous_filter = [], self.network.drop_filter

        def capture_message(message):
            if has_body_type(message, body_type):
                captured_messages.append(message)
            return previous_filter(message)

        self.network.drop_filter = capture_message
        return captured_messages
