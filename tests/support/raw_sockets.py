"""Raw ZeroMQ sockets, for tests that send what zmr's clients and daemons never would."""

import contextlib

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from tests.support.cluster import TIMEOUT_SECONDS
from zmr.protocol.keys import ROLES, read_key

_HANDSHAKE_RESULT_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_DISCONNECTED
)


class RawSocketFactory(contextlib.AbstractContextManager):
    """Creates sockets with the keys in `key_directory`. An `identity` is a role, "unknown key" or "no key"."""

    def __init__(self, key_directory):
        self._keys = {role: read_key(key_directory / f"{role}.key", role) for role in ROLES}
        self._context = zmq.Context()
        self._context.rcvtimeo = self._context.sndtimeo = TIMEOUT_SECONDS * 1000
        self._sockets = []

    def __exit__(self, *_):
        for socket in self._sockets:
            socket.close(0)
        self._context.term()

    def create_socket(self, socket_type, identity, server_role=None):
        """Return a CURVE client of `server_role`, or a CURVE server if `server_role` is None."""
        socket = self._context.socket(socket_type)
        self._sockets.append(socket)
        if identity != "no key":
            secret = self._keys[identity].secret.encode() if identity in ROLES else zmq.curve_keypair()[1]
            socket.curve_secretkey, socket.curve_publickey = secret, zmq.curve_public(secret)
            if server_role:
                socket.curve_serverkey = self._keys[server_role].get_public_key(server_role)
            else:
                socket.curve_server = True
        return socket

    def connect_socket(self, socket_type, address, identity, server_role):
        """Return a socket that is connecting to `address`."""
        socket = self.create_socket(socket_type, identity, server_role)
        socket.connect(f"tcp://{address}")
        return socket

    def can_authenticate(self, socket_type, address, identity, server_role):
        """Return whether the server at `address` completes a handshake with `identity`."""
        socket = self.create_socket(socket_type, identity, server_role)
        monitor = socket.get_monitor_socket(_HANDSHAKE_RESULT_EVENTS)
        self._sockets.append(monitor)
        socket.connect(f"tcp://{address}")
        event = recv_monitor_message(monitor)["event"]
        socket.disable_monitor()
        socket.close(0)
        return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def send_message(socket, message):
    """Send `message` as one msgpack frame."""
    socket.send(msgspec.msgpack.encode(message))


def receive_message(socket, message_type, predicate=lambda message: True):
    """Return the next message that satisfies `predicate`, discarding the others."""
    while True:
        message = msgspec.msgpack.decode(socket.recv_multipart()[-1], type=message_type)
        if predicate(message):
            return message
