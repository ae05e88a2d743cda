"""A proxy that has a test cluster's keys, so that a test can record the messages between its daemons."""

import asyncio
import threading
from concurrent.futures import Future

import zmq

from zmr.protocol.keys import read_key
from zmr.protocol.sockets import SocketFactory


class RecordingProxy:
    """Runs proxies in a background thread. Each listens on one loopback address, and forwards to another."""

    def __init__(self, key_directory):
        self._key_directory = key_directory
        self._started = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_proxies()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    def start_router_proxy(self, role, listen_address, target_address):
        """Proxy the ROUTER socket of a `role`. Return two lists, to which requests and responses are appended."""
        requests, responses, backends = [], [], {}

        def forward_request(frames):
            routing_id = frames[0].bytes

            def forward_response(response_frames):
                responses.append(response_frames[0].bytes)
                frontend.send_frames(routing_id, response_frames[0].bytes)

            if routing_id not in backends:
                factory = self._socket_factories["worker"]
                backends[routing_id] = factory.connect_socket(zmq.DEALER, target_address, role, forward_response)
            requests.append(frames[1].bytes)
            backends[routing_id].send_frames(frames[1].bytes)

        listen = self._socket_factories[role].bind_socket
        frontend = self._call_in_loop(listen, zmq.ROUTER, listen_address, ("worker",), forward_request)
        return requests, responses

    def start_publisher_proxy(self, listen_address, target_address):
        """Proxy the master's PUB socket. Return a list, to which the published messages are appended."""
        published_messages = []

        def forward_message(frames):
            published_messages.append(frames[1].bytes)
            frontend.send_frames(*(frame.bytes for frame in frames))

        def forward_subscription(frames):
            backend.send_frames(frames[0].bytes)

        connect, listen = self._socket_factories["worker"].connect_socket, self._socket_factories["master"].bind_socket
        backend = self._call_in_loop(connect, zmq.XSUB, target_address, "master", forward_message)
        frontend = self._call_in_loop(listen, zmq.XPUB, listen_address, ("worker",), forward_subscription)
        return published_messages

    def _call_in_loop(self, function, *arguments):
        async def call_function():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call_function(), self._loop).result()

    async def _run_proxies(self):
        self._loop, self._stop_event = asyncio.get_running_loop(), asyncio.Event()
        self._socket_factories = {
            role: SocketFactory(read_key(self._key_directory / f"{role}.key", role)) for role in ("master", "worker")
        }
        with self._socket_factories["master"], self._socket_factories["worker"]:
            self._started.set_result(None)
            await self._stop_event.wait()
