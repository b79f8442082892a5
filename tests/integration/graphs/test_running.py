import asyncio
import dataclasses
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import perdure
from perdure import Graph, GraphTask, Limit, Retry, TaskResult, activity, workflow
from perdure.graphs import runner
from perdure.shared.graphs import payloads
from perdure.starter.visibility.graph_state import GraphReader
from perdure.testing import environment
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT

NIRMATA_DIRECTORY = CHECKOUT.parent / "shared/data/nirmata"


@dataclasses.dataclass
class Receipt:
    total: Decimal


@activity.define
async def return_result(task: GraphTask):
    return task.metadata.get("result", task.id)


@activity.define
async def return_parents(task):
    return task.parents


@workflow.define
class Gate:
    is_open = False

    async def run(self) -> None:
        await workflow.wait_until(lambda: self.is_open)

    @workflow.signal
    def open(self) -> None:
        self.is_open = True


@workflow.define
async def parent(size: int) -> int:
    graph = Graph()
    for number in range(size):
        graph.add(f"task-{number}", return_result, metadata={"result": 1})
    return sum((await workflow.run_child(graph)).values())


APP = (return_result, return_parents, Gate, parent)


def build_nirmata_graph(*tasks):
    """Builds independent tasks of the type "test" from (id, taskType fields, metaData) tuples."""
    task_type = {"type": "test", "version": "1", "isIdempotent": True}
    entries = [
        {
            "taskId": task_id,
            "childrenTaskIds": [],
            "taskType": task_type | fields,
            "metaData": metadata,
        }
        for task_id, fields, metadata in tasks
    ]
    root = {"taskId": "root", "childrenTaskIds": [entry["taskId"] for entry in entries]}
    return Graph.from_json({"rootTaskId": "root", "tasks": [root, *entries]})


async def get_states(handle):
    return {task.id: task.state for task in (await handle.graph()).tasks.values()}


@pytest.mark.skipif(
    not NIRMATA_DIRECTORY.is_dir(), reason="Nirmata's own files are not in ../shared/data"
)
@pytest.mark.parametrize(
    ("file", "stages"),
    [
        ("tasks", ["12", "345", "6"]),
        ("multi-tasks", ["12", "345", "6"]),
        ("site-tasks", ["12", "3"]),
    ],
)
async def test_nirmatas_own_files_run_unchanged(file, stages):
    graph, executed = Graph.load(NIRMATA_DIRECTORY / f"{file}.json"), []

    async def record_task(task: GraphTask):
        executed.append(task.id[-1])

    types = {(task.type.name, task.type.version) for task in graph.tasks.values() if task.type}
    app = [
        activity.define(name=name, version=version)(record_task) for name, version in sorted(types)
    ]
    async with environment(app) as env:
        await env.client.run(graph)
    order = iter(executed)
    assert ["".join(sorted(next(order) for _ in stage)) for stage in stages] == stages
    assert next(order, None) is None


async def test_a_shared_child_reads_its_parents_results_with_their_types():
    @activity.define
    def bill(task: GraphTask) -> Receipt:
        return Receipt(task.metadata["total"])

    @activity.define
    async def warn(task) -> TaskResult:
        return TaskResult("FAILED_CONTINUE", "late", (1, 2))

    result_like_dict = {"status": "FAILED_STOP", "message": "", "data": None, "sub_run": None}
    graph = Graph()
    graph.add("bill", bill, metadata={"total": Decimal("1.50")})
    graph.add("warn", "warn")
    graph.add("$py", return_result, metadata={"result": result_like_dict})
    graph.add("join", return_parents, after=["bill", "warn", "$py"])
    async with environment(APP, bill, warn) as env:
        handle = await env.client.start(graph)
        results, run = await handle.result(), await handle.graph()
    parents = {
        "bill": Receipt(Decimal("1.50")),
        "warn": TaskResult("FAILED_CONTINUE", "late", (1, 2)),
        "$py": result_like_dict,
    }
    assert results == parents | {"join": parents}
    assert (run.done, run.total, run.counts) == (4, 4, {"completed": 3, "failed": 1})
    assert (run.tasks["bill"].result, run.tasks["bill"].worker) == (parents["bill"], "test")
    assert run.to_json()["tasks"]["bill"]["result"] == {"total": "1.50"}


async def test_containers_at_any_depth_are_barriers():
    release = asyncio.Event()

    @activity.define
    async def slow(task: GraphTask):
        await release.wait()

    graph = Graph()
    last = [graph.add("slow", slow), graph.add("fast", return_result)]
    for depth in range(2000):
        last = graph.add(f"container-{depth}", after=last)
    graph.add("after", return_parents, after=last)
    async with environment(APP, slow) as env:
        handle = await env.client.start(graph)
        reader = GraphReader(handle)
        expected = {"running": 1, "completed": 1, "waiting": 1}
        run = await wait_until(reader.read, predicate=lambda run: run.counts == expected)
        assert (run.tasks["slow"].worker, run.tasks[last].state) == ("test", "waiting")
        release.set()
        assert (await handle.result())["after"] == {}
        assert {task.state for task in (await reader.read()).tasks.values()} == {"completed"}


