"""Runs the sample task of a sequential run in a task process.

Sampling calls map, which may change module-level state. In the calling process, the map tasks would see that state.
"""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zmr.errors import WorkerEnvironmentError
from zmr.protocol.process_messages import ProcessSetup, RunTask
from zmr.worker.process_handles import ForkServer, ProcessExitedError, TaskProcess


def sample_in_subprocess(setup: ProcessSetup, request: RunTask) -> None:
    """Store the range bounds of the stage of `request`.

    A failure stores none and is not reported. The map tasks then raise it in this process, where it can be debugged.
    """
    # The caller's thread may already run an event loop. Closing the server first ends the sampler after an interrupt.
    with ThreadPoolExecutor(1) as executor, contextlib.closing(ForkServer(Path(setup.job_directory))) as server:
        executor.submit(asyncio.run, _run_task(server, setup, request)).result()


async def _run_task(server: ForkServer, setup: ProcessSetup, request: RunTask) -> None:
    process = TaskProcess(server, setup)
    try:
        with contextlib.suppress(ProcessExitedError, WorkerEnvironmentError):
            await process.run_request(request)
    finally:
        await process.stop_process()
