"""Searches runs that an engine starts, changes, repairs, archives and deletes."""

import itertools
from datetime import UTC, datetime
from decimal import Decimal
from random import Random

import pytest

import perdure
from perdure.engine.store_copy import copy_namespace
from perdure.shared.config.settings import Settings
from perdure.starter.retention.retention_sweeper import RetentionPolicy, RetentionSweeper
from perdure.starter.visibility import listing
from perdure.starter.visibility.index_plans import IndexScan
from tests.integration.search import app, model
from tests.integration.search.app import Order, Payment
from tests.support.polling import wait_until

ALL_STATUSES = ["running", "completed", "failed", "terminated", "continued"]


async def list_ids(client, **filters):
    return [run.id async for run in client.list(**filters)]


async def list_run_indexes(store):
    pages = store.iter_keys()
    return {key.key async for page in pages for key in page if key.key.startswith("runs")}


async def apply_operation(client, random, workflow_id, expected):
    """`expected` has the attributes of each workflow's latest run."""
    handle, values = client.handle(workflow_id, workflow=Order), model.generate_attributes(random)
    run, new_id = await handle.describe(), f"{model.generate_id_part(random, 3)}{len(expected)}x"
    operations = ["change", "change", "child", "fork", "continue", "complete", "fail"]
    match random.choice(operations if run.status == "running" else ["rerun", run.status]):
        case "change":
            values |= {random.choice(["amount", "mixed"]): None}
            merged = expected[workflow_id] | values
            expected[workflow_id] = {name: v for name, v in merged.items() if v is not None}
            assert await handle.update(Order.change, values) == expected[workflow_id]
        case "child":
            await handle.update(Order.start_child, new_id, values)
            expected[new_id] = values
        case "fork":
            await handle.fork(run.event_count, id=new_id)
            expected[new_id] = expected[workflow_id]
        case "continue" | "complete" | "fail" as ending:
            await handle.update(Order.end, ending)
            ended = client.handle(workflow_id, run_id=run.run_id)
            await wait_until(ended.describe, predicate=lambda run: run.closed)
        case "failed":
            await handle.retry()
            await wait_until(client.handle(workflow_id).describe, predicate=lambda run: run.closed)
        case "rerun":
            await client.start(Order, id=workflow_id, if_exists="rerun", attributes=values)
            expected[workflow_id] = values


async def assert_searches_agree(client, random, runs, search_count):
    for _ in range(search_count):
        filters, expected = model.generate_filters(random, runs)
        actual = [run.run_id async for run in client.list(**filters)]
        assert actual == [run.run_id for run in expected], filters
        assert await client.count(**filters) == len(expected), filters


async def test_searches_follow_every_change_and_no_index_entry_leaks(engine, tmp_path):
    random, expected = Random(1), {}
    async with engine(app, archive_url=str(tmp_path / "archive")) as client:
        for workflow_id in "a", "ab", "é", "b0":
            expected[workflow_id] = model.generate_attributes(random)
            await client.start(Order, id=workflow_id, attributes=expected[workflow_id])
        for _ in range(50):
            await apply_operation(client, random, random.choice(sorted(expected)), expected)
            runs = [run async for run in client.list(status=ALL_STATUSES)]
            assert {run.id: run.attributes for run in reversed(runs)} == expected
            await assert_searches_agree(client, random, runs, 2)
        assert {run.status for run in runs} == set(ALL_STATUSES) - {"terminated"}
        assert any(run.forked_from and run.forked_from.workflow_id == run.id for run in runs)

        await RetentionSweeper(client.session, RetentionPolicy(archive_after_ms=0)).sweep_once()
        assert await list_run_indexes(client.store) & {"runs:status:continued"} == set()
        await assert_searches_agree(client, random, runs, 30)

        await client.repair("terminate")
        sweeper = RetentionSweeper(client.session, RetentionPolicy(delete_after_ms=0))

        async def delete_runs():
            await sweeper.sweep_once()
            return await client.count(status=ALL_STATUSES) == 0

        await wait_until(delete_runs)
        assert await list_run_indexes(client.store) == set()
        assert [path for path in (tmp_path / "archive").rglob("*") if path.is_file()] == []