async def test_a_graph_with_nothing_to_run_completes():
    async with environment(APP) as env:
        assert await env.client.run(Graph()) == {}


async def test_tasks_are_routed_by_type_and_version():
    app = [
        activity.define(name="test", version=version)(lambda task, result=version: result)
        for version in "12"
    ]
    async with environment(app) as env:
        graph = build_nirmata_graph(("a", {}, {}), ("b", {"version": "2"}, {}))
        assert await env.client.run(graph) == {"a": "1", "b": "2"}


async def test_failed_stop_fails_the_run_and_cancels_running_tasks():
    started, cancelled = asyncio.Event(), asyncio.Event()

    @activity.define
    async def hang(task: GraphTask):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    @activity.define
    async def stop(task: GraphTask):
        await started.wait()
        return TaskResult("FAILED_STOP", "no stock")

    graph = Graph()
    graph.add("hang", hang)
    graph.add("child", return_result, after=graph.add("stop", stop))
    async with environment(APP, hang, stop) as env:
        handle = await env.client.start(graph)
        with pytest.raises(perdure.WorkflowFailed, match="task 'stop' failed: no stock") as raised:
            await handle.result()
        await cancelled.wait()
        assert raised.value.__cause__.task_id == "stop"
        assert await get_states(handle) == {
            "hang": "cancelled",
            "stop": "failed",
            "child": "skipped",
        }


@pytest.mark.parametrize(("idempotent", "attempts"), [(True, 3), (False, 1)])
async def test_a_task_that_exhausts_its_attempts_fails_the_run(idempotent, attempts):
    calls = []

    @activity.define(name="test", version="1", retry=Retry(attempts=3))
    async def always_fail(task: GraphTask):
        calls.append(task.id)
        raise OSError("disk full")

    async with environment(always_fail) as env:
        handle = await env.client.start(
            build_nirmata_graph(("a", {"isIdempotent": idempotent}, {}))
        )
        with pytest.raises(perdure.WorkflowFailed, match="disk full") as raised:
            await handle.result()
        task = (await handle.graph()).tasks["a"]
    assert isinstance(raised.value.__cause__.__cause__, perdure.ActivityError)
    assert (len(calls), task.attempts) == (attempts, attempts)
    assert (task.state, task.message) == ("failed", "OSError: disk full")


@pytest.mark.parametrize(
    "close_sub_run", [lambda gate: gate.signal(Gate.open), lambda gate: gate.terminate()]
)
async def test_a_task_completes_when_its_sub_run_closes_with_any_outcome(close_sub_run):
    graph = Graph()
    graph.add("first", return_result, metadata={"result": TaskResult(sub_run="gate")})
    graph.add("second", return_result, after="first")
    async with environment(APP) as env:
        gate = await env.client.start(Gate, id="gate")
        handle = await env.client.start(graph)
        await wait_until(lambda: handle.describe(), predicate=lambda run: run.children)
        assert await get_states(handle) == {"first": "sub_run", "second": "waiting"}
        await close_sub_run(gate)
        assert (await handle.result())["second"] == "second"
        assert await get_states(handle) == {"first": "completed", "second": "completed"}
        assert await env.client.run(graph) == await handle.result()  # the sub-run is already closed


@pytest.mark.parametrize(("sub_run", "message"), [("absent", "is unknown"), ("own", "own run")])
async def test_a_sub_run_that_can_never_close_stops_the_run(sub_run, message):
    graph = Graph()
    graph.add("a", return_result, metadata={"result": TaskResult(sub_run=sub_run)})
    async with environment(APP) as env:
        handle = await env.client.start(graph, id="own")
        with pytest.raises(perdure.WorkflowFailed, match=message):
            await handle.result()
        assert await get_states(handle) == {"a": "failed"}


async def test_a_cancel_stops_running_tasks_and_starts_no_queued_or_delayed_one():
    started, ended = [], []

    @activity.define
    async def hang(task: GraphTask):
        try:
            started.append(task.id)
            await asyncio.Event().wait()
        finally:
            ended.append(task.id)

    graph = Graph()
    graph.add("running", hang, priority=1)
    graph.add("queued", hang)
    graph.add("delayed", hang, delay=3600)
    graph.add("child", hang, after="running")
    async with environment(hang, concurrency=1, skip_time=False) as env:
        handle = await env.client.start(graph)
        await wait_until(lambda: started)
        assert (await get_states(handle))["delayed"] == "delayed"
        await handle.cancel()
        with pytest.raises(perdure.WorkflowCancelled):
            await handle.result()
        assert (await handle.graph()).counts == {"cancelled": 3, "skipped": 1}
    assert started == ended == ["running"]


