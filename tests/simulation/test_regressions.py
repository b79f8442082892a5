"""Races that seeds found. They are scripts, because a change to the engine changes every seed."""

import asyncio

import pytest

from perdure import WorkflowCancelled, WorkflowClosed, WorkflowStuck
from perdure.coordinator import batch_processor
from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.internal_messages import TaskLost
from perdure.shared.protocol.requests import (
    DeleteRun,
    ErrorCode,
    RetryNow,
    Start,
)
from perdure.shared.protocol.task_tokens import decode_token
from perdure.shared.protocol.value_types import RunSpec
from perdure.shared.runtime import Timing
from perdure.shared.store import StoreError
from perdure.starter.retention.deletion import RunDeleter
from tests.simulation.failpoints import Failpoint
from tests.simulation.run import simulate_script
from tests.simulation.store import MemoryStore
from tests.support.checkers import app
from tests.support.checkers.workloads import retry_while_stuck


def assert_no_violations(run_script, **settings):
    assert simulate_script(run_script, **settings).violations == []


def test_a_backlog_beyond_the_cache_leaves_the_coordinator_idle():
    async def run_script(cluster, client):
        [worker] = cluster.list_ready_nodes("worker")
        for workflow in [app.chain] * (worker.role.slots + 1) + [app.payments]:
            await client.start(workflow, 1, 5)
        await asyncio.sleep(2)
        commit_count = len(cluster.store.journal)
        await asyncio.sleep(1)  # every slot is in use, and two routes have a queued task
        assert len(cluster.store.journal) - commit_count < 5

    assert_no_violations(run_script, cache_capacity=0, store_latency_s=0.001)


def test_a_query_waits_for_a_decision_task_whose_deciders_crashed():
    async def run_script(cluster, client):
        def crash_decider_on_next_message():
            for node in cluster.list_ready_nodes("decider"):
                node.role.handle_message = lambda *_, node=node: cluster.crash_node(node, 0)

        crash_decider_on_next_message()
        handle = await client.start(app.Mailbox, 9, [], signal="put", signal_args=["a:0"])
        # The crashes are attributed to this run, because its task is the later one.
        other = await client.start(app.chain, 1, 0)
        query = asyncio.create_task(handle.query(app.Mailbox.contents))
        await asyncio.sleep(3)
        crash_decider_on_next_message()
        assert await query == ["a:0"]
        await handle.terminate()
        assert await retry_while_stuck(other.result) == 0

    assert_no_violations(run_script)


def test_an_update_that_a_reload_dropped_does_not_receive_the_workflow_result():
    async def run_script(cluster, client):
        [coordinator, client_node] = cluster.list_ready_nodes("coordinator", "client")
        handle = await client.start(app.Mailbox, 9, [])
        await handle.pause()
        update = asyncio.create_task(handle.update(app.Mailbox.add, "u:0", False))
        await asyncio.sleep(0.5)
        await handle.signal(app.Mailbox.put, "end")
        coordinator.set_failpoint(Failpoint.LOST_REPLY)
        client_node.transport.send = lambda address, frame: None
        await cluster.start_node("client")
        other_handle = cluster.list_ready_nodes("client")[-1].role.handle(handle.id)
        await other_handle.resume()
        assert await other_handle.result() == ["end"]
        del client_node.transport.send
        with pytest.raises(WorkflowClosed):
            await update

    assert_no_violations(run_script)


def test_a_deletion_succeeds_if_an_earlier_request_already_deleted_the_run():
    async def run_script(cluster, client):
        await client.run(app.chain, 0, 0, id="id")
        run = await client.reader.get_run("id")
        await client.rpc_client.send_request(DeleteRun("earlier", "id", run.run_id))
        async with RunDeleter(client.session) as deleter:
            await deleter.delete(run)
        assert await client.reader.get_run("id") is None

    assert_no_violations(run_script)


def test_a_deletion_in_the_same_batch_as_a_rerun_is_rejected_as_open():
    async def run_script(cluster, client):
        await client.run(app.chain, 0, 0, id="id")
        deletion = DeleteRun("deletion", "id", (await client.reader.get_run("id")).run_id)
        rerun = Start("rerun", "id", RunSpec("chain"), "[0,0]", "rerun")
        _, reply = await _send_in_one_batch(client, rerun, deletion)
        assert reply.error_code is ErrorCode.OPEN
        deletion.request_id = "second deletion"
        assert (await client.rpc_client.send_request(deletion)).error_code is None

    assert_no_violations(run_script)


