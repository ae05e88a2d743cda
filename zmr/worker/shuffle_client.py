"""The client side of the shuffle: connections to other workers, and the file that stores their responses."""

import asyncio
import itertools

import msgspec
import zmq
from isal.isal_zlib import crc32

from zmr.model.limits import DECODE_ERRORS
from zmr.protocol.shuffle_messages import FetchResponse
from zmr.protocol.sockets import Channel, Frames, SocketFactory
from zmr.protocol.worker_messages import OpenFetchGroup
from zmr.worker.fetch_scheduler import PendingFetch

MAX_PEER_SOCKETS = 64


class FetchError(Exception):
    """A fetch timed out, or its response was corrupt."""


class FetchedDataFile:
    """The responses of one fetch group, concatenated in the file at `path`."""

    def __init__(self, path: str) -> None:
        self._path, self._size_bytes, self._is_created = path, 0, False

    async def append_response(self, fetch: PendingFetch, response: FetchResponse) -> int:
        """Store `response`. Return its offset, or that of the partial segment that it continues."""
        base_offset = fetch.base_offset
        if not fetch.skip_bytes:
            base_offset, self._size_bytes = self._size_bytes, self._size_bytes + sum(response.segment_sizes)
        if not self._is_created:
            open(self._path, "xb").close()
            self._is_created = True
        await asyncio.to_thread(self._write_data, base_offset + fetch.skip_bytes, response.data)
        return base_offset

    def _write_data(self, offset: int, data: bytes) -> None:
        # This mode never creates the file, so a write that runs after the fetch group is closed cannot recreate it.
        with open(self._path, "r+b") as file:
            file.seek(offset)
            file.write(data)


class PeerConnections:
    """A least-recently-used cache of connections to the shuffle ports of other workers."""

    def __init__(self, socket_factory: SocketFactory) -> None:
        self._socket_factory = socket_factory
        self._channels: dict[str, Channel] = {}
        """The least recently used channel is first."""
        self._pending_requests: dict[int, tuple[Channel, asyncio.Future[FetchResponse]]] = {}
        self._request_ids = itertools.count(1)

    async def fetch_segments(self, spec: OpenFetchGroup, fetch: PendingFetch, timeout_seconds: float) -> FetchResponse:
        """Send the request of `fetch`, and return the validated response. Raise `FetchError` on failure."""
        request = fetch.build_request(next(self._request_ids), spec)
        channel, future = self._get_channel(fetch.address), asyncio.get_running_loop().create_future()
        self._pending_requests[request.id] = channel, future
        try:
            channel.send_frames(msgspec.msgpack.encode(request))
            await asyncio.wait([future], timeout=timeout_seconds)
        finally:
            del self._pending_requests[request.id]
        # A socket never reconnects after it was rejected or exceeded the message size limit, so a timeout evicts it.
        if not future.done() and self._channels.get(fetch.address) is channel:
            del self._channels[fetch.address]
        if self._channels.get(fetch.address) is not channel:
            self._close_if_unused(channel)
        if not future.done():
            raise FetchError(f"no response within {timeout_seconds:g} s")
        return validate_response(future.result(), fetch)

    def _get_channel(self, address: str) -> Channel:
        if address not in self._channels:
            for old_address in list(self._channels)[: max(0, len(self._channels) + 1 - MAX_PEER_SOCKETS)]:
                if self._close_if_unused(self._channels[old_address]):
                    del self._channels[old_address]
            self._channels[address] = self._socket_factory.connect_socket(
                zmq.DEALER, address, "worker", self._handle_response
            )
        channel = self._channels[address] = self._channels.pop(address)
        return channel

    def _close_if_unused(self, channel: Channel) -> bool:
        is_unused = all(busy_channel is not channel for busy_channel, _ in self._pending_requests.values())
        if is_unused:
            channel.close()
        return is_unused

    def _handle_response(self, frames: Frames) -> None:
        try:
            response = msgspec.msgpack.decode(frames[-1].buffer, type=FetchResponse)
        except DECODE_ERRORS:
            return
        _, future = self._pending_requests.get(response.id, (None, None))
        if future and not future.done():
            future.set_result(response)


def validate_response(response: FetchResponse, fetch: PendingFetch) -> FetchResponse:
    """Return `response`, or raise `FetchError` if its sizes are inconsistent with `fetch` or its checksum is wrong."""
    sizes, received_bytes = response.segment_sizes, fetch.skip_bytes + len(response.data)
    if len(sizes) == 1:
        has_valid_sizes = received_bytes <= sizes[0] < 2**48 if response.data else sizes[0] == 0
    else:
        has_valid_count = 1 < len(sizes) <= len(fetch.map_indexes)
        has_valid_sizes = has_valid_count and not fetch.skip_bytes and received_bytes == sum(sizes)
    if not has_valid_sizes or crc32(response.data) != response.checksum or (0 in sizes and not response.error):
        raise FetchError(
            f"the fetch response is corrupt: wrong checksum, or wrong sizes for its {received_bytes} bytes"
        )
    return response