async def test_the_lowest_submit_value_runs_first_across_runs():
    order, release = [], asyncio.Event()

    @activity.define(name="test", version="1")
    async def record_task(task: GraphTask):
        order.append(task.id)
        await release.wait()

    async with environment(record_task, concurrency=1) as env:
        handles = [await env.client.start(build_nirmata_graph(("busy", {}, {})))]
        await wait_until(lambda: order)
        for rank in ("10", 1, "30", -5, 20):
            graph = build_nirmata_graph((str(rank), {"mode": 2}, {"__submit_value": rank}))
            handles.append(await env.client.start(graph))
            await wait_until(handles[-1].describe, predicate=lambda run: run.activities)
        release.set()
        await asyncio.gather(*(handle.result() for handle in handles))
    assert order == ["busy", "-5", "1", "10", "20", "30"]


async def test_a_delayed_task_starts_at_its_time():
    now = datetime(2030, 1, 1, tzinfo=UTC)
    due = now + timedelta(days=2)
    delayed = [("later", due), ("past", now - timedelta(days=1))]
    graph = build_nirmata_graph(
        *(
            (task_id, {"mode": 1}, {"__submit_value": time.timestamp() * 1000})
            for task_id, time in delayed
        )
    )
    async with environment(
        activity.define(name="test", version="1")(lambda task: 1), start=now
    ) as env:
        handle = await env.client.start(graph)
        await handle.result()
        tasks = (await handle.graph()).tasks
    assert tasks["past"].closed < now + timedelta(hours=1)
    assert due <= tasks["later"].closed < due + timedelta(hours=1)


async def test_a_concurrency_limit_applies_to_graph_tasks():
    running, peaks = set(), []

    @activity.define
    async def step(task: GraphTask):
        running.add(task.id)
        peaks.append(len(running))
        await asyncio.sleep(0.005)
        running.remove(task.id)

    graph = Graph()
    for number in range(8):
        graph.add(str(number), step, limit=Limit("database", concurrency=2))
    async with environment(step) as env:
        await env.client.run(graph)
    assert len(peaks) == 8
    assert max(peaks) <= 2


async def test_the_payload_limit_caps_neither_a_graph_nor_a_fan_in_nor_a_child():
    graph = Graph()
    graph.add(
        "join", "count", after=[graph.add(f"task-{index}", return_result) for index in range(200)]
    )
    count = activity.define(name="count")(lambda task: len(task.parents))
    async with environment(APP, count, payload_limit=1024) as env:
        assert (await env.client.run(graph))["join"] == 200
        assert await env.client.run(parent, 200) == 200


async def test_a_graph_wider_than_its_window_and_with_large_results_finishes(monkeypatch):
    monkeypatch.setattr(runner, "MAX_PENDING_TASKS", 3)
    monkeypatch.setattr(payloads, "MAX_RESULTS_LENGTH", 1000)
    graph = Graph()
    for number in range(10):
        graph.add(str(number), return_result)
    graph.add("large", return_result, metadata={"result": "x" * 2000})
    async with environment(APP) as env:
        handle = await env.client.start(graph)
        results, open_count, peak = await handle.result(), 0, 0
        for event in await handle.history():
            open_count += {"ActivityTaskScheduled": 1, "ActivityTaskCompleted": -1}.get(
                event.type, 0
            )
            peak = max(peak, open_count)
        assert (await handle.graph()).tasks["large"].result == "x" * 2000
    assert (peak, results["9"]) == (3, "9")
    assert "too large" in results["large"].message


async def test_an_invalid_graph_started_by_name_fails_and_is_not_stuck():
    async with environment(APP) as env:
        with pytest.raises(perdure.WorkflowFailed, match="rootTaskId is missing"):
            await env.client.run("perdure.graph", {"tasks": []})
        with pytest.raises(perdure.GraphError, match="not of a graph"):
            await (await env.client.start(Gate)).graph()


async def test_a_failed_run_is_retried_from_the_task_that_failed():
    calls = []

    @activity.define
    async def step(task: GraphTask):
        calls.append(task.id)
        if calls == ["a", "b"]:
            raise perdure.Failure("temporarily unavailable")

    graph = Graph()
    graph.add("c", step, after=graph.add("b", step, after=graph.add("a", step)))
    async with environment(step) as env:
        handle = await env.client.start(graph)
        with pytest.raises(perdure.WorkflowFailed):
            await handle.result()
        retried = await handle.retry()
        await retried.result()
        assert (await retried.graph()).counts == {"completed": 3}
    assert calls == ["a", "b", "b", "c"]