def test_a_paused_run_releases_the_permit_of_a_task_that_never_started():
    async def run_script(cluster, client):
        [worker] = cluster.list_ready_nodes("worker")
        worker.role.handle_message = lambda *_: None
        paused = await client.start(app.fan_out, 1, 0, "one")
        await asyncio.sleep(1)
        await paused.pause()
        del worker.role.handle_message
        assert await client.run(app.fan_out, 2, 0, "one") == 1
        await paused.resume()

    assert_no_violations(run_script)


def test_a_task_token_stays_valid_if_the_task_is_reported_lost_as_it_is_deferred():
    async def run_script(cluster, client):
        handle = await client.start(app.approval)
        await asyncio.sleep(1)
        [activity] = (await handle.describe()).activities
        [coordinator] = cluster.list_ready_nodes("coordinator")
        coordinator.role._inbox.put(
            "", [TaskLost(decode_token(activity.heartbeat), member_crashed=True)]
        )
        await client.complete_activity(activity.heartbeat, 7)
        assert await handle.result() == 7

    assert_no_violations(run_script)


@pytest.mark.parametrize("bound", ["inputs", "bytes"])
def test_a_batch_of_signals_keeps_its_order_through_a_failed_commit(bound, monkeypatch):
    if bound == "bytes":
        monkeypatch.setattr(batch_processor, "MAX_BATCH_BYTES", 100)
    messages = [f"a:{number}" for number in range(200)]

    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 1_000, [])
        await asyncio.sleep(1.2)
        commit = cluster.store.commit

        async def fail_once(commits):
            if "a:1" not in str(commits):
                return await commit(commits)
            del cluster.store.commit
            raise StoreError("injected")

        cluster.store.commit = fail_once
        await asyncio.gather(*(handle.signal(app.Mailbox.put, message) for message in messages))
        await handle.signal(app.Mailbox.put, "end")
        assert await handle.result() == [*messages, "end"]

    assert_no_violations(run_script, store_latency_s=0.0001)


def test_a_bug_in_an_update_does_not_stop_a_run_whose_coordinator_has_reloaded():
    async def run_script(cluster, client):
        [coordinator, decider] = cluster.list_ready_nodes("coordinator", "decider")
        handle = await client.start(app.Mailbox, 9, [])
        await handle.pause()
        result = asyncio.create_task(handle.result())
        await asyncio.sleep(1)
        update = asyncio.create_task(handle.update(app.Mailbox.add, "bug:0", False))
        await asyncio.sleep(0.2)
        await handle.signal(app.Mailbox.put, "a:0")
        decider.pause()
        await handle.resume()
        coordinator.set_failpoint(Failpoint.LOST_REPLY)
        await handle.signal(app.Mailbox.put, "a:1")
        decider.resume()
        with pytest.raises(WorkflowStuck):
            await update
        await handle.signal(app.Mailbox.put, "end")
        assert await result == ["a:0", "a:1", "end"]

    assert_no_violations(run_script)


@pytest.mark.parametrize("count", [0, 1])
def test_a_cancel_closes_a_run_that_returns_or_continues_without_waiting(count):
    async def run_script(cluster, client):
        handle = await client.start(app.countdown, count, delay=60)
        await handle.cancel()
        with pytest.raises(WorkflowCancelled):
            await handle.result()

    assert_no_violations(run_script)


async def test_a_rollback_is_logged_although_a_new_owner_has_made_as_many_commits(caplog):
    store = MemoryStore()
    first, second = (Leases(store, address, Timing(), single_coordinator=True) for address in "ab")
    for leases, commit_count in (first, 3), (second, 5):
        store.roll_back(3, [0])
        leases.shard_count = 1
        [shard] = await leases.acquire(0)
        await store.commit([shard.begin_commit(leases.address) for _ in range(commit_count)])
        leases.record_commit(leases.shards.pop(0))
    assert not caplog.text
    await first.acquire(0)
    assert "shard 0 lost its last 3 commits" in caplog.text


async def _send_in_one_batch(client, *requests):
    """The client batches the requests that queue behind an earlier one to the same workflow."""
    earlier = RetryNow("earlier", requests[0].workflow_id)
    return (await asyncio.gather(*map(client.rpc_client.send_request, (earlier, *requests))))[1:]
