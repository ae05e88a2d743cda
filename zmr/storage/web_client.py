"""GET requests to web servers, with redirects and proxies, and with errors that omit the URL's query."""

import errno
import logging
import posixpath
import urllib.request
from urllib.parse import urljoin, urlsplit

from urllib3 import BaseHTTPResponse

from zmr.errors import FatalError
from zmr.storage.http import HttpClient, discard_response
from zmr.storage.paths import split_query
from zmr.storage.retry import RetryableError
from zmr.version import VERSION

_MAX_REDIRECTS = 10
_HEADERS = {"User-Agent": f"zmr/{VERSION}", "Accept": "*/*", "Accept-Encoding": "identity"}


class WebClient:
    """Pooled connections to a web server, and to the servers that it redirects to."""

    def __init__(self) -> None:
        self._clients_by_proxy: dict[str, HttpClient] = {}
        self._proxies = urllib.request.getproxies_environment()
        for logger_name in ("urllib3.connectionpool", "urllib3.connection"):
            logging.getLogger(logger_name).addFilter(_has_no_query)

    def send_request(self, url: str, byte_range: str = "") -> BaseHTTPResponse:
        """Return a response to `url` with status 200, 206 or 416, whose body is not yet read. There are no retries."""
        path = split_query(url)[0]
        headers = _HEADERS | {"Range": byte_range} if byte_range else _HEADERS
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._get_client(url).send_request("GET", url, headers, stream=True)
            if not (location := response.get_redirect_location()):
                if error := _find_response_error(path, url, response, bool(byte_range)):
                    discard_response(response)
                    raise error
                return response
            discard_response(response)
            url = _resolve_redirect(path, url, location)
        raise FatalError(f"{path} redirects more than {_MAX_REDIRECTS} times")

    def _get_client(self, url: str) -> HttpClient:
        address = urlsplit(url)
        proxy_url = self._proxies.get(address.scheme, "")
        if proxy_url and urllib.request.proxy_bypass_environment(address.netloc, self._proxies):  # type: ignore[attr-defined]
            proxy_url = ""
        if proxy_url not in self._clients_by_proxy:
            full_url = proxy_url if "://" in proxy_url or not proxy_url else f"http://{proxy_url}"
            self._clients_by_proxy[proxy_url] = HttpClient(full_url)
        return self._clients_by_proxy[proxy_url]


def _has_no_query(record: logging.LogRecord) -> bool:
    return "?" not in record.getMessage()


def _resolve_redirect(path: str, url: str, location: str) -> str:
    try:
        target = urljoin(url, location)
    except ValueError:
        raise FatalError(f"{path} redirects to an invalid URL") from None
    scheme = urlsplit(target).scheme
    if scheme not in ("https", urlsplit(url).scheme):
        raise FatalError(f"{path} redirects to a URL with the scheme {scheme!r}, which is not secure")
    return target


def _find_response_error(path: str, final_url: str, response: BaseHTTPResponse, has_range: bool) -> Exception | None:
    status = response.status
    if status in (404, 410):
        return FileNotFoundError(path)
    if status in (401, 403, 407):
        return PermissionError(errno.EACCES, f"the server returned HTTP {status}", path)
    if status >= 500:
        return RetryableError(f"HTTP {status}")
    if status != 200 and not (has_range and status in (206, 416)):
        return FatalError(f"the server returned HTTP {status} for {path}")
    name, final_name = (posixpath.basename(urlsplit(url).path) for url in (path, final_url))
    is_page = status != 416 and response.headers.get("Content-Type", "").lower().startswith("text/html")
    if is_page and name != final_name and not name.lower().endswith((".html", ".htm")):
        return FatalError(f"{path} redirects to a web page with another name, such as a login page or an index")
    return None
