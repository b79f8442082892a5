import asyncio
import gc
import os
import sqlite3

import pytest

import perdure
from perdure import AppError, WorkflowFailed, activity, testing, workflow
from tests.integration.applications import app


@pytest.fixture
def read_log(tmp_path, monkeypatch):
    """Returns the lines that the app's resources have recorded, by process id."""
    path = tmp_path / "resources.log"
    path.touch()
    monkeypatch.setenv(app.LOG_VARIABLE, str(path))

    def read_lines():
        lines = {}
        for line in path.read_text().splitlines():
            pid, text = line.split(" ", 1)
            lines.setdefault(int(pid), []).append(text)
        return lines

    return read_lines


async def test_each_process_opens_its_resources_once_and_closes_them(any_engine, read_log):
    async with any_engine(app) as client:
        assert read_log() == {os.getpid(): ["open config", "open database"]}
        for _ in range(2):
            assert await client.run(app.inspect_all, "database") == ["database at url"] * 4
        pids = await client.run(app.inspect_all, "pid")
        gc.collect()  # The task that serves a subprocess's client must survive it.
        with app.tenant_id.set("acme"):
            expected = [["acme", 0], "WorkflowExecutionCompleted"]
            assert await client.run(app.inspect_all, "client") == [expected] * 4
    expected = ["open config", "open database", "close database", "close config"]
    assert len(set(pids)) == 2
    assert read_log() == dict.fromkeys(pids, expected)


async def test_the_test_kit_opens_a_resource_once_for_all_queues(read_log):
    @workflow.define
    async def use_other_queue() -> str:
        return await app.inspect_in_task.with_options(queue="other")("database")

    async with testing.environment(app, use_other_queue) as env:
        assert await env.client.run(use_other_queue) == "database at url"
    assert read_log()[os.getpid()].count("open database") == 1


async def test_a_resource_that_an_activity_names_need_not_be_listed():
    async with testing.environment(app.inspect_one, app.inspect_in_task) as env:
        assert await env.client.run(app.inspect_one, "task", "database") == "database at url"


@pytest.mark.parametrize(
    ("mock", "process_count"), [(app.open_fake_database, 2), (lambda: "fake", 1)]
)
async def test_a_mock_replaces_a_resource_in_every_process(read_log, mock, process_count):
    async with testing.environment(app, mocks={app.open_database: mock}) as env:
        assert await env.client.run(app.inspect_all, "database") == ["fake"] * 4
        assert len(set(await env.client.run(app.inspect_all, "pid"))) == process_count
    assert not any("open database" in lines for lines in read_log().values())


async def test_a_resource_that_fails_to_open_stops_the_worker_and_closes_the_others(
    any_engine, read_log
):
    @activity.resource
    async def open_broken():
        yield await activity.get_resource(app.open_config).connect()

    with pytest.raises(AppError, match="resource open_broken failed to open: Attrib") as raised:
        async with any_engine(open_broken):
            pytest.fail("the worker started")
    assert isinstance(raised.value.__cause__, AttributeError)
    assert read_log() == {os.getpid(): ["open config", "close config"]}


async def test_a_resource_closes_in_its_own_thread_after_another_fails_to_close(caplog):
    closed = []

    @activity.resource
    def open_sqlite():
        connection = sqlite3.connect(":memory:")
        yield connection
        closed.append(connection.close())

    @activity.resource
    async def open_broken():
        yield
        raise OSError("broken pipe")

    with pytest.raises(LookupError):
        async with testing.environment(open_sqlite, open_broken):
            raise LookupError
    assert closed == [None]
    assert caplog.messages == ["resource open_broken failed to close"]


async def test_a_resource_outside_the_app_is_named():
    registry = {"database": app.open_database}

    @activity.define
    async def use_indirectly() -> str:
        return activity.get_resource(registry["database"])

    @workflow.define
    async def call_activity() -> str:
        return await use_indirectly()

    async with testing.environment(call_activity, use_indirectly) as env:
        with pytest.raises(WorkflowFailed, match=r"open_database is not open .* add it to the app"):
            await env.client.run(call_activity)


def test_misuse_is_explained():
    def open_with_argument(url):
        yield url

    with pytest.raises(TypeError, match="must be a generator function"):
        activity.resource(lambda: 1)
    with pytest.raises(TypeError, match=r"without arguments, but is missing .* 'url'"):
        activity.resource(open_with_argument)
    with pytest.raises(RuntimeError, match="open only in an activity"):
        activity.get_resource(app.open_config)
    with pytest.raises(RuntimeError, match="has a client only if a worker"):
        activity.get_client()


async def test_a_worker_command_provides_resources_and_a_client(
    services_engine, processes, read_log
):
    processes.start_coordinator()
    worker = processes.start_worker(app.__name__, RESOURCE_LOG=os.environ[app.LOG_VARIABLE])
    async with perdure.run_node(app, roles="decider", **services_engine.settings) as client:
        expected = [["none", 0], "WorkflowExecutionCompleted"]
        assert await client.run(app.inspect_all, "client") == [expected] * 4
        pids = await client.run(app.inspect_all, "pid")
    worker.stop()
    assert {pid: lines[-1] for pid, lines in read_log().items()} == dict.fromkeys(
        pids, "close config"
    )


async def test_each_client_rejects_the_thread_in_which_it_cannot_work():
    async def get_client():
        activity.get_client()

    @activity.define
    async def misuse_clients() -> None:
        for call in (activity.get_client, lambda: asyncio.run(get_client())):
            with pytest.raises(RuntimeError, match="in a thread, call get_sync_client"):
                await asyncio.to_thread(call)
        with pytest.raises(RuntimeError, match="in an async def, use the async client"):
            activity.get_sync_client().workers()

    @workflow.define
    async def call_activity() -> None:
        await misuse_clients()

    async with testing.environment(call_activity, misuse_clients) as env:
        await env.client.run(call_activity)
