import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure import workflow
from perdure.engine.roles import build_retention_policy
from perdure.shared.config.settings import Settings
from perdure.starter.retention.retention_sweeper import RetentionPolicy, RetentionSweeper
from perdure.starter.visibility.listing import RunFilter, scan_runs
from tests.integration.client import app
from tests.integration.client.app import Relay
from tests.support.polling import wait_until

DAY = timedelta(days=1)
DAY_MS = 86_400_000


def is_scratch(run):
    return "scratch" in run.tags


async def async_rule(run):
    return False


async def list_ids(client):
    """Omits archived runs."""
    return sorted([run.workflow_id async for run in scan_runs(client.reader, RunFilter())])


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


async def run_sweepers(env, **policy):
    """Runs two sweepers concurrently."""
    sweepers = [RetentionSweeper(env.client.session, RetentionPolicy(**policy)) for _ in range(2)]
    await asyncio.gather(*(sweeper.sweep_once() for sweeper in sweepers))


async def test_the_engine_archives_and_deletes_automatically(engine, tmp_path):
    policy = {
        "archive_url": str(tmp_path / "archive"),
        "archive_after": timedelta(0),
        "delete_if": f"{__name__}:is_scratch",
    }
    async with engine(app, **policy) as client:
        await client.start(app.Cart, id="open", tags=["scratch"])
        await client.run(app.doubling, 1, id="temporary", tags=["scratch"])
        archived = await client.start(app.doubling, 2, id="../archived")
        await archived.result()
        history = await archived.history()
        await wait_until(lambda: list_ids(client), predicate=lambda ids: ids == ["open"])

        assert await archived.result() == await client.handle(archived.id).result() == 4
        assert await archived.history() == history
        assert await archived.history(after=2, limit=2) == history[2:4]
        run = await archived.describe()
        assert (run.archived, run.status, run.result) == (True, "completed", 4)
        with pytest.raises(perdure.AlreadyStarted):
            await client.start(app.doubling, 3, id=archived.id)
        assert await client.run(app.doubling, 3, id=archived.id, if_exists="attach") == 4
        with pytest.raises(perdure.WorkflowClosed):  # as for a closed run in the store
            await client.start(app.doubling, 3, id=archived.id, if_exists="attach", signal="put")
        with pytest.raises(perdure.WorkflowNotFound):
            await client.handle("temporary").describe()
        with pytest.raises(perdure.WorkflowNotFound):
            await client.handle(archived.id, run_id="../..").describe()
        await archived.delete()
        assert list_files(tmp_path / "archive") == []


async def test_archiving_changes_no_listing(perdure_env, tmp_path):
    async def list_all(**filters):
        runs, page = [], await client.list_page(limit=2, **filters)
        while page.cursor:
            runs += page.runs
            page = await client.list_page(limit=2, cursor=page.cursor, **filters)
        assert runs + page.runs == [run async for run in client.list(**filters)]
        return runs + page.runs

    async with perdure_env(app, archive_url=str(tmp_path)) as env:
        client = env.client
        for index, gap_s in enumerate([0, 1, 60, 0, DAY.total_seconds(), 3_600]):
            await client.run(app.echo, "text", tags=[f"group-{index % 2}", "all"])
            await client.start(app.Cart, tags=["all"])
            await (await client.start(app.Cart)).terminate()
            await env.advance(gap_s)
        await client.run(app.echo, "too recent to archive")
        runs = await list_all()
        all_filters = [
            {},
            {"status": ["terminated", "running"]},
            {"type": "echo", "tags": ["all", "group-1"]},
            {"since": runs[12].started, "until": runs[2].started},
            {"tags": ["unused"]},
        ]
        expected = [await list_all(**filters) for filters in all_filters]
        await run_sweepers(env, archive_after_ms=60_000)
        assert len(await list_ids(client)) == 7
        assert [await list_all(**filters) for filters in all_filters] == expected
        assert await client.repair("retry", status="terminated", dry_run=True) == []

        (tmp_path / "default/started").rename(tmp_path / "moved")
        (tmp_path / "default/started").symlink_to("started")  # reading it now fails
        assert [run async for run in client.list(limit=1)] == runs[:1]
        assert len(await list_all(status="running")) == 6


def test_the_default_policy_removes_nothing():
    assert build_retention_policy(Settings()) == RetentionPolicy()


@pytest.mark.parametrize("rule", ["is_scratch", "nowhere:rule", f"{__name__}:async_rule"])
def test_an_invalid_delete_if_is_rejected(rule):
    with pytest.raises(perdure.SettingsError, match="PERDURE_DELETE_IF"):
        build_retention_policy(Settings(delete_if=rule))


