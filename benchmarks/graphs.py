"""Measures whether a task graph's run time is proportional to its size, for each shape."""

import json
import time

import click

import perdure
from benchmarks.apps import features
from benchmarks.harness.cluster import MODES, open_engine
from benchmarks.harness.load import check_equal
from benchmarks.harness.report import Report, add_selection_option, define_suite, print_progress

SIZES = (1_000, 10_000, 100_000)
TASKS_PER_LAYER = 100

type Dependencies = dict[str, list[str]]  # Maps each task id to the ids of its parents.


def build_wide_graph(size: int) -> Dependencies:
    """Returns one root task, `size - 2` parallel tasks, and one task that reads their results."""
    parallel_ids = [str(index) for index in range(size - 2)]
    return {"first": [], **{task_id: ["first"] for task_id in parallel_ids}, "last": parallel_ids}


def build_deep_graph(size: int) -> Dependencies:
    return {str(index): [str(index - 1)] if index else [] for index in range(size)}


def build_mesh_graph(size: int) -> Dependencies:
    """Returns layers in which each task depends on two tasks of the previous layer."""

    def list_parents(index: int) -> list[str]:
        previous_layer_start = index - index % TASKS_PER_LAYER - TASKS_PER_LAYER
        if previous_layer_start < 0:
            return []
        return [str(previous_layer_start + (index + shift) % TASKS_PER_LAYER) for shift in (0, 1)]

    return {str(index): list_parents(index) for index in range(size)}


SHAPES = {"wide": build_wide_graph, "deep": build_deep_graph, "mesh": build_mesh_graph}


def serialize_graph(dependencies: Dependencies) -> bytes:
    graph = perdure.Graph()
    for task_id, parent_ids in dependencies.items():
        graph.add(task_id, features.count_parents, after=parent_ids)
    return json.dumps(graph.to_json()).encode()


async def measure_graph(client: perdure.Client, dependencies: Dependencies) -> list[float]:
    """Returns the seconds taken to parse the graph, to run it, and to read every task's state."""
    graph_json = serialize_graph(dependencies)
    start_time_s = time.perf_counter()
    graph = perdure.Graph.parse(graph_json)
    load_end_s = time.perf_counter()
    handle = await client.start(graph)
    results = await handle.result()
    run_end_s = time.perf_counter()
    state = await handle.graph()
    read_end_s = time.perf_counter()
    check_equal(results, {task_id: len(parent_ids) for task_id, parent_ids in dependencies.items()})
    check_equal(state.counts, {"completed": len(dependencies)})
    return [load_end_s - start_time_s, run_end_s - load_end_s, read_end_s - run_end_s]


@define_suite
@add_selection_option("--modes", MODES)
@add_selection_option("--shapes", SHAPES)
@click.option("--size", "sizes", type=click.IntRange(3), multiple=True, default=SIZES)
async def run_suite(report: Report, modes: list[str], shapes: list[str], sizes: list[int]) -> None:
    """Runs graphs of 1,000, 10,000 and 100,000 no-op tasks, each on a new engine."""
    for mode in modes:
        columns = ("shape", "tasks", "load s", "run s", "read s", "µs per task")
        table = report.add_table(f"Task graphs, {mode}", *columns)
        for shape in shapes:
            for size in sizes:
                with report.capture_failure(f"{mode}, {shape}, {size:,} tasks"):
                    async with open_engine(mode, features.__name__) as engine:
                        client, build_graph = engine.client, SHAPES[shape]
                        await measure_graph(client, build_graph(20))  # Warm-up.
                        load_s, run_s, read_s = await measure_graph(client, build_graph(size))
                    table.add_row(shape, size, load_s, run_s, read_s, 1e6 * run_s / size)
                    print_progress(table.to_markdown())
