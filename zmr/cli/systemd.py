"""Notifies systemd that a daemon is ready, alive or stopping, as in sd_notify(3). Without systemd it does nothing."""

import asyncio
import contextlib
import os
import socket


def notify_systemd(state: str) -> None:
    """Send `state`, such as "READY=1", to NOTIFY_SOCKET if that variable is set."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


def notify_ready() -> None:
    """Report readiness, and ping the watchdog from the event loop, so that systemd restarts a daemon that hangs."""
    notify_systemd("READY=1")
    timeout_microseconds, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if timeout_microseconds.isdecimal() and int(timeout_microseconds) and os.environ.get("WATCHDOG_PID", pid) == pid:
        _ping_watchdog(int(timeout_microseconds) / 1e6 / 3)


def _ping_watchdog(interval_seconds: float) -> None:
    notify_systemd("WATCHDOG=1")
    asyncio.get_running_loop().call_later(interval_seconds, _ping_watchdog, interval_seconds)