async def test_ages_count_from_the_close_and_apply_to_archived_runs(perdure_env, tmp_path):
    policy = {"archive_after_ms": DAY_MS, "delete_after_ms": 10 * DAY_MS}
    async with perdure_env(app, archive_url=str(tmp_path)) as env:
        await env.client.run(app.sleeping, 5 * DAY.total_seconds(), id="long")
        await run_sweepers(env, **policy)
        assert await list_ids(env.client) == ["long"]
        await env.advance(2 * DAY)
        await run_sweepers(env, **policy)
        assert (await env.client.handle("long").describe()).archived
        await env.advance(9 * DAY)
        await run_sweepers(env, **policy)
        assert list_files(tmp_path) == []
        await env.client.run(app.echo, "the id is reusable", id="long")


async def test_an_open_workflows_earlier_runs_are_archived_but_not_its_children(
    perdure_env, tmp_path
):
    async with perdure_env(app, archive_url=str(tmp_path)) as env:
        parent = await env.client.start(app.parent, id="parent")
        relay = await env.client.start(Relay, 2, "done", id="relay", signal=Relay.step)
        await env.advance(DAY)
        await run_sweepers(env, archive_after_ms=0)
        assert await list_ids(env.client) == ["child", "parent", "relay"]
        assert (await env.client.handle("relay", run_id=relay.run_id).describe()).archived
        assert await asyncio.gather(relay.result(), relay.signal(Relay.step)) == ["done", None]

        await parent.terminate()
        await env.advance(1)
        await run_sweepers(env, archive_after_ms=0)
        assert await list_ids(env.client) == []
        assert await relay.result() == "done"
        await relay.delete()
        assert await env.client.session.run_repository.list_runs("relay") == []


async def test_a_blob_is_deleted_with_the_last_run_that_references_it(perdure_env, tmp_path):
    text = "x" * 5000
    async with perdure_env(app, blob_url=str(tmp_path), payload_limit=1024) as env:
        first = await env.client.start(app.echo, text, id="same")
        await first.result()
        await env.client.run(app.echo, text, id="same", if_exists="rerun")
        await env.client.handle("same", run_id=first.run_id).delete()
        assert await env.client.handle("same").result() == text
        await run_sweepers(env, delete_after_ms=0)
        assert list_files(tmp_path) == []


async def test_a_run_stays_in_the_store_if_archiving_fails(perdure_env, tmp_path):
    (tmp_path / "default").write_text("a file where a directory is expected")
    async with perdure_env(app, archive_url=str(tmp_path)) as env:
        await env.client.run(app.echo, "text")
        with pytest.raises(perdure.Unavailable, match="PERDURE_ARCHIVE_URL"):
            await RetentionSweeper(
                env.client.session, RetentionPolicy(archive_after_ms=0)
            ).sweep_once()
        assert len(await list_ids(env.client)) == 1


@workflow.define
async def start_named_child(id: str, if_exists: str = "fail") -> int | str:
    try:
        return await workflow.run_child(app.doubling, 2, id=id, if_exists=if_exists)
    except perdure.ChildError as error:
        return type(error.__cause__).__name__


@pytest.mark.parametrize("has_blobs", [False, True])
async def test_a_child_does_not_reuse_an_archived_id(embedded_engine, tmp_path, has_blobs):
    settings = {"archive_url": str(tmp_path / "archive")}
    settings |= {"blob_url": str(tmp_path / "blobs")} if has_blobs else {}
    async with embedded_engine(app, start_named_child, **settings) as client:
        await client.run(app.doubling, 1, id="payment")
        await RetentionSweeper(client.session, RetentionPolicy(archive_after_ms=0)).sweep_once()
        assert await list_ids(client) == []
        assert await client.run(start_named_child, "payment") == "AlreadyStarted"
        assert await client.run(start_named_child, "other") == 4
        assert await client.run(start_named_child, "payment", "rerun") == 4


async def test_a_backfill_skips_an_archived_firing(perdure_env, tmp_path):
    async with perdure_env(app, archive_url=str(tmp_path)) as env:
        client, first = env.client, datetime(2020, 1, 1, tzinfo=UTC)
        await client.schedules.create("daily", app.doubling, 1, cron="@daily")
        [archived_id] = await client.schedules.backfill("daily", first, first)
        await client.schedules.update("daily", priority=1)  # its run that started the child closes
        await env.advance(DAY)
        await run_sweepers(env, archive_after_ms=0)
        run_id = (await client.handle(archived_id).describe()).run_id
        assert archived_id not in await list_ids(client)
        _, new_id = await client.schedules.backfill("daily", first, first + DAY)
        await env.advance(DAY)
        assert await client.handle(new_id).result() == 2
        assert (await client.handle(archived_id).describe()).run_id == run_id
