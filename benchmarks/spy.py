"""Profiles each of Perdure's processes under load, with py-spy."""

import asyncio
import math
import sys
from collections import Counter
from pathlib import Path

import click

from benchmarks.apps import features, plain
from benchmarks.harness.cluster import MODES, open_engine
from benchmarks.harness.load import run_load
from benchmarks.harness.report import Report, add_duration_option, define_suite
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.systems.perdure import build_call
from benchmarks.wide import FEATURES, Case

SERVERS = ("Redis", "RabbitMQ")
PLAIN_WORKLOADS = [name for name, workload in WORKLOADS.items() if not workload.fsync_delay_ms]


async def record_profile(pid: int, duration_s: int, path: Path) -> None:
    options = f"--pid {pid} --duration {duration_s} --format raw --function --nonblocking"
    profiler = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("py-spy"),
        *("record", *options.split(), "--output", str(path)),
        stdout=asyncio.subprocess.DEVNULL,
    )
    if exit_status := await profiler.wait():
        raise ChildProcessError(
            f"py-spy exited with status {exit_status} for pid {pid}; attaching usually needs root"
        )


def add_profile_table(report: Report, title: str, path: Path, row_count: int) -> None:
    self_samples: Counter[str] = Counter()
    cumulative_samples: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        stack, _, sample_count = line.rpartition(" ")
        frames = stack.split(";")
        self_samples[frames[-1]] += int(sample_count)
        cumulative_samples.update(dict.fromkeys(frames, int(sample_count)))
    total = self_samples.total()
    table = report.add_table(f"{title}; {total:,} samples", "function", "self %", "cumulative %")
    for frame, count in self_samples.most_common(row_count):
        table.add_row(f"`{frame}`", 100 * count / total, 100 * cumulative_samples[frame] / total)


@define_suite
@click.option("--mode", type=click.Choice([*MODES, "node"]), default="services", show_default=True)
@click.option("--workload", type=click.Choice([*PLAIN_WORKLOADS, *FEATURES]), default="throughput")
@click.option("--top", "row_count", default=20, show_default=True, help="Functions per process.")
@click.option(
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/spy",
)
@add_duration_option(10)
async def run_suite(
    report: Report,
    mode: str,
    workload: str,
    row_count: int,
    output_directory: Path,
    duration_s: float,
) -> None:
    """Profiles each of Perdure's processes under load."""
    output_directory.mkdir(parents=True, exist_ok=True)
    async with open_engine(mode, (features if workload in FEATURES else plain).__name__) as engine:
        if workload in FEATURES:
            case = FEATURES[workload](engine.client)
        else:
            case = Case(build_call(engine.client, workload), WORKLOADS[workload].caller_count)
        await run_load(case.call, case.caller_count, 1)
        pids = {role: pids[0] for role, pids in engine.get_pids().items() if role not in SERVERS}
        paths = {role: output_directory / f"{role}.folded" for role in pids}
        duration_s = math.ceil(duration_s)  # py-spy accepts only whole seconds.
        with engine.monitor_usage() as usage:
            async with asyncio.TaskGroup() as group:
                for role, pid in pids.items():
                    group.create_task(record_profile(pid, duration_s, paths[role]))
                timing = await run_load(case.call, case.caller_count, duration_s)
    for role, path in paths.items():
        cpu_us = 1e6 * usage.cpu_s[role] / timing.call_count
        add_profile_table(report, f"{role}: {cpu_us:,.0f} µs of CPU per workflow", path, row_count)
    report.notes.append(f"{timing.calls_per_s:,.1f} workflows/s while profiled.")
    report.notes.append(f"Folded stacks for a flame graph viewer are in {output_directory}.")
