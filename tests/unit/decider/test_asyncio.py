import asyncio
import contextvars
import hashlib
import math
import os
import subprocess
import sys
from datetime import timedelta

import pytest

from perdure import ActivityError, Failure, workflow
from perdure.shared.protocol import events as e
from tests.unit.decider.asyncio_stress import run_branch, run_with_seed, step
from tests.unit.decider.history_builder import expect_task_failure, replay_history

RETURN = "the workflow's return"
CANCELLED = "the workflow's cancellation"


@pytest.mark.parametrize("seed", range(3))
def test_cached_and_full_replays_make_the_same_decisions(seed):
    assert "aborted" in run_with_seed(seed, verify=True).result


@pytest.mark.parametrize(
    ("seed", "digest"), [(0, "ae2b714ddc13f38d"), (1, "c98748ba282c21c6"), (2, "bb6ddc695d01121b")]
)
def test_decisions_and_their_order_match_release_0_1_0(seed, digest):
    """The digests were computed with that release. A change would break the replay of its runs."""
    steps = [
        (event.type, *(getattr(event, name, None) for name in ("input", "timer_id", "result")))
        for event in run_with_seed(seed, verify=False).events
    ]
    assert hashlib.sha256(repr(steps).encode()).hexdigest()[:16] == digest


def test_histories_are_the_same_in_another_process_under_another_hash_seed():
    seeds = range(6)
    process = subprocess.run(
        [sys.executable, "-m", "tests.unit.decider.asyncio_stress", *map(str, seeds)],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout.splitlines() == [
        str(run_with_seed(seed, verify=False).events) for seed in seeds
    ]


def test_activity_ids_follow_execution_order_when_branches_finish_out_of_order(start_run):
    @workflow.define
    async def run_two_branches():
        return await asyncio.gather(run_branch("a"), run_branch("b"))

    run = start_run(run_two_branches)
    run.decide()
    assert run.complete_activity(2, "").decide() == ["activity step (id 3)"]
    assert run.list_activity_inputs() == [["b.1"]]
    run.complete_activity(1, "").complete_activity(3, "").decide()
    assert run.list_activity_inputs() == [["a.1"]]
    run.complete_activity(4, "").decide()
    assert run.result == ["a", "b"]


def test_time_advances_only_between_batches(start_run):
    @workflow.define
    async def sleep_briefly():
        start_time = workflow.now()
        await asyncio.sleep(0)
        assert workflow.now() == start_time
        await asyncio.sleep(0.1 + 0.2)
        return (workflow.now() - start_time) / timedelta(milliseconds=1)

    run = start_run(sleep_briefly)
    assert run.decide() == ["timer 1"]
    run.fire_timer(1).decide()
    assert run.result == 300


def test_an_infinite_sleep_starts_no_timer(start_run):
    @workflow.define
    async def sleep_forever():
        await asyncio.sleep(math.inf)

    run = start_run(sleep_forever)
    assert run.decide() == []
    assert run.request_cancel().decide() == [CANCELLED]


def test_a_cancelled_sleep_cancels_its_timer_and_ignores_a_concurrent_timer_fired(start_run):
    @workflow.define
    async def cancel_sleep():
        sleeper = asyncio.create_task(asyncio.sleep(5, "fired"))
        await step("first")
        sleeper.cancel()
        await step("second")
        return sleeper.cancelled()

    run = start_run(cancel_sleep)
    run.decide()
    started = run.timers["1"]
    assert run.complete_activity(1, "").decide() == ["activity step (id 2)", "a cancel of timer 1"]
    assert run.add_event(e.TimerFired, "1", started.id).decide() == []
    run.complete_activity(2, "").decide()
    assert run.result is True


@pytest.mark.parametrize("cancel_first", [True, False])
def test_a_cancel_takes_precedence_over_results_in_its_batch(start_run, cancel_first):
    @workflow.define
    async def gather_forever():
        while True:
            await asyncio.gather(*(asyncio.wait_for(step(str(n)), 9) for n in range(3)))

    run = start_run(gather_forever)
    run.decide()
    if cancel_first:
        run.request_cancel()
    run.complete_activity(1, "").complete_activity(2, "").complete_activity(3, "")
    if not cancel_first:
        run.request_cancel()
    assert run.decide()[-1] == CANCELLED


@pytest.mark.parametrize("end", ["cancelled", "completed", "failed"])
def test_a_cancelled_call_returns_only_when_its_attempt_has_ended(start_run, end):
    @workflow.define
    async def charge_and_refund():
        try:
            await step("charge")
        finally:
            await step("refund")

    run = start_run(charge_and_refund)
    run.decide()
    assert run.request_cancel().decide() == ["a cancel of activity id 1"]
    end_attempt = {
        "cancelled": lambda: run.confirm_cancel(1),
        "completed": lambda: run.complete_activity(1, ""),
        "failed": lambda: run.fail_activity(1, Failure("no")),
    }
    end_attempt[end]().decide()
    assert run.list_activity_inputs() == [["refund"]]
    assert run.complete_activity(2, "").decide() == [CANCELLED]


def test_a_cancel_during_a_timeout_is_not_treated_as_the_timeout(start_run):
    @workflow.define
    async def wait_with_timeout():
        try:
            await asyncio.wait_for(step("slow"), 1)
        except TimeoutError:
            return "timed out"

    run = start_run(wait_with_timeout)
    run.decide()
    run.fire_timer(1).decide()
    assert run.request_cancel().decide() == []
    assert run.confirm_cancel(1).decide() == [CANCELLED]


def test_an_activity_that_cannot_be_scheduled_raises(start_run):
    @workflow.define
    async def catch_rejection():
        try:
            await step("x")
        except ActivityError as error:
            return error.type

    run = start_run(catch_rejection)
    run.decide()
    scheduled = run.events.pop()
    run.add_event(e.ScheduleActivityTaskFailed, 4, "LIMIT", "1", scheduled.activity).decide()
    assert run.result == "LIMIT"


def test_outer_context_variables_are_not_visible_in_a_workflow(start_run):
    variable = contextvars.ContextVar("variable", default="unset")

    @workflow.define
    async def read_variable():
        return variable.get()

    variable.set("outer value")
    run = start_run(read_variable)
    run.decide()
    assert run.result == "unset"


async def test_the_outer_task_and_asyncgen_hooks_are_restored(start_run):
    @workflow.define
    async def run_one_step():
        return await step("x")

    task, hooks = asyncio.current_task(), sys.get_asyncgen_hooks()
    start_run(run_one_step).decide()
    assert (asyncio.current_task(), sys.get_asyncgen_hooks()) == (task, hooks)
    assert type((await asyncio.wait([asyncio.create_task(asyncio.sleep(0))]))[0]) is set


def test_an_unhandled_error_in_an_unawaited_task_fails_the_decision_task(start_run):
    async def divide_by_zero():
        return 1 / 0

    @workflow.define
    async def never_await_task():
        task = asyncio.create_task(divide_by_zero())
        await step("x")
        return task.done()

    assert expect_task_failure(start_run(never_await_task).decide).type == "ZeroDivisionError"


@pytest.mark.parametrize("in_body", [False, True])
def test_an_unhandled_error_in_a_task_group_cancels_no_sibling_so_fixed_code_resumes(
    start_run, in_body
):
    def build_workflow(divisor):
        async def step_then_divide():
            await step("fast")
            return 1 / divisor

        @workflow.define
        async def run_group():
            async with asyncio.TaskGroup() as group:
                group.create_task(step("slow"))
                await asyncio.sleep(0)
                if in_body:
                    await step_then_divide()
                else:
                    group.create_task(step_then_divide())

        return run_group

    run = start_run(build_workflow(0))
    run.decide()
    assert expect_task_failure(run.complete_activity(2, "").decide).type == "ZeroDivisionError"
    assert run.deploy_code(build_workflow(1)).decide() == []
    assert run.complete_activity(1, "").decide() == [RETURN]


def test_a_task_groups_errors_can_be_caught(start_run):
    async def raise_value_error():
        raise ValueError

    @workflow.define
    async def catch_group_error():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(step("slow"))
                group.create_task(raise_value_error())
        except* ValueError:
            pass

    run = start_run(catch_group_error)
    run.decide()
    assert run.confirm_cancel(1).decide() == [RETURN]


def test_a_discarded_decisions_events_join_the_next_batch(start_run):
    @workflow.define
    class Counter:
        count = 0

        @workflow.signal
        def add(self):
            self.count += 1

        async def run(self):
            await step("x")
            return self.count

    run = start_run(Counter)
    run.decide()
    run.complete_activity(1, "").add_event(e.DecisionTaskScheduled)
    run.add_event(e.DecisionTaskStarted, 7).send_signal("add")
    run.add_event(e.DecisionTaskDiscarded, 7, 8, "UNHANDLED_DECISION").decide()
    assert run.result == 1
    replay_history(Counter, run.events).close()


def test_wait_until_rejects_an_async_test(start_run):
    async def is_approved():
        return False

    @workflow.define
    async def wait_for_approval():
        await workflow.wait_until(is_approved)

    assert "must not be async" in expect_task_failure(start_run(wait_for_approval).decide).message


async def hold_lease(label):
    try:
        yield
    finally:
        await step(f"release {label}")


@workflow.define
async def abandon_generator(ending: str):
    async def iterate_in_background():
        async for _ in hold_lease("in use"):
            await asyncio.Event().wait()

    task = asyncio.create_task(iterate_in_background())
    await asyncio.sleep(0)
    async for _ in hold_lease("abandoned"):
        break
    if ending == "failure":
        raise Failure("failed")
    if ending == "continuation":
        workflow.continue_as_new("return")
    return task.done()


@pytest.mark.parametrize("ending", ["return", "failure", "continuation"])
def test_an_abandoned_generator_cleans_up_before_the_run_ends(start_run, ending):
    run = start_run(abandon_generator, ending)
    run.decide()
    assert run.list_activity_inputs() == [["release abandoned"]]
    run.complete_activity(1, "").decide()
    assert run.list_activity_inputs() == [["release in use"]]
    close_decisions = run.complete_activity(2, "").decide()
    # Release 0.1.0 closed the run in the same way, without the cleanup.
    assert start_run(abandon_generator, ending, build="").decide() == close_decisions
