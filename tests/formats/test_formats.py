"""The stores that earlier releases wrote are still readable, and their open runs finish."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import redis

from perdure import SettingsError, WorkflowFailed
from perdure.decider.replay.replay_check import check_history
from perdure.engine.roles import run_all_roles
from perdure.engine.store_copy import copy_namespace
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.storage.store_reader import FORMAT_VERSION
from perdure.starter.visibility.export import event_from_json
from tests.formats import app
from tests.support.postgres_server import PostgresServer
from tests.support.servers import RedisServer

VERSION_DIRECTORIES = sorted(Path(__file__).parent.glob("v[0-9]"))
for_all_versions = pytest.mark.parametrize(
    "directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name
)


def decompress_file(source, target):
    target.write_bytes(gzip.decompress(source.read_bytes()))
    return target


@pytest.fixture
def sqlite_settings(directory, tmp_path):
    return Settings(db=str(decompress_file(directory / "sqlite.db.gz", tmp_path / "old.db")))


@pytest.fixture
def redis_settings(directory, amqp_url):
    server = RedisServer(appendonly="no")  # otherwise Redis would not load the dump
    decompress_file(directory / "redis.rdb.gz", server.directory / "dump.rdb")
    with server:
        yield Settings(redis_url=server.url, amqp_url=amqp_url, accept_data_loss=True)


@for_all_versions
@pytest.mark.parametrize("settings_fixture", ["sqlite_settings", "redis_settings"])
async def test_closed_runs_are_readable_and_open_runs_finish(directory, settings_fixture, request):
    await assert_runs_finish(request.getfixturevalue(settings_fixture))


@for_all_versions
async def test_runs_finish_after_a_copy_from_a_file_to_postgres(sqlite_settings, amqp_url):
    with PostgresServer() as server:
        await copy_namespace(sqlite_settings.db, server.url, Settings(), print)
        await assert_runs_finish(Settings(store_url=server.url, amqp_url=amqp_url))


@for_all_versions
async def test_runs_finish_after_a_copy_from_redis_to_a_file(redis_settings, tmp_path):
    settings = Settings(db=str(tmp_path / "copy.db"))
    await copy_namespace(redis_settings.redis_url, settings.db, settings, print)
    await assert_runs_finish(settings)


async def assert_runs_finish(settings):
    async with run_all_roles(settings, App(app), queues=["default", app.LATER]) as client:
        assert [run.id async for run in client.list(tags=["kept"])] == ["billed"]
        for workflow_id in "billed", "undecided":
            assert await client.handle(workflow_id, workflow=app.bill).result() == app.INVOICE
        with pytest.raises(WorkflowFailed) as raised:
            await client.handle("declined").result()
        assert type(raised.value.__cause__) is app.Declined
        assert raised.value.__cause__.details == {"short": 5}

        assert (await client.handle("drawn").result())[-1] == "resumed"
        assert await client.handle("wide").result() == 6 * 300 + 1
        if await client.reader.get_run("conversation"):  # recorded from format 2
            assert await client.handle("conversation").result() == [13_500, 13_503]
        if await client.reader.get_run("labelled"):  # recorded from format 3
            await assert_streams_are_whole(client)
            await client.handle("labelled").result()
            where = 'customer == "c-42" and due > "2030-01-01" and paid == True'
            assert [run.id async for run in client.list(where=where)] == ["labelled"]
            assert await client.count(where="total > 0") == 0
        assert await client.handle("sleeper").result() == "awake"
        assert await client.handle("graph").result() == {"a": [], "b": ["a"]}
        assert await client.handle("account").update("deposit", 1) == 17
        await client.handle("account").signal("close")
        assert await client.handle("booking").result() == 17
        assert await client.handle(await client.schedules.trigger("yearly")).result() == "awake"


async def assert_streams_are_whole(client):
    for workflow_id in "closed-stream", "open-stream":
        await client.handle(workflow_id).result()
        values = [item.value async for item in client.handle(workflow_id).read_stream("numbers")]
        assert values == list(range(20_004))


async def test_streams_of_format_2_are_readable_and_can_grow(tmp_path):
    db = decompress_file(Path(__file__).with_name("v2-streams.db.gz"), tmp_path / "old.db")
    settings = Settings(db=str(db))
    async with run_all_roles(settings, App(app), queues=["default", app.LATER]) as client:
        await assert_streams_are_whole(client)


@for_all_versions
async def test_recorded_histories_replay(directory):
    files = sorted(directory.glob("histories/*.json"))
    assert files
    for file in files:
        events = [event_from_json(event) for event in json.loads(file.read_text())]
        replay_result = await check_history(App(app), PayloadProcessor(), events)
        assert (file.name, replay_result.status, replay_result.failure) == (file.name, "ok", None)


NEWER_LAYOUT = json.dumps({"format": FORMAT_VERSION + 1}).encode()


async def assert_rejected(settings):
    with pytest.raises(SettingsError, match="upgrade Perdure"):
        async with run_all_roles(settings, App(app)):
            pass


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES[-1:])
async def test_a_file_in_a_newer_format_is_rejected_unmodified(sqlite_settings):
    with closing(sqlite3.connect(sqlite_settings.db, autocommit=True)) as db:
        db.execute("UPDATE fields SET value = ? WHERE key = 'layout'", [NEWER_LAYOUT])
    before = Path(sqlite_settings.db).read_bytes()
    await assert_rejected(sqlite_settings)
    assert Path(sqlite_settings.db).read_bytes() == before


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES[-1:])
async def test_a_redis_in_a_newer_format_is_rejected_unmodified(redis_settings):
    with redis.Redis.from_url(redis_settings.redis_url) as server:
        server.hset("perdure:default:{catalog}:layout", "layout", NEWER_LAYOUT)
        change_count = server.info()["rdb_changes_since_last_save"]
        await assert_rejected(redis_settings)
        assert server.info()["rdb_changes_since_last_save"] == change_count
