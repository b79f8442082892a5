"""A late copy of a request has no effect, before and after its deduplication record expires."""

import asyncio

import pytest

import perdure
from perdure.coordinator.publisher import Publisher
from perdure.coordinator.rules import children
from perdure.shared.protocol import keys, limits, requests
from perdure.shared.protocol.requests import DeleteRun, ErrorCode
from tests.simulation.run import simulate_script
from tests.support.checkers import app
from tests.support.checkers.operation_log import OperationType, record_operation

LIFETIME_S = 20
EXPIRY_S = 2 * LIFETIME_S + 10  # the record of an outbox's request has two lifetimes


@pytest.fixture(autouse=True)
def shorten_lifetime(monkeypatch):
    monkeypatch.setattr(requests, "LIFETIME_TICKS", LIFETIME_S)


@pytest.fixture(params=["at_once", "after_failover", "after_expiry"])
def deliver_copies(request):
    """Returns a function that delivers again every request that has been sent."""

    async def deliver_copies(cluster):
        if request.param == "after_failover":
            cluster.crash_node(*cluster.list_ready_nodes("coordinator"), 0)
            await asyncio.sleep(8)
        elif request.param == "after_expiry":
            await asyncio.sleep(EXPIRY_S)
            assert not cluster.store.indexes[0, keys.EXPIRY_INDEX]
        cluster.broker.replay_requests()
        await asyncio.sleep(1)

    return deliver_copies


def assert_no_violations(run_script, **settings):
    assert simulate_script(run_script, **settings).violations == []


async def delete_workflow(handle):
    record_operation(OperationType.DELETION_REQUESTED, handle.id)
    await handle.delete()


async def finish_mailbox(handle):
    await handle.signal(app.Mailbox.put, "end")
    return (await handle.result())[:-1]


def disconnect_client(cluster, duration_s):
    """Drops the frames to the first client. Its own are delivered for the first second."""
    transport = cluster.list_ready_nodes("client")[0].transport
    on_frame, transport.on_frame = transport.on_frame, lambda frame: None
    cluster.call_later(1, transport.start_outage, duration_s - 1, True)
    cluster.call_later(duration_s - 0.5, setattr, transport, "on_frame", on_frame)


def test_requests_that_were_rejected_as_not_found(deliver_copies):
    async def run_script(cluster, client):
        handle = client.handle("id")
        for call in (
            lambda: handle.signal(app.Mailbox.put, "a:0"),
            lambda: handle.update(app.Mailbox.add, "u:0", False),
            handle.pause,
            handle.cancel,
            handle.terminate,
        ):
            with pytest.raises(perdure.WorkflowNotFound):
                await call()
        await client.start(app.Mailbox, 9, [], id="id")
        await deliver_copies(cluster)
        assert await finish_mailbox(handle) == []

    assert_no_violations(run_script)


def test_a_signal_that_was_rejected_over_a_limit(deliver_copies, monkeypatch):
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [])
        with monkeypatch.context() as patch, pytest.raises(perdure.LimitExceeded):
            patch.setattr(limits, "MAX_PENDING_SIGNALS", 0)
            await handle.signal(app.Mailbox.put, "a:0")
        await deliver_copies(cluster)
        assert await finish_mailbox(handle) == []

    assert_no_violations(run_script)


def test_starts_of_a_deleted_workflow(deliver_copies):
    async def run_script(cluster, client):
        await client.run(app.chain, 1, 0, id="id")
        await client.run(app.chain, 1, 0, id="id", if_exists="attach")
        with pytest.raises(perdure.AlreadyStarted):
            await client.start(app.chain, 1, 0, id="id")
        await delete_workflow(client.handle("id"))
        await deliver_copies(cluster)
        assert await client.reader.get_run("id") is None

    assert_no_violations(run_script)


def test_a_deletion_that_was_rejected_as_open(deliver_copies):
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [], id="id")
        reply = await client.rpc_client.send_request(DeleteRun("deletion", "id", handle.run_id))
        assert reply.error_code is ErrorCode.OPEN
        await finish_mailbox(handle)
        await deliver_copies(cluster)
        assert await handle.result() == ["end"]

    assert_no_violations(run_script)


@pytest.mark.parametrize("single_coordinator", [False, True])
def test_a_start_that_a_full_store_rejected_without_a_record(deliver_copies, single_coordinator):
    async def run_script(cluster, client):
        cluster.store.full_reason = "the store is full"
        await asyncio.sleep(2)
        with pytest.raises(perdure.LimitExceeded, match="the store is full"):
            await client.start(app.chain, 1, 0, id="id")
        assert not cluster.store.indexes[0, keys.EXPIRY_INDEX]
        cluster.store.full_reason = None
        await asyncio.sleep(3)
        await deliver_copies(cluster)
        assert await client.reader.get_run("id") is None
        assert await client.run(app.chain, 2, 0, id="id") == 1

    assert_no_violations(run_script, single_coordinator=single_coordinator)


