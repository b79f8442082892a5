import asyncio
import itertools
from contextlib import suppress

import pytest

from perdure import ChildError, Failure, WorkflowCancelled, activity, workflow
from tests.support.polling import wait_until


class OddNumber(Failure):
    pass


@workflow.define
async def halve(number: int) -> int:
    if number % 2:
        raise OddNumber(str(number))
    return number // 2


@workflow.define
async def fan_out(numbers: list[int]) -> list[int | str]:
    async def halve_in_child(number):
        try:
            return await workflow.run_child(halve, number)
        except ChildError as error:
            return type(error.__cause__).__name__

    return list(await asyncio.gather(*map(halve_in_child, numbers)))


async def test_children_return_results_and_chain_their_failures(engine):
    async with engine(fan_out, halve) as client:
        assert await client.run(fan_out, [2, 3, 8]) == [1, "OddNumber", 4]


@workflow.define
class SignalCounter:
    """Continues as new after each signal, until it has received `remaining` signals."""

    def __init__(self):
        self.signal_count = 0

    async def run(self, remaining: int) -> str:
        await workflow.wait_until(lambda: self.signal_count)
        if remaining > self.signal_count:
            workflow.continue_as_new(remaining - self.signal_count)
        return f"child of {workflow.info().parent_id}"

    @workflow.signal
    def increment(self) -> None:
        self.signal_count += 1


@workflow.define
async def start_child_and_return(policy: str) -> None:
    await workflow.start_child(SignalCounter, 1, id="child", on_parent_close=policy)


@pytest.mark.parametrize(
    ("policy", "status"),
    [("terminate", "terminated"), ("cancel", "cancelled"), ("abandon", "running")],
)
async def test_the_parent_close_policies(perdure_env, policy, status):
    async with perdure_env() as env:
        await env.client.run(start_child_and_return, policy)
        await env.advance(60)
        assert (await env.client.handle("child").describe()).status == status


@workflow.define
async def signal_and_await(started: bool) -> str:
    if not started:
        child = await workflow.start_child(SignalCounter, 3, id="counter")
        await child.signal(SignalCounter.increment)
        workflow.continue_as_new(True)
    counter = workflow.handle("counter", workflow=SignalCounter)
    for _ in range(2):
        await asyncio.sleep(1)
        await counter.signal(SignalCounter.increment)
    return await counter.result()


async def test_handles_work_while_both_sides_continue_as_new(perdure_env):
    async with perdure_env() as env:
        assert await env.client.run(signal_and_await, False, id="parent") == "child of parent"


@workflow.define
async def collect_child_errors() -> list[str]:
    missing = workflow.handle("missing")
    first = await workflow.start_child(SignalCounter, 1, id="taken")
    messages = []
    for operation in (
        lambda: missing.signal("increment"),
        missing.cancel,
        missing.result,
        lambda: workflow.start_child(SignalCounter, 1, id="taken"),
        lambda: workflow.run_child(SignalCounter, 1, timeout=5),
        lambda: asyncio.gather(first.cancel(), first.result()),
        lambda: workflow.run_child("halve", "two"),
    ):
        try:
            await operation()
        except ChildError as error:
            messages.append(error.message)
    await workflow.run_child(halve, 2, id="taken", if_exists="rerun")
    return messages


async def test_failed_operations_on_another_workflow_raise_child_error(perdure_env):
    async with perdure_env() as env:
        *messages, bad_input = await env.client.run(collect_child_errors)
    assert messages == [
        "did not get signal increment: no open workflow has that id",
        "could not be cancelled: no open workflow has that id",
        "could not be awaited: no workflow has that id",
        "could not be started: its id is taken",
        "timed out",
        "was cancelled",
    ]
    assert "argument number of halve" in bad_input


@workflow.define
async def sleep_in_cleanup() -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(30)


@workflow.define
async def await_child(by_handle: bool) -> None:
    if not by_handle:
        await workflow.run_child(sleep_in_cleanup, id="child")
    child = await workflow.start_child(sleep_in_cleanup, id="child")
    with suppress(TimeoutError):
        await asyncio.wait_for(child.result(), 1)
    await child.result()


@pytest.mark.parametrize("by_handle", [False, True])
async def test_a_cancel_propagates_to_a_child_and_waits_for_its_cleanup(perdure_env, by_handle):
    async with perdure_env() as env:
        parent = await env.client.start(await_child, by_handle)
        await env.advance(60)
        child = env.client.handle("child")
        assert not (await child.describe()).cancel_requested
        await parent.cancel()
        with pytest.raises(WorkflowCancelled):
            await parent.result()
        assert (await child.describe()).status == "cancelled"


@activity.define
async def do_nothing() -> None: ...


@workflow.define
async def cancel_after_steps(call_type: str, step_count: int) -> bool:
    calls = {
        "activity": do_nothing,
        "timer": lambda: asyncio.sleep(0.001),
        "child": lambda: workflow.run_child(halve, 2),
    }
    task = asyncio.create_task(calls[call_type]())
    await asyncio.sleep(0)
    for _ in range(step_count):
        await do_nothing()
    task.cancel()
    await asyncio.wait([task])
    await do_nothing()
    return task.done()


async def test_start_finish_and_cancel_in_any_order(engine):
    cases = list(itertools.product(("activity", "timer", "child"), range(4)))
    async with engine(cancel_after_steps, do_nothing, halve) as client:
        assert all(await asyncio.gather(*(client.run(cancel_after_steps, *case) for case in cases)))


@workflow.define
async def run_activities_forever() -> None:
    while True:
        await asyncio.gather(*(do_nothing() for _ in range(5)))


async def test_a_cancel_is_delivered_during_many_short_activities(engine):
    async with engine(run_activities_forever, do_nothing) as client:
        handles = [await client.start(run_activities_forever) for _ in range(5)]
        await wait_until(handles[0].describe, predicate=lambda run: run.event_count > 50)
        for handle in handles:
            await handle.cancel()
            with pytest.raises(WorkflowCancelled):
                await handle.result()


@workflow.define
async def get_tags() -> list[str]:
    return list(workflow.info().tags)


@workflow.define
async def run_tagged_child(tags: str | list[str]) -> list[str]:
    return await workflow.run_child(get_tags, tags=tags)


@pytest.mark.parametrize(("tags", "expected"), [("eu", ["eu"]), (["b", "a", "b"], ["b", "a"])])
async def test_a_childs_tags_are_read_as_for_a_client_start(perdure_env, tags, expected):
    async with perdure_env() as env:
        assert await env.client.run(run_tagged_child, tags) == expected


@workflow.define
async def wait_for_ever() -> None:
    await workflow.wait_until(lambda: False)


@workflow.define
async def cancel_child_at_once() -> bool:
    child = asyncio.create_task(workflow.run_child(wait_for_ever))
    await asyncio.sleep(0)
    child.cancel()
    await asyncio.wait([child])
    return child.cancelled()


async def test_a_child_is_cancelled_in_the_decision_that_starts_it(engine):
    async with engine(cancel_child_at_once, wait_for_ever) as client:
        assert await client.run(cancel_child_at_once)
