"""Measures streams from a write to its read, beside DBOS's streams."""

import importlib.util
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from benchmarks.apps import streams as app
from benchmarks.harness.cluster import Engine, open_cluster, open_embedded, open_node
from benchmarks.harness.report import (
    Report,
    add_duration_option,
    add_selection_option,
    define_suite,
)
from benchmarks.harness.stream_load import STREAM_NAME, StartStream, measure_streams
from benchmarks.systems import SYSTEMS, create_postgres_server

MAX_STREAM_COUNT = 200
WARM_UP_S = 0.3
# The number of streams, and the interval between the writes to each.
CASES = {
    "latency": (1, 0.02),
    "one-writer": (1, 0.0),
    "paced": (MAX_STREAM_COUNT, 0.01),
    "throughput": (MAX_STREAM_COUNT, 0.0),
}


@asynccontextmanager
async def open_perdure(variant: str) -> AsyncIterator[StartStream]:
    async def start_stream(
        *arguments: float,
    ) -> tuple[AsyncIterator[str], Callable[[], Awaitable[int]]]:
        handle = await engine.client.start("stream_items", *arguments)
        return (item.value async for item in handle.read_stream(STREAM_NAME)), handle.result

    context: AbstractAsyncContextManager[Engine]
    with create_postgres_server() if variant == "postgres" else nullcontext() as postgres:
        if open_in_process := {"node": open_node, "embedded": open_embedded}.get(variant):
            context = open_in_process(app.__name__, MAX_STREAM_COUNT)
        else:
            slots = "--concurrency", MAX_STREAM_COUNT
            context = open_cluster(app.__name__, worker_arguments=slots, postgres=postgres)
        async with context as engine:
            yield start_stream


def open_system(name: str) -> AbstractAsyncContextManager[StartStream]:
    if SYSTEMS[name].module == "perdure":
        return open_perdure(SYSTEMS[name].variant)
    from benchmarks.systems import dbos_streams  # DBOS may not be installed

    return dbos_streams.open_system(SYSTEMS[name].variant)


@define_suite
@add_selection_option(
    "--systems", [name for name in SYSTEMS if name.startswith(("perdure", "dbos"))]
)
@add_selection_option("--cases", CASES)
@add_duration_option(5)
async def run_suite(
    report: Report, systems: list[str], cases: list[str], duration_s: float
) -> None:
    """Writes to one stream and to 200, at a fixed rate and without a pause."""
    columns = ("system", "case", "streams", "items read/s", "p50 ms", "p99 ms")
    table = report.add_table("Streams, from write to read", *columns)
    for name in systems:
        title = SYSTEMS[name].title
        if not all(map(importlib.util.find_spec, SYSTEMS[name].packages)):
            report.notes.append(f"Skipped {title}: it is not installed.")
            continue
        with report.capture_failure(title):
            async with open_system(name) as start_stream:
                await measure_streams(start_stream, *CASES["latency"], WARM_UP_S)
                for case in cases:
                    timing = await measure_streams(start_stream, *CASES[case], duration_s)
                    figures = timing.calls_per_s, timing.p50_ms, timing.p99_ms
                    table.add_row(title, case, CASES[case][0], *figures)
    report.notes.append("One process writes. In a node, embedded and in DBOS, it also reads.")
