"""Cancelling activities, and completing them by token."""

import asyncio
import time

import pytest

from perdure import Limit, StaleToken, WorkflowCancelled, activity, workflow
from tests.integration.activities.support import (
    FAST_RETRY,
    build_caller,
    list_event_types,
    wait_for_activity,
)
from tests.support.polling import wait_until


@pytest.mark.parametrize("name", ["on_loop", "in_thread"])
async def test_a_compensation_starts_after_the_cancelled_activity_ends(engine, name):
    steps = []

    @activity.define
    async def on_loop() -> None:
        steps.append("charging")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            steps.append("stopped")

    @activity.define
    def in_thread() -> None:
        steps.append("charging")
        try:
            while True:
                activity.heartbeat()
                time.sleep(0.01)
        finally:
            time.sleep(0.1)
            steps.append("stopped")

    @activity.define
    async def refund() -> None:
        steps.append("refunded")

    @workflow.define
    async def pay() -> None:
        async with workflow.Saga() as saga:
            saga.compensate(refund)
            await activity.named(name)()

    async with engine(on_loop, in_thread, refund, pay) as client:
        handle = await client.start(pay)
        await wait_until(lambda: steps)
        await handle.cancel()
        with pytest.raises(WorkflowCancelled):
            await handle.result()
    assert steps == ["charging", "stopped", "refunded"]


@pytest.mark.parametrize("operation", ["cancel", "terminate"])
async def test_closing_a_run_cancels_running_tasks_and_never_starts_waiting_ones(engine, operation):
    started, cancelled = [], []

    @activity.define
    async def step(label: str) -> None:
        started.append(label)
        if label != "probe":
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(label)

    @workflow.define
    async def schedule_in_every_state() -> None:
        limited = step.with_options(limit=Limit("one", concurrency=1))
        running = asyncio.create_task(limited("running"))
        await asyncio.sleep(0.01)
        await asyncio.gather(
            running,
            limited("limited"),
            step.with_options(delay=3600)("delayed"),
            *build_queued_calls(),
        )

    def build_queued_calls():
        return [step.with_options(delay=0.2)("queued") for _ in range(5)]

    probe = build_caller(step.with_options(limit=Limit("one", concurrency=1)), "probe")
    async with engine(step, schedule_in_every_state, probe, concurrency=1) as client:
        handle = await client.start(schedule_in_every_state)
        await wait_until(lambda: started)
        await wait_for_activity(handle, state="queued")
        await getattr(handle, operation)()
        await client.run(probe)
    assert (started, cancelled) == (["running", "probe"], ["running"])


async def test_a_run_of_many_short_activities_can_be_cancelled(engine):
    calls = []

    @activity.define
    async def record_call() -> None:
        calls.append(1)

    @workflow.define
    async def call_forever() -> None:
        while True:
            await asyncio.gather(*(record_call() for _ in range(5)))

    async with engine(record_call, call_forever) as client:
        handles = [await client.start(call_forever) for _ in range(5)]
        await wait_until(lambda: len(calls) > 100)
        for handle in handles:
            await handle.cancel()
        for handle in handles:
            with pytest.raises(WorkflowCancelled):
                await handle.result()


def build_deferring_app(tokens, **options):
    @activity.define(retry=FAST_RETRY, **options)
    async def defer() -> str:
        tokens.append(activity.info().token)
        activity.complete_later()

    return defer, build_caller(defer)


async def test_a_token_completes_an_activity_once_without_holding_a_slot(engine):
    app = build_deferring_app(tokens := [])
    async with engine(app, concurrency=1) as client:
        first = await client.start(app[1])
        await wait_for_activity(first, state="deferred")
        second = await client.start(app[1])
        await wait_until(lambda: len(tokens) == 2)
        assert await client.heartbeat_activity(tokens[0], "thinking") is False
        await client.complete_activity(tokens[0], "yes")
        await client.complete_activity(tokens[1], "no")
        assert [await first.result(), await second.result()] == ["yes", "no"]
        with pytest.raises(StaleToken):
            await client.complete_activity(tokens[0], "again")
        assert (await list_event_types(first)).count("ActivityTaskCompleted") == 1


async def test_each_attempt_has_its_own_token(embedded_engine):
    app = build_deferring_app(tokens := [])
    async with embedded_engine(app) as client:
        handle = await client.start(app[1])
        await wait_until(lambda: tokens)
        await client.fail_activity(tokens[0], ConnectionError("try again"))
        await wait_until(lambda: len(tokens) == 2)
        with pytest.raises(StaleToken):
            await client.complete_activity(tokens[0], "late")
        await client.complete_activity(tokens[1], "in time")
        assert await handle.result() == "in time"


async def test_a_deferred_activity_still_times_out(embedded_engine):
    app = build_deferring_app(tokens := [], timeout=0.05)
    async with embedded_engine(app) as client:
        assert (await client.run(app[1]))["type"] == "TimeoutError"
    assert len(set(tokens)) == 3
