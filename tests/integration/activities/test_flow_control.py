"""Priority, concurrency, limits and fairness, with two coordinators on the real servers."""

import asyncio
import time
from collections import Counter

import pytest

from perdure import activity
from tests.integration.activities.support import fan_out, wait_for_activity
from tests.support.polling import wait_until


class RecordingActivity:
    """An activity that records its starts. A label that begins with "hold" awaits `release`."""

    def __init__(self, duration_s=0, **options):
        self.started = []
        self.start_times_s = []
        self.running = Counter()
        self.peak = Counter()
        self.release = asyncio.Event()

        @activity.define(**options)
        async def record(label: str) -> str:
            self.started.append(label)
            self.start_times_s.append(time.time())
            self.running[label] += 1
            self.peak[label] = max(self.peak[label], self.running[label])
            try:
                if label.startswith("hold"):
                    await self.release.wait()
                elif duration_s:
                    await asyncio.sleep(duration_s)
            finally:
                self.running[label] -= 1
            return label

        self.app = [record, fan_out]


def start_fan_out(client, labels, id=None, **options):
    return client.start(fan_out, "record", labels, options, id=id)


async def get_results(handles):
    return [await handle.result() for handle in handles]


async def wait_for_backlog(client, count):
    async def has_count():
        queues = [queue for queue in await client.queues() if queue.kind == "activity"]
        return sum(queue.waiting for queue in queues) == count

    await wait_until(has_count)


@pytest.mark.parametrize("coordinators", [1, 2])
@pytest.mark.parametrize("warm", [False, True])
async def test_tasks_behind_one_busy_slot_start_in_priority_order(cluster, coordinators, warm):
    recorder = RecordingActivity()
    # With a shorter heartbeat interval, one slow commit would expire a peer's priority hint.
    async with cluster(
        recorder.app, slots=[1], coordinators=coordinators, heartbeat_interval_s=1
    ) as client:
        if warm:
            await get_results([await start_fan_out(client, ["instant"] * 50) for _ in range(8)])
        await start_fan_out(client, ["hold"])
        await wait_until(lambda: "hold" in recorder.started)
        priorities = [2, -4, 9, 0, 5, 7, 1, 3]
        handles = [
            await start_fan_out(client, [str(priority)], f"run-{priority}", priority=priority)
            for priority in priorities
        ]
        await wait_for_backlog(client, len(priorities))
        for handle in handles:  # A priority hint covers only committed tasks.
            await wait_for_activity(handle, state="queued")
        await wait_for_backlog(client, len(priorities))
        recorder.release.set()
        await get_results(handles)
    assert list(map(int, recorder.started[-8:])) == sorted(priorities, reverse=True)


async def test_a_types_concurrency_is_the_sum_over_workers(cluster):
    recorder = RecordingActivity(concurrency=2)
    async with cluster(recorder.app) as client:
        handles = [await start_fan_out(client, ["hold"] * 2) for _ in range(8)]
        await wait_until(lambda: recorder.running["hold"] == 4)
        await wait_for_backlog(client, 12)
        assert [worker.running_count for worker in client.test_workers] == [2, 2]
        recorder.release.set()
        await get_results(handles)
    assert recorder.peak["hold"] == 4


async def test_slow_tasks_after_instant_ones_fill_every_worker(cluster):
    recorder = RecordingActivity()
    async with cluster(recorder.app) as client:
        await get_results([await start_fan_out(client, ["instant"] * 250) for _ in range(8)])
        handle = await start_fan_out(client, ["hold"] * 100)
        await wait_until(lambda: recorder.running["hold"] == 20)
        await wait_for_backlog(client, 80)
        recorder.release.set()
        await handle.result()
    assert recorder.started.count("hold") == 100


async def test_a_limit_applies_across_runs_and_workers_and_blocks_no_other_key(cluster):
    recorder = RecordingActivity(duration_s=0.005)
    async with cluster(recorder.app) as client:
        blocked = [
            await start_fan_out(client, ["hold"] * 10, limit={"key": "a", "concurrency": 3})
            for _ in range(6)
        ]
        await wait_until(lambda: recorder.running["hold"] == 3)
        other = {"key": "b", "concurrency": 2}
        await get_results([await start_fan_out(client, ["b"] * 5, limit=other) for _ in range(6)])
        await get_results([await start_fan_out(client, ["free"])])
        recorder.release.set()
        await get_results(blocked)
    assert recorder.peak["hold"] == 3 and recorder.peak["b"] <= 2


async def test_no_period_has_more_starts_than_the_rate(cluster):
    recorder = RecordingActivity()
    async with cluster(recorder.app) as client:
        limit = {"key": "api", "rate": 4, "per": 0.15}
        await get_results([await start_fan_out(client, ["x"] * 4, limit=limit) for _ in range(4)])
    assert len(recorder.start_times_s) == 16
    assert all(
        later - earlier >= 0.149
        for earlier, later in zip(recorder.start_times_s, recorder.start_times_s[4:], strict=False)
    )


async def test_a_limit_admits_by_priority(embedded_engine):
    recorder, limit = RecordingActivity(), {"key": "one", "concurrency": 1}
    async with embedded_engine(recorder.app) as client:
        await start_fan_out(client, ["hold"], limit=limit)
        await wait_until(lambda: recorder.started)
        handles = [
            await start_fan_out(client, [str(priority)], priority=priority, limit=limit)
            for priority in [1, 3, 2]
        ]
        for handle in handles:
            await wait_for_activity(handle, state="limited")
        recorder.release.set()
        await get_results(handles)
    assert recorder.started == ["hold", "3", "2", "1"]


async def test_a_large_run_does_not_starve_a_small_one(cluster):
    recorder = RecordingActivity(duration_s=0.02)
    async with cluster(recorder.app, slots=[2, 2]) as client:
        await start_fan_out(client, ["large"] * 5_000, "large")
        await wait_until(lambda: recorder.started)
        await get_results(
            [await start_fan_out(client, ["small"] * 3, f"small-{index}") for index in range(6)]
        )
        assert recorder.started.count("large") < 1_000


async def test_at_most_once_tasks_each_run_exactly_once(cluster):
    recorder, labels = RecordingActivity(idempotent=False), [str(index) for index in range(200)]
    async with cluster(recorder.app, slots=[3, 3]) as client:
        await get_results([await start_fan_out(client, labels[index::10]) for index in range(10)])
    assert sorted(recorder.started) == sorted(labels)


async def test_a_delay_survives_a_restart_and_never_ends_early(embedded_engine):
    recorder, start_time_s = RecordingActivity(), time.time()
    async with embedded_engine(recorder.app) as client:
        await wait_for_activity(
            await start_fan_out(client, ["late"], "delayed", delay=1), state="delayed"
        )
    async with embedded_engine(recorder.app) as client:
        assert await client.handle("delayed").result() == ["late"]
    assert len(recorder.start_times_s) == 1 and recorder.start_times_s[0] >= start_time_s + 1


async def test_a_task_goes_only_to_its_queue_and_version(embedded_engine):
    @activity.define(name="record", version="2")
    async def record_v2(label: str) -> str:
        return f"{label} by 2 on {activity.info().queue}"

    async with embedded_engine(
        RecordingActivity().app, record_v2, queues=["default", "gpu"]
    ) as client:
        assert await get_results(
            [await start_fan_out(client, ["a"], queue="gpu", version="2")]
        ) == [["a by 2 on gpu"]]
        unserved = await start_fan_out(client, ["b"], queue="elsewhere")
        await wait_for_activity(unserved, state="queued", served=False)
