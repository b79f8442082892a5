"""A bulk repair changes the runs that its dry run showed, and counts only those that it changed."""

import pytest

from perdure import WorkflowFailed, WorkflowTerminated, workflow
from perdure.starter import bulk_repair
from perdure.starter.bulk_repair import BulkRepair
from perdure.starter.visibility.listing import scan_runs
from tests.integration.repair import app
from tests.integration.repair.app import SignalWaiter, failing_steps
from tests.integration.repair.test_repair import run_until_failure
from tests.support.polling import wait_until


@workflow.define
async def continue_forever() -> None:
    await app.step("iteration")
    workflow.continue_as_new()


@pytest.fixture
async def client(embedded_engine):
    failing_steps.clear()
    async with embedded_engine(app) as client:
        yield client


def get_notes(results):
    assert all(result.done == (result.note == "done") for result in results)
    return {result.id: result.note for result in results}


async def test_a_plan_changes_no_run_that_its_dry_run_did_not_show(client):
    for workflow_id in "shown", "closed", "reused", "deleted", "paused":
        await client.start(SignalWaiter, "x", id=workflow_id)
    await client.handle("paused").pause()
    plan = await client.repair("pause", status=["running", "paused"], dry_run=True)
    await client.start(SignalWaiter, "x", id="later")
    await client.handle("paused").resume()
    for workflow_id in "closed", "reused", "deleted":
        await client.handle(workflow_id).terminate()
    await client.handle("deleted").delete()
    await client.start(SignalWaiter, "x", id="reused", if_exists="rerun")
    assert get_notes(await client.repair("pause", plan=plan + plan)) == {
        "shown": "done",
        "closed": "skipped: it is terminated",
        "reused": "skipped: it is not the latest run",
        "deleted": "skipped: it was deleted or archived",
        "paused": "skipped: it is paused",
    }
    assert await client.repair("pause", plan=[]) == []
    assert [run.id async for run in client.list(status="paused")] == ["shown"]


async def test_a_plan_follows_a_run_that_keeps_continuing_as_new(engine):
    async with engine(app, continue_forever) as client:
        handle = await client.start(continue_forever, id="loop")
        for action in "pause", "resume", "terminate":
            plan = await client.repair(action, type="continue_forever", dry_run=True)
            if action != "resume":
                await wait_until(
                    handle.describe, predicate=lambda run, plan=plan: run.run_id != plan[0].run_id
                )
            assert get_notes(await client.repair(action, plan=plan)) == {"loop": "done"}
        with pytest.raises(WorkflowTerminated):
            await handle.result()


async def test_a_dry_run_finds_a_run_that_continues_as_new_during_its_scan(engine, monkeypatch):
    """The patch hides the run from a scan of several indexes, as its move between reads would."""

    async def scan_without_intersections(reader, run_filter):
        async for run in scan_runs(reader, run_filter):
            if run_filter.type is None:
                yield run

    monkeypatch.setattr(bulk_repair, "scan_runs", scan_without_intersections)
    async with engine(app, continue_forever) as client:
        handle = await client.start(continue_forever, id="loop")
        await wait_until(handle.describe, predicate=lambda run: run.continued_from)
        results = await client.repair("terminate", type="continue_forever")
        assert get_notes(results) == {"loop": "done"}


async def test_every_list_filter_selects_the_runs_of_a_repair(client):
    retrying = await client.start(app.retrying, id="order-1", attributes={"amount": 5})
    await client.start(SignalWaiter, "x", id="cart-2", attributes={"amount": 1})
    await wait_until(lambda: client.count(retrying=True))
    for name, value in [
        ("where", "amount > 2"),
        ("id_prefix", "order"),
        ("id_contains", "der-"),
        ("retrying", True),
    ]:
        plan = await client.repair("terminate", dry_run=True, **{name: value})
        assert get_notes(plan) == {retrying.id: "would terminate"}, name


async def test_a_run_that_the_action_does_not_change_is_not_counted(client):
    retrying = await client.start(app.retrying, id="retrying")
    await client.start(SignalWaiter, "x", id="healthy")
    await wait_until(
        retrying.describe, predicate=lambda run: any(item.attempt == 2 for item in run.activities)
    )
    skipped = {"healthy": "skipped: no task is waiting to be retried"}
    plan = await client.repair("retry_now", dry_run=True)
    assert get_notes(plan) == skipped | {"retrying": "would retry_now"}
    assert get_notes(await client.repair("retry_now")) == skipped | {"retrying": "done"}
    await retrying.result()
    await client.handle("healthy").pause()
    for dry_run, expected in (False, "done"), (True, "already"), (False, "already"):
        [result] = await client.repair("cancel", dry_run=dry_run)
        assert expected in result.note


async def test_a_change_between_the_check_and_the_request_is_not_counted(client, monkeypatch):
    await (await client.start(SignalWaiter, "x", id="x")).pause()
    monkeypatch.setattr(BulkRepair, "_check_status", lambda *_: None)
    results = await client.repair("pause", status="paused")
    assert get_notes(results) == {"x": "skipped: it is paused"}


async def test_applying_a_plan_again_retries_nothing_twice(client):
    await run_until_failure(client, app.chain, ["a"], failing_step="a", id="x")
    plan = await client.repair("retry", dry_run=True)
    failing_steps.add("a")
    assert get_notes(await client.repair("retry", plan=plan)) == {"x": "done"}
    with pytest.raises(WorkflowFailed):
        await client.handle("x").result()
    failing_steps.clear()
    results = await client.repair("retry", plan=plan)
    assert get_notes(results) == {"x": "skipped: it was already retried"}


async def test_an_invalid_plan_changes_nothing(client):
    handle = await client.start(SignalWaiter, "x", id="x")
    plan = await client.repair("pause", dry_run=True)
    for action, options, expected_message in [
        ("terminate", {"plan": plan}, "not from a dry run of terminate"),
        ("pause", {"plan": [*plan, "x"]}, "must be the results of a dry run"),
        ("pause", {"plan": plan, "type": "chain"}, "cannot be combined"),
        ("pause", {"plan": plan, "limit": 1}, "cannot be combined"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            await client.repair(action, **options)
    assert (await handle.describe()).status == "running"
