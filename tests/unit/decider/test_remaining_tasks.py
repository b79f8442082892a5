"""Before a run closes, its other tasks are cancelled, and their cleanup runs to its end."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from perdure import Failure, workflow
from perdure.shared.protocol import events as e
from perdure.shared.protocol.value_types import RunRef
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure

CLOSE_STEPS = {
    "return": "the workflow's return",
    "fail": "the workflow's failure",
    "cancel": "the workflow's cancellation",
    "continue": "continue-as-new",
    "continue in a handler": "continue-as-new",
    "continue in a task": "continue-as-new",
}
CANCEL_WORK = "a cancel of activity id 1"
CLEANUP = "activity step (id 2)"


async def work_then_release():
    try:
        await step("work")
    finally:
        await step("release")


async def continue_as_new():
    workflow.continue_as_new()


def define_workflow(background):
    @workflow.define
    class Job:
        def __init__(self):
            self.ending = None

        async def run(self):
            self.task = asyncio.create_task(background())
            await workflow.wait_until(lambda: self.ending)
            if self.ending == "fail":
                raise Failure("failed")
            if self.ending == "continue":
                workflow.continue_as_new()
            if self.ending == "continue in a task":
                self.continuing_task = asyncio.create_task(continue_as_new())
                await asyncio.Future()
            if self.ending == "cancel the task":
                self.task.cancel()
                await step("outlast")

        @workflow.signal
        def end(self, ending: str):
            if ending == "continue in a handler":
                workflow.continue_as_new()
            self.ending = ending

        @workflow.update
        async def lease(self):
            await work_then_release()

    return Job


def end_run(run, ending):
    run.decide()
    return (run.request_cancel() if ending == "cancel" else run.send_signal("end", ending)).decide()


@pytest.mark.parametrize("ending", CLOSE_STEPS)
def test_a_finally_block_runs_after_its_activity_has_stopped(start_run, ending):
    run = start_run(define_workflow(work_then_release))
    assert end_run(run, ending) == [CANCEL_WORK]
    assert run.confirm_cancel(1).decide() == [CLEANUP]
    assert run.complete_activity(2, "").decide() == [CLOSE_STEPS[ending]]


@pytest.mark.parametrize("ending", CLOSE_STEPS)
def test_a_run_of_release_0_1_closes_at_once(start_run, ending):
    run = start_run(define_workflow(work_then_release), build="")
    run.decide()
    run.deploy_code(run.workflow, "new")
    assert end_run(run, ending) == [CLOSE_STEPS[ending]]


@pytest.mark.parametrize("ending", CLOSE_STEPS)
def test_tasks_outside_try_and_with_statements_take_no_step(start_run, ending):
    async def work():
        try:
            await asyncio.sleep(0)
        finally:
            await asyncio.sleep(0)
        return [await asyncio.gather(step("work"), asyncio.sleep(60)) for _ in range(2)]

    assert end_run(start_run(define_workflow(work)), ending) == [CLOSE_STEPS[ending]]


async def use_context_manager():
    @asynccontextmanager
    async def lease():
        try:
            yield
        finally:
            await step("release")

    async with lease():
        await step("work")


async def catch_the_cancel():
    try:
        await step("work")
    except asyncio.CancelledError:
        await step("release")


async def iterate_generator():
    async def generate():
        try:
            yield
        finally:
            await step("release")

    async for _ in generate():
        await step("work")


async def use_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(work_then_release())


async def use_gather():
    await asyncio.gather(work_then_release())


@pytest.mark.parametrize(
    "background",
    [use_context_manager, catch_the_cancel, iterate_generator, use_task_group, use_gather],
)
def test_every_form_of_cleanup_runs(start_run, background):
    run = start_run(define_workflow(background))
    assert end_run(run, "return") == [CANCEL_WORK]
    assert run.confirm_cancel(1).decide() == [CLEANUP]
    assert run.complete_activity(2, "").decide() == [CLOSE_STEPS["return"]]


def test_a_task_that_caught_an_earlier_cancel_is_cancelled_again(start_run):
    async def skip_delay():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await work_then_release()

    run = start_run(define_workflow(skip_delay))
    assert end_run(run, "cancel the task") == ["activity step (id 1)", "activity step (id 2)"]
    assert run.complete_activity(1, "").decide() == ["a cancel of activity id 2"]


def test_cleanup_finishes_a_long_chain_of_tasks(start_run):
    async def start_successor(remaining_count=10):
        try:
            await asyncio.Future()
        finally:
            if remaining_count:
                tasks.append(asyncio.create_task(start_successor(remaining_count - 1)))
            else:
                await step("release")

    tasks = []
    run = start_run(define_workflow(start_successor))
    assert end_run(run, "return") == ["activity step (id 1)"]
    assert run.complete_activity(1, "").decide() == [CLOSE_STEPS["return"]]


@pytest.mark.parametrize("ending", CLOSE_STEPS)
def test_a_task_that_is_always_restarted_makes_the_run_stuck(start_run, ending):
    async def restart_on_exit():
        try:
            await asyncio.Future()
        finally:
            tasks.append(asyncio.create_task(restart_on_exit()))

    tasks = []
    run = start_run(define_workflow(restart_on_exit))
    failure = expect_task_failure(lambda: end_run(run, ending))
    assert failure.type == "EndlessCleanup"
    assert failure.message.endswith(f"{__file__}:{restart_on_exit.__code__.co_firstlineno + 2})")


@pytest.mark.parametrize(
    "background", [work_then_release, use_context_manager, use_task_group, use_gather]
)
def test_cleanup_that_has_already_begun_is_not_interrupted(start_run, background):
    run = start_run(define_workflow(background))
    end_run(run, "cancel the task")
    assert run.confirm_cancel(1).decide() == ["activity step (id 3)"]
    assert run.complete_activity(2, "").decide() == []
    assert run.complete_activity(3, "").decide() == [CLOSE_STEPS["return"]]


@pytest.mark.parametrize(("ending", "outcome"), [("return", "return"), ("continue", "cancel")])
def test_a_cancel_request_does_not_interrupt_cleanup_or_miss_the_next_run(
    start_run, ending, outcome
):
    run = start_run(define_workflow(work_then_release))
    end_run(run, ending)
    run.confirm_cancel(1).decide()
    assert run.request_cancel().decide() == []
    assert run.complete_activity(2, "").decide() == [CLOSE_STEPS[outcome]]


def test_during_cleanup_a_signal_carries_over_and_an_update_is_rejected(start_run):
    run = start_run(define_workflow(work_then_release))
    end_run(run, "continue")
    run.confirm_cancel(1).send_signal("end", "return").decide(("u", "lease"))
    assert run.rejected_updates["u"].type == "ContinuingAsNew"
    run.complete_activity(2, "").decide()
    assert [signal.input for signal in run.decisions[0].unhandled_signals] == ['["return"]']


def test_an_interrupted_update_cleans_up_and_reports_no_outcome(start_run):
    run = start_run(define_workflow(lambda: asyncio.sleep(0)))
    run.decide(("u", "lease"))
    assert end_run(run, "fail") == [CANCEL_WORK]
    assert run.confirm_cancel(1).decide() == [CLEANUP]
    assert run.complete_activity(2, "").decide() == [CLOSE_STEPS["fail"]]


def test_a_failure_in_cleanup_is_logged(start_run, caplog):
    run = start_run(define_workflow(work_then_release))
    end_run(run, "return")
    run.confirm_cancel(1).decide()
    assert run.fail_activity(2, Failure("leaked")).decide() == [CLOSE_STEPS["return"]]
    assert "failed while the run ended" in caplog.text and "leaked" in caplog.text


def test_a_bug_in_cleanup_makes_the_run_stuck(start_run):
    async def divide_by_zero():
        try:
            await asyncio.Future()
        finally:
            print(1 / 0)

    run = start_run(define_workflow(divide_by_zero))
    assert expect_task_failure(lambda: end_run(run, "return")).type == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("ending", "policy", "expected_steps"),
    [
        ("return", "terminate", ["a cancel of workflow child"]),
        ("return", "abandon", ["activity step (id 1)"]),
        ("continue", "terminate", ["activity step (id 1)"]),
    ],
)
def test_a_child_is_cancelled_unless_it_outlives_the_run(start_run, ending, policy, expected_steps):
    async def await_child():
        try:
            await workflow.run_child("child", id="child", on_parent_close=policy)
        finally:
            await step("release")

    run = start_run(define_workflow(await_child))
    run.decide()
    run.add_event(e.ChildWorkflowExecutionStarted, run.events[-1].id, RunRef("child", "c" * 16))
    assert end_run(run, ending) == expected_steps
