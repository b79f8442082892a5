"""Every reader of a history sees the whole payloads of events that are stored as deltas."""

import json
import random
from base64 import b64encode
from contextlib import aclosing
from datetime import timedelta

import pytest
import redis

import perdure
from perdure import Failure, activity, workflow
from perdure.decider import service
from perdure.decider.sticky_cache import StickyCache
from perdure.engine.store_copy import copy_namespace
from perdure.shared.config.settings import Settings
from perdure.shared.protocol import keys
from perdure.shared.storage.compressed_events import is_compressed
from tests.support.polling import wait_until

MESSAGE_LENGTH = 2_200
LATER = "later"
failing_turns = set()


def build_messages(turns):
    """Base64 of random bytes: compression alone cannot shrink it."""
    return [b64encode(random.Random(t).randbytes(MESSAGE_LENGTH * 3 // 4)).decode() for t in turns]


@activity.define
async def reply(messages: list[str]) -> str:
    if len(messages) in failing_turns:
        raise Failure("injected")
    return build_messages([len(messages)])[0]


@activity.define
async def echo(messages: list[str]) -> list[str]:
    return messages


@workflow.define
async def converse(turn_count: int, last_queue: str = "default") -> list[str]:
    messages = []
    for _ in range(turn_count):
        messages.append(await reply(messages))
    return await echo.with_options(queue=last_queue)(messages)


APP = reply, echo, converse


async def read_stored_entries(client, handle):
    shard = await client.reader.get_shard_index(handle.id)
    key = keys.build_history_key(handle.id, handle.run_id)
    return (await client.store.logs([(shard, key, 0, 9_999)]))[0]


async def test_200_turns_take_under_3_mb_in_the_store_and_in_the_archive(engine, tmp_path):
    async with engine(APP) as client:
        handle = await client.start(converse, 200, id="chat")
        assert await handle.result() == build_messages(range(200))
        assert sum(map(len, await read_stored_entries(client, handle))) < 1_500_000
        history = await handle.history()
        assert await handle.history(after=len(history) - 9) == history[-9:]
    assert sum(path.stat().st_size for path in tmp_path.glob("perdure.db*")) < 3_000_000

    async with engine(APP, archive_url=str(tmp_path / "old"), archive_after=timedelta(0)) as client:
        handle = client.handle("chat")
        await wait_until(handle.describe, predicate=lambda run: run.archived)
        assert await handle.history() == history
    assert sum(path.stat().st_size for path in tmp_path.glob("old/**")) < 1_000_000


async def test_an_open_run_continues_in_new_processes_and_in_a_copy(embedded_engine, tmp_path):
    async with embedded_engine(APP) as client:
        handle = await client.start(converse, 20, LATER, id="chat")
        await wait_until(client.queues, predicate=lambda infos: LATER in [i.queue for i in infos])
        assert is_compressed((await read_stored_entries(client, handle))[-1])
    source, copy = str(tmp_path / "perdure.db"), str(tmp_path / "copy.db")
    await copy_namespace(source, copy, Settings(), print)
    for db in source, copy, copy:  # The last one reads the result of a closed run.
        async with perdure.embedded(APP, db=db, queues=["default", LATER]) as client:
            assert await client.handle("chat").result() == build_messages(range(20))


async def test_lua_decodes_a_compressed_event(services_engine, redis_url):
    """The documented `redis-cli` line decodes every entry in this way."""
    async with services_engine(APP) as client:
        handle = await client.start(converse, 4, id="chat")
        await handle.result()
        entry = (await read_stored_entries(client, handle))[-1]
    with redis.Redis.from_url(redis_url) as server:
        fields = json.loads(server.eval("return cjson.encode(cmsgpack.unpack(ARGV[1]))", 0, entry))
    assert fields["type"] == "CompressedEvent"
    assert fields["event_type"] == "WorkflowExecutionCompleted"


async def test_watch_fork_and_retry(engine, request):
    failing_turns.add(10)
    request.addfinalizer(failing_turns.clear)
    async with engine(APP) as client:
        handle = await client.start(converse, 12, id="chat")
        async with aclosing(handle.watch()) as updates:
            watched_events = [update.event async for update in updates]
        with pytest.raises(perdure.WorkflowFailed, match="injected"):
            await handle.result()
        assert watched_events == await handle.history()

        failing_turns.clear()
        for copy in await handle.fork(40), await handle.retry():
            assert await copy.result() == build_messages(range(12))
            assert sum(map(len, await read_stored_entries(client, copy))) < 36 * MESSAGE_LENGTH


@pytest.mark.parametrize("max_runs", [0, 10], ids=["evicted", "cached"])
async def test_a_decider_is_not_sent_its_large_inputs_back(embedded_engine, monkeypatch, max_runs):
    inputs, handle_task = [], service.Decider._handle_decision_task

    def record_inputs(decider, sender, task):
        inputs.extend(event.input for event in task.events if event.type == "ActivityTaskScheduled")
        handle_task(decider, sender, task)

    monkeypatch.setattr(service.Decider, "_handle_decision_task", record_inputs)
    monkeypatch.setattr(service, "StickyCache", lambda: StickyCache(max_runs))
    async with embedded_engine(APP) as client:
        assert await client.run(converse, 5) == build_messages(range(5))
    assert [text is None for text in inputs] == [False, False, True, True, True, True]
