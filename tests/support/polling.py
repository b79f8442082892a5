"""Polls a condition. Tests and benchmarks use this instead of a loop of their own."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

POLL_INTERVAL_S = 0.01


async def wait_until(
    probe: Callable[[], Any],
    description: str = "the condition",
    timeout_s: float = 60,
    *,
    predicate: Callable[[Any], object] = bool,
) -> Any:
    """Calls `probe`, which may be async, until its value satisfies `predicate`. Returns the value.

    Raises `TimeoutError`, with the last value, after `timeout_s`.
    """
    value = None
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            while True:
                result = probe()
                value = await result if inspect.isawaitable(result) else result
                if predicate(value):
                    return value
                await asyncio.sleep(POLL_INTERVAL_S)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise _build_timeout_error(description, timeout_s, value) from None


def wait_until_sync(
    probe: Callable[[], Any], description: str = "the condition", timeout_s: float = 60
) -> Any:
    """The blocking form of `wait_until`, for code that has no event loop."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := probe()):
        if time.monotonic() > deadline_s:
            raise _build_timeout_error(description, timeout_s, value)
        time.sleep(POLL_INTERVAL_S)
    return value


def _build_timeout_error(description: str, timeout_s: float, last_value: object) -> TimeoutError:
    return TimeoutError(f"waited {timeout_s:g} s for {description}; last value: {last_value!r}")