def test_a_workflows_signal_that_was_rejected():
    async def run_script(cluster, client):
        await cluster.start_node("coordinator")
        await asyncio.sleep(3)
        assert len({keys.compute_shard_index(id, 2) for id in ("sender", "id")}) == 2
        with pytest.raises(perdure.WorkflowFailed):
            await client.run(app.signal_sender, "id", 1, id="sender")
        handle = await client.start(app.Mailbox, 9, [], id="id")
        cluster.broker.replay_requests()
        await asyncio.sleep(EXPIRY_S)
        cluster.broker.replay_requests()
        await asyncio.sleep(1)
        assert await finish_mailbox(handle) == []

    assert_no_violations(run_script, shard_count=2)


def test_a_fork_resends_a_signal_that_was_rejected():
    async def run_script(cluster, client):
        with pytest.raises(perdure.WorkflowFailed):
            await client.run(app.signal_sender, "id", 1, id="sender")
        handle = await client.start(app.Mailbox, 9, [], id="id")
        assert await (await client.handle("sender").fork(5)).result() == 1
        assert await finish_mailbox(handle) == ["signal_sender:0"]

    assert_no_violations(run_script)


def test_a_record_remains_while_an_outbox_has_its_request(monkeypatch):
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [], id="id")
        with monkeypatch.context() as patch:
            patch.setattr(children, "handle_outbox_ack", lambda state, ack: None)
            sender = await client.start(app.signal_sender, "id", 1)
            await asyncio.sleep(1)
            patch.setattr(Publisher, "send_outbox_batch", lambda *_: None)
            assert await finish_mailbox(handle) == ["signal_sender:0"]
            await delete_workflow(handle)
            handle = await client.start(app.Mailbox, 9, [], id="id")
            await asyncio.sleep(2 * EXPIRY_S)
        assert await sender.result() == 1
        assert await finish_mailbox(handle) == []

    assert_no_violations(run_script)


def test_calls_that_wait_for_longer_than_the_lifetime_succeed():
    async def run_script(cluster, client):
        signal = {"id": "id", "signal": "put", "signal_args": ["a:0"]}
        handle = await client.start(app.Mailbox, 9, [], id="id")
        await handle.pause()
        result = asyncio.create_task(client.run(app.Mailbox, 9, [], **signal))
        update = asyncio.create_task(handle.update(app.Mailbox.add, "u:0", False))
        await asyncio.sleep(EXPIRY_S)
        cluster.crash_node(*cluster.list_ready_nodes("coordinator"), EXPIRY_S)
        await handle.resume()
        assert await update == 1
        await handle.signal(app.Mailbox.put, "end")
        assert await result == ["a:0", "u:0", "end"]

    assert_no_violations(run_script)


def test_a_client_whose_last_heartbeat_is_stale_renews_its_requests():
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [])
        transport = cluster.list_ready_nodes("client")[0].transport
        transport.start_outage(EXPIRY_S + 0.5, is_detected=False)
        await asyncio.sleep(EXPIRY_S + 0.501)
        await asyncio.gather(*(handle.signal(app.Mailbox.put, f"a:{n}") for n in range(3)))
        assert await finish_mailbox(handle) == ["a:0", "a:1", "a:2"]

    assert_no_violations(run_script)


def test_a_client_that_misses_its_reply_until_the_record_expires_raises_outcome_unknown():
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [])
        disconnect_client(cluster, EXPIRY_S)
        with pytest.raises(perdure.OutcomeUnknown, match="expired"):
            await handle.signal(app.Mailbox.put, "a:0")
        assert await finish_mailbox(handle) == ["a:0"]

    assert_no_violations(run_script)


def test_a_run_that_is_deleted_before_its_caller_has_the_result_raises_outcome_unknown():
    async def run_script(cluster, client):
        await cluster.start_node("client")
        other_handle = cluster.list_ready_nodes("client")[-1].role.handle("id")
        await asyncio.sleep(1)
        disconnect_client(cluster, 8)
        result = asyncio.create_task(client.run(app.chain, 1, 0, id="id"))
        await asyncio.sleep(3)
        await delete_workflow(other_handle)
        with pytest.raises(perdure.OutcomeUnknown, match="was started"):
            await result
        assert await client.reader.get_run("id") is None

    assert_no_violations(run_script)


def test_an_accepted_update_whose_run_is_terminated_raises_outcome_unknown():
    async def run_script(cluster, client):
        handle = await client.start(app.Mailbox, 9, [])
        [worker] = cluster.list_ready_nodes("worker")
        worker.pause()
        update = asyncio.create_task(handle.update(app.Mailbox.add, "u:0", True))
        await asyncio.sleep(1)
        await handle.terminate()
        worker.resume()
        with pytest.raises(perdure.OutcomeUnknown, match="before the update's handler finished"):
            await update

    assert_no_violations(run_script)


def test_an_idle_single_coordinator_expires_its_records():
    async def run_script(cluster, client):
        with pytest.raises(perdure.WorkflowNotFound):
            await client.handle("id").pause()
        tables = [(0, keys.build_state_key("id")), (0, keys.build_deduplication_key("id"))]
        assert all(await cluster.store.tables(tables))
        await asyncio.sleep(EXPIRY_S)
        assert await cluster.store.tables(tables) == [{}, {}]
        commit_count = len(cluster.store.journal)
        await asyncio.sleep(EXPIRY_S)
        assert len(cluster.store.journal) == commit_count

    assert_no_violations(run_script, single_coordinator=True)
