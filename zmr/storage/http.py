"""HTTP requests to a store's servers, with timeouts, and with errors classified for `call_with_retries`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import urllib3
from urllib3 import exceptions

from zmr.storage.retry import RetryableError, ServerBusyError

type Headers = dict[str, str]

MAX_CONNECTIONS = 16
CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 30
BUSY_STATUSES = (408, 429, 502, 503, 504)
_MAX_SERVERS = 64
_MAX_DRAINED_BYTES = 16 * 1024
_SEND_BLOCK_BYTES = 1024 * 1024


class HttpClient:
    """Pooled connections to a store's servers."""

    def __init__(self, proxy_url: str = "") -> None:
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=READ_TIMEOUT_SECONDS)
        options = {"maxsize": MAX_CONNECTIONS, "timeout": timeout, "retries": False, "blocksize": _SEND_BLOCK_BYTES}
        self._pools: urllib3.PoolManager
        if proxy_url:
            credentials = urllib3.util.parse_url(proxy_url).auth_decoded_joined
            headers = urllib3.make_headers(proxy_basic_auth=credentials)
            self._pools = urllib3.ProxyManager(proxy_url, _MAX_SERVERS, None, headers, **options)  # type: ignore[arg-type]
        else:
            self._pools = urllib3.PoolManager(_MAX_SERVERS, None, **options)

    def send_request(
        self, method: str, url: str, headers: Headers | None = None, body: IO[bytes] | None = None, stream: bool = False
    ) -> urllib3.BaseHTTPResponse:
        """Send one request, without retries or redirects. With `stream`, the caller reads the response's body."""
        if body is not None:
            size_bytes = body.seek(0, io.SEEK_END)
            headers = (headers or {}) | {"Content-Length": str(size_bytes), "Content-Type": "application/octet-stream"}
            body.seek(0)
        with classify_network_errors():
            response = self._pools.request(
                method, url, body, headers=headers, redirect=False, preload_content=not stream
            )
        if response.status in BUSY_STATUSES:
            discard_response(response)
            retry_after = response.headers.get("Retry-After", "")
            raise ServerBusyError(f"HTTP {response.status}", float(retry_after) if retry_after.isdecimal() else 0)
        return response

    def close_connections(self) -> None:
        """Make later requests use new connections."""
        self._pools.clear()


def discard_response(response: urllib3.BaseHTTPResponse) -> None:
    """Close `response`. A short body is read first, which keeps the connection open."""
    if response.length_remaining is not None and response.length_remaining <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    response.close()


@contextmanager
def classify_network_errors() -> Iterator[None]:
    """Convert urllib3's errors to `RetryableError`. Their messages are dropped, since a URL may contain a token."""
    try:
        yield
    except (exceptions.ProtocolError, exceptions.ReadTimeoutError) as error:
        raise ServerBusyError(type(error).__name__) from None
    except exceptions.HTTPError as error:
        verify_message = getattr(error.args[0], "verify_message", "") if error.args else ""
        cause = f"its TLS certificate is not valid: {verify_message}" if verify_message else type(error).__name__
        raise RetryableError(cause) from None
