"""A role that is slow because its work is large must not be treated as crashed, or stall others."""

import asyncio
import gc
import itertools
import threading

import pytest

from perdure import activity, workflow
from perdure.coordinator import batch_processor, write_ahead
from perdure.decider import chunk_sender
from perdure.decider.replay import replayer
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol import keys
from perdure.shared.protocol.messages import DecisionChunk
from perdure.shared.store import StoreError
from tests.integration.coordinator import app
from tests.integration.coordinator.harness import FAST_TIMING, Harness, count_queued_tasks
from tests.support.polling import wait_until


@pytest.mark.parametrize(
    "constant", ["replayer.MAX_SHARED_THREAD_TASKS", "execution.MAX_SHARED_THREAD_BYTES"]
)
async def test_a_large_run_is_decided_and_replayed_off_the_deciders_loop(monkeypatch, constant):
    monkeypatch.setattr(f"perdure.decider.replay.{constant}", 20)
    apply_batch, threads = replayer.Execution.apply_batch, []

    def apply_and_record_thread(execution, *batch):
        apply_batch(execution, *batch)
        threads.append(threading.current_thread())

    monkeypatch.setattr(replayer.Execution, "apply_batch", apply_and_record_thread)
    async with Harness(app) as harness:
        coordinator, decider = await harness.start_coordinator(), await harness.start_decider()
        handle = await (await harness.open_client()).start(app.fan_out, 50)
        await wait_until(lambda: count_queued_tasks(coordinator) == 50)
        decider.cache.clear()
        assert "gather" in str(await handle.stack())
        decider.cache.clear()
        await harness.start_worker()
        assert await handle.result() == sum(range(50))
    assert len(threads) >= 4
    assert threading.main_thread() not in threads


async def test_a_large_commit_keeps_its_shards_past_the_lease(monkeypatch, caplog):
    monkeypatch.setattr(batch_processor, "DECISIONS_PER_SECOND", 1)
    async with Harness(app) as harness:
        first, second = await harness.start_coordinator(), await harness.start_coordinator()
        await wait_until(lambda: len(first.shards) == len(second.shards) == 8)
        await harness.start_decider()
        write_commits = harness.store.commit

        async def delay_large_commit(commits):
            events = [event for commit in commits for _, _, log in commit.appends for event in log]
            if sum(b"ActivityTaskScheduled" in event for event in events) == 50:
                await asyncio.sleep(2 * FAST_TIMING.lease_duration_s)
            return await write_commits(commits)

        monkeypatch.setattr(harness.store, "commit", delay_large_commit)
        await harness.start_worker()
        async with asyncio.timeout(30):
            assert await (await harness.open_client()).run(app.fan_out, 50) == sum(range(50))
    assert "taken over" not in caplog.text


async def test_a_decider_frees_evicted_runs_without_the_garbage_collector():
    def count_executions():
        return sum(type(instance) is replayer.Execution for instance in gc.get_objects())

    async with Harness(app) as harness:
        coordinator, decider = await harness.start_coordinator(), await harness.start_decider()
        decider.cache.max_runs = 5
        client = await harness.open_client()
        gc.disable()
        harness.callback(gc.enable)
        initial_count = count_executions()
        await asyncio.gather(*(client.start(app.run_one_activity, number) for number in range(50)))
        await wait_until(lambda: count_queued_tasks(coordinator) == 50)
        assert count_executions() - initial_count <= 5


@pytest.fixture
def small_change_limits(monkeypatch):
    monkeypatch.setattr("perdure.decider.replay.execution.MAX_SHARED_THREAD_BYTES", 50_000)
    monkeypatch.setattr(chunk_sender, "CHUNK_BYTES", 5_000)
    monkeypatch.setattr(write_ahead, "MAX_CHANGE_BYTES", 50_000)
    monkeypatch.setattr(write_ahead, "BYTES_PER_COMMIT", 5_000)


@workflow.define
class LargeDecision:
    def __init__(self) -> None:
        self.signal_count = 0

    async def run(self) -> list[str]:
        return await asyncio.gather(*(get_prefix(f"{n:05}" * 1_000) for n in range(40)))

    @workflow.signal
    def increment(self) -> None:
        self.signal_count += 1


@activity.define
async def get_prefix(text: str) -> str:
    return text[:5]


