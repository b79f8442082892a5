"""The four timeouts."""

import asyncio
import time

import pytest

from perdure import Retry, activity
from tests.integration.activities.support import FAST_RETRY, build_caller
from tests.integration.worker import subprocess_activities
from tests.integration.worker.support import has_exited
from tests.support.polling import wait_until


async def run_until_timeout(client, caller):
    handle = await client.start(caller)
    assert (await handle.result())["type"] == "TimeoutError"
    [event] = [event for event in await handle.history() if event.type == "ActivityTaskTimedOut"]
    return event


@pytest.mark.parametrize(
    ("option", "timeout_type"), [("timeout", "START_TO_CLOSE"), ("heartbeat_timeout", "HEARTBEAT")]
)
async def test_an_attempt_that_times_out_is_cancelled_and_retried(engine, option, timeout_type):
    started, cancelled = [], []

    @activity.define(retry=FAST_RETRY, **{option: 0.1})
    async def hang() -> None:
        started.append(activity.info().attempt)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(activity.info().attempt)

    async with engine(hang, caller := build_caller(hang)) as client:
        assert (await run_until_timeout(client, caller)).timeout_type == timeout_type
        await wait_until(lambda: len(cancelled) == 3)
    assert started == cancelled == [1, 2, 3]


async def test_the_late_result_of_a_timed_out_thread_is_ignored(embedded_engine):
    returned = []

    @activity.define(timeout=0.3, retry=Retry(initial=0.01))
    def slow_once() -> int:
        attempt = activity.info().attempt
        while not (activity.cancelled() if attempt == 1 else returned):
            time.sleep(0.005)
        returned.append(attempt)
        return attempt

    async with embedded_engine(slow_once, caller := build_caller(slow_once)) as client:
        assert await client.run(caller) > 1
    assert returned[0] == 1


async def test_the_total_timeout_ends_unlimited_retries(embedded_engine):
    @activity.define(total_timeout=0.3, retry=Retry(attempts=None, initial=0.01))
    async def always_fail() -> None:
        raise ConnectionError

    async with embedded_engine(always_fail, caller := build_caller(always_fail)) as client:
        assert (await run_until_timeout(client, caller)).timeout_type == "SCHEDULE_TO_CLOSE"


async def test_the_queue_timeout_ends_a_wait_for_a_worker(embedded_engine):
    caller = build_caller(activity.named("unregistered", queue_timeout=0.1))
    async with embedded_engine(caller) as client:
        assert (await run_until_timeout(client, caller)).timeout_type == "SCHEDULE_TO_START"


async def test_heartbeats_and_a_start_prevent_their_timeouts(embedded_engine):
    @activity.define(heartbeat_timeout=1, queue_timeout=1, retry=Retry(attempts=1))
    def heartbeat_regularly() -> str:
        for _ in range(30):
            activity.heartbeat()
            time.sleep(0.05)
        return "done"

    async with embedded_engine(
        heartbeat_regularly, caller := build_caller(heartbeat_regularly)
    ) as client:
        assert await client.run(caller) == "done"


async def test_an_activity_that_also_blocks_its_coordinator_gets_no_heartbeat_timeout(engine):
    @activity.define(heartbeat_timeout=0.5, retry=Retry(attempts=1))
    async def block_the_loop() -> str:
        await asyncio.sleep(0.05)
        for _ in range(16):
            activity.heartbeat()
            time.sleep(0.05)
        await asyncio.sleep(0.05)
        return "done"

    async with engine(block_the_loop, caller := build_caller(block_the_loop)) as client:
        assert await client.run(caller) == "done"


async def test_a_timeout_kills_a_subprocess_that_holds_the_gil(embedded_engine):
    caller = build_caller(
        subprocess_activities.hang.with_options(timeout=1, retry=Retry(attempts=1))
    )
    async with embedded_engine(subprocess_activities, caller) as client:
        event = await run_until_timeout(client, caller)
        for pid in event.details.strip("[]").split(","):
            await wait_until(lambda pid=pid: has_exited(int(pid)))
