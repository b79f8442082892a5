"""Functions with which workflow code waits for a condition."""

import asyncio
from collections.abc import Callable, Generator
from datetime import timedelta
from functools import partial
from types import CoroutineType
from typing import Any

from perdure.decider.event_loop.loop import get_task_context
from perdure.decider.replay.execution import get_current_execution
from perdure.decider.replay.timers import Timer
from perdure.shared.definitions import Duration, to_ms


async def wait_until(test: Callable[[], object], timeout: Duration | None = None) -> None:
    """Returns once `test()` is true, or raises `TimeoutError` after `timeout`."""
    if not callable(test):
        raise TypeError(f"test must be a function, such as `lambda: self.done`, got {test!r}")
    timeout_s = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(timeout_s, int | float) and timeout_s < 0:
        timeout = 0  # the deadline has already passed
    execution = get_current_execution()
    timeout_ms = None if timeout is None else to_ms("timeout", timeout)
    future, expired = execution.create_future(), timeout_ms == 0
    timer: Timer | None = None
    task = asyncio.current_task()

    def mark_expired() -> None:
        nonlocal expired
        expired = True

    def poll_test() -> bool:
        """Returns whether the wait has ended. A true test wins over a timeout in the same batch."""
        nonlocal timer
        try:
            if type(result := test()) is CoroutineType:  # which is always truthy
                result.close()
                raise TypeError("test must not be async; await an async condition in a loop")
            is_met = bool(result)
        except Exception as error:
            future.set_exception(error)
            return True
        if is_met:
            future.set_result(None)
        elif expired:
            future.set_exception(TimeoutError("the condition was not met in time"))
        elif timeout_ms and timer is None:
            timer = execution.call_later(timeout_ms / 1000, mark_expired)
            if timer.pending is not None:
                timer.pending.task = task  # a condition is polled outside any task
        return future.done()

    if execution.read_only:
        execution.reject_mutation("wait")
    condition = partial(get_task_context().run, poll_test)
    execution.conditions[condition] = None
    try:
        await future
    finally:
        execution.conditions.pop(condition, None)
        if timer is not None:
            timer.cancel()


class HandlersFinished:
    def __init__(self) -> None:
        self._handlers = get_current_execution().main.handler_tasks.handlers
        self._calling_task = asyncio.current_task()

    def __bool__(self) -> bool:
        return len(self._handlers) <= (self._calling_task in self._handlers)

    def __await__(self) -> Generator[Any]:
        return wait_until(self.__bool__).__await__()


def handlers_finished() -> HandlersFinished:
    """True if no other signal or update handler is running. Await it to wait until then."""
    return HandlersFinished()
