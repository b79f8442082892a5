"""Workflow code that changes while a run is open."""

import asyncio
import contextlib
import dataclasses

import pytest

from perdure import activity, workflow
from perdure.shared.protocol.events import WorkflowExecutionForked
from perdure.shared.protocol.value_types import RunRef
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure, replay_history


@activity.define
async def other(label: str) -> str:
    return label


@workflow.define
async def original():
    await step("a")
    await asyncio.sleep(5)
    await step("b")


def start_original_run(start_run):
    run = start_run(original)
    run.decide()
    run.complete_activity(1, "").decide()
    return run


def replay_with_changed_code(start_run, changed_workflow):
    events = start_original_run(start_run).events
    return expect_task_failure(lambda: replay_history(workflow.define(changed_workflow), events))


def test_a_mismatch_names_the_event_both_steps_and_the_line(start_run):
    async def changed_workflow():
        await other("a")

    failure = replay_with_changed_code(start_run, changed_workflow)
    assert "event 5 (ActivityTaskScheduled)" in failure.message
    assert "expected activity step (id 1), got activity other (id 1)" in failure.message
    assert f"{__file__}:{changed_workflow.__code__.co_firstlineno + 1}" in failure.message
    assert 'await other("a")' in failure.traceback


def test_a_mismatch_in_a_gather_branch_is_reported_at_the_gather(start_run):
    async def changed_workflow():
        await asyncio.gather(step("a"), step("extra"))

    failure = replay_with_changed_code(start_run, changed_workflow)
    assert "expected no further step, got activity step (id 2)" in failure.message
    assert "asyncio.gather" in failure.traceback


def test_a_missing_step_shows_where_the_code_waits_instead(start_run):
    async def changed_workflow():
        await step("a")
        await asyncio.Event().wait()

    failure = replay_with_changed_code(start_run, changed_workflow)
    assert "expected timer 1, got no such step" in failure.message
    assert "asyncio.Event().wait()" in failure.traceback


def test_an_early_return_is_a_mismatch(start_run):
    async def changed_workflow():
        await step("a")

    failure = replay_with_changed_code(start_run, changed_workflow)
    assert "expected timer 1, got the workflow's return" in failure.message


def test_a_changed_argument_is_a_mismatch(start_run):
    async def changed_workflow():
        await step("z")

    failure = replay_with_changed_code(start_run, changed_workflow)
    assert 'with ["a"], got activity step (id 1) with ["z"]' in failure.message


def test_options_durations_and_later_steps_can_change(start_run):
    @workflow.define
    async def changed_workflow():
        await step.with_options(timeout=9, priority=2)("a")
        await asyncio.sleep(60)
        await other("b")

    run = start_original_run(start_run).deploy_code(changed_workflow)
    assert run.fire_timer(1).decide() == ["activity other (id 2)"]


def test_an_argument_can_gain_a_field_with_a_default(start_run):
    def build_workflow(*extra):
        order = dataclasses.make_dataclass("Order", [("id", int), *extra])

        @activity.define
        async def ship(order: order) -> None: ...

        @workflow.define
        async def shipping():
            await ship(order(1))

        return shipping

    run = start_run(build_workflow())
    run.decide()
    run.deploy_code(build_workflow(("note", str, "")))
    assert run.complete_activity(1).decide() == ["the workflow's return"]


@workflow.define
async def with_patch():
    if workflow.patched("check"):
        await other("check")
    await step("a")
    await asyncio.sleep(5)
    await step("patched" if workflow.patched("check") else "b")
    await step("late" if workflow.patched("late") else "never")


def test_an_old_run_stays_on_the_old_path_but_takes_patches_that_it_has_not_reached(start_run):
    run = start_original_run(start_run).deploy_code(with_patch)
    run.fire_timer(1).decide()
    assert run.list_activity_inputs() == [["b"]]
    assert run.complete_activity(2, "").decide() == [
        "marker perdure:patch:late",
        "activity step (id 3)",
    ]
    assert run.complete_activity(3, "").decide() == ["the workflow's return"]


def test_a_patch_can_be_removed_once_old_runs_have_ended(start_run):
    @workflow.define
    async def without_patch():
        await other("check")
        await step("a")

    run = start_run(with_patch)
    assert run.decide() == ["marker perdure:patch:check", "activity other (id 1)"]
    run.deploy_code(without_patch)
    assert run.complete_activity(1, "").decide() == ["activity step (id 2)"]


