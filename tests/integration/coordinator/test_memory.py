"""A coordinator's cache is bounded, and evicted workflows still make progress."""

import asyncio

from perdure.shared.protocol import keys
from perdure.shared.store import Scan
from tests.integration.coordinator import app
from tests.integration.coordinator.harness import Harness, count_queued_tasks
from tests.support.polling import wait_until

SMALL_CAPACITY = 60


async def test_a_backlog_beyond_the_cache_is_counted_and_served_by_priority_after_a_takeover():
    app.started_values.clear()
    async with Harness(app) as harness:
        first = await harness.start_coordinator(capacity=SMALL_CAPACITY)
        await harness.start_decider()
        client = await harness.open_client()
        handles = [
            await client.start(app.run_one_activity, number, number % 3) for number in range(150)
        ]
        await wait_until(
            lambda: (
                count_queued_tasks(first) == 150 and len(first._cache.entries) <= SMALL_CAPACITY / 4
            )
        )
        await harness.stop_coordinators()
        second = await harness.start_coordinator(capacity=SMALL_CAPACITY)
        await wait_until(lambda: count_queued_tasks(second) == 150)
        await harness.start_worker(slots=1)
        assert [await handle.result() for handle in handles] == list(range(150))
        assert count_queued_tasks(second) == 0
    assert sorted(app.started_values) == list(range(150))
    assert {number % 3 for number in app.started_values[:20]} == {2}
    assert {number % 3 for number in app.started_values[-20:]} == {0}


async def test_a_long_input_is_stored_only_in_history_and_survives_takeovers():
    texts = [f"{size}".ljust(size, "é") for size in (1, 250, 260, 2_000, 50_000, 300, 301)]
    async with Harness(app) as harness:
        coordinator = await harness.start_coordinator(shards=1)
        await harness.start_decider()
        handle = await (await harness.open_client()).start(app.uppercase_all, texts, id="x")
        for _ in range(2):
            await wait_until(lambda current=coordinator: count_queued_tasks(current) == len(texts))
            assert coordinator._cache.weight > 50
            await harness.stop_coordinators()
            coordinator = await harness.start_coordinator()
        [table] = await harness.store.tables([(0, "state:x")])
        assert sum(map(len, table.values())) < 3_000
        await harness.start_worker()
        assert await handle.result() == [text.upper() for text in texts]


async def test_timers_of_evicted_runs_fire_and_never_early():
    async with Harness(app) as harness:
        await harness.start_coordinator(capacity=SMALL_CAPACITY)
        await harness.start_decider()
        client = await harness.open_client()
        durations_s = [0.1 + number / 500 for number in range(100)]
        elapsed_s = await asyncio.gather(
            *(client.run(app.sleep_for, seconds) for seconds in durations_s)
        )
    assert all(actual >= expected for actual, expected in zip(elapsed_s, durations_s, strict=True))


async def test_fan_outs_larger_than_the_cache_finish():
    async with Harness(app) as harness:
        await harness.start_coordinator(capacity=SMALL_CAPACITY)
        await harness.start_decider()
        await harness.start_worker()
        client = await harness.open_client()
        sums = await asyncio.gather(*(client.run(app.fan_out, 100) for _ in range(30)))
    assert sums == [4950] * 30


async def test_a_closed_run_leaves_the_cache_and_the_work_indexes():
    async with Harness(app) as harness:
        coordinator = await harness.start_coordinator(shards=1)
        await harness.start_decider()
        await harness.start_worker()
        client = await harness.open_client()
        await client.run(app.fan_out, 20, id="x", timeout=60)
        assert not coordinator._cache.entries
        assert list((await harness.store.tables([(0, "state:x")]))[0]) == ["header"]
        assert await harness.store.scan(
            [Scan(0, keys.BUSY_INDEX, 9), Scan(0, keys.DUE_INDEX, 9)]
        ) == [
            [],
            [],
        ]
