"""Closed-loop load: each caller makes its next call when its previous call has returned."""

import asyncio
import itertools
import math
import reprlib
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

# Performs one operation and checks its result. The argument is a unique sequence number.
type Call = Callable[[int], Awaitable[object]]

CALLER_COUNT = 200
TIMEOUT_S = 300
# Longer than the delay of any background work on a run, such as Perdure's packing of its history.
SUSTAINED_WARM_UP_S = 12
_sequence_numbers = itertools.count()


class WrongResultError(Exception):
    pass


def check_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResultError(f"got {reprlib.repr(actual)}, expected {reprlib.repr(expected)}")


@dataclass(frozen=True)
class Timing:
    call_count: int
    calls_per_s: float
    p50_ms: float
    p99_ms: float  # With fewer than 100 calls, this is the maximum.

    @classmethod
    def from_latencies(cls, latencies_s: list[float], elapsed_s: float) -> Self:
        sorted_s, count = sorted(latencies_s), len(latencies_s)
        p50, p99 = (1000 * sorted_s[math.ceil(quantile * count) - 1] for quantile in (0.5, 0.99))
        return cls(count, count / elapsed_s, p50, p99)


class BlockingCall:
    """A call that blocks and never suspends, so each of its callers is a thread."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __call__(self, sequence_number: int) -> Awaitable[object]:
        return self._call(sequence_number)


async def run_calls(call: Call, caller_count: int, sequence_numbers: Iterator[int]) -> Timing:
    """Makes one call per sequence number. The elapsed time ends when the last call returns."""
    latencies_s: list[float] = []

    async def run_caller() -> None:
        for sequence_number in sequence_numbers:
            call_start_s = time.perf_counter()
            await call(sequence_number)
            latencies_s.append(time.perf_counter() - call_start_s)

    def run_blocking_caller() -> None:
        with suppress(StopIteration):
            run_caller().send(None)
            raise TypeError("a BlockingCall must not suspend")

    start_time_s = time.perf_counter()
    if isinstance(call, BlockingCall):
        with ThreadPoolExecutor(caller_count) as executor:
            futures = [executor.submit(run_blocking_caller) for _ in range(caller_count)]
            await asyncio.gather(*map(asyncio.wrap_future, futures))
    else:
        async with asyncio.TaskGroup() as group:
            for _ in range(caller_count):
                group.create_task(run_caller())
    return Timing.from_latencies(latencies_s, time.perf_counter() - start_time_s)


async def run_load(call: Call, caller_count: int, duration_s: float, min_calls: int = 1) -> Timing:
    """Starts calls until `duration_s` has elapsed and at least `min_calls` have started."""

    # Unlike a generator, these iterators can be shared by threads.
    deadline_s = time.perf_counter() + duration_s
    sequence_numbers = itertools.chain(
        itertools.islice(_sequence_numbers, min_calls),
        itertools.takewhile(lambda _: time.perf_counter() < deadline_s, _sequence_numbers),
    )
    async with asyncio.timeout(duration_s + TIMEOUT_S):
        return await run_calls(call, caller_count, sequence_numbers)


async def measure_load(
    call: Call, caller_count: int, duration_s: float, warm_up_s: float = 0
) -> Timing:
    """Warms up, by default for a third of `duration_s`, then measures at least three calls."""
    await run_load(call, caller_count, warm_up_s or duration_s / 3)
    return await run_load(call, caller_count, duration_s, min_calls=3)


async def measure_duration_s(operation: Awaitable[object]) -> float:
    start_time_s = time.perf_counter()
    await operation
    return time.perf_counter() - start_time_s
