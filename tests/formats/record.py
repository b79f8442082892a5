"""Records stores in the current format: `python -m tests.formats.record`, once for each version."""

import asyncio
import gzip
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from perdure import Graph
from perdure.engine.roles import run_all_roles
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.storage.store_reader import FORMAT_VERSION
from perdure.starter.visibility.export import event_to_json
from tests.formats import app
from tests.support.servers import RabbitServer, RedisServer


async def populate_store(settings):
    """Creates closed runs, and open runs with each type of pending item. Returns the histories."""
    async with run_all_roles(settings, App(app), drain_timeout_s=0) as client:
        await client.run(app.bill, app.INVOICE, id="billed", tags=["kept"])
        await client.start(app.declined, id="declined")
        await client.start(app.drawn, id="drawn")
        await client.start(app.wide, 6, id="wide")
        await client.start(app.conversation, 3, id="conversation")
        await client.run(app.narrated, "default", id="closed-stream")
        await client.start(app.narrated, app.LATER, id="open-stream")
        await client.start(app.labelled, id="labelled", attributes={"customer": "c-42"})
        await client.start(app.booking, id="booking", timeout=app.CENTURY_S)
        await client.start(app.bill, app.INVOICE, id="undecided", queue=app.LATER)
        graph = Graph()
        graph.add("a", app.task)
        graph.add("b", app.task, after="a", queue=app.LATER)
        await client.start(graph, id="graph")
        await client.schedules.create("yearly", app.sleeper, 0, cron="0 0 1 1 *")
        await client.schedules.pause("yearly")
        await asyncio.sleep(1)
        await client.handle("account").update("deposit", 5)
        await client.start(app.sleeper, 2, id="sleeper")
        await asyncio.sleep(0.5)
        return {
            run.id: [event_to_json(event) for event in await client.handle(run.id).history()]
            async for run in client.list()
        }


async def record_stores(output_directory):
    (output_directory / "histories").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        db = Path(temporary_directory, "recorded.db")
        histories = await populate_store(Settings(db=str(db), name="recorder"))
        with closing(sqlite3.connect(db, autocommit=True)) as connection:
            connection.execute("VACUUM")
        (output_directory / "sqlite.db.gz").write_bytes(gzip.compress(db.read_bytes(), mtime=0))
    for workflow_id in "billed", "declined", "drawn", "wide", "booking", "account", "sleeper":
        lines = ",\n".join(
            json.dumps(event, ensure_ascii=False) for event in histories[workflow_id]
        )
        (output_directory / "histories" / f"{workflow_id}.json").write_text(f"[\n{lines}\n]\n")
    with RedisServer() as redis, RabbitServer() as rabbit:
        await populate_store(Settings(redis_url=redis.url, amqp_url=rabbit.url, name="recorder"))
        redis.create_client().save()
        dump = (redis.directory / "dump.rdb").read_bytes()
        (output_directory / "redis.rdb.gz").write_bytes(gzip.compress(dump, mtime=0))


if __name__ == "__main__":
    # A traceback would contain the recording machine's paths.
    with mock.patch("traceback.StackSummary.format", return_value=[]):
        asyncio.run(record_stores(Path(__file__).with_name(f"v{FORMAT_VERSION}")))