async def test_an_archive_search_is_paged_and_reads_only_possible_matches(
    embedded_engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(listing, "MAX_PAGE_COST", 3 * listing.ARCHIVED_RUN_COST)
    async with embedded_engine(app, archive_url=str(tmp_path / "archive")) as client:
        for number in range(8):
            await client.run(app.charge, 1, id=f"task-{number}", attributes={"number": number})
        await RetentionSweeper(client.session, RetentionPolicy(archive_after_ms=0)).sweep_once()
        page = await client.list_page(where="number == 0")
        assert ([run.id for run in page.runs], page.cursor) == (["task-0"], None)

        pages = [await client.list_page(id_prefix="task-0")]
        while cursor := pages[-1].cursor:
            pages.append(await client.list_page(id_prefix="task-0", cursor=cursor))
        assert [[run.id for run in page.runs] for page in pages] == [[], [], ["task-0"]]


async def test_a_copy_of_the_store_has_the_same_results(
    embedded_engine, services_engine, redis_url, namespace
):
    async with embedded_engine(app, namespace=namespace) as client:
        await client.start(Order, id="order", attributes={"amount": 5})
    settings = Settings(namespace=namespace)
    await copy_namespace(embedded_engine.settings["db"], redis_url, settings, print)
    with perdure.connect_sync(**services_engine.settings) as sync_client:
        assert [run.id for run in sync_client.list(where="amount == 5")] == ["order"]
        assert sync_client.count(where="amount > 1", id_prefix="ord") == 1


async def test_retrying_runs_are_listed_until_their_last_failed_activity_closes(engine):
    async with engine(app) as client:

        async def wait_for_retrying(*expected):
            await wait_until(
                lambda: list_ids(client, retrying=True), predicate=lambda ids: ids == [*expected]
            )

        await client.start(Payment, [1], id="healthy")
        handle = await client.start(Payment, [2, 3], id="retrying", attributes={"amount": 5})
        await wait_until(
            handle.describe, predicate=lambda run: [a.attempt for a in run.activities] == [2, 2]
        )
        assert await list_ids(client, retrying=True) == ["retrying"]
        assert await client.count(retrying=True, where="amount == 5") == 1
        assert await client.count(retrying=True, where="amount == 6") == 0

        await client.repair("retry_now", retrying=True)
        await wait_until(
            handle.describe, predicate=lambda run: [a.attempt for a in run.activities] == [3]
        )
        assert await list_ids(client, retrying=True) == ["retrying"]
        await handle.retry_now()
        await wait_for_retrying()

        await client.start(Payment, [2], id="terminated")
        await wait_for_retrying("terminated")
        await client.handle("terminated").terminate()
        assert "runs:retrying" not in await list_run_indexes(client.store)


async def test_a_bulk_repair_changes_only_the_matches(perdure_env):
    async with perdure_env(app) as env:
        for workflow_id, amount in ("a-1", 5), ("a-2", 50), ("b-1", 50):
            await env.client.start("Order", id=workflow_id, attributes={"amount": amount})
        await env.client.repair("pause", where="amount > 10", id_prefix="a-")
        assert await list_ids(env.client, status="paused") == ["a-2"]


async def test_values_keep_their_types(perdure_env):
    values = {"paid": True, "count": 1, "rate": 1.0, "due": datetime(2030, 1, 1, tzinfo=UTC)}
    async with perdure_env(app) as env:
        attributes = values | {"amount": Decimal("19.90"), "absent": None}
        handle = await env.client.start(Order, attributes=attributes)
        actual = (await handle.describe()).attributes
        assert repr(sorted(actual.items())) == repr(sorted((values | {"amount": 19.9}).items()))
        assert await env.client.count(where="amount == 19.90 and due < '2030-01-02'") == 1


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ([("a", 1)], TypeError, "must be a dict, got list"),
        ({1: 1}, TypeError, "name must be a string"),
        ({"order-id": 1}, ValueError, "must be a Python identifier"),
        ({"from": 1}, ValueError, "not a keyword"),
        ({"\ufb01le": 1}, ValueError, "must be a Python identifier"),
        ({"a" * 65: 1}, ValueError, "at most 64 characters"),
        ({"a": [1]}, TypeError, "attribute 'a' must be a string, a number"),
        ({"a": "x" * 257}, ValueError, "at most 256 characters, got 257"),
        ({"a": 2**63}, ValueError, "64-bit integer"),
        ({"a": float("nan")}, ValueError, "finite number"),
        ({"a": Decimal("0.12345678901234567890")}, ValueError, "would round"),
        ({"a": datetime(2030, 1, 1)}, ValueError, "must have a time zone"),
        ({f"a{number}": 1 for number in range(51)}, ValueError, "at most 50 attributes, got 51"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_invalid_attribute_is_rejected(perdure_env, attributes, error, message):
    async with perdure_env(app) as env:
        with pytest.raises(error, match=message):
            await env.client.start(Order, attributes=attributes)


@pytest.mark.parametrize("scan_number", [1, 2, 3])
async def test_a_run_that_continues_as_new_between_two_index_reads_is_listed_once(
    embedded_engine, monkeypatch, scan_number
):
    async with embedded_engine(app) as client:
        handle = await client.start(Order, id="order", tags=["kept"])
        read_window, scan_numbers = IndexScan.read_window, itertools.count(1)

        async def read_and_continue(plan, scan):
            window = await read_window(plan, scan)
            if next(scan_numbers) == scan_number:
                await handle.update(Order.end, "continue")
                await wait_until(handle.describe, predicate=lambda run: run.run_id != handle.run_id)
            return window

        monkeypatch.setattr(IndexScan, "read_window", read_and_continue)
        assert await list_ids(client, status="running", type="Order", tags=["kept"]) == ["order"]
        assert (await handle.describe()).run_id != handle.run_id
