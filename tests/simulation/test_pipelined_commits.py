"""Deciders get uncommitted events, and batches are applied while a commit is in flight."""

import asyncio

import msgspec
import pytest

from perdure.coordinator import committer
from perdure.coordinator.rules import decision_handlers
from perdure.decider.query_runner import QueryRunner
from perdure.shared.protocol import events
from perdure.shared.protocol.messages import ActivityTask
from perdure.shared.protocol.requests import Signal
from perdure.shared.store import StoreError
from tests.simulation import send_check
from tests.simulation.faults import InjectedError
from tests.simulation.run import simulate_script
from tests.simulation.test_seeds import send_before_commit
from tests.support.checkers import app
from tests.support.checkers.invariants import Invariant
from tests.support.checkers.operation_log import OperationType, record_operation


def assert_no_violations(run_script, **settings):
    settings = {"store_latency_s": 0.001, "cache_capacity": 1_000} | settings
    assert simulate_script(run_script, **settings).violations == []


def get_event_type(entry):
    fields = msgspec.msgpack.decode(entry)
    return fields.get("event_type", fields["type"])  # A compressed event has both.


def list_committed_types(cluster):
    """Returns the event types of each commit that appends any."""
    return [
        [get_event_type(entry) for _, _, entries in commit.appends for entry in entries]
        for commit in cluster.store.journal
        if commit.appends
    ]


def block_commits(cluster, text):
    """Returns a future. The first commit that contains `text` waits for it, or fails with it."""
    commit, outcome = cluster.store.commit, cluster.loop.create_future()

    async def commit_later(commits):
        if text in str(commits):
            del cluster.store.commit
            await outcome
        return await commit(commits)

    cluster.store.commit = commit_later
    return outcome


@pytest.fixture
def long_deferral(monkeypatch):
    monkeypatch.setattr(committer, "MAX_DEFERRAL_S", 0.3)


async def wait_for_next_tick():
    """A tick commits every change, so the next second has no other reason to commit."""
    await asyncio.sleep(2.05 - asyncio.get_running_loop().time() % 1)


def test_a_step_takes_one_commit(long_deferral):
    async def run_script(cluster, client):
        await wait_for_next_tick()
        assert await client.run(app.chain, 2, 0) == 1
        assert [types[-1] for types in list_committed_types(cluster)] == [
            *["ActivityTaskScheduled"] * 2,
            "WorkflowExecutionCompleted",
        ]

    assert_no_violations(run_script)


def test_a_child_without_steps_starts_and_ends_in_one_commit(long_deferral):
    async def run_script(cluster, client):
        await wait_for_next_tick()
        await client.run(app.countdown_parent, 0)
        assert [(types[0], types[-1]) for types in list_committed_types(cluster)] == [
            ("WorkflowExecutionStarted", "StartChildWorkflowExecutionInitiated"),
            ("WorkflowExecutionStarted", "WorkflowExecutionCompleted"),
            ("ChildWorkflowExecutionStarted", "WorkflowExecutionCompleted"),
        ]

    assert_no_violations(run_script)


def test_a_result_is_committed_alone_if_its_decision_is_late():
    async def run_script(cluster, client):
        [decider] = cluster.list_ready_nodes("decider")
        await wait_for_next_tick()
        handle = await client.start(app.chain, 1, 0.4)
        await asyncio.sleep(0.2)
        decider.pause()
        await asyncio.sleep(0.4)
        assert "ActivityTaskCompleted" in list_committed_types(cluster)[-1]
        decider.resume()
        assert await handle.result() == 0

    assert_no_violations(run_script)


def test_the_result_of_an_at_most_once_activity_is_committed_before_its_decision(long_deferral):
    async def run_script(cluster, client):
        [decider] = cluster.list_ready_nodes("decider")
        await wait_for_next_tick()
        handle = await client.start(app.payments, 1, 0.2)
        await asyncio.sleep(0.15)
        outcome = block_commits(cluster, "ActivityTaskCompleted")
        handle_message, received = decider.role.handle_message, []
        decider.role.handle_message = lambda *args: (received.append(args), handle_message(*args))
        await asyncio.sleep(0.5)
        assert received == []
        outcome.set_result(None)
        await handle.result()
        assert received

    assert_no_violations(run_script)


def test_a_decision_is_made_while_another_commit_is_in_flight():
    async def run_script(cluster, client):
        [decider] = cluster.list_ready_nodes("decider")
        decider.role.cache.max_runs = 2  # The simulator chooses it at random.
        await wait_for_next_tick()
        outcome = block_commits(cluster, "first")
        first = asyncio.create_task(client.run(app.chain, 1, 0, id="first"))
        await asyncio.sleep(0.2)
        second = asyncio.create_task(client.run(app.chain, 1, 0, id="second"))
        await asyncio.sleep(0.2)
        assert len(decider.role.cache) == 2
        assert list_committed_types(cluster) == []
        outcome.set_result(None)
        assert await first == await second == 0

    assert_no_violations(run_script)


