import asyncio
import json
import subprocess
import sys
from contextvars import Context, ContextVar

import pytest

import perdure
from perdure import PayloadError, UpdateRejected, WorkflowFailed, activity, testing, workflow
from perdure.shared import context_propagation
from tests.integration.applications import app
from tests.integration.applications.app import Account, request_id, tenant_id
from tests.integration.console.conftest import serve_console
from tests.support.polling import wait_until

CODEC = f"{app.__name__}:ReversingCodec"


async def test_the_callers_values_reach_every_kind_of_activity(any_engine):
    with tenant_id.set("set when the engine started"):
        async with any_engine(app, codec=CODEC) as client:
            with tenant_id.set("acme"), request_id.set(7):
                assert await client.run(app.inspect_all, "context") == [["acme", 7]] * 4
            run = client.run(app.inspect_all, "context")
            assert await asyncio.create_task(run, context=Context()) == [["none", 0]] * 4


@pytest.mark.parametrize("codec", [None, CODEC])
async def test_a_handler_has_its_senders_values_over_the_runs(engine, codec):
    async with engine(app, codec=codec) as client:
        with tenant_id.set("acme"), request_id.set(1):
            handle = await client.start("Account")
        with request_id.set(2), tenant_id.set("operator"):
            await handle.signal(Account.continue_run)

        async def has_continued():
            return (await handle.describe()).run_id != handle.run_id

        await wait_until(has_continued)
        with request_id.set(3):
            assert await handle.update(Account.write) == ["acme", 3]
        with request_id.set(-1), pytest.raises(UpdateRejected, match="negative request id"):
            await handle.update(Account.write)
    async with engine(app, codec=codec) as client:  # which replays the run
        handle = client.handle(handle.id)
        assert await handle.query(Account.read) == ["acme", 1]
        with request_id.set(4):
            assert await handle.query(Account.read) == ["acme", 4]
            await handle.signal(Account.finish)
        expected = {"init": 1, "update": 3, "signal": 4, "activity": 1, "child": 1}
        assert await handle.result() == {name: ["acme", id] for name, id in expected.items()}
        if codec:
            run = await client.reader.get_run(handle.id)
            pages = client.session.run_repository.iter_history_pages(run, 1, None)
            assert "acme" not in repr((run, [page async for page in pages]))


async def test_a_value_set_in_a_workflow_reaches_its_later_steps():
    @workflow.define
    async def switch_tenant(is_first: bool) -> list:
        if is_first:
            tenant_id.set("next run")
            workflow.continue_as_new(False)
        account = await workflow.start_child(Account)
        with tenant_id.set("block"):
            await account.signal(Account.finish)
            seen = [await app.inspect_in_task("context"), await workflow.run_child(app.get_context)]
        result = await account.result()
        return [*seen, result["signal"], result["init"], await app.inspect_in_task("context")]

    async with testing.environment(app, switch_tenant) as env:
        with request_id.set(5):
            result = await env.client.run(switch_tenant, True)
    assert result == [["block", 5]] * 3 + [["next run", 5]] * 2


async def test_an_unchanged_context_is_stored_once_and_a_retry_keeps_it():
    async with testing.environment(app) as env:
        with tenant_id.set("acme"):
            handle = await env.client.start(app.inspect_one, "task", "unknown")
        with pytest.raises(WorkflowFailed):
            await handle.result()
        retried = await handle.retry()
        assert repr(await retried.history()).count("acme") == 1


async def test_the_blocking_client_sends_its_threads_values(embedded_engine):
    def run_workflow():
        with perdure.connect_sync(**embedded_engine.settings) as client, tenant_id.set("thread"):
            return client.run(app.get_context)

    async with embedded_engine(app):
        assert await asyncio.to_thread(run_workflow) == ["thread", 0]


