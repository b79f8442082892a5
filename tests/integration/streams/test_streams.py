import asyncio
import itertools
from contextvars import copy_context
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import perdure
from perdure import activity, testing, workflow
from perdure.shared.protocol import limits
from tests.integration.applications.conftest import any_engine as any_engine
from tests.integration.streams import app
from tests.integration.streams.support import get_value, read_items, read_values, take_values
from tests.support.polling import wait_until


@dataclass
class Usage:
    token_count: int
    price: Decimal


async def test_items_arrive_in_order_from_every_kind_of_activity(any_engine):
    values = [*range(3_000), "two\nlines", "", "~codec:", None, {"a": [1.5]}, "é" * 100_000]
    async with any_engine(app) as client:
        for name in "write_async", "write_in_thread", "write_in_process":
            handle = await client.start(app.write_values, name, values)
            assert await read_values(handle) == values
            assert await read_values(handle, "status") == ["started", "finished"]
            assert await read_values(handle, "unused") == []
            assert len(await handle.history()) == 11


async def test_every_cursor_resumes_after_its_item_across_continue_as_new(any_engine):
    async with any_engine(app) as client:
        handle = await client.start(app.count_down, 2)
        items = await read_items(handle)
        expected = [f"{writer} {n}" for n in (2, 1, 0) for writer in ("workflow", "activity")]
        assert [item.value for item in items] == expected
        assert await read_items(client.handle(handle.id)) == items
        for index, item in enumerate(items, 1):
            assert await read_items(client.handle(handle.id), after=item.cursor) == items[index:]


async def test_failed_attempt_resets_only_the_readers_that_received_its_items(any_engine, tmp_path):
    scripts = [["a", "b", "c", "wait:1", "raise"], ["A", "B"]]
    async with any_engine(app) as client:
        handle = await client.start(app.run_scripts, str(tmp_path), [scripts])
        live_items = handle.read_stream("tokens")
        first = await anext(live_items)
        assert await take_values(live_items, 2) == ["b", "c"]
        (tmp_path / "1").touch()
        reset, *rest = [item async for item in live_items]
        assert (reset.is_reset, reset.value) == (True, 3)
        assert [item.value for item in rest] == ["A", "B"]
        assert await read_values(handle) == ["A", "B"]
        assert await read_values(handle, after=first.cursor) == [-1, "A", "B"]
        assert await read_values(handle, after=reset.cursor) == ["A", "B"]


async def test_values_keep_their_types():
    values = [Usage(3, Decimal("0.10")), (1, b"\0"), datetime(2030, 1, 1, tzinfo=UTC)]

    @activity.define
    async def write_typed_values() -> None:
        for value in values:
            activity.write_stream("tokens", value)
        activity.write_stream("usage", {"token_count": 3, "price": "0.10"})

    @workflow.define
    async def call_writer() -> None:
        await write_typed_values()

    async with testing.environment(call_writer, write_typed_values) as env:
        handle = await env.client.start(call_writer)
        assert await read_values(handle) == values
        assert await read_values(handle, "usage", item_type=Usage) == values[:1]
        with pytest.raises(perdure.PayloadError, match="an item of stream 'usage'"):
            await read_values(handle, "usage", item_type=int)


async def test_test_kit_skips_time_for_a_reader():
    async with testing.environment(app) as env:
        handle = await env.client.start(app.count_down, 1, 86_400)
        assert len(await read_values(handle)) == 4


async def test_reset_with_several_writers_redelivers_the_other_items(embedded_engine, tmp_path):
    first = [["a1", "wait:b1", "a2", "wait:b2", "raise"], ["A1"]]
    second = [["wait:a1", "b1", "wait:a2", "b2"]]
    async with embedded_engine(app) as client:
        handle = await client.start(app.run_scripts, str(tmp_path), [first, second])
        items = []
        async for item in handle.read_stream("tokens"):
            items.append(item)
            (tmp_path / str(item.value)).touch()
        assert list(map(get_value, items)) == ["a1", "b1", "a2", "b2", -4, "b1", "b2", "A1"]
        assert await read_values(handle) == ["b1", "b2", "A1"]
        assert await read_values(handle, after=items[1].cursor) == [-2, "b1", "b2", "A1"]


async def test_final_failure_discards_the_items(embedded_engine, tmp_path):
    async with embedded_engine(app) as client:
        handle = await client.start(app.run_scripts, str(tmp_path), [[["a", "fail"]]])
        with pytest.raises(perdure.WorkflowFailed):
            await handle.result()
        assert await read_values(handle) == []


@pytest.mark.parametrize("action", ["cancel", "terminate"])
async def test_stopped_attempt_keeps_its_items_until_a_retry(embedded_engine, tmp_path, action):
    async with embedded_engine(app) as client:
        handle = await client.start(app.run_scripts, str(tmp_path), [[["a", "wait:1", "b"]]])
        live_items = handle.read_stream("tokens")
        first = await anext(live_items)
        await getattr(handle, action)()
        assert [item async for item in live_items] == []
        assert await read_values(handle) == ["a"]
        retried = await handle.retry(force=True)
        (tmp_path / "1").touch()
        assert await read_values(retried) == ["a", "b"]
        assert await read_values(retried, after=first.cursor) == [-1, "a", "b"]


