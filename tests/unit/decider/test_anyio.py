"""anyio's task groups, cancel scopes and timeouts in workflow code. Each batch is also replayed."""

import asyncio
import gc
import weakref

import anyio
import pytest

from perdure import Failure, activity, workflow
from tests.unit.decider.history_builder import expect_task_failure


@activity.define
async def double(number: int) -> int:
    return number * 2


def test_a_task_group_runs_activities_concurrently(start_run):
    @workflow.define
    async def double_all() -> list[int]:
        sender, receiver = anyio.create_memory_object_stream[int](10)

        async def send_result(number):
            await sender.send(await double(number))

        with sender, receiver:
            async with anyio.create_task_group() as group:
                for number in (1, 2):
                    group.start_soon(send_result, number)
            return [await receiver.receive(), await receiver.receive()]

    run = start_run(double_all)
    assert run.decide() == ["activity double (id 1)", "activity double (id 2)"]
    assert run.complete_activity(2, 4).decide() == []
    assert run.complete_activity(1, 2).decide() == ["the workflow's return"]
    assert run.decisions[0].result == "[4,2]"


async def call_directly():
    await double(1)


async def call_in_gather():
    await asyncio.gather(double(1))


async def call_in_asyncio_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(double(1))


async def call_in_anyio_group():
    async with anyio.create_task_group() as group:
        group.start_soon(double, 1)


@pytest.mark.parametrize(
    "call", [call_directly, call_in_gather, call_in_asyncio_group, call_in_anyio_group]
)
def test_a_timeout_waits_for_the_cancelled_activity(start_run, call):
    @workflow.define
    async def time_out() -> bool:
        with anyio.move_on_after(5) as scope:
            await call()
        await double(2)
        return scope.cancelled_caught

    run = start_run(time_out)
    assert run.decide() == ["timer 1", "activity double (id 1)"]
    assert run.fire_timer(1).decide() == ["a cancel of activity id 1"]
    assert run.confirm_cancel(1).decide() == ["activity double (id 2)"]
    assert run.complete_activity(2, 4).decide() == ["the workflow's return"]
    assert run.decisions[0].result == "true"


def test_a_cancelled_scope_cancels_each_later_await_except_a_shielded_one(start_run):
    @workflow.define
    async def clean_up() -> None:
        with anyio.fail_after(5):
            try:
                await double(1)
            finally:
                with anyio.CancelScope(shield=True):
                    await double(2)
                await anyio.Event().wait()

    run = start_run(clean_up)
    run.decide()
    run.fire_timer(1).decide()
    assert run.confirm_cancel(1).decide() == ["activity double (id 2)"]
    assert run.complete_activity(2, 4).decide() == ["the workflow's failure"]
    assert run.decisions[0].failure.type == "TimeoutError"


def test_a_busy_task_is_cancelled_while_another_awaits_its_activity(start_run):
    ended = []

    async def yield_forever():
        with anyio.CancelScope(shield=True):
            for _ in range(200):
                await anyio.sleep(0)
        try:
            while True:
                await anyio.sleep(0)
        finally:
            ended.append(workflow.is_replaying())

    @workflow.define
    async def cancel_group() -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(double, 1)
            await anyio.sleep(1)
            group.start_soon(yield_forever)
            group.cancel_scope.cancel()

    run = start_run(cancel_group, verify=False)
    run.decide()
    assert run.fire_timer(1).decide() == ["a cancel of activity id 1"]
    assert ended == [False]
    assert run.confirm_cancel(1).decide() == ["the workflow's return"]


@workflow.define
async def fan_out(count: int) -> None:
    async with anyio.create_task_group() as group:
        for number in range(count):
            group.start_soon(double, number)


@pytest.mark.parametrize("is_cancel_request", [False, True])
def test_a_group_cancels_its_tasks_in_creation_order(start_run, is_cancel_request):
    run = start_run(fan_out, 200)
    run.decide()
    run.complete_activity(1, 0)
    if is_cancel_request:
        run.complete_activity(2, 0).request_cancel()
    else:
        run.fail_activity(2, Failure("declined"))
    assert run.decide() == [f"a cancel of activity id {index}" for index in range(3, 201)]
    for index in range(3, 201):
        run.confirm_cancel(index)
    assert run.decide() == [f"the workflow's {'cancellation' if is_cancel_request else 'failure'}"]


@pytest.mark.parametrize("is_in_body", [False, True])
def test_a_bug_makes_the_run_stuck_before_the_group_cancels_its_tasks(start_run, is_in_body):
    async def raise_bug():
        await double(2)
        raise KeyError("bug")

    @workflow.define
    async def fail_in_group() -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(double, 1)
            await anyio.sleep(0)
            if is_in_body:
                await raise_bug()
            group.start_soon(raise_bug)

    run = start_run(fail_in_group)
    run.decide()
    assert expect_task_failure(run.complete_activity(2, 4).decide).type == "KeyError"


def test_an_evicted_run_is_freed(start_run):
    run = start_run(fan_out, 2)
    run.decide()
    execution = weakref.ref(run.cached_replay.execution)
    run.deploy_code(fan_out)
    gc.collect()
    assert execution() is None


async def test_anyio_still_works_outside_a_workflow(start_run):
    start_run(fan_out, 1).decide()
    with anyio.move_on_after(0.001) as scope:
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
    assert scope.cancelled_caught
