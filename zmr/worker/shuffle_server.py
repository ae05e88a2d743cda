"""The server side of the shuffle: responds to fetch requests with segments of this worker's map outputs."""

import asyncio
import struct
from concurrent.futures import ThreadPoolExecutor

import msgspec
import zmq
from isal.isal_zlib import crc32

from zmr.config import WorkerSettings
from zmr.mapoutput import region_file, segments
from zmr.model.limits import DECODE_ERRORS
from zmr.protocol import addresses, sockets
from zmr.protocol.shuffle_messages import FetchRequest, FetchResponse
from zmr.worker.scratch import ScratchDirectory

MAX_QUEUED_REQUESTS = 10_000
_MAX_REQUEST_BYTES = 2_000_000
_READER_COUNT = 4


class ShuffleServer:
    """A stateless server: each request names its map outputs, and gets one response within its credit."""

    def __init__(self, socket_factory: sockets.SocketFactory, address: str, scratch: ScratchDirectory) -> None:
        self._scratch = scratch
        self._requests: asyncio.Queue[tuple[bytes, FetchRequest]] = asyncio.Queue(MAX_QUEUED_REQUESTS)
        self._channel = socket_factory.bind_socket(
            zmq.ROUTER, address, ("worker",), self._queue_request, max_bytes=_MAX_REQUEST_BYTES, max_queued_messages=64
        )
        self.port = self._channel.port

    async def serve_requests(self) -> None:
        """Respond to requests until cancelled."""
        # With dedicated threads, a slow disk delays neither heartbeats nor other background tasks.
        with ThreadPoolExecutor(_READER_COUNT) as executor:
            async with asyncio.TaskGroup() as task_group:
                for _ in range(_READER_COUNT):
                    task_group.create_task(self._run_reader(executor))

    async def _run_reader(self, executor: ThreadPoolExecutor) -> None:
        while True:
            routing_id, request = await self._requests.get()
            response = await asyncio.wrap_future(executor.submit(build_fetch_response, self._scratch, request))
            self._channel.send_frames(routing_id, msgspec.msgpack.encode(response))

    def _queue_request(self, frames: sockets.Frames) -> None:
        # If a request is dropped, the client times out and reports the failure to the master.
        if (request := parse_fetch_request(frames[-1].bytes)) and not self._requests.full():
            self._requests.put_nowait((frames[0].bytes, request))


def choose_shuffle_address(settings: WorkerSettings) -> tuple[str, str]:
    """Return the address to listen on, and the host to advertise to other workers."""
    host, port = addresses.split_address(settings.listen) if settings.listen else ("", 0)
    if host not in ("", *addresses.WILDCARD_HOSTS):
        return settings.listen, settings.advertise or host
    master_host, source_ip = addresses.get_host(settings.master), addresses.find_source_address(settings.master)
    advertised_host = settings.advertise
    # Debian resolves the local host name to loopback. Other workers then reach this host by the master's host name.
    uses_loopback = addresses.is_loopback(source_ip)
    if not advertised_host and uses_loopback and master_host not in (addresses.resolve_host(master_host), "localhost"):
        advertised_host = master_host
    listen_host = host or ("0.0.0.0" if advertised_host else source_ip)
    return addresses.join_address(listen_host, port), advertised_host or source_ip


def parse_fetch_request(payload: bytes) -> FetchRequest | None:
    """Return the request in `payload`, or None if it is malformed."""
    try:
        request = msgspec.msgpack.decode(payload, type=FetchRequest)
    except DECODE_ERRORS:
        return None
    has_digest_per_map = len(request.map_indexes) % 4 == 0 and len(request.digests) == 2 * len(request.map_indexes)
    return request if has_digest_per_map and request.partitions == sorted(set(request.partitions)) else None


def build_fetch_response(scratch: ScratchDirectory, request: FetchRequest) -> FetchResponse:
    """Read as many of the segments in `request` as its credit allows, or a part of the first if that is too large."""
    sizes: list[int] = []
    region_lengths: list[segments.RegionLengths] = []
    regions: list[bytes] = []
    remaining_bytes, message, reader = request.credit_bytes, "", segments.SegmentReader(request.partitions)
    map_indexes, digests = struct.iter_unpack("<I", request.map_indexes), struct.iter_unpack("<Q", request.digests)
    for (map_index,), (digest,) in zip(map_indexes, digests, strict=True):
        try:
            with open(scratch.get_map_output_path(request.stage_fingerprint, map_index, digest), "rb", 0) as file:
                lengths, extents = reader.read_layout(file.fileno())
                size_bytes = region_file.compute_index_size(len(lengths)) + sum(length for _, length in extents)
                if sizes and size_bytes > remaining_bytes:
                    break
                if size_bytes > remaining_bytes or request.skip_bytes:
                    data = _read_segment_part(file.fileno(), region_file.pack_index(lengths), extents, request)
                    return FetchResponse(request.id, [size_bytes], data, crc32(data))
                regions += [region_file.read_exactly(file.fileno(), *extent) for extent in extents]
                region_lengths.append(lengths)
        except (OSError, region_file.CorruptBlockError) as error:
            size_bytes, message = 0, f"the output of map {map_index} is missing or corrupt: {error}"
        sizes.append(size_bytes)
        remaining_bytes -= size_bytes
        if request.skip_bytes:
            break
    data = segments.interleave_segments(region_lengths, b"".join(regions)) if region_lengths else b""
    return FetchResponse(request.id, sizes, data, crc32(data), message)


def _read_segment_part(descriptor: int, index: bytes, extents: list[tuple[int, int]], request: FetchRequest) -> bytes:
    """Return `request.credit_bytes` from `request.skip_bytes` of the segment that is `index` followed by `extents`."""
    chunks = [index[request.skip_bytes : request.skip_bytes + request.credit_bytes]]
    skip_bytes, remaining_bytes = max(0, request.skip_bytes - len(index)), request.credit_bytes - len(chunks[0])
    for offset, length in extents:
        if (read_bytes := min(length - skip_bytes, remaining_bytes)) > 0:
            chunks.append(region_file.read_exactly(descriptor, offset + skip_bytes, read_bytes))
            remaining_bytes -= read_bytes
        skip_bytes = max(0, skip_bytes - length)
    return b"".join(chunks)
