import pytest

from perdure import LimitExceeded, WorkflowStuck
from perdure.shared.protocol import limits
from tests.integration.coordinator import app
from tests.integration.coordinator.harness import Harness


@pytest.mark.parametrize(
    ("limit", "start", "message"),
    [
        ("MAX_OPEN_TASKS", (app.fan_out, 51), "50 open tasks"),
        ("MAX_HISTORY_EVENTS", (app.loop_forever,), "continue_as_new"),
    ],
)
async def test_a_run_past_a_limit_is_stuck_with_an_explanation(
    embedded_engine, monkeypatch, limit, start, message
):
    monkeypatch.setattr(limits, limit, 50)
    async with embedded_engine(app) as client:
        handle = await client.start(*start)
        with pytest.raises(WorkflowStuck, match=message):
            await handle.result()
        await handle.terminate()
        assert (await handle.describe()).status == "terminated"


async def test_a_run_may_reach_the_limit_of_open_tasks(embedded_engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_TASKS", 50)
    async with embedded_engine(app) as client:
        assert await client.run(app.fan_out, 50) == 1225


async def test_signals_past_the_limit_are_rejected_until_the_run_catches_up(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_SIGNALS", 3)
    async with engine(app) as client:
        collector = await client.start(app.Collector, 4)
        await collector.stack()
        await collector.pause()
        for value in range(3):
            await collector.signal(app.Collector.add, value)
        with pytest.raises(LimitExceeded, match="3 unhandled signals"):
            await collector.signal(app.Collector.add, -1)
        await collector.resume()
        await collector.stack()
        await collector.signal(app.Collector.add, 3)
        assert await collector.result() == [0, 1, 2, 3]


async def test_a_nearly_full_store_rejects_starts_and_lets_open_runs_finish(monkeypatch):
    async def report_nearly_full():
        return "the store is nearly full"

    async with Harness(app) as harness:
        await harness.start_coordinator()
        await harness.start_decider()
        client = await harness.open_client()
        collector = await client.start(app.Collector, 1)
        monkeypatch.setattr(harness.store, "nearly_full", report_nearly_full)
        await harness.stop_coordinators()
        await harness.start_coordinator()
        with pytest.raises(LimitExceeded, match="nearly full"):
            await client.start(app.Collector, 1)
        await collector.signal(app.Collector.add, 1)
        assert await collector.result() == [1]


async def test_any_unicode_is_safe_in_ids_tags_and_queues(engine):
    texts = ["{a}:{b}", "*?[x]\\", "a b\n\t\0", "😀\u202e", "history:x:0123456789abcdef", "x"]
    async with engine(app, queues=["default", *texts]) as client:
        for number, text in enumerate(texts):
            assert (
                await client.run(app.run_one_activity, number, id=text, tags=[text], queue=text)
                == number
            )
        for number, text in enumerate(texts):
            assert [run.id async for run in client.list(tags=[text])] == [text]
            assert await client.handle(text).result() == number
