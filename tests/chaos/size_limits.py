"""Scenarios with the largest runs that the documented limits allow, on two nodes of each role."""

import asyncio
import time

from perdure.shared.protocol.limits import MAX_OPEN_TASKS
from tests.chaos import app
from tests.chaos.cluster import open_cluster
from tests.support.polling import wait_until

RUN_TIMEOUT_S = 900
# Matches the log messages that report a failover or a lost connection.
FAILOVER_PATTERN = r"went silent|have been taken over|the store is failing|lost RabbitMQ"


async def _wait_for_result(cluster, handle, expected):
    """Returns measurements that include the longest delay of other workflows meanwhile."""
    started_s, max_latency_s = time.monotonic(), 0
    result_task = asyncio.create_task(handle.result())
    async with asyncio.timeout(RUN_TIMEOUT_S):
        while not result_task.done():
            max_latency_s = max(max_latency_s, await cluster.probe_shards())
            await asyncio.wait([result_task], timeout=0.5)
    assert result_task.result() == expected
    return {
        "seconds": time.monotonic() - started_s,
        "events": (await cluster.client.reader.get_run(handle.id)).last_event_id,
        "max s for other workflows": max_latency_s,
        **cluster.count_log_matches(FAILOVER_PATTERN),
    }


async def run_open_tasks(store_url, amqp_url, random, task_count=MAX_OPEN_TASKS - 1):
    """Kills both coordinators while every task is open. The workers start only afterwards."""
    async with open_cluster(store_url, amqp_url, roles=("coordinator", "decider") * 2) as cluster:
        handle = await cluster.client.start(app.repeated_fan_out, 1, task_count)
        await _wait_for_events(cluster, handle, task_count)
        print(f"{time.strftime('%X')} {task_count:,} tasks are open", flush=True)
        await _kill_both_nodes(cluster, "coordinator")
        await cluster.add_nodes("worker", "worker")
        return await _wait_for_result(cluster, handle, task_count)


async def run_long_history(store_url, amqp_url, random, event_count=1_000_000):
    """Kills both deciders after `event_count` events, which forces a full replay."""
    # An activity adds three events. The extra rounds keep the run open until the kill.
    round_count, tasks_per_round = event_count // 3_000 + 30, 1_000
    async with open_cluster(store_url, amqp_url) as cluster:
        started_s = time.monotonic()
        handle = await cluster.client.start(app.repeated_fan_out, round_count, tasks_per_round)
        await _wait_for_events(cluster, handle, event_count)
        write_time_s = time.monotonic() - started_s
        await _kill_both_nodes(cluster, "decider")
        assert (await cluster.client.reader.get_run(handle.id)).status == "running"
        measurements = await _wait_for_result(cluster, handle, round_count * tasks_per_round)
        return {"s to write": write_time_s, **measurements}


async def run_large_decision(store_url, amqp_url, random, size_mb=200):
    async with open_cluster(store_url, amqp_url) as cluster:
        await cluster.probe_shards()
        handle = await cluster.client.start(app.large_decision, size_mb, 2**20)
        return {"MB": size_mb, **await _wait_for_result(cluster, handle, size_mb * 2**20)}


async def _wait_for_events(cluster, handle, event_count):
    await wait_until(
        lambda: cluster.client.reader.get_run(handle.id),
        f"{event_count:,} events",
        RUN_TIMEOUT_S,
        predicate=lambda run: run.last_event_id >= event_count,
    )


async def _kill_both_nodes(cluster, role):
    first_node, second_node = cluster.list_nodes(role)
    async with (
        first_node.suspend_supervision() as first,
        second_node.suspend_supervision() as second,
    ):
        first.kill()
        second.kill()
