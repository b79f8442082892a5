"""Measures each component's CPU time per workflow, and projects it to higher rates."""

import asyncio
import math

import click

from benchmarks.apps import plain
from benchmarks.harness.cluster import open_cluster
from benchmarks.harness.load import CALLER_COUNT, SUSTAINED_WARM_UP_S, run_load
from benchmarks.harness.report import Report, add_duration_option, define_suite
from benchmarks.systems.perdure import build_call
from perdure.shared.config.settings import Settings
from tests.support.servers import RabbitServer

PYTHON_COMPONENTS = ("client", "coordinator", "decider", "worker")
COMPONENTS = (*PYTHON_COMPONENTS, "Redis", "RabbitMQ")
PROJECTED_RATES = (1_000, 3_000, 10_000, 30_000, 100_000)
UTILIZATION = 0.7
BROKER_CORE_COUNT = 16
REBALANCE_DELAY_S = 4  # The time for coordinators to distribute the shards among themselves.


def add_projections(report: Report, cpu_us: dict[str, float], bytes_per_run: float) -> None:
    """Assumes that a Python or Redis process uses one core, and a RabbitMQ node all its cores."""
    core_s = {component: cpu_us[component] / 1e6 / UTILIZATION for component in COMPONENTS}
    shard_count = Settings().shards
    max_rates = {
        **{f"one {component} process": 1 / core_s[component] for component in PYTHON_COMPONENTS},
        "one Redis node": 1 / core_s["Redis"],
        f"{shard_count} shards, one coordinator each": shard_count / core_s["coordinator"],
        f"one RabbitMQ node of {BROKER_CORE_COUNT} cores": BROKER_CORE_COUNT / core_s["RabbitMQ"],
    }
    table = report.add_table("Projection: saturation points", "component", "workflows/s")
    for label in sorted(max_rates, key=max_rates.__getitem__):
        table.add_row(label, int(float(f"{max_rates[label]:.2g}")))
    table = report.add_table(
        "Projection: required capacity",
        "workflows/s",
        *(f"{component}s" for component in PYTHON_COMPONENTS),
        "Redis nodes",
        "RabbitMQ cores",
        "Redis GB per hour retained",
    )
    for rate in PROJECTED_RATES:
        counts = (math.ceil(rate * core_s[component]) for component in COMPONENTS)
        table.add_row(rate, *counts, rate * 3600 * bytes_per_run / 1e9)
    report.notes.append(
        f"The projections are not measurements. They assume {UTILIZATION:.0%} CPU utilization, "
        "each component's highest measured cost, unchanged batch sizes, and no network or disk "
        "bottleneck. More processes make smaller batches, so the highest rates need more capacity."
    )


@define_suite
@click.option("--coordinators", type=click.IntRange(1), multiple=True, default=(1, 2, 4))
@add_duration_option(6)
async def run_suite(report: Report, coordinators: tuple[int, ...], duration_s: float) -> None:
    """Measures CPU per workflow for each role and server, and projects to 100,000 workflows/s."""
    title = f"CPU µs per workflow of five activities, {CALLER_COUNT} callers"
    table = report.add_table(title, "coordinators", "workflows/s", *COMPONENTS, "total")
    max_cpu_us, bytes_per_run = dict.fromkeys(COMPONENTS, 0.0), 0.0
    with RabbitServer() as rabbitmq:
        for coordinator_count in coordinators:
            with report.capture_failure(f"{coordinator_count} coordinator(s)"):
                async with open_cluster(
                    plain.__name__, coordinator_count=coordinator_count, rabbitmq=rabbitmq
                ) as cluster:
                    call = build_call(cluster.client, "throughput")
                    await asyncio.sleep(REBALANCE_DELAY_S if coordinator_count > 1 else 0)
                    await run_load(call, CALLER_COUNT, SUSTAINED_WARM_UP_S)
                    initial_bytes = cluster.read_redis_bytes()
                    with cluster.monitor_usage() as usage:
                        timing = await run_load(call, CALLER_COUNT, duration_s)
                    bytes_per_run = (cluster.read_redis_bytes() - initial_bytes) / timing.call_count
                cpu_us = {name: 1e6 * usage.cpu_s[name] / timing.call_count for name in COMPONENTS}
                total_us = sum(cpu_us.values())
                table.add_row(coordinator_count, timing.calls_per_s, *cpu_us.values(), total_us)
                max_cpu_us = {name: max(max_cpu_us[name], cpu_us[name]) for name in COMPONENTS}
    if table.rows and all(max_cpu_us.values()):
        add_projections(report, max_cpu_us, bytes_per_run)