class Counter:
    count = 0

    async def run(self):
        await step("a")
        return self.count


@workflow.define
class WithoutHandler(Counter):
    pass


@workflow.define
class WithHandler(Counter):
    @workflow.signal
    def add(self):
        self.count += 1


def test_a_signal_that_was_rejected_stays_rejected(start_run):
    run = start_run(WithoutHandler)
    run.send_signal("add").decide()
    run.deploy_code(WithHandler).send_signal("add").complete_activity(1, "").decide()
    assert run.result == 1


def test_a_signal_that_was_handled_is_not_silently_dropped(start_run):
    run = start_run(WithHandler)
    run.send_signal("add").decide()
    failure = expect_task_failure(lambda: replay_history(WithoutHandler, run.events))
    assert "event 2 is a signal" in failure.message


def test_an_unhandled_errors_traceback_has_only_user_frames(start_run):
    async def raise_key_error():
        return {}["missing"]

    @workflow.define
    async def buggy():
        await asyncio.wait_for(raise_key_error(), 5)

    failure = expect_task_failure(start_run(buggy).decide)
    files = [line for line in failure.traceback.splitlines() if line.startswith("  File")]
    assert failure.type == "KeyError"
    assert len(files) == 2
    assert all(__file__ in line for line in files)


def test_a_fork_replays_with_its_sources_ids_and_continues_with_its_own(start_run):
    @workflow.define
    async def report_ids():
        for _ in range(2):
            values = workflow.uuid(), workflow.random().random()
            await step(f"{workflow.info().workflow_id} {values[0]} {values[1]}")

    source, fork = start_run(report_ids), start_run(report_ids)
    source.decide()
    fork.decide()
    source.complete_activity(1, "").decide()
    fork.complete_activity(1, "")
    fork.add_event(WorkflowExecutionForked, RunRef("w", "r" * 16), "fork", "f" * 16)
    fork.decide()
    [[fork_input]], [[source_input]] = fork.list_activity_inputs(), source.list_activity_inputs()
    assert fork_input.startswith("fork ")
    assert not set(fork_input.split()) & set(source_input.split())


async def divide_and_release(divisor):
    try:
        await step("work")
        return 1 / divisor
    finally:
        await step("release")


def test_an_unhandled_error_stops_the_run_before_its_finally_block_takes_a_step(start_run):
    def build_workflow(divisor):
        @workflow.define
        async def divide_in_blocks():
            try:
                async with workflow.Saga(), asyncio.timeout(60):
                    await divide_and_release(divisor)
                    await step("next")
            except KeyError, TimeoutError:
                pass

        return divide_in_blocks

    run = start_run(build_workflow(0))
    run.decide()
    assert expect_task_failure(run.complete_activity(1, "").decide).type == "ZeroDivisionError"
    run.deploy_code(build_workflow(1)).decide()
    assert run.list_activity_inputs() == [["release"]]


async def catch_by_base():
    try:
        await divide_and_release(0)
    except ArithmeticError:
        return


async def catch_by_variable(error_types=(ZeroDivisionError,)):
    try:
        await divide_and_release(0)
    except error_types:
        return


async def catch_by_suppress():
    with contextlib.suppress(ZeroDivisionError):
        await divide_and_release(0)


async def catch_in_another_task():
    await asyncio.gather(divide_and_release(0), return_exceptions=True)


async def catch_in_the_same_statement():
    try:
        await step("work")
        raise ZeroDivisionError
    except ZeroDivisionError:
        await step("release")
    finally:
        pass


@pytest.mark.parametrize(
    "catch",
    [
        catch_by_base,
        catch_by_variable,
        catch_by_suppress,
        catch_in_another_task,
        catch_in_the_same_statement,
    ],
)
def test_an_exception_that_will_be_caught_does_not_fail_the_decision_task(start_run, catch):
    @workflow.define
    async def call_catcher():
        await catch()

    run = start_run(call_catcher)
    run.decide()
    run.complete_activity(1, "").decide()
    assert run.complete_activity(2, "").decide() == ["the workflow's return"]
