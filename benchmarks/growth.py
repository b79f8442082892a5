"""Measures how time and memory grow with the size of a workload, on the services."""

import asyncio
import statistics
import time
import timeit
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import click

from benchmarks.apps import large
from benchmarks.apps.large import FAN_OUT_SIZE, WINDOW_STEP_COUNT, LongChain
from benchmarks.harness import load
from benchmarks.harness.cluster import Cluster, open_cluster, wait_for_status
from benchmarks.harness.load import CALLER_COUNT, check_equal, measure_duration_s
from benchmarks.harness.report import (
    Cell,
    Report,
    add_selection_option,
    define_suite,
    print_progress,
)
from benchmarks.systems.perdure import build_call
from tests.support.servers import RabbitServer

EVENTS_PER_STEP = 6
YEAR_S = 365 * 24 * 3600
IDLE_DURATION_S = 3
WARM_UP_RUN_COUNT = 20
ROLES = ("coordinator", "decider", "worker", "Redis", "RabbitMQ")

# The number of runs that a case started, and its measurements by column name.
type CaseResult = tuple[int, dict[str, Cell]]


async def measure_history(cluster: Cluster, event_count: int) -> CaseResult:
    step_count = max(event_count // EVENTS_PER_STEP, 2 * WINDOW_STEP_COUNT)
    handle = await cluster.client.start(LongChain, step_count)
    timestamps = await handle.update(LongChain.wait_for_timestamps)
    start_s, first_window_end_s, last_window_start_s, end_s = timestamps
    await cluster.restart_role("decider")  # With an empty cache, the query needs a full replay.
    await build_call(cluster.client)(0)

    async def query_step_count() -> None:
        check_equal(await handle.query(LongChain.get_step_count), step_count)

    replay_s = await measure_duration_s(query_step_count())
    return 1, {
        "events written": (await handle.describe()).event_count,
        "initial ms per step": 1000 * (first_window_end_s - start_s) / WINDOW_STEP_COUNT,
        "final ms per step": 1000 * (end_s - last_window_start_s) / WINDOW_STEP_COUNT,
        "live s": end_s - start_s,
        "full replay s": replay_s,
        "replay / live (at most 0.1)": replay_s / (end_s - start_s),
    }


async def measure_conversation(cluster: Cluster, turn_count: int) -> CaseResult:
    window = large.WINDOW_TURN_COUNT
    turn_count = max(turn_count, 2 * window)
    messages, timestamps = await cluster.client.run(large.conversation, turn_count)
    check_equal(messages, [large.build_message(turn) for turn in range(turn_count)])
    encode_input = partial(large.reply.signature.encode_arguments, [messages])
    return 1, {
        "final input KB": len(encode_input()) / 1000,
        "initial ms per turn": 1000 * (timestamps[window] - timestamps[0]) / window,
        "final ms per turn": 1000 * (timestamps[-1] - timestamps[-1 - window]) / window,
        "ms to encode the final input": 1000 * min(timeit.repeat(encode_input, number=1)),
    }


async def measure_tree(cluster: Cluster, activity_count: int) -> CaseResult:
    child_count = max(1, activity_count // FAN_OUT_SIZE)
    task_count = child_count * FAN_OUT_SIZE
    baseline = await load.run_load(build_call(cluster.client, "fan-out"), 1, 0, min_calls=5)

    async def run_tree() -> None:
        expected = task_count * (task_count + 1) // 2
        check_equal(await cluster.client.run(large.tree, child_count), expected)

    per_task_us = 1e6 * await measure_duration_s(run_tree()) / task_count
    baseline_per_task_us = 1000 * baseline.p50_ms / FAN_OUT_SIZE
    return baseline.call_count + child_count + 1, {
        "µs per task": per_task_us,
        "in a single fan-out": baseline_per_task_us,
        "ratio (at most 2)": per_task_us / baseline_per_task_us,
    }


async def start_sleepers(cluster: Cluster, id_prefix: str, count: int, deadline_s: float) -> None:
    """Starts `count` workflows that sleep until `deadline_s`, and waits until each has a timer."""
    client = cluster.client

    async def start_sleeper(index: int) -> None:
        await client.start(large.sleeper, deadline_s, id=f"{id_prefix}-{index:012}")

    async def are_queues_empty() -> bool:
        return not any(queue.waiting or queue.running for queue in await client.queues())

    await load.run_calls(start_sleeper, CALLER_COUNT, iter(range(count)))
    await wait_for_status(are_queues_empty, "the first decision task of every run to complete")
    if (overrun_s := time.time() - deadline_s) > 0:
        raise TimeoutError(f"starting {count} timers ended {overrun_s:.1f} s after their deadline")
    for index in (0, count - 1):
        check_equal(len((await client.handle(f"{id_prefix}-{index:012}").describe()).timers), 1)


async def measure_sleepers(cluster: Cluster, count: int) -> CaseResult:
    client, deadline_s = cluster.client, time.time() + YEAR_S
    start_duration_s = await measure_duration_s(
        start_sleepers(cluster, "sleeper", count, deadline_s)
    )
    await asyncio.sleep(IDLE_DURATION_S)
    with cluster.monitor_usage() as usage:
        await asyncio.sleep(IDLE_DURATION_S)

    async def list_runs(_sequence_number: int) -> None:
        runs = [run async for run in client.list(limit=100)]
        check_equal(len(runs), min(WARM_UP_RUN_COUNT + count, 100))

    async def run_failover() -> None:
        cluster.roles["coordinator"].pop().kill()
        cluster.start_role("coordinator")
        # 100 new runs are enough to use every shard.
        await asyncio.gather(*(client.run(large.chain, 0, 0) for _ in range(100)))

    return count, {
        "starts/s": count / start_duration_s,
        "idle, % of a core": 100 * sum(usage.cpu_s[role] for role in ROLES) / IDLE_DURATION_S,
        "page of `list` ms": (await load.measure_load(list_runs, 1, 0.5)).p50_ms,
        "failover after SIGKILL s": await measure_duration_s(run_failover()),
    }


async def measure_timers(cluster: Cluster, count: int) -> CaseResult:
    """Fires `count` timers, one per workflow, at the same deadline.

    Every timer must be started before the deadline, which is estimated from a sample of starts.
    """
    client, sample_count = cluster.client, min(count, 2000)
    sample_duration_s = await measure_duration_s(
        start_sleepers(cluster, "sample", sample_count, time.time() + YEAR_S)
    )
    deadline_s = round(time.time() + 2 + 1.5 * sample_duration_s * count / sample_count)
    await start_sleepers(cluster, "timer", count, deadline_s)
    await asyncio.sleep(deadline_s - time.time())
    delays_s: list[float] = []

    async def collect_delay(index: int) -> None:
        delays_s.append(await client.handle(f"timer-{index:012}").result())

    collector = asyncio.create_task(load.run_calls(collect_delay, CALLER_COUNT, iter(range(count))))
    other_count, other_cells = await measure_other_runs(cluster, collector)
    check_equal([delay_s for delay_s in delays_s if delay_s < -1e-6], [])  # None fired early.
    cells = {"fired": len(delays_s), "max delay s": max(delays_s), **other_cells}
    return sample_count + count + other_count, cells


async def measure_decision(cluster: Cluster, size_mb: int) -> CaseResult:
    task = asyncio.create_task(cluster.client.run(large.large_decision, size_mb))
    other_count, other_cells = await measure_other_runs(cluster, task)
    check_equal(task.result(), size_mb)
    return 1 + other_count, other_cells


async def measure_other_runs(cluster: Cluster, task: asyncio.Task[object]) -> CaseResult:
    """Runs one plain workflow after another until `task` is done."""
    latencies_s = []
    while not task.done():
        latencies_s.append(await measure_duration_s(build_call(cluster.client)(0)))
    await task
    return len(latencies_s), {
        "other runs": len(latencies_s),
        "their p50 ms": 1000 * statistics.median(latencies_s),
        "their max ms": 1000 * max(latencies_s),
    }


async def measure_steady_load(cluster: Cluster, duration_s: int) -> CaseResult:
    """Redis retains every run, so it is excluded. Other memory is constant once caches are full."""
    timings, memory_mb = [], []
    for _ in range(10):
        with cluster.monitor_usage() as usage:
            call = build_call(cluster.client)
            timings.append(await load.run_load(call, CALLER_COUNT, duration_s / 10))
        memory_mb.append(usage.latest_mb)
    halfway_mb, final_mb = memory_mb[4], memory_mb[9]
    growth_mb = {role: final_mb[role] - halfway_mb[role] for role in final_mb if role != "Redis"}
    return sum(timing.call_count for timing in timings), {
        "initial workflows/s": timings[0].calls_per_s,
        "final workflows/s": timings[9].calls_per_s,
        **{f"{role} +MB": round(megabytes) for role, megabytes in growth_mb.items()},
    }


@dataclass(frozen=True)
class Case:
    title: str
    unit: str
    default_size: int
    full_size: int
    measure: Callable[[Cluster, int], Awaitable[CaseResult]]
    baseline_size: int | None = None


CASES = {
    "history": Case("One long history", "events", 12_000, 100_000, measure_history),
    "conversation": Case("One conversation", "turns", 200, 800, measure_conversation),
    "tree": Case(
        f"Children of {FAN_OUT_SIZE:,} activities", "activities", 50_000, 1_000_000, measure_tree
    ),
    "sleepers": Case(
        "Sleeping workflows", "workflows", 10_000, 1_000_000, measure_sleepers, baseline_size=1000
    ),
    "timers": Case("Timers with one deadline", "timers", 10_000, 100_000, measure_timers),
    "decision": Case("One large decision", "MB", 50, 200, measure_decision),
    "steady": Case(
        "Steady load, and memory growth in its second half", "seconds", 20, 600, measure_steady_load
    ),
}


@define_suite
@add_selection_option("--cases", CASES)
@click.option(
    "--full",
    is_flag=True,
    help="Run up to " + ", ".join(f"{case.full_size:,} {case.unit}" for case in CASES.values()),
)
@click.option("--size", type=click.IntRange(10), help="The largest size. Requires a single case.")
async def run_suite(report: Report, cases: list[str], full: bool, size: int | None) -> None:
    """Measures time and memory at a size and a tenth of it, each on a new cluster and Redis."""
    if size and len(cases) > 1:
        raise click.UsageError(f"--size requires one case in --cases, got {', '.join(cases)}")
    tables = {name: report.add_table(CASES[name].title) for name in cases}
    columns = ("case", "s", *(f"{role} MB" for role in ROLES), "Redis bytes per run")
    resource_table = report.add_table("Time and peak memory", *columns)
    with RabbitServer() as rabbitmq:
        for name, table in tables.items():
            case = CASES[name]
            max_size = size or (case.full_size if full else case.default_size)
            baseline_size = min(case.baseline_size or max_size, max_size)
            for case_size in sorted({max_size, max_size // 10, baseline_size}):
                label = f"{name}, {case_size:,} {case.unit}"
                with report.capture_failure(label):
                    async with open_cluster(large.__name__, rabbitmq=rabbitmq) as cluster:
                        call = build_call(cluster.client)
                        await load.run_load(call, 1, 0, min_calls=WARM_UP_RUN_COUNT)
                        initial_bytes = cluster.read_redis_bytes()
                        start_time_s = time.perf_counter()
                        with cluster.monitor_usage() as usage:
                            run_count, measurements = await case.measure(cluster, case_size)
                        resource_table.add_row(
                            label,
                            time.perf_counter() - start_time_s,
                            *(usage.peak_mb[role] for role in ROLES),
                            (cluster.read_redis_bytes() - initial_bytes) // run_count,
                        )
                    table.columns = (case.unit, *measurements)
                    table.add_row(case_size, *measurements.values())
                    print_progress(table.to_markdown())
