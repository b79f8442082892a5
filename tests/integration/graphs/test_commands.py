import asyncio
import json

import perdure
from tests.integration.cli.conftest import invoke as invoke
from tests.support.processes import CHECKOUT

EXAMPLE_DIRECTORY = CHECKOUT / "examples/graph"
GRAPH_FILE, APP = EXAMPLE_DIRECTORY / "report.json", EXAMPLE_DIRECTORY / "app.py"
REPORT = "Sales were 550, led by the south."


def test_check_draws_the_graph(invoke):
    assert invoke("graph", "check", GRAPH_FILE).stdout.splitlines() == [
        "○      root     container",
        "├─●    north    sales (version 1)",
        "● │    south    sales (version 1)",
        "├─┼─●  total    total (version 1)",
        "●─╯ │  best     best (version 1)",
        "●───╯  publish  publish (version 1), at most once",
        "5 tasks and 1 container in 4 stages",
    ]


def test_check_summarizes_a_large_graph_and_escapes_control_characters(invoke):
    graph = perdure.Graph()
    root = graph.add("\x1b[2J")
    for number in range(300):
        graph.add(str(number), "step", after=root)
    lines = invoke("graph", "check", "-", stdin=json.dumps(graph.to_json())).stdout.splitlines()
    assert lines[:2] == [r"stage 1: \x1b[2J", "stage 2: 0, 1, 2 and 297 more"]


def test_invalid_input_gives_a_one_line_error_and_starts_nothing(invoke, tmp_path):
    other_file = tmp_path / "other.json"
    other_file.write_text(GRAPH_FILE.read_text().replace('"version": "1"', '"version": "2"'))
    assert (
        "needs the activity sales (version 2)" in invoke("graph", "run", other_file, APP).error_line
    )
    other_file.write_text(GRAPH_FILE.read_text().replace("[]", '["north"]'))
    assert (
        "north -> total -> publish -> north" in invoke("graph", "run", other_file, APP).error_line
    )
    assert "cannot read absent.json" in invoke("graph", "check", "absent.json").error_line
    assert not (tmp_path / "perdure.db").exists()


def test_run_then_show_then_run_again(invoke, tmp_path):
    results = invoke("graph", "run", GRAPH_FILE, APP, "--id", "report").json
    assert results["publish"] == REPORT
    assert "completed: 5 of 5 tasks done" in invoke("graph", "show", "report").stdout
    assert REPORT in invoke("graph", "show", "report", "publish").stdout
    assert invoke("graph", "show", "report", "total", "--json").json["result"] == 550
    assert invoke("graph", "run", GRAPH_FILE, APP, "--id", "report").json == results
    other_file = tmp_path / "other.json"
    other_file.write_text(GRAPH_FILE.read_text().replace("120", "121"))
    assert "another graph" in invoke("graph", "run", other_file, APP, "--id", "report").error_line


async def test_start_reaches_a_running_engine(invoke):
    async with perdure.embedded(APP):
        result = await asyncio.to_thread(invoke, "graph", "start", GRAPH_FILE, "--wait")
    assert result.json["publish"] == REPORT


async def test_on_the_services_a_decider_without_the_activities_serves_a_graph(
    processes, service_env
):
    services = [processes.start_coordinator(), processes.start_decider("examples/order/app.py")]
    for service in [*services, processes.start_worker(APP, "--name", "worker-7")]:
        await asyncio.to_thread(service.wait_for_log, "is ready in namespace")
    settings = {name.removeprefix("PERDURE_").lower(): url for name, url in service_env.items()}
    async with perdure.connect(**settings) as client:
        handle = await client.start(perdure.Graph.load(GRAPH_FILE))
        assert (await handle.result())["publish"] == REPORT
        assert (await handle.graph()).tasks["publish"].worker == "worker-7"
