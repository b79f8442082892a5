"""Checks that the benchmarks run and detect a wrong result. Their speed is not tested."""

import json
import subprocess
import sys

import pytest

from benchmarks.harness.load import Timing, WrongResultError
from benchmarks.harness.stream_load import measure_streams
from benchmarks.harness.workloads import WORKLOADS
from tests.support.processes import CHECKOUT


@pytest.mark.parametrize("name", WORKLOADS)
async def test_workload_raises_if_a_system_skips_a_step(name):
    async def run_workflow(shape, value, step_count):
        if isinstance(value, dict):
            return value | {"counter": value["counter"] + step_count}
        last_value = value + step_count
        return last_value if shape == "chain" else sum(range(value + 1, last_value + 1))

    async def skip_last_step(shape, value, step_count):
        return await run_workflow(shape, value, step_count - 1)

    await WORKLOADS[name].build_call(run_workflow)(7)
    with pytest.raises(WrongResultError):
        await WORKLOADS[name].build_call(skip_last_step)(7)


@pytest.mark.parametrize("indexes", [[0, 2], [0, 0], [0]])
async def test_stream_measurement_raises_if_an_item_is_lost_or_repeated(indexes):
    async def iter_values():
        for index in indexes:
            yield f"{index} 0"

    async def get_count():
        return 2

    async def start_stream(*_):
        return iter_values(), get_count

    with pytest.RaisesGroup(WrongResultError):
        await measure_streams(start_stream, 1, 0, 0)


def test_percentiles_use_the_nearest_rank():
    assert Timing.from_latencies(list(range(200, 0, -1)), 4) == Timing(200, 50, 100_000, 198_000)


def test_compare_suite_writes_markdown_json_and_svg(tmp_path):
    command = "-m benchmarks --systems perdure-embedded --workloads documents --seconds 0.01"
    outputs = ["--json", tmp_path / "report.json", "--svg", tmp_path / "chart.svg"]
    stdout = subprocess.check_output([sys.executable, *command.split(), *outputs], cwd=CHECKOUT)
    [row] = json.loads((tmp_path / "report.json").read_text())["tables"][0]["rows"]
    assert row[0] == "Perdure, embedded"
    assert row[0] in stdout.decode()
    assert row[0] in (tmp_path / "chart.svg").read_text()