async def start_large_decision(harness, monkeypatch, on_events_ahead):
    """Awaits `on_events_ahead` with the number of each commit that writes events ahead."""
    write_commits, numbers = harness.store.commit, itertools.count(1)

    async def commit_and_notify(commits):
        results = await write_commits(commits)
        if any(key == keys.AHEAD_LOGS_KEY for commit in commits for key, *_ in commit.puts):
            await on_events_ahead(next(numbers))
        return results

    monkeypatch.setattr(harness.store, "commit", commit_and_notify)
    await harness.start_coordinator(shards=1)
    await harness.start_decider()
    await harness.start_worker()
    return await (await harness.open_client()).start(LargeDecision, id="large")


async def check_large_decision(harness, handle):
    """Returns the history, which must be all that the log has."""
    assert await handle.result() == [f"{n:05}" for n in range(40)]
    history = await handle.history()
    assert [event.id for event in history] == list(range(1, len(history) + 1))
    inputs = [event.input for event in history if event.type == "ActivityTaskScheduled"]
    assert inputs == [f'["{f"{n:05}" * 1_000}"]' for n in range(40)]
    key = keys.build_history_key(handle.id, history[0].run_id)
    assert await harness.store.logs([(0, key, len(history), 1_000)]) == [[]]
    assert await harness.store.tables([(0, keys.AHEAD_LOGS_KEY)]) == [{}]
    return history


@pytest.mark.usefixtures("small_change_limits")
async def test_other_runs_finish_while_a_large_decision_is_uncommitted(monkeypatch):
    async with Harness(app, LargeDecision, get_prefix) as harness:
        client, tasks, event_counts = await harness.open_client(), [], []

        async def run_other_workflows(number):
            if number == 1:
                tasks.append(asyncio.create_task(client.run(app.run_one_activity, 7)))
                tasks.append(asyncio.gather(*(handle.signal("increment") for _ in range(2))))
            event_counts.append(len(await client.handle("large").history()))
            await asyncio.wait(tasks[:1], timeout=0.01)
            if number == 40:
                tasks.append(tasks[0].done())

        handle = await start_large_decision(harness, monkeypatch, run_other_workflows)
        history = await check_large_decision(harness, handle)
        assert (await tasks[0], tasks[2]) == (7, True)
        assert len(event_counts) == 40
        assert max(event_counts) <= 3
        assert sum(event.type == "WorkflowExecutionSignaled" for event in history) == 2


@pytest.mark.usefixtures("small_change_limits")
@pytest.mark.parametrize("fault", ["store error", "quarantine"])
async def test_the_events_of_a_lost_large_decision_are_truncated(monkeypatch, fault):
    monkeypatch.setattr(batch_processor, "QUARANTINE_S", 0)
    async with Harness(app, LargeDecision, get_prefix) as harness:
        numbers = []

        async def inject_fault(number):
            numbers.append(number)
            if number == 20 and fault == "store error":
                raise StoreError("the connection closed before the reply")
            if number == 20:
                processor = harness.coordinators[0]._processor
                processor._quarantine_workflow(processor.cache.entries["large"])

        handle = await start_large_decision(harness, monkeypatch, inject_fault)
        await check_large_decision(harness, handle)
        assert len(numbers) == 60


@pytest.mark.usefixtures("small_change_limits")
@pytest.mark.parametrize("copy_count", [0, 2])
async def test_a_lost_or_repeated_chunk_changes_no_decision(monkeypatch, copy_count):
    send, indexes = MessageChannel.send, []

    def send_copies(channel, address, message):
        if type(message) is DecisionChunk:
            indexes.append(message.index)
        is_affected = type(message) is DecisionChunk and len(indexes) == 10
        for _ in range(copy_count if is_affected else 1):
            send(channel, address, message)

    monkeypatch.setattr(MessageChannel, "send", send_copies)
    async with Harness(app, LargeDecision, get_prefix) as harness:
        await harness.start_coordinator(shards=1)
        (await harness.start_decider())._chunk_sender._timeout_s = 0.5
        await harness.start_worker()
        await check_large_decision(
            harness, await (await harness.open_client()).start(LargeDecision)
        )
    assert indexes == [*range(0 if copy_count else 10), *range(40)]
