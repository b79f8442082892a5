"""DBOS's streams: a step writes each item in its own transaction, in the reader's process."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext

from dbos import DBOS

from benchmarks.harness.stream_load import STREAM_NAME, StartStream, iter_items
from benchmarks.systems import create_postgres_server

COALESCE_S = 0.001  # the minimum; the default delays each notification by up to 10 ms
SQLITE_POLL_INTERVAL_S = 0.01  # SQLite has no notifications, and the default is 1 s


@DBOS.step()
async def write_items(start_time_s: float, duration_s: float, interval_s: float) -> int:
    item_count = 0
    async for item in iter_items(start_time_s, duration_s, interval_s):
        await DBOS.write_stream_async(STREAM_NAME, item)
        item_count += 1
    return item_count


@DBOS.workflow()
async def stream_items(start_time_s: float, duration_s: float, interval_s: float) -> int:
    item_count = await write_items(start_time_s, duration_s, interval_s)
    await DBOS.close_stream_async(STREAM_NAME)
    return item_count


@asynccontextmanager
async def open_system(variant: str) -> AsyncIterator[StartStream]:
    async def start_stream(
        *arguments: float,
    ) -> tuple[AsyncIterator[str], Callable[[], Awaitable[int]]]:
        handle = await DBOS.start_workflow_async(stream_items, *arguments)
        return DBOS.read_stream_async(handle.workflow_id, STREAM_NAME), handle.get_result

    with (
        create_postgres_server() if variant == "postgres" else nullcontext() as postgres,
        tempfile.TemporaryDirectory(prefix="perdure-bench-") as directory,
    ):
        url = postgres.url if postgres else f"sqlite:///{directory}/dbos.sqlite"
        config: dict[str, object] = {
            "name": "bench",
            "system_database_url": url,
            "log_level": "WARNING",
        }
        if postgres is None:
            config |= {"notification_listener_polling_interval_sec": SQLITE_POLL_INTERVAL_S}
        DBOS(config=config | {"notification_coalesce_sec": COALESCE_S})
        DBOS.launch()
        try:
            yield start_stream
        finally:
            await asyncio.to_thread(DBOS.destroy)
