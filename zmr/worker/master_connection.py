"""A worker's two sockets to its master: the control connection, and the subscription to region updates."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import zmq

from zmr.errors import UsageError
from zmr.protocol import addresses, sockets
from zmr.protocol.worker_messages import ToMaster, encode_topic

RECONNECT_INTERVAL_SECONDS = 5.0
_encode_message = msgspec.msgpack.Encoder().encode


@dataclass(eq=False)
class MasterConnection:
    """Keeps a worker connected to the master at `address`, and calls `on_warning` if a socket stays disconnected."""

    socket_factory: sockets.SocketFactory
    address: str
    on_message: sockets.Receiver
    on_change: Callable[[bool], None]
    on_warning: Callable[[str], None]
    on_key_rejected: Callable[[UsageError], None]

    def __post_init__(self) -> None:
        self.is_connected = self._was_connected = False
        self._failed_handshake_count = self._reconnect_count = 0
        self._disconnected_seconds = 0.0
        self._control = self._connect_control()
        self._updates: sockets.Channel | None = None
        self._updates_timer: asyncio.TimerHandle | None = None

    def send_message(self, envelope: ToMaster) -> None:
        """Send `envelope`, or drop it while disconnected."""
        if self.is_connected:
            self._control.send_frames(_encode_message(envelope))

    def reconnect_if_needed(self, elapsed_seconds: float) -> None:
        """Advance the clock by `elapsed_seconds`, and replace a control socket that stays disconnected."""
        if not self.is_connected:
            self._disconnected_seconds += elapsed_seconds
        if self._disconnected_seconds >= RECONNECT_INTERVAL_SECONDS * min(1 + self._reconnect_count, 3):
            # A socket never reconnects after a response in another protocol, which a proxy may send.
            self._control.close()
            self._control, self._disconnected_seconds = self._connect_control(), 0.0
            self._reconnect_count += 1
            if self._reconnect_count == 1:
                self.on_warning(f"no zmr master answers at {self.address}")

    def connect_updates(self, port: int) -> None:
        """Replace the socket for region updates with one that is connected to `port` of the master."""
        self._cancel_updates_timer()
        if self._updates:
            self._updates.close()
        address = addresses.join_address(addresses.get_host(self.address), port)
        reason = f"region updates do not come from {address}, which slows every job. Check that the port is open"
        timer = asyncio.get_running_loop().call_later(RECONNECT_INTERVAL_SECONDS, self.on_warning, reason)
        self._updates_timer = timer

        def handle_state_change(state: sockets.ConnectionState) -> None:
            if state is sockets.ConnectionState.CONNECTED:
                timer.cancel()

        self._updates = self.socket_factory.connect_socket(
            zmq.SUB, address, "master", self.on_message, handle_state_change
        )

    def set_subscription(self, fetch_group_id: int, *, is_subscribed: bool) -> None:
        """Subscribe to the region updates of a fetch group, or unsubscribe from them."""
        assert self._updates
        self._updates.set_option(zmq.SUBSCRIBE if is_subscribed else zmq.UNSUBSCRIBE, encode_topic(fetch_group_id))

    def _connect_control(self) -> sockets.Channel:
        return self.socket_factory.connect_socket(
            zmq.DEALER, self.address, "master", self.on_message, self._update_state
        )

    def _update_state(self, state: sockets.ConnectionState) -> None:
        self.is_connected = state is sockets.ConnectionState.CONNECTED
        if self.is_connected:
            self._was_connected, self._reconnect_count, self._disconnected_seconds = True, 0, 0.0
        else:
            self._cancel_updates_timer()
        if state is sockets.ConnectionState.HANDSHAKE_FAILED:
            self._failed_handshake_count += 1
        has_invalid_key = self._failed_handshake_count >= sockets.MAX_FAILED_HANDSHAKES and not self._was_connected
        if has_invalid_key or state is sockets.ConnectionState.KEY_REJECTED:
            self.on_key_rejected(sockets.make_key_rejected_error(self.address))
        else:
            self.on_change(self.is_connected)

    def _cancel_updates_timer(self) -> None:
        if self._updates_timer:
            self._updates_timer.cancel()
