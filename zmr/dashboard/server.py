"""The master's read-only HTTP server. Every endpoint that exposes cluster state requires the bearer token."""

import asyncio
import hmac
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from zmr import logs
from zmr.dashboard import metrics, timeline
from zmr.errors import UsageError
from zmr.master.job_run import JobRun
from zmr.master.server import MasterServer
from zmr.protocol import client_messages
from zmr.protocol.addresses import WILDCARD_HOSTS, join_address, resolve_host, split_address
from zmr.protocol.keys import RoleKey

_MAX_EVENTS = 200
_MAX_TASK_LOGS = 8
_IDLE_SECONDS_PER_CPU_SECOND = 9
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_STATIC_PATHS = ("/", "/index.html", "/dashboard.css", "/dashboard.js", "/components.js", "/formatting.js")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@asynccontextmanager
async def serve_dashboard(server: MasterServer, address: str, key: RoleKey) -> AsyncIterator[None]:
    """Serve the dashboard on `address` while the context is active, and set `server.dashboard_url`."""
    host, port = split_address(address)
    # The token is derived from the master's key, so that URLs and scrapers stay valid after a restart.
    token = hmac.digest(key.secret.encode(), b"zmr status page", "sha256").hex()[:32]
    # By default, aiohttp would write a traceback into the JSON log for each malformed request.
    silent_logger = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(_Dashboard(server, token).app, access_log=None, logger=silent_logger, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, resolve_host(host), port).start()
        except OSError as error:
            raise UsageError(f"the dashboard cannot listen on {address}: {error.strerror}") from error
        address = join_address(socket.gethostname() if host in WILDCARD_HOSTS else host, runner.addresses[0][1])
        server.dashboard_url = f"http://{address}/#token={token}"
        server.record_event(logs.make_event("info", "page.started", address=address))
        yield
    finally:
        await runner.cleanup()


class _CpuRateLimiter:
    """Serializes one type of expensive request, and limits it to 10% of the master's time for any number of clients."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._next_start_time = 0.0

    @asynccontextmanager
    async def acquire_permit(self) -> AsyncIterator[None]:
        """Wait for the previous request and its idle period, then measure the CPU time of the `with` body."""
        async with self._lock:
            await asyncio.sleep(max(0.0, self._next_start_time - time.monotonic()))
            start_cpu_time = time.thread_time()
            try:
                yield
            finally:
                idle_seconds = _IDLE_SECONDS_PER_CPU_SECOND * (time.thread_time() - start_cpu_time)
                self._next_start_time = time.monotonic() + idle_seconds


class _Dashboard:
    def __init__(self, server: MasterServer, token: str) -> None:
        self._server = server
        self._expected_authorization = f"Bearer {token}".encode()
        self._metrics_registry = metrics.create_metrics_registry(server)
        self._timeline_limiter, self._log_limiter = _CpuRateLimiter(), _CpuRateLimiter()
        self.app = web.Application(middlewares=[self._authenticate_request])
        self.app.add_routes(web.get(path, self._serve_static_file) for path in _STATIC_PATHS)
        self.app.router.add_get("/health", self._serve_health)
        self.app.router.add_get("/metrics", self._serve_metrics)
        self.app.router.add_get("/api/cluster", self._serve_cluster)
        self.app.router.add_get("/api/job", self._serve_report)
        self.app.router.add_get("/api/timeline", self._serve_timeline)
        self.app.router.add_get("/api/log", self._serve_log)

    @web.middleware
    async def _authenticate_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Verify the token, call `handler`, log unexpected errors and add the security headers."""
        # The token is not a cookie, because a browser sends a cookie to every port of the host.
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        is_public = request.path in (*_STATIC_PATHS, "/health")
        if not is_public and not hmac.compare_digest(authorization, self._expected_authorization):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"}, text="`zmr page` prints the token\n")
        try:
            response = await handler(request)
        except web.HTTPException:
            raise
        except Exception as error:
            self._server.record_event(logs.make_event("error", "page.failed", path=request.path, reason=repr(error)))
            raise
        response.headers.update(_SECURITY_HEADERS)
        return response

    async def _serve_static_file(self, request: web.Request) -> web.Response:
        file_name = request.path[1:] or "index.html"
        content = (files("zmr.dashboard") / "static" / file_name).read_bytes()
        return web.Response(body=content, content_type=_CONTENT_TYPES[file_name.rpartition(".")[2]], charset="utf-8")

    async def _serve_health(self, request: web.Request) -> web.Response:
        """Respond unconditionally: any response shows that the master's event loop is running."""
        return web.Response(text="ok\n")

    async def _serve_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics_registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _serve_cluster(self, request: web.Request) -> web.Response:
        master = self._server.master
        jobs = [msgspec.structs.replace(report, counters={}, failure=None) for report in master.list_job_summaries()]
        return _make_json_response({"address": self._server.address, "jobs": jobs, "workers": master.list_workers()})

    async def _serve_report(self, request: web.Request) -> web.Response:
        return _make_json_response(msgspec.structs.replace(self._get_job(request).get_report(), files=[]))

    async def _serve_timeline(self, request: web.Request) -> web.Response:
        async with self._timeline_limiter.acquire_permit():
            job, worker_filter = self._get_job(request), request.query.get("worker", "")
            attempts, now = list(job.attempts.history), self._server.master.context.now
            return _make_json_response(await timeline.build_timeline(attempts, job.started_at, now, worker_filter))

    async def _serve_log(self, request: web.Request) -> web.Response:
        """Return the events after `cursor`: a job's at level info and above, or all of one task's, with its output."""
        task_name, cursor = request.query.get("task", ""), request.query.get("cursor", "0")
        if not cursor.isdecimal() or len(cursor) > 15:
            raise web.HTTPBadRequest(text="cursor must be a non-negative integer of at most 15 digits\n")
        level = "debug" if task_name else "info"
        query = client_messages.ReadLog(int(cursor), self._get_job(request).spec.id, task_name, level=level)
        events: list[logs.LogEvent] = []
        async with self._log_limiter.acquire_permit():
            while True:
                page = self._server.event_log.read_page(query)
                events = (events + page.events)[-_MAX_EVENTS:]
                query = msgspec.structs.replace(query, cursor=page.cursor)
                if not page.has_more:
                    break
                await asyncio.sleep(0)
        output_events = [event for event in events if task_name and event.name == "task.printed"]
        await asyncio.gather(*map(self._attach_task_log, output_events[-_MAX_TASK_LOGS:]))
        return _make_json_response({"events": events, "cursor": page.cursor})

    async def _attach_task_log(self, event: logs.LogEvent) -> None:
        responses: asyncio.Queue[client_messages.Response] = asyncio.Queue()
        request = client_messages.GetTaskLog.from_event(event)
        self._server.fetch_task_log(request.worker, request.attempt, responses.put_nowait)
        event.fields["text"] = getattr(await responses.get(), "text", None)

    def _get_job(self, request: web.Request) -> JobRun:
        if job := self._server.master.get_job(request.query.get("job", "")):
            return job
        raise web.HTTPNotFound(text="unknown job id\n")


def _make_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
