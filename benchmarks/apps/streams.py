"""A workflow whose one activity writes timestamped items to a stream."""

from benchmarks.harness.stream_load import STREAM_NAME, iter_items
from perdure import activity, workflow


@activity.define
async def write_items(start_time_s: float, duration_s: float, interval_s: float) -> int:
    item_count = 0
    async for item in iter_items(start_time_s, duration_s, interval_s):
        activity.write_stream(STREAM_NAME, item)
        item_count += 1
    return item_count


@workflow.define
async def stream_items(start_time_s: float, duration_s: float, interval_s: float) -> int:
    return await write_items(start_time_s, duration_s, interval_s)