async def test_an_invalid_context_is_rejected_at_the_call():
    async with testing.environment(app) as env:
        with (
            tenant_id.set("x" * context_propagation.MAX_CONTEXT_BYTES),
            pytest.raises(
                PayloadError, match="limit of 16,384; its largest variable is 'tenant_id'"
            ),
        ):
            await env.client.start(app.get_context)
        with request_id.set("seven"), pytest.raises(PayloadError, match="variable 'request_id'"):
            await env.client.start(app.get_context)
        assert [run async for run in env.client.list()] == []


async def test_a_value_that_the_receiver_cannot_decode_harms_no_open_run(monkeypatch):
    untyped_id = ContextVar("request_id")  # the same name, in a client without the hint
    monkeypatch.setitem(context_propagation._hints, untyped_id, str)
    async with testing.environment(app) as env:
        handle = await env.client.start(Account)
        with untyped_id.set("seven"):
            with pytest.raises(UpdateRejected, match="variable 'request_id'"):
                await handle.update(Account.write)
            await handle.signal(Account.finish)
            with pytest.raises(WorkflowFailed, match="variable 'request_id'"):
                await env.client.run(app.get_context)
        assert await handle.update(Account.write) == ["none", 0]


def test_a_process_forwards_the_names_that_it_has_not_registered():
    def forward_context():
        context_propagation.restore_context('{"locale":"de","tenant_id":"acme"}')
        tenant_id.set("other")
        return context_propagation.capture_context()

    assert Context().run(forward_context) == '{"locale":"de","tenant_id":"other"}'


async def test_http_requests_carry_a_context_that_later_requests_do_not_inherit(embedded_engine):
    async with embedded_engine(app) as client, serve_console(client) as http:

        async def post_json(path, **body):
            return (await http.post(f"/api/runs{path}", json=body)).json()

        await post_json("", workflow="Account", id="a", context={"tenant_id": "acme"})
        for route, name in [("query", "read"), ("update", "write")]:
            reply = await post_json(f"/a/{route}", name=name, context={"request_id": 2})
            assert reply == {"result": ["acme", 2]}
            assert await post_json(f"/a/{route}", name=name) == {"result": ["acme", 0]}
        invalid = {"name": "read", "context": {"request_id": "two"}}
        response = await http.post("/api/runs/a/query", json=invalid)
        assert response.is_client_error and "variable 'request_id'" in response.text
        await http.post("/api/runs/a/signal", json={"name": "finish", "context": {"request_id": 3}})
        assert (await client.handle("a").result())["signal"] == ["acme", 3]


async def test_commands_carry_a_context(embedded_engine):
    async def run_command(*arguments):
        options = ["--db", embedded_engine.settings["db"]]
        command = [sys.executable, "-m", "perdure", *arguments, *options]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    async with embedded_engine(app):
        await run_command("start", "Account", "--id", "a", "--context", "tenant_id=a=b")
        query = await run_command("query", "a", "read", "--context", "request_id=2")
        assert json.loads(query.stdout) == ["a=b", 2]
        invalid = await run_command("signal", "a", "finish", "--context", "request_id")
        assert "expected NAME=VALUE, got 'request_id'" in invalid.stderr


async def test_graphs_schedules_and_compensations_get_the_context():
    seen = []

    @activity.define
    async def record_tenant(task: perdure.GraphTask | None = None) -> None:
        seen.append(tenant_id.get())

    @workflow.define
    async def compensate() -> None:
        with tenant_id.set("saga"):
            async with workflow.Saga() as saga:
                saga.compensate(record_tenant)
                with tenant_id.set("function"):
                    saga.compensate(lambda: record_tenant())
                raise perdure.Failure("declined")

    @workflow.define
    async def call_activity() -> None:
        await record_tenant()

    graph = perdure.Graph()
    graph.add("only", record_tenant)
    async with testing.environment(record_tenant, compensate, call_activity) as env:
        with tenant_id.set("graph"):
            await env.client.run(graph)
        with pytest.raises(WorkflowFailed):
            await env.client.run(compensate)
        with tenant_id.set("schedule"):
            await env.client.schedules.create("hourly", call_activity, every=3600)
        await env.advance(3600)
    assert seen == ["graph", "function", "saga", "schedule"]