async def test_replay_writes_nothing_twice_and_a_query_cannot_write(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await client.start(app.Echo, id="echo")
        await handle.update(app.Echo.write, "tokens", [1, 2])
        with pytest.raises(perdure.QueryFailed, match="write to a stream"):
            await handle.query(app.Echo.write_in_query)
    async with embedded_engine(app) as client:
        handle = client.handle("echo")
        await handle.update(app.Echo.write, "tokens", [3])
        await handle.signal(app.Echo.close)
        assert await read_values(handle) == [1, 2, 3]
        assert (await handle.describe()).streams == ["tokens"]


async def test_bad_cursor_is_an_error_that_names_the_cause(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await client.start(app.write_values, "write_async", [1, 2], id="first")
        other = await client.start(app.write_values, "write_async", [1, 2])
        cursor = (await read_items(handle))[0].cursor
        cases = [(handle, "status", cursor), (other, "tokens", cursor)]
        cases += [(handle, "tokens", text) for text in ("", "x", 1, cursor[:-1], f"{cursor}\n")]
        cases += [(handle, "tokens", cursor.replace("-0-1-", "-0-2-"))]
        for reader, name, after in cases:
            with pytest.raises(perdure.InvalidCursor, match="expected the cursor of one of its"):
                await read_items(reader, name, after=after)
        rerun = await client.start(app.count_down, 0, id="first", if_exists="rerun")
        assert await read_values(rerun) == ["workflow 0", "activity 0"]
        with pytest.raises(perdure.InvalidCursor, match="from another start"):
            await read_items(rerun, after=cursor)
        await client.handle("first", run_id=handle.run_id).delete()
        with pytest.raises(perdure.InvalidCursor, match="its run has been deleted"):
            await read_items(rerun, after=cursor)
        with pytest.raises(perdure.WorkflowNotFound):
            await read_items(client.handle("absent"))


async def test_writer_gets_an_error_past_a_limit(embedded_engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAM_BYTES", 100)
    with pytest.raises(ValueError, match="a stream's name must have 1 to 256"):
        activity.write_stream("", 1)
    with pytest.raises(perdure.PayloadError, match=r"is 1,048,578 bytes, over the limit"):
        activity.write_stream("tokens", "é" * 2**19)
    async with embedded_engine(app) as client:
        with pytest.raises(perdure.WorkflowFailed, match=r"LimitExceeded.*limit of 100 bytes"):
            await client.run(app.write_values, "write_in_thread", ["x" * 40] * 3)


async def test_attempt_can_catch_a_limit_and_keep_its_items(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAM_BYTES", 32)
    monkeypatch.setattr(limits, "MAX_STREAMS", 1)

    @activity.define(retry=perdure.Retry(1))
    async def write_past_limits() -> None:
        activity.write_stream("tokens", 1)
        activity.write_stream("tokens", 2)
        for name, message in ("tokens", "limit of 32 bytes"), ("other", "limit of 1 streams"):
            with pytest.raises(perdure.LimitExceeded, match=message):
                activity.write_stream(name, 3)

    async with testing.environment(write_past_limits) as env:
        handle = await env.client.start(write_past_limits)
        await handle.result()
        assert await read_values(handle) == [1, 2]


async def test_write_after_the_attempt_has_ended_raises():
    contexts = []

    @activity.define
    async def save_context() -> None:
        contexts.append(copy_context())

    @workflow.define
    async def call_activity() -> None:
        await save_context()

    async with testing.environment(call_activity, save_context) as env:
        await env.client.run(call_activity)
        with pytest.raises(RuntimeError, match="the attempt of activity save_context has ended"):
            contexts[0].run(activity.write_stream, "tokens", 1)


async def test_slow_reader_buffers_a_bounded_amount_and_misses_nothing(embedded_engine):
    values = [f"{index:50000}" for index in range(200)]
    async with embedded_engine(app) as client:
        handle = await client.start(app.Echo)
        items = handle.read_stream("tokens")
        first_item = asyncio.ensure_future(anext(items))
        [[listener]] = await wait_until(lambda: [*client.session.rpc_client._subscribers.values()])
        await handle.update(app.Echo.write, "tokens", ["first"])
        assert (await first_item).value == "first"
        for batch in itertools.batched(values, 4, strict=True):
            await handle.update(app.Echo.write, "tokens", list(batch))
        await handle.signal(app.Echo.close)
        await handle.result()
        entries = [entry for message in listener.__self__.messages for entry in message.entries]
        assert 0 < sum(len(entry.items) for entry in entries) < 1_500_000
        assert [item.value async for item in items] == values


async def test_stuck_run_fails_a_reader_in_the_test_kit():
    async with testing.environment(app) as env:
        handle = await env.client.start(app.count_down, 0, float("nan"))
        with pytest.raises(perdure.WorkflowStuck):
            await read_items(handle)
