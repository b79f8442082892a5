import asyncio

from perdure.coordinator.rules import input_handlers
from perdure.shared.protocol.requests import Signal
from perdure.shared.store import StoreError
from tests.integration.coordinator import app
from tests.integration.coordinator.harness import Harness
from tests.support.polling import wait_until


def get_shard_counts(harness):
    return sorted(len(coordinator.shards) for coordinator in harness.coordinators)


async def test_shards_are_balanced_and_moved_while_signals_keep_their_order():
    async with Harness(app) as harness:
        await harness.start_coordinator()
        await harness.start_decider()
        client = await harness.open_client()
        collectors = [
            await client.start(app.Collector, 100, id=f"collector-{number}") for number in range(4)
        ]
        for collector in collectors:
            await client.start(app.send_signals, collector.id, 100)
        await harness.start_coordinator()
        await harness.start_coordinator()
        await wait_until(lambda: get_shard_counts(harness) == [5, 5, 6])
        await harness.stop_coordinators(1)
        await wait_until(lambda: get_shard_counts(harness) == [8, 8])
        assert [await collector.result() for collector in collectors] == [list(range(100))] * 4


async def test_a_new_owner_does_not_wait_for_a_decision_sent_to_the_old_one(monkeypatch):
    monkeypatch.setattr(
        "perdure.coordinator.cluster.member_registry.MemberRegistry.find_lost_tasks", lambda *_: []
    )
    async with Harness(app) as harness:
        await harness.start_coordinator()
        decider, dropped_tasks = await harness.start_decider(), []
        with monkeypatch.context() as patch:
            patch.setattr(decider, "handle_message", lambda _, task: dropped_tasks.append(task))
            handle = await (await harness.open_client()).start(app.sleep_for, 0)
            await wait_until(lambda: dropped_tasks)
        await harness.stop_coordinators()
        await harness.start_coordinator()
        async with asyncio.timeout(30):
            assert await handle.result() == 0


async def test_a_commit_whose_reply_is_lost_takes_effect_once(monkeypatch):
    async with Harness(app) as harness:
        await harness.start_coordinator()
        await harness.start_decider()
        client = await harness.open_client()
        collector = await client.start(app.Collector, 2)
        write_commits, lost_replies = harness.store.commit, []

        async def commit_and_lose_reply(commits):
            applied = await write_commits(commits)
            written = str([commit.appends for commit in commits])
            if "Signaled" in written and not lost_replies:
                lost_replies.append(1)
                raise StoreError("the connection was cut")
            return applied

        monkeypatch.setattr(harness.store, "commit", commit_and_lose_reply)
        await collector.signal(app.Collector.add, 1)
        await collector.signal(app.Collector.add, 2)
        assert (await collector.result(), lost_replies) == ([1, 2], [1])


async def test_an_error_in_one_run_affects_no_other(monkeypatch, caplog):
    def faulty_handler(state, sender, request):
        state.append_event(None)

    async with Harness(app) as harness:
        await harness.start_coordinator(shards=1)
        await harness.start_decider()
        await harness.start_worker()
        client = await harness.open_client()
        collector = await client.start(app.Collector, 1)
        with monkeypatch.context() as patch:
            patch.setitem(input_handlers._REQUEST_HANDLERS, Signal, faulty_handler)
            signal_task = asyncio.create_task(collector.signal(app.Collector.add, 7))
            assert await client.run(app.run_one_activity, 3) == 3
            assert "could not apply an input" in caplog.text
        await signal_task
        assert await collector.result() == [7]
