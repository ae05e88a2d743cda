"""The event loop that daemons and clients run on."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import uvloop


def run_event_loop(main: Coroutine[None, None, None]) -> None:
    """Run `main`. An exception in a callback cancels it and is raised here; asyncio would log it and then hang."""
    uvloop.run(_propagate_callback_errors(main))


async def _propagate_callback_errors(main: Coroutine[None, None, None]) -> None:
    main_task, errors = asyncio.current_task(), list[BaseException]()

    def handle_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if main_task and "handle" in context and "exception" in context:
            errors.append(context["exception"])
            main_task.cancel()
        else:
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle_exception)
    try:
        await main
    finally:
        if errors:
            raise errors[0] from None
