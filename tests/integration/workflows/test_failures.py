import asyncio

import pytest

from perdure import (
    ActivityError,
    Failure,
    Retry,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowStuck,
    activity,
    workflow,
)
from tests.support.polling import wait_until

operations: list[str] = []


class Declined(Failure):
    def __init__(self, card: str, code: int):
        super().__init__(f"card {card} was declined", {"code": code})
        self.card = card


@pytest.fixture(autouse=True)
def clear_operations():
    operations.clear()


@activity.define(retry=Retry(attempts=2))
async def charge(card: str) -> str:
    if card == "declined":
        raise Declined(card, 51)
    if card == "offline":
        raise ConnectionError("no route")
    if card == "slow":
        operations.append("charging")
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(100):
                await asyncio.sleep(0)
            operations.append("stopped")
    return "receipt"


@activity.define
async def refund(card: str) -> None:
    operations.append("refund")
    if card == "offline" and activity.info().attempt < 12:
        raise ConnectionError("no route")


@workflow.define
async def pay(card: str) -> str:
    async with workflow.Saga() as saga:
        saga.compensate(refund, card)
        return await charge(card)


async def test_a_failure_keeps_its_class_and_attributes(perdure_env):
    async with perdure_env() as env:
        with pytest.raises(WorkflowFailed) as raised:
            await env.client.run(pay, "declined")
    cause = raised.value.__cause__
    assert (type(cause), cause.card, cause.details) == (Declined, "declined", {"code": 51})
    assert operations == ["refund"]


async def test_a_compensation_is_retried_beyond_the_default_attempt_limit(perdure_env):
    async with perdure_env() as env:
        with pytest.raises(WorkflowFailed) as raised:
            await env.client.run(pay, "offline")
    assert isinstance(raised.value.__cause__, ActivityError)
    assert raised.value.__cause__.type == "ConnectionError"
    assert operations == ["refund"] * 12


async def test_a_compensation_starts_only_after_its_step_has_stopped(engine):
    async with engine(pay, charge, refund) as client:
        handle = await client.start(pay, "slow")
        await wait_until(lambda: operations, predicate=bool)
        await handle.cancel()
        with pytest.raises(WorkflowCancelled):
            await handle.result()
    assert operations == ["charging", "stopped", "refund"]


@workflow.define
async def send_invalid_argument(too_large: bool) -> str:
    return await charge("x" * 3_000_000 if too_large else object())


@pytest.mark.parametrize(("too_large", "reason"), [(True, "over the limit"), (False, "object")])
async def test_an_argument_that_cannot_be_sent_names_the_activity(perdure_env, too_large, reason):
    async with perdure_env() as env:
        with pytest.raises(WorkflowStuck, match=f"(?s)charge.*{reason}"):
            await env.client.run(send_invalid_argument, too_large)


@workflow.define
async def buggy() -> float:
    async with workflow.Saga() as saga:
        saga.compensate(refund, "good")
        return len(await charge("good")) / 0


async def test_a_run_that_stays_stuck_does_not_grow_and_can_be_terminated(perdure_env):
    async with perdure_env() as env:
        handle = await env.client.start(buggy)
        with pytest.raises(WorkflowStuck, match="ZeroDivisionError"):
            await handle.result()
        length = len(await handle.history())
        await env.advance(1_800)
        assert (await handle.describe()).status == "stuck"
        assert len(await handle.history()) == length
        await handle.terminate()
        assert (await handle.describe()).status == "terminated"
    assert not operations


async def test_fixed_code_resumes_a_stuck_run(embedded_engine):
    @workflow.define(name="buggy")
    async def fixed() -> float:
        return len(await charge("good")) / 2

    async with embedded_engine(buggy, charge) as client:
        with pytest.raises(WorkflowStuck):
            await client.run(buggy, id="order")
    async with embedded_engine(fixed) as client:
        handle = client.handle("order")
        await handle.retry_now()
        await wait_until(handle.describe, predicate=lambda run: run.status == "completed")
        assert await handle.result() == 3.5


@workflow.define
async def loop_forever() -> None:
    while True:
        pass


async def test_a_busy_looping_run_is_stuck_and_other_runs_continue(embedded_engine):
    async with embedded_engine(loop_forever, pay, charge) as client:
        looping = await client.start(loop_forever)
        assert await client.run(pay, "good") == "receipt"
        with pytest.raises(WorkflowStuck, match="without awaiting"):
            await looping.result()


global_counter = iter(range(1_000))


@workflow.define
async def read_global() -> int:
    return next(global_counter)


async def test_the_test_kit_finds_a_dependence_on_global_state(perdure_env):
    async with perdure_env() as env:
        with pytest.raises(WorkflowStuck, match="global variable"):
            await env.client.run(read_global)
