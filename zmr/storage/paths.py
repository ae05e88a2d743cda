"""Normalises paths, and selects the store for a path by its scheme."""

import os
import re
from functools import cache
from importlib import import_module
from urllib.parse import unquote

from zmr.errors import UsageError, make_missing_extra_error
from zmr.storage.base import Store
from zmr.storage.local import LocalStore

INPUT_LIST_SCHEME = "input-list"
MARKER_NAME = re.compile(
    r"_(SUCCESS|temporary|skipped|(common_|spark_)?metadata|started_|committed_|_pycache__|_MACOSX)"
)
"""The start of a name that begins with an underscore, and is known to hold no input data."""
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)")
_WEB_URL_PATTERN = re.compile(r"(https?://[^?#]*)(\?[^#]*)?")
_STORE_CLASSES = {
    "s3": ("s3", "S3Store", "s3"),
    "gs": ("cloud", "GcsStore", "gcs"),
    "az": ("cloud", "AzureStore", "azure"),
    "seaweed": ("seaweed", "SeaweedStore", "seaweed"),
    "hdfs": ("hdfs", "HdfsStore", "hdfs"),
    "https": ("web", "WebStore", ""),
    "http": ("web", "WebStore", ""),
}
"""The module, the class and the extra of each scheme's store."""
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "azure": "az"}
_LOCAL_STORE = LocalStore()


def get_store(path: str) -> Store:
    """Return the store that contains `path`."""
    url = _URL_PATTERN.match(path)
    return _get_remote_store(url[1], url[2], os.getpid()) if url else _LOCAL_STORE


def make_absolute(path: str | os.PathLike[str]) -> str:
    """Return `path` as an absolute path or a URL that every host can use. It need not exist on this host."""
    path = os.fspath(path)
    if not path:
        raise UsageError("a path cannot be empty")
    if url := _URL_PATTERN.match(path):
        scheme = _SCHEME_ALIASES.get(url[1].lower(), url[1].lower())
        if scheme == INPUT_LIST_SCHEME:
            return path
        if scheme != "file":
            _validate_url(scheme, url[2])
            return scheme + path[url.end(1) :]
        if url[2] not in ("", "localhost"):
            raise UsageError("a file:// URL cannot have a host other than localhost: write it as in file:///data/logs")
        path = unquote(path[url.end() :]) or "/"
    path = os.path.join(os.getcwd(), os.path.expanduser(path))
    # After a symbolic link, `..` is the parent of the link's target.
    head, separator, tail = f"{path}/".rpartition("/../")
    if separator:
        path = f"{os.path.realpath(head + separator)}/{tail}"
    return validate_path_encoding(os.path.normpath(path).replace("//", "/"))


def is_url(path: str) -> bool:
    """Return whether `path` starts with a scheme."""
    return bool(_URL_PATTERN.match(path))


def is_web_url(path: str) -> bool:
    """Return whether the absolute `path` is an `http://` or `https://` URL."""
    return path.startswith(("https://", "http://"))


def split_query(path: str) -> tuple[str, str]:
    """Return `path` as it may be shown, and the query of a web URL, which includes its `?` and may be a secret."""
    url = _WEB_URL_PATTERN.match(path)
    return (url[1], url[2] or "") if url else (path, "")


def validate_path_encoding(path: str) -> str:
    """Return `path`, or raise `UsageError` if it is not UTF-8, which messages and reports require."""
    try:
        path.encode()
    except UnicodeEncodeError:
        escaped_path = os.fsencode(path).decode(errors="backslashreplace")
        raise UsageError(f"the name of {escaped_path} is not UTF-8: rename it") from None
    return path


def _validate_url(scheme: str, authority: str) -> None:
    if scheme not in _STORE_CLASSES:
        supported_schemes = ", ".join(f"{name}://" for name in _STORE_CLASSES)
        raise UsageError(f"zmr has no store for {scheme}:// paths: it supports {supported_schemes} and local paths")
    # A secret key may contain a slash, which ends the authority before its `@`.
    if "@" in authority or not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", authority):
        raise UsageError(f"a {scheme}:// path cannot contain credentials, because paths appear in logs and reports")
    if not authority:
        raise UsageError(f"a {scheme}:// path has no {'bucket' if scheme in ('s3', 'gs', 'az') else 'host'}")


@cache
def _get_remote_store(scheme: str, authority: str, process_id: int) -> Store:
    """`process_id` is part of the cache key, because connections are not usable after a fork."""
    _validate_url(scheme, authority)
    module_name, class_name, extra = _STORE_CLASSES[scheme]
    try:
        module = import_module(f"zmr.storage.{module_name}")
    except ModuleNotFoundError as error:
        raise make_missing_extra_error(f"{scheme}://", extra) from error
    store: Store = getattr(module, class_name)(authority)
    return store
