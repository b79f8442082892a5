import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure import activity, workflow
from perdure.testing import environment

DAY = timedelta(days=1)
THIS_MODULE = sys.modules[__name__]
invocations = []


@activity.define(timeout=30)
async def sleep_for(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "real"


@workflow.define
async def run_daily(days: int) -> datetime:
    for _ in range(days):
        await asyncio.sleep(DAY.total_seconds())
        await sleep_for(0)
    return workflow.now()


@workflow.define
async def run_with_timeout(queue: str, seconds: float) -> str:
    async with asyncio.timeout(60):
        return await sleep_for.with_options(queue=queue)(seconds)


@workflow.define
async def divide_by_zero() -> float:
    return 1 / 0


@workflow.define
async def run_stuck_child() -> float:
    return await workflow.run_child(divide_by_zero, id="child")


@workflow.define
async def call_missing_activity() -> None:
    await activity.named("missing_activity")()


@workflow.define
async def read_global_state() -> None:
    invocations.append(None)  # state outside the run, which only a replay detects
    for _ in range(len(invocations)):
        await sleep_for(0)
    await asyncio.sleep(1)


@workflow.define
class Approval:
    def __init__(self) -> None:
        self.approved = False

    async def run(self) -> bool:
        try:
            await workflow.wait_until(lambda: self.approved, timeout=7 * DAY)
        except TimeoutError:
            return False
        await asyncio.sleep(DAY.total_seconds())
        return True

    @workflow.signal
    def approve(self) -> None:
        self.approved = True

    @workflow.update
    async def ping(self) -> str:
        return "pong"


@pytest.fixture
async def env(perdure_env):
    async with perdure_env() as env:
        yield env


async def test_thirty_days_are_skipped(perdure_env):
    start = datetime(2031, 3, 1, tzinfo=UTC)
    async with perdure_env(start=start) as env:
        assert (await env.client.run(run_daily, 30) - start).days == 30
        assert (env.now() - start).days == 30


async def test_mocks_replace_activities():
    async with environment(THIS_MODULE, mocks={sleep_for: lambda seconds: "fake"}) as env:
        assert await env.client.run(run_with_timeout, "default", 1000.0) == "fake"


async def test_time_is_not_skipped_while_an_activity_runs_on_any_queue(env):
    assert await env.client.run(run_with_timeout, "gpu", 0.1) == "real"


async def test_a_signal_arrives_before_the_deadline(env):
    handle = await env.client.start(Approval)
    assert await handle.update(Approval.ping) == "pong"
    await asyncio.sleep(0.05)
    await handle.signal(Approval.approve)
    assert await handle.result() is True
    assert await env.client.run(Approval) is False


@pytest.mark.parametrize("style", ["task", "gather", "group"])
async def test_a_signal_arrives_before_the_deadline_while_another_task_waits(style):
    async with environment(THIS_MODULE) as env:
        handle = await env.client.start(Approval)

        async def approve_soon():
            await asyncio.sleep(0.05)
            await handle.describe()
            await handle.signal(Approval.approve)

        if style == "gather":
            await asyncio.gather(handle.result(), approve_soon())
        elif style == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(handle.result())
                await approve_soon()
        else:
            result_task = asyncio.create_task(handle.result())
            await approve_soon()
            await result_task
        assert await handle.result() is True


async def test_advance_fires_each_timer_and_stops_at_the_duration(env):
    start_time = env.now()
    handle = await env.client.start(run_daily, 5)
    await env.advance(3.5 * DAY)
    completions = [
        event for event in await handle.history() if event.type == "ActivityTaskCompleted"
    ]
    assert [(event.time - start_time).days for event in completions] == [1, 2, 3]
    assert round((env.now() - start_time) / DAY, 2) == 3.5


async def test_advance_can_interrupt_an_activity(env):
    handle = await env.client.start(run_with_timeout, "default", 1000.0)
    await env.advance(120, interrupt=True)
    with pytest.raises(perdure.WorkflowFailed, match="TimeoutError"):
        await handle.result()


async def test_a_stuck_run_or_child_raises_immediately(env):
    with pytest.raises(perdure.WorkflowStuck, match="ZeroDivisionError"):
        await env.client.run(divide_by_zero)
    with pytest.raises(perdure.WorkflowStuck, match="'child' is stuck"):
        await env.client.run(run_stuck_child)


async def test_a_stuck_run_is_rarely_retried_while_time_is_skipped(env, caplog):
    await env.client.start(divide_by_zero)
    await env.advance(365 * DAY)
    assert 0 < caplog.text.count("is stuck") < 100


async def test_the_error_names_a_child_without_a_decider():
    async with environment(run_stuck_child) as env:
        with pytest.raises(perdure.PerdureError, match=r"divide_by_zero.*environment's app"):
            await env.client.run(run_stuck_child)


async def test_the_error_names_an_activity_without_a_worker(env):
    with pytest.raises(perdure.PerdureError, match=r"missing_activity.*mock it"):
        await env.client.run(call_missing_activity)


async def test_each_decision_is_replayed_from_the_stored_history(env):
    invocations.clear()
    with pytest.raises(perdure.WorkflowStuck):
        await env.client.run(read_global_state)


def test_the_plugin_loads_no_engine():
    script = "import sys, perdure.testing.plugin; print([m for m in sys.modules if 'perdure' in m])"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "shared" not in loaded_modules and "plugin" in loaded_modules
