"""A client's connection to a master. It detects a master that is unreachable, rejects the key, or dies."""

import asyncio
from itertools import count

import msgspec
import zmq

from zmr.errors import MasterUnreachable, UsageError
from zmr.logs import print_to_stderr
from zmr.model.limits import DECODE_ERRORS
from zmr.protocol import client_messages
from zmr.protocol.sockets import MAX_FAILED_HANDSHAKES, ConnectionState, Frames, SocketFactory, make_key_rejected_error
from zmr.protocol.worker_messages import MASTER_TIMEOUT_FACTOR
from zmr.units import format_duration
from zmr.version import VERSION

_CONNECT_TIMEOUT_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.1
_NOTICE_DELAY_SECONDS = 1.0


class ClientConnection:
    """Sends requests to the master at `address`, and resends them after a reconnection."""

    def __init__(self, socket_factory: SocketFactory, address: str) -> None:
        self._address = address
        self._request_ids = count(1)
        self._pending_responses: dict[int, asyncio.Future[client_messages.Response]] = {}
        self._states: list[ConnectionState] = []
        """`[CONNECTED]` while connected, and otherwise the states since the connection was lost."""
        self._disconnect_count = self._disconnect_count_at_notice = 0
        self._hello: client_messages.HelloResponse | None = None
        self._channel = socket_factory.connect_socket(
            zmq.DEALER, address, "master", self._handle_frames, self._handle_state
        )

    async def perform_handshake(self) -> None:
        """Wait until the master accepts this client, or raise `UsageError`."""
        response = await self.send_request(client_messages.HelloRequest())
        if not isinstance(response, client_messages.HelloResponse):
            raise UsageError(f"the master refuses this client: {getattr(response, 'reason', response)}")
        self._hello = response

    async def send_request(self, request: client_messages.Request) -> client_messages.Response:
        """Send `request` and return the master's response."""
        envelope = client_messages.RequestEnvelope(next(self._request_ids), request)
        response = self._pending_responses[envelope.id] = asyncio.Future[client_messages.Response]()
        disconnect_count_at_send = -1
        # Time is counted in polls, so that a client that was suspended does not report a timeout.
        elapsed_seconds = disconnected_seconds = 0.0
        try:
            while not response.done():
                if disconnect_count_at_send != self._disconnect_count:  # A disconnection drops messages in flight.
                    disconnect_count_at_send, elapsed_seconds = self._disconnect_count, 0.0
                    self._channel.send_frames(msgspec.msgpack.encode(envelope))
                self._check_connection(elapsed_seconds, disconnected_seconds)
                await asyncio.wait([response], timeout=_POLL_INTERVAL_SECONDS)
                elapsed_seconds += _POLL_INTERVAL_SECONDS
                is_connected = self._states == [ConnectionState.CONNECTED]
                disconnected_seconds = 0.0 if is_connected else disconnected_seconds + _POLL_INTERVAL_SECONDS
            return response.result()
        finally:
            del self._pending_responses[envelope.id]

    def _check_connection(self, elapsed_seconds: float, disconnected_seconds: float) -> None:
        failed_handshake_count = self._states.count(ConnectionState.HANDSHAKE_FAILED)
        if self._hello:
            timeout_seconds = self._hello.client_timeout_seconds
            response_timeout_seconds = max(timeout_seconds, MASTER_TIMEOUT_FACTOR * self._hello.worker_timeout_seconds)
            message = f"lost the connection to the master at {self._address}"
            if disconnected_seconds >= timeout_seconds or elapsed_seconds >= response_timeout_seconds:
                raise MasterUnreachable(message)
            is_new_outage = self._disconnect_count_at_notice != self._disconnect_count
            if is_new_outage and disconnected_seconds >= _NOTICE_DELAY_SECONDS:
                self._disconnect_count_at_notice = self._disconnect_count
                print_to_stderr(f"{message}: waiting up to {format_duration(timeout_seconds)} for it")
        elif ConnectionState.KEY_REJECTED in self._states or failed_handshake_count >= MAX_FAILED_HANDSHAKES:
            raise make_key_rejected_error(self._address)
        elif disconnected_seconds >= _CONNECT_TIMEOUT_SECONDS or elapsed_seconds >= 10 * _CONNECT_TIMEOUT_SECONDS:
            raise UsageError(f"no zmr master answers at {self._address}. Check that zmr-master is running there")

    def _handle_state(self, state: ConnectionState) -> None:
        if state is ConnectionState.CONNECTED:
            self._states.clear()
        elif self._states == [ConnectionState.CONNECTED]:
            self._states.clear()
            self._disconnect_count += 1
        self._states.append(state)

    def _handle_frames(self, frames: Frames) -> None:
        try:
            envelope = msgspec.msgpack.decode(frames[-1].buffer, type=client_messages.ResponseEnvelope)
        except DECODE_ERRORS as error:
            raise UsageError(f"the response from {self._address} is not valid for zmr {VERSION}: {error}") from None
        response = self._pending_responses.get(envelope.id)
        if response and not response.done():
            response.set_result(envelope.body)
