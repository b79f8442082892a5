"""A fork's source history is read outside the coordinator's batches."""

import asyncio
import contextlib

import pytest

from perdure.shared.protocol.requests import DeleteRun, ErrorCode, Fork
from perdure.shared.protocol.value_types import RunRef
from tests.integration.coordinator import app
from tests.integration.coordinator.harness import Harness


@contextlib.asynccontextmanager
async def block_fork(monkeypatch, workflow_id):
    """Blocks a fork of the closed run "source" in its history read.

    Yields the harness, a client, and a function that unblocks the read and returns the reply.
    """
    async with Harness(app) as harness:
        coordinator = await harness.start_coordinator(shards=1)
        await harness.start_decider()
        await harness.start_worker()
        client = await harness.open_client()
        await client.run(app.run_one_activity, 7, id="source")
        source = RunRef("source", (await client.reader.get_run("source")).run_id)
        read_logs, is_blocked, is_unblocked = harness.store.logs, asyncio.Event(), asyncio.Event()

        async def block_first_read(ranges):
            if not is_blocked.is_set():
                is_blocked.set()
                await is_unblocked.wait()
            return await read_logs(ranges)

        async def finish_fork():
            assert not fork_task.done()
            assert coordinator.get_idle_deadline_ms() is None
            is_unblocked.set()
            return await fork_task

        monkeypatch.setattr(harness.store, "logs", block_first_read)
        request = Fork("fork", workflow_id, source, 1)
        fork_task = asyncio.create_task(client.rpc_client.send_request(request))
        harness.callback(is_unblocked.set)
        async with asyncio.timeout(30):
            await is_blocked.wait()
            yield harness, client, finish_fork


async def test_other_runs_progress_while_a_forks_source_is_read(monkeypatch):
    async with block_fork(monkeypatch, "copy") as (_, client, finish_fork):
        assert await client.run(app.fan_out, 5) == 10
        assert (await finish_fork()).error_code is None
        assert await client.handle("copy").result() == 7


@pytest.mark.parametrize("workflow_id", ["copy", "source"])
async def test_a_source_that_is_deleted_during_the_read_is_not_found(monkeypatch, workflow_id):
    async with block_fork(monkeypatch, workflow_id) as (harness, client, finish_fork):
        other_client = await harness.open_client()
        reply = await other_client.rpc_client.send_request(DeleteRun("delete", "source"))
        assert reply.error_code is None
        assert (await finish_fork()).error_code is ErrorCode.NOT_FOUND
        assert await client.reader.get_run(workflow_id) is None
