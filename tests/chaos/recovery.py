"""Measures recovery when one process exits, and the effect of a poison task on other tasks."""

import asyncio
import time

from perdure.shared.runtime import read_wall_clock_ms
from tests.chaos import app
from tests.chaos.cluster import ROLES, STALL_TIMEOUT_S, open_cluster
from tests.chaos.load import assert_invariants, generate_load
from tests.support.checkers import operation_log, workloads
from tests.support.checkers.operation_log import OperationType
from tests.support.managed_process import ManagedProcess
from tests.support.polling import wait_until

MAX_RECOVERY_AFTER_KILL_S = 10
MAX_RECOVERY_AFTER_STOP_S = 1


def _list_long_task_attempts():
    operations = operation_log.current.read()
    return [attempt for attempt in operations if attempt.type is OperationType.WORKER_IDENTIFIED]


async def _measure_max_latency(cluster, node, end_process):
    """Returns the seconds of the slowest probe from the start of `end_process` until after it."""
    async with node.suspend_supervision() as process:
        exit_task = asyncio.create_task(asyncio.to_thread(end_process, process))
        latencies_s = [await cluster.probe_shards()]
        while not exit_task.done():
            latencies_s.append(await cluster.probe_shards())
        latencies_s.append(await cluster.probe_shards())
    await asyncio.sleep(2)  # for the work to be rebalanced to the new process
    return max(latencies_s)


async def _measure_redispatch(cluster, id):
    """Returns the seconds from a worker's crash until its running task starts on another worker."""
    release_path = cluster.log_directory / id
    handle = await cluster.client.start(app.long_task, str(release_path), id=id)
    [first_attempt] = await wait_until(
        lambda: [attempt for attempt in _list_long_task_attempts() if attempt.workflow_id == id],
        f"an attempt of {id} to start",
        STALL_TIMEOUT_S,
    )
    [node] = [node for node in cluster.nodes if node.process.pid == first_attempt.value]
    async with node.suspend_supervision() as process:
        process.kill()
        killed_ms = read_wall_clock_ms()
        release_path.touch()
        await handle.result()
    return (_list_long_task_attempts()[-1].time_ms - killed_ms) / 1000


async def _measure_each_case(cluster, round_index):
    kill, stop = ManagedProcess.kill, ManagedProcess.stop
    times_s = {"no fault": await cluster.probe_shards()}
    for role in "coordinator", "decider":
        node = cluster.list_nodes(role)[round_index % 2]
        times_s[f"{role} killed"] = await _measure_max_latency(cluster, node, kill)
        times_s[f"{role} stopped"] = await _measure_max_latency(cluster, node, stop)
    times_s["worker killed"] = await _measure_redispatch(cluster, f"redispatch-{round_index}")
    node = cluster.list_nodes("worker")[round_index % 2]
    times_s["worker stopped"] = await _measure_max_latency(cluster, node, stop)
    print({case: round(time_s, 2) for case, time_s in times_s.items()}, flush=True)
    return times_s


async def run_recovery(store_url, amqp_url, random, round_count=3):
    async with open_cluster(store_url, amqp_url) as cluster:
        async with generate_load(cluster.client, random, minimal_count=10, mixed_count=5):
            await cluster.probe_shards()
            rounds = [await _measure_each_case(cluster, index) for index in range(round_count)]
        await assert_invariants(cluster.client)
        max_times_s = {case: max(times_s[case] for times_s in rounds) for case in rounds[0]}
        for case, time_s in max_times_s.items():
            is_kill = case.endswith("killed")
            limit_s = MAX_RECOVERY_AFTER_KILL_S if is_kill else MAX_RECOVERY_AFTER_STOP_S
            assert time_s <= limit_s, f"{case} took over {limit_s} s: {max_times_s}"
        return {f"max s, {case}": time_s for case, time_s in max_times_s.items()}


async def run_node_recovery(store_url, amqp_url, random, round_count=3):
    async with open_cluster(store_url, amqp_url, roles=("node", "node")) as cluster:
        kill_times_s, stop_times_s = [], []
        async with generate_load(cluster.client, random, minimal_count=10, mixed_count=5):
            await cluster.probe_shards()
            for index in range(round_count):
                node = cluster.nodes[index % 2]
                kill_times_s.append(await _measure_max_latency(cluster, node, ManagedProcess.kill))
                stop_times_s.append(await _measure_max_latency(cluster, node, ManagedProcess.stop))
        await assert_invariants(cluster.client)
        assert max(kill_times_s) <= MAX_RECOVERY_AFTER_KILL_S, kill_times_s
        assert max(stop_times_s) <= MAX_RECOVERY_AFTER_STOP_S, stop_times_s
        return {"max s, killed": max(kill_times_s), "max s, stopped": max(stop_times_s)}


async def run_poison_task(store_url, amqp_url, random, long_task_count=20, roles=ROLES * 2):
    """The long tasks have one attempt each, and are running whenever a worker crashes."""
    async with open_cluster(store_url, amqp_url, roles=roles) as cluster:
        client, release_path = cluster.client, cluster.log_directory / "release"
        started_s = time.monotonic()
        handles = [
            await client.start(app.long_task, str(release_path)) for _ in range(long_task_count)
        ]
        await wait_until(
            lambda: len(_list_long_task_attempts()) == long_task_count,
            "the long tasks to start",
            STALL_TIMEOUT_S,
        )
        async with asyncio.timeout(300):
            await workloads.run_poison_workload(client, "poison", random)
        elapsed_s = time.monotonic() - started_s
        release_path.touch()
        attempt_numbers = [await handle.result() for handle in handles]
        assert max(attempt_numbers) > 1, "no long task shared a worker with the poison task"
        await assert_invariants(client)
        worker_crashes = [
            crash for crash in cluster.crashes if crash.startswith(("worker", "node"))
        ]
        cluster.crashes = [crash for crash in cluster.crashes if crash not in worker_crashes]
        return {"worker crashes": len(worker_crashes), "s to fail the task": elapsed_s}
