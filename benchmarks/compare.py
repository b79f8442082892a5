"""Compares Perdure with other engines, its peers."""

import itertools
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.harness import chart
from benchmarks.harness.load import CALLER_COUNT, SUSTAINED_WARM_UP_S, Timing
from benchmarks.harness.report import (
    Report,
    add_duration_option,
    add_selection_option,
    define_suite,
)
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.systems import SYSTEMS, NotInstalledError, measure_in_subprocess

type Results = dict[str, dict[str, Timing]]  # Keyed by workload name, then by system name.

# Perdure's target speedup over a peer, in the order of `WORKLOADS`.
TARGETS: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("perdure-services", "restate-dispatched"): (6, 2, 8, 2, 4, None, 3, 3.5),
    ("perdure-services", "celery"): (None, None, None, None, None, 2, None, None),
    ("perdure-node", "restate-in-process"): (2, 1.8, None, 1.5, None, None, 1.3, 1.3),
    ("perdure-embedded", "restate-in-process"): (2.5, 2.5, 12, 2, 2, None, 1.6, 1.4),
}


def compute_speedup(workload: str, timing: Timing, baseline_timing: Timing) -> float:
    """Compares throughput for a workload with several callers, and otherwise median latency."""
    if WORKLOADS[workload].caller_count > 1:
        return timing.calls_per_s / baseline_timing.calls_per_s
    return baseline_timing.p50_ms / timing.p50_ms


def add_timing_table(report: Report, timings: dict[str, Timing], workload: str) -> None:
    perdure_systems = [system for system in timings if SYSTEMS[system].module == "perdure"]
    if len(perdure_systems) == len(timings):
        perdure_systems = []  # No peer was measured, so the speedup columns are omitted.
    speedup_columns = [f"{SYSTEMS[system].variant}: speedup" for system in perdure_systems]
    columns = ("system", "workflows/s", "p50 ms", "p99 ms", "runs", *speedup_columns)
    table = report.add_table(WORKLOADS[workload].title, *columns)
    for name, timing in timings.items():
        cells = timing.calls_per_s, timing.p50_ms, timing.p99_ms, timing.call_count
        is_peer = name not in perdure_systems
        speedups = [
            compute_speedup(workload, timings[system], timing) if is_peer else None
            for system in perdure_systems
        ]
        table.add_row(SYSTEMS[name].title, *cells, *speedups)


def add_target_table(report: Report, results: Results) -> None:
    table = report.add_table("Targets", "workload", "system", "peer", "speedup", "target", "met")
    for (system, peer), targets in TARGETS.items():
        for workload, target in zip(WORKLOADS, targets, strict=True):
            timings = results.get(workload, {})
            if target is not None and system in timings and peer in timings:
                speedup = compute_speedup(workload, timings[system], timings[peer])
                titles = WORKLOADS[workload].title, SYSTEMS[system].title, SYSTEMS[peer].title
                table.add_row(*titles, speedup, str(target), "yes" if speedup >= target else "no")


def build_panel(timings: dict[str, Timing], workload: str) -> chart.Panel:
    is_throughput = WORKLOADS[workload].caller_count > 1
    bars = [
        chart.Bar(
            SYSTEMS[name].title,
            timing.calls_per_s if is_throughput else timing.p50_ms,
            highlighted=SYSTEMS[name].module == "perdure",
        )
        for name, timing in timings.items()
    ]
    unit = "workflows/s; higher is better" if is_throughput else "median ms; lower is better"
    bars.sort(key=lambda bar: bar.value, reverse=is_throughput)
    return chart.Panel(WORKLOADS[workload].title, unit, bars)


@define_suite
@add_selection_option("--systems", SYSTEMS)
@add_selection_option("--workloads", WORKLOADS)
@add_duration_option(6)
@click.option(
    "--restate-partitions",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="On a small machine, Restate is faster with 1 partition than with its default of 24.",
)
@click.option(
    "--svg", "svg_path", type=click.Path(dir_okay=False, path_type=Path), help="Write a bar chart."
)
async def run_suite(
    report: Report,
    systems: list[str],
    workloads: list[str],
    duration_s: float,
    restate_partitions: int,
    svg_path: Path | None,
) -> None:
    """Runs the same workloads on Perdure and on other engines, one system at a time."""
    results: Results = {workload: {} for workload in workloads}
    for delay_ms, group in itertools.groupby(workloads, lambda w: WORKLOADS[w].fsync_delay_ms):
        group_workloads = list(group)
        for name in systems:
            system = SYSTEMS[name]
            if system.module == "restate":
                system = replace(system, options={"partition_count": restate_partitions})
            label = f"{system.title}, {delay_ms} ms fsync" if delay_ms else system.title
            with report.capture_failure(label):
                try:
                    measurement = measure_in_subprocess(system, group_workloads, duration_s)
                except NotInstalledError as error:
                    report.notes.append(f"{label}: SKIPPED, because {error}.")
                    continue
                if (note := f"{system.title}: {measurement.description}") not in report.notes:
                    report.notes.append(note)
                for workload, timing in measurement.timings.items():
                    results[workload][name] = timing
    results = {workload: timings for workload, timings in results.items() if timings}
    report.notes.append(
        f"Every result is checked. Each measurement covers {duration_s:g} s and at least three "
        f"runs, after a warm-up of {duration_s / 3:.2g} s, or {SUSTAINED_WARM_UP_S} s with "
        f"{CALLER_COUNT} callers. Below 100 runs, p99 is the maximum."
    )
    for workload, timings in results.items():
        add_timing_table(report, timings, workload)
    add_target_table(report, results)
    if svg_path and results:
        panels = [build_panel(timings, workload) for workload, timings in results.items()]
        svg_path.write_text(chart.render_svg(panels))
