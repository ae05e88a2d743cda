"""User functions that need more than a call: a class, which is constructed once for each process, and `async def`."""

import contextvars
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from zmr.task_context import call_counters, count

if TYPE_CHECKING:
    from concurrent.futures import Future

DEFAULT_MAX_CONCURRENT_CALLS = 16


class CallResult(NamedTuple):
    """What a call on another thread returned or raised, and what it counted."""

    value: Any
    error: BaseException | None
    counters: dict[str, int | float]


def is_function_class(function: object) -> bool:
    """Return whether `function` is a class with callable instances. Any other class, such as `int`, is a function."""
    return isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__[:-1])


def is_async_function(function: Any) -> bool:
    """Return whether `function`, or the `__call__` of its instances, is defined with `async def`."""
    candidates = function, (function if is_function_class(function) else type(function)).__call__
    return any(inspect.iscoroutinefunction(item) or inspect.isasyncgenfunction(item) for item in candidates)


def manage_function[Function](
    function: Function, max_concurrent_calls: int | None = None, *, takes_batches: bool = False
) -> Function | ManagedFunction:
    """Return `function` as a `ManagedFunction` if it is a class or is async, and unchanged otherwise."""
    if callable(function) and is_async_function(function):
        return ManagedFunction(function, max_concurrent_calls or DEFAULT_MAX_CONCURRENT_CALLS)
    # A model usually releases the GIL, so the task can read the next batch meanwhile.
    return ManagedFunction(function, 1 if takes_batches else 0) if is_function_class(function) else function


@dataclass(frozen=True)
class ManagedFunction:
    """Presents `target` as a plain function."""

    target: Any
    max_concurrent_calls: int
    """With 0, `target` runs on the caller's thread. Otherwise it has a thread, and calls may start early."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call `target`, or wait for the call that was started for these arguments."""
        runner = self.get_runner()
        if not self.max_concurrent_calls:
            return runner.function(*arguments, **keywords)
        call, runner.next_call = runner.next_call or runner.start_call(arguments, keywords), None
        value, error, counters = call.result()
        for name, increment in counters.items():
            count(name, increment)
        if error:
            raise error
        return value

    def get_runner(self) -> FunctionRunner:
        """Return this process's runner of `target`. The first call constructs a class."""
        key = id(self.target), self.max_concurrent_calls
        if key not in _runners:
            _runners[key] = FunctionRunner(self.target, self.max_concurrent_calls)
        return _runners[key]


class FunctionRunner:
    """The instance of a class, and the thread on which it is constructed, called and closed."""

    def __init__(self, target: Any, max_concurrent_calls: int) -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self._target, self._semaphore = target, asyncio.Semaphore(max_concurrent_calls)
        self._loop = asyncio.new_event_loop() if is_async_function(target) else None
        self._executor = ThreadPoolExecutor(1) if max_concurrent_calls and not self._loop else None
        if self._loop:
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()
        self.next_call: Future[CallResult] | None = None
        """The call, already started, whose result the next call of the `ManagedFunction` returns."""
        try:
            self.function = self._run_and_wait(target) if is_function_class(target) else target
        except BaseException as error:
            error.add_note(f"while constructing {target.__qualname__}")
            self._stop_thread()
            raise

    @property
    def needs_close(self) -> bool:
        """Whether the runner has constructed an instance with a `close` method."""
        return self.function is not self._target and hasattr(self.function, "close")

    def start_call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[CallResult]:
        """Queue a call of the function on its thread."""
        return self._submit_call(self.function, arguments, keywords)

    def close(self) -> None:
        """Close the instance, and stop the thread."""
        try:
            if self.needs_close:
                self._run_and_wait(self.function.close)
        finally:
            self._stop_thread()

    def _stop_thread(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run_and_wait(self, function: Callable[[], Any]) -> Any:
        """Construct or close the instance. What that counts is dropped, since it depends on the number of processes."""
        call = self._submit_call(function, (), {}) if self._loop or self._executor else None
        result = call.result() if call else contextvars.copy_context().run(_call_function, function, (), {})
        if result.error:
            raise result.error
        return result.value

    def _submit_call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[CallResult]:
        import asyncio

        if self._loop:
            return asyncio.run_coroutine_threadsafe(self._await_function(function, arguments, keywords), self._loop)
        assert self._executor
        return self._executor.submit(contextvars.copy_context().run, _call_function, function, arguments, keywords)

    async def _await_function(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> CallResult:
        async with self._semaphore:
            result = _call_function(function, arguments, keywords)
            try:
                if inspect.isasyncgen(result.value):
                    return result._replace(value=[output async for output in result.value])
                return result._replace(value=await result.value) if inspect.iscoroutine(result.value) else result
            except (Exception, SystemExit) as error:  # `SystemExit` would stop the event loop.
                return result._replace(error=error)


def _call_function(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> CallResult:
    """Call `function` in a context of its own. Its counts are kept apart, since its record may yet be skipped."""
    counters: dict[str, int | float] = defaultdict(int)
    call_counters.set(counters)
    try:
        value = function(*arguments, **keywords)
        # A generator must run on this thread too. An instance that is being constructed may be an iterator itself.
        return CallResult(list(value) if arguments and isinstance(value, Iterator) else value, None, counters)
    except (Exception, SystemExit) as error:
        return CallResult(None, error, counters)


_runners: dict[tuple[int, int], FunctionRunner] = {}


def has_open_instances() -> bool:
    """Return whether `close_runners` would call a `close` method."""
    return any(runner.needs_close for runner in _runners.values())


def close_runners() -> None:
    """Close each instance that this process has constructed, the newest first. An error is only printed."""
    import traceback

    while _runners:
        try:
            _runners.popitem()[1].close()
        except Exception:
            traceback.print_exc()
