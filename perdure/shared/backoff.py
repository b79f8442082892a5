"""Exponential backoff: the delay formula, and the one loop that retries with it."""

import asyncio
import math
from collections.abc import Awaitable, Callable


def compute_backoff(retry_index: int, initial: float, maximum: float, factor: float = 2) -> float:
    """Returns the delay before retry `retry_index`, counted from 0, in the unit of `initial`."""
    try:
        return min(initial * float(factor) ** retry_index, maximum)
    except OverflowError:
        return maximum


async def retry_with_backoff[T, E: Exception](
    operation: Callable[[], Awaitable[T]],
    retry_on: type[E] | tuple[type[E], ...],
    *,
    initial_delay_s: float,
    max_delay_s: float,
    timeout_s: float = math.inf,
    on_retry: Callable[[E], object] | None = None,
) -> T:
    """Calls `operation` until it does not raise `retry_on`, and returns its result.

    `on_retry` gets each error that is retried. The first error after `timeout_s` is raised.
    """
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + timeout_s
    retry_index = 0
    while True:
        try:
            return await operation()
        except retry_on as error:
            if loop.time() >= deadline_s:
                raise
            if on_retry is not None:
                on_retry(error)
        await asyncio.sleep(compute_backoff(retry_index, initial_delay_s, max_delay_s))
        retry_index += 1
