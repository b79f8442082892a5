"""A run's cancel is not masked by another error or by continue-as-new."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Failure, activity, workflow

CANCELLED = "the workflow's cancellation"


@activity.define
async def step(name: str) -> None: ...


async def run_failing_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(step("fails"))
        tasks.create_task(step("slow"))


async def in_task(coroutine):
    await asyncio.create_task(coroutine)


WRAPPERS = {
    "direct": run_failing_group,
    "task": lambda: in_task(run_failing_group()),
    "nested": lambda: in_task(in_task(run_failing_group())),
    "gather": lambda: asyncio.gather(in_task(run_failing_group())),
}


@workflow.define
async def suppress_failure(wrapper: str, next_action: str) -> None:
    with suppress(Failure):
        await WRAPPERS[wrapper]()
    if next_action == "continue":
        workflow.continue_as_new(wrapper, next_action)
    await workflow.wait_until(lambda: False)


@pytest.mark.parametrize("next_action", ["wait", "continue"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_failing_group_does_not_mask_a_cancel(start_run, wrapper, next_action):
    run = start_run(suppress_failure, wrapper, next_action)
    run.decide()
    assert run.fail_activity(1, Failure("no")).decide() == ["a cancel of activity id 2"]
    assert run.request_cancel().decide() == []
    assert run.confirm_cancel(2).decide() == [CANCELLED]


@workflow.define
async def cancel_and_await_task() -> None:
    task = asyncio.create_task(step("slow"))
    await asyncio.sleep(1)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    await workflow.wait_until(lambda: False)


def test_awaiting_a_cancelled_task_does_not_suppress_the_runs_cancel(start_run):
    run = start_run(cancel_and_await_task)
    run.decide()
    run.fire_timer(1).decide()
    assert run.request_cancel().decide() == []
    assert run.confirm_cancel(1).decide() == [CANCELLED]


@workflow.define
async def clean_up_after_cancel() -> None:
    try:
        await in_task(in_task(step("slow")))
    finally:
        await step("clean up")


def test_a_delivered_cancel_does_not_interrupt_cleanup(start_run):
    run = start_run(clean_up_after_cancel)
    run.decide()
    run.request_cancel().decide()
    assert run.confirm_cancel(1).decide() == ["activity step (id 2)"]
    assert run.complete_activity(2).decide() == [CANCELLED]


@workflow.define
class ContinueOnSignal:
    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    @workflow.signal
    def restart(self) -> None:
        workflow.continue_as_new()


def test_a_handler_cannot_continue_as_new_before_a_cancel_in_its_batch(start_run):
    run = start_run(ContinueOnSignal)
    run.decide()
    assert run.send_signal("restart").request_cancel().decide() == [CANCELLED]


@workflow.define
async def gather_then_refund() -> None:
    try:
        await asyncio.gather(step("charge"), asyncio.sleep(60), step("reserve"))
    finally:
        await step("refund")


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_cancelled_gather_waits_for_every_branch(start_run, order):
    run = start_run(gather_then_refund)
    run.decide()
    assert "activity step (id 3)" not in run.request_cancel().decide()
    assert run.confirm_cancel(order[0]).decide() == []
    assert run.complete_activity(order[1]).decide() == ["activity step (id 3)"]
    assert run.complete_activity(3).decide() == [CANCELLED]


async def run_order_saga(next_action):
    async with workflow.Saga() as saga:
        saga.compensate(step, "refund")
        await next_action()


def wait_forever():
    return workflow.wait_until(lambda: False)


@workflow.define
class Orders:
    async def run(self, scenario: str) -> None:
        if scenario == "sibling fails":
            await asyncio.gather(run_order_saga(wait_forever), step("fails"))
        elif scenario == "cancels a task":
            task = asyncio.create_task(run_order_saga(wait_forever))
            await step("succeeds")
            task.cancel()
        else:
            await wait_forever()

    @workflow.update
    async def submit_order(self) -> None:
        await run_order_saga(wait_forever)


@pytest.mark.parametrize(
    ("scenario", "close_decision"),
    [("sibling fails", "the workflow's failure"), ("cancels a task", "the workflow's return")],
)
def test_a_run_ends_only_when_its_other_sagas_have_compensated(start_run, scenario, close_decision):
    run = start_run(Orders, scenario)
    run.decide()
    run.fail_activity(1, Failure("no")) if scenario == "sibling fails" else run.complete_activity(1)
    assert run.decide() == ["marker perdure:compensating", "activity step (id 2)"]
    assert run.request_cancel().decide(("late", "submit_order")) == []
    assert run.complete_activity(2).decide() == [close_decision]


def test_a_cancel_compensates_a_handlers_saga_and_reports_a_failed_compensation(start_run):
    run = start_run(Orders, "waits")
    run.decide(("u", "submit_order"))
    assert run.request_cancel().decide() == ["marker perdure:compensating", "activity step (id 1)"]
    assert run.fail_activity(1, Failure("no")).decide()[-1] == "the workflow's failure"
    assert run.decisions[-1].failure.type == "CompensationFailed"


async def suppress_timeout():
    with suppress(TimeoutError):
        await asyncio.wait_for(step("slow"), 1)
    await wait_forever()


@workflow.define
async def fail_during_timeout(inside: bool) -> None:
    if inside:
        await run_order_saga(lambda: asyncio.gather(suppress_timeout(), step("fails")))
    else:
        await asyncio.gather(run_order_saga(suppress_timeout), step("fails"))


@pytest.mark.parametrize("inside", [True, False])
def test_a_saga_cancels_a_task_that_is_already_timing_out(start_run, inside):
    run = start_run(fail_during_timeout, inside)
    run.decide()
    run.fire_timer(1).decide()
    assert run.fail_activity(2, Failure("no")).decide() == []
    assert run.confirm_cancel(1).decide()[-1] == "activity step (id 3)"
