"""The items that the `streams` suite writes, and the measurement of their readers."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from benchmarks.harness.load import TIMEOUT_S, Timing, check_equal

STREAM_NAME = "tokens"
START_DELAY_S = 0.3
START_DELAY_PER_STREAM_S = 0.015  # so that every writer and reader is ready before the first item

# Starts a workflow that writes `iter_items(*arguments)`. Returns an iterator of the stream's
# values, and a function that waits for how many it wrote.
type StartStream = Callable[
    [float, float, float], Awaitable[tuple[AsyncIterator[str], Callable[[], Awaitable[int]]]]
]


async def iter_items(
    start_time_s: float, duration_s: float, interval_s: float
) -> AsyncIterator[str]:
    """Each item is its index and the time of its write. A writer that is late skips its sleep."""
    for index in itertools.count():
        await asyncio.sleep(start_time_s + index * interval_s - time.time())
        if (now_s := time.time()) > start_time_s + duration_s and index:
            return
        yield f"{index} {now_s:.6f}"


async def measure_streams(
    start_stream: StartStream, stream_count: int, interval_s: float, duration_s: float
) -> Timing:
    """Each stream has one live reader. The elapsed time ends when the last item is read."""
    start_time_s = time.time() + START_DELAY_S + START_DELAY_PER_STREAM_S * stream_count
    latencies_s: list[float] = []
    end_time_s = start_time_s

    async def read_stream(offset_s: float) -> None:
        nonlocal end_time_s
        values, get_count = await start_stream(start_time_s + offset_s, duration_s, interval_s)
        item_count = 0
        async for value in values:
            index, write_time_s = value.split()
            check_equal(int(index), item_count)
            item_count, end_time_s = item_count + 1, time.time()
            latencies_s.append(end_time_s - float(write_time_s))
        check_equal(item_count, await get_count())

    async with asyncio.timeout(duration_s + TIMEOUT_S), asyncio.TaskGroup() as group:
        for index in range(stream_count):
            group.create_task(read_stream(interval_s * index / stream_count))
    return Timing.from_latencies(latencies_s, end_time_s - start_time_s)
