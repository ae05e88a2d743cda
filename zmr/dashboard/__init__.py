"""The master's web dashboard, metrics and health check."""

from contextlib import AbstractAsyncContextManager, nullcontext

from zmr.config import MasterSettings
from zmr.master.server import MasterServer
from zmr.protocol.keys import RoleKey


def start_dashboard(server: MasterServer, settings: MasterSettings, key: RoleKey) -> AbstractAsyncContextManager[None]:
    """Return a context manager that serves the dashboard, or does nothing if `settings.dashboard_enabled` is false."""
    if not settings.dashboard_enabled:
        return nullcontext()
    from zmr.dashboard.server import serve_dashboard  # aiohttp is slow to import.

    return serve_dashboard(server, settings.dashboard_address, key)
