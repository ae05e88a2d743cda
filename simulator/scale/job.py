"""The reference job's input, cluster and network parameters, and its task results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zmr.mapoutput.region_file import SIZE_BY_CODE, encode_sizes
from zmr.model.stages import FileRange, Split, StageInfo, StageNode, StagePlan
from zmr.model.tasks import JobGraph, MapResult, PlanResult
from zmr.protocol.worker_messages import RegisterWorker
from zmr.units import GB, MB

WORKER_COUNT = 2000
SLOTS_PER_WORKER = 2
WAVE_COUNT = 39
HOSTS_PER_RACK = 40
SPLIT_BYTES = 64 * MB
SHUFFLE_BYTES_PER_MAP = 6.4 * MB
MAP_SECONDS = 8.0
REDUCE_SECONDS = 10.0
DURATION_JITTER = 0.05
"""The maximum relative deviation of a task's duration."""
OFF_RACK_BYTES_PER_SECOND = 25 * GB / WORKER_COUNT
"""The cross-rack bandwidth, divided equally among the workers."""
ON_RACK_BYTES_PER_SECOND = 125 * MB
ROUND_TRIP_SECONDS = 0.001
_SPLITS_PER_FILE = 16
_INPUT_ROOT = "hdfs://namenode:9870/crawl"


@dataclass(frozen=True)
class Scale:
    """The job's dimensions. With fewer workers, the work per worker is constant and regions are larger."""

    worker_count: int = WORKER_COUNT
    wave_count: int = WAVE_COUNT

    @property
    def map_count(self) -> int:
        """One map task per slot and wave."""
        return self.worker_count * SLOTS_PER_WORKER * self.wave_count

    @property
    def reducer_count(self) -> int:
        """One reduce task per slot."""
        return self.worker_count * SLOTS_PER_WORKER

    @property
    def hosts_per_rack(self) -> int:
        """The rack size, reduced for small clusters so that they have several racks."""
        return max(2, min(HOSTS_PER_RACK, self.worker_count // 4))

    @property
    def region_size_code(self) -> int:
        """The one-byte encoding of a region's size."""
        return encode_sizes(np.array([SHUFFLE_BYTES_PER_MAP // self.reducer_count], np.int64))[0]

    @property
    def region_bytes(self) -> int:
        """The size that `region_size_code` decodes to."""
        return int(SIZE_BY_CODE[self.region_size_code])

    def get_rack(self, host_index: int) -> str:
        """Return the name of the host's rack."""
        return f"/rack-{host_index // self.hosts_per_rack:02}"

    def make_registration(self, host_index: int) -> RegisterWorker:
        """Return the registration message of the host's worker."""
        host = format_host_name(host_index)
        return RegisterWorker(host, f"{host}:7071", self.get_rack(host_index), SLOTS_PER_WORKER)

    def assign_replicas(self) -> NDArray[np.int64]:
        """Return three host indexes per split, by the HDFS policy: one random host, and two in one other rack."""
        rng, rack_size = np.random.default_rng(0), self.hosts_per_rack
        rack_count = self.worker_count // rack_size
        first_hosts = rng.integers(self.worker_count, size=self.map_count)
        remote_racks = (first_hosts // rack_size + rng.integers(1, rack_count, self.map_count)) % rack_count
        second_offsets = rng.integers(rack_size, size=self.map_count)
        third_offsets = (second_offsets + rng.integers(1, rack_size, self.map_count)) % rack_size
        rack_starts = remote_racks * rack_size
        return np.stack([first_hosts, rack_starts + second_offsets, rack_starts + third_offsets], axis=1)

    def make_plan_result(self, replicas: NDArray[np.int64]) -> PlanResult:
        """Return a plan with one split for each row of host indexes in `replicas`."""
        splits = []
        for split_index, hosts in enumerate(map(np.ndarray.tolist, replicas)):
            file_index, block_index = divmod(split_index, _SPLITS_PER_FILE)
            path = f"{_INPUT_ROOT}/segment-{file_index // 100:03}/pages-{file_index:05}.warc"
            version, start = f"{1798000000000 + file_index}-{file_index}", block_index * SPLIT_BYTES
            block = FileRange(path, start, start + SPLIT_BYTES, _SPLITS_PER_FILE * SPLIT_BYTES, version, _INPUT_ROOT)
            splits.append(Split((block,), 0, tuple(map(format_host_name, hosts)), tuple(map(self.get_rack, hosts))))
        stage = StageInfo("5eed" * 4, self.map_count, self.reducer_count)
        return PlanResult(graph=JobGraph([StageNode()]), plan=StagePlan(stage, splits))


def format_host_name(host_index: int) -> str:
    """Return the name of the host at `host_index`."""
    return f"node-{host_index:04}"


def make_map_result(map_index: int, region_sizes: bytes) -> MapResult:
    """Return a map task's result, with a distinct digest and typical counters."""
    counters: dict[str, int | float] = {
        "zmr.map_input_records": 6_000 + map_index % 1000,
        "zmr.map_input_bytes": SPLIT_BYTES,
        "zmr.map_output_records": 70_000 + map_index % 1000,
        "zmr.map_output_bytes": int(SHUFFLE_BYTES_PER_MAP),
    }
    return MapResult(digest=map_index * 0x9E37_79B9_7F4A_7C15 % 2**64, region_sizes=region_sizes, counters=counters)
