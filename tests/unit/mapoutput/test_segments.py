"""The path from map output files, through fetch responses and the fetched data file, to a reducer's payloads."""

from itertools import chain, repeat
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from zmr.errors import CorruptMapOutputError
from zmr.mapoutput import region_file, segments
from zmr.model.tasks import RegionLocation
from zmr.protocol.shuffle_messages import FetchRequest
from zmr.shuffle import region_reader
from zmr.worker.shuffle_server import build_fetch_response

REDUCER_COUNT, PARTITIONS = 6, [1, 2, 4]
SOURCE_COUNT = 3
CREDIT_BYTES = 100_000


def generate_small_region(random):
    """Return the payloads of a region that is empty or has one small block."""
    payload = random.randbytes(random.randint(8, 40))
    return [payload] if random.random() < 0.7 else []


def generate_mixed_region(random):
    """Return the payloads of a region with up to two blocks, small or large."""
    return [random.randbytes(random.choice([1, 50, 9000])) for _ in range(random.randint(0, 2))]


class FetchedData:
    """Generated map outputs after a fetch. Adjacent maps have different sources, and so are in different responses."""

    def __init__(self, directory, map_count, generate_region, *, missing_indexes=()):
        random = Random(map_count)
        self.path, self.locations = directory / "fetched", {}
        self.payloads = [[generate_region(random) for _ in range(REDUCER_COUNT)] for _ in range(map_count)]
        for map_index in set(range(map_count)).difference(missing_indexes):
            self._write_map_output(directory / str(map_index), self.payloads[map_index])
        scratch = SimpleNamespace(get_map_output_path=lambda fingerprint, map_index, digest: directory / str(map_index))
        with self.path.open("wb") as file:
            for source_index in range(SOURCE_COUNT):
                self._fetch_maps(scratch, np.arange(source_index, map_count, SOURCE_COUNT, "<u4"), file)

    def read_partition(self, partition):
        """Return the payloads that the reducer of `partition` reads."""
        map_indexes = [map_index for map_index in sorted(self.locations) if self.payloads[map_index][partition]]
        segment_locations = b"".join(self.locations[map_index] for map_index in map_indexes)
        location = RegionLocation(0, str(self.path), segment_locations, PARTITIONS.index(partition))
        return list(chain.from_iterable(region_reader.read_regions([location], partition)))

    def _write_map_output(self, path, payloads_by_partition):
        regions = [
            b"".join(region_file.frame_blocks(payloads, repeat(partition)))
            for partition, payloads in enumerate(payloads_by_partition)
        ]
        path.write_bytes(region_file.pack_index(np.array([*map(len, regions)])) + b"".join(regions))

    def _fetch_maps(self, scratch, map_indexes, file):
        while len(map_indexes):
            digests = bytes(8 * len(map_indexes))
            request = FetchRequest(1, "", PARTITIONS, map_indexes.tobytes(), digests, 0, CREDIT_BYTES)
            response = build_fetch_response(scratch, request)
            assert len(response.data) == sum(response.segment_sizes) <= CREDIT_BYTES
            received_indexes = map_indexes[np.flatnonzero(response.segment_sizes)].tolist()
            stride = len(received_indexes)
            base_offsets = segments.compute_base_offsets(file.tell(), stride)
            for map_index, base_offset in zip(received_indexes, base_offsets, strict=True):
                self.locations[map_index] = segments.SEGMENT_LOCATION.pack(map_index, base_offset, stride)
            file.write(response.data)
            map_indexes = map_indexes[len(response.segment_sizes) :]


@pytest.mark.parametrize(
    ("map_count", "generate_region"),
    [(9, generate_small_region), (2000, generate_small_region), (200, generate_mixed_region)],
)
def test_reducer_reads_payloads_of_its_partition_in_map_order(tmp_path, map_count, generate_region):
    missing_indexes = {4, 7}
    fetched = FetchedData(tmp_path, map_count, generate_region, missing_indexes=missing_indexes)

    for partition in PARTITIONS:
        expected = (fetched.payloads[index][partition] for index in range(map_count) if index not in missing_indexes)
        assert fetched.read_partition(partition) == list(chain.from_iterable(expected))


def test_small_regions_take_two_reads_per_response(tmp_path, monkeypatch):
    fetched, reads = FetchedData(tmp_path, 900, generate_small_region), []

    def record_read(*arguments):
        reads.append(arguments)
        return read_exactly(*arguments)

    read_exactly = region_file.read_exactly
    monkeypatch.setattr(region_reader, "read_exactly", record_read)

    assert len(fetched.read_partition(2)) > 500
    assert len(reads) == 2 * SOURCE_COUNT


@pytest.mark.parametrize("field", ["entry", "header", "payload"])
def test_corruption_among_small_regions_is_attributed_to_its_map(tmp_path, field):
    fetched = FetchedData(tmp_path, 300, generate_small_region)
    map_index = next(index for index in range(100, 300) if fetched.payloads[index][2])
    data = bytearray(fetched.path.read_bytes())
    _, base_offset, stride = segments.SEGMENT_LOCATION.unpack(fetched.locations[map_index])
    payload_offset = data.index(fetched.payloads[map_index][2][0])
    offsets = {
        "entry": base_offset + region_file.compute_index_size(stride),
        "header": payload_offset - region_file.BLOCK_HEADER.size,
        "payload": payload_offset,
    }
    data[offsets[field]] ^= 1
    fetched.path.write_bytes(data)

    with pytest.raises(CorruptMapOutputError) as raised:
        fetched.read_partition(2)

    assert raised.value.map_index == map_index
    assert fetched.read_partition(1)
