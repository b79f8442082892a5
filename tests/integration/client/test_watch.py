"""Resuming a watch of one workflow, and recovering the lost messages of a namespace watch."""

import asyncio
from contextlib import aclosing

import pytest

import perdure
from perdure import workflow
from perdure.shared.protocol import event_feed
from perdure.starter.visibility import watch
from perdure.testing import environment


@workflow.define
async def count_down(count: int, fails: bool = False) -> None:
    if count:
        workflow.continue_as_new(count - 1)
    if fails:
        raise perdure.Failure("failed")


async def list_cursors(events):
    return [event.cursor async for event in events]


async def test_a_watch_resumes_exactly_after_the_workflow_has_continued():
    async with environment(count_down) as env:
        handle = await env.client.start(count_down, 2)
        await handle.result()
        events = [event async for event in handle.watch()]
        cursors = [event.cursor for event in events]
        assert len({event.run_id for event in events}) == 3
        assert await list_cursors(handle.watch(after=3)) == cursors[3:]
        for count, cursor in enumerate(cursors, 1):
            assert await list_cursors(env.client.watch(handle.id, after=cursor)) == cursors[count:]


@pytest.mark.parametrize(
    ("after", "error_type", "message"),
    [
        (3, ValueError, "after=3 is ambiguous"),
        (-1, ValueError, "cursor or an event id"),
        ("3", ValueError, "cursor or an event id"),
        ("other-run:3", perdure.WorkflowNotFound, "other-run"),
    ],
)
async def test_a_position_that_names_no_single_event_is_rejected(after, error_type, message):
    async with environment(count_down) as env:
        await env.client.run(count_down, 1, id="counter")
        with pytest.raises(error_type, match=message):
            await anext(env.client.handle("counter").watch(after))


async def test_a_watch_follows_a_retry_of_the_started_run():
    async with environment(count_down) as env:
        handle = await env.client.start(count_down, 0, True)
        with pytest.raises(perdure.WorkflowFailed):
            await handle.result()
        retry = await handle.retry()
        assert {event.run_id async for event in handle.watch()} == {retry.run_id}


async def test_a_namespace_watch_reads_lost_messages_from_the_store(engine, monkeypatch):
    put = watch._CommitBuffer.put

    def drop_some(buffer, commit):
        if (commit.feed_index or 0) % 5 == 0:
            put(buffer, commit)

    monkeypatch.setattr(event_feed, "SEGMENT_LENGTH", 2)
    monkeypatch.setattr(watch._CommitBuffer, "put", drop_some)
    async with engine(count_down) as client, aclosing(client.watch()) as items:
        first_item = asyncio.ensure_future(anext(items))
        while not first_item.done():
            await client.run(count_down, 0)
        handle = await client.start(count_down, 6)
        expected = [item async for item in handle.watch()]
        received = (item async for item in items if item.workflow_id == handle.id)
        assert [await anext(received) for _ in expected] == expected
