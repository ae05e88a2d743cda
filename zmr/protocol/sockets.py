"""Creates every ZeroMQ socket. Each is encrypted with CURVE, and accepts only the keys of the allowed roles."""

import asyncio
import contextlib
import resource
from collections.abc import Callable
from enum import Enum
from typing import Self

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from zmr.errors import UsageError
from zmr.protocol.addresses import is_ipv6, join_address, resolve_host, split_address
from zmr.protocol.keys import ROLES, Role, RoleKey

MAX_MESSAGE_BYTES = 1_000_000_000
MAX_FAILED_HANDSHAKES = 4
"""With the server key of another cluster, a socket would otherwise retry indefinitely."""
_MAX_SOCKETS = 8192
_MAX_MESSAGES_PER_POLL = 256
_LINGER_MILLISECONDS = 200
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_EVENTS, _POLLIN, _DONTWAIT, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)

Frames = list[zmq.Frame]
Receiver = Callable[[Frames], None]


class ConnectionState(Enum):
    """The most recent event of an outgoing connection."""

    CONNECTED = "up"
    DISCONNECTED = "down"
    KEY_REJECTED = "key refused"
    HANDSHAKE_FAILED = "handshake failed"


StateHandler = Callable[[ConnectionState], None]
_STATE_BY_EVENT: dict[int, ConnectionState] = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: ConnectionState.CONNECTED,
    zmq.EVENT_DISCONNECTED: ConnectionState.DISCONNECTED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: ConnectionState.KEY_REJECTED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: ConnectionState.HANDSHAKE_FAILED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: ConnectionState.HANDSHAKE_FAILED,
}


def make_key_rejected_error(address: str) -> UsageError:
    """Return the error for a failed authentication with the master at `address`."""
    causes = "the key belongs to another cluster, or the port is not a master's --listen port"
    return UsageError(f"{address} refuses this key: {causes}")


