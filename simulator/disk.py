"""A host's scratch disk. Its files hold no data, only the metadata of the map output that they represent."""

from dataclasses import dataclass, field, replace

from zmr.mapoutput.region_file import SIZE_BY_CODE, compute_index_size
from zmr.mapoutput.segments import compute_base_offsets
from zmr.model.tasks import MapResult
from zmr.protocol.shuffle_messages import FetchRequest

_SIZE_BY_CODE: list[int] = SIZE_BY_CODE.tolist()


@dataclass(slots=True)
class Segment:
    """The regions of one map output for `partitions`. The file that a map task writes has all partitions."""

    map_index: int
    output: MapResult
    partitions: list[int]
    is_corrupt: bool = False
    missing_bytes: int = 0
    stride: int = 1

    @property
    def size_bytes(self) -> int:
        """The size of the index and the regions."""
        region_bytes = sum(_SIZE_BY_CODE[self.output.region_sizes[partition]] for partition in self.partitions)
        return compute_index_size(len(self.partitions)) + region_bytes


@dataclass(slots=True)
class FetchResponse:
    """The response to a fetch. A missing segment has size 0 in `segment_sizes`, and no entry in `segments`."""

    segments: list[Segment] = field(default_factory=list)
    segment_sizes: list[int] = field(default_factory=list)
    payload_bytes: int = 0


@dataclass(slots=True)
class FetchedDataFile:
    """The data that one fetch group has fetched."""

    segments: dict[int, Segment] = field(default_factory=dict)
    """By base offset."""
    size_bytes: int = 0

    def store_response(self, response: FetchResponse, skip_bytes: int, base_offset: int) -> int:
        """Append `response`, or with `skip_bytes` continue the segment at `base_offset`. Return its base offset."""
        if skip_bytes:
            partial = self.segments[base_offset]
            for segment in response.segments:
                assert partial.map_index == segment.map_index, "a segment was continued with another map's output"
                assert partial.output.digest == segment.output.digest, "a segment was continued with another digest"
                assert partial.size_bytes - partial.missing_bytes == skip_bytes, f"wrong {skip_bytes=} for a segment"
                partial.missing_bytes -= response.payload_bytes
                partial.is_corrupt |= segment.is_corrupt
            return base_offset
        base_offset, stride = self.size_bytes, len(response.segments)
        for segment, offset in zip(response.segments, compute_base_offsets(base_offset, stride).tolist(), strict=True):
            missing_bytes = max(0, segment.size_bytes - response.payload_bytes)
            self.segments[offset] = replace(segment, missing_bytes=missing_bytes, stride=stride)
        self.size_bytes += sum(response.segment_sizes)
        return base_offset


@dataclass
class Disk:
    """The map outputs and the fetched data of one host."""

    map_outputs: dict[str, dict[str, Segment]] = field(default_factory=dict)
    """By stage fingerprint and path."""
    fetched_files: dict[str, FetchedDataFile] = field(default_factory=dict)
    is_full: bool = False

    def write_map_output(self, fingerprint: str, map_index: int, output: MapResult) -> None:
        """Store the `output` of a map task of the stage with `fingerprint`."""
        partitions = list(range(len(output.region_sizes)))
        path = get_map_output_path(fingerprint, map_index, output.digest)
        self.map_outputs.setdefault(fingerprint, {})[path] = Segment(map_index, output, partitions)

    def read_segment(self, fingerprint: str, path: str, base_offset: int) -> Segment | None:
        """Return a segment of a fetched file or a local map output, or None if `path` does not exist."""
        if path in self.fetched_files:
            return self.fetched_files[path].segments[base_offset]
        return self.map_outputs.get(fingerprint, {}).get(path)

    def serve_fetch(self, request: FetchRequest) -> FetchResponse:
        """Respond as the shuffle server does: with the complete segments within the credit, or a part of one."""
        response, files = FetchResponse(), self.map_outputs.get(request.stage_fingerprint, {})
        map_indexes, digests = memoryview(request.map_indexes).cast("I"), memoryview(request.digests).cast("Q")
        for map_index, digest in zip(map_indexes, digests, strict=True):
            file = files.get(get_map_output_path(request.stage_fingerprint, map_index, digest))
            segment = Segment(map_index, file.output, request.partitions, file.is_corrupt) if file else None
            size_bytes = segment.size_bytes if segment else 0
            if response.segment_sizes and response.payload_bytes + size_bytes > request.credit_bytes:
                break
            response.segment_sizes.append(size_bytes)
            if segment:
                response.segments.append(segment)
                response.payload_bytes += min(size_bytes - request.skip_bytes, request.credit_bytes)
            if size_bytes > request.credit_bytes or request.skip_bytes:
                break
        return response


def get_map_output_path(fingerprint: str, map_index: int, digest: int) -> str:
    """Return the path of a map output of the stage with `fingerprint`."""
    return f"{fingerprint}/{map_index}-{digest:x}"
