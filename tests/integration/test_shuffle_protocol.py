"""The network traffic of a job, as recorded by a proxy in front of every listening socket."""

import msgspec
import numpy as np

from tests.support.cluster import find_free_port, wait_for_command, wait_until
from tests.support.gated_job import GATED_JOB
from tests.support.jobs.gated import generate_padding
from tests.support.recording_proxy import RecordingProxy
from zmr.protocol import worker_messages as messages
from zmr.protocol.shuffle_messages import FetchRequest

PROXY_HOST = "127.0.0.2"
PADDING_BYTES = 300


def decode_messages(payloads, message_type):
    """Decode a snapshot of `payloads` as `message_type`."""
    return [msgspec.msgpack.decode(payload, type=message_type) for payload in list(payloads)]


def test_updates_are_published_and_regions_are_fetched_peer_to_peer_in_batches_during_map_phase(
    start_cluster, gated_job
):
    cluster = start_cluster(0, heartbeat="5s", dead_after="15s")
    master_proxy_address = f"{PROXY_HOST}:{cluster.address.rpartition(':')[2]}"
    updates_port = cluster.master.wait_for_event("master.started")["updates_port"]
    gated_job.set_map_count(60)
    gated_job.close_gates("map59")
    with RecordingProxy(cluster.key_directory) as proxy:
        to_master, from_master = proxy.start_router_proxy("master", master_proxy_address, cluster.address)
        published = proxy.start_publisher_proxy(f"{PROXY_HOST}:{updates_port}", f"127.0.0.1:{updates_port}")
        shuffle_traffic = []
        for port in (find_free_port(), find_free_port()):
            shuffle_traffic.append(proxy.start_router_proxy("worker", f"{PROXY_HOST}:{port}", f"127.0.0.1:{port}"))
            cluster.add_worker(master=master_proxy_address, listen=f"127.0.0.1:{port}", advertise=PROXY_HOST)

        command = cluster.start_job(
            GATED_JOB, **gated_job.build_options(padding_bytes=PADDING_BYTES, sleep_seconds=0.02)
        )
        wait_until(lambda: any(responses for _, responses in shuffle_traffic), "a fetch while the last map is blocked")
        assert len(cluster.list_completed_tasks("map-")) < 60
        gated_job.open_gates()
        report = wait_for_command(command).report

    gated_job.check_output(report, padding_bytes=PADDING_BYTES)
    all_updates = [envelope.body for envelope in decode_messages(published, messages.ToWorker)]
    group_ids = sorted({update.fetch_group_id for update in all_updates})
    assert len(group_ids) >= 2
    # Any later fetch group is a replica assignment, for the worker that finished its reduce tasks first.
    for group_id in group_ids[:2]:
        updates = [
            update for update in all_updates if update.fetch_group_id == group_id and update.until > update.since
        ]
        assert [update.since for update in updates] == [0, *(update.until for update in updates[:-1])]
        entries = np.concatenate([np.frombuffer(update.entries, messages.REGION_ENTRY) for update in updates])
        assert sorted(entries["map"]) == list(range(60))
        assert all(len(update.sizes) == 2 * (update.until - update.since) for update in updates), "2 of 4 partitions"

    requests = [request for payloads, _ in shuffle_traffic for request in decode_messages(payloads, FetchRequest)]
    assert max(len(request.map_indexes) // 4 for request in requests) >= 10
    assert max(len(request.partitions) for request in requests) == 2

    paddings = [generate_padding(item, PADDING_BYTES) for item in range(60 * 50)]
    shuffle_data = b"".join(response for _, responses in shuffle_traffic for response in responses)
    master_data = b"".join(to_master + from_master + published)
    assert sum(padding in shuffle_data for padding in paddings) >= len(paddings) // 4
    assert not any(padding[:20] in master_data for padding in paddings)
    envelopes = decode_messages(to_master, messages.ToMaster)
    assert any(isinstance(envelope.body, messages.AttemptFinished) for envelope in envelopes)
