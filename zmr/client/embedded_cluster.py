"""The embedded cluster: a regular master and worker on loopback, with keys that exist only in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from zmr.config import ClusterOptions, MasterSettings, WorkerSettings
from zmr.protocol.keys import RoleKey, generate_keys
from zmr.protocol.sockets import SocketFactory
from zmr.worker.process_handles import ForkServer


@asynccontextmanager
async def start_embedded_cluster(options: ClusterOptions) -> AsyncIterator[tuple[str, RoleKey]]:
    """Run a master and a worker in this event loop. Yield the master's address and the client key."""
    settings = MasterSettings(listen="127.0.0.1:0", resume_wait_seconds=0, dashboard_enabled=options.dashboard_enabled)
    # The fork server starts first, so that it imports pyarrow in parallel with the imports below.
    with closing(ForkServer(None)) as fork_server:
        from zmr.dashboard import start_dashboard
        from zmr.master.server import MasterServer
        from zmr.worker.daemon import WorkerDaemon

        keys = generate_keys()
        with SocketFactory(keys["master"]) as master_sockets, SocketFactory(keys["worker"]) as worker_sockets:
            master = MasterServer(master_sockets, settings, lambda _: None)
            master.keeps_job_history = options.dashboard_enabled  # Nothing else lists the jobs of this cluster.
            worker_settings = WorkerSettings(master=master.address, slots=options.slots, scratch=options.scratch)
            worker = WorkerDaemon(worker_sockets, worker_settings, lambda _: None, fork_server)
            async with start_dashboard(master, settings, keys["master"]), asyncio.TaskGroup() as task_group:
                master_task = task_group.create_task(master.run_tick_loop())
                task_group.create_task(worker.run_worker()).add_done_callback(lambda _: master_task.cancel())
                try:
                    yield master.address, keys["client"]
                finally:
                    worker.request_stop()
