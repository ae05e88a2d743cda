"""Parses and resolves addresses of the form HOST:PORT, where an IPv6 host is in brackets."""

import socket

from zmr.errors import UsageError

WILDCARD_HOSTS = ("*", "0.0.0.0", "::")


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `address`. Raise `UsageError` if it is malformed."""
    host, port = get_host(address), address.rpartition(":")[2]
    if not (host and "/" not in host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise UsageError(f"invalid address {address!r}: write it as HOST:PORT")
    return host, int(port)


def get_host(address: str) -> str:
    """Return the host of `address` without validation, so that an address from a peer cannot raise an error."""
    return address.rpartition(":")[0].strip("[]")


def join_address(host: str, port: int) -> str:
    """Return the address of `host` and `port`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve_host(host: str) -> str:
    """Return an IP address of `host`, preferring IPv4."""
    try:
        entries = socket.getaddrinfo("0.0.0.0" if host == "*" else host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot resolve the host {host!r}: {error}") from error
    return str(min(entries, key=lambda entry: entry[0])[4][0])


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`, without resolving it."""
    return host.startswith("127.") or host in ("::1", "localhost")


def is_ipv6(host: str) -> bool:
    """Return whether `host` resolves only to IPv6 addresses."""
    try:
        return ":" in resolve_host(host)
    except UsageError:  # The name may resolve later, and a ZeroMQ socket retries until then.
        return False


def find_source_address(address: str) -> str:
    """Return the source IP address of this host's packets to `address`."""
    host, port = split_address(address)
    target_ip = resolve_host(host)
    with socket.socket(socket.AF_INET6 if is_ipv6(target_ip) else socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        try:
            udp_socket.connect((target_ip, port))  # This selects a route, and sends nothing.
        except OSError as error:
            raise UsageError(f"this host has no route to {address}: {error.strerror}") from error
        return str(udp_socket.getsockname()[0])
