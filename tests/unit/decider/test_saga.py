import asyncio

import pytest

from perdure import Failure, Retry, workflow
from tests.unit.decider.asyncio_stress import run_branch, step
from tests.unit.decider.history_builder import expect_task_failure

MARKER = "marker perdure:compensating"
FAILED = "the workflow's failure"


@workflow.define
async def trip(divisor: int = 1):
    async with workflow.Saga() as saga:
        saga.compensate(step, "cancel flight")
        saga.compensate(step.with_options(retry=Retry(attempts=2)), "cancel hotel")
        await step("book")
        return 1 / divisor


def start_booking(start_run, *args):
    run = start_run(trip, *args)
    run.decide()
    return run


def test_success_compensates_nothing(start_run):
    assert start_booking(start_run).complete_activity(1, "").decide() == ["the workflow's return"]


def test_an_unhandled_error_compensates_nothing(start_run):
    assert (
        expect_task_failure(start_booking(start_run, 0).complete_activity(1, "").decide).type
        == "ZeroDivisionError"
    )


def test_compensations_run_in_reverse_and_retry_without_limit_by_default(start_run):
    run = start_booking(start_run)
    assert run.fail_activity(1, Failure("full")).decide() == [MARKER, "activity step (id 2)"]
    assert run.list_activity_inputs() == [["cancel hotel"]]
    assert run.decisions[1].activity.retry.attempts == 2
    run.complete_activity(2).decide()
    assert run.list_activity_inputs() == [["cancel flight"]]
    assert run.decisions[0].activity.retry.attempts is None
    assert run.complete_activity(3).decide() == [FAILED]
    assert run.decisions[0].failure.message == "full"


def test_a_failed_compensation_is_reported_and_the_others_still_run(start_run):
    run = start_booking(start_run)
    run.fail_activity(1, Failure("full")).decide()
    run.fail_activity(2, OSError("hotel is down")).decide()
    run.complete_activity(3).decide()
    failure = run.decisions[0].failure
    assert (failure.type, failure.cause.message) == ("CompensationFailed", "full")
    assert "hotel is down" in failure.message


def test_a_cancel_does_not_interrupt_compensation_and_is_raised_afterwards(start_run):
    @workflow.define
    async def sleep_after_failure():
        try:
            await trip()
        except Failure:
            await asyncio.sleep(60)

    run = start_run(sleep_after_failure)
    run.decide()
    run.fail_activity(1, Failure("full")).decide()
    assert run.request_cancel().decide() == []
    run.complete_activity(2).decide()
    assert run.complete_activity(3).decide()[-1] == "the workflow's cancellation"


def test_compensation_waits_for_branches_that_gather_left_running(start_run):
    @workflow.define
    async def parallel():
        async with workflow.Saga() as saga:
            saga.compensate(step, "refund")
            await asyncio.gather(
                step("reserve"), run_branch("charge"), asyncio.shield(step("audit"))
            )

    run = start_run(parallel)
    run.decide()
    assert run.list_activity_inputs() == [["audit"], ["reserve"], ["charge.0"]]
    assert run.fail_activity(2, Failure("none left")).decide() == ["a cancel of activity id 3"]
    assert run.complete_activity(3, "").decide() == []
    assert run.complete_activity(1, "").decide() == [MARKER, "activity step (id 4)"]
    assert run.list_activity_inputs() == [["refund"]]


def test_nested_sagas_compensate_innermost_first(start_run):
    @workflow.define
    async def holiday():
        async with workflow.Saga() as saga:
            saga.compensate(run_branch, "outer", 1)
            await asyncio.gather(trip(), asyncio.sleep(60))

    run = start_run(holiday)
    run.decide()
    run.request_cancel().decide()
    compensations = []
    run.confirm_cancel(1).decide()
    for activity_id in (2, 3, 4):
        compensations += run.list_activity_inputs()[0]
        run.complete_activity(activity_id, "").decide()
    assert compensations == ["cancel hotel", "cancel flight", "outer.0"]


@workflow.define
async def return_during_trip():
    task = asyncio.create_task(trip())
    await step("confirm")
    return task.done()


def test_a_return_compensates_a_saga_that_is_open_in_another_task(start_run):
    run = start_run(return_during_trip)
    run.decide()
    run.complete_activity(1, "").decide()
    run.confirm_cancel(2).decide()
    assert run.list_activity_inputs() == [["cancel hotel"]]
    run.complete_activity(3, "").decide()
    assert run.list_activity_inputs() == [["cancel flight"]]
    assert run.complete_activity(4, "").decide() == ["the workflow's return"]


def test_a_run_of_release_0_1_0_returns_without_compensating(start_run):
    run = start_run(return_during_trip, build="")
    run.decide()
    assert run.complete_activity(1, "").decide() == ["the workflow's return"]


@workflow.define
class Booking:
    async def run(self, location: str):
        if location == "background":
            self.task = asyncio.create_task(self.book(location))
            await asyncio.Future()
        await self.book(location)
        workflow.continue_as_new("")

    async def book(self, location):
        async with workflow.Saga() as saga:
            saga.compensate(step, "cancel flight")
            await step("book")
            if location == "block":
                await self.restart()
            if location in ("gather", "background"):
                await asyncio.gather(self.restart())

    @workflow.signal
    async def restart(self):
        workflow.continue_as_new("")


@pytest.mark.parametrize("location", ["block", "gather", "background", "handler"])
def test_continue_as_new_inside_the_block_makes_the_run_stuck(start_run, location):
    run = start_run(Booking, location)
    run.decide()
    run.send_signal("restart") if location == "handler" else run.complete_activity(1, "")
    failure = expect_task_failure(run.decide)
    assert failure.type == "OpenSaga"
    assert "discard the compensations of an open saga (step)" in failure.message


@pytest.mark.parametrize(("location", "build"), [("after the block", "first"), ("block", "")])
def test_continue_as_new_after_the_block_or_in_a_run_of_release_0_1(start_run, location, build):
    run = start_run(Booking, location, build=build)
    run.decide()
    run.deploy_code(Booking, "new")
    assert run.complete_activity(1, "").decide() == ["continue-as-new"]


@pytest.mark.parametrize("compensation_fails", [False, True])
def test_continue_as_new_compensates_the_saga_of_a_background_task(start_run, compensation_fails):
    run = start_run(Booking, "background")
    run.decide()
    assert run.send_signal("restart").decide() == ["a cancel of activity id 1"]
    assert run.confirm_cancel(1).decide() == [MARKER, "activity step (id 2)"]
    if compensation_fails:
        assert run.fail_activity(2, Failure("down")).decide() == [FAILED]
        assert run.decisions[0].failure.type == "CompensationFailed"
    else:
        assert run.complete_activity(2).decide() == ["continue-as-new"]
