import asyncio
import os
from datetime import timedelta

import pytest

import perdure
from perdure import Limit, Retry, activity
from perdure.testing import environment
from tests.support.polling import wait_until


@activity.define(retry=Retry(3, initial=0.001))
async def succeed_on_attempt(number: int) -> tuple[int, str]:
    if activity.info().attempt < number:
        raise ConnectionError("refused")
    return activity.info().attempt, "done"


@activity.define
async def block_forever() -> None:
    await asyncio.Future()


@activity.define(process=True)
def get_process_id() -> int:
    return os.getpid()


async def test_a_task_has_no_decision_tasks(engine):
    async with engine(succeed_on_attempt) as client:
        handle = await client.start(succeed_on_attempt, 3, id="t", tags=["mail"])
        assert await handle.result() == (3, "done")
        assert await client.handle("t", workflow=succeed_on_attempt).result() == (3, "done")
        assert not [event for event in await handle.history() if "Decision" in event.type]
        assert [run.id async for run in client.list(type="succeed_on_attempt", tags=["mail"])] == [
            "t"
        ]
        assert await client.run(succeed_on_attempt, 1, id="t", if_exists="attach") == (3, "done")
        assert await client.run(succeed_on_attempt, 1, id="t", if_exists="rerun") == (1, "done")


async def test_a_task_fails_after_its_last_attempt_and_can_be_retried(embedded_engine):
    failures = [ConnectionError("refused")]

    @activity.define(retry=Retry(1))
    async def send_mail() -> str:
        if failures:
            raise failures.pop()
        return "sent"

    async with embedded_engine(send_mail) as client:
        handle = await client.start(send_mail)
        with pytest.raises(perdure.WorkflowFailed, match="refused") as raised:
            await handle.result()
        assert raised.value.__cause__.type == "ConnectionError"
        assert await (await handle.retry()).result() == "sent"


async def test_a_task_survives_a_restart_and_runs_in_a_subprocess(embedded_engine):
    async with embedded_engine(block_forever) as client:
        await client.start(get_process_id, id="t")
    async with embedded_engine(get_process_id) as client:
        assert await client.handle("t").result() != os.getpid()


async def test_a_task_is_cancelled_running_or_waiting_for_its_limit(embedded_engine):
    async with embedded_engine(block_forever) as client:
        handles = []
        for expected_state in "running", "limited":
            handle = await client.start(block_forever, limit=Limit("mail", concurrency=1))
            handles.append(handle)

            async def has_state(handle=handle, expected_state=expected_state):
                return (await handle.describe()).activities[0].state == expected_state

            await wait_until(has_state)
        for call in handle.signal("x"), handle.query("x"), handle.update("x"):
            with pytest.raises(perdure.PerdureError, match="standalone task"):
                await call
        for handle in reversed(handles):
            await handle.cancel()
            with pytest.raises(perdure.WorkflowCancelled):
                await handle.result()


async def test_a_task_times_out(embedded_engine, caplog):
    async with embedded_engine(block_forever) as client:
        with pytest.raises(perdure.WorkflowFailed, match="total_timeout"):
            await client.run(block_forever.with_options(total_timeout=0.01))
        assert "failed with TimeoutError" in caplog.text
        with pytest.raises(perdure.WorkflowTimedOut):
            await client.run(block_forever, timeout=0.01)


async def test_the_test_kit_skips_the_delay_of_a_mocked_task():
    async with environment(succeed_on_attempt, mocks={get_process_id: lambda: 7}) as env:
        start_time = env.now()
        assert await env.client.run(get_process_id, delay=timedelta(days=1), queue="other") == 7
        assert env.now() - start_time >= timedelta(days=1)
        with pytest.raises(TypeError, match="is an activity"):
            await env.client.start(get_process_id, signal="x")


@activity.define(
    version="2",
    retry=Retry(2, initial=0.001),
    timeout=30,
    priority=4,
    limit=Limit("mail", concurrency=1),
)
async def refuse_mail() -> None:
    raise ConnectionError(f"attempt {activity.info().attempt}")


@activity.define(queue="payments", idempotent=False)
async def refuse_charge() -> None:
    raise ConnectionError(f"attempt {activity.info().attempt}")


async def get_last_spec(handle):
    return [e.activity for e in await handle.history() if e.type == "ActivityTaskScheduled"][-1]


@pytest.mark.parametrize("is_announced", [True, False])
async def test_a_task_by_name_has_the_options_of_its_definition(embedded_engine, is_announced):
    async def start_tasks(client):
        await client.start(activity.named("refuse_mail"), id="mail")
        await client.start(activity.named("refuse_charge", idempotent=True), id="charge")
        # These overrides equal an activity's defaults.
        named = activity.named("refuse_mail", timeout=None).with_options(limit=None)
        await client.start(named, id="overridden", priority=0)

    if not is_announced:
        async with embedded_engine(block_forever) as client:
            await start_tasks(client)
            [reason] = (await client.handle("mail").describe()).waiting_for
            assert "no worker serves this activity" in reason
    queues = ["default", "payments"]
    async with embedded_engine(refuse_mail, refuse_charge, queues=queues) as client:
        if is_announced:
            await start_tasks(client)
        overridden = refuse_mail.with_options(timeout=None, limit=None, priority=0)
        for id, expected, message in (
            ("mail", refuse_mail, "attempt 2"),
            ("overridden", overridden, "attempt 2"),
            ("charge", refuse_charge, "attempt 1"),
        ):
            with pytest.raises(perdure.WorkflowFailed, match=message):
                await client.handle(id).result()
            assert await get_last_spec(client.handle(id)) == expected.spec
        with pytest.raises(perdure.RepairRefused, match="must not run twice"):
            await client.handle("charge").retry()


async def test_a_task_by_name_expires_while_no_worker_has_announced_it(embedded_engine):
    @activity.define(queue_timeout=0.001)
    async def send_code() -> None:
        pass

    async with embedded_engine(block_forever) as client:
        await client.start(activity.named("send_code"), id="t")
    async with embedded_engine(send_code) as client:
        with pytest.raises(perdure.WorkflowFailed, match="queue_timeout"):
            await client.handle("t").result()


async def test_the_test_kit_serves_the_queue_of_a_task_by_name():
    async with environment(refuse_charge) as env:
        with pytest.raises(perdure.WorkflowFailed, match="attempt 1"):
            await env.client.run(activity.named("refuse_charge"))
        with pytest.raises(ValueError, match="reserved"):
            await env.client.run(activity.named("refuse_charge"), queue="perdure:any")
