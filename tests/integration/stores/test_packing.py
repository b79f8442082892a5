"""Closed runs take little of Redis's memory, and read as before."""

import asyncio
import json
import shutil

import msgspec
import pytest
import redis

from perdure import activity, workflow
from perdure.coordinator import history_packer
from perdure.engine.roles import run_all_roles
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.protocol.events import encode_event
from perdure.starter.retention.deletion import archive_run
from tests.integration.stores import helpers
from tests.support import server_binaries
from tests.support.polling import wait_until
from tests.support.servers import RedisServer

RUN_COUNT = 200


@activity.define
async def increment(number: int) -> int:
    return number + 1


@workflow.define
class FiveSteps:
    number = 0

    async def run(self, number: int) -> int:
        self.number = number
        for _ in range(5):
            self.number = await increment(self.number)
        return self.number

    @workflow.query
    def get_number(self) -> int:
        return self.number


APP = App(increment, FiveSteps)


@pytest.fixture
def settings(amqp_url, namespace):
    with RedisServer() as server:
        yield Settings(redis_url=server.url, amqp_url=amqp_url, namespace=namespace)


@pytest.fixture
def admin(settings):
    with redis.Redis.from_url(settings.redis_url) as admin:
        yield admin


def list_history_lengths(admin):
    return [admin.llen(key) for key in admin.keys("*:history:*")]


async def test_a_closed_run_takes_under_2_kb_and_reads_as_before(settings, admin, monkeypatch):
    async with run_all_roles(settings, APP) as client:
        assert await client.run(FiveSteps, 0, id="order-1001") == 5
        handle = client.handle("order-1001")
        history = await handle.history()
        await asyncio.gather(*(client.run(FiveSteps, n) for n in range(RUN_COUNT - 1)))
        monkeypatch.setattr(history_packer, "DELAY_MS", 0)
        await wait_until(lambda: list_history_lengths(admin) == [1] * RUN_COUNT)
        await wait_until(lambda: admin.keys("*{catalog}:memory"), "a sample for `perdure doctor`")

        run_keys = [
            key for name in ("history:", "state:", "runs") for key in admin.keys(f"*}}:{name}*")
        ]
        assert sum(admin.memory_usage(key, samples=0) for key in run_keys) / RUN_COUNT <= 2_000
        assert await handle.history() == history
        assert await handle.history(after=3, limit=2) == history[3:5]
        assert await handle.result() == await handle.query(FiveSteps.get_number) == 5
        assert await client.run(FiveSteps, 9, id=handle.id, if_exists="attach") == 5
        assert await (await handle.fork(10)).result() == 5
        if server_binaries.find_binary("redis-cli"):
            options = f"--raw -u {settings.redis_url}"
            printed = json.loads(helpers.run_documented_command(options, settings.namespace))
            assert printed == [msgspec.msgpack.decode(encode_event(event)) for event in history]
        await handle.delete()
        assert admin.keys("*:history:order-1001:*") == []


async def test_format_1_is_packed_only_by_migrate(settings, admin, processes, tmp_path):
    layout_key = f"perdure:{settings.namespace}:{{catalog}}:layout"
    admin.hset(layout_key, "layout", json.dumps({"format": 1, "shards": 16}))
    settings = msgspec.structs.replace(settings, archive_url=str(tmp_path))
    async with run_all_roles(settings, APP) as client:
        await client.run(FiveSteps, 0, id="archived")
        await archive_run(client.session, await client.reader.get_run("archived"))
        shutil.rmtree(tmp_path / settings.namespace / "started")  # release 0.1.0 had no such index
        await client.run(FiveSteps, 0, id="stored")
        history = await client.handle("stored").history()
    assert list_history_lengths(admin) == [len(history)]  # although a coordinator packs as it stops

    async with run_all_roles(settings, APP) as client:
        names = "redis_url", "amqp_url", "namespace", "archive_url"
        variables = {f"PERDURE_{name.upper()}": getattr(settings, name) for name in names}
        command = processes.start("migrate", **variables)
        assert await asyncio.to_thread(command.wait) == 0, command.log
        assert "packed the histories of 1 closed run" in command.log
        assert list_history_lengths(admin) == [1]
        assert await client.handle("stored").history() == history
        assert [run.id async for run in client.list()] == ["stored", "archived"]
