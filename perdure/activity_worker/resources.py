"""Opens and closes the resources of one worker process."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from perdure.shared.definitions.resources import Resource
from perdure.shared.errors import AppError, truncate_line

logger = logging.getLogger("perdure")

type ResourceValues = dict[Resource[Any], Any]
type ThreadRunner = Callable[..., Awaitable[Any]]

# Set while resources are opening, so that one can use those before it.
opened_resources: ContextVar[ResourceValues | None] = ContextVar("resources", default=None)


@asynccontextmanager
async def open_resources(
    functions: Mapping[Resource[Any], Callable[[], Any]],
) -> AsyncIterator[ResourceValues]:
    """Opens them in order, and closes them in reverse. Raises `AppError` if one fails to open."""
    values: ResourceValues = {}
    async with AsyncExitStack() as stack:
        # A synchronous generator may block, and may need to close in the thread that opened it.
        thread = ThreadPoolExecutor(1, "perdure-resources")
        stack.callback(thread.shutdown, wait=False)
        with opened_resources.set(values):
            loop, context = asyncio.get_running_loop(), copy_context()

            def run_in_thread(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
                return loop.run_in_executor(thread, lambda: context.run(function, *args))

            for resource, function in functions.items():
                try:
                    values[resource], close = await _open_resource(function, run_in_thread)
                except Exception as error:
                    reason = truncate_line(f"{type(error).__name__}: {error}")
                    raise AppError(f"resource {resource.name} failed to open: {reason}") from error
                stack.push_async_callback(_close_resource, resource, close)
        yield values


async def _open_resource(
    function: Callable[[], Any], run_in_thread: ThreadRunner
) -> tuple[Any, Callable[..., Awaitable[Any]] | None]:
    """Returns the value and its `__exit__`. A mock may also return the value, or a coroutine."""
    result, original = function(), inspect.unwrap(function)
    manager: Any = result  # if the function is already decorated as a context manager
    if inspect.isasyncgen(result):
        manager = asynccontextmanager(lambda: result)()
    elif inspect.isgenerator(result):
        manager = contextmanager(lambda: result)()
    elif not (inspect.isasyncgenfunction(original) or inspect.isgeneratorfunction(original)):
        return await result if inspect.iscoroutine(result) else result, None
    if hasattr(manager, "__aenter__"):
        return await manager.__aenter__(), manager.__aexit__
    return await run_in_thread(manager.__enter__), partial(run_in_thread, manager.__exit__)


async def _close_resource(resource: Resource[Any], close: Callable[..., Any] | None) -> None:
    """Resumes the generator without an exception, so that it needs no `finally`."""
    try:
        if close is not None:
            await close(None, None, None)
    except Exception:
        logger.exception("resource %s failed to close", resource.name)
