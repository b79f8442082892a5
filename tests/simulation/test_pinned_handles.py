"""A handle with a `run_id` affects only that run."""

import asyncio

import pytest

from perdure import WorkflowClosed, WorkflowNotFound
from tests.simulation.run import simulate_script
from tests.support.checkers.app import Mailbox


def test_a_handle_that_is_pinned_to_a_past_run_does_not_reach_the_latest_run():
    async def run_script(cluster, client):
        first = await client.start(Mailbox, 9, ["first:0", "end"], id="id")
        await first.result()
        latest = await client.start(Mailbox, 9, ["latest:0"], id="id", if_exists="rerun")
        pinned = client.handle("id", run_id=first.run_id)
        for call in (
            pinned.pause,
            pinned.resume,
            pinned.retry_now,
            lambda: pinned.update(Mailbox.add, "u:0", False),
            lambda: client.handle("id", run_id="0" * 16).query(Mailbox.contents),
        ):
            with pytest.raises(WorkflowNotFound):
                await call()
        assert await pinned.query(Mailbox.contents) == ["first:0", "end"]
        await latest.signal(Mailbox.put, "end")
        assert await latest.result() == ["latest:0", "end"]
        assert await pinned.query(Mailbox.contents) == ["first:0", "end"]

    assert simulate_script(run_script).violations == []


def test_a_pinned_query_and_update_do_not_follow_continue_as_new():
    async def run_script(cluster, client):
        [decider] = cluster.list_ready_nodes("decider")
        handle = await client.start(Mailbox, 1, [], id="id")
        pinned = client.handle("id", run_id=handle.run_id)
        await asyncio.sleep(2)
        decider.pause()
        await handle.signal(Mailbox.put, "a:0")  # the run continues as new when it receives this
        query = asyncio.create_task(pinned.query(Mailbox.contents))
        update = asyncio.create_task(pinned.update(Mailbox.add, "u:0", False))
        await asyncio.sleep(0.5)
        await handle.signal(Mailbox.put, "end")
        decider.resume()
        with pytest.raises(WorkflowClosed):
            await update
        assert await query == ["a:0"]
        assert await handle.result() == ["a:0", "end"]

    assert simulate_script(run_script).violations == []