class Channel:
    """A socket on the running asyncio loop. Sends never block, and each incoming message is passed to `on_message`.

    No coroutine awaits a message, so no timeout or cancellation can lose one.
    """

    def __init__(self, socket: zmq.Socket[bytes], on_message: Receiver) -> None:
        self.socket, self._on_message = socket, on_message
        self.monitor: Channel | None = None
        self._loop, self._descriptor = asyncio.get_running_loop(), socket.fileno()
        self._is_poll_scheduled = False
        self._loop.add_reader(self._descriptor, self._poll_messages)
        self._schedule_poll()

    @property
    def port(self) -> int:
        """The port that the socket is bound to."""
        return split_address(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://"))[1]

    def send_frames(self, *frames: bytes) -> bool:
        """Queue a message. Return False if the peer is disconnected or its queue is full. True implies no delivery."""
        try:
            for frame in frames[:-1]:
                self.socket.send(frame, _DONTWAIT | _SNDMORE)
            self.socket.send(frames[-1], _DONTWAIT, copy=len(frames[-1]) < zmq.COPY_THRESHOLD)
        except zmq.ZMQError:
            return False
        finally:
            self._schedule_poll()
        return True

    def set_option(self, option: int, value: bytes) -> None:
        """Set a ZeroMQ socket option."""
        self.socket.setsockopt(option, value)
        self._schedule_poll()

    def close(self, linger_milliseconds: int = 0) -> None:
        """Close the socket, and allow `linger_milliseconds` to send the queued messages."""
        if not self.socket.closed:
            self._loop.remove_reader(self._descriptor)
            if self.monitor:
                self.socket.disable_monitor()
                self.monitor.close()
            self.socket.close(linger_milliseconds)

    def _schedule_poll(self) -> None:
        # The descriptor is edge-triggered, and any operation on the socket can consume an edge.
        if not self._is_poll_scheduled:
            self._is_poll_scheduled = True
            self._loop.call_soon(self._poll_messages)

    def _poll_messages(self) -> None:
        self._is_poll_scheduled = True  # The loop below polls after each message, and thus after any reply to it.
        try:
            for _ in range(_MAX_MESSAGES_PER_POLL):
                if self.socket.closed or not int(self.socket.getsockopt(_EVENTS)) & _POLLIN:
                    return
                frames = [self.socket.recv(_DONTWAIT, copy=False)]
                while frames[-1].more:
                    frames.append(self.socket.recv(_DONTWAIT, copy=False))
                self._on_message(frames)
        finally:
            self._is_poll_scheduled = False
        self._schedule_poll()


class SocketFactory:
    """A ZeroMQ context whose sockets authenticate with `key`. It closes them when its `with` block exits."""

    def __init__(self, key: RoleKey) -> None:
        if not zmq.has("curve"):
            raise UsageError("zmr needs CURVE, but pyzmq was built without it. Install the pyzmq wheel")
        self.max_descriptors = _raise_descriptor_limit()
        self._key = key
        self._role_by_public_key = {key.get_public_key(role).decode(): role for role in ROLES}
        self._roles_by_domain: dict[bytes, tuple[Role, ...]] = {}
        self._channels: list[Channel] = []
        self._zap_channel: Channel | None = None
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for channel in self._channels:
            channel.close(_LINGER_MILLISECONDS)
        self._context.destroy(linger=0)

    def bind_socket(
        self,
        socket_type: int,
        address: str,
        allowed_roles: tuple[Role, ...],
        on_message: Receiver,
        max_bytes: int = MAX_MESSAGE_BYTES,
        max_queued_messages: int = 10_000,
    ) -> Channel:
        """Bind a socket to `address`, for peers that have the key of one of `allowed_roles`."""
        host, port = split_address(address)
        host = resolve_host(host)
        if self._zap_channel is None:
            zap_socket = self._context.socket(zmq.REP)
            zap_socket.bind(_ZAP_ENDPOINT)
            self._zap_channel = self._create_channel(zap_socket, self._authenticate_peer)
        socket = self._create_socket(socket_type, host)
        # These options must be set before bind. Without any one of them, the server accepts every peer.
        domain = f"zmr-{len(self._roles_by_domain)}".encode()
        self._roles_by_domain[domain] = allowed_roles
        socket.curve_server, socket.zap_domain = True, domain
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        socket.maxmsgsize, socket.sndhwm, socket.backlog = max_bytes, max_queued_messages, 4096
        if socket_type == zmq.ROUTER:
            socket.router_mandatory = socket.router_handover = True
        if socket_type == zmq.XPUB:
            socket.xpub_verbose = True
        try:
            socket.bind(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            socket.close(0)
            raise UsageError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from error
        return self._create_channel(socket, on_message)

    def connect_socket(
        self, socket_type: int, address: str, role: Role, on_message: Receiver, on_state: StateHandler | None = None
    ) -> Channel:
        """Connect a socket to the server at `address`, which must have the key of `role`."""
        host, port = split_address(address)
        socket = self._create_socket(socket_type, host)
        socket.curve_serverkey = self._key.get_public_key(role)
        socket.reconnect_ivl_max = 1000
        socket.sndhwm = socket.rcvhwm = 10_000
        channel = self._create_channel(socket, on_message)
        if on_state:
            monitor_socket = socket.get_monitor_socket(sum(_STATE_BY_EVENT))
            channel.monitor = Channel(monitor_socket, lambda frames: on_state(_parse_state(frames)))
        try:
            socket.connect(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            channel.close()
            raise UsageError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from error
        return channel

    def get_sender_role(self, frame: zmq.Frame) -> Role | None:
        """Return the role whose key sent `frame`. A routing id is no authentication, because the peer chooses it."""
        with contextlib.suppress(zmq.ZMQError):
            return self._role_by_public_key.get(str(frame.get("User-Id")))
        return None

    def _create_socket(self, socket_type: int, host: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(socket_type)
        socket.curve_secretkey = self._key.secret.encode()
        socket.curve_publickey = self._key.get_public_key(self._key.role)
        socket.ipv6, socket.linger = is_ipv6(host), 0
        # TCP keepalive replaces ZMTP heartbeats, which abort the process when a queue is full.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 10, 6
        return socket

    def _create_channel(self, socket: zmq.Socket[bytes], on_message: Receiver) -> Channel:
        self._channels = [channel for channel in self._channels if not channel.socket.closed]
        self._channels.append(Channel(socket, on_message))
        return self._channels[-1]

    def _authenticate_peer(self, frames: Frames) -> None:
        """Respond to a ZAP request (ZeroMQ RFC 27), which asks whether a key may connect to a listening socket."""
        assert self._zap_channel
        version, request_id, domain, _, _, mechanism, *credentials = (frame.bytes for frame in frames)
        public_key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        is_allowed = self._role_by_public_key.get(public_key.decode()) in self._roles_by_domain.get(domain, ())
        status_code, user_id = (b"200", public_key) if is_allowed else (b"400", b"")
        self._zap_channel.send_frames(version, request_id, status_code, b"", user_id, b"")


def _parse_state(frames: Frames) -> ConnectionState:
    return _STATE_BY_EVENT[parse_monitor_message([frame.bytes for frame in frames])["event"]]


def _raise_descriptor_limit() -> int:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports an unlimited hard limit, but rejects that value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