def test_a_task_that_waits_for_a_slow_commit_is_not_lost():
    async def run_script(cluster, client):
        await asyncio.sleep(1.5)
        outcome = block_commits(cluster, "ActivityTaskScheduled")
        result = asyncio.create_task(client.run(app.chain, 1, 0, id="id"))
        [coordinator] = cluster.list_ready_nodes("coordinator")
        coordinator.role._heartbeat_task.cancel()  # a tick would wait for the commit
        await asyncio.sleep(4.5)
        outcome.set_result(None)
        await result
        history = await client.handle("id").history()
        assert [e.retried for e in history if type(e) is events.ActivityTaskCompleted] == [None]

    assert_no_violations(run_script, single_coordinator=True)


def test_a_duplicate_signal_sees_the_record_of_a_commit_in_flight():
    async def run_script(cluster, client):
        [coordinator] = cluster.list_ready_nodes("coordinator")
        handle = await client.start(app.Mailbox, 9, [], id="id")
        await wait_for_next_tick()
        outcome = block_commits(cluster, "a:0")
        for _ in range(2):
            coordinator.role._inbox.put("sender", [Signal("request", "id", "put", '["a:0"]')])
            await asyncio.sleep(0.1)
        outcome.set_result(None)
        await handle.signal(app.Mailbox.put, "end")
        assert await handle.result() == ["a:0", "end"]

    assert_no_violations(run_script)


def test_a_workflow_is_not_loaded_until_its_last_commit_ends(long_deferral):
    async def run_script(cluster, client):
        await wait_for_next_tick()
        outcome = block_commits(cluster, "WorkflowExecutionCompleted")
        first = asyncio.create_task(client.run(app.chain, 0, 0, id="id"))
        await asyncio.sleep(0.2)
        second = asyncio.create_task(client.handle("id").result())
        await asyncio.sleep(0.2)
        outcome.set_result(None)
        assert await first == await second == 0

    assert_no_violations(run_script)


async def query_after_a_lost_signal(cluster, client):
    [coordinator, decider] = cluster.list_ready_nodes("coordinator", "decider")
    handle = await client.start(app.Mailbox, 9, [], id="id")
    await wait_for_next_tick()
    outcome = block_commits(cluster, "lost:0")
    coordinator.role._inbox.put("sender", [Signal("request", "id", "put", '["lost:0"]')])
    await asyncio.sleep(0.2)
    [(replay, _, _)] = decider.role.cache._entries.values()
    assert replay.decided_event_id > len(await handle.history())
    outcome.set_exception(StoreError("injected"))
    await asyncio.sleep(0.2)
    for message in await handle.query(app.Mailbox.contents):
        record_operation(OperationType.MESSAGE_READ, "id", message)
    await handle.signal(app.Mailbox.put, "end")
    await handle.result()


def test_a_query_does_not_see_a_cached_event_that_was_never_committed():
    assert_no_violations(query_after_a_lost_signal)


def test_the_checker_detects_a_query_that_sees_an_uncommitted_event(monkeypatch):
    run_task = QueryRunner.run_task

    def run_with_cached_nonce(runner, task):
        [(_, task.last_decision_nonce, _)] = runner.cache._entries.values()
        return run_task(runner, task)

    monkeypatch.setattr(QueryRunner, "run_task", run_with_cached_nonce)
    violations = simulate_script(query_after_a_lost_signal, store_latency_s=0.001).violations
    assert Invariant.COMMIT_FIRST in {violation.invariant for violation in violations}


def test_the_final_checker_detects_an_activity_that_precedes_its_commit(long_deferral, monkeypatch):
    """The chaos tests have only this checker."""

    async def run_script(cluster, client):
        await wait_for_next_tick()
        outcome = block_commits(cluster, "ActivityTaskScheduled")
        result = asyncio.create_task(client.run(app.chain, 1, 0))
        await asyncio.sleep(0.2)
        outcome.set_exception(StoreError("injected"))
        await result

    assert_no_violations(run_script)
    send_before_commit(ActivityTask)(monkeypatch.setattr)
    monkeypatch.setattr(send_check, "get_required_event", lambda message: None)
    [violation] = simulate_script(run_script, store_latency_s=0.001).violations
    assert violation.invariant == Invariant.COMMIT_FIRST


def test_a_result_is_stored_although_every_decision_that_follows_it_raises(monkeypatch):
    apply_decisions = decision_handlers.apply_decisions

    def raise_after_result(state, *arguments):
        if state.run.last_event_id > 5:
            raise InjectedError
        apply_decisions(state, *arguments)

    async def run_script(cluster, client):
        with monkeypatch.context() as patch:
            patch.setattr(decision_handlers, "apply_decisions", raise_after_result)
            patch.setattr(committer, "MAX_DEFERRAL_S", 0.3)
            await wait_for_next_tick()
            handle = await client.start(app.chain, 1, 0)
            await asyncio.sleep(8)
            assert events.ActivityTaskCompleted in map(type, await handle.history())
        assert await handle.result() == 0

    assert_no_violations(run_script)
